// What `git status` does not show: files that a filter or an index flag hides, permissions and empty folders.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome } from "../support/bridge.mjs";
import { assertOk, filesIn, finishedRun, git, listed, modeOf, nodeCommand, POSIX } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

test("what a filter of the user's strips is saved, whether the worker edits the file or only that part", async (t) => {
  const repo = makeRepo(t, { ".gitattributes": "*.ipynb filter=strip\n" });
  const home = makeHome(t);
  const strip = nodeCommand(
    repo,
    "strip",
    'fs.writeSync(1, fs.readFileSync(0, "utf8").replace(/^output.*\\n/gm, ""));',
  );
  repo.git("config", "--global", "filter.strip.clean", strip);
  fs.copyFileSync(repo.beside(".gitconfig"), join(home.path, ".gitconfig"));
  for (const name of ["a.ipynb", "b.ipynb"]) repo.write(name, "code\noutput 1\n");
  repo.commit();
  const before = filesIn(repo.path);
  const steps = [{ append: "a.ipynb" }, { write: "b.ipynb", content: "code\noutput 2\n" }];

  const { run, undo } = await finishedRun(t, repo, steps, { bridge: { home }, allowDirty: false });

  assert.deepEqual(listed(run), ["modified a.ipynb", "modified b.ipynb"]);
  assertOk(await undo());
  assert.deepEqual(filesIn(repo.path), before);
});

/** The index gets many entries outside a sparse checkout, which is far quicker than writing the files. */
function makeLarge(repo) {
  const id = repo.git("rev-parse", "HEAD:base.txt").trim();
  const input = Array.from({ length: 26_000 }, (_, number) => `100644 ${id} 0\tfar/${number}.txt\n`).join("");
  execFileSync("git", ["update-index", "--index-info"], { cwd: repo.path, input });
  repo.git("commit", "-qm", "many");
  execFileSync("git", ["update-index", "--skip-worktree", "--stdin"], {
    cwd: repo.path,
    input: input.replace(/^.*\t/gm, ""),
  });
  repo.write(".git/info/sparse-checkout", "/*\n!/far/\n");
}

test("in a large checkout, flagged files and private keys come back as they were", POSIX, async (t) => {
  const repo = makeRepo(t, { "base.txt": "base\n", skipped: "a\n", assumed: "b\n", cleared: "c\n", "tls.key": "d\n" });
  makeLarge(repo);
  repo.git("update-index", "--skip-worktree", "skipped", "cleared");
  repo.git("update-index", "--assume-unchanged", "assumed");
  for (const name of ["skipped", "assumed", "cleared"]) repo.write(name, "mine\n");
  fs.chmodSync(join(repo.path, "tls.key"), 0o600);
  const before = filesIn(repo.path);
  const steps = [{ write: "skipped" }, { remove: "assumed" }, { remove: "tls.key" }];

  const { run, undo } = await finishedRun(t, repo, [...steps, ...git("update-index --no-skip-worktree cleared")]);

  assert.deepEqual(listed(run), ["deleted assumed", "deleted tls.key", "modified skipped"]);
  assertOk(await undo());
  assert.deepEqual(filesIn(repo.path), before);
});

test("a worker cannot hide its edit behind an index flag", async (t) => {
  const steps = [...git("update-index --assume-unchanged base.txt"), { append: "base.txt" }];

  const { run } = await finishedRun(t, makeRepo(t), steps);

  assert.deepEqual(run.changes.files, [{ path: "base.txt", status: "modified", added: 1, deleted: 0 }]);
});

test(
  "opening up a private file is a change, and undo gives each file the permissions that it had",
  POSIX,
  async (t) => {
    const repo = makeRepo(t, { private: "a\n", public: "b\n" });
    fs.chmodSync(join(repo.path, "private"), 0o600);
    const before = filesIn(repo.path);

    const { run, undo } = await finishedRun(t, repo, "chmod 644 private; echo more >> public; chmod 600 public");

    assert.deepEqual(listed(run), ["modified private", "modified public"]);
    assertOk(await undo());
    assert.deepEqual(filesIn(repo.path), before);
  },
);

test("undo gives back private and empty folders, and takes away new ones", POSIX, async (t) => {
  const repo = makeRepo(t, { "priv/a.txt": "a\n", ".gitignore": "data/\n" });
  repo.write("data/dev.sqlite", "mine\n");
  for (const name of ["empty", "priv/inner", "cleaned"]) fs.mkdirSync(join(repo.path, name));
  for (const name of ["priv", "data"]) fs.chmodSync(join(repo.path, name), 0o700);
  const { undo } = await finishedRun(t, repo, "rm -r priv data cleaned; touch empty/x; mkdir -p new/deep");

  assertOk(await undo());

  assert.deepEqual([modeOf(repo, "priv"), modeOf(repo, "data")], [0o700, 0o700]);
  assert.deepEqual(["empty", "priv/inner", "cleaned", "new"].filter(repo.has), ["empty", "priv/inner", "cleaned"]);
});

test("a private file that an isolated worker renames arrives private", POSIX, async (t) => {
  const repo = makeRepo(t);
  fs.chmodSync(join(repo.path, "base.txt"), 0o600);
  const { apply } = await finishedRun(t, repo, git("mv base.txt moved.txt"), { isolate: true });

  assertOk(await apply());

  assert.equal(modeOf(repo, "moved.txt"), 0o600);
});

for (const [setting, kept] of [
  ["input", "\r\n"],
  ["true", "\n"],
]) {
  test(`under autocrlf=${setting}, clean files come back with the line endings that they had`, async (t) => {
    const files = { "edited.txt": `a${kept}b${kept}`, "removed.txt": `c${kept}` };
    const repo = makeRepo(t, files, { config: { "core.autocrlf": setting } });
    const before = filesIn(repo.path);
    const { run, undo } = await finishedRun(t, repo, [{ append: "edited.txt" }, { remove: "removed.txt" }]);

    assertOk(await undo());

    assert.deepEqual([run.changes.added, run.changes.deleted, filesIn(repo.path)], [1, 1, before]);
  });
}

test("a change of nothing but line endings that Git converts is listed and undone", async (t) => {
  const repo = makeRepo(t, { ".gitattributes": "* text=auto\n", "a.txt": "a\n" });
  const { run, undo } = await finishedRun(t, repo, [{ write: "a.txt", content: "a\r\n" }]);

  assertOk(await undo());

  assert.deepEqual([run.status, run.changes.fileCount, repo.read("a.txt")], ["succeeded", 1, "a\n"]);
});
