// A checkout, a scripted model and a way to delegate to one real CLI, through the bundled backends.json.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { ROOT, startBridge } from "../support/bridge.mjs";
import { makeRepo } from "../support/repo.mjs";
import { offline } from "./offline.mjs";

export const BUNDLED = JSON.parse(fs.readFileSync(join(ROOT, "backends.json"), "utf8")).backends;
export const CLIS = ["claude", "codex", "kimi", "gemini", "opencode", "qwen", "copilot", "dsh"];
export const TASK = '/help is not a command here.\n--version $& "quoted" <session> é';
export const WRITES = [{ write: "by-tool.txt" }, { shell: "node -e \"fs.writeFileSync('by-shell.txt', '')\"" }];
/** Those whose `edit` mode runs any command, in a sandbox. */
export const SANDBOXED = ["codex", "dsh"];

export async function prepare(t, cli, script, config) {
  const repo = makeRepo(t);
  const setting = await offline(t, { [cli]: { folder: repo.path, ...script } }, config);
  const call = (bridge, args) => bridge.call("delegate_task", { task: TASK, waitMs: 180_000, ...args });
  /** Every call gets a new server, so a follow-up always comes after a restart. */
  const once = async (args) => {
    const bridge = startBridge(t, setting);
    const run = await call(bridge, args);
    await bridge.stop();
    return run;
  };
  return {
    repo,
    setting,
    model: setting.models[cli],
    /** All that the model was sent. */
    sent: () => JSON.stringify(setting.models[cli].requests.map((request) => request.body)),
    allow: (...allow) => setting.home.configure({ ...config, workspaces: { [repo.path]: { allow } } }),
    delegate: (args) => once({ backend: cli, workspacePath: repo.path, ...args }),
    followUp: (run, args) => once({ continueRunId: run.runId, ...args }),
  };
}

export const paths = (run) => run.changes.files.map((file) => file.path);
export const assertStatus = (run, status) => assert.equal(run.status, status, JSON.stringify(run, null, 1));
