// What a check writes is kept apart from what the worker and its repairs change.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { pidIn, startBridge } from "../support/bridge.mjs";
import { LITTERS, NEEDS_FIX, withCheck } from "../support/check-commands.mjs";
import { assertOk, filesIn, finishedRun, git, ignore, listed, withScripts, writes } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

test("what the check writes is not the worker's change", async (t) => {
  const { repo, bridge, delegate } = withCheck(t, LITTERS);

  const run = await delegate([{ write: "new.txt" }]);

  assert.deepEqual(listed(run), ["added new.txt"]);
  assertOk(await bridge.call("undo_run", { runId: run.runId }));
  assert.deepEqual([repo.has("new.txt"), repo.read("coverage.txt")], [false, "x"]);
});

test("an isolated run is checked in its worktree, and what the check writes neither arrives nor keeps it", async (t) => {
  const { repo, bridge, delegate } = withCheck(t, `${LITTERS} fs.writeFileSync("ignored.log", ""); ${NEEDS_FIX}`);

  const run = assertOk(await delegate([{ write: "fixed.txt" }], { isolate: true }));
  assertOk(await bridge.call("apply_run", { runId: run.runId }));

  assert.equal(repo.git("status", "--short", "--ignored"), "?? fixed.txt\n");
  assert.equal(fs.existsSync(run.isolatedPath), false);
});

test("what a check wrote stays out of an isolated follow-up's changes", async (t) => {
  const { delegate } = withCheck(t, LITTERS);
  const first = await delegate([{ write: "one.txt" }], { isolate: true });

  const second = await delegate([{ write: "two.txt" }], { continueRunId: first.runId, check: false });

  assert.deepEqual(listed(second), ["added one.txt", "added two.txt"]);
});

for (const isolate of [false, true]) {
  const kind = isolate ? "an isolated" : "an in-place";
  test(`${kind} run is repaired in its own session, and the patch holds both rounds but not the check's files`, async (t) => {
    const { delegate } = withCheck(t, LITTERS + NEEDS_FIX);
    const spend = { emit: { type: "usage", input: 10, output: 1, cost: 0.25 } };
    const onRepair = [{ write: "fixed.txt" }, spend, { answer: "repaired" }];

    const run = await delegate([{ write: "first.txt" }, spend, { onRepair }], { repairs: 2, isolate });

    assert.deepEqual([run.status, run.check.passed, run.check.rounds, run.answer], ["succeeded", true, 2, "repaired"]);
    assert.deepEqual(listed(run), ["added first.txt", "added fixed.txt"]);
    assert.deepEqual(run.usage, { inputTokens: 20, outputTokens: 2, costUsd: 0.5 });
  });
}

/** Plays `first`, and then `repair` after a failing check, in place. */
function repaired(t, repo, first, repair) {
  const bridge = withScripts(repo, { check: 'process.exit(fs.existsSync("fixed") ? 0 : 1);' });
  const steps = [...first, { onRepair: [...repair, { write: "fixed" }] }];
  return finishedRun(t, repo, steps, { bridge, check: true, repairs: 1 });
}

test("a new file that the check then formatted can be undone", async (t) => {
  const repo = makeRepo(t);
  const bridge = withScripts(repo, { check: writes("new.txt", "formatted\n") });
  const { undo } = await finishedRun(t, repo, [{ write: "new.txt" }], { bridge, check: true });

  assertOk(await undo());

  assert.equal(repo.has("new.txt"), false);
});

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

  assert.deepEqual(listed(await followUp([{ remove: "snap" }])), []);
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

test("what a check wrote before its server was killed stays out of a follow-up's patch", async (t) => {
  const { bridge, runId } = await killedInCheck(t, makeRepo(t), true);

  const run = await bridge.call("delegate_task", { continueRunId: runId, task: "[]" });

  assert.deepEqual(listed(run), ["added new.txt"]);
  assert.doesNotMatch(run.changes.patch, /formatted/);
});

test("what a check wrote before its server was killed does not clash with undo", async (t) => {
  const { bridge, runId } = await killedInCheck(t, makeRepo(t), false);

  assert.deepEqual(assertOk(await bridge.call("undo_run", { runId })).files, ["new.txt"]);
});
