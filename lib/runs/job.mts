// A live run's record is kept in memory and stored often enough for any other server to follow it.

import { oneLine, RESULT_BYTES } from "../basics/budget.mts";
import { attempt, succeeds } from "../basics/errors.mts";
import { realPath, writeWhole } from "../basics/files.mts";
import { mask, type Sink } from "../basics/secrets.mts";
import { type Ending, type Role, runContained } from "../process-tree/containment.mts";
import type { Command } from "../process-tree/programs.mts";
import type { Input } from "../process-tree/spawning.mts";
import type { Report } from "../workers/events.mts";
import { plainLine } from "../workers/permissions.mts";
import { commandInCopy } from "./copy-paths.mts";
import { appendToLog, type Log, tailOf } from "./logs.mts";
import type { Order } from "./order.mts";
import { type RunRecord, runPath, saveRecord, warn } from "./record.mts";
import { noteSurvivors } from "./recovery.mts";

const LONGEST_ACTION = 2000;
const LONGEST_LIVE_ANSWER = 256 * 1024;

/** A live run of this server. */
export type Job = {
  record: RunRecord;
  order: Order;
  /** One signal carries the deadline, a cancel and shutdown. */
  stop: AbortController;
  logs: Record<string, Log>;
  report?: Report;
  /** The report's answer when it was last stored. */
  storedAnswer?: string;
  /** The record in memory is ahead of the one on disk. */
  ahead?: boolean;
  /** Its own workers changed a file or a ref. */
  changed?: boolean;
  /** Resolve once processes that outlived a KILL are gone. */
  lingering: Promise<void>[];
  done?: Promise<void>;
};

/** A task's first paragraph, as Git takes a subject from a message. A long one is cut between words. */
export function titleOf(task: string): string {
  const [opening] = task.trim().split(/\n\s*\n/, 1);
  const title = oneLine(opening, 80);
  return title === oneLine(opening) ? title : `${oneLine(opening, 77).replace(/ \S{0,20}$/, "")}...`;
}

export function setActivity(job: Job, text: string): void {
  job.record.activity = { text: oneLine(text), at: Date.now() };
  job.ahead = true;
}

export function saveJob(job: Job): void {
  // Storing a long answer again and again as it grows would take many times its size in memory.
  if ((job.report?.answer?.length ?? 0) < LONGEST_LIVE_ANSWER) keepAnswer(job);
  saveRecord(job.record);
  job.ahead = false;
}

export function keepAnswer(job: Job): void {
  const { record, report: { answer } = {} } = job;
  if (answer === undefined || answer === job.storedAnswer) return;
  const masked = mask(answer);
  job.storedAnswer = answer;
  record.answerIsStdout = false;
  record.run.answer = masked.slice(0, 2 * RESULT_BYTES);
  const stored = succeeds(() => writeWhole(runPath(record.run.runId, "answer"), masked));
  if (!stored) warn(record, "The whole answer was not stored.");
}

export function logOf({ logs, record }: Job, name: string): Log {
  logs[name] ??= { path: runPath(record.run.runId, name), size: 0, cursor: 0 };
  return logs[name];
}

/** Adds a line to the part `actions`: the time since the run began, a word such as "did", "asked" or "told", and text. */
export function logAction(job: Job, kind: string, text: string): void {
  const seconds = ((Date.now() - job.record.createdAt) / 1000).toFixed(1);
  const line = Buffer.from(`${seconds}s\t${kind}\t${plainLine(text, LONGEST_ACTION)}\n`);
  attempt(() => appendToLog(logOf(job, "actions"), line));
}

/** Returns a way to read the last `most` bytes of whatever a log gains from now on. */
export function markLog(job: Job, name: string, most: number): () => { tail: string; cut: boolean } {
  const log = logOf(job, name);
  const mark = log.size;
  return () => ({ tail: tailOf(job.record, name, Math.min(log.size - mark, most)).text, cut: log.size - mark > most });
}

/** Runs a command contained. `sinks` has a list for stdout and one for stderr. */
export async function runFor(
  job: Job,
  command: Command,
  input: Input,
  sinks: Sink[][],
  role?: Role,
  signal = job.stop.signal,
): Promise<Ending> {
  const { record } = job;
  const [stdout, stderr] = sinks.map((list) => (chunk: Buffer) => {
    for (const sink of list) sink.write(chunk);
  });
  const folder = record.copy ? realPath(record.copy.root) : record.checkout.root;
  const purpose = { role, folder, isolated: record.copy !== undefined };
  const ending = await runContained(commandInCopy(job, command), { input, stdout, stderr }, signal, purpose);
  for (const sink of sinks.flat()) sink.flush();
  record.run.strayProcesses += ending.strays;
  if (ending.weakened) record.run.containment = "sweep";
  if (ending.survivors.length > 0) job.lingering.push(ending.gone);
  noteSurvivors(record, ending);
  return ending;
}
