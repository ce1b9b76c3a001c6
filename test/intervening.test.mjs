// The user, or another run, acts between the steps of a run or a decision.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, startBridge } from "./support/bridge.mjs";
import { assertOk, commitAll, finishedRun, lines, liveRun } from "./support/checkout.mjs";
import { makeRepo } from "./support/repo.mjs";

test("an edit made between a failed apply and its repeat survives the next undo", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const steps = [{ write: "a.txt", content: lines({ 0: "theirs" }) }, ...commitAll("work")];
  const { apply, undo } = await finishedRun(t, repo, steps);
  assertOk(await undo());
  repo.write(".git/index.lock", "");
  assert.equal((await apply()).code, "git_failed");
  fs.rmSync(join(repo.path, ".git", "index.lock"));
  repo.write("a.txt", lines({ 19: "mine" }));

  assertOk(await apply());
  assertOk(await undo());

  assert.equal(repo.read("a.txt"), lines({ 19: "mine" }));
});

test("a file that is saved while an undo is staging is a conflict, and is not overwritten", async (t) => {
  const repo = makeRepo(t, { "a.txt": "base\n", "b.txt": "base\n" });
  const saver = `import fs from "node:fs";
    const mkdir = fs.mkdirSync;
    fs.mkdirSync = (path, ...rest) => {
      if (/repo.\\.cli-agent-bridge-/.test(path)) fs.writeFileSync(${JSON.stringify(join(repo.path, "b.txt"))}, "just saved");
      return mkdir(path, ...rest);
    };`;
  const bridge = { nodeArgs: ["--import", `data:text/javascript,${encodeURIComponent(saver)}`] };
  const { undo } = await finishedRun(t, repo, [{ write: "a.txt" }, { write: "b.txt" }], { bridge });

  const result = await undo();

  assert.deepEqual(result.conflicts, ["b.txt"]);
  assert.deepEqual([repo.read("a.txt"), repo.read("b.txt")], ["from the worker\n", "just saved"]);
});

test("a read-only follow-up in a worktree neither warns nor keeps the first run from being applied", async (t) => {
  const repo = makeRepo(t);
  const { run, followUp, apply } = await finishedRun(t, repo, [{ write: "new.txt" }], { isolate: true });

  const review = assertOk(await followUp([], { mode: "read-only" }));
  const applied = assertOk(await apply());

  assert.deepEqual([review.warnings, applied.warnings], [[], []]);
  assert.equal(fs.existsSync(run.isolatedPath), false);
});

test("a branch that the user makes meanwhile is not an isolated worker's change", async (t) => {
  const repo = makeRepo(t);

  const { run } = await finishedRun(t, repo, [{ git: ["-C", repo.path, "branch", "mine"] }], { isolate: true });

  assert.equal(run.status, "no_changes");
});

test("a fetch in the background does not hide that every edit was refused", async (t) => {
  const steps = [{ emit: { type: "denial", text: "Write a" } }, { git: ["update-ref", "refs/remotes/o/main", "HEAD"] }];

  const run = await startBridge(t).delegate(makeRepo(t), steps);

  assert.equal(run.code, "denied");
});

test("a follow-up leaves a worktree alone when the note of its last run is gone", async (t) => {
  const { run, followUp } = await finishedRun(t, makeRepo(t), [{ write: "new.txt" }], { isolate: true });
  fs.rmSync(`${run.isolatedPath}.latest`);

  const refusal = await followUp([]);

  assert.equal(refusal.code, "unreadable_run");
  assert.ok(fs.existsSync(join(run.isolatedPath, "new.txt")));
});

test("a session that a live run is using cannot be resumed by its id", async (t) => {
  const [repo, bridge] = [makeRepo(t), startBridge(t)];
  const { runId } = await liveRun(bridge, repo, []);
  const look = () => bridge.call("wait_runs", { runIds: [runId], waitMs: 0 });
  const resumeSessionId = await eventually(async () => (await look()).runs[0].sessionId);

  const refusal = await bridge.delegate(repo, [], { resumeSessionId, mode: "read-only" });

  assert.equal(refusal.code, "busy");
});

test("undo leaves HEAD alone when its old branch has since been checked out elsewhere", async (t) => {
  const repo = makeRepo(t);
  const { undo } = await finishedRun(t, repo, [{ git: ["checkout", "-qb", "work"] }, { write: "new.txt" }]);
  repo.git("worktree", "add", "-q", repo.beside("other"), "main");

  const { warnings } = assertOk(await undo());

  assert.match(warnings.join(), /another worktree/);
  assert.equal(repo.git("branch", "--show-current"), "work\n");
});

test("a follow-up applied after its earlier run brings in the difference, reverts included", async (t) => {
  const repo = makeRepo(t);
  const first = [{ write: "kept.txt" }, { write: "debug.txt" }, { append: "base.txt" }];
  const { bridge, followUp, apply } = await finishedRun(t, repo, first, { isolate: true });
  const { runId } = await followUp([
    { remove: "debug.txt" },
    { git: ["checkout", "base.txt"] },
    { append: "kept.txt" },
  ]);

  assertOk(await apply());
  assertOk(await bridge.call("apply_run", { runId }));

  assert.equal(repo.git("status", "--short"), "?? kept.txt\n");
  assert.equal(repo.read("kept.txt"), "from the worker\n".repeat(2));
});

test("a follow-up says so when the user removed its worktree, and the earlier run stays unapplied", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, followUp } = await finishedRun(t, repo, [{ write: "one.txt" }], { isolate: true });
  repo.git("worktree", "remove", "--force", run.isolatedPath);

  const { runId, warnings } = await followUp([{ write: "two.txt" }]);
  assertOk(await bridge.call("apply_run", { runId }));

  assert.match(warnings.join(), /earlier worktree is gone/);
  assert.equal((await bridge.wait(run.runId)).changes.state, "unapplied");
});

test("a follow-up works after undo removed the empty folder that it starts in", async (t) => {
  const repo = makeRepo(t);
  const workspacePath = join(repo.path, "pkg");
  fs.mkdirSync(workspacePath);
  const { followUp, undo } = await finishedRun(t, repo, [{ write: "one.txt" }], { workspacePath });
  assertOk(await undo());

  assertOk(await followUp([{ write: "two.txt" }]));

  assert.ok(repo.has("pkg/two.txt"));
});
