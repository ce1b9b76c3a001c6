// A person in a real host, with no configuration file, is asked for leave once. tmux is their terminal.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { promisify } from "node:util";
import { ENTRY, eventually } from "../support/bridge.mjs";
import { cleanEnvironment, makeRepo } from "../support/repo.mjs";
import { NEEDS_TMUX, openTerminal } from "../support/tmux.mjs";
import { ANSWER } from "./model.mjs";
import { addSettings, offline } from "./offline.mjs";

/** Longer than the window is wide. */
const COMMAND = "node count.js --with-a-long-option=that-goes-on --and-another=beyond-the-edge the-end";
const COUNTER = 'require("node:fs").appendFileSync("count.txt", "x");';
const CLAUDE_FLAGS = ["--permission-mode", "default", "--allowedTools", "mcp__bridge"];

/** `always` lists what to press, each time after what to wait for. */
const HOSTS = {
  claude: {
    install: (home, repo) =>
      addSettings(home, ".claude.json", {
        hasCompletedOnboarding: true,
        customApiKeyResponses: { approved: ["dummy-key"] },
        projects: { [repo.path]: { hasTrustDialogAccepted: true } },
        mcpServers: { bridge: { command: "node", args: [ENTRY] } },
      }),
    findTool: [{ tool: /^ToolSearch$/, args: { query: "select:mcp__bridge__delegate_task" } }],
    interactive: CLAUDE_FLAGS,
    headless: ["-p", ...CLAUDE_FLAGS],
    always: [
      [/not set/, "Right"],
      [/❯.*deny/, "Down"],
      [/❯.*once/, "Down"],
      [/❯.*always/, "Space"],
      [/always/, "Enter"],
      [/❯ Accept/, "Enter"],
    ],
    worker: "kimi",
  },
  codex: {
    install(home, repo) {
      const server = `command = "node"\nargs = ["${ENTRY}"]\nenv_vars = ["ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"]`;
      const approved = 'required = true\ndefault_tools_approval_mode = "approve"';
      const trust = `[projects."${repo.path}"]\ntrust_level = "trusted"`;
      fs.appendFileSync(
        join(home.path, ".codex", "config.toml"),
        `${trust}\n[mcp_servers.bridge]\n${server}\n${approved}\n`,
      );
    },
    findTool: [],
    interactive: [],
    headless: ["exec"],
    always: [[/3\. always/, "3"]],
    worker: "claude",
  },
};

/** The host's model delegates twice, and each time the worker's model runs the command twice. */
async function prepare(t, host) {
  const { install, findTool, worker } = HOSTS[host];
  const repo = makeRepo(t, { "count.js": COUNTER });
  const args = { backend: worker, task: "Count.", workspacePath: repo.path, allowDirty: true };
  const delegate = { tool: /delegate_task$/, args };
  const setting = await offline(t, {
    [host]: { turns: [[...findTool, delegate, delegate]] },
    [worker]: { turns: [[{ shell: COMMAND }, { shell: COMMAND }]] },
  });
  fs.rmSync(setting.home.state, { recursive: true });
  install(setting.home, repo);
  const seen = () => JSON.stringify(setting.models[host].requests.map((request) => request.history));
  return { repo, seen, options: { cwd: repo.path, env: { ...cleanEnvironment(setting.home.path), ...setting.env } } };
}

for (const [host, { interactive, headless, always, worker }] of Object.entries(HOSTS)) {
  describe(`${host} as host of ${worker}`, () => {
    test("the person is asked once, answers always, and is not asked again", NEEDS_TMUX, async (t) => {
      const { repo, options } = await prepare(t, host);
      const window = openTerminal(t, [host, "Delegate the task.", ...interactive], options);

      const dialog = await window.shows(/asks to run this.*the-end/s);
      assert.equal(repo.has("count.txt"), false);
      for (const [sign, key] of always) await window.shows(sign).then(() => window.press(key));
      await eventually(() => repo.has("count.txt") && repo.read("count.txt") === "xxxx").catch(() =>
        window.shows(/^$/),
      );

      assert.ok(dialog.replace(/[\s│]/g, "").includes(COMMAND.replaceAll(" ", "")), dialog);
      assert.doesNotMatch(await window.shows(RegExp(ANSWER)), /asks to run this/);
    });

    test("headless, the command is denied at once and the result says how to allow it", async (t) => {
      const { repo, seen, options } = await prepare(t, host);

      const chat = promisify(execFile)(host, headless, { ...options, timeout: 180_000 });
      chat.child.stdin.end("Delegate the task.");
      await chat;

      assert.equal(repo.has("count.txt"), false);
      assert.match(
        seen().replaceAll("\\", ""),
        RegExp(`The user can allow it in \\S+backends.json: .*"allow":\\["${COMMAND}`),
      );
    });
  });
}
