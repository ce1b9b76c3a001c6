// An isolated run works in its own copy, which is removed only when nothing would be lost.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import {
  assertOk,
  commitAll,
  filesIn,
  finishedRun,
  gitStateOf,
  isolatedRun,
  largeFile,
  lines,
  listed,
  liveRun,
  nestedRepository,
  POSIX,
  stateOf,
  TOO_LARGE,
} from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const worktreeCount = (repo) => repo.git("worktree", "list", "--porcelain").match(/^worktree /gm).length;

test("an isolated run starts from the checkout as it is, and leaves no trace in it", async (t) => {
  const repo = makeRepo(t, { "edited.txt": "a\n", "gone.txt": "b\n", ".gitignore": ".env\n" });
  repo.write("edited.txt", "mine\n");
  repo.write("staged.txt", "staged\n");
  repo.git("add", "staged.txt");
  repo.write("deep/untracked.bin", "\0mine");
  fs.rmSync(join(repo.path, "gone.txt"));
  repo.write(".env", "ignored\n");
  const before = stateOf(repo);

  const { run } = await isolatedRun(t, repo, [{ write: "new.txt" }, ...commitAll("work")]);

  const { "new.txt": made, ...rest } = filesIn(run.isolatedPath);
  assert.deepEqual([made.content, rest], ["from the worker\n", before.files]);
  assert.deepEqual([run.changes.state, listed(run)], ["unapplied", ["added new.txt"]]);
  assert.deepEqual([run.worktreeRoot, run.git.headRef, run.commits.createdCount], [repo.path, "refs/heads/main", 1]);
  assert.deepEqual(stateOf(repo), before);
});

test("uncommitted links and modes reach the copy", POSIX, async (t) => {
  const repo = makeRepo(t, { "folder/a.txt": "a\n" });
  fs.rmSync(join(repo.path, "folder"), { recursive: true });
  fs.symlinkSync("nowhere", join(repo.path, "folder"));
  fs.writeFileSync(join(repo.path, "tool"), "true\n", { mode: 0o700 });

  const { run } = await isolatedRun(t, repo, [{ write: "new.txt" }]);

  const { "new.txt": _made, ...copied } = filesIn(run.isolatedPath);
  assert.deepEqual(copied, filesIn(repo.path));
});

test("the worker starts in the same subfolder of the copy, even one that Git does not know", async (t) => {
  const repo = makeRepo(t);
  fs.mkdirSync(join(repo.path, "empty/sub"), { recursive: true });

  const { run } = await isolatedRun(t, repo, [{ write: "new.txt" }], { workspacePath: join(repo.path, "empty/sub") });

  assert.deepEqual(listed(run), ["added empty/sub/new.txt"]);
});

test("isolated runs go side by side, and each can be applied on top of the others", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const bridge = startBridge(t);
  const spots = [0, 10, 19];
  const meet = (own) => [{ write: repo.beside(`at-${own}`) }, ...spots.map((n) => ({ until: repo.beside(`at-${n}`) }))];
  const edit = (n) => [...meet(n), { write: "a.txt", content: lines({ [n]: "edited" }) }];

  const runs = await Promise.all(spots.map((n) => bridge.delegate(repo, edit(n), { isolate: true })));

  assert.equal(new Set(runs.map((run) => run.isolatedPath)).size, 3);
  for (const { runId } of runs) assertOk(await bridge.call("apply_run", { runId }));
  assert.equal(repo.read("a.txt"), lines({ 0: "edited", 10: "edited", 19: "edited" }));
});

test("edits in the checkout during an isolated run are not the worker's", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId } = await liveRun(bridge, repo, [{ write: "new.txt" }], { isolate: true });
  repo.write("base.txt", "meanwhile\n");
  repo.commit("meanwhile");

  const run = await bridge.call("cancel_run", { runId });

  assert.deepEqual(listed(run), ["added new.txt"]);
  assert.equal(run.commits?.createdCount ?? 0, 0);
});

test("an isolated run arrives as uncommitted changes, and its copy is then removed", async (t) => {
  const repo = makeRepo(t);
  const before = stateOf(repo);
  const { run, apply, undo } = await isolatedRun(t, repo, [
    { append: "base.txt" },
    ...commitAll("work"),
    { write: "b" },
  ]);

  assert.equal(assertOk(await apply()).state, "applied");

  assert.equal(repo.git("status", "--short"), " M base.txt\n?? b\n");
  assert.deepEqual({ ...gitStateOf(repo), files: before.files }, before);
  assert.deepEqual([fs.existsSync(run.isolatedPath), worktreeCount(repo)], [false, 1]);
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("undoing a run that was never applied changes nothing", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, undo } = await isolatedRun(t, repo, [{ write: "new.txt" }]);
  repo.write("new.txt", "mine\n");

  await undo();

  assert.ok(repo.has("new.txt"));
  assert.equal((await bridge.wait(run.runId)).changes.state, "unapplied");
});

test("discard removes the copy, and the patch can still be read and applied", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, apply, discard } = await isolatedRun(t, repo, [{ write: "new.txt" }, ...commitAll("work")]);

  const discarded = assertOk(await discard());

  assert.deepEqual([discarded.runId, discarded.state], [run.runId, "discarded"]);
  assert.deepEqual([fs.existsSync(run.isolatedPath), worktreeCount(repo), repo.has("new.txt")], [false, 1, false]);
  repo.git("gc", "-q", "--prune=now");
  assert.equal(await bridge.read(run.runId, "patch"), run.changes.patch);
  assertOk(await apply());
  assert.ok(repo.has("new.txt"));
});

test("discard refuses an in-place run, even with force", async (t) => {
  const repo = makeRepo(t);
  const { discard } = await finishedRun(t, repo, [{ write: "new.txt" }]);
  const before = stateOf(repo);

  assert.equal((await discard({ force: true })).ok, false);

  assert.deepEqual(stateOf(repo), before);
});

test("removing a copy leaves the user's own worktrees registered, even one that is away", async (t) => {
  const repo = makeRepo(t);
  repo.git("worktree", "add", "-q", "--detach", repo.beside("mine"));
  fs.renameSync(repo.beside("mine"), repo.beside("unplugged"));
  const { discard } = await isolatedRun(t, repo, [{ write: "new.txt" }]);

  assertOk(await discard());

  assert.equal(worktreeCount(repo), 2);
});

test("removing a copy follows no link out of it", POSIX, async (t) => {
  const repo = makeRepo(t);
  const { run, discard } = await isolatedRun(t, repo, [{ link: "checkout", to: repo.path }]);

  assertOk(await discard());

  assert.deepEqual([fs.existsSync(run.isolatedPath), repo.read("base.txt")], [false, "base\n"]);
});

test("a run whose copy was deleted by hand can still be applied", async (t) => {
  const repo = makeRepo(t);
  const { run, apply } = await isolatedRun(t, repo, [{ write: "new.txt" }]);
  fs.rmSync(run.isolatedPath, { recursive: true });

  assertOk(await apply());

  assert.deepEqual([repo.has("new.txt"), worktreeCount(repo)], [true, 1]);
});

for (const [kind, name, steps, later] of [
  ["a later edit", "new.txt", [], (path) => fs.appendFileSync(join(path, "new.txt"), "by hand\n")],
  ["a later file", "by-hand.txt", [], (path) => fs.writeFileSync(join(path, "by-hand.txt"), "by hand\n")],
  ["an unsaved large file", "large.bin", [largeFile("large.bin")]],
  ["a nested repository", "nested", nestedRepository("nested")],
  ["ignored output past the budget", "report.log", [largeFile("report.log")]],
]) {
  test(`apply and discard keep a copy that holds ${kind}, until discard is forced`, async (t) => {
    const repo = makeRepo(t, { ".gitignore": "*.log\n" });
    const { run, apply, discard } = await isolatedRun(t, repo, [{ write: "new.txt" }, ...steps]);
    later?.(run.isolatedPath);

    for (const call of [discard, apply]) {
      const result = await call();
      assert.ok([result.error, ...(result.warnings ?? [])].join("\n").includes(name), JSON.stringify(result));
      assert.ok(fs.existsSync(join(run.isolatedPath, name)));
    }
    assert.deepEqual(["by-hand.txt", "large.bin", "report.log"].filter(repo.has), []);
    assert.equal(repo.read("new.txt"), "from the worker\n");

    assertOk(await discard({ force: true }));
    assert.deepEqual([fs.existsSync(run.isolatedPath), worktreeCount(repo)], [false, 1]);
  });
}

test("a later commit in the copy keeps it too", async (t) => {
  const repo = makeRepo(t);
  const { run, discard } = await isolatedRun(t, repo, [{ write: "new.txt" }]);
  fs.writeFileSync(join(run.isolatedPath, "base.txt"), "by hand\n");
  repo.git("-C", run.isolatedPath, "commit", "-qam", "by hand");

  assert.equal((await discard()).ok, false);

  assert.ok(fs.existsSync(run.isolatedPath));
});

test("a copy whose changes Git could not supply is kept", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const run = await bridge.delegate(repo, [{ write: "new.txt" }, { write: ".git/index" }], { isolate: true });

  assert.equal(run.changes, null);
  for (const tool of ["apply_run", "discard_run"])
    assert.equal((await bridge.call(tool, { runId: run.runId })).ok, false);
  assert.ok(fs.existsSync(join(run.isolatedPath, "new.txt")));
});

test("an uncommitted file over 100 MiB reaches the copy, and is no obstacle to apply", async (t) => {
  const repo = makeRepo(t);
  fs.truncateSync(join(repo.path, "base.txt"), TOO_LARGE);
  const { run, apply } = await isolatedRun(t, repo, [{ write: "new.txt" }]);

  assert.equal(fs.statSync(join(run.isolatedPath, "base.txt")).size, TOO_LARGE);
  assertOk(await apply());
  assert.equal(fs.existsSync(run.isolatedPath), false);
  assert.equal(fs.statSync(join(repo.path, "base.txt")).size, TOO_LARGE);
});

test("what an isolated worker writes in a submodule's empty folder is applied", async (t) => {
  const repo = makeRepo(t, { ".gitmodules": "" });
  repo.git("update-index", "--add", "--cacheinfo", `160000,${"1".repeat(40)},lib`);
  repo.git("commit", "-qm", "a submodule");
  fs.mkdirSync(join(repo.path, "lib"));
  const { run, apply } = await finishedRun(t, repo, [{ write: "lib/new.c" }], { isolate: true });

  assertOk(await apply());

  assert.deepEqual(listed(run), ["added lib/new.c"]);
  assert.ok(repo.has("lib/new.c"));
});

test("an edit hidden by skip-worktree reaches an isolated worker, and is not its change", async (t) => {
  const repo = makeRepo(t);
  repo.git("update-index", "--skip-worktree", "base.txt");
  repo.write("base.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [{ write: "new.txt" }], { isolate: true });

  assert.equal(fs.readFileSync(join(run.isolatedPath, "base.txt"), "utf8"), "mine\n");
  assert.deepEqual(listed(run), ["added new.txt"]);
});

test("an ignored folder that takes a tracked file's place is kept with the run", async (t) => {
  const repo = makeRepo(t, { out: "a file\n", ".gitignore": "out/\n" });
  const { run, apply } = await finishedRun(t, repo, [{ remove: "out" }, { write: "out/result" }], { isolate: true });

  assertOk(await apply());
  assertOk(await apply({ paths: ["out/result"] }));

  assert.deepEqual([run.changes.ignored, repo.read("out/result")], [["out/result"], "from the worker\n"]);
});
