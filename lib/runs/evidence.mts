// Measuring needs only what is on disk, so a live server, its watchdog and a later server all do it the same way.

import { nameTool } from "../basics/advice.mts";
import { asFailure, attempt, Failure, succeeds } from "../basics/errors.mts";
import { exists, makeFolder, removeAll, writeWhole } from "../basics/files.mts";
import { BOOLEAN, having, listOf, readStored, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { aFew, describeLists, unique } from "../basics/values.mts";
import { forEachGently, together } from "../basics/waits.mts";
import { type Baseline, loadBaseline, saveBaseline, savedBytes } from "../git/baseline.mts";
import { type Git, type Repo, repin } from "../git/calls.mts";
import { CHANGE, type Change, changesFile, compare, compose, leftOut, pathsOf } from "../git/changes.mts";
import {
  createFile,
  type FileMode,
  isSafePath,
  LONGEST_LISTING,
  lstat,
  onDisk,
  type Path,
  parentOf,
  showPath,
} from "../git/checkout-files.mts";
import {
  COMMIT,
  type Commit,
  type Commits,
  findCommits,
  listOwnCommits,
  listRefs,
  listStash,
  missingFromStash,
  readReflog,
} from "../git/commits.mts";
import { writePatch } from "../git/patch.mts";
import { POSITION, positionOf, samePosition, tipsOf } from "../git/position.mts";
import { keepObjects } from "../git/restore-git.mts";
import { describeSurvey, type Survey, stagedIn, survey } from "../git/status.mts";
import { READ_ONLY } from "../workers/configuration.mts";
import { fail, type RunRecord, rescuePath, runPath, storeOf, warn } from "./record.mts";

/** A file that a setup or check changed in a worktree, and its id before that: "" if there was no such file. */
const PREPARED = having({ path: TEXT, id: TEXT });
const EVIDENCE = having(
  {
    changes: listOf(CHANGE),
    /** Paths that the changes leave out for having been ignored. */
    hidden: TEXTS,
    /** Where Git stood before this run's first worker, and after its last. */
    start: POSITION,
    end: POSITION,
    refsAtStart: TEXT,
    reflogAtStart: TEXT,
  },
  {
    stashAtStart: listOf(COMMIT),
    /** Those of its entries that were gone after the last worker. */
    dropped: listOf(COMMIT),
    /** The new commits that the run made, or may have. */
    own: TEXTS,
    /** Only the files that no worker has changed since. */
    prepared: listOf(PREPARED),
    /** What the last apply really wrote, which is what an undo takes back. */
    applied: listOf(CHANGE),
    /** Set during an apply or undo, so that a repeat knows to finish it. */
    restoring: BOOLEAN,
  },
);
export type Prepared = TypeOf<typeof PREPARED>;
export type Evidence = TypeOf<typeof EVIDENCE>;
/** Where a worker runs, and what its changes are measured against. */
export type Site = { repo: Git; baseline: Baseline };
/** A place that is ready for a first worker, with whatever evidence carries over from before. */
export type Outset = { repo: Git; found: Survey; carried?: Partial<Evidence> };

export const loadEvidence = (runId: string): Evidence =>
  readStored(runPath(runId, "evidence.json"), EVIDENCE, LONGEST_LISTING);
export const saveEvidence = (runId: string, evidence: Evidence): void =>
  writeWhole(runPath(runId, "evidence.json"), JSON.stringify(evidence));

/** Describes the checkout before the first worker, and keeps what undo would need of its index. */
export async function beginEvidence(
  record: RunRecord,
  { repo, found, carried }: Outset,
  refsAtStart: string,
): Promise<void> {
  const { run, worktree } = record;
  const staged = worktree || run.mode === READ_ONLY ? [] : stagedIn(found).flatMap(([, stages]) => stages);
  const [snapshot, start, reflogAtStart, stashAtStart] = await together(
    describeSurvey(repo, found),
    positionOf(repo, found),
    readReflog(repo, 1),
    listStash(repo, refsAtStart),
    keepObjects(storeOf(record, repo), [], staged),
  );
  const { changes = [], hidden = [], prepared } = carried ?? {};
  saveEvidence(run.runId, { changes, hidden, prepared, start, end: start, refsAtStart, reflogAtStart, stashAtStart });
  run.gitBefore = snapshot;
}

/** Adds what changed since the baseline to the run's evidence. `changed` says whether any file did. */
export async function measure(record: RunRecord, site: Site): Promise<{ found: Survey; changed: boolean }> {
  const { run } = record;
  site.repo = await repin(site.repo);
  const { repo } = site;
  const store = storeOf(record, repo);
  const earlier = loadEvidence(run.runId);
  const [found, refs] = await together(survey(repo, { refresh: record.worktree !== undefined }), listRefs(repo));
  const [latest, { commits, ...history }, snapshot] = await together(
    compare(store, site.baseline, found),
    measureHistory(repo, earlier, found, refs),
    describeSurvey(repo, found),
  );
  const prepared = accountForPrepared(latest.changes, earlier.prepared);
  const [changes, hidden] = [compose(earlier.changes, latest.changes), unique([...earlier.hidden, ...latest.hidden])];
  const evidence = { ...earlier, ...history, changes, hidden, prepared };
  const isNews = commits || latest.changes.length + latest.hidden.length + history.dropped.length > 0;
  if (isNews || !samePosition(evidence.end, earlier.end)) saveEvidence(run.runId, evidence);
  run.changes = await writePatch(store, changes);
  run.commits = commits;
  run.git = snapshot;
  const changed = latest.changes.some(changesFile);
  discloseGaps(record, leftOut(changes), hidden, vanished(repo, site.baseline, found));
  discloseSurprises(record, changed, history.dropped);
  if (record.worktree) await renewBaseline(record, site, found, evidence);
  record.unmeasured = false;
  return { found, changed };
}

type Moves = Required<Pick<Evidence, "start" | "end" | "own" | "dropped">> & { commits: Commits | null };

/** What became of HEAD, the refs and the stash since the run began. */
async function measureHistory(repo: Git, earlier: Evidence, now: Survey, refs: string): Promise<Moves> {
  const { start, refsAtStart, reflogAtStart, stashAtStart = [] } = earlier;
  const before = { ...start, refs: refsAtStart };
  const commits = await findCommits(repo, before, { ...now, refs }, reflogAtStart);
  const branches = commits ? [start.headRef, now.headRef] : [];
  const [end, own, dropped] = await together(
    positionOf(repo, now, tipsOf(branches, refs)),
    commits ? listOwnCommits(repo, before, commits) : [],
    missingFromStash(repo, stashAtStart, refs),
  );
  return { commits, start: { ...start, tips: tipsOf(branches, refsAtStart) }, end, own, dropped };
}

/** The checkout never had a prepared file as the worker found it. Notes that in each change, and returns the rest. */
function accountForPrepared(changes: Change[], prepared: Prepared[] = []): Prepared[] {
  const originals = new Map(prepared.toReversed().map(({ path, id }) => [path, id])); // The earliest counts.
  for (const change of changes.filter(changesFile)) {
    const id = originals.get(change.path);
    if (id === "") change.before = null;
    else change.replaceable = id;
    originals.delete(change.path);
  }
  return [...originals].map(([path, id]) => ({ path, id }));
}

/** What was ignored once stays out of the changes, and what was watched once stays in, whatever Git says of it now. */
export async function renewBaseline({ run }: RunRecord, site: Site, found: Survey, evidence: Evidence): Promise<void> {
  const { repo, baseline } = site;
  const ignored = unique([...baseline.ignored.keys(), ...evidence.hidden]);
  const special = unique([...found.special, ...baseline.saved.keys(), ...pathsOf(evidence.changes)]);
  site.baseline = await saveBaseline(repo, { ...found, ignored, special, closed: baseline.closed }, runPath(run.runId));
}

function vanished({ root }: Repo, baseline: Baseline, found: Survey): Path[] {
  const stillThere = new Set(found.ignored);
  return [...baseline.ignored.keys()].filter((path) => !stillThere.has(path) && !lstat(root, path));
}

function discloseGaps(record: RunRecord, unsaved: Change[], hidden: Path[], gone: Path[]): void {
  const ofKind = (kind: string): string[] =>
    pathsOf(unsaved.filter(({ before, after }) => before?.kind === kind || after?.kind === kind)).map(showPath);
  const gaps = describeLists({
    "Over 100 MiB, unreadable or not a name for Git; the patch, apply and undo leave out": ofKind("unsaved"),
    "A submodule or nested repository changed; the patch, apply and undo leave out": ofKind("repository"),
    "Ignored before the run and visible to Git now, so not counted as changes": hidden.map(showPath),
    "Ignored files were moved or removed, and undo cannot restore them": gone.map(showPath),
  });
  for (const gap of gaps) warn(record, gap);
}

function discloseSurprises(record: RunRecord, changed: boolean, dropped: Commit[]): void {
  const { mode } = record.run;
  const entries = aFew(dropped.map(({ id }) => id));
  const wayBack = record.worktree || mode === READ_ONLY ? '"git stash store"' : nameTool("undo_run");
  if (entries) warn(record, `Entries left the checkout's stash, and ${wayBack} puts them back: ${entries}.`);
  if (changed && mode === READ_ONLY) warn(record, "Files changed during this read-only run, perhaps by someone else.");
}

/** Hands a file back as a plain one, in a folder that keeps the run from expiring. Says whether that worked. */
export function rescue({ run }: RunRecord, path: Path, about: FileMode, read: () => Buffer): boolean {
  if (about.kind !== "file" || !isSafePath(path)) return false;
  return succeeds(() => {
    makeFolder(onDisk(rescuePath(run.runId), parentOf(path)));
    removeAll(onDisk(rescuePath(run.runId), path));
    createFile(onDisk(rescuePath(run.runId), path), about, read());
  });
}

/** Git could not say what changed. The user's uncommitted work is then handed back as plain files. */
export async function giveUpMeasuring(record: RunRecord, error: unknown): Promise<undefined> {
  const { code, message } = asFailure(error);
  const { runId } = record.run;
  record.run.changes = record.run.commits = record.run.git = null;
  warn(record, `What changed is unknown: ${message}`);
  fail(record, new Failure(code, `What the worker changed is unknown, so inspect the checkout. ${message}`));
  const baseline = attempt(() => loadBaseline(runPath(runId)));
  if (!baseline) return;
  await forEachGently(baseline.saved, ([path, file]) => {
    if (file) rescue(record, path, file, () => savedBytes(baseline, file));
  });
  if (exists(rescuePath(runId))) warn(record, `The uncommitted files from before the run are in ${rescuePath(runId)}.`);
}
