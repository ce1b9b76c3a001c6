// What cancelling a request ends, and what it leaves alone.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, isAlive, pidIn, startBridge } from "../support/bridge.mjs";
import {
  answersTo,
  cancelRequest,
  delegation,
  listRuns,
  makeClock,
  needs,
  onlyBackends,
  pendingDelegation,
  runWhen,
  startHanging,
} from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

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
