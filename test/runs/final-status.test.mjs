// A run's status says what happened, whatever the worker's exit status claims.
import assert from "node:assert/strict";
import { test } from "node:test";
import { isAlive, SCRIPTED, startBridge } from "../support/bridge.mjs";
import { assertFailure, event, makeClock, needs, runWhen, startHanging, withRules } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

test("a run that edits succeeds, with its answer, session, usage and denials", async (t) => {
  const usage = { emit: { type: "usage", input: 10, output: 2, cost: 0.25 } };
  const steps = [{ answer: "draft" }, { write: "new.txt" }, usage, usage, event("denial", "rm"), { answer: "done" }];

  const run = await startBridge(t).delegate(makeRepo(t), [...steps, { stderr: "a warning" }]);

  assert.deepEqual([run.ok, run.status, run.code, run.exitCode], [true, "succeeded", undefined, 0]);
  assert.deepEqual([run.answer, run.stderrTail, run.denials], ["done", "a warning", ["rm"]]);
  assert.deepEqual(run.usage, { inputTokens: 20, outputTokens: 4, costUsd: 0.5 });
  assert.match(run.sessionId, /^[0-9a-f-]{36}$/);
  assert.deepEqual([run.activity, run.commits, run.warnings, run.truncated], [undefined, null, [], []]);
});

test("no_changes is for an editing run that moved neither files nor refs", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);

  const idle = await bridge.delegate(repo, [{ answer: "All done!" }]);
  const tagged = await bridge.delegate(repo, [{ git: ["tag", "v1"] }]);
  const review = await bridge.delegate(repo, [event("denial", "Write"), { answer: "Fine." }], { mode: "read-only" });

  assert.deepEqual([idle.ok, idle.status, idle.changes.fileCount], [true, "no_changes", 0]);
  assert.deepEqual([tagged.status, review.status], ["succeeded", "succeeded"]);
});

test("exit 0 with every edit refused is denied", async (t) => {
  const run = await startBridge(t).delegate(makeRepo(t), [event("denial", "Write a.txt"), { answer: "All done!" }]);

  assertFailure(run, "denied");
  assert.deepEqual([run.status, run.exitCode, run.denials], ["failed", 0, ["Write a.txt"]]);
});

test("exit 0 with an error event fails, unless a later event clears it", async (t) => {
  const bridge = startBridge(t, withRules(...SCRIPTED.events, { when: { type: "recovered" }, error: "" }));
  const steps = [{ write: "new.txt" }, event("error", "out of turns")];

  const failed = await bridge.delegate(makeRepo(t), steps);
  const recovered = await bridge.delegate(makeRepo(t), [...steps, event("recovered")]);

  assertFailure(failed, "worker_failed", "out of turns");
  assert.deepEqual([failed.exitCode, failed.changes.fileCount, recovered.status], [0, 1, "succeeded"]);
});

test("a failing exit gives its status, its stderr and the edits so far", async (t) => {
  const run = await startBridge(t).delegate(makeRepo(t), [{ write: "half.txt" }, { stderr: "it broke" }, { exit: 3 }]);

  assertFailure(run, "worker_failed", "3");
  assert.deepEqual([run.status, run.exitCode, run.stderrTail, run.changes.fileCount], ["failed", 3, "it broke", 1]);
});

test("exit 0 after SIGTERM is still cancelled", needs("signals"), async (t) => {
  const bridge = startBridge(t);
  const steps = [{ write: "half.txt" }, { js: 'process.on("SIGTERM", () => process.exit(0))' }];
  const { runId } = await startHanging(bridge, makeRepo(t), steps);

  await bridge.call("cancel_run", { runId });
  const run = await bridge.wait(runId);

  assert.deepEqual([run.ok, run.status, run.exitCode], [false, "cancelled", 0]);
});

test("the deadline covers the queue and the worker, and the evidence is still taken", async (t) => {
  const [repo, clock] = [makeRepo(t), makeClock(t)];
  const bridge = startBridge(t, clock.options);
  const working = await startHanging(bridge, repo, [{ write: "half.txt" }]);
  const queued = await bridge.delegate(repo, [], { waitMs: 0, timeoutMs: 600_000 });

  clock.advance(600_000);
  const neverStarted = await bridge.wait(queued.runId);
  assert.ok(isAlive(working.pid));
  clock.advance(3_000_000);
  const run = await bridge.wait(working.runId);

  assert.deepEqual([neverStarted.status, neverStarted.changes], ["timed_out", null]);
  assert.deepEqual([run.ok, run.status, run.changes.fileCount, isAlive(working.pid)], [false, "timed_out", 1, false]);
});

test("a run that ends in the queue says that no worker started, and what it waited for", async (t) => {
  const [repo, bridge] = [makeRepo(t), startBridge(t)];
  const holder = await startHanging(bridge, repo);
  const { runId } = await bridge.delegate(repo, [], { waitMs: 0 });
  await runWhen(bridge, runId, (run) => run.activity.text.startsWith("Queued"));

  const run = await bridge.call("cancel_run", { runId });

  assert.match(run.error, RegExp(`No worker had started.*${holder.runId}`));
});

test("a fetch in the background does not hide that every edit was refused", async (t) => {
  const steps = [{ emit: { type: "denial", text: "Write a" } }, { git: ["update-ref", "refs/remotes/o/main", "HEAD"] }];

  const run = await startBridge(t).delegate(makeRepo(t), steps);

  assert.equal(run.code, "denied");
});
