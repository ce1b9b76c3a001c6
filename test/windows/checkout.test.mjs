// Evidence, undo and isolation where names ignore case and lines end in CRLF.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { assertOk, commitAll, finishedRun, listed, nodeCommand, stateOf } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

test("a dirty tree's patch holds only the worker's edit, and paths keep their case", async (t) => {
  const repo = makeRepo(t, { "mine.txt": "base\n", "Sub Folder/Base.txt": "base\n" });
  repo.write("mine.txt", "my edit\n");
  const workspacePath = join(repo.path, "Sub Folder");

  const { run } = await finishedRun(t, repo, [{ write: "Théirs ✓.txt" }], { workspacePath });

  assert.deepEqual(listed(run), ["added Sub Folder/Théirs ✓.txt"]);
  assert.doesNotMatch(run.changes.patch, /my edit/);
  assert.deepEqual([run.workspacePath, run.worktreeRoot], [workspacePath, repo.path]);
});

test("under autocrlf, undo restores each file's own line ends, and apply the worker's", async (t) => {
  const repo = makeRepo(
    t,
    { "clean.txt": "a\r\nb\r\n", "mixed.txt": "a\r\n" },
    { config: { "core.autocrlf": "true" } },
  );
  repo.write("mixed.txt", "crlf\r\nlf\n");
  repo.write("untracked.txt", "lf\n");
  const before = stateOf(repo);
  const edits = ["clean.txt", "mixed.txt", "untracked.txt"].map((append) => ({ append, content: "more\r\n" }));
  const { undo, apply } = await finishedRun(t, repo, [...edits, ...commitAll("worker")]);
  const after = stateOf(repo);

  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
  assertOk(await apply());
  assert.equal(repo.read("clean.txt"), "a\r\nb\r\nmore\r\n");
  assert.deepEqual(stateOf(repo).head, after.head);
});

test("an isolated run is set up, checked and applied, and its worktree then goes", async (t) => {
  const repo = makeRepo(t);
  repo.write("base.txt", "my edit\n");
  const setup = nodeCommand(repo, "setup", `fs.writeFileSync(${JSON.stringify(repo.beside("set-up"))}, "")`);
  const check = nodeCommand(repo, "check", 'fs.readFileSync("new/file.txt")');
  const bridge = { config: { workspaces: { [repo.path]: { setup, check } } } };

  const { run, apply } = await finishedRun(t, repo, [{ write: "new/file.txt" }], {
    bridge,
    isolate: true,
    check: true,
  });

  assert.deepEqual([repo.has("../set-up"), run.check.passed, repo.has("new")], [true, true, false]);
  assertOk(await apply());
  assert.deepEqual([repo.read("base.txt"), repo.read("new/file.txt")], ["my edit\n", "from the worker\n"]);
  assert.equal(fs.existsSync(run.isolatedPath), false);
});

// In two steps, because Wine 8 ignores a rename that changes only case.
const gitMove = (from, to) => [{ git: ["mv", from, "between"] }, { git: ["mv", "between", to] }];
const move = (from, to) => [
  { rename: from, to: "between" },
  { rename: "between", to },
];

for (const [how, renamed, steps] of [
  ["staged", "readme.txt -> README.txt", gitMove("readme.txt", "README.txt")],
  ["committed", "readme.txt -> README.txt", [...gitMove("readme.txt", "README.txt"), ...commitAll("rename")]],
  ["of a folder", "docs/page.txt -> Docs/page.txt", gitMove("docs", "Docs")],
  ["of an untracked file", "notes.txt -> NOTES.txt", move("notes.txt", "NOTES.txt")],
]) {
  test(`a rename that changes only case, ${how}, shows and can be undone and applied`, async (t) => {
    const repo = makeRepo(t, { "readme.txt": "read me\n", "docs/page.txt": "a page\n" });
    repo.write("notes.txt", "my notes\n");
    const before = stateOf(repo);
    const { run, undo, apply } = await finishedRun(t, repo, steps);
    const after = stateOf(repo);

    assert.deepEqual(listed(run), [`renamed ${renamed}`]);
    assertOk(await undo());
    assert.deepEqual(stateOf(repo), before);
    assertOk(await apply());
    assert.deepEqual(stateOf(repo), after);
  });
}
