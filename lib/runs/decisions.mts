// Apply, undo and discard take turns, across servers, and a worktree goes only when that loses nothing.

import type { Lock } from "../../workspace-lock.mts";
import { nameArgument, nameTool } from "../basics/advice.mts";
import type { Result } from "../basics/budget.mts";
import { attempt, Failure, invalid, messageOf, refuse } from "../basics/errors.mts";
import { exists } from "../basics/files.mts";
import { basename } from "../basics/runtime.mts";
import { NEVER, withDeadline } from "../basics/waits.mts";
import { type Git, openRepo } from "../git/calls.mts";
import { READ_ONLY } from "../workers/configuration.mts";
import { findOtherWork, includedIn, latestRunIn, removeWorktree } from "./copies.mts";
import { findRun } from "./lifecycle.mts";
import { lockOf, runLock, worktreeListLock } from "./locks.mts";
import { isLive, type RunRecord, readRecord, recordDecision, worktreePath } from "./record.mts";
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
  return withLockSoon(runLock(first.worktree ?? runId), `a decision on run ${runId}`, signal, async () => {
    const record = await findRun(runId, signal);
    const { files, warnings } = await work(record);
    return { ok: true, runId, state: record.state, fileCount: files.length, files, warnings };
  });
}

export function transferRun(
  verb: "apply" | "undo",
  { runId, workspacePath }: Decision,
  signal: AbortSignal,
): Promise<Result> {
  return withDecision(runId, signal, async (record) => {
    const { run, state, worktree, appliedTo } = record;
    const undoing = verb === "undo";
    if (run.mode === READ_ONLY) refuse("unsupported", `Run ${runId} was read-only, so it has nothing to ${verb}.`);
    if (!run.changes) refuse("unsupported", `Run ${runId} has no recorded changes to ${verb}: ${run.error}`);
    const checkout = await openRepo(workspacePath ?? appliedTo ?? record.checkout.root, { signal });
    if (undoing ? state !== "applied" : state === "applied") {
      const how = undoing ? "not applied" : `already applied to ${appliedTo ?? record.checkout.root}`;
      return { files: [], warnings: [`The run is ${how}, so nothing was changed.`] };
    }
    if (basename(checkout.root) === worktree) invalid("workspacePath is the run's own worktree. Give the checkout.");
    if (checkout.hash !== record.checkout.hash) refuse("unsupported", "That checkout has another object format.");
    const label = `${verb} of run ${runId}`;
    const outcome = await withLockSoon(lockOf(checkout), label, signal, () => transfer(record, checkout, undoing));
    const kept = worktree && !undoing && (await releaseWorktree(record, worktree, checkout));
    return kept ? { ...outcome, warnings: [...outcome.warnings, kept] } : outcome;
  });
}

function markDiscarded(record: RunRecord): void {
  if (record.state === "unapplied") recordDecision(record, { state: "discarded" });
}

/** Removes a run's worktree if that loses nothing. Otherwise it says why not. */
async function releaseWorktree(record: RunRecord, name: string, target: Git, force = false): Promise<string> {
  // The worktree belongs to the run's own checkout, unless that has moved.
  const checkout = exists(record.checkout.commonDir) ? { ...record.checkout, signal: target.signal } : target;
  try {
    const reason = !force && exists(worktreePath(name)) && (await findOtherWork(record, name, checkout));
    if (reason) throw new Error(reason);
    const latest = attempt(() => readRecord(latestRunIn(name) ?? "")) ?? record;
    const remove = (): Promise<void> => removeWorktree(checkout, name);
    const label = "the removal of a worktree";
    await (exists(checkout.commonDir) ? withLockSoon(worktreeListLock(checkout), label, NEVER, remove) : remove());
    // The other runs in it no longer wait for a decision. Their patches stay until they expire.
    const others = [latest, ...includedIn(latest)].filter(({ run }) => run.runId !== record.run.runId);
    for (const other of others) markDiscarded(other);
    return "";
  } catch (error) {
    return `The worktree ${worktreePath(name)} is kept, as ${messageOf(error)}. ${nameTool("discard_run")} with ${nameArgument("force")} removes it.`;
  }
}

export function discardRun({ runId, force }: Decision, signal: AbortSignal): Promise<Result> {
  return withDecision(runId, signal, async (record) => {
    const { worktree, checkout, state } = record;
    if (!worktree)
      refuse("unsupported", `Run ${runId} was not isolated, so it has no worktree. See ${nameTool("undo_run")}.`);
    const kept = await releaseWorktree(record, worktree, { ...checkout, signal }, force);
    if (kept) refuse("conflict", kept, { runId, state, files: [] });
    markDiscarded(record);
    return { files: [], warnings: [] };
  });
}
