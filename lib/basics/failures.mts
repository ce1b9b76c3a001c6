// A failed command's output is cut to the lines that report failures, wherever they are, and then its end.
// Cutting the result again, to a smaller size, still keeps the most telling of them.

import { cutText, keepEnd, sizeOf } from "./budget.mts";
import { require } from "./runtime.mts";

const GAP = "[...]";
const LONGEST_FAILURE_LINE = 400;
/** Most runners explain a failure below its verdict. Go and tape say a part of it above. */
const LINES_AFTER = { step: 1, most: 14, cost: 1 };
const LINES_BEFORE = { step: -1, most: 3, cost: 3 };
/** A line's start, or the end of the label that a monorepo's runner puts there. */
const LINE_START = String.raw`(?:^|[:|\]] )[ \t]{0,40}`;
/** A runner's own word that a test failed: TAP; node:test, Jest, Vitest and Mocha; pytest, Cargo and Go; and many. */
const VERDICT = [
  String.raw`${LINE_START}not ok\b(?!.{0,300}# [A-Z]{4}\b)`, // With a directive, TAP expected the failure.
  String.raw`${LINE_START}(?:[\u2716\u2715\u2717\u00d7]|\u25cf(?! Console$)|\d+\)) \S`, // A cross, a dot or a number.
  String.raw`${LINE_START}(?:E {3}|___ \S|---- \S|panic: )|^_{4,} \S`,
  String.raw`(?<![\w-])FAIL(?:ED|URE)?(?![\w-])`,
].join("|");
/** A compiler's or a linter's word, or a crash. Passing tests log such lines too, so they come second. */
const COMPLAINT = String.raw`(?:error|exception|\bfail(?:ed|ure)?|\bfatal|\bpanicked)\b|^Traceback|:\d+:\d+: `;
/** A line about another test, whose name may well hold "error", or a gap. */
const PASSING = String.raw`${LINE_START}(?:ok\b|[\u2714\u2713\u221a] |(?:--- )?PASS|=== RUN|# Subtest)|\bPASSED\b| \.\.\. ok$|^\[\.\.\.\]$`;
/** Blank lines, and the stack frames of a runtime or a dependency. */
const FILLER = /^\s*$|^\s+(at |\w\S* \().*(node:internal\/|node_modules[\\/]|\/rustc\/)|^\s+\d+: .*::/;

/** At most `bytes` of `output`, as JSON. The failures get up to two thirds, and the end gets the rest. */
export function keepFailures(output: string, bytes: number): string {
  if (cutText(output, bytes) === output) return output;
  const text: string = require("node:util").stripVTControlCharacters(output);
  const before = (end: string, room: number): string => pickFailures(text.slice(0, text.length - end.length), room);
  const failures = before(lastLines(text, bytes / 3), (bytes * 2) / 3);
  const end = lastLines(text, bytes - sizeOf(failures));
  return (failures && before(end, sizeOf(failures))) + end;
}

function lastLines(text: string, bytes: number): string {
  const end = keepEnd(text, Math.floor(bytes));
  return end === text ? end : end.replace(/^.{0,300}\n(?=.)/, "");
}

/** The best of the lines that fit, in their order, with a mark at each gap. */
function pickFailures(text: string, bytes: number): string {
  // A flood of output seldom holds any, and one search of the whole is far cheaper than one of each line.
  if (!RegExp(`${VERDICT}|${COMPLAINT}`, "im").test(text)) return "";
  const starts = text.split(/\r?\n/).map((line) => cutText(line, LONGEST_FAILURE_LINE));
  const lines = starts.filter((line) => !FILLER.test(line));
  const picked = new Map<number, string>();
  let room = bytes - 2;
  for (const at of rankLines(lines)) {
    const line = lines[at];
    const newGaps = 1 - Number(picked.has(at - 1)) - Number(picked.has(at + 1));
    room -= sizeOf(line) + newGaps * sizeOf(GAP);
    if (room < 0) break;
    picked.set(at, line);
  }
  const inOrder = [...picked].sort(([a], [b]) => a - b);
  return inOrder.map(([at, line]) => (picked.has(at + 1) ? `${line}\n` : `${line}\n${GAP}\n`)).join("");
}

/** Line numbers, best first. Many failures are named, and the first few are shown with more and more around them. */
function rankLines(lines: string[]): number[] {
  const [ranks, passing] = [new Map<number, number>(), RegExp(PASSING)];
  const isUseful = (at: number): boolean => lines[at] !== undefined && !passing.test(lines[at]);
  const rankFrom = (start: number, rank: number, { step, most, cost }: typeof LINES_AFTER): void => {
    for (let distance = 0, at = start; distance <= most && isUseful(at); distance++, at += step) {
      ranks.set(at, Math.min(ranks.get(at) ?? Infinity, rank + distance * cost));
    }
  };
  let rank = 0;
  for (const pattern of [RegExp(VERDICT), RegExp(COMPLAINT, "i")]) {
    for (const at of lines.keys()) {
      if (!pattern.test(lines[at]) || !isUseful(at)) continue;
      for (const side of [LINES_AFTER, LINES_BEFORE]) rankFrom(at, rank, side);
      rank += 0.25;
    }
    rank += LINES_AFTER.most;
  }
  return [...ranks].sort(([, a], [, b]) => a - b).map(([at]) => at);
}
