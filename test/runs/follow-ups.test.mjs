// continueRunId and resumeSessionId.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, makeHome, SCRIPTED, startBridge } from "../support/bridge.mjs";
import { assertOk, finishedRun, listed, liveRun, withScripts } from "../support/checkout.mjs";
import {
  assertFailure,
  event,
  makeRecorder,
  peek,
  runWhen,
  startHanging,
  storedRuns,
  withRules,
} from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const follow = (bridge, run, steps, args = {}) =>
  bridge.call("delegate_task", { continueRunId: run.runId, task: JSON.stringify(steps), ...args });

test("a follow-up keeps session, folder, mode, model and effort after a restart, until they are changed", async (t) => {
  const repo = makeRepo(t, { "sub/a.txt": "a\n" });
  const recorder = makeRecorder(t, {
    modes: { edit: { description: "Edits." }, "read-only": { description: "Reads.", args: ["--read"] } },
    modelArgs: ["<model>"],
    effortArgs: ["<effort>"],
  });
  const home = makeHome(t, { backends: { recorder: recorder.backend } });
  const workspacePath = join(repo.path, "sub");
  const before = startBridge(t, { home });
  const settings = { backend: "recorder", workspacePath, mode: "read-only", model: "big", effort: "high" };
  const first = await before.delegate(repo, "x", settings);
  await before.stop();
  const after = startBridge(t, { home });

  const second = await follow(after, first, []);
  const kept = recorder.seen();
  await follow(after, second, [], { mode: "edit", model: "small", effort: "low" });

  assert.deepEqual([kept.args, kept.cwd], [["--resume", "recorded-session", "--read", "big", "high"], workspacePath]);
  assert.deepEqual(recorder.seen().args, ["--resume", "recorded-session", "small", "low"]);
});

test("a run whose server stopped is picked up on the tree it left dirty, and shows only the new edit", async (t) => {
  const repo = makeRepo(t);
  const before = startBridge(t);
  const { runId } = await startHanging(before, repo, [{ write: "half.txt" }]);
  const first = await runWhen(before, runId, (run) => run.sessionId);
  await before.stop();

  const run = await follow(startBridge(t, { home: before.home }), first, [{ write: "rest.txt" }]);

  assert.deepEqual([run.status, run.sessionId], ["succeeded", first.sessionId]);
  assert.deepEqual([run.changes.fileCount, run.changes.files[0].path], [1, "rest.txt"]);
});

test("a follow-up may repeat its backend and folder, but not change the folder, isolate or name a session", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const first = await bridge.delegate(repo, []);
  const changes = { workspacePath: makeRepo(t).path, isolate: true, resumeSessionId: "other" };

  for (const [name, value] of Object.entries(changes)) {
    assertFailure(await follow(bridge, first, [], { [name]: value }), "invalid_argument", name);
  }

  assert.deepEqual(storedRuns(bridge.home), [first.runId]);
  assert.equal((await bridge.delegate(repo, [], { continueRunId: first.runId })).sessionId, first.sessionId);
});

test("a run that reported no session cannot be followed up", async (t) => {
  const bridge = startBridge(t, { config: { backends: { scripted: { ...SCRIPTED, events: [] } } } });
  const first = await bridge.delegate(makeRepo(t), []);

  assertFailure(await follow(bridge, first, []), "unsupported", /session/);
  assert.deepEqual(storedRuns(bridge.home), [first.runId]);
});

test("a session that is gone fails rather than starts afresh", async (t) => {
  const repo = makeRepo(t);
  const resumeArgs = ["-e", "console.error('no session', process.argv[1]); process.exit(1)", "<session>"];
  const bridge = startBridge(t, { config: { backends: { scripted: { ...SCRIPTED, resumeArgs } } } });

  const run = await bridge.delegate(repo, [{ write: "never.txt" }], { resumeSessionId: "gone-1" });

  assertFailure(run, "worker_failed");
  assert.deepEqual([run.stderrTail.trim(), repo.has("never.txt")], ["no session gone-1", false]);
});

test("counters that a CLI keeps for the whole session are reported per run", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { config: { backends: { scripted: { ...SCRIPTED, cumulative: ["costUsd"] } } } });
  const spend = (cost) => [{ emit: { type: "usage", input: 10, output: 1, cost } }];

  const first = await bridge.delegate(repo, spend(1));
  const second = await follow(bridge, first, spend(3));
  const silent = await follow(bridge, second, []);
  const third = await follow(bridge, silent, spend(7));
  const fromAnOlderId = await follow(bridge, first, spend(15));
  const foreign = await bridge.delegate(repo, spend(100), { resumeSessionId: "begun-elsewhere" });

  assert.deepEqual(
    [first, second, third, fromAnOlderId].map((run) => run.usage),
    [1, 2, 4, 8].map((costUsd) => ({ inputTokens: 10, outputTokens: 1, costUsd })),
  );
  assert.deepEqual(foreign.usage, { inputTokens: 10, outputTokens: 1 });
});

for (const mode of ["edit", "read-only"]) {
  test(`two ${mode} follow-ups from two servers never drive one session together`, async (t) => {
    const repo = makeRepo(t);
    const one = startBridge(t);
    const two = startBridge(t, { home: one.home });
    const first = await one.delegate(repo, [], { mode });
    const [log, go] = [repo.beside("log"), repo.beside("go")];
    const steps = [{ append: log, content: "(" }, { until: go }, { append: log, content: ")" }];

    const runs = await Promise.all([one, two].map((bridge) => follow(bridge, first, steps, { waitMs: 1000 })));
    const statuses = await Promise.all(runs.map(async (run) => (await peek(one, run.runId)).status));
    fs.writeFileSync(go, "");
    const { runs: ended } = await one.call("wait_runs", { runIds: runs.map((run) => run.runId) });

    assert.ok(statuses.includes("queued"));
    assert.deepEqual([ended[0].ok, ended[1].ok, fs.readFileSync(log, "utf8")], [true, true, "()()"]);
  });
}

test("a follow-up that began another session is not offered for following up", async (t) => {
  const resumeArgs = [...SCRIPTED.buildArgs, "--ignored", "<session>"];
  const bridge = startBridge(t, { config: { backends: { scripted: { ...SCRIPTED, resumeArgs } } } });

  const run = await bridge.delegate(makeRepo(t), [], { resumeSessionId: "gone-1" });

  assertFailure(run, "worker_failed", "start a new run");
  assert.equal(run.next, undefined);
});

test("a session that a live run is using cannot be resumed by its id", async (t) => {
  const [repo, bridge] = [makeRepo(t), startBridge(t)];
  const { runId } = await liveRun(bridge, repo, []);
  const look = () => bridge.call("wait_runs", { runIds: [runId], waitMs: 0 });
  const resumeSessionId = await eventually(async () => (await look()).runs[0].sessionId);

  const refusal = await bridge.delegate(repo, [], { resumeSessionId, mode: "read-only" });

  assert.equal(refusal.code, "busy");
});

test("a follow-up works after undo removed the empty folder that it starts in", async (t) => {
  const repo = makeRepo(t);
  const workspacePath = join(repo.path, "pkg");
  fs.mkdirSync(workspacePath);
  const { followUp, undo } = await finishedRun(t, repo, [{ write: "one.txt" }], { workspacePath });
  assertOk(await undo());

  assertOk(await followUp([{ write: "two.txt" }]));

  assert.ok(repo.has("pkg/two.txt"));
});

test("a follow-up is checked and repaired as its earlier run was, unless it says otherwise", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, withScripts(repo, { check: 'process.exitCode = fs.existsSync("fixed") ? 0 : 1' }));
  const first = await bridge.delegate(repo, [{ write: "a.txt" }], { check: true, repairs: 1 });

  const second = await follow(bridge, first, [{ write: "b.txt" }]);
  const unchecked = await follow(bridge, second, [{ write: "c.txt" }], { check: false });
  const review = await follow(bridge, second, [], { mode: "read-only" });
  const fixed = await follow(bridge, second, [{ write: "fixed" }]);

  assertFailure(second, "check_failed");
  assert.equal(second.check.rounds, 2);
  assert.deepEqual(
    [unchecked.status, unchecked.check, review.status, review.check],
    ["succeeded", undefined, "succeeded", undefined],
  );
  assert.equal(fixed.check.passed, true);
});

test("a hand-off starts a new session in the same copy, shown the answer and patch, without the other CLI's model", async (t) => {
  const repo = makeRepo(t);
  const recorder = makeRecorder(t, { modelArgs: ["<model>"], brief: true });
  const backends = { scripted: { ...SCRIPTED, modelArgs: ["<model>"] }, recorder: recorder.backend };
  const bridge = startBridge(t, { config: { backends } });
  const first = await bridge.delegate(repo, [{ write: "half.txt" }, { answer: "Half is done." }], {
    isolate: true,
    model: "big",
  });

  const run = assertOk(await follow(bridge, first, [], { backend: "recorder" }));

  assert.deepEqual([recorder.seen().args, recorder.seen().cwd], [[], first.isolatedPath]);
  assert.match(
    recorder.seen().stdin,
    /<answer>\nHalf is done\..*<patch>.*\+from the worker\n<\/patch>\n\nTask:\n\[\]$/s,
  );
  assert.deepEqual([run.backend, run.sessionId, listed(run)], ["recorder", "recorded-session", ["added half.txt"]]);
});

test("a hand-off never widens read-only", async (t) => {
  const bridge = startBridge(t);
  const review = await bridge.delegate(makeRepo(t), [], { mode: "read-only" });

  assertFailure(await follow(bridge, review, [], { backend: "sh" }), "unsupported", "read-only");
});

test("after a usage limit, next names the hand-off, which needs no session", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, withRules({ when: { type: "limit" }, problem: "rate_limited" }));
  const first = await bridge.delegate(repo, [{ write: "half.txt" }, event("limit"), { exit: 1 }]);

  const run = await bridge.call("delegate_task", {
    continueRunId: first.runId,
    backend: "sh",
    task: "cp half.txt all.txt",
  });

  assertFailure(first, "rate_limited");
  assert.match(first.next, RegExp(`^Call delegate_task with continueRunId "${first.runId}", another backend`));
  assert.deepEqual(listed(run), ["added all.txt"]);
  assert.match(run.warnings.join(), /sh was not shown the earlier answer/);
});
