// A copy is removed only when its run holds all the work in it: the changes, the ignored files and the commits.

import { nameArgument, nameTool } from "../basics/advice.mts";
import { attempt, messageOf, refuse } from "../basics/errors.mts";
import { exists, readWhole, removeAll, writeWhole } from "../basics/files.mts";
import { fs } from "../basics/runtime.mts";
import { digest, unique } from "../basics/values.mts";
import { type Git, type Repo, repin, stdoutOf, tryGit } from "../git/calls.mts";
import { isSaved, pathsOf } from "../git/changes.mts";
import { aFewPaths, lstat, type Path, under } from "../git/checkout-files.mts";
import { hasLostGit, repositoryAt, withSpare } from "../git/copy-repository.mts";
import { copyFolder } from "./copy-paths.mts";
import { type Evidence, findLaterWork, loadEvidence } from "./evidence.mts";
import { worktreeEntryOf, worktreeOf } from "./migration.mts";
import {
  type Copy,
  isLive,
  listRunIds,
  type RunRecord,
  readRecord,
  recordDecision,
  runPath,
  storeOf,
} from "./record.mts";
import { throwAway } from "./trash.mts";

export const latestPath = ({ root }: Copy): string => `${root}.latest`;
/** The last run whose worker started in a copy, or "" while the copy is being made. */
export const latestRunIn = (copy: Copy): string | undefined =>
  fs.existsSync(latestPath(copy)) ? readWhole(latestPath(copy)).toString() : undefined;
export const noteLatestRun = (copy: Copy, runId: string): void => writeWhole(latestPath(copy), runId);
export const hasCopy = ({ copy }: RunRecord): boolean => copy !== undefined && exists(copy.root);

/** Whether a run has anything to bring in or to look into. */
export const holdsWork = ({ run: { changes, commits } }: RunRecord): boolean =>
  !changes || changes.fileCount > 0 || Boolean(changes.ignoredCount) || commits !== null;
/** Such a run waits for an apply or a discard, and never expires. */
export const isUndecided = (record: RunRecord): boolean =>
  record.copy !== undefined &&
  !isLive(record) &&
  !record.settled &&
  (Boolean(record.aside?.length) || !["applied", "discarded"].includes(record.state)) &&
  holdsWork(record);

/** All that share a run's copy, oldest first. */
export function listRunsInCopy({ copy, checkout }: RunRecord): RunRecord[] {
  const ids = copy ? listRunIds(checkout.root).filter((runId) => runId >= copy.name) : [];
  return ids
    .flatMap((runId) => attempt(() => readRecord(runId)) ?? [])
    .filter((each) => each.copy?.name === copy?.name);
}

/** The earlier runs whose changes a run's include, the latest first. */
export function includedIn({ includes }: RunRecord): RunRecord[] {
  const earlier = includes && attempt(() => readRecord(includes));
  return earlier ? [earlier, ...includedIn(earlier)] : [];
}

/** The commit that a run's changes count from. */
export function originOf(record: RunRecord): string {
  const chain = [record, ...includedIn(record)];
  return (
    chain.find(({ rebuiltAt }) => rebuiltAt)?.rebuiltAt ?? loadEvidence(chain[chain.length - 1].run.runId).start.head
  );
}

export function openCopy(checkout: Git, { name, root }: Copy): Promise<Git> {
  const entry = worktreeEntryOf(checkout.commonDir, name);
  const place = fs.realpathSync.native(root);
  return repin(exists(entry) ? { ...checkout, root: place, gitDir: entry } : withSpare(repositoryAt(checkout, place)));
}

export async function removeCopy({ commonDir }: Repo, copy: Copy): Promise<void> {
  await throwAway([copyFolder(copy.name), worktreeOf(copy.name)].filter(exists));
  for (const path of [latestPath(copy), worktreeEntryOf(commonDir, copy.name)]) removeAll(path);
}

/** A digest of where a copy's HEAD, branches and stash stand. An editor's background fetch does not change it. */
export async function listTips(repo: Git): Promise<string> {
  const listing = stdoutOf("show-ref", await tryGit(repo, ["show-ref", "--head"]), 1);
  return digest(listing.replace(/.* refs\/(remotes|tags)\/.*\n/g, ""));
}

/** The worktrees that were added to a copy, and a repository that has taken the place of its own. */
export const listOtherRepositories = (root: string): Path[] =>
  [hasLostGit(root) ? ".git" : ".git/worktrees"].filter((path) => lstat(root, path));

/** What no run can hold: files past a budget, and in `.git`, a person's commits and those of a new repository. */
export async function listUnheld(
  repo: Git,
  latest: RunRecord,
  now: Pick<Evidence, "changes" | "unkept">,
): Promise<Path[]> {
  const unsaved = now.changes.filter(({ after }) => !isSaved(after));
  const inner = loadEvidence(latest.run.runId).nested.filter(({ start, end }) => !start && end?.head);
  const isMoved = latest.tips !== undefined && latest.tips !== (await listTips(repo));
  const histories = [...(isMoved ? [""] : []), ...pathsOf(inner)].map((path) => under(path, ".git"));
  const all = [...(latest.unheld ?? []), ...pathsOf(unsaved), ...now.unkept, ...histories];
  return unique([...all, ...listOtherRepositories(repo.root)]).filter((path) => lstat(repo.root, path));
}

/** Why a run's copy must stay, if it must. */
async function findOtherWork(record: RunRecord, copy: Copy, checkout: Git): Promise<string | undefined> {
  const latest = readRecord(latestRunIn(copy) ?? record.run.runId);
  if (!record.run.changes || !latest.run.changes) return "what the worker changed is unknown";
  const [own, evidence] = [record, latest].map(({ run }) => loadEvidence(run.runId));
  if (JSON.stringify([own.changes, own.ignored]) !== JSON.stringify([evidence.changes, evidence.ignored]))
    return `run ${latest.run.runId} went on working in it`;
  const repo = await openCopy(checkout, copy);
  const later = await findLaterWork(storeOf(record, repo), latest.run.runId);
  const held = Object.entries({
    "edits made after the run": pathsOf([...later.edits, ...later.ignoredEdits]),
    "work that the run could not keep": await listUnheld(repo, latest, later),
  }).flatMap(([what, names]) => (names.length > 0 ? `${what} (${aFewPaths(names)})` : []));
  return held.length > 0 ? `it holds ${held.join(" and ")}` : undefined;
}

/** Removes a run's copy if that loses nothing, or by force. Otherwise it says why not. */
export async function releaseCopy(record: RunRecord, target: Git, force = false): Promise<string> {
  const { copy } = record;
  if (!copy) return "";
  // The copy belongs to the run's own checkout, unless that has moved.
  const checkout = exists(record.checkout.commonDir) ? { ...target, ...record.checkout } : target;
  try {
    const reason = !force && exists(copy.root) && (await findOtherWork(record, copy, checkout));
    if (reason) throw new Error(reason);
    await removeCopy(checkout, copy);
    // Their baselines served only to notice later edits.
    for (const { run } of [record, ...includedIn(record)]) if (run.changes) removeAll(runPath(run.runId, "baseline"));
    return "";
  } catch (error) {
    const remedy = `${nameTool("discard_run")} with ${nameArgument("force")} removes it.`;
    return `The copy ${copy.root} is kept, as ${messageOf(error)}. ${remedy}`;
  }
}

/** The runs in a copy no longer wait for a decision once it is discarded. Returns the others. Their patches stay. */
export async function discardCopy(record: RunRecord, signal: AbortSignal, force = false): Promise<string[]> {
  const { run, copy, checkout, state } = record;
  if (!copy)
    refuse("unsupported", `Run ${run.runId} was not isolated, so it has no copy. See ${nameTool("undo_run")}.`);
  const latest = attempt(() => readRecord(latestRunIn(copy) ?? "")) ?? record;
  const kept = await releaseCopy(record, { ...checkout, signal }, force);
  if (kept) refuse("conflict", kept, { runId: run.runId, state, files: [] });
  const others = [latest, ...includedIn(latest)].filter((other) => other.run.runId !== run.runId);
  const undecided = others.filter(isUndecided).map((other) => other.run.runId);
  for (const each of [record, ...others].filter((one) => !one.settled)) {
    recordDecision(each, { state: each.state === "unapplied" ? "discarded" : each.state, settled: true });
  }
  return undecided;
}
