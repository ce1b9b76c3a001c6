// The patch that results show, the exact one, and that of a live run.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { startBridge, terminal } from "../support/bridge.mjs";
import { assertOk, filesIn, finishedRun, listed, liveRun } from "../support/checkout.mjs";
import { contents, runFolder } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

async function applyExactly(t, { bridge, run }, target, ...path) {
  const { bytes } = await terminal(t, ["diff", run.runId, ...path], { home: bridge.home });
  fs.writeFileSync(target.beside("patch"), bytes);
  target.git("apply", target.beside("patch"));
}

test("one file's part of the patch is exact in a pipe, though results mask it", async (t) => {
  const content = "postgres://app:app@localhost\n";
  const steps = ["a.txt", "b.txt", "c.txt"].map((write) => ({ write, content }));
  const [made, twin] = [await finishedRun(t, makeRepo(t), steps), makeRepo(t)];

  await applyExactly(t, made, twin, "b.txt");

  assert.deepEqual([twin.read("b.txt"), twin.git("status", "--short")], [content, "?? b.txt\n"]);
  assert.match(
    await made.bridge.read(made.run.runId, "patch", { path: "b.txt" }),
    /\+postgres:\/\/\[masked\]@localhost\n$/,
  );
});

for (const format of ["sha1", "sha256"]) {
  test(`a ${format} patch is Git's own for names that sort around a folder's, and folders that swap with files`, async (t) => {
    const before = { "a/x": "1\n", "a.b": "2\n", a0: "3\n", "a-/x": "4\n", b: "5\n", "b.c/d/e": "6\n", "c/d": "7\n" };
    const repo = makeRepo(t, before, { init: [`--object-format=${format}`] });
    const edits = "for f in a/x a.b a0 a-/x b.c/d/e; do echo more >> $f; done";
    const swaps = "rm -r b c; mkdir b; echo new > b/a; echo other > c";

    const { bridge, run } = await finishedRun(t, repo, `${edits}; ${swaps}`);

    repo.git("add", "-A");
    assert.equal(await bridge.read(run.runId, "patch"), repo.git("diff", "--cached"));
  });
}

test("a large file is stored once, is only named in results, and is whole in the exact patch", async (t) => {
  const [repo, twin] = [makeRepo(t), makeRepo(t)];
  const bytes = Buffer.concat([randomBytes(1000), Buffer.alloc(17 * 2 ** 20)]);
  fs.writeFileSync(repo.beside("large"), bytes);
  const made = await finishedRun(t, repo, [{ rename: repo.beside("large"), to: "a.bin" }, { append: "base.txt" }]);
  const { bridge, run } = made;

  const stored = Object.values(contents(runFolder(bridge.home, run.runId))).reduce((sum, each) => sum + each.length, 0);
  assert.ok(stored < 1.1 * bytes.length, `${stored} bytes`);
  assert.deepEqual(run.changes.files[1], { path: "a.bin", status: "added", added: null, deleted: null });
  assert.match(await bridge.read(run.runId, "patch", { path: "a.bin" }), /^diff --git .*\nBinary files .* differ\n$/);
  await applyExactly(t, made, twin);
  assertOk(await made.undo());
  assertOk(await made.apply());
  for (const each of [repo, twin]) assert.ok(fs.readFileSync(join(each.path, "a.bin")).equals(bytes));
  assert.equal(twin.read("base.txt"), repo.read("base.txt"));
});

for (const isolate of [false, true]) {
  test(`any server can read the patch of a live ${isolate ? "isolated" : "in-place"} run, which goes on`, async (t) => {
    const repo = makeRepo(t);
    repo.write("mine.txt", "mine\n");
    const bridge = startBridge(t);
    const other = startBridge(t, { home: bridge.home });
    const steps = [{ append: "base.txt" }, { write: "new.txt" }];
    const { runId, isolatedPath: root = repo.path } = await liveRun(bridge, repo, steps, { allowDirty: true, isolate });
    const gitBefore = filesIn(join(repo.path, ".git", "objects"));

    assert.equal(await other.read(runId, "files"), "modified\t1\t0\tbase.txt\nadded\t1\t0\tnew.txt\n");
    fs.rmSync(join(root, "new.txt"));
    const page = await bridge.call("read_run", { runId, part: "patch" });

    assert.deepEqual([page.live, page.text.match(/^diff .*/gm)], [true, ["diff --git a/base.txt b/base.txt"]]);
    assert.deepEqual(filesIn(join(repo.path, ".git", "objects")), gitBefore);
    const run = await bridge.call("cancel_run", { runId });
    assert.deepEqual([listed(run), await other.read(runId, "patch")], [["modified base.txt"], page.text]);
    assert.equal(fs.existsSync(join(runFolder(bridge.home, runId), "previews")), false);
  });
}

test("the later pages of a live patch belong to its first, whatever the worker does meanwhile", async (t) => {
  const [repo, bridge] = [makeRepo(t), startBridge(t)];
  const { runId } = await liveRun(bridge, repo, [{ write: "long.txt", content: "a line\n".repeat(1500) }]);
  const first = await bridge.call("read_run", { runId, part: "patch" });

  fs.rmSync(join(repo.path, "long.txt"));
  const second = await bridge.call("read_run", { runId, part: "patch", offset: first.nextOffset });

  assert.equal((first.text + second.text).match(/^\+a line$/gm).length, 1500);
});
