// Undo and apply put back contents, modes and links exactly, and lose no work that Git does not show.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import {
  assertOk,
  commitAll,
  dirtyRepo,
  filesIn,
  finishedRun,
  LINUX,
  largeFile,
  lines,
  listed,
  modeOf,
  POSIX,
  stateOf,
} from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const PRUNE = ["reflog expire --expire=now --all", "gc -q --prune=now"];
for (const commands of [
  ["reset -q --hard"],
  ["clean -fdq"],
  ["stash -q -u"],
  ["commit -qam everything"],
  ["reset -q --hard", "clean -fdq", ...PRUNE],
]) {
  test(`undo brings back uncommitted work, staged work too, after git ${commands.join(", ")}`, async (t) => {
    const repo = dirtyRepo(t);
    const { refs, ...before } = stateOf(repo);
    const steps = commands.map((command) => ({ git: command.split(" ") }));
    const { undo } = await finishedRun(t, repo, steps);

    assertOk(await undo());

    const { refs: refsNow, ...now } = stateOf(repo);
    assert.deepEqual(now, before);
    assert.ok(refsNow.includes(refs));
    assert.equal(repo.git("show", ":staged.txt"), "only in the index\n");
  });
}

test("a run's patch and commits can be applied again after Git has pruned them", async (t) => {
  const repo = dirtyRepo(t);
  const steps = [{ write: "new.txt" }, ...commitAll("work")];
  const { bridge, run, apply, undo } = await finishedRun(t, repo, steps);
  const after = stateOf(repo);
  assertOk(await undo());
  for (const command of PRUNE) repo.git(...command.split(" "));

  assert.equal(await bridge.read(run.runId, "patch"), run.changes.patch);
  assertOk(await apply());

  assert.deepEqual(filesIn(repo.path), after.files);
  repo.git("fsck", "--no-dangling");
});

test("undo restores the exact modes and links of uncommitted files", POSIX, async (t) => {
  const repo = makeRepo(t);
  for (const [name, mode] of Object.entries({ private: 0o600, tool: 0o750, shared: 0o666, frozen: 0o444 })) {
    repo.write(name, `${name}\n`);
    fs.chmodSync(join(repo.path, name), mode);
  }
  fs.symlinkSync("nowhere", join(repo.path, "link"));
  const before = stateOf(repo);
  const steps = [{ git: ["clean", "-fdq"] }, { write: "private" }, { write: "link" }, { link: "tool", to: "base.txt" }];
  const { undo } = await finishedRun(t, repo, steps);

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

test("undo and apply never widen the permissions of a file that was clean", POSIX, async (t) => {
  const repo = makeRepo(t);
  fs.chmodSync(join(repo.path, "base.txt"), 0o600);
  const inPlace = await finishedRun(t, repo, [{ append: "base.txt" }]);
  assertOk(await inPlace.undo());
  assert.equal(modeOf(repo, "base.txt"), 0o600);

  const isolated = await finishedRun(t, repo, [{ append: "base.txt" }], { isolate: true });
  assertOk(await isolated.apply());
  assert.equal(modeOf(repo, "base.txt"), 0o600);
});

test("undo and apply swap files and folders", async (t) => {
  const repo = makeRepo(t, { file: "a file\n", "folder/deep/a.txt": "in a folder\n" });
  const before = stateOf(repo);
  const steps = [{ remove: "file" }, { write: "file/a.txt" }, { remove: "folder" }, { write: "folder", content: "x" }];
  const { apply, undo } = await finishedRun(t, repo, steps);
  const after = stateOf(repo);

  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
  assertOk(await apply());
  assert.deepEqual(stateOf(repo), after);
});

test("undo reverses a rename that only changes case", async (t) => {
  const repo = makeRepo(t, { "readme.txt": lines() });
  const before = filesIn(repo.path);
  const { undo } = await finishedRun(t, repo, [{ git: ["mv", "readme.txt", "README.txt"] }]);

  assertOk(await undo());

  assert.deepEqual(filesIn(repo.path), before);
});

test("undo deletes none of the files that the worker un-ignored, and the patch never holds them", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\ncache/\n" });
  repo.write(".env", "my private setting\n");
  repo.write("cache/deep/data", "my private data\n");
  const before = stateOf(repo);
  const steps = [{ write: ".gitignore", content: "other\n" }, ...commitAll("everything")];
  const { bridge, run, undo } = await finishedRun(t, repo, steps);

  assert.deepEqual(listed(run), ["modified .gitignore"]);
  assert.doesNotMatch(await bridge.read(run.runId, "patch"), /my private/);
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("undo does not delete the only copy of an ignored file that the worker moved", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "/app/local.json\n", "app/main.js": "main\n" });
  repo.write("app/local.json", "my only copy\n");
  const { undo } = await finishedRun(t, repo, [{ rename: "app", to: "src" }]);

  assertOk(await undo());

  assert.ok(repo.has("app/local.json") || repo.has("src/local.json"));
});

test("undo restores a file of the user's that the worker ignored and then edited", async (t) => {
  const repo = makeRepo(t);
  repo.write("notes/mine.txt", "mine\n");
  const before = stateOf(repo);
  const steps = [{ write: ".gitignore", content: "notes/\n" }, { write: "notes/mine.txt" }];
  const { undo } = await finishedRun(t, repo, steps);

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

test("undo keeps the files of a nested repository whose .git the worker removed", async (t) => {
  const repo = makeRepo(t);
  repo.write("nested/mine.txt", "mine\n");
  repo.git("-C", "nested", "init", "-q");
  const { undo } = await finishedRun(t, repo, [{ remove: "nested/.git" }, { write: "new.txt" }]);

  assertOk(await undo());

  assert.deepEqual([repo.has("nested/mine.txt"), repo.has("new.txt")], [true, false]);
});

test("a private clean file that the worker deleted or replaced comes back private", POSIX, async (t) => {
  const repo = makeRepo(t, { "deleted.key": "a\n", "replaced.key": "b\n" });
  for (const name of ["deleted.key", "replaced.key"]) fs.chmodSync(join(repo.path, name), 0o600);
  const before = stateOf(repo);
  const steps = [{ remove: "deleted.key" }, { remove: "replaced.key" }, { write: "replaced.key" }];
  const { undo } = await finishedRun(t, repo, steps, { allowDirty: false });

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

const rescued = ({ bridge, run }, name) =>
  fs.readFileSync(join(bridge.home.state, "runs", run.runId, "rescued", name), "utf8");

test("an edit hidden by skip-worktree is not the worker's, and survives undo", async (t) => {
  const repo = makeRepo(t);
  repo.git("update-index", "--skip-worktree", "base.txt");
  repo.write("base.txt", "mine\n");
  const steps = [{ git: ["update-index", "--no-skip-worktree", "base.txt"] }, { write: "new.txt" }];
  const { run, undo } = await finishedRun(t, repo, steps);

  assertOk(await undo());

  assert.deepEqual(listed(run), ["added new.txt"]);
  assert.equal(repo.read("base.txt"), "mine\n");
});

test("undo rescues a file that the worker took out of an ignored cache", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".cache/\n" });
  repo.write(".cache/only.csv", "my only copy\n");
  const finished = await finishedRun(t, repo, [{ rename: ".cache/only.csv", to: "only.csv" }, { write: "new.txt" }]);

  const { warnings } = assertOk(await finished.undo());

  assert.match(warnings.join(), /rescued: only\.csv\.$/);
  assert.equal(rescued(finished, "only.csv"), "my only copy\n");
});

test("undo rescues an uncommitted file that the worker made too large to save", async (t) => {
  const repo = makeRepo(t);
  repo.write("notes", "mine\n");
  const finished = await finishedRun(t, repo, [largeFile("notes")]);

  assertOk(await finished.undo());

  assert.equal(rescued(finished, "notes"), "mine\n");
});

for (const [verb, isolate] of Object.entries({ undo: false, apply: true })) {
  test(`a name that Git refuses is disclosed and left, and blocks no ${verb}`, LINUX, async (t) => {
    const repo = makeRepo(t);
    const made = await finishedRun(t, repo, [{ write: ".GIT/config" }, { write: "new.txt" }], { isolate });

    const { files, warnings } = assertOk(await made[verb]());

    assert.deepEqual(listed(made.run), ["added .GIT/config", "added new.txt"]);
    assert.deepEqual([files, repo.has(".GIT")], [["new.txt"], !isolate]);
    for (const list of [made.run.warnings, warnings]) assert.match(list.join("\n"), /\.GIT\/config/);
  });
}
