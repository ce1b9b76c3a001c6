// Real CLIs as hosts: each adds the bridge as docs/hosts.md says, and delegates through it.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { promisify } from "node:util";
import { ENTRY, ROOT, startBridge } from "../support/bridge.mjs";
import { cleanEnvironment, makeFolder, makeRepo } from "../support/repo.mjs";
import { CONTENT } from "./model.mjs";
import { addSettings, offline } from "./offline.mjs";

const NAME = "cli-agent-bridge";
const PLUGIN = `${NAME}@${NAME}`;
const CLAUDE_TOOLS = `mcp__plugin_${NAME}_${NAME}`;
const SERVER = { command: "node", args: [ENTRY] };

const direct = (args) => [{ tool: /delegate_task$/, args }];

/** `steps` is for a host that holds a tool back until its model asks for it. */
const HOSTS = {
  claude: {
    async install({ run, plugin }) {
      await run(["plugin", "marketplace", "add", plugin]);
      await run(["plugin", "install", PLUGIN]);
    },
    args: ["-p", "--permission-mode", "default", "--allowedTools", CLAUDE_TOOLS],
    steps: (args) => [
      { tool: /^ToolSearch$/, args: { query: `select:${CLAUDE_TOOLS}__delegate_task` } },
      ...direct(args),
    ],
    worker: "codex",
    isPlugin: true,
  },
  codex: {
    async install({ run, plugin, home }) {
      await run(["plugin", "marketplace", "add", plugin]);
      await run(["plugin", "add", PLUGIN]);
      const approval = `\n[plugins."${PLUGIN}".mcp_servers.${NAME}]\ndefault_tools_approval_mode = "approve"\n`;
      fs.appendFileSync(join(home.path, ".codex", "config.toml"), approval);
    },
    args: ["exec", "-"],
    worker: "claude",
    isPlugin: true,
  },
  copilot: {
    install: ({ run }) => run(["mcp", "add", NAME, "--", "node", ENTRY]),
    args: [`--allow-tool=${NAME}`],
    dropsKeys: true,
  },
  gemini: {
    install: ({ run }) => run(["mcp", "add", "--scope", "user", NAME, "node", ENTRY]),
    args: ["--skip-trust", "--approval-mode", "yolo"],
    dropsKeys: true,
  },
  qwen: {
    install: ({ run }) => run(["mcp", "add", "--scope", "user", NAME, "node", ENTRY]),
    args: ["--approval-mode", "yolo"],
    steps: (args) => [
      { tool: /^tool_search$/, args: { query: `select:mcp__${NAME}__delegate_task` } },
      { tool: /^tool_call$/, args: { name: `mcp__${NAME}__delegate_task`, arguments: args } },
    ],
  },
  kimi: {
    install: ({ home }) => addSettings(home, ".kimi-code/mcp.json", { mcpServers: { [NAME]: SERVER } }),
    args: ["-p", "--stdin"],
  },
  opencode: {
    install: ({ home }) =>
      addSettings(home, ".config/opencode/opencode.json", {
        mcp: { [NAME]: { type: "local", command: ["node", ENTRY] } },
      }),
    args: ["run"],
  },
};

/** The files that make up the plugin. Hosts copy a whole folder, and the checkout has the CLIs in it. */
function copyPlugin(t) {
  const folder = join(makeFolder(t), NAME);
  const { files } = JSON.parse(fs.readFileSync(join(ROOT, "package.json"), "utf8"));
  for (const name of ["package.json", "README.md", "LICENSE", ...files]) {
    if (fs.existsSync(join(ROOT, name))) fs.cpSync(join(ROOT, name), join(folder, name), { recursive: true });
  }
  return folder;
}

/** Adds the bridge to `host`, whose model will then make one `delegate_task` call with `args`. */
async function prepare(t, host, args, workerScripts = {}) {
  const repo = makeRepo(t);
  const { steps = direct, install, dropsKeys } = HOSTS[host];
  const setting = await offline(t, {
    [host]: { turns: [steps({ workspacePath: repo.path, ...args })] },
    ...workerScripts,
  });
  if (dropsKeys) setting.home.configure({ backends: { codex: { env: { OPENAI_API_KEY: "dummy-key" } } } });
  const env = { ...cleanEnvironment(setting.home.path), ...setting.env, PWD: repo.path };
  const run = (words, input = "") => {
    const command = promisify(execFile)(host, words, { cwd: repo.path, env, timeout: 180_000 });
    command.child.stdin.on("error", () => {}).end(input);
    return command;
  };
  await install({ run, home: setting.home, plugin: copyPlugin(t) });
  const seen = () => JSON.stringify(setting.models[host].requests.map((request) => request.history));
  return { repo, setting, env, run, seen, chat: () => run(HOSTS[host].args, "Delegate the task.") };
}

for (const [host, { worker = "codex", isPlugin }] of Object.entries(HOSTS)) {
  describe(`${host} as host`, () => {
    test(`delegates to ${worker} and its model receives the patch`, async (t) => {
      const scripts = { [worker]: { turns: [[{ write: "new.txt" }]] } };
      const { repo, chat, seen } = await prepare(t, host, { backend: worker, task: "Add a file." }, scripts);

      await chat();

      assert.ok(seen().includes(`+${CONTENT.trim()}`), seen().slice(-1500));
      assert.equal(repo.read("new.txt"), CONTENT);
      if (isPlugin) assert.ok(seen().includes(`${NAME}:${NAME}`), "the skill is offered");
    });

    test("keeps its session and messaging variables from the worker", async (t) => {
      const { repo, env, chat } = await prepare(t, host, { backend: "sh", task: "env > env.txt" });

      await chat();

      const added = repo
        .read("env.txt")
        .match(/^\w+(?==)/gm)
        .filter((name) => !(name in env));
      t.diagnostic(added.join(" "));
      assert.deepEqual(
        added.filter((name) => /SESSION|MESSAGING|THREAD|SOCKET|TOKEN|_PID$|_DIR$|TRUST/.test(name)),
        [],
      );
    });
  });
}

test("a Codex worker that has the plugin is refused a nested delegation, though it filters the environment", async (t) => {
  const { repo, setting, seen } = await prepare(t, "codex", { backend: "sh", task: "touch nested.txt" });
  const args = { backend: "codex", task: "Delegate the task.", workspacePath: repo.path, waitMs: 180_000 };

  await startBridge(t, setting).call("delegate_task", args);

  assert.ok(seen().includes("nested_delegation"), seen().slice(-1500));
  assert.equal(repo.has("nested.txt"), false);
});

test("Claude Code's validator accepts the manifests", async (t) => {
  const { run } = await prepare(t, "claude", {});

  const { stdout } = await run(["plugin", "validate", copyPlugin(t)]);

  assert.match(stdout, /Validation passed$/m);
});
