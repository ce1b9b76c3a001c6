// Check the order, record it, queue, work, conclude, unlock. A run ends with its process; any server can follow it.

import { type Lock, listTickets, livenessOf, type Owner } from "../../workspace-lock.mts";
import { oneLine } from "../basics/budget.mts";
import { attempt, diagnose, Failure, refuse, succeeds } from "../basics/errors.mts";
import { removeAll, stateFolder, writeWhole } from "../basics/files.mts";
import { DAY_MS, fs, join } from "../basics/runtime.mts";
import { abortable, atMost, newController, sleep, together, withDeadline } from "../basics/waits.mts";
import { type Containment, chooseLeader } from "../process-tree/leaders.mts";
import { becomeOwner } from "../process-tree/owners.mts";
import { canResume, READ_ONLY } from "../workers/configuration.mts";
import { type Asker, offerQuestions } from "./answers.mts";
import { placeCopy } from "./copy-paths.mts";
import { type Job, saveJob, setActivity, titleOf } from "./job.mts";
import { lockOf, runLock, stateLock } from "./locks.mts";
import { RECORD_FORMAT } from "./migration.mts";
import { type Caller, type Delegation, type Order, prepareOrder } from "./order.mts";
import { approveCheck, refuseHopelessCheck } from "./questions.mts";
import { fail, isLive, newRunId, type Run, type RunRecord, readRecord, runPath, saveRecord } from "./record.mts";
import { conclude, recoverDeadOwners, recoverOwner, saveFinalRecord, takeLock } from "./recovery.mts";
import { expireRuns } from "./retention.mts";
import { runRounds } from "./rounds.mts";
import { inboxOf } from "./steering.mts";
import { sessionKey } from "./usage.mts";

const MOST_WORKERS = 8;
/** Those that wait for a seat count too, since each is a process. */
const MOST_DETACHED = 64;
export const DEFAULT_TIMEOUT_MS = 3_600_000;
const POLL_MS = 25;
export const CANCELLED = new Failure("cancelled", "The run was cancelled. Its edits so far are kept.");

export type Call = Caller & {
  progress(text: string): void;
  asker?: Asker;
  /** When the call first came, and the run that it started then, if a host has sent it again with an answer. */
  round?: { began: number; runId?: string };
};

export const jobs = new Map<string, Job>();
/** The jobs that hold their locks, in order of arrival. The first MOST_WORKERS of them run. */
const seated = new Set<Job>();
const endingListeners = new Set<() => void>();
export const shutdown = newController();
let lastHousekeeping = 0;
/** A terminal command would otherwise exit before this had removed anything. */
export let expiring: Promise<void> | undefined;

const detachedSeats = (): Lock => ({ ...stateLock("detached"), seats: MOST_WORKERS });

/** The run as it stands. One whose server and watchdog both died is finished first. */
export async function findRun(runId: string, signal: AbortSignal): Promise<RunRecord> {
  const record = jobs.get(runId)?.record ?? readRecord(runId);
  if (jobs.has(runId) || !isLive(record) || livenessOf(record.owner) !== "dead") return record;
  await abortable(recoverOwner(record.owner, signal, [runId]), signal);
  return readRecord(runId);
}

export async function startRun(request: Delegation, caller: Caller): Promise<Job> {
  const { timeoutMs = DEFAULT_TIMEOUT_MS, continueRunId } = request;
  const createdAt = Date.now();
  const late = new Failure("timed_out", `The run timed out after ${timeoutMs} ms (timeoutMs). Any edits are kept.`);
  const [order, { containment }] = await withDeadline(caller.signal, timeoutMs, late, async (signal) => {
    const previous = continueRunId === undefined ? undefined : await findRun(continueRunId, signal);
    return together(prepareOrder(request, previous, { ...caller, signal }), abortable(chooseLeader(), signal));
  });
  if (order.request.detach && listTickets(detachedSeats()).length >= MOST_DETACHED) {
    refuse("busy", `${MOST_DETACHED} detached runs are live already. Wait for some to end, or cancel them.`);
  }
  refuseHopelessCheck(order);
  const owner = await becomeOwner();
  for (const signal of [caller.signal, shutdown.signal]) signal.throwIfAborted();
  const stop = newController();
  const record = createRecord(order, newRun(order, containment), owner, createdAt);
  const job: Job = { record, order, stop, logs: {}, lingering: [] };
  const deadline = setTimeout(() => stop.abort(late), createdAt + timeoutMs - Date.now());
  jobs.set(record.run.runId, job);
  job.done = execute(job).finally(() => clearTimeout(deadline));
  return job;
}

function newRun({ checkout, turn: { backend, mode, session } }: Order, containment: Containment): Run {
  const output = { exitCode: null, answer: "", stderrTail: "", sessionId: session };
  const evidence = { changes: null, commits: null, gitBefore: null, git: null };
  const tree = { containment, treeTerminated: true, strayProcesses: 0 };
  const runId = newRunId(checkout.root);
  return { runId, status: "queued", backend, mode, ...output, ...evidence, ...tree, warnings: [], truncated: [] };
}

/** A record that cannot be written stops the launch. */
function createRecord(order: Order, run: Run, owner: Owner, createdAt: number): RunRecord {
  const { request, backend, turn, checkout, previous } = order;
  const { check, checkCommand, repairs, mcpServers, detach } = request;
  const record: RunRecord = {
    format: RECORD_FORMAT,
    phase: "queued",
    run,
    state: request.isolate ? "unapplied" : "applied",
    title: titleOf(turn.task),
    createdAt,
    activity: { text: "Starting", at: createdAt },
    owner,
    workspacePath: turn.cwd,
    checkout,
    resumable: canResume(backend),
    model: turn.model,
    effort: turn.effort,
    settings: { check, checkCommand, repairs, mcpServers, detach },
    continues: previous?.run.runId,
    copy: request.isolate ? (previous?.copy ?? placeCopy(run.runId, checkout)) : undefined,
    base: order.base,
    appliedTo: order.base && previous?.appliedTo, // The rest of a backport belongs where its first part went.
  };
  const note = join(owner.folder, `run-${run.runId}`);
  try {
    fs.writeFileSync(note, "", { flag: "wx" });
    fs.mkdirSync(join(stateFolder("runs"), run.runId), { mode: 0o700 });
    if (record.resumable) fs.mkdirSync(inboxOf(record));
    saveRecord(record);
  } catch (error) {
    attempt(() => removeAll(runPath(run.runId)));
    attempt(() => fs.unlinkSync(note));
    throw error;
  }
  return record;
}

/** Whatever goes wrong becomes the run's outcome. */
async function execute(job: Job): Promise<void> {
  const { record, stop } = job;
  const releases: (() => void)[] = [];
  let ticks = 0;
  // Other servers follow a run through its record, and stop it with a file.
  const ticker = setInterval(() => {
    if (fs.existsSync(runPath(record.run.runId, "cancel"))) stop.abort(CANCELLED);
    if (++ticks % 10 === 0 && job.ahead) attempt(() => saveJob(job));
  }, POLL_MS);
  try {
    await approveCheck(job);
    await queueUp(job, releases);
    await runRounds(job);
  } catch (error) {
    fail(record, error);
  }
  clearInterval(ticker);
  await conclude(record, job.changed === true);
  void letGo(job, releases);
  seated.delete(job);
  for (const wake of endingListeners) wake();
  keepHouse();
}

/** Always in this order, so that two runs cannot wait for each other: session, copy, a seat. */
async function queueUp(job: Job, releases: (() => void)[]): Promise<void> {
  const { record, order, stop } = job;
  const { backend, mode, resume, session, cwd } = order.turn;
  const tell = (holder: string): void => {
    if (record.activity?.text !== oneLine(`Queued behind ${holder}`)) setActivity(job, `Queued behind ${holder}`);
  };
  const claim = { label: `run ${record.run.runId}`, signal: stop.signal, tell };
  if (resume) releases.push(await takeLock(stateLock(`session-${sessionKey(backend, session ?? cwd)}`), claim));
  if (record.copy) releases.push(await takeLock(runLock(record.copy.name), claim));
  else if (mode !== READ_ONLY) releases.push(await takeLock(lockOf(order.checkout), claim));
  const tellOfSeats = (): void => tell(`the ${MOST_WORKERS} detached workers that already run`);
  if (order.request.detach) releases.push(await takeLock(detachedSeats(), { ...claim, tell: tellOfSeats }));
  seated.add(job);
  while ([...seated].indexOf(job) >= MOST_WORKERS) {
    tell(`the ${MOST_WORKERS} workers that this server already runs`);
    await nextEnding(1000, stop.signal);
  }
  record.phase = "preparing";
  record.run.status = "running";
  setActivity(job, "Starting");
}

/** The locks go once the final record is stored and no process is left. Until then this server answers from memory. */
async function letGo({ record, lingering }: Job, releases: (() => void)[]): Promise<void> {
  const { runId } = record.run;
  while (!succeeds(() => saveFinalRecord(record)) && fs.existsSync(runPath(runId))) await sleep(500);
  jobs.delete(runId);
  for (const gone of lingering) await gone;
  for (const release of releases) release();
}

function keepHouse(): void {
  if (Date.now() - lastHousekeeping < DAY_MS / 24 || shutdown.signal.aborted) return;
  lastHousekeeping = Date.now();
  expiring = expireRuns().catch((error) => diagnose("expiry", error));
  recoverDeadOwners().catch((error) => diagnose("recovery", error));
}

/** Resolves when a run of this server ends, or after `ms`. */
async function nextEnding(ms: number, signal: AbortSignal): Promise<void> {
  let wake = (): void => {};
  const ending = new Promise((resolve) => {
    wake = () => resolve(endingListeners.delete(wake));
  });
  endingListeners.add(wake);
  await atMost(ms, abortable(ending, signal)).finally(wake); // Which also takes its listener off the signal.
}

/** Returns the runs once all, or any, have ended, or when the time is up. Meanwhile it passes on their questions. */
export async function waitForRuns(runIds: string[], waitMs: number, call: Call, until = "all"): Promise<RunRecord[]> {
  const end = Date.now() + waitMs;
  const found: RunRecord[] = [];
  for (;;) {
    for (const [at, runId] of runIds.entries()) {
      if (!found[at] || isLive(found[at])) found[at] = await findRun(runId, call.signal);
    }
    const live = found.filter(isLive);
    if (live.length === 0 || (until === "any" && live.length < found.length)) return found;
    if (offerQuestions(live, call.asker) || Date.now() >= end) return found;
    call.progress(live.map(({ run, activity }) => `${run.backend}: ${activity?.text ?? run.status}`).join("\n"));
    await nextEnding(Math.min(POLL_MS, end - Date.now()), call.signal);
  }
}

/** Asks whichever server has the run to stop it. */
export function requestStop(record: RunRecord): void {
  const job = jobs.get(record.run.runId);
  if (job) job.stop.abort(CANCELLED);
  else if (isLive(record)) writeWhole(runPath(record.run.runId, "cancel"), "");
}
