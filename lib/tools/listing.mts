// Every run of a checkout is counted, and can be reached a page at a time: the live ones first, then the latest.

import { fit, type Result } from "../basics/budget.mts";
import { attempt, Failure } from "../basics/errors.mts";
import { fs } from "../basics/runtime.mts";
import type { Data } from "../basics/values.mts";
import { together, withDeadline } from "../basics/waits.mts";
import { openRepo } from "../git/calls.mts";
import { signatureOf } from "../git/checkout-files.mts";
import { surveyAll } from "../git/repositories.mts";
import { describeSurvey } from "../git/status.mts";
import { isUndecided } from "../runs/copies.mts";
import { findRun } from "../runs/lifecycle.mts";
import { isLive, listRunIds, type RunRecord, runPath } from "../runs/record.mts";
import { describeRow } from "./results.mts";

const LISTED_RUNS = 10;
const STATUS_MS = 40_000;
type Tally = { runId: string; signature: string; root: string; live: boolean; undecided: boolean; costUsd: number };
export type Listing = { runCount: number; liveCount: number; undecidedCount: number; costUsd: number; runs: Data[] };

/** What the last listing found, so that a server rereads only the records that have changed. */
let lastTallies = new Map<string, Tally>();

/** Undefined for a run that cannot be read. */
async function tally(runId: string, signal: AbortSignal): Promise<Tally | undefined> {
  const signature = signatureOf(attempt(() => fs.lstatSync(runPath(runId, "record.json"))));
  const known = lastTallies.get(runId);
  if (known?.signature === signature && !known.live) return known;
  const record = await findRun(runId, signal).catch(() => signal.throwIfAborted());
  if (!record) return undefined;
  const { checkout, run } = record;
  const [live, undecided, costUsd] = [isLive(record), isUndecided(record), run.usage?.costUsd ?? 0];
  return { runId, signature, root: checkout.root, live, undecided, costUsd };
}

/** A page has up to `most` rows, or more while they are live. Of other checkouts' runs, only the names are read. */
export async function listRuns(root: string, signal: AbortSignal, offset = 0, most = LISTED_RUNS): Promise<Listing> {
  const all: Tally[] = [];
  for (const runId of listRunIds(root)) {
    const found = await tally(runId, signal);
    if (found?.root === root) all.push(found);
  }
  lastTallies = new Map(all.map((each) => [each.runId, each]));
  const [live, ended] = [all.filter((each) => each.live), all.filter((each) => !each.live).reverse()];
  const page = [...live, ...ended].slice(offset, Math.max(offset + most, live.length));
  return {
    runCount: all.length,
    liveCount: live.length,
    undecidedCount: all.filter(({ undecided }) => undecided).length,
    costUsd: Number(all.reduce((sum, { costUsd }) => sum + costUsd, 0).toFixed(8)),
    runs: await together(...page.map(({ runId }) => findRun(runId, signal).then(describeListed))),
  };
}

function describeListed(record: RunRecord): Data {
  const { copy, createdAt, title } = record;
  const startedAt = new Date(createdAt).toISOString();
  return { ...describeRow(record), isolated: copy !== undefined, startedAt, task: title };
}

export function describeWorkspace(folder: string, caller: AbortSignal, offset = 0): Promise<Result> {
  const late = new Failure("git_failed", `Git took over ${STATUS_MS / 1000} s. A filter or a disk may be hanging.`);
  return withDeadline(caller, STATUS_MS, late, async (signal) => {
    const repo = await openRepo(folder, { signal });
    const describing = surveyAll(repo, { ignored: "no" }).then(([{ found }]) => describeSurvey(repo, found));
    const [git, listing] = await together(describing, listRuns(repo.root, signal, offset));
    const whole = { ok: true, worktreeRoot: repo.root, git, ...listing, nextOffset: Number.MAX_SAFE_INTEGER };
    const result = fit(whole);
    const end = offset + result.runs.length; // Rows that did not fit are on the next page.
    return { ...result, nextOffset: end < listing.runCount ? end : null };
  });
}
