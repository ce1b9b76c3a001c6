// A conversation with an Agent Client Protocol agent, from an entry that says little more than its protocol.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { changedPaths, startAgent } from "../support/agents.mjs";
import { AGENT, startBridge } from "../support/bridge.mjs";
import { assertFailure, makeClock, needs, runWhen } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const greeting = (fields) => ({ entry: { env: { AGENT_GREETING: JSON.stringify(fields) } } });
const cost = (amount) => ({ update: { sessionUpdate: "usage_update", cost: { amount, currency: "USD" } } });
const usage = { inputTokens: 100, outputTokens: 20 };
const ending = { reply: { result: { stopReason: "end_turn", usage } } };

test("an agent gives its last answer, its actions and its own usage, and a follow-up replays none of them", async (t) => {
  const { bridge, play } = startAgent(t);
  const steps = (name, amount) => [
    { answer: "Let me see." },
    { edit: name },
    { answer: "All " },
    { answer: "done." },
    cost(amount),
    ending,
  ];

  const first = await play(steps("a.txt", 0.5));
  const second = await play(steps("b.txt", 0.75), { continueRunId: first.runId });

  assert.deepEqual([first.status, first.answer, changedPaths(first)], ["succeeded", "All done.", ["a.txt"]]);
  assert.deepEqual([second.sessionId, second.answer], [first.sessionId, "All done."]);
  assert.deepEqual(
    [first.usage, second.usage],
    [
      { ...usage, costUsd: 0.5 },
      { ...usage, costUsd: 0.25 },
    ],
  );
  const actions = await bridge.read(second.runId, "actions");
  assert.deepEqual(actions.match(/(?<=\tdid\t)\S+/g), ["Write"]);
  assert.match(actions, /b\.txt/);
});

test("an allowed command runs, another is denied, and the agent goes on", async (t) => {
  const { play } = startAgent(t, { allow: ["echo 1 > yes.txt"] });

  const run = await play([{ run: "echo 1 > yes.txt" }, { run: "echo 1 > no.txt" }, { edit: "after.txt" }]);

  assert.deepEqual([run.status, changedPaths(run), run.denials.length], ["succeeded", ["after.txt", "yes.txt"], 1]);
});

test("an agent that ends its turn at a denial is told why, and goes on", async (t) => {
  const { play } = startAgent(t);

  const run = await play([{ edit: "a.txt" }, { run: "make" }]);

  assert.match(run.answer, /^Heard: Denied, because there is nobody to ask/);
});

test("an agent that ends a prompt without a word or a token is prompted again", async (t) => {
  const run = await startAgent(t).play([{ reply: { result: { stopReason: "end_turn", usage: { totalTokens: 0 } } } }]);

  assert.equal(run.answer, "Heard: Go on with the task.");
});

test("only the command that would run is matched against the allow list", async (t) => {
  const { repo, play } = startAgent(t, { allow: ["npm test"] });
  const calls = {
    "by-title": { title: "npm test" },
    "in-subfolder": { rawInput: { command: "npm test", cwd: "sub" } },
    "false-title": { title: "npm test", rawInput: { command: "make" } },
    "unknown-input": { title: "npm test", rawInput: { script: "make" } },
    elsewhere: { rawInput: { command: "npm test", cwd: repo.beside("other") } },
    "other-kind": { kind: "fetch", title: "npm test" },
  };

  const run = await play(
    Object.entries(calls).map(([allowed, call]) => ({ ask: { kind: "execute", ...call }, allowed })),
  );

  assert.deepEqual(changedPaths(run), ["by-title", "in-subfolder"]);
});

test("a request that names only an earlier call is judged by that call", async (t) => {
  const { play } = startAgent(t, { allow: ["npm test"] });
  const options = [{ optionId: "yes", kind: "allow_once" }];
  const call = { sessionUpdate: "tool_call", toolCallId: "1", kind: "execute", rawInput: { command: "npm test" } };

  const run = await play([
    { update: call },
    { request: "session/request_permission", params: { toolCall: { toolCallId: "1" }, options } },
  ]);

  assert.deepEqual(JSON.parse(run.answer).result.outcome, { outcome: "selected", optionId: "yes" });
});

test("a write outside the folder, through a link or into .git needs leave", needs("symbolic links"), async (t) => {
  const { repo, play } = startAgent(t);
  fs.mkdirSync(repo.beside("out"));
  fs.symlinkSync(repo.beside("out"), join(repo.path, "link"));
  fs.symlinkSync(repo.beside("out/new"), join(repo.path, "dangling"));
  const targets = [repo.beside("out/a"), "link/b", "dangling", ".git/hooks/pre-commit"];

  const run = await play([...targets, "new/inside.txt"].map((edit) => ({ edit })));

  assert.deepEqual([changedPaths(run), run.denials.length], [["new/inside.txt"], 4]);
  assert.deepEqual(fs.readdirSync(repo.beside("out")), []);
});

test("in a copy, a write aimed at the checkout is denied", async (t) => {
  const { repo, play } = startAgent(t);

  // From the copy's side the checkout has a name that the task's own mention of it does not reveal.
  const run = await play([{ edit: `${repo.beside("x")}/../${repo.path.split(/[\\/]/).at(-1)}/a.txt` }], {
    isolate: true,
  });

  assertFailure(run, "denied", "a.txt");
  assert.equal(repo.has("a.txt"), false);
});

test("read-only lets an agent read, but not write, run an allowed command or read a hidden file", async (t) => {
  const { repo, play } = startAgent(t, { allow: ["echo 1 > b.txt"] });
  const read = (path) => ({ ask: { kind: "read", locations: [{ path }] }, allowed: repo.beside(`read-${path}`) });

  const run = await play([read("base.txt"), read(".env"), { edit: "a.txt" }, { run: "echo 1 > b.txt" }], {
    mode: "read-only",
  });

  assert.deepEqual([changedPaths(run), run.denials.length], [[], 3]);
  assert.deepEqual(
    ["base.txt", ".env"].map((path) => fs.existsSync(repo.beside(`read-${path}`))),
    [true, false],
  );
});

test("a request for a file or a terminal is answered as unknown", async (t) => {
  const run = await startAgent(t).play([{ request: "fs/read_text_file", params: { path: "base.txt" } }]);

  assert.equal(JSON.parse(run.answer).error.code, -32601);
});

test("the mode, model and effort are set in the session", async (t) => {
  const modes = { edit: { description: "Edits.", sessionMode: "careful" } };
  const { play, paramsOf } = startAgent(t, { entry: { modes } });

  await play([{ answer: "." }], { model: "big", effort: "low" });

  const options = paramsOf("session/set_config_option").map(({ configId, value }) => `${configId}=${value}`);
  assert.deepEqual(options, ["model-option=big", "thought_level-option=low"]);
  assert.equal(paramsOf("session/set_mode")[0].modeId, "careful");
});

test("an error, a refusal or an early exit fails the run with its cause, and the patch is kept", async (t) => {
  const { play } = startAgent(t);
  const error = (code, message) => ({ reply: { error: { code, message } } });
  const cases = [
    [error(-32000, "Authentication required"), "auth", "not signed in"],
    [error(-32603, "You have exhausted your daily quota until noon"), "rate_limited", "until noon"],
    [error(-32603, "It broke"), "worker_failed", "It broke"],
    [{ reply: { result: { stopReason: "refusal" } } }, "worker_failed", "refusal"],
    [{ reply: { result: null } }, "worker_failed", "reason"],
    [{ exit: 0 }, "worker_failed", "ended before it answered"],
    [{ exit: 3 }, "worker_failed", "status 3"],
  ];
  for (const [index, [step, code, words]] of cases.entries()) {
    const run = await play([{ write: `${index}.txt` }, step]);

    assertFailure(run, code, words);
    assert.deepEqual(changedPaths(run), [`${index}.txt`]);
  }
});

test("a lost session, another version of the protocol and an agent that cannot resume are each named", async (t) => {
  const steps = [{ answer: "." }];
  const forgetful = startAgent(t, greeting({ agentCapabilities: {} }));
  const first = await forgetful.play(steps);

  assertFailure(await startAgent(t).play(steps, { resumeSessionId: "gone" }), "worker_failed", "session/load: Gone");
  assertFailure(await startAgent(t, greeting({ protocolVersion: 2 })).play(steps), "unsupported", "version 1");
  assert.doesNotMatch(first.next ?? "", /continueRunId/);
  assertFailure(await forgetful.play(steps, { continueRunId: first.runId }), "unsupported", "resume");
});

test("only a reply says that the key was refused, in the agent's words", async (t) => {
  const { play } = startAgent(t);

  const noisy = await play([{ emit: { level: "warn", error: { code: 401 } } }, { write: "a.txt" }]);
  const refused = await play([{ reply: { error: { code: -32000, message: "No plan" } } }]);

  assert.equal(noisy.status, "succeeded");
  assertFailure(refused, "auth", "It said: No plan");
});

test("a hand-off is shown the last run that got anywhere", async (t) => {
  const bridge = startBridge(t, { config: { backends: { one: AGENT, two: AGENT } } });
  const follow = ({ runId }, backend, task) => bridge.call("delegate_task", { continueRunId: runId, backend, task });
  const first = await bridge.delegate(makeRepo(t), [{ write: "half.txt" }, { answer: "Half." }], { backend: "one" });
  const limited = await follow(
    first,
    "one",
    JSON.stringify([{ reply: { error: { code: -32000, message: "Quota" } } }]),
  );

  const run = await follow(limited, "two", "Finish.");

  assertFailure(limited, "rate_limited");
  assert.match(run.answer, /<answer>\nHalf\.\n.*\+\+\+ b\/half\.txt/s);
});

test("an agent that times out has its usage so far, and can be continued", async (t) => {
  const clock = makeClock(t);
  const { bridge, play } = startAgent(t, clock.options);
  const { runId } = await play([cost(0.5), { answer: "Begun." }, { sleep: 100_000 }], { waitMs: 0 });
  await runWhen(bridge, runId, (run) => run.answer);
  clock.advance(3_600_000);

  const run = await bridge.wait(runId);
  const next = await play([cost(0.75), { write: "a.txt" }], { continueRunId: runId });

  assert.deepEqual([run.status, run.usage], ["timed_out", { costUsd: 0.5 }]);
  assert.deepEqual([next.status, next.sessionId, next.usage], ["succeeded", run.sessionId, { costUsd: 0.25 }]);
});

test("a call that reuses the id of a finished edit does not inherit its leave", async (t) => {
  const { repo, play } = startAgent(t);
  const edit = { toolCallId: "same", kind: "edit", locations: [{ path: join(repo.path, "a.txt") }] };

  const run = await play([
    { ask: edit, allowed: "first" },
    { ask: { toolCallId: "same", rawInput: { command: "make" } }, allowed: "second" },
  ]);

  assert.deepEqual([changedPaths(run), run.denials.length], [["first"], 1]);
});

test("an agent may not write the bridge's own folder unasked, should that be in the checkout", async (t) => {
  const { play } = startAgent(t);

  assertFailure(await play([{ edit: ".cli-agent-bridge/always.jsonl" }]), "denied", "always.jsonl");
});

test("a log line with an id is not taken for a reply", async (t) => {
  const { play } = startAgent(t);
  const log = { sh: `for id in 1 2 3 4; do echo '{"level":30,"id":'$id'}'; done` };

  assert.equal((await play([log, { write: "a.txt" }])).status, "succeeded");
});

test("an agent that asks for the same thing at every prompt is refused twice, and left at that", async (t) => {
  const { play, paramsOf } = startAgent(t, { entry: { env: { AGENT_ALWAYS: JSON.stringify([{ run: "make" }]) } } });

  const run = await play([{ run: "make" }]);

  assert.deepEqual([run.code, paramsOf("session/prompt").length], ["denied", 2]);
});
