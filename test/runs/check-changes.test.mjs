// A run is measured after its last check, so what passed is what is applied and undone.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { pidIn, startBridge } from "../support/bridge.mjs";
import { LITTERS, NEEDS_FIX, withCheck } from "../support/check-commands.mjs";
import { assertOk, filesIn, finishedRun, git, ignore, listed, withScripts, writes } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const byCheck = (run) => run.changes.files.filter(({ by }) => by === "check").map(({ path }) => path);
const LITTER = ["coverage.txt", "stamp.txt"];

test("what only the check writes is marked as its own, and undo takes that back too", async (t) => {
  const { repo, bridge, delegate } = withCheck(t, `${LITTERS} ${writes("new.txt", "formatted\n")}`);
  const before = filesIn(repo.path);

  const run = await delegate([{ write: "new.txt" }]);

  assert.deepEqual([run.status, run.changes.fileCount, byCheck(run)], ["succeeded", 3, LITTER]);
  assertOk(await bridge.call("undo_run", { runId: run.runId }));
  assert.deepEqual(filesIn(repo.path), before);
});

test("an untracked file that the check removes is in the patch, though the worker changed nothing", async (t) => {
  const repo = makeRepo(t);
  repo.write("notes.txt", "mine\n");
  const bridge = withScripts(repo, { check: 'fs.rmSync("notes.txt");' });
  const { run, undo } = await finishedRun(t, repo, [], { bridge, check: true });

  assertOk(await undo());

  assert.deepEqual([run.status, byCheck(run), repo.read("notes.txt")], ["no_changes", ["notes.txt"], "mine\n"]);
  assert.match(run.changes.patch, /^-mine$/m);
});

test("an edit that is saved while the check runs is still there after undo and apply", async (t) => {
  const waits = (repo) => `fs.writeFileSync(${JSON.stringify(repo.beside("pid"))}, String(process.pid));
    setInterval(() => fs.existsSync(${JSON.stringify(repo.beside("go"))}) && process.exit(), 10);`;
  const { repo, bridge, delegate } = withCheck(t, waits);
  const { runId } = await delegate([{ write: "new.txt" }], { waitMs: 0 });
  await pidIn(repo.beside("pid"));
  repo.write("new.txt", "my edit\n");
  fs.writeFileSync(repo.beside("go"), "");
  assertOk(await bridge.wait(runId));

  for (const tool of ["undo_run", "apply_run"]) assertOk(await bridge.call(tool, { runId }));

  assert.equal(repo.read("new.txt"), "my edit\n");
});

test("applying an isolated run brings the files that passed its check, and none that the check ignores", async (t) => {
  const check = `${writes("a.txt", "GOOD\n")} ${writes("small.log", "")} ${writes("big.log", "")}
    fs.truncateSync("big.log", 65 * 2 ** 20);`;
  const { repo, bridge, delegate } = withCheck(t, check);
  const run = assertOk(await delegate([{ write: "a.txt", content: "BAD\n" }], { isolate: true }));

  assertOk(await bridge.call("apply_run", { runId: run.runId }));

  assert.deepEqual([repo.read("a.txt"), repo.git("status", "--short", "--ignored")], ["GOOD\n", "?? a.txt\n"]);
  assert.deepEqual([run.changes.ignored, run.warnings, fs.existsSync(run.isolatedPath)], [[], [], false]);
});

test("a check's file stays its own through an isolated follow-up, until a worker writes it", async (t) => {
  const { delegate } = withCheck(t, LITTERS);
  const first = await delegate([{ write: "one.txt" }], { isolate: true });

  const second = await delegate([{ append: "stamp.txt" }], { continueRunId: first.runId, check: false });

  assert.deepEqual([second.changes.fileCount, byCheck(second)], [3, ["coverage.txt"]]);
});

for (const isolate of [false, true]) {
  const kind = isolate ? "an isolated" : "an in-place";
  test(`${kind} run is repaired in its own session, and the patch holds both rounds`, async (t) => {
    const { delegate } = withCheck(t, LITTERS + NEEDS_FIX);
    const spend = { emit: { type: "usage", input: 10, output: 1, cost: 0.25 } };
    const onRepair = [{ write: "fixed.txt" }, spend, { answer: "repaired" }];

    const run = await delegate([{ write: "first.txt" }, spend, { onRepair }], { repairs: 2, isolate });

    assert.deepEqual([run.status, run.check.passed, run.check.rounds, run.answer], ["succeeded", true, 2, "repaired"]);
    assert.deepEqual([run.changes.fileCount, byCheck(run)], [4, LITTER]);
    assert.deepEqual(run.usage, { inputTokens: 20, outputTokens: 2, costUsd: 0.5 });
  });
}

/** Plays `first`, and then `repair` after a failing check, in place. */
function repaired(t, repo, first, repair) {
  const bridge = withScripts(repo, { check: 'process.exit(fs.existsSync("fixed") ? 0 : 1);' });
  const steps = [...first, { onRepair: [...repair, { write: "fixed" }] }];
  return finishedRun(t, repo, steps, { bridge, check: true, repairs: 1 });
}

test("a file that an isolated check made, and a repair edited, arrives as a new file", async (t) => {
  const repo = makeRepo(t);
  const bridge = withScripts(repo, {
    check: 'if (!fs.existsSync("snap")) { fs.writeFileSync("snap", "a\\n"); process.exit(1); }',
  });
  const options = { bridge, isolate: true, check: true, repairs: 1 };
  const { run, apply } = await finishedRun(t, repo, [{ onRepair: [{ append: "snap" }] }], options);

  assertOk(await apply());

  assert.deepEqual(listed(run), ["added snap"]);
  assert.equal(repo.read("snap"), "a\nfrom the worker\n");
});

test("a file hidden by skip-worktree that a repair overwrites is listed, and undo restores it", async (t) => {
  const repo = makeRepo(t);
  repo.git("update-index", "--skip-worktree", "base.txt");
  repo.write("base.txt", "mine\n");
  const { run, undo } = await repaired(t, repo, [], [{ write: "base.txt" }]);

  assertOk(await undo());

  assert.deepEqual([listed(run), repo.read("base.txt")], [["added fixed", "modified base.txt"], "mine\n"]);
});

for (const [action, step] of Object.entries({
  overwrites: { write: "notes" },
  "un-ignores": { remove: ".gitignore" },
})) {
  test(`undo keeps the user's file that one turn ignores and the repair ${action}`, async (t) => {
    const repo = makeRepo(t);
    repo.write("notes", "mine\n");
    const before = filesIn(repo.path);
    const { undo } = await repaired(t, repo, [ignore("notes")], [step]);

    assertOk(await undo());

    assert.deepEqual(filesIn(repo.path), before);
  });
}

test("a file that a check made, one follow-up edited and the next deleted leaves the patch", async (t) => {
  const repo = makeRepo(t);
  const bridge = withScripts(repo, { check: writes("snap", "a\n") });
  const { followUp } = await finishedRun(t, repo, [], { bridge, isolate: true, check: true });
  assert.deepEqual(listed(await followUp([{ append: "snap" }])), ["added snap"]);

  assert.deepEqual(listed(await followUp([{ remove: "snap" }], { check: false })), []);
});

test("a file that one turn unstages and the repair stages again is no change, and survives undo", async (t) => {
  const repo = makeRepo(t);
  const { run, undo } = await repaired(t, repo, git("rm -q --cached base.txt"), git("add -A"));

  assertOk(await undo());

  assert.deepEqual([listed(run), repo.read("base.txt")], [["added fixed"], "base\n"]);
});

/** Kills the server once the check has rewritten the worker's file and made one more. Returns another server. */
async function killedInCheck(t, repo, isolate) {
  const flag = repo.beside("checking");
  const check = `${writes("new.txt", "formatted\n")} ${writes("report", "")}
    fs.writeFileSync(${JSON.stringify(flag)}, String(process.pid)); setTimeout(() => {}, 120_000);`;
  const killed = startBridge(t, withScripts(repo, { check }));
  const { runId } = await killed.delegate(repo, [{ write: "new.txt" }], { isolate, check: true, waitMs: 0 });
  await pidIn(flag);
  killed.child.kill("SIGKILL");
  const bridge = startBridge(t, { home: killed.home });
  assert.equal((await bridge.wait(runId)).status, "interrupted");
  return { bridge, runId };
}

test("what a check wrote before its server was killed is in a follow-up's patch, as the check's", async (t) => {
  const { bridge, runId } = await killedInCheck(t, makeRepo(t), true);

  const run = await bridge.call("delegate_task", { continueRunId: runId, task: "[]", check: false });

  assert.deepEqual([listed(run), byCheck(run)], [["added new.txt", "added report"], ["report"]]);
  assert.match(run.changes.patch, /formatted/);
});

test("what a check wrote before its server was killed is undone", async (t) => {
  const { bridge, runId } = await killedInCheck(t, makeRepo(t), false);

  assert.deepEqual(assertOk(await bridge.call("undo_run", { runId })).files, ["new.txt", "report"]);
});
