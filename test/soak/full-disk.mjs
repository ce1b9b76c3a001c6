// A full disk under the state folder or the checkout. run.mjs starts this in a private mount namespace.
// Each case is tried with a page more room than the last, so that every write in turn is the one that fails.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { makeHome, startBridge } from "../support/bridge.mjs";
import { assertOk, filesIn, listed } from "../support/checkout.mjs";
import { runWhen } from "../support/checks.mjs";
import { makeEscape } from "../support/processes.mjs";
import { defer, makeFolder, makeRepo } from "../support/repo.mjs";
import { isLive } from "./faults.mjs";

const PAGE = 4096;
const MOST_PAGES = 100;
const NO_SPACE = /ENOSPC|no space|disk space/i;

/** Moves `folder` onto a small disk of its own. */
function onSmallDisk(t, folder) {
  const copy = makeFolder(t);
  execFileSync("cp", ["-a", `${folder}/.`, copy]);
  execFileSync("mount", ["-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", folder]);
  defer(t, () => execFileSync("umount", ["--lazy", folder]));
  execFileSync("cp", ["-a", `${copy}/.`, folder]);
  const ballast = join(folder, "ballast");
  return {
    leave: (pages) => fs.writeFileSync(ballast, Buffer.alloc((fs.statfsSync(folder).bavail - pages) * PAGE)),
    free: () => fs.rmSync(ballast),
  };
}

function setUp(t, place) {
  const repo = makeRepo(t, { "mine.txt": "base\n", "a.txt": "a\n", "b.txt": "b\n".repeat(2 * PAGE) });
  repo.write("mine.txt", "my edit\n".repeat(PAGE));
  const home = makeHome(t);
  const disk = onSmallDisk(t, place === "state folder" ? home.path : dirname(repo.path));
  return { repo, disk, bridge: startBridge(t, { home }) };
}

/** Calls `attempt` with ever more room, until it returns true. */
async function withMoreAndMoreRoom(attempt) {
  let pages = 0;
  while (!(await attempt(pages))) assert.ok(pages++ < MOST_PAGES, "it never succeeded");
  return pages;
}

/** Frees the disk once the run has ended or waits for room. Resolves to the ended run, and whether it had to wait. */
async function rescue({ bridge, disk }, started) {
  const settled = (run) => !isLive(run) || NO_SPACE.test(run.activity?.text);
  const stalled = started.runId ? await runWhen(bridge, started.runId, settled) : started;
  disk.free();
  return { run: isLive(stalled) ? await bridge.wait(started.runId) : stalled, waited: isLive(stalled) };
}

async function assertUsable({ bridge, repo }) {
  assert.equal((await bridge.delegate(repo, "true", { allowDirty: true })).status, "no_changes");
}

for (const place of ["state folder", "checkout"]) {
  test(`with the ${place} full at the start, a run changes nothing and says why, or keeps its patch`, async (t) => {
    const world = setUp(t, place);
    const { repo, disk, bridge } = world;

    const needed = await withMoreAndMoreRoom(async (pages) => {
      const before = repo.read("a.txt");
      disk.leave(pages);
      const started = await bridge.delegate(repo, `echo ${pages} > a.txt`, { allowDirty: true, waitMs: 0 });
      const { run, waited } = await rescue(world, started);

      if (repo.read("a.txt") === before) assert.match(run.error, NO_SPACE);
      else assert.deepEqual(listed(run), ["modified a.txt"]);
      await assertUsable(world);
      return run.ok && !waited;
    });

    assert.ok(needed > 0);
  });

  test(`with the ${place} filling up mid-run, nothing survives and the patch is kept`, async (t) => {
    const world = setUp(t, place);
    const { repo, disk, bridge } = world;
    const observer = startBridge(t, { home: bridge.home });
    const flags = makeFolder(t);

    await withMoreAndMoreRoom(async (pages) => {
      const fugitive = makeEscape(t, "double-fork");
      const go = join(flags, String(pages));
      const edits = [{ write: "a.txt", content: `edit ${pages}\n` }, { sh: fugitive.command("exit") }];
      const steps = [...edits, { until: go }, { answer: "text ", times: PAGE }];
      const started = await bridge.delegate(repo, steps, { allowDirty: true, waitMs: 0 });
      await fugitive.worker();
      disk.leave(pages);
      fs.writeFileSync(go, "");
      const { run, waited } = await rescue(world, started);

      fugitive.assertEnded();
      assert.equal(run.status, "succeeded", run.error);
      assert.ok((await observer.wait(run.runId)).changes.patch.includes(`+edit ${pages}\n`));
      await assertUsable(world);
      return !waited && run.warnings.length === 0;
    });
  });

  test(`with the ${place} full, undo and apply lose nothing and can be repeated`, async (t) => {
    const { repo, disk, bridge } = setUp(t, place);
    const before = filesIn(repo.path);
    const steps = [{ write: "mine.txt" }, { remove: "b.txt" }, { write: "new/c.txt", content: "c\n".repeat(2 * PAGE) }];
    const { runId } = assertOk(await bridge.delegate(repo, steps, { allowDirty: true }));
    const after = filesIn(repo.path);

    async function move(tool, pages, from, to) {
      disk.leave(pages);
      const result = await bridge.call(tool, { runId });
      disk.free();
      if (!result.ok) {
        assert.match(result.error, NO_SPACE, JSON.stringify(result));
        for (const [path, file] of Object.entries({ ...from, ...filesIn(repo.path) })) {
          const whole = [from[path]?.content, to[path]?.content];
          assert.ok(whole.includes(repo.has(path) ? file.content : undefined), `${tool} damaged ${path}`);
        }
        assertOk(await bridge.call(tool, { runId }));
      }
      assert.deepEqual(filesIn(repo.path), to);
      return result.ok;
    }
    const needed = await withMoreAndMoreRoom(async (pages) => {
      const undone = await move("undo_run", pages, after, before);
      return (await move("apply_run", pages, before, after)) && undone;
    });

    assert.ok(needed > 0);
  });
}
