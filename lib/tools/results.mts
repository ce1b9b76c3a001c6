// One builder describes a run to every caller, within the size limit, and says what to do next.

import { cutText, fit, RESULT_BYTES, type Result, sizeOf } from "../basics/budget.mts";
import { asFailure } from "../basics/errors.mts";
import { listFolder, statePath } from "../basics/files.mts";
import { type Data, unique } from "../basics/values.mts";
import { findRun } from "../runs/lifecycle.mts";
import { isLive, isOk, listLiveRuns, type RunRecord, tagOf, tailsOf, worktreePath } from "../runs/record.mts";
import { READ_ONLY } from "../workers/configuration.mts";

const LISTED_RUNS = 10;

/** The least that a comparison or a listing needs. */
function describeRow(record: RunRecord): Result {
  const { run, activity, createdAt, endedAt = Date.now(), state } = record;
  const { runId, backend, status, code, changes, check, usage } = run;
  return {
    runId,
    status,
    ok: isOk(record),
    code: isLive(record) ? undefined : code,
    backend,
    durationMs: endedAt - createdAt,
    activity: activity && { text: cutText(activity.text, 120), ageMs: Math.max(0, Date.now() - activity.at) },
    changes: changes && { state, fileCount: changes.fileCount, added: changes.added, deleted: changes.deleted },
    check: check && { passed: check.passed, rounds: check.rounds },
    usage,
  };
}

export function describeRun(record: RunRecord, bytes = RESULT_BYTES): Result {
  const { run, activity, worktree, workspacePath, state } = record;
  const { code: _code, error, ...rest } = run;
  const row = describeRow(record);
  const whole = {
    ...row,
    error: row.code && error,
    workspacePath,
    worktreeRoot: record.checkout.root,
    isolatedPath: worktree && worktreePath(worktree),
    ...rest,
    activity: activity && { ...(row.activity as Data), text: activity.text },
    changes: run.changes && { state, ...run.changes },
    next: suggestNext(record),
  };
  return fit(whole, bytes, tailsOf(record));
}

function suggestNext(record: RunRecord): string | undefined {
  const { run, worktree, state } = record;
  const editing = run.mode !== READ_ONLY;
  const caution = "; until then do not edit this checkout, as that would count as the worker's (isolate avoids this)";
  const wait = `Call wait_runs with runIds ["${run.runId}"] for the result`;
  if (isLive(record)) return `${wait}${editing && !worktree ? caution : ""}.`;
  const decide = state === "applied" ? "undo_run if it is wrong" : "apply_run to bring it in";
  const changedFiles = Boolean(run.changes?.fileCount);
  const canFollowUp = record.resumable && run.sessionId && run.gitBefore;
  const calls = [
    editing && (changedFiles || (!worktree && run.commits)) && `read_run to review the patch, then ${decide}`,
    !editing && changedFiles && record.includes && `apply_run on the editing run before it, ${record.includes}`,
    worktree && state === "unapplied" && "discard_run to drop the worktree",
    canFollowUp && `delegate_task with continueRunId "${run.runId}" to follow up`,
  ].filter(Boolean);
  return calls.length > 0 ? `Call ${calls.join("; or ")}.` : undefined;
}

/** A row that stands in for a whole run names the parts that it leaves out. */
function describeBriefly(record: RunRecord): Result {
  const { error, answer, stderrTail, denials, warnings, changes, commits, check, git } = record.run;
  const patch = { "changes.files": changes?.fileCount, "changes.patch": changes?.patch };
  const texts = { error, answer, stderrTail, "check.outputTail": check?.outputTail };
  const parts = { ...texts, ...patch, warnings: warnings.length, denials, commits, git };
  return { ...describeRow(record), truncated: Object.entries(parts).flatMap(([name, part]) => (part ? name : [])) };
}

/** The runs share `bytes`, down to a row each. */
export function describeRuns(found: RunRecord[], bytes = RESULT_BYTES): Result {
  const share = Math.floor((bytes - 300) / found.length);
  const whole = found.map((record) => describeRun(record, share));
  const runs = whole.every((run) => sizeOf(run) <= share) ? whole : found.map(describeBriefly);
  const live = found.filter(isLive).length;
  const next =
    live > 0 ? `Call wait_runs again for the ${live} still live.` : "Call wait_runs with one id for all of it.";
  return { ok: true, runs, next: found.length > 1 ? next : undefined, truncated: [] };
}

export function describeFailure(error: unknown): Result {
  const { code, message, details } = asFailure(error);
  return fit({ ok: false, code, error: message, ...details });
}

/** A checkout's live runs, then its latest. Of the other stored runs, only the names are read. */
export async function listRuns(root: string, signal: AbortSignal): Promise<Data[]> {
  const tag = tagOf(root);
  const tagged = (ids: string[]): string[] => ids.filter((id) => id.includes(tag)).sort();
  const [active, stored] = [tagged(listLiveRuns()), tagged(listFolder(statePath("runs")))];
  const rows: Data[] = [];
  for (const runId of unique([...active, ...stored.reverse()])) {
    if (rows.length >= LISTED_RUNS && !active.includes(runId)) break;
    const record = await findRun(runId, signal).catch(() => signal.throwIfAborted());
    if (record?.checkout.root !== root) continue;
    const startedAt = new Date(record.createdAt).toISOString();
    rows.push({ ...describeRow(record), isolated: record.worktree !== undefined, startedAt, task: record.title });
  }
  return rows;
}
