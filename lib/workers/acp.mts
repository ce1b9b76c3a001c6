// The Agent Client Protocol, version 1. Every request of the agent's is answered, and the bridge offers it neither
// files nor terminals. Steering cancels the prompt and sends another, which all agents take and which keeps the history.

import { attempt, Failure, messageOf, refuse } from "../basics/errors.mts";
import { NAME, VERSION } from "../basics/runtime.mts";
import { LONGEST_SECRET } from "../basics/secrets.mts";
import { findFault } from "../basics/shapes.mts";
import { type Data, type Dictionary, isData } from "../basics/values.mts";
import { NEVER, newController } from "../basics/waits.mts";
import { describeCall, leaveForCall, mergeCall, needsNoLeave, type ToolCall } from "./acp-calls.mts";
import { type Backend, modesOf, type Rule } from "./configuration.mts";
import { awaitReply, type Dialect, listIn, type Talk } from "./conversation.mts";
import { applyRules, noteProgress } from "./events.mts";
import { PLAIN_VALUE } from "./invocation.mts";
import type { NamedServer } from "./mcp-servers.mts";
import { textOf, valueAt } from "./templates.mts";

const MOST_NUDGES = 20;
const REMEMBERED_CALLS = 64;
const LONGEST_REMEMBERED = 16 * 1024;
const PING = "ping";
const EXIT_MS = 3000;
/** These follow an entry's own rules, and see the same messages. */
const ACP_RULES: Rule[] = [
  { when: { "params.update.sessionUpdate": "agent_message_chunk" }, answerPart: "{params.update.content.text}" },
  { when: { "params.update.cost.currency": "USD" }, costUsd: "{params.update.cost.amount}" },
  { inputTokens: "{result.usage.inputTokens}", outputTokens: "{result.usage.outputTokens}" },
  {
    match: { jsonrpc: ".", error: "\\b429\\b|[Rr]ate.?limit|[Qq]uota|usage limit" },
    problem: "rate_limited",
    final: true,
  },
  { match: { jsonrpc: ".", error: '"code":(-32000|401)\\b|"401\\b' }, problem: "auth", error: "{error.message}" },
];

type Agent = {
  talk: Talk;
  dialect: Dialect;
  serial: number;
  /** The one request that awaits its reply. */
  onReply?: (reply: Data) => void;
  sessionId?: string;
  /** Aborts when the prompt is cancelled or answered. Until there is one, updates replay the session's past. */
  prompt?: AbortController;
  calls: Map<string, ToolCall>;
  /** Why the agent was refused, if it has neither said nor done anything since. */
  lastRefusal?: string;
  /** What it was last refused. */
  refused?: string;
  answered?: boolean;
};

export const withAcpRules = (backend: Backend): Backend => ({
  cumulative: ["costUsd"],
  steerDelayMs: 1000,
  ...backend,
  events: [...(backend.events ?? []), ...ACP_RULES],
});

export function speakAcp(talk: Talk): Dialect {
  const dialect: Dialect = {
    hear: (message) => hearAgent(agent, message),
    steer: () => cancelPrompt(agent),
    ping: { jsonrpc: "2.0", id: PING, method: `_${NAME}/ping`, params: {} },
    answered: () => agent.answered === true,
  };
  const agent: Agent = { talk, dialect, serial: 0, calls: new Map() };
  converse(agent)
    .catch((error) => {
      if (error instanceof Failure) talk.halt(error);
      else talk.report.error ||= messageOf(error);
    })
    .then(() => {
      agent.answered = true;
      talk.finish();
      setTimeout(talk.halt, EXIT_MS).unref(); // Not every agent exits when its input ends.
    });
  return dialect;
}

function callAgent(agent: Agent, method: string, params: Data): Promise<Data> {
  const reply = new Promise<Data>((resolve, reject) => {
    agent.onReply = ({ result, error }) => {
      if (!error) return resolve(isData(result) ? result : {});
      const details = [valueAt(error, "message"), valueAt(error, "data")].map(textOf).join(" ").trim();
      reject(new Error(`${method}: ${details || textOf(error)}`));
    };
  });
  const session = { sessionId: agent.sessionId };
  agent.talk.send({ jsonrpc: "2.0", id: ++agent.serial, method, params: { ...session, ...params } });
  return method === "session/prompt" ? reply : awaitReply(agent.talk, method, reply);
}

async function converse(agent: Agent): Promise<void> {
  const { talk } = agent;
  await chooseOptions(agent, await openSession(agent));
  // Only now, with the task on its way, is it a session that can be taken up again.
  if (findFault(agent.sessionId, PLAIN_VALUE) === undefined) talk.report.session = agent.sessionId;
  for (let text = talk.task, nudges = 0; text; ) {
    const { stopReason, steered, unheard } = await sendPrompt(agent, text);
    const { lastRefusal } = agent;
    if (stopReason !== "end_turn" && !(stopReason === "cancelled" && (steered || lastRefusal !== undefined))) {
      throw new Error(`It stopped with the reason ${textOf(stopReason) || "missing"}.`);
    }
    if (talk.report.error) return;
    // Some agents end their turn before the model has heard: at a denial, or at once after a cancel or a resume.
    const nudge = lastRefusal ?? (unheard ? "Go on with the task." : "");
    text = talk.takeMessages() || (nudge && nudges++ < MOST_NUDGES ? nudge : "");
  }
}

/** `unheard` says that the agent did nothing, and spent no tokens. */
type PromptEnd = { stopReason: unknown; steered: boolean; unheard: boolean };

async function sendPrompt(agent: Agent, text: string): Promise<PromptEnd> {
  const prompt = newController();
  Object.assign(agent, { prompt, lastRefusal: undefined });
  agent.talk.report.answerIsOld = true;
  const reply = callAgent(agent, "session/prompt", { prompt: [{ type: "text", text }] });
  const { stopReason, usage } = await reply.catch((error): Data => {
    if (!prompt.signal.aborted) throw error;
    return { stopReason: "cancelled" }; // Some agents report the cancel as an error.
  });
  const steered = prompt.signal.aborted;
  const unheard = valueAt(usage, "totalTokens") === 0 && agent.talk.report.answerIsOld && agent.calls.size === 0;
  prompt.abort();
  for (const call of agent.calls.values()) logCall(agent, call);
  agent.calls.clear();
  return { stopReason, steered, unheard };
}

function cancelPrompt({ talk, prompt, sessionId }: Agent): void {
  if (!prompt || prompt.signal.aborted) return;
  talk.send({ jsonrpc: "2.0", method: "session/cancel", params: { sessionId } });
  prompt.abort();
}

async function openSession(agent: Agent): Promise<Data> {
  const { turn, servers } = agent.talk;
  const clientInfo = { name: NAME, version: VERSION };
  const greeting = await callAgent(agent, "initialize", { protocolVersion: 1, clientCapabilities: {}, clientInfo });
  const offers = (path: string): boolean => Boolean(valueAt(greeting, `agentCapabilities.${path}`));
  const lacks = (what: string): never => refuse("unsupported", `${turn.backend} does not offer ${what}.`);
  if (greeting.protocolVersion !== 1) lacks("version 1 of the Agent Client Protocol");
  if (servers.some(({ url }) => url) && !offers("mcpCapabilities.http")) lacks("MCP servers by URL");
  agent.dialect.resumable = offers("loadSession") || offers("sessionCapabilities.resume");
  if (turn.resume && !agent.dialect.resumable) lacks("to resume a session");
  const resume = offers("sessionCapabilities.resume") ? "session/resume" : "session/load";
  const params = { sessionId: turn.session, cwd: turn.cwd, mcpServers: servers.map(describeServer) };
  const session = await callAgent(agent, turn.resume ? resume : "session/new", params);
  const sessionId = turn.session ?? session.sessionId;
  if (typeof sessionId !== "string") throw new Error("session/new gave no session id.");
  agent.sessionId = sessionId;
  return session;
}

function describeServer({ name, command, args, env, url, headers }: NamedServer): Data {
  const pairs = (map: Dictionary = {}): Data[] => Object.entries(map).map(([name, value]) => ({ name, value }));
  return url ? { type: "http", name, url, headers: pairs(headers) } : { name, command, args, env: pairs(env) };
}

/** The model comes first, since the efforts on offer depend on it. */
async function chooseOptions(agent: Agent, session: Data): Promise<void> {
  const { backend, turn } = agent.talk;
  const modeId = modesOf(backend)[turn.mode].sessionMode;
  if (modeId) await callAgent(agent, "session/set_mode", { modeId });
  let options = listIn(session.configOptions);
  for (const [name, category] of [
    ["model", "model"],
    ["effort", "thought_level"],
  ] as const) {
    const value = backend[`${name}Args`] ? undefined : turn[name];
    if (value === undefined) continue;
    const configId = options.find((option) => option.category === category)?.id;
    if (!configId && !(name === "model" && (session.models || backend.sessionOptions)))
      refuse("unsupported", `${turn.backend} offers no choice of ${name} here. Leave ${name} out.`);
    const reply = await (configId
      ? callAgent(agent, "session/set_config_option", { configId, value })
      : callAgent(agent, "session/set_model", { modelId: value }));
    options = [...listIn(reply.configOptions), ...options];
  }
}

function hearAgent(agent: Agent, message: Data): void {
  const { backend, report } = agent.talk;
  const { id, method, params } = message;
  const update = method === "session/update" ? valueAt(params, "update") : undefined;
  if (update && !agent.prompt) return;
  const { answer } = report;
  applyRules(backend, report, message);
  if (report.answer !== answer) agent.lastRefusal = undefined;
  if (isData(update) && /^tool_call(_update)?$/.test(textOf(update.sessionUpdate))) followCall(agent, update);
  if (method !== undefined && id !== undefined) void answerAgent(agent, message);
  const isReply = message.jsonrpc !== undefined || (id !== undefined && ("result" in message || "error" in message));
  if (method !== undefined || !isReply) return;
  if (id === agent.serial) agent.onReply?.(message);
  else if (id !== PING) report.state = "garbled";
}

/** A call is shown at once, and logged when it is under way, by which time its arguments are known. */
function followCall(agent: Agent, fields: Data): void {
  const { report } = agent.talk;
  if (fields.sessionUpdate === "tool_call") {
    agent.lastRefusal = undefined;
    report.answerIsOld = true;
    // An id that is used again must not inherit what the earlier call was.
    if (/completed|failed/.test(agent.calls.get(idOfCall(fields))?.status ?? "")) agent.calls.delete(idOfCall(fields));
  }
  const call = rememberCall(agent, fields);
  noteProgress(report);
  if (call.status !== "pending") logCall(agent, call);
  else agent.talk.show(describeCall(call));
}

const idOfCall = ({ toolCallId }: Data): string => textOf(toolCallId).slice(0, 200);

/** Memory holds only the latest calls, and of a long one only a start that is still too long to show. */
function rememberCall(agent: Agent, fields: Data): ToolCall {
  const { talk, calls } = agent;
  const id = idOfCall(fields);
  const call = mergeCall(talk.backend, calls.get(id), fields);
  const start = attempt(() => JSON.stringify(call, clipText)) ?? "";
  const isLong = start.length > LONGEST_REMEMBERED;
  if (isLong) logCall(agent, JSON.parse(start));
  call.logged ||= isLong;
  calls.set(id, isLong ? { files: [], input: cutCopy(start), logged: true } : call);
  if (calls.size > REMEMBERED_CALLS) calls.delete([...calls.keys()][0]);
  return call;
}

/** A mere slice of a text would keep all of it in memory. */
const cutCopy = (text: string): string => Buffer.from(text.slice(0, LONGEST_SECRET)).toString();
const clipText = (_key: string, value: unknown): unknown =>
  typeof value === "string" ? value.slice(0, LONGEST_REMEMBERED) : value;

function logCall({ talk: { report } }: Agent, call: ToolCall): void {
  const text = !call.logged && describeCall(call);
  if (!text) return;
  report.activities.push(text);
  if (report.problem === "rate_limited") report.problem = undefined;
  call.logged = true;
}

async function answerAgent(agent: Agent, { id, method, params }: Data): Promise<void> {
  const isKnown = method === "session/request_permission";
  const outcome = isKnown
    ? { result: { outcome: await decideCall(agent, params) } }
    : { error: { code: -32601, message: "Method not found" } };
  agent.talk.send({ jsonrpc: "2.0", id, ...outcome });
}

/** `allow_always` is never chosen: the agent would store it, and ask no more. */
async function decideCall(agent: Agent, params: unknown): Promise<Data> {
  const { talk, prompt } = agent;
  const fields = valueAt(params, "toolCall");
  const call = rememberCall(agent, isData(fields) ? fields : {});
  const withdrawn = prompt?.signal ?? NEVER;
  const { logged } = call;
  call.logged = true; // Unless it is allowed, it is not something that the agent did.
  const leave = leaveForCall(call, talk.turn);
  const ruling = needsNoLeave(talk, call) ? undefined : await talk.ask(leave, withdrawn);
  if (withdrawn.aborted) return { outcome: "cancelled" };
  if (ruling?.allowed === false) noteRefusal(agent, leave.text, ruling.reason);
  else call.logged = logged;
  const kind = ruling?.allowed === false ? "reject_once" : "allow_once";
  const option = listIn(valueAt(params, "options")).find((each) => each.kind === kind);
  return option ? { outcome: "selected", optionId: option.optionId } : { outcome: "cancelled" };
}

/** An agent that asks again for what it was just refused is not prompted to go on, or the person would be asked without end. */
function noteRefusal(agent: Agent, text: string, reason: string): void {
  agent.lastRefusal = text === agent.refused ? "" : reason;
  agent.refused = text;
}
