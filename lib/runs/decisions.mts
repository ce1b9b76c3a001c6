// Apply, undo and discard take turns, across servers, and a copy goes only when that loses nothing.

import type { Lock } from "../../workspace-lock.mts";
import { nameArgument, nameSwitch } from "../basics/advice.mts";
import type { Result } from "../basics/budget.mts";
import { Failure, invalid, refuse } from "../basics/errors.mts";
import { realPath } from "../basics/files.mts";
import { describeLists } from "../basics/values.mts";
import { withDeadline } from "../basics/waits.mts";
import { type Git, openRepo } from "../git/calls.mts";
import { showPath } from "../git/checkout-files.mts";
import { READ_ONLY } from "../workers/configuration.mts";
import { branchRun } from "./branch.mts";
import { discardCopy, releaseCopy } from "./copies.mts";
import { findRun } from "./lifecycle.mts";
import { lockOf, runLock } from "./locks.mts";
import { isLive, type RunRecord } from "./record.mts";
import { withLock } from "./recovery.mts";
import { type Outcome, transfer } from "./transfer.mts";

const LOCK_WAIT_MS = 20_000;
type Decision = {
  runId: string;
  workspacePath?: string;
  paths?: string[];
  markers?: boolean;
  branch?: string;
  force?: boolean;
};

/** A decision does not queue behind a whole run: it gives up as `busy`, naming the holder. */
function withLockSoon<T>(lock: Lock, label: string, caller: AbortSignal, work: () => Promise<T>): Promise<T> {
  const busy = new Failure("busy", "The lock is held. Call again later.");
  const tell = (holder: string): void => {
    busy.message = `The lock is held by ${holder}. Wait for that, or cancel it, and call again.`;
  };
  return withDeadline(caller, LOCK_WAIT_MS, busy, (signal) => withLock(lock, { label, signal, tell }, work));
}

/** Gives `work` the record of a finished run, which no other server changes meanwhile. */
async function withDecision(
  runId: string,
  signal: AbortSignal,
  work: (record: RunRecord) => Promise<Outcome>,
): Promise<Result> {
  const first = await findRun(runId, signal);
  if (isLive(first)) refuse("busy", `Run ${runId} is still ${first.run.status}. Wait for it, or cancel it, first.`);
  return withLockSoon(runLock(first.copy?.name ?? runId), `a decision on run ${runId}`, signal, async () => {
    const record = await findRun(runId, signal);
    const { files, ...rest } = await work(record);
    // Only the process that ran it knew the secrets of the checkout's ignored files.
    const subjects = new Map(record.run.commits?.created.map(({ id, subject }) => [id, subject]));
    for (const commit of rest.commits ?? []) commit.subject = subjects.get(commit.id) ?? commit.subject;
    const conflicts = rest.conflicts?.map(showPath);
    const counts = { fileCount: files.length, commitCount: rest.commits?.length, conflictCount: conflicts?.length };
    return { ok: true, runId, state: record.state, ...counts, files: files.map(showPath).sort(), ...rest, conflicts };
  });
}

async function openTarget(record: RunRecord, workspacePath: string | undefined, signal: AbortSignal): Promise<Git> {
  const checkout = await openRepo(workspacePath ?? record.appliedTo ?? record.checkout.root, { signal });
  const isOwnCopy = record.copy && checkout.root === realPath(record.copy.root);
  if (isOwnCopy) invalid(`${nameArgument("workspacePath")} is the run's own copy. Give the checkout.`);
  if (checkout.hash !== record.checkout.hash) refuse("unsupported", "That checkout has another object format.");
  return checkout;
}

/** What changed during a read-only run may be anyone's, so only `force` undoes it. Apply can then give it back. */
function admitReadOnly({ run, copy, decidedAt }: RunRecord, verb: string, force?: boolean): void {
  if (!copy && (verb === "undo" ? force : decidedAt)) return;
  const remedy =
    !copy && verb === "undo" ? ` Pass ${nameSwitch("force")} to take back whatever changed meanwhile.` : "";
  refuse("unsupported", `Run ${run.runId} was read-only, so it has nothing to ${verb}.${remedy}`);
}

export function transferRun(verb: "apply" | "undo", decision: Decision, signal: AbortSignal): Promise<Result> {
  const { runId, workspacePath, branch, ...request } = decision;
  if (branch && request.markers)
    invalid(`Give ${nameArgument("branch")} or ${nameArgument("markers")}: markers are never committed.`);
  return withDecision(runId, signal, async (record) => {
    const { run } = record;
    const undoing = verb === "undo";
    if (run.mode === READ_ONLY) admitReadOnly(record, verb, request.force);
    if (!run.changes) refuse("unsupported", `Run ${runId} has no recorded changes to ${verb}: ${run.error}`);
    const checkout = await openTarget(record, workspacePath, signal);
    // A branch touches no file, so it need not wait for whoever holds the checkout.
    if (branch !== undefined) return branchRun(record, checkout, branch, request.paths);
    const work = (): Promise<Outcome> => transfer(record, checkout, { ...request, undoing });
    const outcome = await withLockSoon(lockOf(checkout), `${verb} of run ${runId}`, signal, work);
    const kept = !undoing && record.state === "applied" && (await releaseCopy(record, checkout));
    return kept ? { ...outcome, warnings: [...outcome.warnings, kept] } : outcome;
  });
}

export function discardRun({ runId, force }: Decision, signal: AbortSignal): Promise<Result> {
  return withDecision(runId, signal, async (record) => {
    const others = await discardCopy(record, signal, force);
    return { files: [], warnings: describeLists({ "These runs shared the copy, and are discarded too": others }) };
  });
}
