// Runs that outlast the call: waiting, watching and cancelling by id, from any server.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { eventually, isAlive, pidIn, startBridge } from "../support/bridge.mjs";
import { contents, listRuns, makeClock, peek, runWhen, startHanging, startHeld } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

test("a live Run says what the worker last did, how long ago, and what to call next", async (t) => {
  const [repo, clock] = [makeRepo(t), makeClock(t)];
  const bridge = startBridge(t, clock.options);
  const { runId } = await startHanging(bridge, repo, [{ emit: { type: "activity", text: "Edit a.txt" } }]);
  await runWhen(bridge, runId, (run) => run.activity.text === "Edit a.txt");

  clock.advance(90_000);
  const run = await peek(bridge, runId);

  assert.deepEqual([run.ok, run.status, run.exitCode, run.changes], [true, "running", null, null]);
  assert.ok(run.activity.ageMs >= 90_000 && run.durationMs >= run.activity.ageMs);
  assert.match(run.next, /wait_runs/);
  assert.match([run.next, ...run.warnings].join(), /not edit.*isolate/s);
});

test("a queued Run names the run it waits for, and starts when that one ends", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const first = await startHanging(bridge, repo);
  const { runId } = await bridge.delegate(repo, [{ write: "second.txt" }], { waitMs: 0 });

  const queued = await runWhen(bridge, runId, (run) => run.activity.text.includes(first.runId));
  await bridge.call("cancel_run", { runId: first.runId });

  assert.deepEqual([queued.status, (await bridge.wait(runId)).status], ["queued", "succeeded"]);
});

test("another server sees a live run's activity and logs, and then gets the same result", async (t) => {
  const repo = makeRepo(t);
  const owner = startBridge(t);
  const other = startBridge(t, { home: owner.home });
  const early = [{ stdout: "early out\n" }, { stderr: "early err\n" }, { emit: { type: "activity", text: "busy" } }];
  const result = owner.delegate(repo, [...early, { until: repo.beside("go") }, { write: "new.txt" }]);

  const { runId } = await eventually(async () => (await listRuns(other, repo))[0]);
  await runWhen(other, runId, (run) => run.activity.text === "busy");
  await eventually(async () => (await other.read(runId, "stdout")).includes("early out\n"));
  await eventually(async () => (await other.read(runId, "stderr")) === "early err\n");
  const waiting = other.wait(runId);
  fs.writeFileSync(repo.beside("go"), "");

  assert.equal((await waiting).status, "succeeded");
  assert.deepEqual(await waiting, await result);
});

for (const who of ["its own server", "another server"]) {
  test(`cancel_run from ${who} answers once the worker is gone, and spares other runs`, async (t) => {
    const [repo, other] = [makeRepo(t), makeRepo(t)];
    const owner = startBridge(t);
    const caller = who === "another server" ? startBridge(t, { home: owner.home }) : owner;
    const { runId, pid } = await startHanging(owner, repo, [{ write: "half.txt" }]);
    const bystander = await startHanging(owner, other);

    const { result } = await caller.request("tools/call", { name: "cancel_run", arguments: { runId } });

    const run = result.structuredContent;
    assert.deepEqual([isAlive(pid), isAlive(bystander.pid)], [false, true]);
    assert.deepEqual(
      [run.ok, Boolean(result.isError), run.status, run.treeTerminated],
      [true, false, "cancelled", true],
    );
    assert.equal(run.changes.files[0].path, "half.txt");
  });
}

test("cancel_run is harmless on a finished run", async (t) => {
  const bridge = startBridge(t);
  const run = await bridge.delegate(makeRepo(t), [{ write: "new.txt" }]);

  assert.deepEqual(await bridge.call("cancel_run", { runId: run.runId }), run);
  assert.deepEqual(await bridge.wait(run.runId), run);
});

test("wait_runs keeps the order asked, and waits for any, for all, or until waitMs", async (t) => {
  const bridge = startBridge(t);
  const [slow, quick] = [await startHeld(bridge, makeRepo(t), [{ exit: 1 }]), await startHeld(bridge, makeRepo(t))];
  const runIds = [slow.runId, quick.runId];
  for (const runId of runIds) await runWhen(bridge, runId, (run) => run.status === "running");
  const statuses = async (args) => {
    const { runs } = await bridge.call("wait_runs", { runIds, ...args });
    assert.deepEqual([runs[0].runId, runs[1].runId], runIds);
    return runs.map((run) => run.status);
  };
  const [all, any] = [statuses({}), statuses({ until: "any" })];

  assert.deepEqual(await statuses({ waitMs: 50 }), ["running", "running"]);
  quick.release();
  assert.deepEqual(await any, ["running", "no_changes"]);
  slow.release();
  assert.deepEqual(await all, ["failed", "no_changes"]);
});

test("a server runs 8 workers at once and queues the ninth, until any one ends", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const live = await Promise.all(
    Array.from({ length: 8 }, () => startHanging(bridge, repo, [], { mode: "read-only" })),
  );
  const ninth = (file, waitMs) => bridge.delegate(repo, [{ hang: repo.beside(file) }], { mode: "read-only", waitMs });

  const abandoned = await ninth("abandoned", 0);
  await bridge.call("cancel_run", { runId: abandoned.runId });
  const queued = await ninth("ninth", 500);
  assert.equal(queued.status, "queued");
  assert.match(queued.activity.text, /8/);
  await bridge.call("cancel_run", { runId: live[3].runId });

  assert.ok(isAlive(await pidIn(repo.beside("ninth"))));
  assert.equal(fs.existsSync(repo.beside("abandoned")), false);
});

test("workspace_status lists this checkout's runs without queueing or writing", async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const bridge = startBridge(t);
  const finished = await bridge.delegate(repo, []);
  await bridge.delegate(other, []);
  const live = await startHanging(bridge, repo, [{ write: "base.txt" }]);
  const before = contents(repo.path);

  const status = await bridge.call("workspace_status", { workspacePath: repo.path });

  assert.deepEqual(
    status.runs.map((run) => [run.runId, run.status]),
    [
      [live.runId, "running"],
      [finished.runId, "no_changes"],
    ],
  );
  assert.deepEqual([status.worktreeRoot, status.git.changedFiles], [repo.path, ["base.txt"]]);
  assert.deepEqual(contents(repo.path), before);
});
