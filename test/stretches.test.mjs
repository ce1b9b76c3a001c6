// Changes that span several stretches of work: a setup, workers, checks, repairs and follow-ups.
import assert from "node:assert/strict";
import { test } from "node:test";
import { pidIn, startBridge } from "./support/bridge.mjs";
import { assertOk, filesIn, finishedRun, git, lines, listed, withScripts } from "./support/checkout.mjs";
import { makeRepo } from "./support/repo.mjs";

const writes = (name, content) => `fs.writeFileSync("${name}", ${JSON.stringify(content)});`;
const ignore = (name) => ({ write: ".gitignore", content: `${name}\n` });
const apply = async (bridge, { runId }, args) => assertOk(await bridge.call("apply_run", { runId, ...args }));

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

test("a file that one follow-up ignores and the next deletes leaves the patch", async (t) => {
  const { followUp } = await finishedRun(t, makeRepo(t), [{ write: "local.env" }], { isolate: true });
  assertOk(await followUp([ignore("local.env")]));

  const last = await followUp([{ remove: "local.env" }]);

  assert.deepEqual([last.status, listed(last)], ["succeeded", ["added .gitignore"]]);
});

test("a file that a check made, one follow-up edited and the next deleted leaves the patch", async (t) => {
  const repo = makeRepo(t);
  const bridge = withScripts(repo, { check: writes("snap", "a\n") });
  const { followUp } = await finishedRun(t, repo, [], { bridge, isolate: true, check: true });
  assert.deepEqual(listed(await followUp([{ append: "snap" }])), ["added snap"]);

  assert.deepEqual(listed(await followUp([{ remove: "snap" }])), []);
});

test("a file that setup made and the worker edited arrives as a new file", async (t) => {
  const repo = makeRepo(t);
  const bridge = withScripts(repo, { setup: writes("lock", "setup\n") });
  const made = await finishedRun(t, repo, [{ append: "lock" }], { bridge, isolate: true });

  assertOk(await made.apply());

  assert.deepEqual([listed(made.run), repo.read("lock")], [["added lock"], "setup\nfrom the worker\n"]);
});

for (const [distance, line, arrives] of [
  ["far from", 15, { 15: "worker" }],
  ["next to", 6, { 5: "setup", 6: "worker" }],
]) {
  test(`a worker's edit ${distance} a setup's arrives, with the setup's only if they cannot be parted`, async (t) => {
    const repo = makeRepo(t, { lock: lines() });
    const bridge = withScripts(repo, { setup: writes("lock", lines({ 5: "setup" })) });
    const steps = [{ write: "lock", content: lines({ 5: "setup", [line]: "worker" }) }];
    const made = await finishedRun(t, repo, steps, { bridge, isolate: true });
    repo.write("lock", lines({ [line]: "mine" }));
    assert.equal((await made.apply()).code, "conflict");
    repo.write("lock", lines());

    assertOk(await made.apply());

    assert.deepEqual([made.run.changes.added, repo.read("lock")], [1, lines(arrives)]);
  });
}

test("a follow-up in a kept worktree applies, though a check had rewritten the file", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "cache\n" });
  const options = {
    bridge: withScripts(repo, { check: writes("new.txt", "formatted\n") }),
    isolate: true,
    check: true,
  };
  const made = await finishedRun(t, repo, [{ write: "new.txt" }, { write: "cache" }], options);
  assert.match(assertOk(await made.apply()).warnings.join(), /is kept/);

  await apply(made.bridge, await made.followUp([{ append: "new.txt" }]));

  assert.equal(repo.read("new.txt"), "formatted\nfrom the worker\n");
});

test("a follow-up arrives whole when its earlier run was applied to another checkout", async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const { bridge, run, followUp } = await finishedRun(t, repo, [{ write: "a" }], { isolate: true });
  const later = await followUp([{ write: "b" }]);
  await apply(bridge, run, { workspacePath: other.path });

  assert.deepEqual((await apply(bridge, later)).files, ["a", "b"]);
});

test("a follow-up arrives whole when applying its earlier run wrote nothing", async (t) => {
  const { bridge, run, followUp } = await finishedRun(t, makeRepo(t), [{ write: "a" }], { isolate: true });
  const later = await followUp([{ write: "b" }]);
  for (const each of [later, run]) await apply(bridge, each);
  assertOk(await bridge.call("undo_run", { runId: later.runId }));

  assert.deepEqual((await apply(bridge, later)).files, ["a", "b"]);
});

test("a file that one turn unstages and the repair stages again is no change, and survives undo", async (t) => {
  const repo = makeRepo(t);
  const { run, undo } = await repaired(t, repo, git("rm -q --cached base.txt"), git("add -A"));

  assertOk(await undo());

  assert.deepEqual([listed(run), repo.read("base.txt")], [["added fixed"], "base\n"]);
});

test("the user's uncommitted file that setup removed does not give way to the worker's", async (t) => {
  const repo = makeRepo(t);
  repo.write("notes", "mine\n");
  const bridge = withScripts(repo, { setup: 'fs.rmSync("notes");' });
  const made = await finishedRun(t, repo, [{ write: "notes" }], { bridge, isolate: true });

  assert.deepEqual([(await made.apply()).conflicts, repo.read("notes")], [["notes"], "mine\n"]);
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
