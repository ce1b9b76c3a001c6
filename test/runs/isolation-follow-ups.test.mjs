// Follow-ups share their earlier run's copy, and each can be applied in its turn.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import {
  assertOk,
  finishedRun,
  ignore,
  isolatedRun,
  listed,
  liveRun,
  nestedRepository,
  withScripts,
  writes,
} from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

test("a follow-up works in the same copy, and its changes count from the copy's start", async (t) => {
  const repo = makeRepo(t);
  repo.write("mine.txt", "mine\n");
  const { bridge, run, followUp } = await isolatedRun(t, repo, [{ write: "one.txt" }, { write: "scrap.txt" }]);

  const second = assertOk(await followUp([{ remove: "scrap.txt" }, { append: "base.txt" }]));

  assert.deepEqual([second.isolatedPath, second.sessionId], [run.isolatedPath, run.sessionId]);
  assert.deepEqual(listed(second), ["added one.txt", "modified base.txt"]);
  assertOk(await bridge.call("apply_run", { runId: second.runId }));
  assert.equal(repo.git("status", "--short"), " M base.txt\n?? mine.txt\n?? one.txt\n");
  assert.equal(fs.existsSync(run.isolatedPath), false);
});

test("an ignored file that the worker made joins the changes when a follow-up un-ignores it", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "lib/\n" });
  const { followUp } = await isolatedRun(t, repo, [{ write: "lib/new.js" }]);

  const second = await followUp([{ write: ".gitignore", content: "" }]);

  assert.deepEqual(listed(second), ["added lib/new.js", "modified .gitignore"]);
});

test("applying or discarding an earlier run does not delete a follow-up's work", async (t) => {
  const repo = makeRepo(t);
  const { run, apply, discard, followUp } = await isolatedRun(t, repo, [{ write: "one.txt" }]);
  assertOk(await followUp([{ write: "two.txt" }]));

  await discard();
  await apply();

  assert.ok(fs.existsSync(join(run.isolatedPath, "two.txt")));
});

test("a copy is not removed under a live follow-up", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, discard } = await isolatedRun(t, repo, [{ write: "one.txt" }]);
  const { runId } = await liveRun(bridge, repo, [], { continueRunId: run.runId });

  const discarding = discard({ force: true });
  await bridge.call("workspace_status", { workspacePath: repo.path });
  const second = await bridge.call("cancel_run", { runId });
  await discarding;

  assert.deepEqual(listed(second), ["added one.txt"]);
});

test("a follow-up after apply recreates the copy at the same path, from the checkout as it is by then", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, apply, followUp } = await isolatedRun(t, repo, [{ write: "one.txt" }]);
  assertOk(await apply());
  repo.write("later.txt", "later\n");

  const second = assertOk(await followUp([{ append: "one.txt" }, { append: "later.txt" }]));

  assert.deepEqual([second.isolatedPath, second.sessionId], [run.isolatedPath, run.sessionId]);
  assert.deepEqual(listed(second), ["modified later.txt", "modified one.txt"]);
  assertOk(await bridge.call("apply_run", { runId: second.runId }));
  assert.equal(repo.read("one.txt"), "from the worker\nfrom the worker\n");
});

test("a follow-up in a copy that apply kept can be applied in its turn", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "*.log\n" });
  const { bridge, apply, followUp } = await isolatedRun(t, repo, [{ write: "one.txt" }, { write: "kept.log" }]);
  assertOk(await apply());

  const { runId } = assertOk(await followUp([{ append: "one.txt", content: "more\n" }]));

  assertOk(await bridge.call("apply_run", { runId }));
  assert.equal(repo.read("one.txt"), "from the worker\nmore\n");
});

const applyRun = async (bridge, { runId }, args) => assertOk(await bridge.call("apply_run", { runId, ...args }));

test("a file that one follow-up ignores and the next deletes leaves the patch", async (t) => {
  const { followUp } = await finishedRun(t, makeRepo(t), [{ write: "local.env" }], { isolate: true });
  assertOk(await followUp([ignore("local.env")]));

  const last = await followUp([{ remove: "local.env" }]);

  assert.deepEqual([last.status, listed(last)], ["succeeded", ["added .gitignore"]]);
});

test("a follow-up in a kept copy applies, though a check had rewritten the file", async (t) => {
  const repo = makeRepo(t);
  const options = {
    bridge: withScripts(repo, { check: writes("new.txt", "formatted\n") }),
    isolate: true,
    check: true,
  };
  const made = await finishedRun(t, repo, [{ write: "new.txt" }, ...nestedRepository("nested")], options);
  assert.match(assertOk(await made.apply()).warnings.join(), /is kept/);

  const { warnings } = await applyRun(made.bridge, await made.followUp([{ append: "new.txt" }], { check: false }));

  assert.match(warnings.join(), /is kept.*nested\/\.git/);
  assert.equal(repo.read("new.txt"), "formatted\nfrom the worker\n");
});

test("a follow-up arrives whole when its earlier run was applied to another checkout", async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const { bridge, run, followUp } = await finishedRun(t, repo, [{ write: "a" }], { isolate: true });
  const later = await followUp([{ write: "b" }]);
  await applyRun(bridge, run, { workspacePath: other.path });

  assert.deepEqual((await applyRun(bridge, later)).files, ["a", "b"]);
});

test("a follow-up arrives whole when applying its earlier run wrote nothing", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, followUp } = await finishedRun(t, repo, [{ write: "a" }], { isolate: true });
  const later = await followUp([{ write: "b" }]);
  for (const each of [later, run]) await applyRun(bridge, each);
  assertOk(await bridge.call("undo_run", { runId: later.runId }));

  await applyRun(bridge, later);

  assert.deepEqual(["a", "b"].map(repo.has), [true, true]);
});

test("a read-only follow-up in a copy neither warns nor keeps the first run from being applied", async (t) => {
  const repo = makeRepo(t);
  const { run, followUp, apply } = await finishedRun(t, repo, [{ write: "new.txt" }], { isolate: true });

  const review = assertOk(await followUp([], { mode: "read-only" }));
  const applied = assertOk(await apply());

  assert.deepEqual([review.warnings, applied.warnings], [[], []]);
  assert.equal(fs.existsSync(run.isolatedPath), false);
});

test("a follow-up leaves a copy alone when the note of its last run is gone", async (t) => {
  const { run, followUp } = await finishedRun(t, makeRepo(t), [{ write: "new.txt" }], { isolate: true });
  fs.rmSync(`${run.isolatedPath}.latest`);

  const refusal = await followUp([]);

  assert.equal(refusal.code, "unreadable_run");
  assert.ok(fs.existsSync(join(run.isolatedPath, "new.txt")));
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
