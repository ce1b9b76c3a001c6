// Which commits and ref moves are reported as the worker's.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { delimiter, join } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { commitAll, finishedRun, git, headOf, listed, POSIX, REFTABLE, sinceGit } from "../support/checkout.mjs";
import { runWhen, startHeld } from "../support/checks.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const subjects = (run) => run.commits.created.map((commit) => commit.subject).sort();
const counts = (run) => [run.commits.createdCount, run.commits.otherCount];
const moved = (run, name) => run.commits.refsChanged.find(({ ref }) => ref === name);

/** `main`, and `side` with one more commit. */
function withSideBranch(t) {
  const repo = makeRepo(t);
  repo.git("checkout", "-q", "-b", "side");
  repo.write("side.txt", "side\n");
  repo.commit("side work");
  repo.git("checkout", "-q", "main");
  return repo;
}

/** A repository whose `origin` is two commits ahead. */
function behindOrigin(t) {
  const [origin, repo] = [makeRepo(t), makeRepo(t, null)];
  repo.git("remote", "add", "origin", origin.path);
  repo.git("pull", "-q", "origin", "main");
  for (const name of ["one", "two"]) {
    origin.write(`${name}.txt`, `${name}\n`);
    origin.commit(`upstream ${name}`);
  }
  return repo;
}

test("commits is null when HEAD and every ref stayed put", async (t) => {
  const { run } = await finishedRun(t, makeRepo(t), [{ write: "new.txt" }]);

  assert.equal(run.commits, null);
});

test("a commit is reported with the ref it moved, and an empty one is still a change", async (t) => {
  const repo = makeRepo(t);
  const before = headOf(repo);

  const { run } = await finishedRun(t, repo, commitAll("a subject: with\ttab and é"));

  assert.equal(run.status, "succeeded");
  assert.deepEqual(run.commits.created, [{ id: headOf(repo), subject: "a subject: with\ttab and é" }]);
  assert.deepEqual(moved(run, "refs/heads/main"), { ref: "refs/heads/main", before, after: headOf(repo) });
  assert.deepEqual(counts(run), [1, 0]);
});

test("the first commit on an unborn branch is the worker's", async (t) => {
  const { run } = await finishedRun(t, makeRepo(t, null), [{ write: "first.txt" }, ...commitAll("first")]);

  assert.deepEqual([subjects(run), listed(run)], [["first"], ["added first.txt"]]);
  assert.equal(moved(run, "refs/heads/main").before, "");
});

test("a commit on a detached HEAD is the worker's", async (t) => {
  const repo = makeRepo(t);
  repo.git("checkout", "-q", "--detach");

  const { run } = await finishedRun(t, repo, commitAll("detached"));

  assert.deepEqual(subjects(run), ["detached"]);
});

test("commits on another branch, or reachable only by a tag, are counted once", async (t) => {
  const { run } = await finishedRun(t, makeRepo(t), [
    ...git("checkout -q -b feature"),
    { write: "feature.txt" },
    ...commitAll("on a branch"),
    ...git("branch twin", "tag light", "checkout -q --detach main"),
    ...commitAll("tagged"),
    ...git("tag -a -m note annotated", "checkout -q main"),
  ]);

  assert.deepEqual(subjects(run), ["on a branch", "tagged"]);
  assert.deepEqual(counts(run), [2, 0]);
  assert.deepEqual(listed(run), []);
  assert.equal(run.commits.refsChanged.length, 4);
});

test("an amend, a cherry-pick, a revert, a merge and a rebase all create commits", async (t) => {
  const { run } = await finishedRun(t, withSideBranch(t), [
    ...commitAll("replaced"),
    ...git("commit -q --amend --allow-empty -m amended", "cherry-pick side", "revert --no-edit HEAD"),
    ...git("checkout -q -b rebased side", "rebase -q --reapply-cherry-picks main"),
    ...git("checkout -q main", "merge -q --no-ff -m merged rebased"),
  ]);

  assert.deepEqual(subjects(run), ['Revert "side work"', "amended", "merged", "side work", "side work"]);
  assert.deepEqual(counts(run), [5, 0]);
});

for (const command of ["checkout -q side", "reset -q --hard side", "merge -q --ff-only side"]) {
  test(`git ${command} changes files but creates no commit`, async (t) => {
    const { run } = await finishedRun(t, withSideBranch(t), git(command));

    assert.deepEqual([listed(run), counts(run)], [["added side.txt"], [0, 0]]);
  });
}

test("switching to a branch at the same commit is reported", async (t) => {
  const repo = makeRepo(t);
  repo.git("branch", "twin");

  const { run } = await finishedRun(t, repo, git("checkout -q twin"));

  assert.match(run.git.headRef, /twin$/);
  assert.deepEqual([run.status, counts(run)], ["succeeded", [0, 0]]);
});

test("an earlier commit of the user's that the worker recovers is not the worker's", async (t) => {
  const repo = makeRepo(t);
  repo.commit("dropped by the user");
  const dropped = headOf(repo);
  repo.git("reset", "-q", "--hard", "HEAD~");

  const { run } = await finishedRun(t, repo, git(`reset -q --hard ${dropped}`));

  assert.deepEqual(counts(run), [0, 1]);
});

test("a deleted branch is reported with where it was", async (t) => {
  const repo = withSideBranch(t);
  const before = headOf(repo, "side");

  const { run } = await finishedRun(t, repo, git("branch -q -D side"));

  assert.deepEqual(run.commits.refsChanged, [{ ref: "refs/heads/side", before, after: "" }]);
});

test("a commit that the worker deletes and prunes does not cost the evidence", async (t) => {
  const { run } = await finishedRun(t, withSideBranch(t), [
    ...git("branch -q -D side", "reflog expire --expire=now --all", "gc -q --prune=now"),
    { write: "new.txt" },
    ...commitAll("after pruning"),
  ]);

  assert.deepEqual(listed(run), ["added new.txt"]);
  assert.equal(run.commits.createdCount + run.commits.otherCount, 1);
});

test("refs to a blob or a tree are fine", async (t) => {
  const repo = makeRepo(t);
  repo.git("tag", "old-blob", "HEAD:base.txt");

  const steps = [...git("tag blob HEAD:base.txt", "tag -a -m note tree HEAD^{tree}"), ...commitAll("work")];
  const { run } = await finishedRun(t, repo, steps);

  assert.equal(moved(run, "refs/tags/blob").after, headOf(repo, "HEAD:base.txt"));
  assert.deepEqual(counts(run), [1, 0]);
});

for (const [kind, commands] of Object.entries({
  "to a remote branch": ["fetch -q origin"],
  "to several refs, several times": [
    "fetch -q origin main:copy",
    "fetch -q origin main:refs/tags/t",
    "fetch -q origin",
  ],
  "and fast-forwarded": ["pull -q --ff-only origin main"],
  "and cherry-picked as a fast-forward": ["fetch -q origin", "cherry-pick --ff origin/main~ origin/main"],
  "and rebased onto": ["pull -q --rebase origin main"],
})) {
  test(`commits fetched ${kind} are never the worker's`, async (t) => {
    const { run } = await finishedRun(t, behindOrigin(t), [...git(...commands), ...commitAll("own")]);

    assert.deepEqual([subjects(run), counts(run)], [["own"], [1, 2]]);
  });
}

test("a commit made meanwhile in another worktree is not the worker's", async (t) => {
  const repo = makeRepo(t);
  repo.git("worktree", "add", "-q", "-b", "other", repo.beside("other"));

  const { run } = await finishedRun(t, repo, git("-C ../other commit -q --allow-empty -m elsewhere"));

  assert.deepEqual(counts(run), [0, 1]);
});

test("thousands of refs cost no more Git processes than a few", POSIX, async (t) => {
  const bin = makeFolder(t);
  const log = join(bin, "calls");
  const wrapper = `#!/bin/sh\necho >> "${log}"\nPATH="\${PATH#*:}" exec git "$@"\n`;
  fs.writeFileSync(join(bin, "git"), wrapper, { mode: 0o755 });
  const bridge = { env: { PATH: bin + delimiter + process.env.PATH } };
  async function processesFor(count) {
    const repo = makeRepo(t);
    const head = headOf(repo);
    const refs = (prefix) => Array.from({ length: count }, (_, n) => `${head} refs/tags/${prefix}${n}\n`).join("");
    repo.write(".git/packed-refs", refs("old"));
    fs.writeFileSync(log, "");
    // With no new file, Git would rewrite the index only sometimes, and a rewritten one is read again.
    const steps = [{ write: "new.txt" }, ...commitAll("work"), { append: ".git/packed-refs", content: refs("new") }];
    const { run } = await finishedRun(t, repo, steps, { bridge });
    assert.deepEqual(counts(run), [1, 0]);
    return fs.statSync(log).size;
  }

  const few = await processesFor(2);

  assert.ok(few > 2);
  assert.equal(await processesFor(3000), few);
});

test("with refs in a reftable, only this run's commits count as created", sinceGit("2.45"), async (t) => {
  const repo = makeRepo(t, undefined, REFTABLE);
  repo.commit("dropped before the run");
  const dropped = headOf(repo);
  repo.git("reset", "-q", "--hard", "HEAD~");

  const { run } = await finishedRun(t, repo, [...git(`reset -q --hard ${dropped}`), ...commitAll("work")]);

  assert.deepEqual([subjects(run), counts(run)], [["work"], [1, 1]]);
});

test("a commit with no message is counted, and hides no other", async (t) => {
  const steps = [...git("commit -q --allow-empty --allow-empty-message --message="), ...commitAll("work")];

  const { run } = await finishedRun(t, makeRepo(t), steps);

  assert.deepEqual(subjects(run), ["", "work"]);
});

test("a branch that the user makes meanwhile is not an isolated worker's change", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId, release } = await startHeld(bridge, repo, [], { isolate: true });
  await runWhen(bridge, runId, (run) => run.gitBefore);
  repo.git("branch", "mine");

  release();
  const run = await bridge.wait(runId);

  assert.equal(run.status, "no_changes");
});
