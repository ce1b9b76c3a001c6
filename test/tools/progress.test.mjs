// Progress notifications: steady for a silent worker, and few for a noisy one.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { eventually, startBridge } from "../support/bridge.mjs";
import { answersTo, delegation, makeClock, peek, pendingDelegation } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const progressOf = (bridge) =>
  bridge.messages.filter((message) => message.method === "notifications/progress").map((message) => message.params);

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
