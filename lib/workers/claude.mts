// Claude Code's stream-json dialect. Its input stays open for as long as it could ask for something, and every request
// of its own is answered.

import { oneLine } from "../basics/budget.mts";
import { asFailure, refuse } from "../basics/errors.mts";
import { crypto } from "../basics/runtime.mts";
import { type Data, isData } from "../basics/values.mts";
import { newController } from "../basics/waits.mts";
import { awaitReply, type Dialect, listIn, SETUP_MS, type Talk } from "./conversation.mts";
import { applyRules, type Report } from "./events.mts";
import type { Leave } from "./permissions.mts";
import { textOf, valueAt } from "./templates.mts";

type Claude = {
  talk: Talk;
  /** The steering messages that no result has covered yet. */
  unanswered: Set<unknown>;
  /** The work that it has left running, whose end makes it speak again. */
  background: Data[];
  questions: Map<unknown, AbortController>;
  /** The tool calls that were put to the run, which has recorded their denial. */
  asked: Set<unknown>;
  onReply?: (response: Data) => void;
  began?: boolean;
  answered?: boolean;
};

export function speakClaude(talk: Talk): Dialect {
  const claude: Claude = { talk, unanswered: new Set(), background: [], questions: new Map(), asked: new Set() };
  beginClaude(claude).catch((error) => talk.halt(asFailure(error)));
  return {
    hear: (message) => hearClaude(claude, message),
    steer() {
      const messages = claude.began && talk.takeMessages();
      if (messages) claude.unanswered.add(tellClaude(claude, messages));
    },
    ping: { type: "control_request", request_id: "ping", request: { subtype: "mcp_status" } },
    answered: () => claude.answered === true,
  };
}

async function beginClaude(claude: Claude): Promise<void> {
  const { talk } = claude;
  if (talk.servers.length > 0) {
    const entries = talk.servers.map(({ name, ...server }) => [
      name,
      { type: server.url ? "http" : "stdio", ...server },
    ]);
    const request = { subtype: "mcp_set_servers", servers: Object.fromEntries(entries) };
    const reply = new Promise<Data>((resolve) => Object.assign(claude, { onReply: resolve }));
    talk.send({ type: "control_request", request_id: "servers", request });
    const response = await awaitReply(talk, request.subtype, reply);
    const faults = textOf(response.error ?? valueAt(response, "response.errors") ?? {});
    if (faults !== "{}")
      refuse("worker_failed", `${talk.turn.backend} could not start an MCP server: ${oneLine(faults, 600)}`);
  }
  tellClaude(claude, talk.task);
  claude.began = true;
  // A script that stands in for Claude may say nothing until its input ends.
  setTimeout(() => talk.report.understood || talk.finish(), SETUP_MS).unref();
}

function tellClaude(claude: Claude, content: string): string {
  const uuid = crypto().randomUUID();
  claude.answered = false;
  claude.talk.report.state = undefined;
  claude.talk.send({ type: "user", uuid, message: { role: "user", content } });
  return uuid;
}

function hearClaude(claude: Claude, message: Data): void {
  const { backend, report } = claude.talk;
  if (message.type === "result") hearResult(claude, message);
  else applyRules(backend, report, message);
  if (message.subtype === "background_tasks_changed") claude.background = listIn(message.tasks);
  if (message.subtype === "background_tasks_changed" && claude.answered) report.state = stateAfterResult(claude);
  if (message.type === "control_request") void answerClaude(claude, message);
  if (message.type === "control_cancel_request") claude.questions.get(message.request_id)?.abort();
  if (message.type === "control_response" && isData(message.response)) claude.onReply?.(message.response);
}

/** A command that it left running may never end, but a subagent is still its work. */
const stateAfterResult = ({ background }: Claude): Report["state"] =>
  background.some((task) => /agent|workflow/.test(textOf(task.task_type))) ? undefined : "done";

function hearResult(claude: Claude, result: Data): void {
  const { talk, unanswered, asked } = claude;
  const denials = listIn(result.permission_denials).filter((denial) => !asked.has(denial.tool_use_id));
  applyRules(talk.backend, talk.report, { ...result, permission_denials: denials });
  // A release that does not say which messages it read still reads the rest once its input is closed.
  const covered = Array.isArray(result.user_message_uuids) ? result.user_message_uuids : [...unanswered];
  for (const uuid of covered) unanswered.delete(uuid);
  claude.answered = unanswered.size === 0;
  talk.report.state = stateAfterResult(claude);
  if (claude.answered && claude.background.length === 0) talk.finish();
}

async function answerClaude({ talk, questions, asked }: Claude, { request_id, request }: Data): Promise<void> {
  const respond = (outcome: Data): void =>
    talk.send({ type: "control_response", response: { request_id, ...outcome } });
  if (!isData(request) || request.subtype !== "can_use_tool" || !isData(request.input)) {
    return respond({ subtype: "error", error: "This request is not supported." });
  }
  const { tool_name: tool, input } = request;
  const question = newController();
  questions.set(request_id, question);
  const { allowed, reason } = await talk.ask(leaveForClaude(textOf(tool), input), question.signal);
  questions.delete(request_id);
  if (!allowed && asked.size < 10_000) asked.add(request.tool_use_id);
  const response = allowed ? { behavior: "allow", updatedInput: input } : { behavior: "deny", message: reason };
  respond({ subtype: "success", response });
}

function leaveForClaude(tool: string, input: Data): Leave {
  const isShell = tool === "Bash" || tool === "PowerShell";
  if (isShell && typeof input.command === "string") return { kind: "command", text: input.command };
  const isFileTool = /^(Read|Write|Edit|MultiEdit)$/.test(tool);
  return { kind: "other", text: `${tool} ${textOf((isFileTool && input.file_path) || input)}` };
}
