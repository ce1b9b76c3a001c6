// The files and the patch that a run reports are the worker's changes, and only those.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { commitAll, filesIn, finishedRun, headOf, lines, listed, liveRun, POSIX } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

test("an editing run refuses a dirty tree unless it is allowed", async (t) => {
  const repo = makeRepo(t);
  repo.write("mine.txt", "mine\n");

  const refusal = await startBridge(t).delegate(repo, [{ write: "theirs.txt" }]);

  assert.equal(refusal.code, "dirty_workspace");
  assert.match(refusal.error, /allowDirty/);
  assert.equal(repo.has("theirs.txt"), false);
});

test("committed, staged, unstaged, untracked, deleted, renamed and binary changes all show", async (t) => {
  const files = { "committed.txt": "1\n", "staged.txt": "2\n", "unstaged.txt": "3\n", "gone.txt": "4\n" };
  const repo = makeRepo(t, { ...files, "old.txt": lines(), "image.bin": "\0one" });
  const base = headOf(repo);

  const { run } = await finishedRun(t, repo, [
    { append: "committed.txt" },
    ...commitAll("work"),
    { append: "staged.txt" },
    { git: ["add", "staged.txt"] },
    { write: "unstaged.txt" },
    { write: "new/untracked.txt", content: "a\nb\n" },
    { remove: "gone.txt" },
    { rename: "old.txt", to: "moved.txt" },
    { write: "image.bin", content: "\0two" },
  ]);

  assert.deepEqual(run.changes.files, [
    { path: "committed.txt", status: "modified", added: 1, deleted: 0 },
    { path: "gone.txt", status: "deleted", added: 0, deleted: 1 },
    { path: "image.bin", status: "modified", added: null, deleted: null },
    { path: "moved.txt", status: "renamed", from: "old.txt", added: 0, deleted: 0 },
    { path: "new/untracked.txt", status: "added", added: 2, deleted: 0 },
    { path: "staged.txt", status: "modified", added: 1, deleted: 0 },
    { path: "unstaged.txt", status: "modified", added: 1, deleted: 1 },
  ]);
  const { state, fileCount, added, deleted } = run.changes;
  assert.deepEqual({ state, fileCount, added, deleted }, { state: "applied", fileCount: 7, added: 5, deleted: 2 });
  assert.deepEqual([run.gitBefore.head, run.git.head], [base, headOf(repo)]);
  assert.deepEqual(run.gitBefore.changedFiles, []);
  assert.match(run.git.statusShort, /^M {2}staged\.txt$/m);
});

test("mode and link changes show", POSIX, async (t) => {
  const repo = makeRepo(t, { "tool.sh": "true\n", "becomes-link": "text\n" });
  fs.symlinkSync("here", join(repo.path, "pointer"));
  repo.commit();

  const { run } = await finishedRun(t, repo, [
    { chmod: "tool.sh", mode: 0o755 },
    { remove: "becomes-link" },
    { link: "becomes-link", to: "tool.sh" },
    { remove: "pointer" },
    { link: "pointer", to: "there" },
  ]);

  assert.deepEqual(listed(run), ["modified pointer", "modified tool.sh", "typechange becomes-link"]);
  assert.match(run.changes.patch, /^old mode 100644\nnew mode 100755$/m);
  assert.match(run.changes.patch, /^\+there$/m);
});

test("the user's earlier edits stay out of the patch, even in a file that the worker edits too", async (t) => {
  const repo = makeRepo(t, { "shared.txt": lines(), "staged.txt": "a\n", "gone.txt": "b\n" });
  repo.write("shared.txt", lines({ 0: "mine" }));
  repo.write("staged.txt", "mine\n");
  repo.git("add", "staged.txt");
  repo.write("untracked.txt", "mine\n");
  fs.rmSync(join(repo.path, "gone.txt"));

  const { run } = await finishedRun(t, repo, [{ append: "shared.txt" }, ...commitAll("everything")]);

  assert.deepEqual(run.changes.files, [{ path: "shared.txt", status: "modified", added: 1, deleted: 0 }]);
  assert.doesNotMatch(run.changes.patch, /mine/);
});

test("overwriting, deleting or reverting the user's uncommitted work shows", async (t) => {
  const repo = makeRepo(t);
  repo.write("base.txt", "my edit\n");
  repo.write("notes.txt", "my notes\n");
  repo.write("draft.txt", "my draft\n");

  const steps = [{ write: "notes.txt" }, { remove: "draft.txt" }, { git: ["checkout", "base.txt"] }];
  const { run } = await finishedRun(t, repo, steps);

  assert.deepEqual(listed(run), ["deleted draft.txt", "modified base.txt", "modified notes.txt"]);
  for (const lost of ["my edit", "my notes", "my draft"]) assert.ok(run.changes.patch.includes(`\n-${lost}\n`));
});

test("an edit of the same size with the same timestamp shows", async (t) => {
  const repo = makeRepo(t, { "clean.txt": "aaa\n" }, { config: { "core.trustctime": "false" } });
  repo.write("dirty.txt", "aaa\n");
  const second = Math.floor(Date.now() / 1000) - 60;
  for (const name of ["clean.txt", "dirty.txt"]) fs.utimesSync(join(repo.path, name), second, second);
  repo.git("update-index", "--refresh");
  fs.utimesSync(join(repo.path, ".git/index"), second, second);
  const edit = (name) => ({
    js: `import fs from "node:fs"; fs.writeFileSync("${name}", "bbb\\n"); fs.utimesSync("${name}", ${second}, ${second});`,
  });

  const { run } = await finishedRun(t, repo, [edit("clean.txt"), edit("dirty.txt")]);

  assert.deepEqual(listed(run), ["modified clean.txt", "modified dirty.txt"]);
});

test("rewriting a file as it was, staging it or untracking it changes no file", async (t) => {
  const repo = makeRepo(t, { "same.txt": "same\n", "untracked-later.txt": "kept\n" });
  repo.write("mine.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [
    { write: "same.txt", content: "same\n" },
    { git: ["add", "mine.txt"] },
    { git: ["rm", "-q", "--cached", "untracked-later.txt"] },
  ]);

  assert.equal(run.status, "no_changes");
  assert.deepEqual([run.changes.fileCount, run.changes.patch], [0, ""]);
});

test("the patch applies with Git, and one file's part of it can be read alone", async (t) => {
  const files = { "a*.txt": "a\n", "ab.txt": "b\n", "image.bin": "\0one" };
  if (POSIX.skip) delete files["a*.txt"];
  const [repo, twin] = [makeRepo(t, files), makeRepo(t, files)];
  const [first] = Object.keys(files);
  const { bridge, run } = await finishedRun(
    t,
    repo,
    Object.keys(files).map((append) => ({ append })),
  );

  fs.writeFileSync(twin.beside("patch"), await bridge.read(run.runId, "patch"));
  twin.git("apply", twin.beside("patch"));

  assert.deepEqual(filesIn(twin.path), filesIn(repo.path));
  const part = await bridge.read(run.runId, "patch", { path: first });
  assert.deepEqual(part.match(/^diff --git .*/gm), [`diff --git a/${first} b/${first}`]);
});

test("a run started in a subfolder reports the whole checkout, by paths from its top", async (t) => {
  const repo = makeRepo(t, { "sub/a.txt": "a\n" }, { config: { "diff.relative": "true" } });

  const steps = [{ append: "a.txt" }, { write: "../top.txt" }];
  const { run } = await finishedRun(t, repo, steps, { workspacePath: join(repo.path, "sub") });

  assert.deepEqual(listed(run), ["added top.txt", "modified sub/a.txt"]);
});

test("failed and cancelled runs have their changes too", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);

  const failed = await bridge.delegate(repo, [{ write: "one.txt" }, { exit: 3 }]);
  const { runId } = await liveRun(bridge, repo, [{ write: "two.txt" }], { allowDirty: true });
  const cancelled = await bridge.call("cancel_run", { runId });

  assert.deepEqual([failed.status, listed(failed)], ["failed", ["added one.txt"]]);
  assert.deepEqual([cancelled.status, listed(cancelled)], ["cancelled", ["added two.txt"]]);
});

test("a read-only run accepts a dirty tree, and warns of files that changed meanwhile", async (t) => {
  const repo = makeRepo(t);
  repo.write("mine.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [{ write: "stray.txt" }], { mode: "read-only", allowDirty: false });

  assert.deepEqual(listed(run), ["added stray.txt"]);
  assert.notDeepEqual(run.warnings, []);
});

test("taking evidence writes none of the user's index, objects or refs", async (t) => {
  const repo = makeRepo(t);
  repo.write("mine.txt", "mine\n");
  fs.utimesSync(join(repo.path, "base.txt"), 1, 1);
  const before = filesIn(join(repo.path, ".git"));

  const { run } = await finishedRun(t, repo, [{ append: "mine.txt" }, { write: "new.txt" }]);

  assert.equal(run.changes.fileCount, 2);
  assert.deepEqual(filesIn(join(repo.path, ".git")), before);
});

test("a Git failure before the run starts no worker", async (t) => {
  const repo = makeRepo(t);
  repo.write(".git/index", "not an index");

  const run = await startBridge(t).delegate(repo, [{ write: "new.txt" }]);

  assert.equal(run.ok, false);
  assert.match(run.error, /index/);
  assert.equal(repo.has("new.txt"), false);
});

test("a Git failure after the run is never read as no changes", async (t) => {
  const repo = makeRepo(t);

  const run = await startBridge(t).delegate(repo, [{ write: "new.txt" }, { write: ".git/index" }]);

  assert.notEqual(run.status, "no_changes");
  assert.equal(run.changes, null);
  assert.match([run.error, ...run.warnings].join("\n"), /index/);
});
