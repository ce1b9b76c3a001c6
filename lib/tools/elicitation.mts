// A host puts a question to the person as a form. Only an accepted form, with a known answer to a question that is
// still open, allows anything. Nothing that the calling model writes comes this way.

import { attempt } from "../basics/errors.mts";
import { findFault, having, NUMBER, TEXT, type TypeOf } from "../basics/shapes.mts";
import { type Data, isData } from "../basics/values.mts";
import { isInsideWorker } from "../process-tree/process-table.mts";
import { ANSWERS, ANSWERS_MEAN, answerQuestion, type Question, untilClosed } from "../runs/answers.mts";
import { showPlainly } from "../workers/permissions.mts";

/** Codex and Copilot fail a call at its tenth question. The call ends before that, and the next one asks on. */
const MOST_ROUNDS = 8;
const ROUND = having({ count: NUMBER, began: NUMBER }, { runId: TEXT });

/** What a call of the modern era carries from one question to the next, since it is sent anew with each answer. */
type Round = TypeOf<typeof ROUND>;

/** The text of each question that a legacy host is showing, by its key. */
const pushed = new Map<string, string>();

/** An empty declaration means forms. A worker's own CLI may be a host, but has no person behind it. */
export function showsForms(capabilities: unknown): boolean {
  const declared = isData(capabilities) && capabilities.elicitation;
  return isData(declared) && ("form" in declared || !("url" in declared)) && !isInsideWorker();
}

/** Claude Code cuts each line of a message at the screen's edge, so the field's description has the text too. */
function formOf({ heading, leave }: Question): Data {
  const text = showPlainly(leave.text);
  const decision = { type: "string", description: text, enum: ANSWERS };
  const requestedSchema = { type: "object", properties: { decision }, required: ["decision"] };
  const message = `${text}\n${heading}.\n${ANSWERS_MEAN}`;
  return { method: "elicitation/create", params: { mode: "form", message, requestedSchema } };
}

export const inputRequestsOf = (question: Question): Data => ({ [question.key]: formOf(question) });

/** `responses` has the host's replies by their questions' keys. */
export function takeResponses(responses: unknown): void {
  for (const [key, response] of Object.entries(isData(responses) ? responses : {})) {
    const decision =
      isData(response) && response.action === "accept" && isData(response.content) && response.content.decision;
    pushed.delete(key);
    answerQuestion(key, ANSWERS.find((answer) => answer === decision) ?? "declined");
  }
}

/** In the legacy era a question is a request of the server's. It outlasts the call, and is withdrawn when it closes. */
export function pushQuestion(question: Question, send: (message: Data) => void): void {
  const { key, leave } = question;
  if ([...pushed.values()].includes(leave.text)) return; // One "always" may answer for several runs.
  pushed.set(key, leave.text);
  send({ jsonrpc: "2.0", id: key, ...formOf(question) });
  void untilClosed(key).then(() => {
    if (pushed.delete(key)) send({ jsonrpc: "2.0", method: "notifications/cancelled", params: { requestId: key } });
  });
}

/** Undefined for a state that this server did not give. */
export function readRound(requestState: unknown): Round | undefined {
  if (requestState === undefined) return { count: 0, began: Date.now() };
  const round = attempt(() => JSON.parse(requestState as string));
  return findFault(round, ROUND) ? undefined : round;
}

export function nextRound({ count, began }: Round, [question]: Question[], runId: unknown): Data | undefined {
  if (!question || count >= MOST_ROUNDS) return undefined;
  const requestState = JSON.stringify({ count: count + 1, began, runId });
  return { resultType: "input_required", inputRequests: inputRequestsOf(question), requestState };
}
