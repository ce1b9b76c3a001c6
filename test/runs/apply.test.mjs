// When, where and how often a run can be applied or undone.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { assertOk, dirtyRepo, filesIn, finishedRun, lines, listed, liveRun, stateOf } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

test("undo takes a run out, apply brings it back, and each names the files and the new state", async (t) => {
  const repo = dirtyRepo(t);
  const before = stateOf(repo);
  const steps = [{ append: "edited.txt" }, { remove: "clean.txt" }, { write: "deep/er/new.txt" }];
  const { bridge, run, apply, undo } = await finishedRun(t, repo, steps);
  const after = stateOf(repo);

  const undone = assertOk(await undo());
  assert.deepEqual([undone.runId, undone.state], [run.runId, "undone"]);
  assert.deepEqual(undone.files.toSorted(), ["clean.txt", "deep/er/new.txt", "edited.txt"]);
  assert.deepEqual(stateOf(repo), before);
  assert.equal(repo.has("deep"), false);
  assert.equal((await bridge.wait(run.runId)).changes.state, "undone");

  const applied = assertOk(await apply());
  assert.deepEqual([applied.state, applied.files.toSorted()], ["applied", undone.files.toSorted()]);
  assert.deepEqual(stateOf(repo), after);
});

test("undo works on a failed run, from another server", async (t) => {
  const repo = makeRepo(t);
  const first = startBridge(t);
  const { runId, status } = await first.delegate(repo, [{ append: "base.txt" }, { exit: 1 }]);
  await first.stop();

  assertOk(await startBridge(t, { home: first.home }).call("undo_run", { runId }));

  assert.deepEqual([status, repo.read("base.txt")], ["failed", "base\n"]);
});

test("two servers that apply one run at once apply it once", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const { bridge, run, apply } = await finishedRun(t, repo, [{ append: "a.txt" }], { isolate: true });
  const other = startBridge(t, { home: bridge.home });
  await other.ready;

  const results = await Promise.all([apply(), other.call("apply_run", { runId: run.runId })]);

  assert.ok(results.some((result) => result.ok));
  assert.equal(repo.read("a.txt"), `${lines()}from the worker\n`);
});

test("apply, undo and discard refuse a live run, which goes on", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId } = await liveRun(bridge, repo, [{ write: "new.txt" }], { isolate: true });

  for (const tool of ["apply_run", "undo_run", "discard_run"]) {
    assert.equal((await bridge.call(tool, { runId })).code, "busy");
  }

  assert.equal(repo.has("new.txt"), false);
  assert.deepEqual(listed(await bridge.call("cancel_run", { runId })), ["added new.txt"]);
});

test("undo waits for the run that holds the lock", async (t) => {
  const repo = makeRepo(t);
  const { bridge, undo } = await finishedRun(t, repo, [{ write: "first.txt" }]);
  const { runId } = await liveRun(bridge, repo, [], { allowDirty: true });

  const undoing = undo();
  const status = await bridge.call("workspace_status", { workspacePath: repo.path });
  const second = await bridge.call("cancel_run", { runId });

  assertOk(await undoing);
  assert.deepEqual([status.git.changedFiles, listed(second)], [["first.txt"], []]);
  assert.equal(repo.has("first.txt"), false);
});

test("a live in-place run tells the caller not to edit there, and points to isolate", async (t) => {
  const bridge = startBridge(t);
  const { runId } = await liveRun(bridge, makeRepo(t), []);

  const [live] = (await bridge.call("wait_runs", { runIds: [runId], waitMs: 0 })).runs;

  assert.match([live.next, ...live.warnings].join(" "), /not edit.*isolate/is);
});

test("apply and undo refuse a read-only run", async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await finishedRun(t, repo, [{ write: "someone-else.txt" }], { mode: "read-only" });

  for (const refusal of [await undo(), await apply()]) {
    assert.equal(refusal.ok, false);
    assert.match(refusal.error, /read-only/);
  }
  assert.ok(repo.has("someone-else.txt"));
});

test("with force, undo gives back what a read-only run overwrote, and apply what undo found", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\n" });
  for (const name of [".env", "notes.txt"]) repo.write(name, "mine\n");
  const before = filesIn(repo.path);
  const steps = [{ write: ".env" }, { remove: "notes.txt" }];
  const { run, apply, undo } = await finishedRun(t, repo, steps, { mode: "read-only" });
  const after = filesIn(repo.path);

  assert.match(run.warnings.join(), /undo_run with force/);
  assertOk(await undo({ force: true }));
  assert.deepEqual(filesIn(repo.path), before);
  assertOk(await apply());
  assert.deepEqual(filesIn(repo.path), after);
});

test("undo follows a checkout that has moved, when it is told where", async (t) => {
  const repo = makeRepo(t);
  const before = filesIn(repo.path);
  const { undo } = await finishedRun(t, repo, [{ append: "base.txt" }, { write: "new.txt" }]);
  fs.renameSync(repo.path, repo.beside("moved"));

  assert.equal((await undo()).ok, false);
  assertOk(await undo({ workspacePath: repo.beside("moved") }));

  assert.deepEqual(filesIn(repo.beside("moved")), before);
  assert.equal(fs.existsSync(repo.path), false);
});

test("a run can be applied to another checkout, and undone there", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const other = makeRepo(t, { "a.txt": lines({ 0: "other" }) });
  const { apply, undo } = await finishedRun(t, repo, [{ append: "a.txt" }], { isolate: true });

  assertOk(await apply({ workspacePath: other.path }));
  assert.deepEqual([other.read("a.txt"), repo.read("a.txt")], [`${lines({ 0: "other" })}from the worker\n`, lines()]);

  assertOk(await undo({ workspacePath: other.path }));
  assert.equal(other.read("a.txt"), lines({ 0: "other" }));
});

test("undo goes to the checkout that the run was applied to", async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const { apply, undo } = await finishedRun(t, repo, [{ write: "new.txt" }], { isolate: true });
  assertOk(await apply({ workspacePath: other.path }));

  assertOk(await undo());

  assert.equal(other.has("new.txt"), false);
});

test("an undo aimed at the wrong checkout does not use up the run's undo", async (t) => {
  const repo = makeRepo(t);
  const { undo } = await finishedRun(t, repo, [{ write: "new.txt" }]);

  await undo({ workspacePath: makeRepo(t).path });
  assertOk(await undo());

  assert.equal(repo.has("new.txt"), false);
});
