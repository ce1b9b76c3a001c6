// Whichever of the bridge's own processes is killed, and whenever, the next run needs nobody's help.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, isAlive, startBridge, terminal } from "../support/bridge.mjs";
import { assertOk, listed } from "../support/checkout.mjs";
import { peek, runWhen, startHanging, storedRuns, withRules } from "../support/checks.mjs";
import {
  environmentFor,
  killEverything,
  makeEscape,
  NEEDS_LINUX,
  NEEDS_POSIX,
  startBystander,
  startLoose,
  watchdogOf,
} from "../support/processes.mjs";
import { makeRepo } from "../support/repo.mjs";

const LATE = /may include other edits/;
const NEXT = ["echo next > next.txt", { allowDirty: true }];

function ownersOf({ home }) {
  const folder = join(home.state, "owners");
  const entries = fs.readdirSync(folder, { withFileTypes: true });
  return entries.filter((entry) => entry.isDirectory()).map((entry) => join(folder, entry.name));
}

/** Resolves to a new server, once the watchdog of the killed one has done all its work alone. */
async function afterWatchdog(t, killed) {
  await eventually(() => ownersOf(killed).length === 0);
  return startBridge(t, { home: killed.home });
}

/** A run with loose processes, whose server, watchdog and reaper are all dead. */
async function abandonRun(t, options) {
  const repo = makeRepo(t);
  const fugitive = makeEscape(t, "clear-environment");
  const dead = startBridge(t, options);
  const { runId, worker } = await startLoose(dead, repo, fugitive);
  killEverything(dead, worker);
  await dead.exited;
  assert.ok(fugitive.isLoose());
  return { repo, fugitive, runId, dead, home: dead.home };
}

function rewriteTreeNote(bridge, change) {
  const [owner] = ownersOf(bridge);
  const name = fs.readdirSync(owner).find((file) => file.startsWith("tree-"));
  const tree = JSON.parse(fs.readFileSync(join(owner, name), "utf8"));
  fs.writeFileSync(join(owner, name), JSON.stringify({ ...tree, ...change }));
}

describe("a killed server's watchdog", { ...NEEDS_POSIX, concurrency: 4 }, () => {
  test("records the live run with its patch and session, and the queued one as never started", async (t) => {
    const repo = makeRepo(t);
    const killed = startBridge(t);
    const live = await startHanging(killed, repo, [{ write: "edit.txt" }]);
    const { sessionId } = await runWhen(killed, live.runId, (run) => run.sessionId);
    const queued = await killed.delegate(repo, [{ write: "never.txt" }], { allowDirty: true, waitMs: 0 });

    killed.child.kill("SIGKILL");
    const bridge = await afterWatchdog(t, killed);
    repo.write("later.txt", "the user's\n");

    const [first, second] = [await peek(bridge, live.runId), await peek(bridge, queued.runId)];
    assert.deepEqual([first.status, first.sessionId, first.warnings], ["interrupted", sessionId, []]);
    assert.deepEqual(listed(first), ["added edit.txt"]);
    assert.deepEqual([second.status, second.changes, repo.has("never.txt")], ["interrupted", null, false]);
    assert.deepEqual(listed(await bridge.delegate(repo, ...NEXT)), ["added next.txt"]);
  });

  test("keeps the lock until the processes are gone and the patch is taken", async (t) => {
    const repo = makeRepo(t);
    const fugitive = makeEscape(t, "last-words");
    const [killed, other] = [startBridge(t), startBridge(t)];
    const { runId } = await startLoose(killed, repo, fugitive);
    const next = other.delegate(repo, "cp last-words.txt next.txt", { allowDirty: true });

    killed.child.kill("SIGKILL");

    assert.deepEqual(listed(assertOk(await next)), ["added next.txt"]);
    const run = await startBridge(t, { home: killed.home }).wait(runId);
    assert.deepEqual(listed(run), ["added edit.txt", "added last-words.txt"]);
  });

  test("is out of reach of a kill of the server's process group", async (t) => {
    const fugitive = makeEscape(t, "double-fork");
    const killed = startBridge(t, { detached: true });
    await startLoose(killed, makeRepo(t), fugitive);

    process.kill(-killed.child.pid, "SIGKILL");
    await afterWatchdog(t, killed);

    fugitive.assertEnded();
  });

  test("is replaced if it was killed first", async (t) => {
    const fugitive = makeEscape(t, "double-fork");
    const killed = startBridge(t);
    const { worker } = await startLoose(killed, makeRepo(t), fugitive);
    const first = watchdogOf(killed);

    process.kill(first, "SIGKILL");
    await eventually(() => ![first, undefined].includes(watchdogOf(killed)));
    assert.ok(isAlive(worker));
    killed.child.kill("SIGKILL");
    await afterWatchdog(t, killed);

    fugitive.assertEnded();
  });

  test("is gone, with its folder, after a server that stops normally", async (t) => {
    const bridge = startBridge(t);
    assertOk(await bridge.delegate(makeRepo(t), "true"));
    const watchdog = watchdogOf(bridge);
    assert.ok(watchdog);

    await bridge.stop();

    await eventually(() => !isAlive(watchdog));
    assert.deepEqual(ownersOf(bridge), []);
  });
});

for (const containment of ["kernel", "sweep"]) {
  describe(`recovery under ${containment} containment`, { ...NEEDS_LINUX, concurrency: 4 }, () => {
    const optionsFor = (t) => ({ env: environmentFor(t, containment) });

    test("a server killed by its worker's first instruction leaves nothing", async (t) => {
      const repo = makeRepo(t);
      const fugitive = makeEscape(t, "double-fork");
      const killed = startBridge(t, optionsFor(t));

      killed.delegate(repo, `: > first.txt; kill -KILL ${killed.child.pid}; ${fugitive.command("stay")}`);
      await killed.exited;
      const bridge = await afterWatchdog(t, killed);

      fugitive.assertEnded();
      const run = await peek(bridge, storedRuns(killed.home)[0]);
      assert.deepEqual([run.status, listed(run).includes("added first.txt")], ["interrupted", true]);
    });

    for (const delayMs of [0, 4, 16, 32, 64]) {
      test(`a server killed ${delayMs} ms into a run leaves nothing, and loses no edit`, async (t) => {
        const repo = makeRepo(t);
        const fugitive = makeEscape(t, "double-fork");
        const killed = startBridge(t, optionsFor(t));
        const { runId } = await killed.delegate(repo, fugitive.command("stay"), { waitMs: 0 });

        await sleep(delayMs);
        killed.child.kill("SIGKILL");
        const run = await peek(await afterWatchdog(t, killed), runId);

        fugitive.assertEnded();
        assert.deepEqual([run.status, run.changes?.fileCount ?? 0], ["interrupted", Number(repo.has("edit.txt"))]);
      });
    }

    test("with server, watchdog and reaper all killed, the next run recovers first", async (t) => {
      const { repo, fugitive, runId, home } = await abandonRun(t, optionsFor(t));
      const bridge = startBridge(t, { home });

      assert.deepEqual(listed(await bridge.delegate(repo, ...NEXT)), ["added next.txt"]);

      fugitive.assertEnded();
      const run = await peek(bridge, runId);
      assert.deepEqual([run.status, listed(run)], ["interrupted", ["added edit.txt"]]);
      assert.match(run.warnings.join(), LATE);
    });
  });
}

describe("an abandoned run", { ...NEEDS_LINUX, concurrency: 4 }, () => {
  test("is finished once, though several servers find it together", async (t) => {
    const { fugitive, runId, home } = await abandonRun(t);
    const bridges = [1, 2, 3].map(() => startBridge(t, { home }));
    await Promise.all(bridges.map((bridge) => bridge.ready));

    const runs = await Promise.all(bridges.map((bridge) => bridge.wait(runId)));

    fugitive.assertEnded();
    assert.deepEqual(listed(runs[0]), ["added edit.txt"]);
    assert.deepEqual(runs, [runs[0], runs[0], runs[0]]);
  });

  test("does not block a server that has another state folder", async (t) => {
    const { repo, fugitive } = await abandonRun(t);

    const run = await startBridge(t).delegate(repo, NEXT[0], { ...NEXT[1], timeoutMs: 30_000 });

    assert.equal(run.status, "succeeded");
    fugitive.assertEnded();
  });

  test("is ended and recorded by unlock", async (t) => {
    const { repo, fugitive, runId, home } = await abandonRun(t);

    const result = await terminal(t, ["unlock"], { home, cwd: repo.path });

    assert.ok(result.stdout.includes(runId), result.stdout + result.stderr);
    fugitive.assertEnded();
  });

  test("never gets a process signalled that has since been given its leader's id", async (t) => {
    const { fugitive, runId, dead, home } = await abandonRun(t);
    const bystander = startBystander(t);
    rewriteTreeNote(dead, { pid: bystander, reaper: false });

    const run = await startBridge(t, { home }).wait(runId);

    fugitive.assertEnded();
    assert.deepEqual([run.status, run.treeTerminated, isAlive(bystander)], ["interrupted", true, true]);
  });

  test("in a folder that only a ticket vouches for cannot name an unrelated process as its own", async (t) => {
    const { repo, dead } = await abandonRun(t);
    const bystander = startBystander(t);
    const start = fs.readFileSync(`/proc/${bystander}/stat`, "utf8").split(" ")[21];
    rewriteTreeNote(dead, { pid: bystander, start, reaper: false });

    assertOk(await startBridge(t).delegate(repo, ...NEXT));

    assert.ok(isAlive(bystander));
  });
});

test("a killed server's run keeps its plain answer when the backend has rules only for stderr", async (t) => {
  const bridge = startBridge(t, withRules({ match: { stderr: "401" }, problem: "auth" }));
  const { runId } = await startHanging(bridge, makeRepo(t), [{ stdout: "half done\n" }]);
  await runWhen(bridge, runId, (run) => run.activity.text === "half done");

  bridge.child.kill("SIGKILL");

  assert.match((await startBridge(t, { home: bridge.home }).wait(runId)).answer, /half done/);
});
