// A run that a release stored must keep opening whole. Never regenerate the fixture: add one for each new format.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { hostname } from "node:os";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { makeHome, ROOT, startBridge } from "../support/bridge.mjs";
import { assertOk, filesIn, headOf, LINUX, POSIX } from "../support/checkout.mjs";
import { runFolder } from "../support/checks.mjs";
import { cleanEnvironment, makeFolder, makeRepo } from "../support/repo.mjs";

const FIXTURE = join(ROOT, "test", "fixtures", "format-1");

for (const format of [1, 2]) {
  const fixture = join(ROOT, "test", "fixtures", `format-${format}`);
  const expected = JSON.parse(fs.readFileSync(join(fixture, "expected.json"), "utf8"));
  const { runId } = expected.run;

  const startWithFixture = (t) => {
    const home = makeHome(t);
    fs.cpSync(join(fixture, "run"), runFolder(home, runId), { recursive: true });
    return startBridge(t, { home });
  };

  test(`a stored run of format ${format} gives every field and every part`, async (t) => {
    const bridge = startWithFixture(t);

    const run = await bridge.wait(runId);

    for (const [field, value] of Object.entries(expected.run)) assert.deepEqual(run[field], value, field);
    for (const [part, text] of Object.entries(expected.parts)) assert.equal(await bridge.read(runId, part), text, part);
    assert.match(
      await bridge.read(runId, "patch", { path: "new.txt" }),
      /^diff --git a\/new.txt .*\+from the worker\n$/s,
    );
  });

  test(`a stored run of format ${format} is undone, down to the user's uncommitted edit, and applied again`, async (t) => {
    const bridge = startWithFixture(t);
    const repo = makeRepo(t, expected.before);
    for (const name of Object.keys(expected.before)) fs.rmSync(join(repo.path, name));
    for (const [name, text] of Object.entries(expected.after)) repo.write(name, text);
    const files = () =>
      Object.fromEntries(
        fs.readdirSync(repo.path).flatMap((name) => (name === ".git" ? [] : [[name, repo.read(name)]])),
      );

    for (const [tool, state] of Object.entries({ undo_run: expected.before, apply_run: expected.after })) {
      const result = await bridge.call(tool, { runId, workspacePath: repo.path });
      assert.equal(result.ok, true, result.error);
      assert.deepEqual(files(), state);
    }
  });
}

const BEFORE = { "clean.txt": "clean\n", "gone.txt": "removed\n", "mine.txt": "base\nmy edit\n" };
const AFTER = { "clean.txt": "clean\nworker\n", "mine.txt": "base\nmy edit\nworker\n", "new.txt": "new\n" };
const FOLLOWED_UP = { ...AFTER, "first.txt": "first\n", "new.txt": "new\nthird\n", "third.txt": "third\n" };
const UNTOUCHED = { ".env": "PORT=1\n", ".gitignore": ".env\ndeps/\n", "notes.txt": "my notes\n" };

/** Reads a scene as if it had been stored just now, under `top`. Run ids hold a checksum of the checkout's path. */
function readScene(name, top) {
  const checksum = Buffer.from(join(top, "project")).reduce((sum, byte) => (sum * 31 + byte) % 65521);
  const text = fs.readFileSync(join(FIXTURE, `${name}.json`), "utf8");
  const age = Date.now() - JSON.parse(text).writtenAt;
  const values = { "<scene>": top, "<host>": hostname(), "<tag>": checksum.toString(16).padStart(4, "0") };
  const placed = text.replace(/<(scene|host|tag)>/g, (placeholder) => values[placeholder]);
  return JSON.parse(placed.replace(/(?<=At\\":)\d{13}/g, (time) => Number(time) + age));
}

function openScene(t, name) {
  const top = makeFolder(t);
  const { files, ...scene } = readScene(name, top);
  for (const [file, content] of Object.entries(files)) {
    fs.mkdirSync(content === null ? join(top, file) : dirname(join(top, file)), { recursive: true });
    if (content !== null) fs.writeFileSync(join(top, file), content.base64 ?? content, content.base64 && "base64");
  }
  const path = join(top, "project");
  const home = { path: join(top, "home"), state: join(top, "home", ".cli-agent-bridge") };
  const git = (...args) => execFileSync("git", args, { cwd: path, env: cleanEnvironment(home.path), encoding: "utf8" });
  const bridge = startBridge(t, { home });
  const latest = scene.runIds.at(-1);
  return {
    ...scene,
    bridge,
    repo: { path, git },
    call: (tool, args) => bridge.call(tool, { runId: latest, ...args }),
    followUp: (task) => bridge.call("delegate_task", { continueRunId: latest, task }),
    assertFiles(wanted) {
      const found = Object.entries(filesIn(path)).map(([file, { content }]) => [file, content]);
      assert.deepEqual(Object.fromEntries(found), { ...UNTOUCHED, ...wanted });
    },
  };
}

for (const name of ["isolated", "follow-ups", "interrupted"]) {
  test(`the ${name} scene of format 1 is listed, and gives every field and every part`, POSIX, async (t) => {
    const { bridge, repo, expected, runIds } = openScene(t, name);

    const { runs } = await bridge.call("workspace_status", { workspacePath: repo.path });

    assert.deepEqual(runs.map((row) => row.runId).sort(), runIds);
    for (const [id, { run: fields, parts }] of Object.entries(expected)) {
      const run = await bridge.wait(id);
      for (const [field, value] of Object.entries(fields)) assert.deepEqual(run[field], value, field);
      for (const [part, text] of Object.entries(parts)) assert.equal(await bridge.read(id, part), text, part);
    }
  });
}

for (const [name, before, after] of [
  ["isolated", BEFORE, AFTER],
  ["follow-ups", { ...BEFORE, "first.txt": "first\n" }, FOLLOWED_UP],
]) {
  const assertNoWorktree = ({ repo, expected, runIds }) => {
    assert.equal(fs.existsSync(expected[runIds[0]].run.isolatedPath), false);
    assert.equal(repo.git("worktree", "list", "--porcelain").match(/^worktree /gm).length, 1);
  };

  test(`the ${name} scene of format 1 is applied, which removes its worktree, and undone`, POSIX, async (t) => {
    const scene = openScene(t, name);

    assert.equal(assertOk(await scene.call("apply_run")).state, "applied");
    scene.assertFiles(after);
    assertNoWorktree(scene);

    assertOk(await scene.call("undo_run"));
    scene.assertFiles(before);
  });

  test(`the ${name} scene of format 1 is discarded, and its worktree leaves Git's list`, POSIX, async (t) => {
    const scene = openScene(t, name);

    assert.equal(assertOk(await scene.call("discard_run")).state, "discarded");

    scene.assertFiles(before);
    assertNoWorktree(scene);
  });

  test(`the ${name} scene of format 1 is continued at the same path after its worktree has gone`, POSIX, async (t) => {
    const scene = openScene(t, name);
    const { isolatedPath } = scene.expected[scene.runIds[0]].run;
    fs.rmSync(isolatedPath, { recursive: true });

    const run = assertOk(await scene.followUp("cat new.txt"));
    assertOk(await scene.call("apply_run", { runId: run.runId }));

    assert.deepEqual([run.isolatedPath, run.answer], [isolatedPath, after["new.txt"]]);
    assertNoWorktree(scene);
  });

  test(`the ${name} scene of format 1 is continued, and the follow-up brings in all its work`, POSIX, async (t) => {
    const scene = openScene(t, name);

    const { runId } = assertOk(await scene.followUp("cp new.txt seen.txt"));
    scene.assertFiles(before);
    assertOk(await scene.call("apply_run", { runId }));

    // A follow-up may run the check again, and that writes a file.
    fs.rmSync(join(scene.repo.path, "check.txt"), { force: true });
    scene.assertFiles({ ...after, "seen.txt": after["new.txt"] });
    assertNoWorktree(scene);
  });
}

// Only on Linux does a record say which boot its owner belonged to.
for (const [name, platform, args] of [
  ["interrupted", POSIX, {}],
  ["orphaned", LINUX, { force: true }],
]) {
  test(`the ${name} scene of format 1 is undone with its commit, and applied again`, platform, async (t) => {
    const scene = openScene(t, name);
    const [first, second] = ["HEAD~", "HEAD"].map((revision) => headOf(scene.repo, revision));

    const run = await scene.bridge.wait(scene.runIds[0]);
    assert.deepEqual([run.status, run.changes.fileCount, run.commits.createdCount], ["interrupted", 4, 1]);

    assertOk(await scene.call("undo_run", args));
    scene.assertFiles(BEFORE);
    assert.equal(headOf(scene.repo), first);

    assertOk(await scene.call("apply_run"));
    scene.assertFiles(AFTER);
    assert.equal(headOf(scene.repo), second);
  });

  test(`the ${name} scene of format 1 is continued in its checkout`, platform, async (t) => {
    const scene = openScene(t, name);

    const run = assertOk(await scene.followUp("cp new.txt seen.txt"));

    assert.equal(run.changes.fileCount, 1);
    scene.assertFiles({ ...AFTER, "seen.txt": "new\n" });
  });
}

test("a run of format 1 whose evidence came late needs force to undo", POSIX, async (t) => {
  const scene = openScene(t, "interrupted");
  const file = join(runFolder(scene.bridge.home, scene.runIds[0]), "record.json");
  const record = JSON.parse(fs.readFileSync(file, "utf8"));
  record.run.warnings.push("The evidence was taken some time after the server died, so it may include other edits.");
  fs.writeFileSync(file, JSON.stringify(record));

  assert.equal((await scene.call("undo_run")).code, "conflict");
  assertOk(await scene.call("undo_run", { force: true }));
});
