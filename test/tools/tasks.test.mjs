// The Tasks extension of the 2026-07-28 protocol, served from the run records.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { AGENT, eventually, isAlive, pidIn, startBridge } from "../support/bridge.mjs";
import { cancelRequest, delegation, makeClock, modern, PREFIX, startHanging } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const withTasks = (params) => modern(params, { extensions: { [`${PREFIX}tasks`]: {} } });
const ask = async (bridge, method, params, id) => (await bridge.request(method, withTasks(params), id)).result;
const taskWhen = (bridge, taskId, condition) =>
  eventually(async () => {
    const task = await ask(bridge, "tasks/get", { taskId });
    return condition(task) && task;
  });
const ended = (task) => task.status !== "working";

test("a run that outlasts a second becomes a task, which any server can follow to its result", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { initialize: false });
  const other = startBridge(t, { initialize: false, home: bridge.home });
  const steps = [{ emit: { type: "activity", text: "pondering" } }, { until: repo.beside("go") }, { write: "new.txt" }];

  const task = await ask(bridge, "tools/call", delegation(repo, steps), "call");
  const working = await ask(other, "tasks/get", { taskId: task.taskId });
  await taskWhen(other, task.taskId, ({ statusMessage }) => statusMessage?.includes("pondering"));
  cancelRequest(bridge, "call");
  fs.writeFileSync(repo.beside("go"), "");
  const done = await taskWhen(other, task.taskId, ended);

  assert.deepEqual([task.resultType, task.status], ["task", "working"]);
  assert.deepEqual([working.resultType, working.status, working.result], ["complete", "working", undefined]);
  assert.ok(task.pollIntervalMs > 0 && task.ttlMs > 0);
  assert.equal(new Date(task.createdAt).toISOString(), done.createdAt);
  assert.ok(done.lastUpdatedAt > done.createdAt);
  assert.deepEqual([done.status, done.result.resultType], ["completed", "complete"]);
  assert.deepEqual(JSON.parse(done.result.content[0].text), await bridge.wait(done.result.structuredContent.runId));
  assert.equal(done.result.structuredContent.status, "succeeded");
});

test("a task whose worker fails is completed, with an error result", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { taskId } = await ask(bridge, "tools/call", delegation(repo, [{ until: repo.beside("go") }, { exit: 3 }]));

  fs.writeFileSync(repo.beside("go"), "");
  const { status, result } = await taskWhen(bridge, taskId, ended);

  assert.deepEqual([status, result.isError, result.structuredContent.code], ["completed", true, "worker_failed"]);
});

test("tasks/cancel ends the worker, and is harmless twice", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const { taskId } = await ask(bridge, "tools/call", delegation(repo, [{ hang: repo.beside("pid") }]));
  const pid = await pidIn(repo.beside("pid"));

  assert.equal((await ask(bridge, "tasks/cancel", { taskId })).resultType, "complete");
  const task = await taskWhen(bridge, taskId, ended);

  assert.deepEqual([task.status, isAlive(pid)], ["cancelled", false]);
  assert.equal((await ask(bridge, "tasks/cancel", { taskId })).resultType, "complete");
});

test("a refusal, or a call that gives waitMs, is answered directly", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);

  const refused = await ask(bridge, "tools/call", delegation(repo, [], { timeoutMs: 1 }));
  const live = await ask(bridge, "tools/call", delegation(repo, [{ hang: repo.beside("pid") }], { waitMs: 1200 }));

  assert.deepEqual([refused.resultType, refused.structuredContent.code], ["complete", "invalid_argument"]);
  assert.deepEqual([live.resultType, live.structuredContent.ok], ["complete", true]);
});

test("a client that did not declare the extension gets the live Run after 45 s, never a task", async (t) => {
  const repo = makeRepo(t);
  const clock = makeClock(t);
  const bridge = startBridge(t, clock.options);
  const response = bridge.request("tools/call", modern(delegation(repo, [{ hang: repo.beside("pid") }])));
  await pidIn(repo.beside("pid"));

  clock.advance(45_000);
  const { result } = await response;

  assert.deepEqual([result.resultType, result.structuredContent.status], ["complete", "running"]);
});

test("task methods need the extension and a known id", async (t) => {
  const bridge = startBridge(t);

  for (const method of ["tasks/get", "tasks/cancel"]) {
    const { error } = await bridge.request(method, modern({ taskId: "any" }));
    assert.equal(error.code, -32021);
    assert.deepEqual(error.data.requiredCapabilities, { extensions: { [`${PREFIX}tasks`]: {} } });
    for (const taskId of ["unknown", "../runs", 7, undefined]) {
      assert.equal((await bridge.request(method, withTasks({ taskId }))).error.code, -32602, `${method} ${taskId}`);
    }
  }
});

test("steering a task is answered at once, and is no task itself", async (t) => {
  const bridge = startBridge(t, { config: { backends: { agent: AGENT } } });
  const { runId } = await startHanging(bridge, makeRepo(t), [], { backend: "agent" });

  const result = await ask(bridge, "tools/call", { name: "steer_run", arguments: { runId, message: "Stop." } });

  assert.deepEqual([result.resultType, result.structuredContent.runId], ["complete", runId]);
});
