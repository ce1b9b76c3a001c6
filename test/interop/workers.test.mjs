// Each real CLI as a worker, through the bundled backends.json.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { describe, test } from "node:test";
import { eventually, startBridge } from "../support/bridge.mjs";
import { makeRepo } from "../support/repo.mjs";
import { ANSWER, CONTENT } from "./model.mjs";
import { offline, writeInHome } from "./offline.mjs";
import { TOKENS } from "./wire-formats.mjs";
import { assertStatus, BUNDLED, CLIS, paths, prepare, SANDBOXED, TASK, WRITES } from "./worker-setting.mjs";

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
      if (cli !== "kimi") assert.ok(first.usage.inputTokens >= 3 * TOKENS.input, JSON.stringify(first.usage));
      assert.equal(second.answer.trim(), ANSWER);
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

    test("leaves no process when it is cancelled during npm test, and can be continued", async (t) => {
      const turns = [[{ write: "first.txt" }, { shell: "npm test" }]];
      const { repo, setting, allow } = await prepare(t, cli, { turns });
      allow("npm test");
      repo.write("package.json", JSON.stringify({ scripts: { test: "setsid sleep 601 & sleep 600" } }));
      repo.commit();
      const bridge = startBridge(t, setting);
      const args = { backend: cli, task: TASK, workspacePath: repo.path, waitMs: 0 };
      const { runId } = await bridge.call("delegate_task", args);
      await eventually(() => processesIn(repo.path).filter((line) => line.startsWith("sleep")).length === 2);

      const run = await bridge.call("cancel_run", { runId });

      assert.deepEqual(processesIn(repo.path), []);
      assertStatus(run, "cancelled");
      assert.deepEqual([run.treeTerminated, paths(run)], [true, ["first.txt"]]);
      if (!noSessions) assert.match(run.next, /continueRunId/);
      if (["claude", "opencode", "qwen"].includes(cli)) assert.ok(run.usage.inputTokens >= TOKENS.input);
    });
  });
}

test("copilot takes an effort for models that it does not know, and a follow-up's model, and stores neither", async (t) => {
  const { setting, model, delegate, followUp } = await prepare(t, "copilot");
  delete setting.env.COPILOT_MODEL;

  const run = await followUp(await delegate({ model: "first", effort: "low" }), { model: "second", effort: "high" });

  assertStatus(run, "no_changes");
  const asked = model.requests.map(({ body }) => `${body.model} ${body.reasoning_effort}`);
  assert.deepEqual([asked[0], asked.at(-1)], ["first low", "second high"]);
  assert.equal(fs.existsSync(`${setting.home.path}/.copilot/settings.json`), false);
});

test("gemini still obeys the user's own policy files", async (t) => {
  const { repo, setting, delegate } = await prepare(t, "gemini", { turns: [[{ write: "by-tool.txt" }]] });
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
