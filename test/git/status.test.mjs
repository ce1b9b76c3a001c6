// What workspace_status says of a checkout.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ENTRY, makeHome, startBridge } from "../support/bridge.mjs";
import { assertOk, filesIn, finishedRun, headOf, LINUX, listed, liveRun, POSIX } from "../support/checkout.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const statusOf = (t, workspacePath) => startBridge(t).call("workspace_status", { workspacePath });

test("a clean checkout shows its root, its branch and nothing changed", async (t) => {
  const repo = makeRepo(t);

  const status = assertOk(await statusOf(t, repo.path));

  assert.equal(status.worktreeRoot, repo.path);
  assert.equal(status.git.head, headOf(repo));
  assert.match(status.git.headRef, /^(refs\/heads\/)?main$/);
  assert.deepEqual([status.git.statusShort, status.git.diffStat, status.git.changedFiles], ["", "", []]);
  assert.deepEqual(status.runs, []);
});

test("staged, unstaged, deleted and untracked files are listed, and staged lines are labelled", async (t) => {
  const repo = makeRepo(t, { "staged.txt": "a\n", "edited.txt": "b\n", "gone.txt": "c\n", ".gitignore": "*.log\n" });
  repo.write("staged.txt", "changed\n");
  repo.git("add", "staged.txt");
  repo.write("edited.txt", "changed too\n");
  fs.rmSync(join(repo.path, "gone.txt"));
  repo.write("deep/er/new.txt", "new\n");
  repo.write("ignored.log", "noise\n");

  const { git } = await statusOf(t, repo.path);

  assert.deepEqual(git.changedFiles.toSorted(), ["deep/er/new.txt", "edited.txt", "gone.txt", "staged.txt"]);
  const short = git.statusShort.split("\n").filter(Boolean).sort();
  assert.deepEqual(short, [" D gone.txt", " M edited.txt", "?? deep/er/new.txt", "M  staged.txt"]);
  const statLine = (name) => git.diffStat.split("\n").find((line) => line.includes(name));
  assert.match(statLine("staged.txt").replace("staged.txt", ""), /staged/);
  assert.doesNotMatch(statLine("edited.txt"), /\bstaged/);
});

test("a folder inside the checkout gives the whole checkout's status", async (t) => {
  const repo = makeRepo(t, { "sub/a.txt": "a\n" });
  repo.write("top.txt", "new\n");

  const status = await statusOf(t, join(repo.path, "sub"));

  assert.equal(status.worktreeRoot, repo.path);
  assert.deepEqual(status.git.changedFiles, ["top.txt"]);
});

test("a link to the checkout gives its real root", POSIX, async (t) => {
  const repo = makeRepo(t);
  fs.symlinkSync(repo.path, repo.beside("link"));

  assert.equal((await statusOf(t, repo.beside("link"))).worktreeRoot, repo.path);
});

test("head is empty when HEAD is unborn", async (t) => {
  const repo = makeRepo(t, null);
  repo.write("first.txt", "first\n");
  repo.git("add", "first.txt");

  const { git } = assertOk(await statusOf(t, repo.path));

  assert.equal(git.head, "");
  assert.match(git.headRef, /main$/);
  assert.match(git.diffStat, /first\.txt/);
});

test("headRef is empty when HEAD is detached", async (t) => {
  const repo = makeRepo(t);
  repo.git("checkout", "-q", "--detach");

  const { git } = await statusOf(t, repo.path);

  assert.deepEqual([git.head, git.headRef], [headOf(repo), ""]);
});

test("status writes nothing to the repository, even when the index is stale", async (t) => {
  const repo = makeRepo(t, { "touched.txt": "same\n", "edited.txt": "a\n" });
  fs.utimesSync(join(repo.path, "touched.txt"), 1, 1);
  repo.write("edited.txt", "b\n");
  const before = filesIn(join(repo.path, ".git"));

  const status = await statusOf(t, repo.path);

  assert.deepEqual(status.git.changedFiles, ["edited.txt"]);
  assert.deepEqual(filesIn(join(repo.path, ".git")), before);
});

test("status answers while a run holds the lock, and lists this checkout's runs only", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run: finished } = await finishedRun(t, repo, []);
  assertOk(await bridge.delegate(makeRepo(t), []));
  const live = await liveRun(bridge, repo, [{ write: "half.txt" }]);

  const status = await startBridge(t, { home: bridge.home }).call("workspace_status", { workspacePath: repo.path });

  assert.deepEqual(status.git.changedFiles, ["half.txt"]);
  assert.deepEqual(Object.fromEntries(status.runs.map((run) => [run.runId, run.status])), {
    [live.runId]: "running",
    [finished.runId]: "no_changes",
  });
});

test("a very dirty tree is cut to size, and the cut is named", async (t) => {
  const repo = makeRepo(t);
  for (let n = 0; n < 600; n++) repo.write(`a-rather-long-file-name-${n}.txt`, "");

  const status = assertOk(await statusOf(t, repo.path));

  assert.ok(Buffer.byteLength(JSON.stringify(status)) <= 10_000);
  assert.match(status.truncated.join(), /changedFiles/);
  assert.match(status.truncated.join(), /statusShort/);
});

test("a folder that is no repository is refused and left empty", async (t) => {
  const folder = makeFolder(t);

  const status = await statusOf(t, folder);

  assert.deepEqual([status.ok, status.code], [false, "not_a_repository"]);
  assert.deepEqual(fs.readdirSync(folder), []);
});

test("a damaged index is an error, never a clean status", async (t) => {
  const repo = makeRepo(t);
  repo.write(".git/index", "not an index");

  const status = await statusOf(t, repo.path);

  assert.equal(status.ok, false);
  assert.match(status.error, /index/);
});

test("a tracked file that has become unreadable is named, and the rest of the run is measured", LINUX, async (t) => {
  const [repo, home] = [makeRepo(t), makeHome(t)];
  const user = process.getuid() === 0 ? { uid: 65534, gid: 65534 } : {}; // Root may read anything.
  if (spawnSync(process.execPath, [ENTRY, "--version"], user).status !== 0) return t.skip("a guest cannot run Node");
  if (user.uid) execFileSync("chown", ["-R", `${user.uid}:${user.gid}`, repo.beside(""), home.path]);
  const bridge = { home, ...user };

  const { run } = await finishedRun(t, repo, "echo | tee base.txt new.txt; chmod 0 base.txt", { bridge });

  assert.deepEqual(listed(run), ["added new.txt", "modified base.txt"]);
  assert.match(run.warnings.join(), /unreadable.*base\.txt/);
});
