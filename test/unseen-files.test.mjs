// Work that `git status` does not show, and that must not be lost all the same.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { assertOk, finishedRun, LINUX, largeFile, listed, POSIX, stateOf } from "./support/checkout.mjs";
import { makeRepo } from "./support/repo.mjs";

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

test("undo rescues a file that the worker took out of an ignored folder", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "data/\n" });
  repo.write("data/only.csv", "my only copy\n");
  const finished = await finishedRun(t, repo, [{ rename: "data/only.csv", to: "only.csv" }, { write: "new.txt" }]);

  const { warnings } = assertOk(await finished.undo());

  assert.match(warnings.join(), /rescued: only\.csv\.$/);
  assert.equal(rescued(finished, "only.csv"), "my only copy\n");
});

test("an ignored file that the worker moved over a tracked one stays out of the patch", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\n", ".env.example": "KEY=\n" });
  repo.write(".env", "KEY=mine\n");
  const { run, undo } = await finishedRun(t, repo, [{ rename: ".env", to: ".env.example" }, { write: "new.txt" }]);

  assertOk(await undo());

  assert.doesNotMatch(run.changes.patch, /mine/);
  assert.equal(repo.read(".env.example"), "KEY=mine\n");
});

test("undo rescues an uncommitted file that the worker made too large to save", async (t) => {
  const repo = makeRepo(t);
  repo.write("notes", "mine\n");
  const finished = await finishedRun(t, repo, [largeFile("notes")]);

  assertOk(await finished.undo());

  assert.equal(rescued(finished, "notes"), "mine\n");
});

test("what an isolated worker writes in a submodule's empty folder keeps the worktree", async (t) => {
  const repo = makeRepo(t, { ".gitmodules": "" });
  repo.git("update-index", "--add", "--cacheinfo", `160000,${"1".repeat(40)},lib`);
  repo.git("commit", "-qm", "a submodule");
  fs.mkdirSync(join(repo.path, "lib"));
  const { run, apply } = await finishedRun(t, repo, [{ write: "lib/new.c" }], { isolate: true });

  assertOk(await apply());

  assert.deepEqual(listed(run), ["added lib"]);
  assert.ok(fs.existsSync(join(run.isolatedPath, "lib", "new.c")));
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

test("an edit hidden by skip-worktree reaches an isolated worker, and is not its change", async (t) => {
  const repo = makeRepo(t);
  repo.git("update-index", "--skip-worktree", "base.txt");
  repo.write("base.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [], { isolate: true });

  assert.equal(fs.readFileSync(join(run.isolatedPath, "base.txt"), "utf8"), "mine\n");
  assert.equal(run.status, "no_changes");
});

test("an ignored folder that takes a tracked file's place keeps the worktree", async (t) => {
  const repo = makeRepo(t, { out: "a file\n", ".gitignore": "out/\n" });
  const { run, apply } = await finishedRun(t, repo, [{ remove: "out" }, { write: "out/result" }], { isolate: true });

  assert.match(assertOk(await apply()).warnings.join(), /ignored files \(out\)/);
  assert.ok(fs.existsSync(join(run.isolatedPath, "out", "result")));
});
