// Apply and undo merge with later edits, or name the clash and change nothing.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import {
  assertOk,
  commitAll,
  filesIn,
  finishedRun,
  lines,
  listed,
  modeOf,
  POSIX,
  stateOf,
} from "../support/checkout.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

async function assertConflict(repo, call, conflicts) {
  const before = stateOf(repo);
  const result = await call();
  assert.deepEqual([result.ok, result.code], [false, "conflict"], JSON.stringify(result));
  if (conflicts instanceof RegExp) assert.match(result.conflicts.join("\n"), conflicts);
  else assert.deepEqual(result.conflicts.toSorted(), conflicts);
  assert.deepEqual(stateOf(repo), before);
}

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

test("apply overwrites no untracked or ignored file, and keeps the copy", async (t) => {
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

test("an apply says so when the undo of another run has taken out lines that the two shared", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const edit = (line) => [{ write: "a.txt", content: lines({ 0: "shared", [line]: "own" }) }];
  const [first, second] = await Promise.all([5, 10].map((line) => finishedRun(t, repo, edit(line), { isolate: true })));
  for (const { apply } of [first, second]) assert.deepEqual(assertOk(await apply()).warnings, []);
  assert.doesNotMatch(assertOk(await second.apply()).warnings.join(), /Some lines/);
  for (const { undo } of [first, second]) assertOk(await undo());

  const { warnings } = assertOk(await second.apply());

  assert.equal(repo.read("a.txt"), lines({ 10: "own" }));
  assert.match(warnings.join(), /Some lines of the run's patch were taken out.*: a\.txt\./);
});

test("after a second apply has mended one hunk, undo still takes out the whole run", async (t) => {
  const repo = makeRepo(t, { "a.txt": lines() });
  const { apply, undo } = await finishedRun(t, repo, [{ write: "a.txt", content: lines({ 0: "run", 19: "run" }) }]);
  repo.write("a.txt", lines({ 10: "mine", 19: "run" }));
  assertOk(await apply());

  assertOk(await undo());

  assert.equal(repo.read("a.txt"), lines({ 10: "mine" }));
});

test("a follow-up applies to a checkout that got the earlier run by way of its branch", async (t) => {
  const repo = makeRepo(t);
  const { bridge, apply, followUp } = await finishedRun(t, repo, [{ append: "base.txt" }], { isolate: true });
  assertOk(await apply({ branch: "fix" }));
  repo.git("checkout", "-q", "fix");
  const onBranch = repo.read("base.txt");
  const { runId } = await followUp([{ append: "base.txt", content: "more\n" }]);

  assertOk(await bridge.call("apply_run", { runId }));
  assert.equal(repo.read("base.txt"), `${onBranch}more\n`);
  assertOk(await bridge.call("undo_run", { runId }));
  assert.equal(repo.read("base.txt"), onBranch);
});
