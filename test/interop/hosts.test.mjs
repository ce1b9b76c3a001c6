// Real Claude Code and Codex install the folder as a plugin and, as hosts, delegate through it.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { promisify } from "node:util";
import { ROOT } from "../support/bridge.mjs";
import { cleanEnvironment, makeFolder, makeRepo } from "../support/repo.mjs";
import { CONTENT } from "./model.mjs";
import { offline } from "./offline.mjs";

const NAME = "cli-agent-bridge";
const HOSTS = {
  claude: {
    install: "install",
    args: ["-p", "--permission-mode", "default", "--allowedTools", `mcp__plugin_${NAME}_${NAME}`],
    worker: "codex",
  },
  codex: {
    install: "add",
    args: ["exec", "-"],
    settings: `[plugins."${NAME}@${NAME}".mcp_servers.${NAME}]\ndefault_tools_approval_mode = "approve"\n`,
    worker: "claude",
  },
};

/** What a fresh clone holds of the plugin. Hosts copy the whole folder, and this one has the CLIs in it. */
function copyPlugin(t) {
  const folder = join(makeFolder(t), NAME);
  const { files } = JSON.parse(fs.readFileSync(join(ROOT, "package.json"), "utf8"));
  for (const name of ["package.json", ...files].filter((file) => fs.existsSync(join(ROOT, file)))) {
    fs.cpSync(join(ROOT, name), join(folder, name), { recursive: true });
  }
  return folder;
}

/** Installs the plugin and has the host make one call. Gives what the host then sent to its model. */
async function delegateFrom(t, host, args, workerScripts = {}) {
  const repo = makeRepo(t);
  const step = { tool: /delegate_task$/, args: { workspacePath: repo.path, ...args } };
  const { home, env, models } = await offline(t, { [host]: { turns: [[step]] }, ...workerScripts });
  const run = (words, input = "") => {
    const command = promisify(execFile)(host, words, {
      cwd: repo.path,
      env: { ...cleanEnvironment(home.path), ...env },
    });
    command.child.stdin.on("error", () => {}).end(input);
    return command;
  };
  await run(["plugin", "marketplace", "add", copyPlugin(t)]);
  await run(["plugin", HOSTS[host].install, `${NAME}@${NAME}`]);
  if (host === "codex") fs.appendFileSync(join(home.path, ".codex", "config.toml"), `\n${HOSTS.codex.settings}`);
  await run(HOSTS[host].args, "Delegate the task.");
  return { repo, models, seen: models[host].requests.findLast((request) => request.tools.length > 0) };
}

for (const [host, { worker }] of Object.entries(HOSTS)) {
  describe(`${host} as host`, () => {
    test(`delegates to ${worker} and receives the patch`, async (t) => {
      const scripts = { [worker]: { turns: [[{ write: "new.txt" }]] } };

      const { repo, seen } = await delegateFrom(t, host, { backend: worker, task: "Add a file." }, scripts);

      const history = JSON.stringify(seen.history);
      assert.ok(history.includes(`+${CONTENT.trim()}`), history.slice(-3000));
      assert.equal(repo.read("new.txt"), CONTENT);
      assert.match(JSON.stringify(seen.body), /Hand a coding task or review/, "the skill is offered");
    });

    test("keeps its session and messaging variables from the worker", async (t) => {
      const { repo } = await delegateFrom(t, host, { backend: "sh", task: "env > env.txt" });

      const names = repo.read("env.txt").match(/^\w+(?==)/gm);
      assert.deepEqual(
        names.filter((name) => /SESSION|MESSAGING|THREAD|^CLAUDECODE$|^CLAUDE_PROJECT_DIR$/.test(name)),
        [],
      );
    });
  });
}

test("Claude Code's validator accepts the manifests", async (t) => {
  const { home, env } = await offline(t, { claude: {} });
  const options = { env: { ...cleanEnvironment(home.path), ...env } };

  const { stdout } = await promisify(execFile)("claude", ["plugin", "validate", copyPlugin(t)], options);

  assert.doesNotMatch(stdout, /warning/i);
});
