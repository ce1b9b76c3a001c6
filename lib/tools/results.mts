// One builder describes a run to every caller, within the size limit, and says what to do next.

import type { ToolName } from "../basics/advice.mts";
import { cutText, fit, keepEnd, RESULT_BYTES, type Result, sizeOf } from "../basics/budget.mts";
import { asFailure } from "../basics/errors.mts";
import { NAME } from "../basics/runtime.mts";
import type { Data } from "../basics/values.mts";
import { findQuestion } from "../runs/answers.mts";
import { isUndecided } from "../runs/copies.mts";
import { cuttersOf, isLive, isOk, type RunRecord } from "../runs/record.mts";
import { READ_ONLY } from "../workers/configuration.mts";

/** The least that a comparison or a listing needs. */
export function describeRow(record: RunRecord): Result {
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
  const { run, activity, copy, workspacePath, state } = record;
  const { code: _code, error, ...rest } = run;
  const row = describeRow(record);
  const question = isLive(record) ? findQuestion(run.runId) : undefined;
  const suggest = (steps: Step[]): string | undefined => {
    const asking = question ? `Only the user can answer, here or in "${NAME} watch". ` : "";
    return steps.length > 0 ? `${asking}Call ${steps.map(({ tool, how }) => `${tool} ${how}`).join("; ")}.` : undefined;
  };
  const steps = listNextSteps(record);
  const whole = {
    ...row,
    error: row.code && error,
    workspacePath,
    worktreeRoot: record.checkout.root,
    isolatedPath: copy?.root,
    ...rest,
    activity: activity && { ...(row.activity as Data), text: activity.text },
    question,
    changes: run.changes && { state, ...run.changes },
    next: suggest(steps),
  };
  // A check that passed has little to say, so its log leaves the room to the patch and the answer.
  const briefly = (text: string, room: number): string => keepEnd(text, Math.min(room, Math.floor(bytes / 16)));
  const result = fit(whole, bytes, { ...cuttersOf(record), ...(run.check?.passed && { outputTail: briefly }) });
  const hasPatch = !result.truncated.includes("changes.patch");
  return hasPatch ? { ...result, next: suggest(steps.filter(({ tool }) => tool !== "read_run")) } : result;
}

/** A call that makes sense now. `how` follows the tool's name in a sentence, and `words` its terminal command. */
type Step = { tool: ToolName; how: string; words?: string };

export function listNextSteps(record: RunRecord): Step[] {
  const { run, copy, state, includes } = record;
  const editing = run.mode !== READ_ONLY;
  const caution =
    editing && !copy
      ? "; until then do not edit this checkout, as that would count as the worker's (isolate avoids this)"
      : "";
  const { runId } = run;
  const wait: Step = { tool: "wait_runs", how: `with runIds ["${runId}"] for the result${caution}`, words: runId };
  if (isLive(record)) return [wait];
  const changedFiles = Boolean(run.changes?.fileCount);
  const decidable = editing && (changedFiles || (!copy && (run.commits || run.changes?.ignoredCount)));
  const [continuing, limited] = [`with continueRunId "${runId}"`, run.code === "rate_limited"];
  const canResume = record.resumable && run.sessionId && run.gitBefore;
  const handOff = `${continuing}, another backend and the whole task, to hand the work over`;
  const steps: [applies: unknown, tool: ToolName, how: string, words?: string][] = [
    [limited, "delegate_task", handOff, `BACKEND TASK --continue-run-id ${runId}`],
    [decidable, "read_run", "for the rest of the patch", runId],
    [decidable && state !== "applied", "apply_run", "to bring it in", runId],
    [decidable && !record.late && ["applied", "partial"].includes(state), "undo_run", "if it is wrong", runId],
    [
      editing && copy && run.changes?.ignoredCount,
      "apply_run",
      "with paths for the ignored files",
      `${runId} --paths PATH`,
    ],
    [record.aside?.length, "apply_run", "with branch for the commits left aside", `${runId} --branch NAME`],
    [!editing && changedFiles && includes, "apply_run", `on the editing run before it, ${includes}`, includes],
    [isUndecided(record), "discard_run", "to drop it", runId],
    [canResume && !limited, "delegate_task", `${continuing} to follow up`],
  ];
  return steps.flatMap(([applies, tool, how, words]) => (applies ? { tool, how, words } : []));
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
  const undecided = found.filter(({ state }) => state === "unapplied").length;
  const decide = "Call apply_run on each run to keep, with markers if they clash, and discard_run on the rest. ";
  const whenDone = `${undecided > 1 ? decide : ""}Call wait_runs with one id for all of that run.`;
  const next = live > 0 ? `Call wait_runs again for the ${live} still live.` : whenDone;
  return { ok: true, runs, next: found.length > 1 ? next : undefined, truncated: [] };
}

export function describeFailure(error: unknown): Result {
  const { code, message, details } = asFailure(error);
  return fit({ ok: false, code, error: message, ...details });
}
