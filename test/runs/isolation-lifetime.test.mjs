// A copy stays only while it is of use, or holds work that its run does not. A follow-up makes it again.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, startBridge, terminal } from "../support/bridge.mjs";
import {
  assertOk,
  commitAll,
  git,
  headOf,
  isolatedRun,
  lines,
  listed,
  POSIX,
  withScripts,
  writes,
} from "../support/checkout.mjs";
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

test("an edit deep in a folder that the setup put beside the copy keeps the copy", POSIX, async (t) => {
  const repo = makeRepo(t);
  const config = { workspaces: { [repo.path]: { setup: "mkdir -p ../library/src; echo old > ../library/src/a" } } };

  const { discard } = await isolatedRun(t, repo, [{ append: "../library/src/a" }], { bridge: { config } });

  assertFailure(await discard(), "conflict", "(../library)");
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

test("a follow-up after one that never reached its worker still has the earlier changes", async (t) => {
  const repo = makeRepo(t);
  const setup = `if (fs.existsSync(${JSON.stringify(repo.beside("offline"))})) process.exit(1);`;
  const { bridge, run, followUp } = await isolatedRun(t, repo, EDIT, { bridge: withScripts(repo, { setup }) });
  await letDaysPass(t, bridge, 15);
  fs.writeFileSync(repo.beside("offline"), "");
  const failed = await followUp([]);
  fs.rmSync(repo.beside("offline"));

  const task = JSON.stringify([{ write: "more.txt" }]);
  const last = await bridge.call("delegate_task", { continueRunId: failed.runId, task });

  assert.deepEqual([failed.code, has(run)("new.txt")], ["setup_failed", true]);
  assert.deepEqual(listed(last), ["added more.txt", "added new.txt"]);
});

test("a branch from a rebuilt copy takes none of the work that was uncommitted by then", async (t) => {
  const repo = makeRepo(t);
  const { bridge, followUp } = await isolatedRun(t, repo, EDIT);
  await letDaysPass(t, bridge, 15);
  repo.write("notes.txt", "private\n");

  const { runId } = await followUp(commitAll("everything"));

  assertFailure(await bridge.call("apply_run", { runId, branch: "fix" }), "conflict", "notes.txt");
});

test("a branch from a rebuilt copy starts at the checkout's later commit, and reverts nothing of it", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines(), "b.txt": lines() });
  const edits = ["a.txt", "b.txt"].map((write) => ({ write, content: lines({ 0: "worker" }) }));
  const { bridge, followUp } = await isolatedRun(t, repo, edits);
  await letDaysPass(t, bridge, 15);
  repo.write("a.txt", lines({ 0: "user", 19: "user" }));
  repo.write("b.txt", lines({ 19: "user" }));
  repo.commit();

  const { runId, warnings } = await followUp(EDIT);

  assert.match(warnings.join(), /clash with the earlier changes.*: a\.txt\./);
  assertFailure(await bridge.call("apply_run", { runId, branch: "all" }), "conflict", "a.txt");
  assertOk(await bridge.call("apply_run", { runId, branch: "part", paths: ["b.txt"] }));
  assert.equal(headOf(repo, "part^"), headOf(repo));
  assert.equal(repo.git("show", "part:b.txt"), lines({ 0: "worker", 19: "user" }));
});

test("the follow-up of a run that was applied elsewhere keeps its base and changes, and goes there too", async (t) => {
  const repo = makeRepo(t);
  const release = repo.beside("release");
  repo.git("worktree", "add", "-q", "-b", "release", release);
  repo.write("later.txt", "only on main\n");
  repo.commit();
  const { bridge, run, apply, followUp } = await isolatedRun(t, repo, EDIT, { base: "release" });
  assertOk(await apply({ workspacePath: release }));

  const { runId } = await followUp([{ write: "more.txt" }]);

  assert.deepEqual(["new.txt", "later.txt"].map(has(run)), [true, false]);
  assert.deepEqual(assertOk(await bridge.call("apply_run", { runId })).files, ["more.txt"]);
  assert.deepEqual([fs.existsSync(join(release, "more.txt")), repo.has("more.txt")], [true, false]);
});

const TWO_FILES = [{ write: "a.txt" }, { write: "b.txt" }];

test("a run of which a part was tried and undone is still undecided, and does not expire", async (t) => {
  const repo = makeRepo(t);
  const { bridge, apply, undo } = await isolatedRun(t, repo, TWO_FILES);
  for (const decide of [apply, undo]) assertOk(await decide({ paths: ["a.txt"] }));

  await letDaysPass(t, bridge, 400);

  assert.deepEqual(assertOk(await apply()).files, ["a.txt", "b.txt"]);
});

test("a discard drops the rest of a run that is partly in, so a follow-up does not bring it back", async (t) => {
  const repo = makeRepo(t);
  const { bridge, apply, discard, followUp } = await isolatedRun(t, repo, TWO_FILES);
  assertOk(await apply({ paths: ["a.txt"] }));

  assert.equal(assertOk(await discard()).state, "partial");

  assert.equal((await bridge.call("workspace_status", { workspacePath: repo.path })).undecidedCount, 0);
  assert.deepEqual(listed(await followUp(EDIT)), ["added new.txt"]);
});

test("a discard names the other undecided runs that shared the copy", async (t) => {
  const { bridge, run, followUp } = await isolatedRun(t, makeRepo(t), EDIT);
  const { runId } = await followUp([], { mode: "read-only" });

  const { warnings } = assertOk(await bridge.call("discard_run", { runId }));

  assert.deepEqual(warnings, [`These runs shared the copy, and are discarded too: ${run.runId}.`]);
});

for (const [ref, steps] of [
  [
    "refs/heads/side",
    [...git("checkout -qb side"), { append: "base.txt" }, ...commitAll("w"), ...git("checkout -q main")],
  ],
  [
    "a commit on no branch",
    [...git("checkout -q --detach"), { append: "base.txt" }, ...commitAll("w"), ...git("checkout -q main")],
  ],
  ["refs/stash", [{ append: "base.txt" }, ...git("stash -q")]],
]) {
  test(`work that is left on ${ref} is named, outlasts an apply, and becomes a branch without the check's files`, async (t) => {
    const repo = makeRepo(t);
    const options = { check: true, bridge: withScripts(repo, { check: writes("coverage.txt", "") }) };
    const { bridge, run, apply } = await isolatedRun(t, repo, steps, options);

    for (const { warnings } of [run, assertOk(await apply())])
      assert.match(warnings.join(), RegExp(`aside.*: ${ref} `));
    assert.match(run.next, /apply_run with branch/);
    await letDaysPass(t, bridge, 400);
    assert.deepEqual(assertOk(await apply({ branch: "found" })).files, ["base.txt"]);
  });
}

test("a follow-up says so when its copy lacks the changes of a run that was undone", async (t) => {
  const { apply, undo, followUp } = await isolatedRun(t, makeRepo(t), EDIT);
  for (const decide of [apply, undo]) assertOk(await decide());

  assert.match((await followUp([])).warnings.join(), /was undone, so this one starts without its changes/);
});

function withLargeIgnoredFolder(t) {
  const repo = makeRepo(t, { ".gitignore": "data/\n" });
  for (let number = 0; number < 2100; number++) repo.write(`data/${number}`, "before\n");
  return repo;
}

test("an edit in an ignored folder that is too large to save is applied on request, and undone", async (t) => {
  const repo = withLargeIgnoredFolder(t);
  const replacing = [
    { write: "draft", content: "after\n" },
    { rename: "draft", to: "data/7" },
  ];
  const { run, apply, undo } = await isolatedRun(t, repo, [...replacing, ...EDIT]);

  assertOk(await apply());
  assert.deepEqual([run.changes.ignored, has(run)("")], [["data/7"], false]);
  assertOk(await apply({ paths: ["data/7"] }));
  assert.equal(repo.read("data/7"), "after\n");
  assertOk(await undo());
  assert.equal(repo.read("data/7"), "before\n");
});

for (const [what, script] of [
  ["a file that the checkout has changed too", (repo) => `echo after > data/7; echo mine > '${repo.path}/data/7'`],
  ["more files than a run keeps", () => "for file in data/*; do echo after > $file; done"],
]) {
  test(`there, an edit to ${what} keeps the copy`, POSIX, async (t) => {
    const repo = withLargeIgnoredFolder(t);
    fs.writeFileSync(repo.beside("edit.sh"), script(repo));
    const { run, discard } = await isolatedRun(t, repo, `sh '${repo.beside("edit.sh")}'`);

    assertFailure(await discard(), "conflict", "could not keep (data");
    assert.equal(readIn(run, "data/7"), "after\n");
  });
}
