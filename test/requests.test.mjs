// The life of a request: progress, cancellation, and the end of the server.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, isAlive, makeHome, pidIn, startBridge } from "./support/bridge.mjs";
import {
  answersTo,
  cancelRequest,
  delegation,
  listRuns,
  makeClock,
  needs,
  onlyBackends,
  peek,
  runWhen,
  startHanging,
  startHeld,
  storedRuns,
} from "./support/checks.mjs";
import { makeRepo } from "./support/repo.mjs";

const progressOf = (bridge) =>
  bridge.messages.filter((message) => message.method === "notifications/progress").map((message) => message.params);

/** Leaves a `delegate_task` pending under `id`, and resolves once its worker hangs. */
async function pendingDelegation(bridge, repo, id, params = {}) {
  const steps = [{ write: "half.txt" }, { hang: repo.beside("pid") }];
  bridge.request("tools/call", { ...delegation(repo, steps, { waitMs: 600_000 }), ...params }, id);
  const pid = await pidIn(repo.beside("pid"));
  return { pid, runId: (await listRuns(bridge, repo))[0].runId };
}

test("cancelling a pending delegation ends its worker, keeps its patch and sends no response", async (t) => {
  const bridge = startBridge(t);
  const { pid, runId } = await pendingDelegation(bridge, makeRepo(t), 0);

  cancelRequest(bridge, 0);
  const run = await bridge.wait(runId);

  assert.deepEqual([run.status, run.changes.files[0].path, isAlive(pid)], ["cancelled", "half.txt", false]);
  await bridge.stop();
  assert.deepEqual(answersTo(bridge, 0), []);
});

test('cancelling request "700" leaves request 700 alone', async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const response = bridge.request("tools/call", delegation(repo, [{ write: "new.txt" }]), 700);

  cancelRequest(bridge, "700");

  assert.equal((await response).result.structuredContent.status, "succeeded");
});

test("a cancel that arrives with its request starts no worker and leaves the lock free", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);

  bridge.child.stdin.cork();
  bridge.request("tools/call", delegation(repo, [{ write: "never.txt" }]), "early");
  cancelRequest(bridge, "early");
  bridge.child.stdin.uncork();
  const next = await bridge.delegate(repo, [{ write: "next.txt" }]);

  assert.equal(next.status, "succeeded");
  await bridge.stop();
  assert.deepEqual([repo.has("never.txt"), answersTo(bridge, "early")], [false, []]);
});

test("a delegation cancelled while queued never starts, and the queue moves on", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const first = await startHanging(bridge, repo);
  bridge.request("tools/call", delegation(repo, [{ write: "never.txt" }]), "queued");
  const queued = await eventually(async () => (await listRuns(bridge, repo)).find((run) => run.runId !== first.runId));

  cancelRequest(bridge, "queued");
  const run = await bridge.wait(queued.runId);
  await bridge.call("cancel_run", { runId: first.runId });

  assert.deepEqual([run.status, run.changes, run.sessionId], ["cancelled", null, undefined]);
  assert.equal((await bridge.delegate(repo, [])).status, "no_changes");
  assert.deepEqual([repo.has("never.txt"), answersTo(bridge, "queued")], [false, []]);
});

test("a delegation cancelled just as it wins the lock starts no worker and releases it", needs("sh"), async (t) => {
  const repo = makeRepo(t, { ".gitattributes": "base.txt filter=pause\n", "base.txt": "base\n" });
  const [paused, go] = [repo.beside("paused"), repo.beside("go")];
  // The filter holds the first snapshot, which is taken under the lock and before the worker starts.
  const bridge = startBridge(t);
  const usersConfig = join(bridge.home.path, ".gitconfig");
  repo.git(
    "config",
    "--file",
    usersConfig,
    "filter.pause.clean",
    `: > '${paused}'; until [ -e '${go}' ]; do sleep 0.01; done; cat`,
  );
  repo.write("base.txt", "edit\n");
  const steps = [{ write: repo.beside("started") }];
  bridge.request("tools/call", delegation(repo, steps, { allowDirty: true }), "won");
  await eventually(() => fs.existsSync(paused));

  cancelRequest(bridge, "won");
  await bridge.request("ping");
  fs.writeFileSync(go, "");

  assert.equal((await bridge.delegate(repo, [], { allowDirty: true })).status, "no_changes");
  assert.equal(fs.existsSync(repo.beside("started")), false);
});

test("after 50 s a cancel may be the host's timeout, so it ends only the wait", async (t) => {
  const repo = makeRepo(t);
  const clock = makeClock(t);
  const bridge = startBridge(t, clock.options);
  const steps = [{ write: repo.beside("started") }, { until: repo.beside("go") }, { write: "late.txt" }];
  bridge.request("tools/call", delegation(repo, steps, { waitMs: 600_000 }), "slow");
  await eventually(() => fs.existsSync(repo.beside("started")));

  clock.advance(50_000);
  cancelRequest(bridge, "slow");
  const [listed] = await listRuns(bridge, repo);
  fs.writeFileSync(repo.beside("go"), "");

  assert.equal((await bridge.wait(listed.runId)).status, "succeeded");
  assert.deepEqual(answersTo(bridge, "slow"), []);
});

test("cancelling an answered delegation, or a wait, leaves the run alone", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const steps = [{ until: repo.beside("go") }, { write: "new.txt" }];
  const response = await bridge.request("tools/call", delegation(repo, steps, { waitMs: 0 }), "answered");
  const { runId } = response.result.structuredContent;
  bridge.request("tools/call", { name: "wait_runs", arguments: { runIds: [runId] } }, "wait");
  await runWhen(bridge, runId, (run) => run.status === "running");

  cancelRequest(bridge, "answered");
  cancelRequest(bridge, "wait");
  await bridge.request("ping");
  fs.writeFileSync(repo.beside("go"), "");

  assert.equal((await bridge.wait(runId)).status, "succeeded");
  assert.deepEqual(answersTo(bridge, "wait"), []);
});

test("a cancelled listing is never returned, and its probe is ended", async (t) => {
  const pidFile = makeRepo(t).beside("pid");
  const hang = "fs.writeFileSync(process.argv[1], String(process.pid)); setTimeout(() => {}, 120_000)";
  const slow = { command: process.execPath, buildArgs: [], versionArgs: ["-e", hang, pidFile] };
  const bridge = startBridge(t, onlyBackends(t, { slow, quick: { command: process.execPath, buildArgs: [] } }));
  bridge.request("tools/call", { name: "list_backends" }, "listing");
  const pid = await pidIn(pidFile);

  cancelRequest(bridge, "listing");
  await eventually(() => !isAlive(pid));

  assert.equal((await bridge.call("list_backends", { backend: "quick" })).ok, true);
  assert.deepEqual(answersTo(bridge, "listing"), []);
});

test("a silent worker yields progress every 10 s, for the token 0 too, until the call ends", async (t) => {
  const clock = makeClock(t);
  const bridge = startBridge(t, clock.options);
  const { runId } = await pendingDelegation(bridge, makeRepo(t), "call", { _meta: { progressToken: 0 } });

  for (let round = 0; round < 3; round++) {
    const count = progressOf(bridge).length;
    clock.advance(10_000);
    // Shorter than the interval itself, so that only the shifted clock can satisfy it.
    await eventually(() => progressOf(bridge).length > count, 9000);
  }
  await bridge.call("cancel_run", { runId });
  const response = await eventually(() => answersTo(bridge, "call")[0]);
  clock.advance(10_000);
  await peek(bridge, runId);

  const notes = progressOf(bridge);
  assert.ok(
    notes.every((note, at) => note.progressToken === 0 && (at === 0 || note.progress > notes[at - 1].progress)),
  );
  assert.ok(bridge.messages.findLastIndex((message) => message.method) < bridge.messages.indexOf(response));
});

test("a flood of events yields a few notifications a second, and none without a token", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const flood = `for (let step = 0; step < 5000; step++) {
    console.log(JSON.stringify({ type: "activity", text: "step " + step }));
    if (step % 50 === 0) await new Promise((resolve) => setTimeout(resolve, 2));
  }`;
  await bridge.delegate(repo, [{ js: flood }]);
  assert.deepEqual(progressOf(bridge), []);

  const start = performance.now();
  const params = delegation(repo, [{ js: flood }, { until: repo.beside("go") }]);
  const response = bridge.request("tools/call", { ...params, _meta: { progressToken: "flood" } });
  await eventually(() => progressOf(bridge).some((note) => note.message.includes("step 4999")));
  fs.writeFileSync(repo.beside("go"), "");
  await response;

  assert.ok(progressOf(bridge).length <= 2 + (5 * (performance.now() - start)) / 1000);
});

const ENDINGS = {
  "closed stdin": (bridge) => bridge.child.stdin.end(),
  "broken stdout": (bridge) => {
    bridge.child.stdout.once("close", () => bridge.request("ping")).destroy();
  },
  SIGINT: (bridge) => bridge.child.kill("SIGINT"),
  SIGTERM: (bridge) => bridge.child.kill("SIGTERM"),
  SIGHUP: (bridge) => bridge.child.kill("SIGHUP"),
};

for (const [cause, end] of Object.entries(ENDINGS)) {
  const options = cause.startsWith("SIG") ? needs("signals") : {};
  test(`on ${cause} the server ends its worker, records the patch and starts no queued run`, options, async (t) => {
    const [repo, home] = [makeRepo(t), makeHome(t)];
    const bridge = startBridge(t, { home });
    const live = await startHanging(bridge, repo, [{ write: "half.txt" }]);
    const queued = await bridge.delegate(repo, [{ write: "never.txt" }], { waitMs: 0, allowDirty: true });

    end(bridge);
    const [, signal] = await bridge.exited;

    assert.deepEqual([signal, isAlive(live.pid), repo.has("never.txt"), bridge.stderr], [null, false, false, ""]);
    const later = startBridge(t, { home });
    const run = await peek(later, live.runId);
    assert.deepEqual([run.status, run.changes.files[0].path], ["interrupted", "half.txt"]);
    assert.equal((await peek(later, queued.runId)).status, "interrupted");
  });
}

test("no run starts while the server is shutting down", needs("signals"), async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const bridge = startBridge(t);
  const asked = repo.beside("asked");
  const linger = `import fs from "node:fs"; process.on("SIGTERM", () => fs.writeFileSync(${JSON.stringify(asked)}, ""))`;
  const live = await startHeld(bridge, repo, [{ js: linger }, { hang: repo.beside("pid") }]);
  live.release();
  const pid = await pidIn(repo.beside("pid"));
  bridge.child.kill("SIGTERM");
  await eventually(() => fs.existsSync(asked));

  bridge.request("tools/call", delegation(other, [{ write: "never.txt" }]));
  await bridge.exited;

  assert.deepEqual([other.has("never.txt"), storedRuns(bridge.home), isAlive(pid)], [false, [live.runId], false]);
});

test("a host that has stopped reading cannot keep the server from stopping", needs("signals"), async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  await bridge.ready;
  bridge.child.stdout.removeAllListeners("data").pause();
  for (let count = 0; count < 200; count++) bridge.request("tools/list");
  bridge.delegate(repo, [{ hang: repo.beside("pid") }]);
  const pid = await pidIn(repo.beside("pid"));

  bridge.child.kill("SIGTERM");
  await eventually(() => bridge.child.exitCode !== null);

  bridge.child.stdout.destroy();
  assert.deepEqual([bridge.child.exitCode, isAlive(pid)], [0, false]);
});
