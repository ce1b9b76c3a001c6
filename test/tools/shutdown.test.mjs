// However the server is told to stop, it ends its runs and exits.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { eventually, isAlive, makeHome, pidIn, startBridge } from "../support/bridge.mjs";
import { delegation, needs, peek, startHanging, startHeld, storedRuns } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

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
