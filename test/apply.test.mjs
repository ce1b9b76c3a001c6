import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { startBridge } from "./support/bridge.mjs";
import {
  assertOk,
  commitAll,
  dirtyRepo,
  filesIn,
  finishedRun,
  lines,
  listed,
  liveRun,
  modeOf,
  POSIX,
  stateOf,
} from "./support/checkout.mjs";
import { makeFolder, makeRepo } from "./support/repo.mjs";

async function assertConflict(repo, call, conflicts) {
  const before = stateOf(repo);
  const result = await call();
  assert.deepEqual([result.ok, result.code], [false, "conflict"], JSON.stringify(result));
  if (conflicts instanceof RegExp) assert.match(result.conflicts.join("\n"), conflicts);
  else assert.deepEqual(result.conflicts.toSorted(), conflicts);
  assert.deepEqual(stateOf(repo), before);
}

test("undo takes a run out, apply brings it back, and each names the files and the new state", async (t) => {
  const repo = dirtyRepo(t);
  const before = stateOf(repo);
  const steps = [{ append: "edited.txt" }, { remove: "clean.txt" }, { write: "deep/er/new.txt" }];
  const { bridge, run, apply, undo } = await finishedRun(t, repo, steps);
  const after = stateOf(repo);

  const undone = assertOk(await undo());
  assert.deepEqual([undone.runId, undone.state], [run.runId, "undone"]);
  assert.deepEqual(undone.files.toSorted(), ["clean.txt", "deep/er/new.txt", "edited.txt"]);
  assert.deepEqual(stateOf(repo), before);
  assert.equal(repo.has("deep"), false);
  assert.equal((await bridge.wait(run.runId)).changes.state, "undone");

  const applied = assertOk(await apply());
  assert.deepEqual([applied.state, applied.files.toSorted()], ["applied", undone.files.toSorted()]);
  assert.deepEqual(stateOf(repo), after);
});

test("undo works on a failed run, from another server", async (t) => {
  const repo = makeRepo(t);
  const first = startBridge(t);
  const { runId, status } = await first.delegate(repo, [{ append: "base.txt" }, { exit: 1 }]);
  await first.stop();

  assertOk(await startBridge(t, { home: first.home }).call("undo_run", { runId }));

  assert.deepEqual([status, repo.read("base.txt")], ["failed", "base\n"]);
});

const PRUNE = ["reflog expire --expire=now --all", "gc -q --prune=now"];
for (const commands of [
  ["reset -q --hard"],
  ["clean -fdq"],
  ["stash -q -u"],
  ["commit -qam everything"],
  ["reset -q --hard", "clean -fdq", ...PRUNE],
]) {
  test(`undo brings back uncommitted work, staged work too, after git ${commands.join(", ")}`, async (t) => {
    const repo = dirtyRepo(t);
    const { refs, ...before } = stateOf(repo);
    const steps = commands.map((command) => ({ git: command.split(" ") }));
    const { undo } = await finishedRun(t, repo, steps);

    assertOk(await undo());

    const { refs: refsNow, ...now } = stateOf(repo);
    assert.deepEqual(now, before);
    assert.ok(refsNow.includes(refs));
    assert.equal(repo.git("show", ":staged.txt"), "only in the index\n");
  });
}

test("a run's patch and commits can be applied again after Git has pruned them", async (t) => {
  const repo = dirtyRepo(t);
  const steps = [{ write: "new.txt" }, ...commitAll("work")];
  const { bridge, run, apply, undo } = await finishedRun(t, repo, steps);
  const after = stateOf(repo);
  assertOk(await undo());
  for (const command of PRUNE) repo.git(...command.split(" "));

  assert.equal(await bridge.read(run.runId, "patch"), run.changes.patch);
  assertOk(await apply());

  assert.deepEqual(filesIn(repo.path), after.files);
  repo.git("fsck", "--no-dangling");
});

test("undo restores the exact modes and links of uncommitted files", POSIX, async (t) => {
  const repo = makeRepo(t);
  for (const [name, mode] of Object.entries({ private: 0o600, tool: 0o750, shared: 0o666, frozen: 0o444 })) {
    repo.write(name, `${name}\n`);
    fs.chmodSync(join(repo.path, name), mode);
  }
  fs.symlinkSync("nowhere", join(repo.path, "link"));
  const before = stateOf(repo);
  const steps = [{ git: ["clean", "-fdq"] }, { write: "private" }, { write: "link" }, { link: "tool", to: "base.txt" }];
  const { undo } = await finishedRun(t, repo, steps);

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

test("undo and apply never widen the permissions of a file that was clean", POSIX, async (t) => {
  const repo = makeRepo(t);
  fs.chmodSync(join(repo.path, "base.txt"), 0o600);
  const inPlace = await finishedRun(t, repo, [{ append: "base.txt" }]);
  assertOk(await inPlace.undo());
  assert.equal(modeOf(repo, "base.txt"), 0o600);

  const isolated = await finishedRun(t, repo, [{ append: "base.txt" }], { isolate: true });
  assertOk(await isolated.apply());
  assert.equal(modeOf(repo, "base.txt"), 0o600);
});

test("undo and apply swap files and folders", async (t) => {
  const repo = makeRepo(t, { file: "a file\n", "folder/deep/a.txt": "in a folder\n" });
  const before = stateOf(repo);
  const steps = [{ remove: "file" }, { write: "file/a.txt" }, { remove: "folder" }, { write: "folder", content: "x" }];
  const { apply, undo } = await finishedRun(t, repo, steps);
  const after = stateOf(repo);

  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
  assertOk(await apply());
  assert.deepEqual(stateOf(repo), after);
});

test("undo reverses a rename that only changes case", async (t) => {
  const repo = makeRepo(t, { "readme.txt": lines() });
  const before = filesIn(repo.path);
  const { undo } = await finishedRun(t, repo, [{ git: ["mv", "readme.txt", "README.txt"] }]);

  assertOk(await undo());

  assert.deepEqual(filesIn(repo.path), before);
});

test("undo deletes none of the files that the worker un-ignored, and the patch never holds them", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\ncache/\n" });
  repo.write(".env", "my private setting\n");
  repo.write("cache/deep/data", "my private data\n");
  const before = stateOf(repo);
  const steps = [{ write: ".gitignore", content: "other\n" }, ...commitAll("everything")];
  const { bridge, run, undo } = await finishedRun(t, repo, steps);

  assert.deepEqual(listed(run), ["modified .gitignore"]);
  assert.doesNotMatch(await bridge.read(run.runId, "patch"), /my private/);
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("undo does not delete the only copy of an ignored file that the worker moved", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "/app/local.json\n", "app/main.js": "main\n" });
  repo.write("app/local.json", "my only copy\n");
  const { undo } = await finishedRun(t, repo, [{ rename: "app", to: "src" }]);

  assertOk(await undo());

  assert.ok(repo.has("app/local.json") || repo.has("src/local.json"));
});

test("undo restores a file of the user's that the worker ignored and then edited", async (t) => {
  const repo = makeRepo(t);
  repo.write("notes/mine.txt", "mine\n");
  const before = stateOf(repo);
  const steps = [{ write: ".gitignore", content: "notes/\n" }, { write: "notes/mine.txt" }];
  const { undo } = await finishedRun(t, repo, steps);

  assertOk(await undo());

  assert.deepEqual(stateOf(repo), before);
});

test("undo keeps the files of a nested repository whose .git the worker removed", async (t) => {
  const repo = makeRepo(t);
  repo.write("nested/mine.txt", "mine\n");
  repo.git("-C", "nested", "init", "-q");
  const { undo } = await finishedRun(t, repo, [{ remove: "nested/.git" }, { write: "new.txt" }]);

  assertOk(await undo());

  assert.deepEqual([repo.has("nested/mine.txt"), repo.has("new.txt")], [true, false]);
});

for (const [ending, config] of [
  ["\n", {}],
  ["\r\n", { "core.autocrlf": "true" }],
]) {
  test(`undo and apply merge around later edits, in a file with ${JSON.stringify(ending)} endings`, async (t) => {
    const text = (edits) => lines(edits).replaceAll("\n", ending);
    const repo = makeRepo(t, { "a.txt": text() }, { config });
    const { apply, undo } = await finishedRun(t, repo, [{ write: "a.txt", content: text({ 10: "worker" }) }]);
    repo.write("a.txt", text({ 0: "later", 10: "worker" }));
    repo.write("later.txt", "later\n");

    assertOk(await undo());
    assert.equal(repo.read("a.txt"), text({ 0: "later" }));

    repo.write("a.txt", text({ 0: "later", 19: "later still" }));
    assertOk(await apply());
    assert.equal(repo.read("a.txt"), text({ 0: "later", 10: "worker", 19: "later still" }));
    assert.equal(repo.read("later.txt"), "later\n");
  });
}

test("a later change of mode survives undo", POSIX, async (t) => {
  const repo = makeRepo(t);
  const { undo } = await finishedRun(t, repo, [{ append: "base.txt" }]);
  fs.chmodSync(join(repo.path, "base.txt"), 0o755);

  assertOk(await undo());

  assert.deepEqual([repo.read("base.txt"), modeOf(repo, "base.txt")], ["base\n", 0o755]);
});

test("a clash names every file that clashes and changes nothing, and undo works once it is gone", async (t) => {
  const repo = makeRepo(t, { "text.txt": lines(), "image.bin": "\0one", "fine.txt": "a\n", "gone.txt": "b\n" });
  const before = stateOf(repo);
  const edits = ["text.txt", "image.bin", "fine.txt", "new.txt"].map((append) => ({ append }));
  const { bridge, run, undo } = await finishedRun(t, repo, [...edits, { remove: "gone.txt" }, ...commitAll("work")]);
  const clashing = ["gone.txt", "image.bin", "new.txt", "text.txt"];
  for (const name of clashing) fs.appendFileSync(join(repo.path, name), "later\n");

  await assertConflict(repo, undo, clashing);
  assert.equal((await bridge.wait(run.runId)).changes.state, "applied");

  repo.git("checkout", "-q", ".");
  repo.git("clean", "-fq");
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("apply overwrites no untracked or ignored file, and keeps the worktree", async (t) => {
  const repo = makeRepo(t);
  const steps = ["untracked.txt", "ignored.txt", "fine.txt"].map((write) => ({ write }));
  const { run, apply } = await finishedRun(t, repo, steps, { isolate: true });
  repo.write(".gitignore", "ignored.txt\n");
  repo.write("untracked.txt", "mine\n");
  repo.write("ignored.txt", "");

  await assertConflict(repo, apply, ["ignored.txt", "untracked.txt"]);
  assert.ok(fs.existsSync(join(run.isolatedPath, "fine.txt")));
});

test("undo leaves a file that the user already had, just as the worker wrote it", async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await finishedRun(t, repo, [{ write: "same.txt" }, { write: "new.txt" }], { isolate: true });
  repo.write("same.txt", "from the worker\n");

  assertOk(await apply());
  assertOk(await undo());

  assert.deepEqual([repo.has("same.txt"), repo.has("new.txt")], [true, false]);
});

test("apply does not replace a folder that holds an ignored file", async (t) => {
  const repo = makeRepo(t, { "folder/a.txt": "a\n", ".gitignore": "*.log\n" });
  repo.write("folder/deep/mine.log", "mine\n");
  const { apply } = await finishedRun(t, repo, [{ remove: "folder" }, { write: "folder" }], { isolate: true });

  await assertConflict(repo, apply, /^folder/);
});

test("apply does not replace the user's file with a folder", async (t) => {
  const repo = makeRepo(t);
  const { apply } = await finishedRun(t, repo, [{ write: "a.txt" }, { write: "spot/new.txt" }], { isolate: true });
  repo.write("spot", "mine\n");

  await assertConflict(repo, apply, /^spot/);
});

for (const [kind, step] of Object.entries({
  write: { write: "folder/new.txt" },
  edit: { append: "folder/a.txt" },
  delete: { remove: "folder/a.txt" },
})) {
  test(`apply does not ${kind} through a linked folder`, POSIX, async (t) => {
    const repo = makeRepo(t, { "folder/a.txt": "a\n" });
    const { apply } = await finishedRun(t, repo, [step], { isolate: true });
    fs.renameSync(join(repo.path, "folder"), repo.beside("outside"));
    fs.symlinkSync(repo.beside("outside"), join(repo.path, "folder"));
    const outside = filesIn(repo.beside("outside"));

    await apply();

    assert.deepEqual(filesIn(repo.beside("outside")), outside);
    assert.equal(fs.readlinkSync(join(repo.path, "folder")), repo.beside("outside"));
  });
}

test("apply does not write through a file that has become a link", POSIX, async (t) => {
  const repo = makeRepo(t);
  const { apply } = await finishedRun(t, repo, [{ append: "base.txt" }], { isolate: true });
  fs.renameSync(join(repo.path, "base.txt"), repo.beside("outside"));
  fs.symlinkSync(repo.beside("outside"), join(repo.path, "base.txt"));

  await assertConflict(repo, apply, ["base.txt"]);
  assert.equal(fs.readFileSync(repo.beside("outside"), "utf8"), "base\n");
});

test("undo restores a folder that the worker replaced with a link, without following it", POSIX, async (t) => {
  const repo = makeRepo(t, { "folder/a.txt": "a\n" });
  repo.write("folder/mine.txt", "mine\n");
  const outside = makeFolder(t);
  fs.writeFileSync(join(outside, "mine.txt"), "from outside\n");
  const before = [stateOf(repo), filesIn(outside)];
  const { run, undo } = await finishedRun(t, repo, [{ remove: "folder" }, { link: "folder", to: outside }]);

  assert.deepEqual(listed(run), ["added folder", "deleted folder/a.txt", "deleted folder/mine.txt"]);
  assertOk(await undo());
  assert.deepEqual([stateOf(repo), filesIn(outside)], before);
});

test("apply does not change a file outside the checkout through a hard link", POSIX, async (t) => {
  const repo = makeRepo(t);
  const { apply } = await finishedRun(t, repo, [{ write: "base.txt" }], { isolate: true });
  fs.linkSync(join(repo.path, "base.txt"), repo.beside("outside"));

  assertOk(await apply());

  assert.equal(fs.readFileSync(repo.beside("outside"), "utf8"), "base\n");
});

test("applying twice or undoing twice gets a clear answer and changes nothing", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const { apply, undo } = await finishedRun(t, repo, [{ append: "a.txt" }]);
  const said = (result) => [result.error, ...(result.warnings ?? [])].join("\n");

  repo.write("a.txt", lines());
  assert.match(said(await apply()), /already/);
  assert.equal(repo.read("a.txt"), lines());

  assertOk(await undo());
  repo.write("a.txt", `${lines()}from the worker\n`);
  assert.match(said(await undo()), /already|not applied/);
  assert.equal(repo.read("a.txt"), `${lines()}from the worker\n`);
});

test("two servers that apply one run at once apply it once", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const { bridge, run, apply } = await finishedRun(t, repo, [{ append: "a.txt" }], { isolate: true });
  const other = startBridge(t, { home: bridge.home });
  await other.ready;

  const results = await Promise.all([apply(), other.call("apply_run", { runId: run.runId })]);

  assert.ok(results.some((result) => result.ok));
  assert.equal(repo.read("a.txt"), `${lines()}from the worker\n`);
});

test("apply, undo and discard refuse a live run, which goes on", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { runId } = await liveRun(bridge, repo, [{ write: "new.txt" }], { isolate: true });

  for (const tool of ["apply_run", "undo_run", "discard_run"]) {
    assert.equal((await bridge.call(tool, { runId })).code, "busy");
  }

  assert.equal(repo.has("new.txt"), false);
  assert.deepEqual(listed(await bridge.call("cancel_run", { runId })), ["added new.txt"]);
});

test("undo waits for the run that holds the lock", async (t) => {
  const repo = makeRepo(t);
  const { bridge, undo } = await finishedRun(t, repo, [{ write: "first.txt" }]);
  const { runId } = await liveRun(bridge, repo, [], { allowDirty: true });

  const undoing = undo();
  const status = await bridge.call("workspace_status", { workspacePath: repo.path });
  const second = await bridge.call("cancel_run", { runId });

  assertOk(await undoing);
  assert.deepEqual([status.git.changedFiles, listed(second)], [["first.txt"], []]);
  assert.equal(repo.has("first.txt"), false);
});

test("a live in-place run tells the caller not to edit there, and points to isolate", async (t) => {
  const bridge = startBridge(t);
  const { runId } = await liveRun(bridge, makeRepo(t), []);

  const [live] = (await bridge.call("wait_runs", { runIds: [runId], waitMs: 0 })).runs;

  assert.match([live.next, ...live.warnings].join(" "), /not edit.*isolate/is);
});

test("apply and undo refuse a read-only run", async (t) => {
  const repo = makeRepo(t);
  const { apply, undo } = await finishedRun(t, repo, [{ write: "someone-else.txt" }], { mode: "read-only" });

  for (const refusal of [await undo(), await apply()]) {
    assert.equal(refusal.ok, false);
    assert.match(refusal.error, /read-only/);
  }
  assert.ok(repo.has("someone-else.txt"));
});

test("undo follows a checkout that has moved, when it is told where", async (t) => {
  const repo = makeRepo(t);
  const before = filesIn(repo.path);
  const { undo } = await finishedRun(t, repo, [{ append: "base.txt" }, { write: "new.txt" }]);
  fs.renameSync(repo.path, repo.beside("moved"));

  assert.equal((await undo()).ok, false);
  assertOk(await undo({ workspacePath: repo.beside("moved") }));

  assert.deepEqual(filesIn(repo.beside("moved")), before);
  assert.equal(fs.existsSync(repo.path), false);
});

test("a run can be applied to another checkout, and undone there", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const other = makeRepo(t, { "a.txt": lines({ 0: "other" }) });
  const { apply, undo } = await finishedRun(t, repo, [{ append: "a.txt" }], { isolate: true });

  assertOk(await apply({ workspacePath: other.path }));
  assert.deepEqual([other.read("a.txt"), repo.read("a.txt")], [`${lines({ 0: "other" })}from the worker\n`, lines()]);

  assertOk(await undo({ workspacePath: other.path }));
  assert.equal(other.read("a.txt"), lines({ 0: "other" }));
});

test("undo goes to the checkout that the run was applied to", async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const { apply, undo } = await finishedRun(t, repo, [{ write: "new.txt" }], { isolate: true });
  assertOk(await apply({ workspacePath: other.path }));

  assertOk(await undo());

  assert.equal(other.has("new.txt"), false);
});

test("an undo aimed at the wrong checkout does not use up the run's undo", async (t) => {
  const repo = makeRepo(t);
  const { undo } = await finishedRun(t, repo, [{ write: "new.txt" }]);

  await undo({ workspacePath: makeRepo(t).path });
  assertOk(await undo());

  assert.equal(repo.has("new.txt"), false);
});
