// Whatever a worker sends in a conversation, the run ends, says why, and keeps its patch.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { changedPaths, startAgent } from "../support/agents.mjs";
import { eventually } from "../support/bridge.mjs";
import { assertFailure, makeClock, needs, peek } from "../support/checks.mjs";
import { chop, many, seeded, words } from "../support/random.mjs";

const SEED = Number(process.env.SEED ?? 1);
const ROUNDS = Number(process.env.ROUNDS ?? 12);
const MIB = 1024 * 1024;
const rpc = (message) => ({ jsonrpc: "2.0", ...message });
const update = (fields) => rpc({ method: "session/update", params: { sessionId: "s", update: fields } });
const chunk = (text) => update({ sessionUpdate: "agent_message_chunk", content: { type: "text", text } });
const options = [
  { optionId: "yes", kind: "allow_once" },
  { optionId: "no", kind: "reject_once" },
];

/** Per dialect: what a worker sends that asks for `make`, which is not allowed, and then answers. */
const MESSAGES = {
  acp: (answer) => [
    rpc({ id: 1, result: { protocolVersion: 1, agentCapabilities: {} } }),
    rpc({ id: 2, result: { sessionId: "s" } }),
    update({
      sessionUpdate: "tool_call",
      toolCallId: "1",
      kind: "execute",
      status: "pending",
      rawInput: { command: "make" },
    }),
    rpc({ id: "q", method: "session/request_permission", params: { toolCall: { toolCallId: "1" }, options } }),
    chunk(answer),
    rpc({ id: 3, result: { stopReason: "end_turn", usage: { inputTokens: 1, outputTokens: 2 } } }),
  ],
  claude: (answer) => [
    { type: "system", subtype: "init", session_id: "s" },
    { type: "system", subtype: "background_tasks_changed", tasks: [] },
    {
      type: "control_request",
      request_id: "q",
      request: { subtype: "can_use_tool", tool_name: "Bash", input: { command: "make" } },
    },
    { type: "result", result: answer, user_message_uuids: [], permission_denials: [{ tool_use_id: "1" }] },
  ],
};

/** Writes the pieces in a file, pausing after each whole message. It then stays until its input ends. */
const PLAYER = `
  const fs = require("node:fs");
  const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  const [file] = process.argv.slice(1);
  process.stdin.on("data", (data) => fs.appendFileSync(file + ".heard", data));
  require("node:events").once(process.stdin, "data").then(async () => {
    fs.writeFileSync("made.txt", file);
    for (const pieces of JSON.parse(fs.readFileSync(file))) {
      for (const piece of pieces) await pause(fs.writeSync(1, Buffer.from(piece, "hex")) && 0);
      await pause(15);
    }
    fs.writeFileSync(file + ".sent", "");
  });`;

function retype(value, random) {
  if (random.chance(0.12)) return random.pick([null, -1, 1e308, "", true, [], [null], {}, { toString: 1 }]);
  if (Array.isArray(value)) return value.map((item) => retype(item, random));
  if (typeof value !== "object" || value === null) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, retype(item, random)]));
}

const DAMAGE = [
  (line, random) => line.slice(0, random.below(line.length)),
  (line, random) => JSON.stringify(retype(JSON.parse(line), random)),
  (line, random) => `${words(random, 20)}\n${line}\n${line}`,
  (line, random) => line.replace(/./g, (letter) => (random.chance(0.02) ? words(random, 3) : letter)),
];

/** Moves the server's clock on until the run has ended. */
const hurry = (bridge, clock, runId, ms) =>
  eventually(async () => {
    clock.advance(ms);
    const run = await peek(bridge, runId);
    return run.status !== "running" && run;
  });

for (const protocol of Object.keys(MESSAGES)) {
  test(`${protocol} messages mean the same however they are split, and garbled ones allow nothing (SEED=${SEED})`, async (t) => {
    const random = seeded(SEED);
    const clock = makeClock(t);
    const { repo, bridge } = startAgent(t, clock.options);
    for (let round = 0; round < ROUNDS; round++) {
      const [file, answer, whole] = [repo.beside(`round-${round}`), `.${words(random, 30)}`, round % 4 === 0];
      const damage = (line) => (!whole && random.chance(0.3) ? random.pick(DAMAGE)(line, random) : line);
      const lines = MESSAGES[protocol](answer).map((message) => `${damage(JSON.stringify(message))}\n`);
      fs.writeFileSync(
        file,
        JSON.stringify(lines.map((line) => chop(random, line, 60).map((piece) => piece.toString("hex")))),
      );
      const events = [{ when: { type: "result" }, answer: "{result}" }];
      bridge.home.configure({
        backends: { player: { command: process.execPath, buildArgs: ["-e", PLAYER, file], protocol, events } },
      });

      const { runId } = await bridge.delegate(repo, "Go.", {
        backend: "player",
        allowDirty: true,
        waitMs: 0,
        timeoutMs: 300_000,
      });
      await eventually(async () => fs.existsSync(`${file}.sent`) || (await peek(bridge, runId)).changes);
      const run = whole ? await bridge.wait(runId) : await hurry(bridge, clock, runId, 5000);

      const context = `round ${round}: ${JSON.stringify(run)}`;
      if (whole) assert.deepEqual([run.status, run.answer], ["succeeded", answer], context);
      assert.ok([undefined, "worker_failed", "unsupported", "timed_out"].includes(run.code), context);
      assert.deepEqual([changedPaths(run), run.treeTerminated], [["made.txt"], true], context);
      assert.doesNotMatch(fs.readFileSync(`${file}.heard`, "utf8"), /"yes"|"allow"/, context);
    }
  });
}

test("a lost message followed by silence fails the run long before its timeout", async (t) => {
  const clock = makeClock(t);
  const { repo, bridge, play } = startAgent(t, clock.options);
  const huge = {
    js: `await new Promise((done) => process.stdout.write('{"id":"' + "x".repeat(${9 * MIB}) + '"}\\n', done))`,
  };
  for (const [index, step] of [
    { stdout: '{"jsonrpc":"2.0","id":3,"res\n' },
    { stdout: 'Loading...{"jsonrpc":"2.0","id":3,"result":{}}\n' },
    huge,
    { emit: rpc({ id: 99, result: {} }) },
  ].entries()) {
    const { runId } = await play([step, { write: `${index}.txt` }, { sleep: 100_000 }], { waitMs: 0 });
    await eventually(() => repo.has(`${index}.txt`));

    const run = await hurry(bridge, clock, runId, 2000);

    assertFailure(run, "worker_failed", "malformed or over 8 MiB");
    assert.deepEqual(changedPaths(run), [`${index}.txt`]);
  }
});

test("noise and a broken message do not fail an agent that goes on", async (t) => {
  const run = await startAgent(t).play([
    { stdout: 'Loading...\n{"a":\n[]\n{}\n' },
    { edit: "a.txt" },
    { answer: "Done." },
  ]);

  assert.deepEqual([run.status, run.answer], ["succeeded", "Done."]);
});

const DEAF = { js: "process.stdin.removeAllListeners('data')" };

test("an agent that goes on in plain text alone is ended, and the patch is kept", async (t) => {
  const clock = makeClock(t);
  const { repo, bridge, play } = startAgent(t, clock.options);
  const chatter = { js: "setInterval(() => console.log('Sign in again.'), 10)" };
  const { runId } = await play([DEAF, chatter, { write: "a.txt" }, { sleep: 100_000 }], { waitMs: 0 });
  await eventually(() => repo.has("a.txt"));

  const run = await hurry(bridge, clock, runId, 2000);

  assertFailure(run, "worker_failed", "printed plain text");
  assert.deepEqual(changedPaths(run), ["a.txt"]);
});

test("an agent that closes its output and stays is ended", needs("a POSIX shell"), async (t) => {
  const clock = makeClock(t);
  const { repo, bridge, play } = startAgent(t, clock.options);
  const close = { js: "process.stdout.end(); process.stdout.on('error', () => {})" };
  const { runId } = await play([DEAF, close, { write: "a.txt" }, { sleep: 100_000 }], { waitMs: 0 });
  await eventually(() => repo.has("a.txt"));

  assertFailure(await hurry(bridge, clock, runId, 2000), "worker_failed", "closed its output");
});

test("an agent that prints noise and then works in silence is not ended", async (t) => {
  const clock = makeClock(t);
  const { repo, bridge, play } = startAgent(t, clock.options);
  const go = repo.beside("go");
  const { runId } = await play([{ stdout: "Loading...\n" }, { until: go }, { edit: "a.txt" }], { waitMs: 0 });
  const hasPrinted = (words) => eventually(async () => (await bridge.read(runId, "stdout")).includes(words));
  await hasPrinted("Loading");
  clock.advance(31_000);
  await hasPrinted('"id":"ping"');

  for (let minutes = 0; minutes < 5; minutes++) {
    clock.advance(60_000);
    await bridge.call("wait_runs", { runIds: [runId], waitMs: 50 });
  }
  fs.writeFileSync(go, "");

  assert.equal((await bridge.wait(runId)).status, "succeeded");
});

test("a program that never answers the greeting is ended", async (t) => {
  const clock = makeClock(t);
  const entry = { buildArgs: ["-e", "fs.writeFileSync('began', ''); setInterval(() => {}, 1000)"] };
  const { repo, bridge, play } = startAgent(t, { entry, ...clock.options });
  const { runId } = await play([], { waitMs: 0 });
  await eventually(() => repo.has("began"));

  assertFailure(await hurry(bridge, clock, runId, 2000), "worker_failed", "did not answer initialize within 60 s");
});

test("an agent that stays after its answer is ended, and the run succeeds", async (t) => {
  const clock = makeClock(t);
  const { bridge, play } = startAgent(t, clock.options);
  const { runId } = await play(
    [{ js: "process.exit = () => setInterval(() => {}, 1000)" }, { edit: "a.txt" }, { answer: "Done." }],
    { waitMs: 0 },
  );
  await eventually(async () => (await bridge.read(runId, "stdout")).includes("end_turn"));

  const run = await hurry(bridge, clock, runId, 500);

  assert.deepEqual([run.status, run.treeTerminated, run.warnings], ["succeeded", true, []]);
});

const peakOf = ({ child }) =>
  Number(/VmHWM:\s*(\d+)/.exec(fs.readFileSync(`/proc/${child.pid}/status`, "utf8"))[1]) / 1024;

/** A step that writes about `mebibytes` of the messages, and reads nothing meanwhile. */
const flood = (messages, mebibytes) => ({
  js: `import fs from "node:fs";
    const lines = ${JSON.stringify(messages.map((message) => `${JSON.stringify(message)}\n`).join(""))};
    const block = Buffer.from(lines.repeat(Math.ceil(${MIB} / lines.length)));
    for (let count = 0; count < ${mebibytes}; count++) {
      for (let at = 0; at < block.length; ) try { at += fs.writeSync(1, block, at); } catch {}
    }`,
});

test("an agent that sends requests and reads no answers is ended", async (t) => {
  const run = await startAgent(t).play([
    { write: "a.txt" },
    flood([rpc({ id: "x".repeat(1000), method: "what" })], 64),
  ]);

  assertFailure(run, "worker_failed", "faster than it took the answers");
  assert.deepEqual(changedPaths(run), ["a.txt"]);
});

test("long tool calls are not kept in memory", { skip: process.platform !== "linux" && "needs /proc" }, async (t) => {
  const { bridge, play } = startAgent(t);
  const call = JSON.stringify(update({ sessionUpdate: "tool_call", toolCallId: "ID", rawInput: { text: "TEXT" } }));
  const js = `for (let id = 0; id < 40; id++) {
    const line = ${JSON.stringify(call)}.replace("ID", id).replace("TEXT", "word ".repeat(${1.4e6}));
    await new Promise((done) => process.stdout.write(line + "\\n", done));
  }`;

  const run = await play([{ js }, { answer: "Done." }], { waitMs: 600_000 });

  assert.deepEqual([run.answer, peakOf(bridge) < 200], ["Done.", true], `${peakOf(bridge)} MiB`);
});

test("memory stays under 100 MiB in a flood of messages", {
  skip: process.platform !== "linux" && "needs /proc",
}, async (t) => {
  const { bridge, play } = startAgent(t);
  const call = (toolCallId) => update({ sessionUpdate: "tool_call", toolCallId, title: "y".repeat(200) });
  const messages = [...many(20, (index) => call(`${index}`)), ...many(200, () => chunk("x".repeat(200)))];

  const run = await play([flood(messages, Number(process.env.FLOOD_MIB ?? 32)), { answer: "Done." }], {
    waitMs: 600_000,
  });

  const peak = peakOf(bridge);
  t.diagnostic(`${peak} MiB`);
  assert.deepEqual([run.status, peak < 100], ["no_changes", true], `${peak} MiB`);
});
