// A backend's rules turn its output into a report. No output, however long or malformed, makes this throw.

import { oneLine } from "../basics/budget.mts";
import { attempt } from "../basics/errors.mts";
import { splitLines } from "../basics/lines.mts";
import { MIB } from "../basics/runtime.mts";
import type { Sink } from "../basics/secrets.mts";
import { findFault } from "../basics/shapes.mts";
import { type Data, isData } from "../basics/values.mts";
import { type COUNTERS, EFFECTS, type Effect, type Rule } from "./configuration.mts";
import { PLAIN_VALUE } from "./invocation.mts";

export const LONGEST_EVENT = 8 * MIB;
export type Usage = Partial<Record<(typeof COUNTERS)[number], number>>;
export type Report = Partial<Record<"answer" | "session" | "activity" | "error", string>> & {
  problem?: Rule["problem"];
  denials: string[];
  usage: Usage;
  /** Some line was a JSON event. If none was, stdout is the answer. */
  understood?: boolean;
  overflowed?: boolean;
};

const valueAt = (event: Data, path: string): unknown =>
  path.split(".").reduce<unknown>((value, key) => (value instanceof Object ? (value as Data)[key] : undefined), event);
export const textOf = (value: unknown): string =>
  typeof value === "string" ? value : (attempt(() => JSON.stringify(value)) ?? "");

/** Fills in `{path|other}`. Undefined when the template has paths and the event has none of them. */
function render(template: string, event: Data): string | undefined {
  let found: boolean | undefined;
  const text = template.replace(/\{([\w.|-]+)\}/g, (_all, choices: string) => {
    const value = choices.split("|").reduce<unknown>((first, path) => first ?? valueAt(event, path), undefined);
    found ||= value !== undefined && value !== null;
    return textOf(value ?? "");
  });
  return found === false ? undefined : text;
}

function applyRule(report: Report, rule: Rule, event: Data): void {
  const { when = {}, match = {} } = rule;
  if (!Object.keys(when).every((path) => valueAt(event, path) === when[path])) return;
  if (!Object.keys(match).every((path) => RegExp(match[path]).test(textOf(valueAt(event, path))))) return;
  for (const effect of EFFECTS) {
    const text = rule[effect] === undefined ? undefined : render(rule[effect], event);
    if (text !== undefined) applyEffect(report, effect, text);
  }
  if (rule.problem && report.problem !== "auth") report.problem = rule.problem;
}

function applyEffect(report: Report, effect: Effect, text: string): void {
  if (effect === "answer" || effect === "activity" || effect === "error") {
    report[effect] = text;
    if (effect === "activity" && report.problem === "rate_limited") report.problem = undefined;
  } else if (effect === "session") {
    if (!findFault(text, PLAIN_VALUE)) report.session = text;
  } else if (effect === "answerPart") {
    if ((report.answer ?? "").length > LONGEST_EVENT) report.overflowed = true;
    else report.answer = (report.answer ?? "") + text;
  } else if (effect === "denial") {
    if (report.denials.length < 500) report.denials.push(oneLine(text));
  } else {
    const terms = text.split(/(?<!e)\+/).map(Number);
    const amounts = terms.filter((amount) => amount >= 0 && amount < 1e15);
    report.usage[effect] = amounts.reduce((sum, amount) => sum + amount, report.usage[effect] ?? 0);
  }
}

export const expectsJson = (rules: Rule[] = []): boolean => rules.some((rule) => !rule.match?.stderr);

export function readEvents(rules: Rule[], report: Report): { stdout: Sink; stderr: Sink } {
  const apply = (event: Data): void => {
    for (const rule of rules) {
      const list = rule.each && valueAt(event, rule.each);
      if (!rule.each) applyRule(report, rule, event);
      else if (Array.isArray(list)) for (const each of list) applyRule(report, rule, { ...event, each });
    }
  };
  const onJson = (line: string | null): void => {
    const text = line?.trim() ?? "";
    // A parse that throws costs many times what this test does.
    const event = /^\{\s*"/.test(text) && text.endsWith("}") && attempt(() => JSON.parse(text));
    if (line === null) report.overflowed = true;
    if (!isData(event)) return;
    report.understood = true;
    apply(event);
  };
  const readsJson = expectsJson(rules);
  // A brace, or the white space or byte-order mark before one.
  const mayBeJson = (first: number): boolean => readsJson && [0x7b, 0x20, 0x09, 0xef].includes(first);
  const onText = (line: string | null): void => void (line && apply({ stderr: line }));
  return {
    stdout: splitLines(LONGEST_EVENT, onJson, mayBeJson),
    stderr: splitLines(64 * 1024, onText, () => rules.length > 0),
  };
}
