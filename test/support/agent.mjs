// A scripted Agent Client Protocol agent: no model is involved. Each line of a prompt that is a JSON array is played
// as steps (see steps.mjs, and `steps` below). Any other prompt is answered with "Heard: " and its text.
// If AGENT_ALWAYS is set, it stands for every prompt.
// Every message that it receives is added to agent-heard.ndjson in its home folder.
import { spawnSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { emit, STEPS } from "./steps.mjs";

const OPTIONS = ["allow_always", "allow_once", "reject_once"].map((kind) => ({ optionId: kind, kind, name: kind }));
const waiting = new Map();
let sessionId;
let serial = 0;
/** The prompt being played: `cancel` ends it, and `reply` is its result. */
let prompt;

const send = (message) => emit({ jsonrpc: "2.0", ...message });
const update = (fields) => send({ method: "session/update", params: { sessionId, update: fields } });
const say = (text) => update({ sessionUpdate: "agent_message_chunk", content: { type: "text", text } });

function request(method, params) {
  const id = `agent-${++serial}`;
  send({ id, method, params: { sessionId, ...params } });
  return new Promise((resolve) => waiting.set(id, resolve));
}

/** Announces a tool call, asks leave for it, and does `act` if that is given. */
async function withLeave(call, act) {
  const toolCall = { toolCallId: `call-${++serial}`, ...call };
  await update({ sessionUpdate: "tool_call", status: "pending", ...toolCall });
  const { result } = await request("session/request_permission", { toolCall, options: OPTIONS });
  const allowed = result?.outcome.optionId === "allow_once";
  if (allowed) act();
  const status = allowed ? "completed" : "failed";
  await update({ sessionUpdate: "tool_call_update", toolCallId: toolCall.toolCallId, status });
}

const steps = {
  ...STEPS,
  answer: ({ answer, times = 1 }) => say(answer.repeat(times)),
  // Asks leave for a command, and runs it if allowed.
  run: ({ run }) =>
    withLeave({ kind: "execute", title: "Shell", rawInput: { command: run } }, () => spawnSync(run, { shell: true })),
  // Asks leave to write a file, and writes it if allowed.
  edit: ({ edit, content }) =>
    withLeave({ kind: "edit", title: "Write", locations: [{ path: resolve(edit) }] }, () =>
      STEPS.write({ write: edit, content }),
    ),
  // Asks leave for any tool call. If allowed, it makes the file `allowed`.
  ask: ({ ask, allowed = "allowed" }) => withLeave(ask, () => STEPS.write({ write: allowed })),
  update: (step) => update(step.update),
  request: async (step) => say(JSON.stringify(await request(step.request, step.params))),
  // Sets what the prompt is answered with: `{ result }` or `{ error }`.
  reply: ({ reply }) => Object.assign(prompt, { reply }),
};

async function play(text, current) {
  const scripts = (process.env.AGENT_ALWAYS ?? text).split("\n").filter((line) => line.startsWith("[{"));
  if (scripts.length === 0) return say(`Heard: ${text}`);
  for (const step of scripts.flatMap((line) => JSON.parse(line))) {
    if (prompt === current) await steps[Object.keys(step)[0]](step);
  }
}

const METHODS = {
  initialize: () => {
    const agentCapabilities = { loadSession: true, mcpCapabilities: { http: true } };
    return { result: { protocolVersion: 1, agentCapabilities, ...JSON.parse(process.env.AGENT_GREETING ?? "{}") } };
  },
  "session/new": () => {
    sessionId = randomUUID();
    fs.writeFileSync(join(homedir(), `session-${sessionId}`), "");
    const configOptions = ["model", "thought_level"].map((category) => ({ id: `${category}-option`, category }));
    return { result: { sessionId, configOptions } };
  },
  "session/load": async (params) => {
    sessionId = params.sessionId;
    if (!fs.existsSync(join(homedir(), `session-${sessionId}`))) return { error: { code: -32002, message: "Gone" } };
    await update({ sessionUpdate: "tool_call", toolCallId: "old", status: "completed", title: "A replayed call" });
    await say("A replayed answer.");
    return { result: null };
  },
  "session/set_config_option": () => ({ result: { configOptions: [] } }),
  "session/set_mode": () => ({ result: {} }),
  "session/prompt": (params) =>
    new Promise((resolve) => {
      const failure = process.env.AGENT_CANCEL_FAILS && { error: { code: -32603, message: "Aborted" } };
      const cancel = () => resolve(failure || { result: { stopReason: "cancelled" } });
      const current = { cancel, reply: { result: { stopReason: "end_turn" } } };
      prompt = current;
      play(params.prompt.map((block) => block.text).join("\n"), current).then(() => resolve(current.reply));
    }),
  "session/cancel": () => {
    prompt?.cancel();
    prompt = undefined;
  },
};

const input = createInterface({ input: process.stdin }).on("close", () => process.exit());
input.on("line", async (line) => {
  fs.appendFileSync(join(homedir(), "agent-heard.ndjson"), `${line}\n`);
  const { id, method, params, ...reply } = JSON.parse(line);
  if (!method) return waiting.get(id)?.(reply);
  const outcome = await (METHODS[method] ?? (() => ({ error: { code: -32601, message: "No such method" } })))(params);
  if (id !== undefined) await send({ id, ...outcome });
});
