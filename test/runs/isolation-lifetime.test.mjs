// A copy stays only while it is of use, or holds work that its run does not. A follow-up makes it again.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, startBridge, terminal } from "../support/bridge.mjs";
import { assertOk, commitAll, git, headOf, isolatedRun, lines, listed } from "../support/checkout.mjs";
import { assertFailure, makeClock, storedRuns } from "../support/checks.mjs";
import { copiesIn, EDIT, has, readIn } from "../support/copies.mjs";
import { makeRepo } from "../support/repo.mjs";

const DAY_MS = 86_400_000;

/** Has a server do its housekeeping `days` from now, which it finishes before it exits. */
async function letDaysPass(t, { home }, days) {
  const clock = makeClock(t);
  clock.advance(days * DAY_MS);
  const args = ["run", "scripted", "[]", "--workspace", makeRepo(t).path];
  assert.equal((await terminal(t, args, { home, ...clock.options })).status, 0);
}

test("a run that did nothing, failed or left only caches has no copy, and in time no record", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "__pycache__/\nnode_modules/\n" });
  const bridge = startBridge(t);
  const caches = [{ write: "src/__pycache__/a.pyc" }, { write: "node_modules/a/index.js" }];

  const runs = await Promise.all(
    [[], [{ exit: 1 }], caches].map((steps) => bridge.delegate(repo, steps, { isolate: true })),
  );

  assert.deepEqual(
    [runs.map((run) => run.status), copiesIn(bridge.home)],
    [["no_changes", "failed", "no_changes"], []],
  );
  assert.doesNotMatch(runs[0].next, /discard/);
  await letDaysPass(t, bridge, 400);
  assert.equal(storedRuns(bridge.home).length, 1);
  await eventually(() => fs.readdirSync(join(bridge.home.state, "trash")).length === 1);
});

test("an undecided run loses its copy after 14 idle days, and never its patch", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, apply } = await isolatedRun(t, repo, EDIT);

  await letDaysPass(t, bridge, 13);
  assert.equal(has(run)(""), true);
  await letDaysPass(t, bridge, 15);
  assert.equal(has(run)(""), false);
  await letDaysPass(t, bridge, 400);

  assert.equal((await bridge.wait(run.runId)).changes.state, "unapplied");
  assert.deepEqual(assertOk(await apply()).files, ["new.txt"]);
});

for (const [work, name, doIt] of [
  ["edit", "base.txt", (_repo, path) => fs.appendFileSync(join(path, "base.txt"), "by hand\n")],
  ["ignored file", "notes.log", (_repo, path) => fs.writeFileSync(join(path, "notes.log"), "by hand\n")],
  ["commit", ".git", (repo, path) => repo.git("-C", path, "commit", "-q", "--allow-empty", "-m", "by hand")],
]) {
  test(`a person's ${work} keeps a copy however old it is`, async (t) => {
    const repo = makeRepo(t, { "base.txt": "a\n", ".gitignore": "*.log\n" });
    const { bridge, run, discard } = await isolatedRun(t, repo, EDIT);
    doIt(repo, run.isolatedPath);

    await letDaysPass(t, bridge, 400);

    assertFailure(await discard(), "conflict", name);
    assert.equal(has(run)("new.txt"), true);
  });
}

test("what a worker writes beside its copy is named and keeps the copy, unlike what the setup wrote", async (t) => {
  const repo = makeRepo(t);
  const config = { workspaces: { [repo.path]: { setup: "echo made > ../by-setup" } } };
  const { bridge, run, discard } = await isolatedRun(t, repo, [{ write: "../report.md" }], { bridge: { config } });

  await letDaysPass(t, bridge, 400);

  assert.match(run.warnings.join(), /wrote beside its copy.*: report\.md\.$/);
  assertFailure(await discard(), "conflict", "(../report.md)");
  assert.equal(has(run)("../report.md"), true);
  assertOk(await discard({ force: true }));
  assert.deepEqual(copiesIn(bridge.home), []);
});

test("an ignored file that the worker made is kept with the run, so the copy need not be", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "*.log\n" });
  const { bridge, run, apply } = await isolatedRun(t, repo, [{ write: "report.log" }]);

  await letDaysPass(t, bridge, 400);

  assert.equal(has(run)(""), false);
  assertOk(await apply({ paths: ["report.log"] }));
  assert.equal(repo.read("report.log"), "from the worker\n");
});

test("a follow-up rebuilds the copy with the earlier changes, merged into the checkout as it is by then", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines(), "gone.txt": "a\n", ".gitignore": "*.log\n" });
  const steps = [{ write: "a.txt", content: lines({ 0: "worker" }) }, { remove: "gone.txt" }, { write: "report.log" }];
  const { bridge, run, followUp } = await isolatedRun(t, repo, [...steps, ...commitAll("work")]);
  await letDaysPass(t, bridge, 15);
  repo.write("a.txt", lines({ 19: "user" }));
  repo.commit("meanwhile");

  const second = assertOk(await followUp([{ append: "a.txt", content: "more\n" }]));

  const merged = `${lines({ 0: "worker", 19: "user" })}more\n`;
  assert.deepEqual(
    [second.isolatedPath, readIn(run, "a.txt"), has(run)("report.log")],
    [run.isolatedPath, merged, true],
  );
  assert.deepEqual(listed(second), ["deleted gone.txt", "modified a.txt"]);
  assert.doesNotMatch(second.changes.patch, /^[+-]user/m);
  assertOk(await bridge.call("apply_run", { runId: second.runId }));
  assert.deepEqual([repo.read("a.txt"), repo.has("gone.txt")], [merged, false]);
});

test("a rebuilt copy has the worker's version of a file that now clashes, and apply reports the clash", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, followUp } = await isolatedRun(t, repo, [{ write: "base.txt", content: "worker\n" }]);
  fs.rmSync(run.isolatedPath, { recursive: true });
  repo.write("base.txt", "user\n");

  const second = assertOk(await followUp(EDIT));

  assert.deepEqual([readIn(second, "base.txt"), listed(second)], ["worker\n", ["added new.txt", "modified base.txt"]]);
  assertFailure(await bridge.call("apply_run", { runId: second.runId }), "conflict", "base.txt");
  assert.equal(repo.read("base.txt"), "user\n");
});

test("a follow-up after a discard starts without the discarded changes", async (t) => {
  const repo = makeRepo(t);
  const { discard, followUp } = await isolatedRun(t, repo, EDIT);
  assertOk(await discard());

  assert.deepEqual(listed(assertOk(await followUp([{ write: "two.txt" }]))), ["added two.txt"]);
});

test("a rebuilt copy starts from the base that its first run had", async (t) => {
  const repo = makeRepo(t);
  const first = headOf(repo);
  repo.commit("second");
  const { followUp } = await isolatedRun(t, repo, [], { base: "HEAD~" });
  repo.commit("third");

  assert.equal(assertOk(await followUp(EDIT)).gitBefore.head, first);
});

test("a person's edit in the copy between two runs is part of the follow-up's changes", async (t) => {
  const repo = makeRepo(t);
  const { run, followUp } = await isolatedRun(t, repo, EDIT);
  fs.writeFileSync(join(run.isolatedPath, "base.txt"), "by hand\n");

  const second = assertOk(await followUp(git("status")));

  assert.deepEqual(listed(second), ["added new.txt", "modified base.txt"]);
});

test("a rebuilt copy has the earlier commits, if the checkout is still where they began", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, followUp } = await isolatedRun(t, repo, [...EDIT, ...commitAll("one"), { write: "loose.txt" }]);
  fs.rmSync(run.isolatedPath, { recursive: true });

  const second = assertOk(await followUp(commitAll("two")));

  assert.equal(second.gitBefore.statusShort, "?? loose.txt");
  assertOk(await bridge.call("apply_run", { runId: second.runId, branch: "work" }));
  assert.equal(repo.git("log", "--format=%s", "work"), "two\none\nbase\n");
});
