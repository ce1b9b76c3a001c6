// A detached run outlives whatever started it, and keeps every promise of an ordinary one.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, isAlive, makeHome, pidIn, ROOT, startBridge, terminal } from "../support/bridge.mjs";
import { assertOk, listed, withScripts } from "../support/checkout.mjs";
import {
  assertFailure,
  cancelRequest,
  listRuns,
  peek,
  runFolder,
  runWhen,
  startHanging,
  startHeld,
  storedRuns,
} from "../support/checks.mjs";
import { listProcesses, NEEDS_LINUX, signal } from "../support/processes.mjs";
import { defer, makeFolder, makeRepo } from "../support/repo.mjs";

const DETACHED = { detach: true, isolate: true };
const runnerOf = (home, runId) => JSON.parse(fs.readFileSync(join(runFolder(home, runId), "record.json"))).owner.pid;

/** A home folder that is removed only once its runners have left. */
function homeFor(t, config) {
  const home = makeHome(t, config);
  defer(t, () => eventually(() => storedRuns(home).every((runId) => !isAlive(runnerOf(home, runId)))));
  return home;
}

function descendantsOf(pid, table = listProcesses()) {
  return table
    .filter(({ parent }) => parent === pid)
    .flatMap((child) => [child.pid, ...descendantsOf(child.pid, table)]);
}

const STOPS = {
  "closes its input": ({ child }) => child.stdin.end(),
  "sends INT, TERM and KILL": ({ child }) => ["SIGINT", "SIGTERM", "SIGKILL"].map((name) => child.kill(name)),
  "ends its process group": ({ child }) => signal(-child.pid, "SIGTERM"),
  "hangs up": ({ child }) => signal(-child.pid, "SIGHUP"),
  "kills all its descendants": ({ child }) =>
    [...descendantsOf(child.pid), child.pid].map((pid) => signal(pid, "SIGKILL")),
};

for (const [how, stop] of Object.entries(STOPS)) {
  test(`when the host ${how}, the run finishes, is checked, and a new server applies it`, NEEDS_LINUX, async (t) => {
    const repo = makeRepo(t);
    const home = homeFor(t, withScripts(repo, { check: 'fs.statSync("new.txt")' }).config);
    const first = startBridge(t, { home, detached: true });
    const { runId, release } = await startHeld(first, repo, [{ write: "new.txt" }], { ...DETACHED, check: true });

    stop(first);
    await first.exited;
    release();
    const second = startBridge(t, { home });
    const run = await second.wait(runId);

    assert.deepEqual([run.status, run.check.passed], ["succeeded", true]);
    assertOk(await second.call("apply_run", { runId }));
    assert.equal(repo.read("new.txt"), "from the worker\n");
  });
}

test("neither a cancelled request nor the server's end stops it, but cancel_run does", async (t) => {
  const [repo, home] = [makeRepo(t), homeFor(t)];
  const [first, second] = [startBridge(t, { home }), startBridge(t, { home })];
  const flag = repo.beside("pid");
  const task = JSON.stringify([{ write: "new.txt" }, { hang: flag }]);
  const args = { backend: "scripted", workspacePath: repo.path, task, ...DETACHED };
  first.request("tools/call", { name: "delegate_task", arguments: args }, "call");
  const worker = await pidIn(flag);

  cancelRequest(first, "call");
  await first.stop();
  const [{ runId, status }] = await listRuns(second, repo);
  assert.deepEqual([status, isAlive(worker)], ["running", true]);
  const run = await second.call("cancel_run", { runId });

  assert.deepEqual([run.status, listed(run), isAlive(worker)], ["cancelled", ["added new.txt"], false]);
});

test("its deadline holds with no server", async (t) => {
  const [repo, home] = [makeRepo(t), homeFor(t)];
  const first = startBridge(t, { home });
  const { runId } = await first.delegate(repo, [{ sleep: 60_000 }], { ...DETACHED, timeoutMs: 5000, waitMs: 0 });
  await first.stop();

  await eventually(() => !isAlive(runnerOf(home, runId)));

  assert.equal((await peek(startBridge(t, { home }), runId)).status, "timed_out");
});

test("a runner that is killed after its plugin was removed leaves a patch and no worker", NEEDS_LINUX, async (t) => {
  const [repo, home, plugin] = [makeRepo(t), homeFor(t), makeFolder(t)];
  for (const name of ["dist", "backends.json"]) fs.cpSync(join(ROOT, name), join(plugin, name), { recursive: true });
  const first = startBridge(t, { home, entry: join(plugin, "dist", "server.mjs") });
  const { runId, pid } = await startHanging(first, repo, [{ write: "new.txt" }], DETACHED);
  await first.stop();

  fs.rmSync(plugin, { recursive: true });
  signal(runnerOf(home, runId), "SIGKILL");
  await eventually(() => !isAlive(pid));
  const run = await startBridge(t, { home }).wait(runId);

  assert.deepEqual([run.status, listed(run), run.warnings], ["interrupted", ["added new.txt"], []]);
});

test("the ninth waits for a seat, whichever server started it", async (t) => {
  const [repo, home] = [makeRepo(t), homeFor(t)];
  const [first, second] = [startBridge(t, { home }), startBridge(t, { home })];
  const review = { detach: true, mode: "read-only" };
  const seated = await Promise.all(Array.from({ length: 8 }, () => startHanging(first, repo, [], review)));

  const { runId } = await second.delegate(repo, [{ answer: "mine" }], { ...review, waitMs: 0 });
  const queued = await runWhen(second, runId, (run) => /8 detached/.test(run.activity?.text));
  await second.call("cancel_run", { runId: seated.splice(4, 1)[0].runId });
  const run = await second.wait(runId);
  await Promise.all(seated.map((each) => second.call("cancel_run", { runId: each.runId })));

  assert.deepEqual([queued.status, run.answer], ["queued", "mine"]);
});

test("a follow-up stays detached, unless it says otherwise", async (t) => {
  const [repo, home] = [makeRepo(t), homeFor(t)];
  const bridge = startBridge(t, { home });
  const first = await bridge.delegate(repo, [{ write: "a.txt" }], DETACHED);
  const follow = (args) => bridge.call("delegate_task", { continueRunId: first.runId, task: "[]", ...args });

  const [kept, attached] = [await follow(), await follow({ detach: false })];

  assert.notEqual(runnerOf(home, kept.runId), bridge.child.pid);
  assert.equal(runnerOf(home, attached.runId), bridge.child.pid);
});

test("a request that is wrong is refused as any other, and nothing is recorded", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);

  assertFailure(await bridge.delegate(repo, [], { detach: true }), "invalid_argument", "isolate", "read-only");
  assertFailure(await bridge.delegate(repo, [], { ...DETACHED, backend: "nothing" }), "invalid_argument", "nothing");
  assert.deepEqual(storedRuns(bridge.home), []);
});

test("a task of the largest size reaches the runner whole", async (t) => {
  const [repo, home] = [makeRepo(t), homeFor(t)];
  const content = "é".repeat(500_000);

  const run = await startBridge(t, { home }).delegate(repo, [{ write: "large.txt", content }], DETACHED);

  assert.equal(fs.readFileSync(join(run.isolatedPath, "large.txt"), "utf8"), content);
});

test("on the terminal, run returns at once and watch collects it", async (t) => {
  const [repo, home] = [makeRepo(t), homeFor(t)];
  const task = JSON.stringify([{ until: repo.beside("go") }, { answer: "Done later." }]);
  const type = (...args) => terminal(t, args, { home, cwd: repo.path });

  const started = await type("run", "scripted", task, "--detach", "--mode", "read-only");
  const [runId] = storedRuns(home);
  fs.writeFileSync(repo.beside("go"), "");

  assert.match(started.stdout, RegExp(`watch ${runId}`));
  assert.match((await type("watch", runId)).stdout, /succeeded.*Done later/s);
});
