// What undo and apply do to HEAD, branches and commits.
import assert from "node:assert/strict";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import {
  assertOk,
  commitAll,
  dirtyRepo,
  finishedRun,
  git,
  gitStateOf,
  headOf,
  STORAGES,
  stateOf,
  withClash,
} from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

for (const [kind, make, steps] of [
  ["its branch", dirtyRepo, []],
  ["a new branch", dirtyRepo, [{ git: ["checkout", "-q", "-b", "feature"] }]],
  ["a HEAD that it detached", dirtyRepo, [{ git: ["checkout", "-q", "--detach"] }]],
  ["an unborn branch", (t) => makeRepo(t, null), []],
]) {
  test(`a worker's commit on ${kind} goes back with undo, and forward with apply`, async (t) => {
    const repo = make(t);
    const { refs: _, ...before } = stateOf(repo);
    const work = [...steps, { write: "new.txt" }, ...commitAll("work"), { write: "later.txt" }, { git: ["add", "."] }];
    const { apply, undo } = await finishedRun(t, repo, work);
    const after = stateOf(repo);

    assertOk(await undo());
    const { refs: __, ...undone } = stateOf(repo);
    assert.deepEqual(undone, before);
    assertOk(await apply());
    assert.deepEqual(stateOf(repo), after);
  });
}

test("undoing a switch of branch moves neither branch", async (t) => {
  const repo = makeRepo(t);
  repo.git("branch", "old");
  repo.write("newer.txt", "newer\n");
  repo.commit();
  const before = stateOf(repo);
  const { undo } = await finishedRun(t, repo, [{ git: ["checkout", "-q", "old"] }]);

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

for (const [event, act] of Object.entries({
  "the user has committed since": (repo) => repo.commit("later"),
  "the user has switched branch": (repo) => repo.git("checkout", "-q", "-b", "other"),
  "the user has staged something"(repo) {
    repo.write("later.txt", "later\n");
    repo.git("add", "later.txt");
  },
  "the commit is pushed"(repo) {
    repo.git("init", "-q", "--bare", repo.beside("origin"));
    repo.git("remote", "add", "origin", repo.beside("origin"));
    repo.git("push", "-q", "origin", "main");
  },
})) {
  test(`when ${event}, undo changes only files and says so`, async (t) => {
    const repo = makeRepo(t);
    const { undo } = await finishedRun(t, repo, [{ append: "base.txt" }, ...commitAll("work")]);
    act(repo);
    const before = gitStateOf(repo);

    const undone = assertOk(await undo());

    assert.equal(repo.read("base.txt"), "base\n");
    assert.deepEqual(gitStateOf(repo), before);
    assert.match(undone.warnings.join("\n"), /only (the )?files/i);
  });
}

test("runs that each committed can be undone in turn, last first", async (t) => {
  const repo = dirtyRepo(t);
  const before = stateOf(repo);
  const first = await finishedRun(t, repo, [{ append: "edited.txt" }, ...commitAll("first")]);
  const second = await finishedRun(t, repo, [{ append: "edited.txt" }, ...commitAll("second")]);

  assertOk(await second.undo());
  assertOk(await first.undo());

  assert.deepEqual(stateOf(repo), before);
});

test("undoing a commit leaves the files outside a sparse checkout outside it", async (t) => {
  const repo = makeRepo(t, { "in/a.txt": "a\n", "out/b.txt": "b\n" });
  repo.git("checkout", "-q", "-b", "side");
  repo.write("out/b.txt", "side\n");
  repo.commit();
  repo.git("checkout", "-q", "main");
  repo.git("sparse-checkout", "init", "--cone");
  repo.git("sparse-checkout", "set", "in");
  const before = stateOf(repo);
  const { undo } = await finishedRun(t, repo, [{ git: ["merge", "-q", "side"] }]);

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

for (const [storage, options, needed] of STORAGES) {
  test(`undoing the end of the user's merge brings back its autostash, with refs in ${storage}`, needed, async (t) => {
    const repo = withClash(t, options);
    repo.write("other.txt", "mine\n");
    assert.throws(() => repo.git("merge", "--autostash", "side"));
    const { undo } = await finishedRun(t, repo, [{ write: "base.txt" }, ...commitAll("merged")]);

    assertOk(await undo());
    repo.git("merge", "--abort");

    assert.equal(repo.read("other.txt"), "mine\n");
  });
}

for (const command of ["rebase -q origin/main", "merge -q --no-edit origin/main", "reset -q --hard origin/main"]) {
  test(`commits that came from a remote by git ${command} do not count as pushed`, async (t) => {
    const repo = makeRepo(t);
    for (const name of ["theirs", "mine"]) {
      repo.git("checkout", "-q", "-b", name, "main");
      repo.write(`${name}.txt`, "new\n");
      repo.commit();
    }
    repo.git("update-ref", "refs/remotes/origin/main", "theirs");
    const before = stateOf(repo);
    const { undo } = await finishedRun(t, repo, git(command));

    assert.deepEqual(assertOk(await undo()).warnings, []);
    assert.deepEqual(stateOf(repo), before);
  });
}

test("an amended commit goes back in a sparse partial clone", async (t) => {
  const origin = makeRepo(
    t,
    { "in/a.txt": "a\n", "out/b.txt": "b\n" },
    { config: { "uploadpack.allowFilter": "true" } },
  );
  origin.write("out/b.txt", "never fetched\n");
  origin.commit();
  const repo = makeRepo(t, null);
  repo.git("remote", "add", "origin", pathToFileURL(origin.path).href);
  repo.git("fetch", "-q", "--filter=blob:none", "origin");
  repo.git("sparse-checkout", "init", "--cone");
  repo.git("sparse-checkout", "set", "in");
  repo.git("checkout", "-q", "-B", "main", "origin/main");
  const before = stateOf(repo);
  const { undo } = await finishedRun(t, repo, [{ append: "in/a.txt" }, ...git("commit -qa --amend --no-edit")]);

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

test("undo names the other branches that the worker moved", async (t) => {
  const repo = makeRepo(t);
  const steps = [...git("checkout -q -b feature"), ...commitAll("work"), ...git("checkout -q main")];
  const { undo } = await finishedRun(t, repo, steps);

  assert.match(assertOk(await undo()).warnings.join(), /as they are: refs\/heads\/feature\.$/);
});

test("a pushed commit stays, even where no reflog shows who made it", async (t) => {
  const repo = makeRepo(t, undefined, { config: { "core.logAllRefUpdates": "false" } });
  repo.git("init", "-q", "--bare", repo.beside("origin"));
  repo.git("remote", "add", "origin", repo.beside("origin"));
  const { run, undo } = await finishedRun(t, repo, [
    { write: "new.txt" },
    ...commitAll("work"),
    ...git("push -q origin main"),
  ]);

  assert.match(assertOk(await undo()).warnings.join(), /on a remote/);
  assert.equal(headOf(repo), run.git.head);
});

test("commits that the worker pulled do not count as pushed", async (t) => {
  const [origin, repo] = [makeRepo(t), makeRepo(t, null)];
  repo.git("remote", "add", "origin", origin.path);
  repo.git("pull", "-q", "origin", "main");
  origin.commit("upstream");
  const { run, undo } = await finishedRun(t, repo, git("pull -q --ff-only origin main"));

  assert.deepEqual(assertOk(await undo()).warnings, []);
  assert.equal(headOf(repo), run.gitBefore.head);
});

test("undo leaves HEAD alone when its old branch has since been checked out elsewhere", async (t) => {
  const repo = makeRepo(t);
  const { undo } = await finishedRun(t, repo, [{ git: ["checkout", "-qb", "work"] }, { write: "new.txt" }]);
  repo.git("worktree", "add", "-q", repo.beside("other"), "main");

  const { warnings } = assertOk(await undo());

  assert.match(warnings.join(), /another worktree/);
  assert.equal(repo.git("branch", "--show-current"), "work\n");
});
