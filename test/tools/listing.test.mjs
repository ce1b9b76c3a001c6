// However many runs a checkout has, each is counted and can be listed.
import assert from "node:assert/strict";
import { test } from "node:test";
import { startBridge, terminal } from "../support/bridge.mjs";
import { assertOk } from "../support/checkout.mjs";
import { startHanging } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

test("17 undecided runs are counted, paged and listed with their total cost", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const steps = [{ write: "new.txt" }, { emit: { type: "usage", input: 1, output: 1, cost: 0.25 } }];
  const runs = await Promise.all(Array.from({ length: 17 }, () => bridge.delegate(repo, steps, { isolate: true })));
  await bridge.delegate(makeRepo(t), steps);
  const live = await startHanging(bridge, repo, [], { isolate: true });
  const status = (args) => bridge.call("workspace_status", { workspacePath: repo.path, ...args });
  const type = async (...args) => (await terminal(t, args, { home: bridge.home, cwd: repo.path })).stdout;

  const first = await status();
  const second = await status({ offset: first.nextOffset });

  assert.deepEqual([first.runCount, first.liveCount, first.undecidedCount, first.costUsd], [18, 1, 17, 4.25]);
  const newestFirst = runs
    .map(({ runId }) => runId)
    .sort()
    .reverse();
  assert.deepEqual(
    [...first.runs, ...second.runs].map(({ runId }) => runId),
    [live.runId, ...newestFirst],
  );
  assert.deepEqual([second.nextOffset, (await status({ offset: 99 })).runs], [null, []]);
  assert.match(await type("runs"), /18 runs, 1 live, 17 undecided, \$4\.2500 in all\. --all lists the other 8/);
  const all = await type("runs", "--all");
  for (const runId of newestFirst) assert.ok(all.includes(runId));
  await type("discard", newestFirst[0]);
  assertOk(await bridge.call("apply_run", { runId: newestFirst[1] }));
  assert.equal((await status()).undecidedCount, 15);
});
