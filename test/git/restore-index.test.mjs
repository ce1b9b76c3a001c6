// What undo and apply do to the index, the stash and unfinished merges.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import {
  assertOk,
  commitAll,
  dirtyRepo,
  finishedRun,
  git,
  headOf,
  STORAGES,
  stateOf,
  withClash,
} from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

/** A worker step that runs a Git command which stops at a conflict. */
const clashing = (...args) => ({
  js: `import { spawnSync } from "node:child_process"; spawnSync("git", ${JSON.stringify(args)});`,
});

function withStash(t, ...subjects) {
  const repo = makeRepo(t);
  for (const subject of subjects) {
    repo.write("base.txt", `${subject}\n`);
    repo.git("stash", "push", "-q", "-m", subject);
  }
  return repo;
}

test("undo brings back the stages of a conflict that the worker resolved", async (t) => {
  const repo = makeRepo(t);
  repo.write("base.txt", "stashed\n");
  repo.git("stash", "-q");
  repo.write("base.txt", "committed\n");
  repo.commit();
  assert.throws(() => repo.git("stash", "apply"));
  const before = stateOf(repo);
  const { undo } = await finishedRun(t, repo, [{ write: "base.txt" }, { git: ["add", "base.txt"] }]);

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

for (const [storage, options, needed] of STORAGES) {
  for (const command of ["merge", "cherry-pick", "revert", "rebase"]) {
    test(`undo ends an unfinished ${command} and apply resumes it, with refs in ${storage}`, needed, async (t) => {
      const repo = withClash(t, options);
      const before = repo.git("status");
      const { undo, apply } = await finishedRun(t, repo, [clashing(command, "side")]);
      const after = repo.git("status");
      assert.match(after, RegExp(`git ${command} --abort`));

      assertOk(await undo());
      assert.equal(repo.git("status"), before);
      assertOk(await apply());
      assert.equal(repo.git("status"), after);
    });
  }
}

test("undo changes nothing while Git holds the index, and works afterwards", async (t) => {
  const repo = dirtyRepo(t);
  const before = stateOf(repo);
  const { undo } = await finishedRun(t, repo, [{ append: "edited.txt" }, { write: "new.txt" }, ...commitAll("work")]);
  const after = stateOf(repo);
  repo.write(".git/index.lock", "");

  assert.match((await undo()).error, /index\.lock/);
  assert.deepEqual(stateOf(repo), after);

  fs.rmSync(join(repo.path, ".git/index.lock"));
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("a mere refresh of the index does not stop the commit from going back", async (t) => {
  const repo = makeRepo(t);
  const base = headOf(repo);
  const { undo } = await finishedRun(t, repo, [{ write: "new.txt" }, ...commitAll("work")]);
  fs.utimesSync(join(repo.path, "base.txt"), 1, 1);
  repo.git("status");

  assertOk(await undo());

  assert.deepEqual([headOf(repo), repo.git("status", "--short")], [base, ""]);
});

for (const command of ["stash pop -q", "stash drop -q stash@{1}", "stash clear"]) {
  test(`undo brings back the user's stash entries after git ${command}`, async (t) => {
    const repo = withStash(t, "older", "newer");
    const entries = () => repo.git("stash", "list", "--format=%H %gs").split("\n").sort();
    const before = entries();
    const { run, undo, apply } = await finishedRun(t, repo, git(command));
    assert.match(run.warnings.join(), /stash.*undo_run/);

    for (const call of [undo, apply, undo]) assertOk(await call());

    assert.deepEqual([entries(), repo.read("base.txt")], [before, "base\n"]);
  });
}

test("undo leaves out a stash entry that the user dropped after the run", async (t) => {
  const repo = withStash(t, "mine");
  const { run, undo } = await finishedRun(t, repo, [{ write: "new.txt" }]);
  repo.git("stash", "drop", "-q");

  assertOk(await undo());

  assert.deepEqual([run.warnings, repo.git("stash", "list")], [[], ""]);
});

test("after an undone merge, rerere does not take the next commit for its resolution", async (t) => {
  const repo = withClash(t, { config: { "rerere.enabled": "true" } });
  const { undo } = await finishedRun(t, repo, [clashing("merge", "side")]);

  assertOk(await undo());
  repo.commit("unrelated");

  assert.throws(() => repo.git("merge", "side"));
  assert.match(repo.read("base.txt"), /^side$/m);
});

test("when the user has staged a run's edit, undo says that the index keeps it", async (t) => {
  const repo = makeRepo(t);
  const { undo } = await finishedRun(t, repo, [{ append: "base.txt" }]);
  repo.git("add", "-A");

  assert.match(assertOk(await undo()).warnings.join(), /Only files changed.*index/);
  assert.equal(repo.git("status", "--porcelain"), "MM base.txt\n");
});

test("with rerere on, a reset that changes nothing does not stop the commit from going back", async (t) => {
  const repo = makeRepo(t, undefined, { config: { "rerere.enabled": "true" } });
  const { run, undo } = await finishedRun(t, repo, commitAll("work"));
  repo.git("reset", "-q");

  assertOk(await undo());

  assert.equal(headOf(repo), run.gitBefore.head);
});

test("an undo that fails leaves the stash alone", async (t) => {
  const repo = withStash(t, "mine");
  const { undo } = await finishedRun(t, repo, [...git("stash pop -q"), ...commitAll("work")]);
  repo.write(".git/index.lock", "");

  assert.deepEqual([(await undo()).ok, repo.git("stash", "list")], [false, ""]);
});

test("a conflict that the worker resolved to HEAD's version goes back and forth", async (t) => {
  const repo = withClash(t);
  assert.throws(() => repo.git("merge", "side"));
  const before = stateOf(repo);
  const { undo, apply } = await finishedRun(t, repo, git("checkout --ours base.txt", "add base.txt"));
  const after = stateOf(repo);

  for (const [decide, expected] of [
    [undo, before],
    [apply, after],
    [undo, before],
  ]) {
    assertOk(await decide());
    assert.deepEqual(stateOf(repo), expected);
  }
});
