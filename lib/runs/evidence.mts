// Measuring needs only what is on disk, so a live server, its watchdog and a later server all do it the same way.

import { nameArgument, nameSwitch, nameTool } from "../basics/advice.mts";
import { asFailure, attempt, Failure, succeeds } from "../basics/errors.mts";
import { exists, makeFolder, removeAll, writeWhole } from "../basics/files.mts";
import { having, listOf, readStored, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { describeLists, isNotIn, unique } from "../basics/values.mts";
import { forEachGently, together } from "../basics/waits.mts";
import { type Baseline, loadBaseline, saveBaseline, savedFile } from "../git/baseline.mts";
import { type Git, repin } from "../git/calls.mts";
import { CHANGE, type Change, changesFile, compose, isRestorable, isSaved, leftOut, pathsOf } from "../git/changes.mts";
import {
  type Content,
  createFile,
  type FileMode,
  isSafePath,
  LONGEST_LISTING,
  lstat,
  onDisk,
  type Path,
  parentOf,
  showPath,
  viewOf,
  within,
} from "../git/checkout-files.mts";
import { listRefs, stampRefs } from "../git/commits.mts";
import { compare, type Differences } from "../git/compare.mts";
import { pointLinksBack } from "../git/copy-links.mts";
import { compareFolders, composeFolders, FOLDER_CHANGE, type Folders, listFolders } from "../git/folders.mts";
import { loadPatchIndex, writePatch } from "../git/patch.mts";
import { ignoredIn, listUncommitted, type Surveyed, surveyAll } from "../git/repositories.mts";
import { keepObjects } from "../git/restore-git.mts";
import { reverse } from "../git/restore-plan.mts";
import { describeSurvey, type Survey, stagedIn } from "../git/status.mts";
import { keepFile, type Side, type Store } from "../git/store.mts";
import { READ_ONLY } from "../workers/configuration.mts";
import { migrateBaseline, migrateEvidence } from "./migration.mts";
import { beginMoves, beginNested, joinCommits, MOVES, measureMoves, measureNested, NESTED, OUTCOME } from "./moves.mts";
import { fail, type RunRecord, rescuePath, runPath, storeOf, timeOf, warn } from "./record.mts";

const WORK = {
  changes: listOf(CHANGE),
  /** The changes to ignored files, which no patch shows. In place, only to those that were there before, or moved. */
  ignored: listOf(CHANGE),
  folders: listOf(FOLDER_CHANGE),
  /** The paths that `git status` listed at the two ends, and those that it called ignored at the first. */
  uncommitted: having({ before: TEXTS, after: TEXTS }, { ignored: TEXTS }),
};
const CARRIED = having(WORK);
const EVIDENCE = having(
  {
    ...WORK,
    ...MOVES,
    nested: listOf(NESTED),
    /** Paths that the changes leave out for having been ignored. */
    hidden: TEXTS,
    /** In a copy, the workers' ignored files and folders that were too much to keep. */
    unkept: TEXTS,
  },
  {
    ...OUTCOME,
    /** What earlier runs did in the same copy. The lists above include it. */
    carried: CARRIED,
    /** The files that a setup made, which the checkout does not have. */
    generated: TEXTS,
    /** The warnings that the last measuring gave the run, and the next replaces. */
    warnings: TEXTS,
  },
);
type Carried = TypeOf<typeof CARRIED>;
export type Evidence = TypeOf<typeof EVIDENCE>;
/** Where a worker runs, and what its changes are measured against. */
export type Site = { repo: Git; baseline: Baseline; refsStamp?: string };
/** A place that is ready for a first worker. `admit` may refuse it, once Git has said what is uncommitted there. */
export type Outset = { repo: Git; carried?: Carried; generated?: Path[]; admit?: (found: Survey) => void };

export const loadEvidence = (runId: string): Evidence =>
  readStored(runPath(runId, "evidence.json"), EVIDENCE, LONGEST_LISTING, migrateEvidence);
const saveEvidence = (runId: string, evidence: Evidence): void =>
  writeWhole(runPath(runId, "evidence.json"), JSON.stringify(evidence));
export const baselineOf = (runId: string): Baseline => loadBaseline(runPath(runId), migrateBaseline);

const carry = ({ changes, ignored, folders, uncommitted }: Carried): Carried => ({
  changes,
  ignored,
  folders,
  uncommitted,
});

/** Takes the run's one baseline, describes the checkout, and keeps what undo would need of each index. */
export async function beginEvidence(record: RunRecord, { repo, admit, generated, ...outset }: Outset): Promise<Site> {
  const { run, copy } = record;
  const carried = outset.carried && carry(outset.carried);
  const refsStamp = stampRefs(repo);
  const [all, refs] = await together(surveyAll(repo, { inspect: true, refresh: copy !== undefined }), listRefs(repo));
  admit?.(all[0].found);
  const [snapshot, moves, nested, , baseline] = await together(
    describeSurvey(repo, all[0].found),
    beginMoves(all[0], refs),
    beginNested(all),
    keepStaged(record, copy || run.mode === READ_ONLY ? [] : all),
    saveBaseline(all, runPath(run.runId), pathsOf(carried?.changes ?? []), listStillHidden(record, all)),
  );
  const work = carried ?? {
    changes: [],
    ignored: [],
    folders: [],
    uncommitted: { before: listUncommitted(all), after: [], ignored: [...baseline.ignored.keys()] },
  };
  saveEvidence(run.runId, { ...work, ...moves, nested, hidden: [], unkept: [], carried, generated });
  run.gitBefore = snapshot;
  return { repo, baseline, refsStamp };
}

/** What the run before kept out of its patch for having been ignored is no less secret for a follow-up. */
function listStillHidden({ includes, continues }: RunRecord, all: Surveyed[]): Path[] {
  const hidden = [includes, continues].flatMap((runId) => (runId && attempt(() => loadEvidence(runId).hidden)) || []);
  return listUncommitted(all).filter(within(hidden));
}

async function keepStaged(record: RunRecord, all: Surveyed[]): Promise<void> {
  for (const { path, repo, found } of all) {
    const stages = stagedIn(found).flatMap(([, entries]) => entries);
    await keepObjects(storeOf(record, repo), path, [], stages);
  }
}

type Found = Omit<Differences, "unrecorded"> & Carried & { unkept: Path[]; own: Path[] };
type Sight = { now: Surveyed[]; foldersNow: Folders };
/** Undefined if it cannot be known. */
type ReadOriginal = (path: Path) => Side | undefined;
type Finding = { inCopy?: boolean; checking?: boolean; sight?: Sight; readOriginal?: ReadOriginal };

/** The repositories and folders as they are. The folders are walked while Git is busy, so its calls start first. */
async function lookAgain(repo: Git, baseline: Baseline): Promise<Sight> {
  const walk = (): Promise<Folders> => listFolders(repo.root, baseline.ignored.keys());
  const [now, folders] = await together(
    surveyAll(repo, { known: baseline.repositories }),
    baseline.folders ? new Promise(setImmediate).then(walk) : [],
  );
  const isIgnored = within(ignoredIn(now).filter(isNotIn(baseline.ignored.keys())));
  return { now, foldersNow: new Map([...folders].filter(([path]) => !isIgnored(path))) };
}

/** All the work in a place as it is now, that of earlier runs included. `own` are the paths that this run changed. */
export async function findWork(
  store: Store,
  baseline: Baseline,
  earlier: Partial<Evidence>,
  finding: Finding = {},
): Promise<Found> {
  const [{ repo }, { carried, generated }] = [store, earlier];
  const { now, foldersNow } = finding.sight ?? (await lookAgain(repo, baseline));
  const latest = await compare(store, baseline, now, finding.inCopy);
  if (finding.inCopy) pointLinksBack(store, [...latest.changes, ...latest.ignored]);
  const [isGenerated, isVisible] = [new Set(generated), new Set(latest.hidden)];
  for (const change of latest.changes) if (isGenerated.has(change.path)) change.before = null;
  if (finding.inCopy)
    recallOriginals([...(carried?.ignored ?? []), ...latest.ignored], earlier.ignored ?? [], finding.readOriginal);
  const own = pathsOf([...latest.changes, ...latest.ignored].filter(changesFile));
  const unseen = compose(carried?.ignored ?? [], latest.ignored).filter(changesFile);
  // A file that an earlier run made is no secret of the user's, so it joins the changes once it is not ignored.
  const wasMade = new Set(pathsOf(carried?.ignored.filter(({ before }) => !before) ?? []));
  const plain = unseen.filter(({ path }) => wasMade.has(path) && isVisible.has(path));
  const [changes, ignored] = [
    compose(carried?.changes ?? [], [...latest.changes, ...plain]),
    unseen.filter(isNotIn(plain)),
  ];
  markChecked([...changes, ...ignored], [...(earlier.changes ?? []), ...(earlier.ignored ?? [])], finding.checking);
  const tooMuch = pathsOf(ignored.filter((each) => each.after && !each.by && !isRestorable(each)));
  const unkept = finding.inCopy ? [...tooMuch, ...latest.unrecorded] : [];
  const hidden = latest.hidden.filter(isNotIn(pathsOf(plain)));
  const folders = composeFolders(carried?.folders ?? [], compareFolders(repo.root, baseline.folders, foldersNow, own));
  const uncommitted = { before: [], ...earlier.uncommitted, after: listUncommitted(now) };
  return { changes, ignored, folders, uncommitted, hidden, unkept, staged: latest.staged, own };
}

/** A file in a folder that was too large to save is, as it was, in an earlier measuring or still in the checkout. */
function recallOriginals(changes: Change[], earlier: Change[], readOriginal?: ReadOriginal): void {
  const known = new Map(earlier.filter(isRestorable).map(({ path, before }) => [path, before]));
  for (const change of changes.filter(({ before, after }) => after && isSaved(after) && !isSaved(before))) {
    const original = known.has(change.path) ? known.get(change.path) : readOriginal?.(change.path);
    if (original !== undefined) change.before = original;
  }
}

/** The checkout's file, or its absence, unless it has changed since the copy's first run began. */
function keepOriginal({ checkout: { root }, copy }: RunRecord, store: Store, path: Path): Side | undefined {
  const stats = attempt(() => viewOf(root)(path));
  return !stats || stats.ctimeMs < timeOf(copy?.name ?? "") ? keepFile(store, root, path, stats) : undefined;
}

/** The work in a finished run's copy as it is now. `edits` are what someone has changed there since the run. */
export async function findLaterWork(
  store: Store,
  runId: string,
): Promise<Found & { edits: Change[]; ignoredEdits: Change[] }> {
  const evidence = loadEvidence(runId);
  const work = await findWork(store, baselineOf(runId), evidence, { inCopy: true });
  const since = (list: "changes" | "ignored"): Change[] =>
    compose(evidence[list].map(reverse), work[list]).filter(changesFile);
  return { ...work, edits: since("changes"), ignoredEdits: since("ignored") };
}

/** Brings the run's evidence up to now. Says whether a worker of this run has changed a file. */
export async function measure(record: RunRecord, site: Site): Promise<boolean> {
  const { run, copy, checking } = record;
  site.repo = await repin(site.repo);
  const { repo, baseline } = site;
  const [store, earlier] = [storeOf(record, repo), loadEvidence(run.runId)];
  const [sight, refs] = await together(
    lookAgain(repo, baseline),
    site.refsStamp === stampRefs(repo) ? earlier.refsAtStart : listRefs(repo),
  );
  const { now } = sight;
  const readOriginal: ReadOriginal = (path) => keepOriginal(record, store, path);
  const [{ staged, own, ...work }, top, inner, snapshot] = await together(
    findWork(store, baseline, earlier, { inCopy: copy !== undefined, checking, sight, readOriginal }),
    measureMoves(now[0], earlier, refs, copy !== undefined),
    measureNested(store, baseline, now, earlier.nested, copy !== undefined),
    describeSurvey(repo, now[0].found),
  );
  const { changes, ignored } = work;
  const changed = own.some(isNotIn(pathsOf([...changes, ...ignored].filter(({ by }) => by))));
  const nested = inner.nested.map((each) => ({ ...each, changes: staged.get(each.path) ?? [] }));
  const evidence = { ...earlier, ...top.moves, ...work, nested };
  // What a check builds in a copy is nobody's work, and a file that was moved in place is named by its old path.
  const named = ignored.filter(({ before, by }) => (copy ? !by : before));
  const warnings = listWarnings(record, { ...evidence, ignored: named }, listVanished(site), changed);
  saveEvidence(run.runId, { ...evidence, warnings });
  const summary = await writePatch(store, changes);
  run.changes = { ...summary, ignored: pathsOf(named).map(showPath), ignoredCount: named.length };
  run.commits = joinCommits([top.commits ?? [], inner.commits].flat());
  run.git = snapshot;
  run.warnings = unique([...run.warnings.filter(isNotIn(earlier.warnings ?? [])), ...warnings]);
  return changed;
}

/** Marks the files that only a check wrote, going by what they were at the last measuring. */
function markChecked(changes: Change[], earlier: Change[], afterCheck = false): void {
  const known = new Map(earlier.filter(changesFile).map((change) => [change.path, change]));
  for (const change of changes.filter(changesFile)) {
    const last = known.get(change.path);
    const isAsItWas = last && !changesFile({ before: last.after, after: change.after });
    change.by = isAsItWas || afterCheck ? (last ? last.by : "check") : undefined;
  }
}

/** The caches and installed dependencies that are gone. The other ignored files are among the changes. */
const listVanished = ({ repo: { root }, baseline: { ignored, saved, folders } }: Site): Path[] =>
  [...ignored.keys()].filter((path) => !saved.has(path) && !folders?.has(path) && !lstat(root, path));

function listWarnings({ run, copy }: RunRecord, evidence: Evidence, vanished: Path[], changed: boolean): string[] {
  const { changes, ignored, hidden, dropped = [] } = evidence;
  const names = (list: Change[]): string[] => pathsOf(list).map(showPath);
  const undo = nameTool("undo_run") + (run.mode === READ_ONLY ? ` with ${nameSwitch("force")}` : "");
  const held = copy
    ? `Ignored files were written or removed. The run keeps them, and ${nameTool("apply_run")} takes only those named in ${nameArgument("paths")}`
    : `Ignored files were overwritten or removed, and ${undo} restores them`;
  const lists = describeLists({
    [held]: names(ignored.filter(isRestorable)),
    "Ignored files changed that were too much to save, so the run cannot restore them": names(
      ignored.filter((each) => !isRestorable(each)),
    ),
    "Caches or installed dependencies were moved or removed, and the run cannot restore them": vanished.map(showPath),
    "Over 100 MiB, unreadable or not a name for Git; the patch, apply and undo leave out": names(leftOut(changes)),
    "Ignored before the run and visible to Git now, so not in the patch": hidden.map(showPath),
    [`Entries left the checkout's stash, and ${undo} puts them back`]: (copy ? [] : dropped).map(({ id }) => id),
  });
  const surprise = changed && run.mode === READ_ONLY;
  return surprise ? [...lists, "Files changed during this read-only run, perhaps by someone else."] : lists;
}

/** Hands a file back as a plain one, in a folder that keeps the run from expiring. Says whether that worked. */
export function rescue({ run }: RunRecord, path: Path, about: FileMode, read: () => Content): boolean {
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
  const baseline = attempt(() => baselineOf(runId));
  if (!baseline) return;
  await forEachGently(baseline.saved, ([path, file]) => {
    if (file) rescue(record, path, file, () => savedFile(baseline, file));
  });
  if (exists(rescuePath(runId))) warn(record, `The uncommitted files from before the run are in ${rescuePath(runId)}.`);
}

/** A run's renames, each as its old and new name, as results show them. */
export function listRenames(runId: string): [string, string][] {
  const index = exists(runPath(runId, "patch.json")) ? loadPatchIndex(runPath(runId)) : [];
  return index.flatMap(({ path, from }): [string, string][] => (from ? [[from, path]] : []));
}

/** The files whose uncommitted work a run removed or reverted, as opposed to moving or committing it. */
export function listTakenOut(runId: string, { changes, uncommitted, start, end }: Evidence): Path[] {
  const [was, is] = [new Set(uncommitted.before), new Set(uncommitted.after)];
  const isReverted = ({ path, index }: Change): boolean => !is.has(path) && !(index && start.head !== end.head);
  const gone = changes.filter((each) => was.has(each.path) && changesFile(each) && (!each.after || isReverted(each)));
  const renamed = new Set(gone.length > 0 ? listRenames(runId).map(([from]) => from) : []);
  return pathsOf(gone).filter((path) => !renamed.has(showPath(path)));
}
