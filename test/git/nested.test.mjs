// Files in submodules and nested repositories are ordinary changes, under their path from the top.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { terminal } from "../support/bridge.mjs";
import { assertOk, filesIn, finishedRun, headOf, listed, nestedRepository } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const AS_TEST = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"];
const inside = (folder, command) => ({ git: ["-C", folder, ...AS_TEST, ...command.split(" ")] });
const LIBRARY = { "a.txt": "a\n", "src/b.txt": "b\n", ".gitignore": "*.local\n" };

const KINDS = {
  "a submodule"(repo, origin) {
    repo.git(...AS_TEST, "submodule", "add", "-q", origin.path, "lib");
    repo.commit();
  },
  "a gitlink with no .gitmodules"(repo, origin) {
    repo.git("clone", "-q", origin.path, "lib");
    repo.commit();
  },
  "an untracked repository": (repo, origin) => repo.git("clone", "-q", origin.path, "lib"),
};

function withLibrary(t, kind = "a submodule") {
  const [repo, origin] = [makeRepo(t), makeRepo(t, LIBRARY)];
  KINDS[kind](repo, origin);
  return { repo, origin };
}

for (const kind of Object.keys(KINDS)) {
  test(`uncommitted work in ${kind} that the worker overwrites is in the patch, and undo restores it`, async (t) => {
    const { repo } = withLibrary(t, kind);
    for (const name of ["lib/a.txt", "lib/notes.txt", "lib/my.local"]) repo.write(name, "mine\n");
    const before = filesIn(repo.path);
    const steps = ["a.txt", "src/b.txt", "new.txt", "my.local"].map((name) => ({ write: `lib/${name}` }));

    const { run, undo } = await finishedRun(t, repo, steps);

    assert.deepEqual(listed(run), ["added lib/new.txt", "modified lib/a.txt", "modified lib/src/b.txt"]);
    assert.deepEqual(run.changes.ignored, ["lib/my.local"]);
    assert.match(run.changes.patch, /^--- a\/lib\/a\.txt\n.*\n.*\n-mine$/m);
    assertOk(await undo());
    assert.deepEqual(filesIn(repo.path), before);
  });

  test(`removing ${kind} with its history deletes its files, and undo restores them`, async (t) => {
    const { repo } = withLibrary(t, kind);
    repo.write("lib/a.txt", "mine\n");
    const [before, head] = [filesIn(repo.path), repo.git("-C", "lib", "rev-parse", "HEAD")];

    const { run, undo } = await finishedRun(t, repo, [{ remove: "lib" }, { remove: ".git/modules" }]);

    assert.deepEqual(listed(run), ["deleted lib/.gitignore", "deleted lib/a.txt", "deleted lib/src/b.txt"]);
    assertOk(await undo());
    assert.deepEqual([filesIn(repo.path), repo.git("-C", "lib", "rev-parse", "HEAD")], [before, head]);
  });
}

test("a commit in a submodule is named with its repository, and its files are changes", async (t) => {
  const { repo } = withLibrary(t);
  const steps = [{ append: "lib/a.txt" }, inside("lib", "commit -qam inner"), inside(".", "commit -qam outer")];

  const { run } = await finishedRun(t, repo, steps);

  assert.deepEqual(listed(run), ["modified lib/a.txt"]);
  const created = run.commits.created.map(({ subject, repository }) => `${subject} in ${repository ?? "the top"}`);
  assert.deepEqual([created, run.commits.createdCount], [["outer in the top", "inner in lib"], 2]);
});

test("updating a submodule shows the files that differ, and the patch applies from the top", async (t) => {
  const { repo, origin } = withLibrary(t);
  const before = filesIn(repo.path);
  origin.write("src/b.txt", "newer\n");
  origin.commit();

  const { bridge, run } = await finishedRun(t, repo, [inside(".", "submodule update -q --remote")]);

  assert.deepEqual(listed(run), ["modified lib/src/b.txt"]);
  fs.writeFileSync(repo.beside("patch"), (await terminal(t, ["diff", run.runId], { home: bridge.home })).bytes);
  repo.git("apply", "--reverse", repo.beside("patch"));
  assert.deepEqual(filesIn(repo.path), before);
});

test("a submodule or repository that the worker adds is new files", async (t) => {
  const [repo, origin] = [makeRepo(t), makeRepo(t, { "a.txt": "a\n" })];
  const steps = [{ git: [...AS_TEST, "submodule", "add", "-q", origin.path, "lib"] }, ...nestedRepository("own")];
  const before = filesIn(repo.path);

  const { run, undo } = await finishedRun(t, repo, [...steps, ...nestedRepository("unborn").slice(0, 2)]);

  assert.deepEqual(listed(run), [
    "added .gitmodules",
    "added lib/a.txt",
    "added own/inner.txt",
    "added unborn/inner.txt",
  ]);
  assertOk(await undo());
  assert.deepEqual(filesIn(repo.path), before);
});

test("initialising a submodule changes none of its files", async (t) => {
  const { repo } = withLibrary(t);
  repo.git("submodule", "deinit", "-q", "lib");

  const { run } = await finishedRun(t, repo, [inside(".", "submodule update -q --init"), { append: "lib/a.txt" }]);

  assert.deepEqual(listed(run), ["modified lib/a.txt"]);
});

test("a file in the folder of a submodule that is not initialised is a change", async (t) => {
  const { repo } = withLibrary(t);
  repo.git("submodule", "deinit", "-q", "lib");
  repo.write("lib/mine.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [{ append: "lib/mine.txt" }, { write: "lib/deep/new.txt" }]);

  assert.deepEqual(listed(run), ["added lib/deep/new.txt", "modified lib/mine.txt"]);
});

test("turning a folder into a repository, or a repository into a folder, changes no file", async (t) => {
  const { repo } = withLibrary(t, "an untracked repository");
  repo.write("notes/inner.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [{ remove: "lib/.git" }, ...nestedRepository("notes").slice(1)]);

  assert.deepEqual(listed(run), []);
});

test("moving a submodule renames its files", async (t) => {
  const { repo } = withLibrary(t);

  const { run } = await finishedRun(t, repo, [inside(".", "mv lib moved")]);

  const renames = Object.keys(LIBRARY).map((name) => `renamed lib/${name} -> moved/${name}`);
  assert.deepEqual(listed(run), ["modified .gitmodules", ...renames].sort());
});

test("a repository inside a submodule, with another object format, is measured too", async (t) => {
  const { repo } = withLibrary(t);
  const deep = makeRepo(t, { "c.txt": "c\n" }, { init: ["--object-format=sha256"] });
  const head = headOf(deep);
  fs.renameSync(deep.path, join(repo.path, "lib", "deep"));

  const { run, undo } = await finishedRun(t, repo, [
    { append: "lib/deep/c.txt" },
    inside("lib/deep", "commit -qam more"),
  ]);

  assert.deepEqual(run.changes.files, [{ path: "lib/deep/c.txt", status: "modified", added: 1, deleted: 0 }]);
  assertOk(await undo());
  assert.deepEqual(
    [repo.read("lib/deep/c.txt"), repo.git("-C", "lib/deep", "rev-parse", "HEAD").trim()],
    ["c\n", head],
  );
});

test("a linked worktree inside the checkout does not repeat the checkout's commits", async (t) => {
  const repo = makeRepo(t);
  repo.git("worktree", "add", "-q", "side");

  const { commits } = (await finishedRun(t, repo, [inside(".", "commit -q --allow-empty -m one")])).run;

  const refs = commits.refsChanged.map(({ ref }) => ref);
  assert.deepEqual([refs, commits.createdCount, commits.otherCount], [["refs/heads/main", "HEAD"], 1, 0]);
});

test("a nested file with mixed line endings that only leaves the index has not changed", async (t) => {
  const repo = makeRepo(t);
  const inner = makeRepo(t, { "mixed.txt": "one\r\ntwo\nthree\n" }, { config: { "core.autocrlf": "input" } });
  fs.renameSync(inner.path, join(repo.path, "inner"));

  const { run } = await finishedRun(t, repo, [{ git: ["-C", "inner", "rm", "-q", "--cached", "mixed.txt"] }]);

  assert.deepEqual(run.changes.files, []);
});
