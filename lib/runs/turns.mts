// Starts one worker for a live run, and says honestly how it went: exit status 0 is not enough.

import { oneLine } from "../basics/budget.mts";
import { attempt, Failure } from "../basics/errors.mts";
import { makeFolder, stateFolder, statePath, writeWhole } from "../basics/files.mts";
import { join, MIB, paths } from "../basics/runtime.mts";
import { mapOf, NUMBER, readStored } from "../basics/shapes.mts";
import { digest, unique } from "../basics/values.mts";
import { abortable } from "../basics/waits.mts";
import type { Ending } from "../process-tree/containment.mts";
import type { Command } from "../process-tree/programs.mts";
import { backendCommand, describeExit } from "../process-tree/spawning.mts";
import { COUNTERS } from "../workers/configuration.mts";
import { expectsJson, LONGEST_EVENT, type Report, readEvents, type Usage } from "../workers/events.mts";
import { invocationOf, type Turn } from "../workers/invocation.mts";
import { type Job, keepAnswer, logAction, logOf, markLog, runFor, saveJob, setActivity } from "./job.mts";
import { logSink } from "./logs.mts";
import { fail, type RunRecord, runPath, warn } from "./record.mts";
import { STOPS } from "./recovery.mts";

export const sessionKey = (backend: string, session: string): string => digest(`${backend} ${session}`);

type Launch = { turn: Turn; command: Command; input: string };

/** Gives a turn its folders under `root`, and makes them: an earlier turn may have removed the one that it starts in. */
export async function prepareLaunch({ record, order, stop }: Job, planned: Turn, root: string): Promise<Launch> {
  const { backend, checkout } = order;
  const cwd = join(root, paths.relative(checkout.root, planned.cwd));
  const files = runPath(record.run.runId, "backend");
  if (cwd !== root) makeFolder(cwd);
  if (backend.files) makeFolder(files);
  for (const [name, text] of Object.entries(backend.files ?? {})) writeWhole(join(files, name), text);
  const turn = { ...planned, cwd, files };
  const { args, env, input } = invocationOf(backend, turn);
  const command = await abortable(backendCommand(backend.command, args, cwd, env), stop.signal);
  record.answerIsStdout = !expectsJson(backend.events);
  return { turn, command, input };
}

export async function runWorker(job: Job, { turn, command, input }: Launch): Promise<void> {
  const { record, order } = job;
  const report: Report = { denials: [], usage: {} };
  job.report = report;
  const events = readEvents(order.backend.events ?? [], report);
  const follow = (): void => followReport(job, turn, report);
  const showLastLine = (masked: Buffer): void => {
    const line = report.understood ? "" : masked.subarray(-1000).toString().trim().split("\n").at(-1);
    if (line) setActivity(job, line);
  };
  const sinks = (["stdout", "stderr"] as const).map((name) => {
    return [events[name], logSink(record, logOf(job, name), showLastLine), { write: follow, flush: follow }];
  });
  const readStderr = markLog(job, "stderr", 600);
  const ending = await runFor(job, command, input, sinks, "worker");
  const failure = judge(job, report, ending, readStderr().tail);
  if (failure) fail(record, failure);
  record.run.exitCode = ending.exitCode;
  record.run.signal = ending.signal;
  addUsage(job, turn, report.usage);
  keepReport(record, report);
  keepAnswer(job);
}

function keepReport(record: RunRecord, { denials, overflowed, understood, answer }: Report): void {
  const { run } = record;
  if (denials.length > 0) run.denials = unique([...(run.denials ?? []), ...denials]);
  if (overflowed) warn(record, `Output over ${LONGEST_EVENT / MIB} MiB in one event or answer was skipped.`);
  record.answerIsStdout = answer === undefined && !understood;
}

/** Mirrors the worker's events in the live record, and stops a run that cannot succeed. */
function followReport(job: Job, { backend, session }: Turn, report: Report): void {
  const { record, order, stop } = job;
  if (report.activity !== undefined) setActivity(job, report.activity);
  if (report.activity !== undefined) logAction(job, "did", report.activity);
  report.activity = undefined;
  job.ahead = true;
  if (report.problem === "auth") {
    const remedy = order.backend.signIn ?? "Sign in with the CLI itself.";
    stop.abort(new Failure("auth", `${backend} is not signed in, or its key was refused. ${remedy}`));
  }
  if (report.session && session && report.session !== session) {
    const what = `${backend} began session ${report.session} instead of resuming ${session}, so it was stopped`;
    record.resumable = false;
    stop.abort(new Failure("worker_failed", `${what}. That session may be gone: start a new run.`));
  } else if (report.session && !record.run.sessionId) {
    record.run.sessionId = report.session;
    attempt(() => saveJob(job));
  }
}

function judge({ record, stop }: Job, report: Report, ending: Ending, stderr: string): Failure | undefined {
  const { backend } = record.run;
  const cause: Failure | undefined = stop.signal.reason;
  // A cancel or deadline that comes after the worker ended by itself does not change how it ended.
  if (ending.stopped || (cause && !STOPS.some((status) => status === cause.code))) return cause;
  if (ending.exitCode === 0 && !report.error) return undefined;
  const detail = report.error ? oneLine(report.error, 600) : stderr.trim() || "It gave no reason.";
  if (report.problem === "rate_limited") {
    return new Failure("rate_limited", `${backend} hit a rate limit. Try later, or use another backend. ${detail}`);
  }
  const how = ending.exitCode === 0 ? "reported an error" : describeExit(ending);
  return new Failure("worker_failed", `${backend} ${how}: ${detail}`);
}

/** Some CLIs count from the start of the session, so what they last reported for it is kept, and subtracted. */
function addUsage({ record: { run }, order }: Job, turn: Turn, reported: Usage): void {
  const cumulative = (order.backend.cumulative ?? []).filter((counter) => reported[counter]);
  const key = cumulative.length > 0 && run.sessionId && sessionKey(run.backend, run.sessionId);
  const last = key && turn.resume ? attempt(() => readStored(statePath("sessions", key), mapOf(NUMBER))) : undefined;
  const begunElsewhere = !last && order.turn.resume && !order.previous;
  for (const counter of COUNTERS) {
    const total = reported[counter];
    if (total === undefined || (begunElsewhere && cumulative.includes(counter))) continue;
    const earlier = (cumulative.includes(counter) && last?.[counter]) || 0;
    const sum = (run.usage?.[counter] ?? 0) + (total >= earlier ? total - earlier : total);
    run.usage = { ...run.usage, [counter]: Number(sum.toFixed(8)) };
  }
  if (key) attempt(() => writeWhole(join(stateFolder("sessions"), key), JSON.stringify(reported)));
}
