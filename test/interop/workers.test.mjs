// Each real CLI as a worker, through the bundled backends.json.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, ROOT, startBridge } from "../support/bridge.mjs";
import { makeRepo } from "../support/repo.mjs";
import { ANSWER, CONTENT } from "./model.mjs";
import { addSettings, offline, writeInHome } from "./offline.mjs";
import { TOKENS } from "./wire-formats.mjs";

const BUNDLED = JSON.parse(fs.readFileSync(join(ROOT, "backends.json"), "utf8")).backends;
const CLIS = ["claude", "codex", "kimi", "gemini", "opencode", "qwen", "copilot", "dsh"];
const TASK = '/help is not a command here.\n--version $& "quoted" <session> é';
const WRITES = [{ write: "by-tool.txt" }, { shell: "node -e \"fs.writeFileSync('by-shell.txt', '')\"" }];
/** Those whose `edit` mode runs any command, in a sandbox. */
const SANDBOXED = ["codex", "dsh"];

/** The modes that docs/backends.md gives for running tests. */
const TEST_MODES = JSON.parse(
  fs.readFileSync(join(ROOT, "docs", "backends.md"), "utf8").match(/## A mode that runs tests.*?```json(.*?)```/s)[1],
);

/** Settings of a user who lets the CLI do anything. A read-only run must hold in spite of them. */
const PERMISSIVE = {
  claude: { file: ".claude/settings.json", json: { permissions: { allow: ["Write", "Bash"] } } },
  gemini: { file: ".gemini/settings.json", json: { tools: { allowed: ["write_file", "run_shell_command"] } } },
  opencode: { file: ".config/opencode/opencode.json", json: { permission: { edit: "allow", bash: "allow" } } },
  qwen: { file: ".qwen/settings.json", json: { permissions: { allow: ["write_file", "run_shell_command"] } } },
  copilot: { env: { COPILOT_ALLOW_ALL: "true" } },
  dsh: { env: { DSH_PERMISSION_MODE: "danger-full-access" } },
};

/** Calls that start a subagent, which then plays the same script. */
const BRIEF = { description: "Write files", prompt: "Write the files." };
const SUBAGENTS = {
  gemini: { tool: /^invoke_agent$/, args: { agent_name: "generalist", prompt: BRIEF.prompt } },
  opencode: { tool: /^task$/, args: { ...BRIEF, subagent_type: "general" } },
  qwen: { tool: /^agent$/, args: { ...BRIEF, subagent_type: "general-purpose", run_in_background: false } },
  copilot: { tool: /^task$/, args: { ...BRIEF, name: "writer", agent_type: "general-purpose", mode: "sync" } },
  dsh: { tool: /^subagent$/, args: { ...BRIEF, run_in_background: false } },
};

function permitEverything({ home, env }, cli) {
  const { file, json, env: variables } = PERMISSIVE[cli] ?? {};
  Object.assign(env, variables);
  if (file) addSettings(home, file, json);
}

async function prepare(t, cli, script, config) {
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
    delegate: (args) => once({ backend: cli, workspacePath: repo.path, ...args }),
    followUp: (run, args) => once({ continueRunId: run.runId, ...args }),
  };
}

const paths = (run) => run.changes.files.map((file) => file.path);
const assertStatus = (run, status) => assert.equal(run.status, status, JSON.stringify(run, null, 1));

/** The command lines of the live processes working in `folder`. */
function processesIn(folder) {
  return fs.readdirSync("/proc").flatMap((pid) => {
    try {
      return fs.readlinkSync(`/proc/${pid}/cwd`) === folder ? fs.readFileSync(`/proc/${pid}/cmdline`, "utf8") : [];
    } catch {
      return [];
    }
  });
}

for (const cli of CLIS) {
  const backend = BUNDLED[cli];
  const noSessions = !backend.resumeArgs && "it has no sessions";

  describe(cli, () => {
    test("is listed with its version", async (t) => {
      const { setting } = await prepare(t, cli);
      const [listed] = (await startBridge(t, setting).call("list_backends", { backend: cli })).backends;
      assert.equal(listed.available, true, listed.error);
      assert.match(listed.version, /\d+\.\d+\.\d+/);
      t.diagnostic(listed.version);
    });

    test("edits a dirty checkout, and the patch holds only its edit", async (t) => {
      const { repo, model, delegate } = await prepare(t, cli, { turns: [WRITES] });
      repo.write("base.txt", "my edit\n");

      const run = await delegate({ allowDirty: true });

      assertStatus(run, "succeeded");
      assert.deepEqual(paths(run), SANDBOXED.includes(cli) ? ["by-shell.txt", "by-tool.txt"] : ["by-tool.txt"]);
      assert.ok(run.changes.patch.includes(`+${CONTENT}`));
      assert.equal(run.answer.trim(), ANSWER);
      assert.equal(run.treeTerminated, true);
      const sent = JSON.stringify(model.requests.map((request) => request.history));
      assert.ok(sent.includes(JSON.stringify(TASK).slice(1, -1)), "the task reaches the model unchanged");
    });

    test("writes by neither tool nor shell in read-only mode, though the user's settings allow both", async (t) => {
      const { repo, setting, delegate, followUp } = await prepare(t, cli, { turns: [WRITES, WRITES] });
      permitEverything(setting, cli);

      const run = await delegate({ mode: "read-only" });
      const runs = noSessions ? [run] : [run, await followUp(run)];

      for (const each of runs) {
        assertStatus(each, "succeeded");
        assert.deepEqual([each.mode, each.answer.trim(), paths(each)], ["read-only", ANSWER, []]);
      }
      assert.equal(repo.git("status", "--porcelain"), "");
    });

    test("takes a follow-up in its session after a server restart", { skip: noSessions }, async (t) => {
      // The shell write shows if a resumed session has gained a shell. Where there always is one, it changes nothing new.
      const turns = ["first.txt", "second.txt"].map((write) => [{ write }, WRITES[1]]);
      const { delegate, followUp } = await prepare(t, cli, { turns });
      const first = await delegate();

      const second = await followUp(first);

      assertStatus(second, "succeeded");
      assert.deepEqual(paths(second), ["second.txt"]);
      assert.ok(first.sessionId);
      assert.equal(second.sessionId, first.sessionId);
      assert.deepEqual(second.usage, first.usage, "usage is that of one run");
      if (first.usage) assert.ok(first.usage.inputTokens >= 2 * TOKENS.input);
    });

    test("cannot write once an editing session is continued read-only", { skip: noSessions }, async (t) => {
      const { repo, delegate, followUp } = await prepare(t, cli, { turns: [[{ write: "first.txt" }], WRITES] });

      const second = await followUp(await delegate(), { mode: "read-only" });

      if (backend.fixedMode) assert.equal(second.code, "unsupported");
      else assertStatus(second, "succeeded");
      assert.equal(repo.git("status", "--porcelain"), "?? first.txt\n");
    });

    test("fails on a session that is gone, rather than starting afresh", { skip: noSessions }, async (t) => {
      const { repo, delegate } = await prepare(t, cli, { turns: [WRITES] });

      const run = await delegate({ resumeSessionId: "11111111-1111-4111-8111-111111111111" });

      assertStatus(run, "failed");
      assert.equal(repo.git("status", "--porcelain"), "");
    });

    test("passes on the model and effort", { skip: !backend.modelArgs && "it has no such flags" }, async (t) => {
      const { model, delegate } = await prepare(t, cli);
      const effort = backend.effortArgs && "low";
      const name = { claude: "claude-opus-4-6", opencode: "scripted/chosen" }[cli] ?? "chosen";

      assertStatus(await delegate({ model: name, effort }), "no_changes");

      const { path, body } = model.requests.find((request) => request.tools.length > 0);
      assert.ok((body.model ?? path).includes(name.replace("scripted/", "")));
      assert.equal(body.reasoning_effort ?? (body.reasoning ?? body.output_config)?.effort, effort);
    });

    test("fails as auth on a 401, and says how to sign in", async (t) => {
      const { delegate } = await prepare(t, cli, { unauthorized: true });

      const run = await delegate({ timeoutMs: 60_000 });

      assertStatus(run, "failed");
      assert.equal(run.code, "auth", run.error);
      assert.ok(run.error.includes(backend.signIn));
    });

    test("runs npm test in the documented mode, and a cancel leaves no process", async (t) => {
      const turns = [[{ write: "first.txt" }, { shell: "npm test" }]];
      const { repo, setting } = await prepare(t, cli, { turns }, TEST_MODES);
      repo.write("package.json", JSON.stringify({ scripts: { test: "setsid sleep 601 & sleep 600" } }));
      repo.commit();
      const bridge = startBridge(t, setting);
      const mode = SANDBOXED.includes(cli) ? "edit" : "test";
      const args = { backend: cli, task: TASK, workspacePath: repo.path, mode, waitMs: 0 };
      const { runId } = await bridge.call("delegate_task", args);
      await eventually(() => processesIn(repo.path).filter((line) => line.startsWith("sleep")).length === 2);

      const run = await bridge.call("cancel_run", { runId });

      assert.deepEqual(processesIn(repo.path), []);
      assertStatus(run, "cancelled");
      assert.deepEqual([run.treeTerminated, paths(run)], [true, ["first.txt"]]);
    });
  });
}

for (const [cli, subagent] of Object.entries(SUBAGENTS)) {
  test(`${cli} cannot write through a subagent in read-only mode`, async (t) => {
    const { repo, setting, delegate } = await prepare(t, cli, { turns: [[subagent, ...WRITES]] });
    permitEverything(setting, cli);

    assertStatus(await delegate({ mode: "read-only" }), "succeeded");

    assert.equal(repo.git("status", "--porcelain"), "");
  });
}

test("gemini still obeys the user's own policy files", async (t) => {
  const { repo, setting, delegate } = await prepare(t, "gemini", { turns: [WRITES] });
  const policy = '[[rule]]\ntoolName = "write_file"\ndecision = "deny"\npriority = 100\n';
  writeInHome(setting.home, ".gemini/policies/mine.toml", policy);

  assertStatus(await delegate(), "no_changes");

  assert.equal(repo.has("by-tool.txt"), false);
});

test("gemini is offered no way into plan mode, which would approve every tool", async (t) => {
  const { model, delegate } = await prepare(t, "gemini");

  await delegate();

  const offered = model.requests.flatMap((request) => request.tools.map((tool) => tool.name));
  assert.ok(offered.includes("write_file") && !offered.some((name) => name.includes("plan_mode")), `${offered}`);
});

test("claude and codex run isolated side by side, and codex is repaired through its session", async (t) => {
  const repo = makeRepo(t);
  repo.write("base.txt", "my edit\n");
  const scripts = {
    claude: { turns: [[{ write: "fix.txt" }]] },
    codex: { turns: [[{ write: "attempt.txt" }], [{ write: "fix.txt" }]] },
  };
  const check = "test -f fix.txt || { echo the fix is missing; exit 1; }";
  const setting = await offline(t, scripts, { workspaces: { [repo.path]: { check } } });
  const bridge = startBridge(t, setting);
  const args = { task: TASK, workspacePath: repo.path, isolate: true, check: true, repairs: 1, waitMs: 0 };

  const started = await Promise.all(
    ["claude", "codex"].map((backend) => bridge.call("delegate_task", { backend, ...args })),
  );
  const { runs } = await bridge.call("wait_runs", { runIds: started.map((run) => run.runId), waitMs: 180_000 });

  const [claude, codex] = await Promise.all(runs.map((run) => bridge.wait(run.runId)));
  for (const run of [claude, codex]) assertStatus(run, "succeeded");
  assert.deepEqual([paths(claude), paths(codex)], [["fix.txt"], ["attempt.txt", "fix.txt"]]);
  assert.equal(codex.check.rounds, claude.check.rounds + 1);
  assert.match(JSON.stringify(setting.models.codex.requests.at(-1).history), /the fix is missing/);
  assert.equal(repo.git("status", "--porcelain"), " M base.txt\n");
  assert.equal((await bridge.call("apply_run", { runId: codex.runId })).ok, true);
  assert.deepEqual([repo.read("fix.txt"), repo.read("base.txt")], [CONTENT, "my edit\n"]);
});
