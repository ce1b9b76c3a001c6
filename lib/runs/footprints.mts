// A footprint is what a run has left in one checkout. It lets apply and undo reverse each other exactly, and gives the
// run its state. It never decides whether they act: the files do.

import { exists, writeWhole } from "../basics/files.mts";
import { require } from "../basics/runtime.mts";
import { BOOLEAN, having, listOf, readStored, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { CHANGE, type Change, changesFile, isRestorable, pathsOf } from "../git/changes.mts";
import { LONGEST_LISTING, type Path } from "../git/checkout-files.mts";
import { FOLDER_CHANGE } from "../git/folders.mts";
import { includedIn, listRunsInCopy } from "./copies.mts";
import { type Evidence, loadEvidence } from "./evidence.mts";
import { migratePairs } from "./migration.mts";
import { isLive, type RunRecord, recordDecision, runPath } from "./record.mts";

const FOOTPRINT = having(
  {
    root: TEXT,
    /** The paths that have the run's change. */
    present: TEXTS,
    /** Those that an undo found without it. Someone took it out, so it comes back only on request. */
    declined: TEXTS,
    /** A file as it last was here without the run and with it, where that is not as the run itself had it. */
    pairs: listOf(CHANGE),
    folders: listOf(FOLDER_CHANGE),
  },
  /** Set during an apply or undo, so that a repeat knows to finish it. */
  { unfinished: BOOLEAN },
);
export type Footprint = TypeOf<typeof FOOTPRINT>;
/** A run with its footprints, and the one of those in the checkout at hand. */
export type Traces = { record: RunRecord; evidence: Evidence; here: Footprint; elsewhere: Footprint[] };

const footprintsPath = ({ run }: RunRecord): string => runPath(run.runId, "footprints.json");
export const isTransferable = (change: Change): boolean => changesFile(change) && isRestorable(change);
/** A checkout that is gone is taken to have moved to `root`. */
export const isOrMovedTo = (earlier: string, root: string): boolean => earlier === root || !exists(earlier);

/** What must be in a checkout for a run to count as applied. A copy's ignored files come only on request. */
function essentialPaths(record: RunRecord, { changes, ignored }: Evidence, root: string): Path[] {
  const all = ranIn(record, root) ? [...changes, ...ignored] : changes;
  return pathsOf(all.filter(isTransferable));
}

export const ranIn = (record: RunRecord, root: string): boolean =>
  !record.copy && isOrMovedTo(record.checkout.root, root);

function loadFootprints(record: RunRecord, evidence: Evidence): Footprint[] {
  if (exists(footprintsPath(record))) return readStored(footprintsPath(record), listOf(FOOTPRINT), LONGEST_LISTING);
  if (record.state !== "applied") return [];
  const root = record.appliedTo ?? record.checkout.root;
  const present = essentialPaths(record, evidence, root);
  return [{ root, present, declined: [], pairs: migratePairs(evidence), folders: evidence.folders }];
}

export function loadTraces(record: RunRecord, root: string): Traces {
  const evidence = loadEvidence(record.run.runId);
  const all = loadFootprints(record, evidence);
  const here = all.find((each) => each.root === root) ?? all.find((each) => isOrMovedTo(each.root, root));
  const blank = { present: [], declined: [], pairs: [], folders: [] };
  return { record, evidence, here: { ...(here ?? blank), root }, elsewhere: all.filter((each) => each !== here) };
}

export function saveTraces({ record, here, elsewhere }: Traces): void {
  writeWhole(footprintsPath(record), JSON.stringify([here, ...elsewhere]));
}

/** `isDone` says that an undo has just taken something out. A run that was never in keeps waiting for a decision. */
export function stateIn({ record, evidence, here }: Traces, present: Set<Path>, isDone = false): RunRecord["state"] {
  const { state, appliedTo = here.root } = record;
  const wasHere = (state === "applied" || state === "partial") && appliedTo === here.root;
  if (present.size === 0) return isDone || wasHere ? "undone" : state;
  return essentialPaths(record, evidence, here.root).every((path) => present.has(path)) ? "applied" : "partial";
}

const includesRun = (later: RunRecord, { run }: RunRecord): boolean =>
  includedIn(later).some((each) => each.run.runId === run.runId);

/** The runs that an isolated run includes, and those that include it. */
function listRelatives(record: RunRecord): RunRecord[] {
  const later = listRunsInCopy(record).filter((each) => includesRun(each, record));
  return [...includedIn(record), ...later].filter((each) => !isLive(each) && each.run.changes);
}

/** An earlier run comes and goes with a follow-up that includes it, and a follow-up loses what is `takenOut` of it. */
export function updateRelatives(decided: Traces, takenOut: Path[]): void {
  const { root } = decided.here;
  const relatives = listRelatives(decided.record).map((record) => loadTraces(record, root));
  const gone = new Set(takenOut);
  for (const { record, here } of relatives) {
    if (includesRun(record, decided.record)) here.present = here.present.filter((path) => !gone.has(path));
  }
  for (const traces of relatives) {
    const present = new Set([decided, ...relatives].flatMap((other) => pathsBroughtBy(other, traces)));
    const state = stateIn(traces, present);
    saveTraces(traces);
    if (state !== traces.record.state) recordDecision(traces.record, { state, appliedTo: root });
  }
}

/** The paths of a run that are in the checkout by way of `other`. A follow-up that changed nothing holds the same work. */
function pathsBroughtBy(other: Traces, { record, evidence, here }: Traces): Path[] {
  if (other.record === record) return here.present;
  const isSameWork = (): boolean => require("node:util").isDeepStrictEqual(other.evidence.changes, evidence.changes);
  if (!includesRun(other.record, record) && !isSameWork()) return [];
  const theirs = new Set(other.here.present);
  const isWhole = theirs.size > 0 && stateIn(other, theirs) === "applied";
  return essentialPaths(record, evidence, here.root).filter((path) => isWhole || theirs.has(path));
}
