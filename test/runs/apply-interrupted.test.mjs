// An apply or undo that a full disk or a kill interrupts can be repeated.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { makeHome, startBridge } from "../support/bridge.mjs";
import { assertOk, commitAll, filesIn, finishedRun, lines, stateOf } from "../support/checkout.mjs";
import { cleanEnvironment, defer, makeFolder, makeRepo } from "../support/repo.mjs";

const KIB = 1024;

/** Moves what `folder` holds to a disk of 4 MiB, mounted in its place. `fill` leaves that many bytes free. */
function smallDisk(t, folder) {
  const copy = makeFolder(t);
  fs.cpSync(folder, copy, { recursive: true });
  execFileSync("mount", ["-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs", folder]);
  defer(t, () => execFileSync("umount", ["--lazy", folder]));
  fs.cpSync(copy, folder, { recursive: true });
  const filler = join(folder, "filler");
  return {
    fill(spare) {
      const { bavail, bsize } = fs.statfsSync(folder);
      fs.writeFileSync(filler, Buffer.alloc(bavail * bsize - spare));
    },
    free: () => fs.rmSync(filler),
  };
}

async function undoOnFullDisk(t, place, spare) {
  const [repo, home] = [makeRepo(t), makeHome(t)];
  const disk = smallDisk(t, place === "checkout" ? repo.beside("") : home.path);
  const names = ["a", "b", "c/d"];
  for (const name of names) repo.write(name, name[0].repeat(200 * KIB));
  const before = stateOf(repo);
  const steps = [...names.map((write) => ({ write })), { write: "new.txt" }, ...commitAll("work")];
  const { undo } = await finishedRun(t, repo, steps, { bridge: { home } });
  const after = stateOf(repo);

  disk.fill(spare);
  const refusal = await undo();

  assert.equal(refusal.ok, false);
  assert.match(refusal.error, /space/i);
  assert.deepEqual(stateOf(repo), after);
  disk.free();
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
}

async function applyOnFullDisk(t) {
  const repo = makeRepo(t);
  const disk = smallDisk(t, repo.beside(""));
  const steps = ["base.txt", "b", "c/d"].map((write) => ({ write, content: "x".repeat(200 * KIB) }));
  const { run, apply } = await finishedRun(t, repo, steps, { isolate: true });
  const [before, after] = [stateOf(repo), filesIn(run.isolatedPath)];

  disk.fill(300 * KIB);
  const refusal = await apply();

  assert.match(refusal.error, /space/i);
  assert.deepEqual([stateOf(repo), filesIn(run.isolatedPath)], [before, after]);
  disk.free();
  assertOk(await apply());
  assert.deepEqual(filesIn(repo.path), after);
}

const ON_FULL_DISK = {
  "undo with no space in the checkout": (t) => undoOnFullDisk(t, "checkout", 0),
  "undo with space for only some files": (t) => undoOnFullDisk(t, "checkout", 300 * KIB),
  "undo with no space in the state folder": (t) => undoOnFullDisk(t, "state", 0),
  "apply with space for only some files": applyOnFullDisk,
};

/** Mounting needs a private mount namespace, so this file runs itself in one, with the case as its argument. */
function testFullDisks() {
  const unshare = (args, options) => spawnSync("unshare", ["--map-root-user", "--mount", ...args], options);
  const skip = unshare(["mount", "-t", "tmpfs", "tmpfs", "/mnt"]).status !== 0 && "cannot mount in a private namespace";
  for (const name of Object.keys(ON_FULL_DISK)) {
    test(`${name} changes nothing, and can be repeated`, { skip }, (t) => {
      const options = { env: cleanEnvironment(makeFolder(t)), encoding: "utf8" };
      const { status, stdout, stderr } = unshare([process.execPath, fileURLToPath(import.meta.url), name], options);
      assert.equal(status, 0, stdout + stderr);
    });
  }
}

/** With `detour`, the opposite call comes between the killed one and its repeat. */
async function killedMidway(t, tool, isDue, detour) {
  const names = Array.from({ length: 300 }, (_, n) => `file-${String(n).padStart(3, "0")}`);
  const repo = makeRepo(t, { "a-merged": lines(), swapped: "a file\n" });
  for (const name of names) repo.write(name, `my ${name}\n`);
  const before = filesIn(repo.path);
  const steps = [{ append: "a-merged" }, { remove: "swapped" }, { write: "swapped/in" }];
  steps.push(...names.map((append) => ({ append })));
  const { bridge, run } = await finishedRun(t, repo, steps, { isolate: tool === "apply_run" });
  const goal = tool === "apply_run" ? filesIn(run.isolatedPath) : before;
  repo.write("a-merged", repo.read("a-merged").replace("line 0", "later"));
  goal["a-merged"].content = goal["a-merged"].content.replace("line 0", "later");

  const watcher = fs.watch(repo.path, (_, name) => isDue(name) && bridge.child.kill("SIGKILL"));
  defer(t, () => watcher.close());
  bridge.call(tool, { runId: run.runId });
  await bridge.exited;
  const next = startBridge(t, { home: bridge.home });
  if (detour) assertOk(await next.call(detour, { runId: run.runId }));
  const again = await next.call(tool, { runId: run.runId });

  assert.ok(again.ok || /already/.test(again.error), JSON.stringify(again));
  assert.deepEqual(filesIn(repo.path), goal);
}

function testKills() {
  for (const [tool, opposite] of Object.entries({ apply_run: "undo_run", undo_run: "apply_run" })) {
    test(`${tool} is whole after a kill halfway and then ${opposite}`, (t) =>
      killedMidway(t, tool, (name) => name === "file-100", opposite));
    test(`${tool} can be repeated after a kill at its first write`, (t) =>
      killedMidway(t, tool, (name) => name !== ".git"));
    test(`${tool} can be repeated after a kill halfway through the files`, (t) =>
      killedMidway(t, tool, (name) => name === "file-100"));
  }
}

const [inner] = process.argv.slice(2);
if (inner) {
  test(inner, ON_FULL_DISK[inner]);
} else {
  testFullDisks();
  testKills();
}
