// A backend's rules turn its output into a report. No output, however long or malformed, makes this throw.

import { oneLine } from "../basics/budget.mts";
import { attempt } from "../basics/errors.mts";
import { splitLines } from "../basics/lines.mts";
import { MIB } from "../basics/runtime.mts";
import type { Sink } from "../basics/secrets.mts";
import { findFault } from "../basics/shapes.mts";
import type { Data } from "../basics/values.mts";
import { type Backend, COUNTERS, type Rule, TEXT_EFFECTS } from "./configuration.mts";
import { PLAIN_VALUE } from "./invocation.mts";
import { render, textOf, valueAt } from "./templates.mts";

export const LONGEST_EVENT = 8 * MIB;
/** A key that is refused once may be renewed by the CLI's next try. */
export const LASTING_REFUSALS = 3;
const RESET = /\b(?:retry in|reset after) \d[\w.]*\w/;
type Usage = Partial<Record<(typeof COUNTERS)[number], number>>;
export type Report = Partial<Record<"answer" | "session" | "error", string>> & {
  /** Those that the run has yet to log. */
  activities: string[];
  denials: string[];
  problem?: Rule["problem"];
  /** The latest words on stderr about when a limit ends, which a CLI's own error may leave out. */
  reset?: string;
  /** How often in a row its key was refused. */
  refusals: number;
  /** Counts that add up, counts that replace the last, and those of single requests that neither covers yet. */
  usage: Record<"added" | "totals" | "interim", Usage>;
  lastInterim?: string;
  /** The model has said or done something. */
  began?: boolean;
  /** It has given its result, or a message of its was lost, and it has done nothing since. */
  state?: "done" | "garbled";
  /** Since when its stdout has been closed, or has held only plain text. */
  muteSince?: number;
  /** The next part of an answer begins a new one. */
  answerIsOld?: boolean;
  /** An answer that comes in parts is `joined` and then `latest`. `start` is about its first MiB. */
  parts?: { joined: string; latest: string; start: string } | "full";
  /** Some line was a JSON event. If none was, stdout is the answer. */
  understood?: boolean;
  overflowed?: boolean;
};

export function newReport(): Report {
  return { activities: [], denials: [], refusals: 0, usage: { added: {}, totals: {}, interim: {} } };
}

export function applyRules({ events = [], cumulative }: Backend, report: Report, event: Data): void {
  for (const rule of events) {
    const list = rule.each ? valueAt(event, rule.each) : undefined;
    const items = rule.each ? (Array.isArray(list) ? list : []).map((each) => ({ ...event, each })) : [event];
    const matching = items.filter((item) => meetsRule(rule, item));
    for (const item of matching) applyRule(report, rule, item, cumulative);
    if (rule.final && matching.length > 0) return;
  }
}

function meetsRule({ when, match }: Rule, event: Data): boolean {
  for (const path in when) if (valueAt(event, path) !== when[path]) return false;
  for (const path in match) if (!RegExp(match[path]).test(textOf(valueAt(event, path)))) return false;
  return true;
}

function applyRule(report: Report, rule: Rule, event: Data, cumulative: string[] = []): void {
  const [session, answer, part, activity, error, denial] = TEXT_EFFECTS.map((effect) => render(rule[effect], event));
  if (session && !findFault(session, PLAIN_VALUE)) report.session = session;
  if (answer !== undefined) Object.assign(report, { answer, parts: undefined });
  if (part) addToAnswer(report, part);
  if (activity !== undefined) report.activities.push(activity);
  if (activity !== undefined && report.refusals < LASTING_REFUSALS) report.problem = undefined;
  if ((answer || part || activity) && !rule.retrying) noteProgress(report);
  if (error !== undefined) report.error = error;
  if (denial !== undefined && report.denials.length < 500) report.denials.push(oneLine(denial));
  if (rule.problem === "auth") report.refusals += rule.retrying ? 1 : LASTING_REFUSALS;
  if (rule.problem && report.problem !== "auth") report.problem = rule.problem;
  if (rule.done !== undefined || (error && !rule.retrying)) report.state = rule.done === false ? undefined : "done";
  countUsage(report, rule, event, cumulative);
}

export function noteProgress(report: Report): void {
  report.began = true;
  report.state = undefined;
  if (report.refusals >= LASTING_REFUSALS) return;
  report.refusals = 0;
  if (report.problem === "auth") report.problem = undefined;
}

/** Of an answer that outgrows the limit only the start is kept, since storing all of it would take several copies. */
function addToAnswer(report: Report, part: string): void {
  if (report.answerIsOld) Object.assign(report, { answer: "", answerIsOld: false, parts: undefined });
  report.parts ??= { joined: "", latest: report.answer ?? "", start: "" };
  const { parts, answer = "" } = report;
  if (parts === "full") return;
  parts.latest += part;
  // V8 keeps a sum of texts as a chain of them, which for short ones is many times their size. A copy is one text.
  if (parts.latest.length > MIB / 64) {
    parts.joined += part.length > MIB / 64 ? parts.latest : JSON.parse(JSON.stringify(parts.latest));
    parts.latest = "";
  }
  report.answer = parts.joined + parts.latest;
  if (answer.length < MIB) parts.start = report.answer;
  else if (answer.length > LONGEST_EVENT)
    Object.assign(report, { answer: parts.start, parts: "full", overflowed: true });
}

function countUsage(report: Report, rule: Rule, event: Data, cumulative: string[]): void {
  const { usage } = report;
  if (rule.interim) {
    const request = render(rule.interim, event);
    if (request === report.lastInterim) return;
    report.lastInterim = request;
  }
  for (const counter of COUNTERS) {
    const terms = render(rule[counter], event)?.split(/(?<!e)\+/);
    if (!terms) continue;
    const kind = rule.interim ? "interim" : rule.total || cumulative.includes(counter) ? "totals" : "added";
    const amounts = terms.map(Number).filter((amount) => amount >= 0 && amount < 1e15);
    const earlier = kind === "totals" ? 0 : (usage[kind][counter] ?? 0);
    usage[kind][counter] = amounts.reduce((sum, amount) => sum + amount, earlier);
    if (kind !== "interim") usage.interim[counter] = undefined;
  }
}

export const expectsJson = ({ protocol, events = [] }: Backend): boolean =>
  protocol !== undefined || events.some((rule) => !rule.match?.stderr);

/** Gives each JSON event to `hear`. What looks like one and cannot be read is given as `undefined`. */
export function readEvents(
  backend: Backend,
  report: Report,
  hear: (event: Data | undefined) => void,
): { stdout: Sink; stderr: Sink } {
  const onJson = (line: string | null): void => {
    const text = line?.trim() ?? "";
    const opens = /^\{\s*"/.test(text);
    // A parse that throws costs many times what this test does.
    const event = opens && text.endsWith("}") ? attempt(() => JSON.parse(text)) : undefined;
    if (line === null) report.overflowed = true;
    if (event) report.understood = true;
    if (event) report.muteSince = undefined;
    else if (text && backend.protocol) report.muteSince ??= Date.now();
    if (opens || line === null || (backend.protocol && /"(jsonrpc|type)" ?:/.test(text))) hear(event);
    else if (readsText) applyRules(backend, report, { stdout: text });
  };
  const readsJson = expectsJson(backend);
  const readsText = backend.events?.some((rule) => rule.match?.stdout) ?? false;
  const readsAll = readsText || backend.protocol !== undefined; // Noise with no line break may hide a message.
  // A brace, or the white space or byte-order mark before one.
  const mayBeJson = (first: number): boolean => readsAll || (readsJson && [0x7b, 0x20, 0x09, 0xef].includes(first));
  const onText = (line: string | null): void => {
    if (line) applyRules(backend, report, { stderr: line });
    report.reset = line?.match(RESET)?.[0] ?? report.reset;
  };
  return {
    stdout: splitLines(LONGEST_EVENT, onJson, mayBeJson),
    stderr: splitLines(64 * 1024, onText, () => backend.events !== undefined),
  };
}
