// Questions to the person through the host: in both eras and as a task, and from any server that follows the run.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, startBridge } from "../support/bridge.mjs";
import { assertFailure, makeClock, modern, PREFIX, runFolder, runWhen, storedRuns } from "../support/checks.mjs";
import { accept, FORMS, makeProject, rulings, startAskingHost } from "../support/person.mjs";
import { makeRepo } from "../support/repo.mjs";

const [A, B] = ["echo a> a.txt", "echo b> b.txt"];
const withdrawn = (bridge, id) =>
  eventually(() =>
    bridge.messages.some((each) => each.method === "notifications/cancelled" && each.params.requestId === id),
  );
const callModern = async (bridge, name, args, more) =>
  (await bridge.request("tools/call", modern({ name, arguments: args, ...more }, FORMS))).result;
/** What a modern host adds to a call when it sends it again. */
const answering = ({ inputRequests, requestState }, response) => ({
  requestState,
  inputResponses: { [Object.keys(inputRequests)[0]]: response },
});

test("the person is shown the command and one required choice, and once means once", async (t) => {
  const { repo, home, playing, alwaysFile } = makeProject(t);
  const bridge = startAskingHost(t, { home });

  const call = bridge.call("delegate_task", playing([A, A]));
  const first = await bridge.question();
  first.answer("once");
  (await bridge.question()).answer("deny");
  const run = await call;

  assert.deepEqual(first.message.split("\n").slice(0, 2), [A, `agent asks to run this in ${repo.path}.`]);
  const decision = { type: "string", description: A, enum: ["deny", "once", "always"] };
  assert.deepEqual(first.requestedSchema, { type: "object", properties: { decision }, required: ["decision"] });
  assert.deepEqual([rulings(home), run.status, run.question], [[true, false], "succeeded", undefined]);
  assert.match(await bridge.read(run.runId, "actions"), /asked.*allowed.*asked.*denied/s);
  assert.deepEqual(
    [fs.existsSync(alwaysFile), fs.existsSync(join(runFolder(home, run.runId), "questions"))],
    [false, false],
  );
});

test("always holds in the repository, its worktrees and its copies, until the person removes the line", async (t) => {
  const { repo, home, playing, alwaysFile } = makeProject(t);
  const [asking, headless] = [startAskingHost(t, { home }), startBridge(t, { home })];
  repo.git("worktree", "add", "-q", repo.beside("linked"));
  fs.writeFileSync(alwaysFile, "a line that was damaged, and has no end");

  const call = asking.call("delegate_task", playing([A, A], { isolate: true }));
  (await asking.question()).answer("always");
  const { isolatedPath } = await call;
  for (const workspacePath of [repo.path, repo.beside("linked"), isolatedPath, makeRepo(t).path]) {
    await headless.call("delegate_task", playing([A], { workspacePath }));
  }
  fs.writeFileSync(alwaysFile, "");
  await headless.call("delegate_task", playing([A]));

  assert.deepEqual(rulings(home), [true, true, true, true, true, false, false]);
  assert.equal(asking.questions().length, 1);
});

test("always is never a wildcard, and leave for another act is no leave for a command", async (t) => {
  const { repo, home, playing } = makeProject(t);
  const bridge = startAskingHost(t, { home });
  const outside = { edit: repo.beside("outside.txt") };

  const call = bridge.call("delegate_task", playing(["echo *", outside]));
  (await bridge.question()).answer("always");
  const other = await bridge.question();
  other.answer("always");
  await call;
  const described = other.message.split("\n")[0];
  await startBridge(t, { home }).call("delegate_task", playing(["echo *", outside, "echo x", described]));

  assert.match(described, /outside\.txt/);
  assert.deepEqual(rulings(home), [true, true, true, true, false, false]);
});

test("only an accepted form with a known answer allows", async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startAskingHost(t, { home });
  const replies = [
    { result: { action: "cancel" } },
    { result: { action: "decline", content: { decision: "once" } } },
    { result: { action: "accept", content: {} } },
    { result: accept("maybe") },
    { result: accept(["once"]) },
    { result: null },
    { error: { code: -32601, message: "No such method" } },
  ];

  const call = bridge.call("delegate_task", playing(replies.map(() => A)));
  for (const reply of replies) bridge.send({ id: (await bridge.question()).id, ...reply });

  assertFailure(await call, "denied", '"allow":[');
  assert.deepEqual(rulings(home), Array(replies.length).fill(false));
});

test("a host that shows no forms, or that is a worker's own, is not asked", async (t) => {
  const { repo, home, playing } = makeProject(t);
  const urlOnly = startAskingHost(t, { home }, { elicitation: { url: {} } });
  const inWorker = startAskingHost(t, { home, env: { CLI_AGENT_BRIDGE_MARK: String(7e12) } });
  const real = startAskingHost(t, { home }, { elicitation: {} });

  assertFailure(await urlOnly.call("delegate_task", playing([A])), "denied", "nobody to ask");
  const { runId } = await real.call("delegate_task", playing([A], { waitMs: 0 }));
  await runWhen(inWorker, runId, ({ question }) => question);

  assert.deepEqual([urlOnly.questions(), inWorker.questions(), repo.has("a.txt")], [[], [], false]);
});

test("nothing can hide a part of a command, and one too long to show is denied unseen", async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startAskingHost(t, { home });
  const hidden = "ls\n\x1b[2Krm x \u202e\u200b\u{e0041} é";
  const masked = "ls http://a:$(id)@b";

  const call = bridge.call(
    "delegate_task",
    playing([`echo ${"x".repeat(1000)}`, `ls${"\0".repeat(200)}`, hidden, masked]),
  );
  const shown = [];
  while (shown.length < 2) {
    const { message, answer } = await bridge.question();
    shown.push(message.split("\n")[0]);
    answer("deny");
  }

  assert.deepEqual(shown, [String.raw`"ls\n\u001b[2Krm x \u202e\u200b\udb40\udc41 é"`, masked]);
  assert.match((await call).denials[0], /too long to show/);
});

test("a question waits between two calls, is on the live run, and no argument answers it", async (t) => {
  const { home, playing } = makeProject(t);
  const [bridge, other] = [startAskingHost(t, { home }), startBridge(t, { home })];

  const { runId } = await bridge.call("delegate_task", playing([A], { waitMs: 0 }));
  const live = await runWhen(other, runId, ({ question }) => question);
  const forged = await other.call("wait_runs", { runIds: [runId], decision: "once" });
  await bridge.call("wait_runs", { runIds: [runId], waitMs: 0 });
  const waiting = bridge.wait(runId);
  const { id, answer } = await bridge.question();
  answer("once");

  assert.deepEqual(live.question, { kind: "command", text: A });
  assert.match(live.next, /Only the user can answer/);
  assert.ok(!JSON.stringify(live).includes(id));
  assertFailure(forged, "invalid_argument");
  assert.deepEqual([(await waiting).status, bridge.questions().length], ["succeeded", 1]);
});

test("after ten minutes a question is denied and withdrawn, and a late answer allows nothing", async (t) => {
  const { home, playing, alwaysFile } = makeProject(t);
  const clock = makeClock(t);
  const bridge = startAskingHost(t, { home, ...clock.options });

  const call = bridge.call("delegate_task", playing([A, B], { waitMs: 3_000_000 }));
  const first = await bridge.question();
  clock.advance(601_000);
  await withdrawn(bridge, first.id);
  const second = await bridge.question();
  first.answer("always");
  second.answer("deny");

  assert.match((await call).denials[0], /ten minutes/);
  assert.deepEqual([rulings(home), fs.existsSync(alwaysFile)], [[false, false], false]);
});

test("cancelling a run withdraws its question, also one about its check", async (t) => {
  const { repo, home, playing } = makeProject(t);
  const bridge = startAskingHost(t, { home });

  for (const args of [{}, { checkCommand: B }]) {
    const call = bridge.call("delegate_task", playing([A], args));
    const { id } = await bridge.question();
    await bridge.call("cancel_run", { runId: storedRuns(home).at(-1) });

    await withdrawn(bridge, id);
    assert.deepEqual([(await call).status, repo.has("a.txt")], ["cancelled", false]);
  }
});

test("one always answers for all the runs that are asking the same", async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startAskingHost(t, { home });

  const calls = [1, 2, 3].map(() => bridge.call("delegate_task", playing([], { isolate: true, checkCommand: A })));
  await eventually(() => storedRuns(home).length === 3);
  (await bridge.question()).answer("always");

  for (const run of await Promise.all(calls)) assert.equal(run.check.passed, true);
  assert.equal(bridge.questions().length, 1);
});

test("a detached run's question outlasts its server, and with no server left the next is denied at once", async (t) => {
  const { repo, home, playing } = makeProject(t);
  const first = startAskingHost(t, { home });
  const steps = [A, { until: repo.beside("go") }, B];

  first.call("delegate_task", playing(steps, { isolate: true, detach: true }));
  await first.question();
  await first.stop();
  const [second, [runId]] = [startAskingHost(t, { home }), storedRuns(home)];
  await second.call("wait_runs", { runIds: [runId], waitMs: 0 });
  (await second.question()).answer("once");
  await second.stop();
  fs.writeFileSync(repo.beside("go"), "");
  const run = await startBridge(t, { home }).wait(runId);

  assert.deepEqual([run.status, rulings(home)], ["succeeded", [true, false]]);
  assert.match(run.denials[0], /nobody to ask/);
});

test("a modern host is asked in the reply, and its retries go on with the one run", async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startBridge(t, { home, initialize: false });
  const args = playing([A, A], { checkCommand: B });

  let result = await callModern(bridge, "delegate_task", args);
  const shown = [];
  for (const response of [accept("once"), { action: "cancel" }, accept("once")]) {
    assert.equal(result.resultType, "input_required");
    shown.push(Object.values(result.inputRequests)[0].params.message.split("\n")[0]);
    result = await callModern(bridge, "delegate_task", args, answering(result, response));
  }

  assert.deepEqual(
    [shown, rulings(home)],
    [
      [B, A, A],
      [false, true],
    ],
  );
  assert.deepEqual([result.structuredContent.check.passed, storedRuns(home).length], [true, 1]);
  assert.deepEqual(
    bridge.messages.filter(({ method }) => method),
    [],
  );
});

test("a modern call ends before a host's cap on rounds, and the next call asks on", async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startBridge(t, { home, initialize: false });
  async function allowAll(name, args) {
    let [result, rounds] = [await callModern(bridge, name, args), 0];
    for (; result.inputRequests; rounds++)
      result = await callModern(bridge, name, args, answering(result, accept("once")));
    return [rounds, result.structuredContent];
  }

  const [first, live] = await allowAll("delegate_task", playing(Array(11).fill(A)));
  const [second, { runs }] = await allowAll("wait_runs", { runIds: [live.runId] });

  assert.deepEqual([first, live.status, second, runs[0].status], [8, "running", 3, "succeeded"]);
});

test("a modern answer that comes late, or twice, allows nothing more and starts nothing", async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startBridge(t, { home, initialize: false });
  const args = playing([A, B]);

  const first = await callModern(bridge, "delegate_task", args);
  const second = await callModern(bridge, "delegate_task", args, answering(first, accept("deny")));
  const repeated = await callModern(bridge, "delegate_task", args, answering(first, accept("always")));
  await bridge.call("cancel_run", { runId: storedRuns(home)[0] });
  const late = await callModern(bridge, "delegate_task", args, answering(second, accept("always")));
  const damaged = modern({ name: "delegate_task", arguments: args, requestState: "?" }, FORMS);

  assert.deepEqual(repeated.inputRequests, second.inputRequests);
  assert.equal((await bridge.request("tools/call", damaged)).error.code, -32602);
  assert.deepEqual([late.structuredContent.status, storedRuns(home).length], ["cancelled", 1]);
  assert.ok(!rulings(home).includes(true));
});

test("a task needs input while a question is open, and takes the answer by an update from any server", async (t) => {
  const { home, playing } = makeProject(t);
  const [bridge, other] = [1, 2].map(() => startBridge(t, { home, initialize: false }));
  const capabilities = { ...FORMS, extensions: { [`${PREFIX}tasks`]: {} } };
  const ask = async (server, method, params) => (await server.request(method, modern(params, capabilities))).result;
  const { taskId, resultType } = await ask(bridge, "tools/call", { name: "delegate_task", arguments: playing([A, B]) });
  const settled = (server) =>
    eventually(() => ask(server, "tasks/get", { taskId }).then((task) => task.status !== "working" && task));

  for (const [server, decision] of [
    [bridge, "deny"],
    [other, "once"],
  ]) {
    const task = await settled(server);
    assert.equal(task.status, "input_required");
    await ask(server, "tasks/update", { taskId, inputResponses: answering(task, accept(decision)).inputResponses });
  }

  assert.deepEqual([resultType, (await settled(bridge)).status, rulings(home)], ["task", "completed", [false, true]]);
});
