// Apply and undo go by the files. A run's state describes what they did, and never gates them.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { pidIn, startBridge } from "../support/bridge.mjs";
import {
  assertOk,
  commitAll,
  dirtyRepo,
  finishedRun,
  git,
  headOf,
  isolatedRun,
  lines,
  stateOf,
} from "../support/checkout.mjs";
import { killEverything, NEEDS_LINUX } from "../support/processes.mjs";
import { makeRepo } from "../support/repo.mjs";

const statesOf = (bridge, ...runs) =>
  Promise.all(runs.map(async ({ runId }) => (await bridge.wait(runId)).changes.state));

test("a run that was stashed during its first undo is taken out by a second", async (t) => {
  const repo = makeRepo(t);
  const { undo } = await finishedRun(t, repo, [{ append: "base.txt" }]);

  repo.git("stash", "-q");
  assert.deepEqual(assertOk(await undo()).files, []);
  repo.git("stash", "pop", "-q");

  assert.deepEqual(assertOk(await undo()).files, ["base.txt"]);
  assert.equal(repo.read("base.txt"), "base\n");
});

test("apply brings back an applied run that the user wiped, and undo takes all of it out again", async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await finishedRun(t, repo, [{ append: "base.txt" }, { write: "new.txt" }]);
  repo.git("checkout", "-q", ".");

  assert.deepEqual(assertOk(await apply()).files, ["base.txt"]);
  assert.deepEqual(assertOk(await undo()).files, ["base.txt", "new.txt"]);
});

test("undo takes out an isolated run whose patch was applied by hand", async (t) => {
  const repo = makeRepo(t);
  const { run, apply, undo } = await isolatedRun(t, repo, [{ append: "base.txt" }]);
  fs.writeFileSync(repo.beside("patch"), run.changes.patch);
  repo.git("apply", repo.beside("patch"));

  assert.deepEqual(assertOk(await apply()).files, []);
  assertOk(await undo());

  assert.equal(repo.read("base.txt"), "base\n");
});

test("a repeat changes nothing, even after a merge, a commit and further edits", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const steps = [{ write: "a.txt", content: lines({ 10: "worker" }) }, ...commitAll("work")];
  const { apply, undo } = await finishedRun(t, repo, steps);

  for (const [at, call] of [apply, undo, apply].entries()) {
    assertOk(await call());
    repo.write("a.txt", repo.read("a.txt").replace(`line ${at}\n`, "later\n"));
    const before = stateOf(repo);

    const { files, warnings } = assertOk(await call());

    assert.deepEqual([files, stateOf(repo)], [[], before]);
    assert.match(warnings.join("\n"), /^[^\n]*nothing was changed\.$/);
  }
});

test("apply after undo gives back what undo found, where the user had converted its line endings", async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await finishedRun(t, repo, [{ write: "new.txt" }]);
  repo.write("new.txt", "from the worker\r\n");
  const found = stateOf(repo);

  assertOk(await undo());
  assertOk(await apply());

  assert.deepEqual(stateOf(repo), found);
});

test("an in-place run is written to another checkout as uncommitted files, and undone in each alone", async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t, null)];
  other.git("pull", "-q", repo.path, "main");
  const { run, apply, undo } = await finishedRun(t, repo, [{ write: "new.txt" }, ...commitAll("work")]);

  assert.deepEqual(assertOk(await apply({ workspacePath: other.path })).files, ["new.txt"]);
  assert.equal(other.git("status", "--short"), "?? new.txt\n");

  assert.ok(
    assertOk(await undo())
      .warnings.join()
      .includes(repo.path),
  );
  assert.deepEqual([other.has("new.txt"), repo.has("new.txt")], [false, true]);
  assertOk(await undo({ workspacePath: repo.path }));
  assert.deepEqual([repo.has("new.txt"), headOf(repo)], [false, run.gitBefore.head]);
});

test("an earlier run is applied and undone with the follow-up that includes it", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, followUp, undo } = await isolatedRun(t, repo, [{ write: "one.txt" }]);
  const later = await followUp([{ write: "two.txt" }]);
  const call = async (tool, args) => assertOk(await bridge.call(tool, { runId: later.runId, ...args }));

  await call("apply_run", { paths: ["two.txt"] });
  assert.deepEqual(await statesOf(bridge, run, later), ["unapplied", "partial"]);
  await call("apply_run");
  assert.deepEqual(await statesOf(bridge, run, later), ["applied", "applied"]);
  assertOk(await undo());
  assert.deepEqual(await statesOf(bridge, run, later), ["undone", "partial"]);
  await call("apply_run");
  await call("undo_run");
  assert.deepEqual(await statesOf(bridge, run, later), ["undone", "undone"]);
  assert.equal(repo.git("status", "--short"), "");
});

test("undoing a follow-up leaves an earlier run that was applied by itself", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, followUp, apply } = await isolatedRun(t, repo, [{ write: "one.txt" }, { write: "scrap" }]);
  const later = await followUp([{ append: "one.txt" }, { remove: "scrap" }, { write: "two.txt" }]);
  assertOk(await apply());
  const between = stateOf(repo);

  for (const tool of ["apply_run", "undo_run"]) assertOk(await bridge.call(tool, { runId: later.runId }));

  assert.deepEqual(stateOf(repo), between);
  assert.deepEqual(await statesOf(bridge, run, later), ["applied", "undone"]);
});

test("a follow-up arrives whole when the user has wiped its applied earlier run", async (t) => {
  const repo = makeRepo(t);
  const { bridge, followUp, apply } = await isolatedRun(t, repo, [{ write: "one.txt" }, { append: "base.txt" }]);
  const { runId } = await followUp([{ append: "base.txt" }]);
  assertOk(await apply());
  repo.git("stash", "-qu");

  assert.deepEqual(assertOk(await bridge.call("apply_run", { runId })).files, ["base.txt", "one.txt"]);
});

test("undo names each commit that it takes back", async (t) => {
  const { run, undo } = await finishedRun(t, makeRepo(t), [...commitAll("one"), ...commitAll("two")]);

  const { commits } = assertOk(await undo());

  assert.deepEqual(commits, run.commits.created);
});

test("evidence that came late needs force to undo, and the refusal names the commits", NEEDS_LINUX, async (t) => {
  const repo = makeRepo(t);
  const [base, killed] = [headOf(repo), startBridge(t)];
  const { runId } = await killed.delegate(repo, [{ write: "new.txt" }, { hang: repo.beside("pid") }], { waitMs: 0 });
  killEverything(killed, await pidIn(repo.beside("pid")));
  await killed.exited;
  for (const subject of ["first", "second", "third"]) repo.commit(subject);
  const [before, bridge] = [stateOf(repo), startBridge(t, { home: killed.home })];

  const refusal = await bridge.call("undo_run", { runId });

  assert.equal(refusal.code, "conflict");
  assert.match(refusal.error, /first.*second.*third.*force/s);
  assert.deepEqual(stateOf(repo), before);
  assert.doesNotMatch((await bridge.wait(runId)).next, /undo/);
  assert.equal(assertOk(await bridge.call("undo_run", { runId, force: true })).commits.length, 3);
  assert.equal(headOf(repo), base);
});

test("apply warns when it takes out uncommitted work, and undo gives that back", async (t) => {
  const repo = dirtyRepo(t);
  const { apply, undo } = await isolatedRun(t, repo, git("stash -qu"));
  const before = stateOf(repo);

  const { warnings } = assertOk(await apply());

  assert.match(warnings.join(), /uncommitted work.*: edited.txt, gone.txt, notes\/untracked.bin, staged.txt\./);
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("apply does not warn of uncommitted work that it builds on or moves", async (t) => {
  const steps = [{ append: "edited.txt" }, { rename: "notes", to: "docs" }, { remove: "clean.txt" }];
  const { apply } = await isolatedRun(t, dirtyRepo(t), steps);

  assert.deepEqual(assertOk(await apply()).warnings, []);
});

test("a file that the user took out before undo stays out of the next apply, until paths names it", async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await finishedRun(t, repo, [{ append: "base.txt" }, { write: "unwanted.txt" }]);
  repo.git("clean", "-fq");
  assertOk(await undo());

  const { state, files, warnings } = assertOk(await apply());

  assert.deepEqual([state, files], ["partial", ["base.txt"]]);
  assert.match(warnings.join(), /paths.*unwanted\.txt/);
  assert.equal(assertOk(await apply({ paths: ["unwanted.txt"] })).state, "applied");
});

test("a run's files are applied to a new clone, which lacks its commits, once the checkout is gone", async (t) => {
  const [repo, clone] = [makeRepo(t), makeRepo(t, null)];
  clone.git("pull", "-q", repo.path, "main");
  const { apply } = await finishedRun(t, repo, [{ write: "new.txt" }, ...commitAll("work")]);
  fs.renameSync(repo.path, repo.beside("lost"));

  assert.match(assertOk(await apply({ workspacePath: clone.path })).warnings.join(), /Only files changed/);

  assert.equal(clone.git("status", "--short"), "?? new.txt\n");
});

test("undo and apply of large files hold none of them in memory", NEEDS_LINUX, async (t) => {
  const [repo, size] = [makeRepo(t), 90 * 2 ** 20];
  const { bridge, run } = await finishedRun(t, repo, `for n in 1 2 3; do echo $n > $n; truncate -s ${size} $n; done`);
  const fresh = startBridge(t, { home: bridge.home });

  for (const tool of ["undo_run", "apply_run"])
    assert.equal((await fresh.call(tool, { runId: run.runId })).fileCount, 3);

  const peak = /VmHWM:\s+(\d+)/.exec(fs.readFileSync(`/proc/${fresh.child.pid}/status`, "utf8"))[1] / 1024;
  assert.ok(peak < 150, `${peak} MiB`);
  assert.equal(fs.statSync(`${repo.path}/3`).size, size);
});

test("a run is whole again when what was stashed during its undo is popped and the rest applied", async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await finishedRun(t, repo, [{ append: "base.txt" }, { write: "new.txt" }]);
  repo.git("stash", "-q");
  assertOk(await undo());
  repo.git("stash", "pop", "-q");

  const { state, files, warnings } = assertOk(await apply());

  assert.deepEqual([state, files, warnings], ["applied", ["new.txt"], []]);
  assert.deepEqual(assertOk(await undo()).files, ["base.txt", "new.txt"]);
});
