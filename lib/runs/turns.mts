// Starts one worker for a live run, and says honestly how it went: exit status 0 is not enough.

import type { Duplex, Readable } from "node:stream";
import { oneLine, toJson } from "../basics/budget.mts";
import { attempt, Failure } from "../basics/errors.mts";
import { makeFolder, writeWhole } from "../basics/files.mts";
import { join, MIB, require } from "../basics/runtime.mts";
import { maskPieces, type Sink } from "../basics/secrets.mts";
import { type Data, unique } from "../basics/values.mts";
import { abortable, newController } from "../basics/waits.mts";
import type { Ending } from "../process-tree/containment.mts";
import type { Command } from "../process-tree/programs.mts";
import { describeExit } from "../process-tree/spawning.mts";
import { speakAcp, withAcpRules } from "../workers/acp.mts";
import { speakClaude } from "../workers/claude.mts";
import { type Backend, namesSession } from "../workers/configuration.mts";
import type { Dialect, Talk } from "../workers/conversation.mts";
import {
  applyRules,
  expectsJson,
  LASTING_REFUSALS,
  LONGEST_EVENT,
  newReport,
  type Report,
  readEvents,
} from "../workers/events.mts";
import { commandOf, type Invocation, invocationOf, type Turn } from "../workers/invocation.mts";
import { deliverServers, type NamedServer } from "../workers/mcp-servers.mts";
import { intoCopy } from "./copy-paths.mts";
import { type Job, keepAnswer, logAction, logOf, markLog, runFor, saveJob, setActivity } from "./job.mts";
import { logSink } from "./logs.mts";
import { workerFolder } from "./order.mts";
import { askLeave } from "./questions.mts";
import { fail, runPath, warn } from "./record.mts";
import { STOPS } from "./recovery.mts";
import { abandonMessages, forgetTaken, hasMessages, takeFromInbox } from "./steering.mts";
import { addUsage } from "./usage.mts";

const WORKER_WATCH_MS = 20;
const SILENCE_MS = 30_000;
const UNHEEDED_CANCEL_MS = 10_000;
const MOST_OPEN_QUESTIONS = 64;
const MOST_UNREAD_BYTES = 16 * MIB;
const LONGEST_ACTIONS = 4 * MIB;
const DIALECTS = { acp: speakAcp, claude: speakClaude };

type Launch = Pick<Invocation, "task" | "input" | "newSession"> & {
  turn: Turn & { root: string };
  command: Command;
  servers: NamedServer[];
};

/** A worker while its tree lives. */
type Worker = {
  job: Job;
  turn: Turn;
  backend: Backend;
  report: Report;
  dialect?: Dialect;
  /** Ends this tree and not the run. Its reason is a failure, or says why there is none. */
  halt: AbortController;
  send?: Talk["send"];
  pingedAt?: number;
  openQuestions: number;
  heardAt: number;
  /** When it named its session, or was last given steering messages. */
  toldAt?: number;
  /** Since when steering messages have been waiting for it. */
  urgedAt?: number;
};

/** Gives a turn its folders under `root`, and makes them: an earlier turn may have removed the one that it starts in. */
export async function prepareLaunch(job: Job, planned: Turn, root: string): Promise<Launch> {
  const { record, order, stop } = job;
  const { backend } = order;
  const cwd = workerFolder(order, root);
  const folder = runPath(record.run.runId, "backend");
  if (cwd !== root) makeFolder(cwd);
  const task = [planned.task, takeMessages(job)].filter(Boolean).join("\n\n");
  const turn = { ...planned, task, cwd, root, files: folder };
  const delivery = deliverServers(backend, order.servers, folder);
  const invocation = invocationOf(backend, turn, delivery.args);
  const files = Object.entries({ ...invocation.files, ...delivery.files });
  if (files.length > 0 || invocation.args.includes(folder)) makeFolder(folder);
  for (const [name, text] of files) writeWhole(join(folder, name), text);
  const env = { ...invocation.env, ...delivery.env };
  const command = await abortable(commandOf(backend, invocation.args, cwd, env), stop.signal);
  record.answerIsStdout = !expectsJson(backend);
  return { ...invocation, turn, command, servers: delivery.told };
}

/** The turn that takes up the run's session. With no task, it brings only the steering messages. */
export const nextTurn = ({ record, order }: Job, task = ""): Turn => ({
  ...order.turn,
  task,
  resume: true,
  session: record.run.sessionId,
});

export const canTakeTurn = ({ record, order }: Job): boolean =>
  record.resumable && (record.run.sessionId !== undefined || !namesSession(order.backend));

function takeMessages(job: Job): string {
  const messages = takeFromInbox(job.record);
  for (const message of messages) logAction(job, "told", message);
  // A backend that takes no brief may be a shell. Any would read a leading dash in its arguments as an option.
  const isLedIn = messages.length > 0 && (job.order.backend.brief || messages[0].startsWith("-"));
  const leadIn = isLedIn ? ["While you work on the task, the caller adds:"] : [];
  return intoCopy(job, [...leadIn, ...messages].join("\n\n"));
}

/** Runs the worker, and resumes it for as long as steering messages are waiting. */
export async function runWorker(job: Job, first: Launch): Promise<void> {
  const { record, stop } = job;
  for (let launch = first; ; launch = await prepareLaunch(job, nextTurn(job), first.turn.root)) {
    await runTurn(job, launch);
    if (!canTakeTurn(job)) abandonMessages(record);
    if (record.run.code || !hasMessages(record)) return;
    stop.signal.throwIfAborted();
  }
}

async function runTurn(job: Job, launch: Launch): Promise<void> {
  const { record, order, stop } = job;
  const backend = order.backend.protocol === "acp" ? withAcpRules(order.backend) : order.backend;
  const [report, halt] = [{ ...newReport(), session: launch.newSession }, newController()];
  const worker: Worker = { job, turn: launch.turn, backend, report, halt, openQuestions: 0, heardAt: Date.now() };
  job.report = report;
  const input = backend.protocol ? beginConversation(worker, launch, DIALECTS[backend.protocol]) : launch.input;
  const readStderr = markLog(job, "stderr", 600);
  const watch = setInterval(() => watchWorker(worker), WORKER_WATCH_MS);
  const signal = AbortSignal.any([stop.signal, halt.signal]);
  const ending = await runFor(job, launch.command, input, workerSinks(worker), "worker", signal).finally(() => {
    clearInterval(watch);
    halt.abort("ended");
  });
  const failure = judge(worker, ending, readStderr().tail);
  if (failure) fail(record, failure);
  else if (halt.signal.reason !== "steered") forgetTaken(record);
  record.run.exitCode = ending.exitCode;
  record.run.signal = ending.signal;
  addUsage(job, backend, launch.turn, report);
  keepReport(worker);
  keepAnswer(job);
}

/** Returns the worker's input. A worker that asks without end, or reads no answers, is ended before memory runs out. */
function beginConversation(worker: Worker, { task, servers }: Launch, speak: (talk: Talk) => Dialect): Readable {
  const { job, turn, backend, report, halt } = worker;
  const input: Duplex = new (require("node:stream").PassThrough)();
  const overrun = (): void =>
    halt.abort(new Failure("worker_failed", `${turn.backend} sent requests faster than it took the answers.`));
  const send = (message: Data): void => {
    if (input.writableLength > MOST_UNREAD_BYTES) overrun();
    else if (!input.writableEnded) input.write(`${toJson(message)}\n`);
  };
  const ask: Talk["ask"] = async (leave, withdrawn) => {
    followReport(worker);
    if (++worker.openQuestions > MOST_OPEN_QUESTIONS) overrun();
    const signal = AbortSignal.any([job.stop.signal, halt.signal, withdrawn]);
    const ruling = await askLeave(job, leave, signal);
    worker.openQuestions--;
    worker.heardAt = Date.now();
    return ruling;
  };
  worker.send = send;
  worker.dialect = speak({
    ...{ backend, turn, task, servers, report, send, ask },
    serverNames: job.order.servers.map(({ name }) => name),
    show: (activity) => setActivity(job, activity),
    takeMessages: () => (input.writableEnded || halt.signal.aborted ? "" : handOverMessages(worker)),
    finish: () => input.end(),
    halt: (cause) => halt.abort(cause ?? "answered"),
  });
  return input;
}

function handOverMessages(worker: Worker): string {
  const messages = takeMessages(worker.job);
  if (messages) Object.assign(worker, { toldAt: Date.now(), urgedAt: undefined });
  if (messages) worker.report.began = false;
  return messages;
}

/** The sinks of stdout, and of stderr. */
function workerSinks(worker: Worker): Sink[][] {
  const { job, backend, report, dialect } = worker;
  const events = readEvents(backend, report, (event) => {
    if (event && dialect) dialect.hear(event);
    else if (event) applyRules(backend, report, event);
    else if (dialect) report.state ??= "garbled";
  });
  const follow = (chunk?: Buffer): void => {
    if (chunk?.length === 0) report.muteSince ??= Date.now();
    followReport(worker);
  };
  const showLastLine = (masked: Buffer): void => {
    const line = report.understood ? "" : masked.subarray(-1000).toString().trim().split("\n").at(-1);
    if (line) setActivity(job, line);
  };
  const streams = backend.events?.some(({ answerPart }) => answerPart);
  return (["stdout", "stderr"] as const).map((name) => {
    const hide = name === "stdout" && streams ? maskPieces() : undefined;
    return [events[name], logSink(job.record, logOf(job, name), showLastLine, hide), { write: follow, flush: follow }];
  });
}

/** Mirrors the worker's events in the live record, and stops a run that cannot succeed. */
function followReport(worker: Worker): void {
  const { job, report } = worker;
  const { backend, session } = worker.turn;
  const { record, stop } = job;
  const activities = report.activities.splice(0);
  if (logOf(job, "actions").size < LONGEST_ACTIONS) for (const activity of activities) logAction(job, "did", activity);
  else warn(record, `What the worker did is logged only up to ${LONGEST_ACTIONS / MIB} MiB. The rest is in stdout.`);
  if (activities.length > 0) setActivity(job, activities[activities.length - 1]);
  job.ahead = true;
  worker.heardAt = Date.now();
  if (report.refusals >= LASTING_REFUSALS) stop.abort(signedOut(worker));
  if (report.session && session && report.session !== session) {
    const what = `${backend} began session ${report.session} instead of resuming ${session}, so it was stopped`;
    record.resumable = false;
    stop.abort(new Failure("worker_failed", `${what}. That session may be gone: start a new run.`));
  } else if (report.session && !record.run.sessionId) {
    record.run.sessionId = report.session;
    attempt(() => saveJob(job));
  }
}

function signedOut({ turn, report, backend: { signIn = "Sign in with the CLI itself." } }: Worker): Failure {
  const said = report.error ? ` It said: ${oneLine(report.error)}` : "";
  return new Failure("auth", `${turn.backend} is not signed in, or its key was refused. ${signIn}${said}`);
}

/** Ends a worker that has nothing more to say, and brings steering messages to one that has. */
function watchWorker(worker: Worker): void {
  const { job, turn, report, halt } = worker;
  if (report.session && worker.toldAt === undefined) {
    worker.toldAt = Date.now();
    followReport(worker);
  }
  if (worker.dialect?.resumable === false) job.record.resumable = false;
  if (report.state && worker.openQuestions === 0 && Date.now() - worker.heardAt > SILENCE_MS) {
    const lost = `sent a message that was malformed or over ${LONGEST_EVENT / MIB} MiB, and then fell silent`;
    halt.abort(report.state === "done" ? "lingered" : new Failure("worker_failed", `${turn.backend} ${lost}.`));
  }
  watchMuteness(worker);
  if (!hasMessages(job.record)) worker.urgedAt = undefined;
  else if (!halt.signal.aborted) attempt(() => interruptWorker(worker));
}

/** Plain text may be mere noise from a worker that is busy, so it is first asked for a sign of life. */
function watchMuteness(worker: Worker): void {
  const { turn, report, dialect, pingedAt } = worker;
  if (!dialect || !report.muteSince || worker.openQuestions > 0) worker.pingedAt = undefined;
  else if (Date.now() - Math.max(report.muteSince, pingedAt ?? 0) <= SILENCE_MS) return;
  else if (!pingedAt || pingedAt < report.muteSince) {
    worker.pingedAt = Date.now();
    worker.send?.(dialect.ping);
  } else {
    const mute = `${turn.backend} closed its output or printed plain text, and then left a request unanswered.`;
    worker.halt.abort(report.state === "done" ? "lingered" : new Failure("worker_failed", mute));
  }
}

/** Without a conversation, or when it is not heeded, the tree is ended so that its session can be resumed. */
function interruptWorker(worker: Worker): void {
  const { job, backend, report, dialect, toldAt = Infinity } = worker;
  // Some CLIs lose what they were told if they are interrupted before they have begun on it.
  if (!report.began && Date.now() - toldAt < (backend.steerDelayMs ?? 0)) return;
  worker.urgedAt ??= Date.now();
  dialect?.steer();
  const isDue = dialect ? Date.now() - worker.urgedAt > UNHEEDED_CANCEL_MS : report.state !== "done";
  if (isDue && report.session && canTakeTurn(job)) worker.halt.abort("steered");
}

function keepReport({ job: { record }, turn, report, halt, dialect }: Worker): void {
  const { denials, overflowed, understood, answer } = report;
  if (denials.length > 0) record.run.denials = unique([...(record.run.denials ?? []), ...denials]);
  if (overflowed) warn(record, `Output over ${LONGEST_EVENT / MIB} MiB in one event or answer was skipped.`);
  if (halt.signal.reason === "lingered") {
    warn(
      record,
      `${turn.backend} went on running after its result, and was ended after ${SILENCE_MS / 1000} s of silence.`,
    );
  }
  if (dialect?.resumable === false) record.resumable = false;
  record.answerIsStdout = answer === undefined && !understood && !dialect;
}

function judge(worker: Worker, ending: Ending, stderr: string): Failure | undefined {
  const { job, report, halt, dialect } = worker;
  const { backend } = worker.turn;
  const cause: Failure | undefined = job.stop.signal.reason;
  const halted = halt.signal.reason !== "ended";
  // A cancel or deadline that comes after the worker ended by itself does not change how it ended.
  if (cause && (ending.stopped || !STOPS.some((status) => status === cause.code))) return cause;
  if (halt.signal.reason instanceof Failure) return halt.signal.reason;
  if (halt.signal.reason === "steered") return undefined;
  const isClean = halted || ending.exitCode === 0;
  const unanswered = dialect?.answered() === false;
  if (isClean && !report.error && !unanswered) return undefined;
  if (report.problem === "auth") return signedOut(worker);
  const detail = report.error ? oneLine(report.error, 600) : stderr.trim() || "It gave no reason.";
  if (report.problem === "rate_limited") {
    const when = report.reset ? ` (${report.reset})` : "";
    return new Failure(
      "rate_limited",
      `${backend} hit a rate limit${when}. Try later, or use another backend. ${detail}`,
    );
  }
  const how = !isClean ? describeExit(ending) : report.error ? "reported an error" : "ended before it answered";
  const hasOneWayForm = dialect && job.order.config.backends[backend].conversation;
  const remedy = ' If it is too old to converse, the user can add "conversation": null to its entry.';
  return new Failure(
    "worker_failed",
    `${backend} ${how}: ${detail}${hasOneWayForm && !report.understood ? remedy : ""}`,
  );
}
