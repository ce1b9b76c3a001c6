// What an apply or undo means for each file of a run, given what the run and those before it have left in the checkout.

import { isNotIn, unique } from "../basics/values.mts";
import { type Change, changesFile, leftOut, pathsOf } from "../git/changes.mts";
import { type Path, viewOf, within } from "../git/checkout-files.mts";
import { type FolderChange, foldersAround } from "../git/folders.mts";
import { holdsMarkers, withoutMarkers } from "../git/markers.mts";
import { planFolders, reverseFolder } from "../git/restore-files.mts";
import { holdsChange, type Plan, planSteps, reverse } from "../git/restore-plan.mts";
import { keepFile, type Side, type Store } from "../git/store.mts";
import { includedIn } from "./copies.mts";
import { type Footprint, isTransferable, loadTraces, ranIn, type Traces } from "./footprints.mts";
import type { RunRecord } from "./record.mts";
import { selectPaths } from "./selection.mts";

export type Direction = { undoing: boolean; paths?: string[]; markers?: boolean };
/** The paths that an apply or undo is about. `optional` are ignored files, which never block it. */
export type Scope = {
  wanted: Path[];
  unwanted: Path[];
  optional: Set<Path>;
  unsaved: Change[];
  isWhole: boolean;
  /** From without the run to with it, leaving out what earlier applies and undos found. */
  routesOf: (path: Path) => Change[];
  /** Whether a file is just as a run that this one includes left it, however it got there: by a branch, say. */
  isStage: (path: Path, now: Side) => boolean;
};

const byPath = <T extends { path: Path }>(items: T[]): Map<Path, T> => new Map(items.map((item) => [item.path, item]));
const isSameSide = (before: Side, after: Side): boolean => !changesFile({ before, after });
const labelOf = ({ run }: RunRecord): string => `run ${run.runId}`;

/** The changes of the runs that this one includes: all, and those that they have brought into the checkout themselves. */
function listEarlier({ record, here: { root } }: Traces): { all: Change[]; present: Change[] } {
  const runs = includedIn(record)
    .reverse()
    .map((earlier) => loadTraces(earlier, root));
  const present = runs.flatMap(({ evidence, here }) => {
    const names = new Set(here.present);
    return evidence.changes.filter((change) => names.has(change.path) && isTransferable(change));
  });
  return { all: runs.flatMap(({ evidence }) => evidence.changes), present };
}

export function scopeOf(traces: Traces, { undoing, paths: given }: Direction): Scope {
  const { record, evidence, here } = traces;
  const { all, present } = listEarlier(traces);
  const stages = new Set(all.map(({ path, after }) => `${after?.id} ${path}`));
  const [own, earlier] = [byPath([...evidence.ignored, ...evidence.changes].filter(isTransferable)), byPath(present)];
  const ignored = new Set(pathsOf(evidence.ignored));
  const known = unique([...own.keys(), ...earlier.keys(), ...pathsOf(here.pairs)]);
  const ordinary = known.filter((path) => !ignored.has(path));
  const unasked = ranIn(record, here.root) ? ignored : new Set(undoing ? here.present : []);
  const unrecorded = pathsOf(leftOut(evidence.changes));
  const onRequest = [...ignored].filter((path) => !unasked.has(path));
  const named = given && selectPaths(record, [...ordinary, ...unrecorded, ...unasked], onRequest, given);
  const declined = new Set(undoing ? [] : here.declined);
  const comesUnasked = (path: Path): boolean => !declined.has(path) && (!ignored.has(path) || unasked.has(path));
  const isWanted = (path: Path): boolean => (named ? named.has(path) : comesUnasked(path));
  const [wanted, unwanted] = [known.filter(isWanted), known.filter((path) => !isWanted(path))];
  const unsaved = leftOut([...evidence.changes, ...evidence.ignored]).filter(({ path }) => isWanted(path));
  const routesOf = (path: Path): Change[] => {
    const [first, change] = [earlier.get(path), own.get(path)];
    // A follow-up's changes leave out a file that it changed back.
    const whole = change ?? (first && { path, before: first.before, after: first.before });
    return whole ? (first ? [{ path, before: first.after, after: whole.after }, whole] : [whole]) : [];
  };
  const optional = new Set(named && !undoing ? [] : wanted.filter((path) => ignored.has(path)));
  return {
    wanted,
    unwanted,
    optional,
    unsaved,
    routesOf,
    isStage: (path, now) => own.has(path) && stages.has(`${now?.id} ${path}`),
    isWhole: !named || ordinary.every((path) => named.has(path)),
  };
}

/** A change that the user took out before an undo, as with `git stash`, counts again once they have brought it back. */
export function noteReturned(store: Store, { evidence, here }: Traces): void {
  const [changes, look] = [byPath([...evidence.changes, ...here.pairs]), viewOf(here.root)];
  const isBack = (path: Path): boolean => {
    const change = changes.get(path);
    return change !== undefined && holdsChange(keepFile(store, here.root, path, look(path)), change);
  };
  const returned = here.declined.filter(isBack);
  here.present = [...here.present, ...returned];
  here.declined = here.declined.filter(isNotIn(returned));
}

export function planFiles(
  store: Store,
  { record, here }: Traces,
  scope: Scope,
  { undoing, markers }: Direction,
): Promise<Plan> {
  const [pairs, present] = [byPath(here.pairs), new Set(markers ? here.present : [])];
  const name = labelOf(record);
  return planSteps(store, scope.wanted, (path, now) => {
    const [pair, exact] = [pairs.get(path), scope.optional.has(path)];
    const routes = pair ? [pair, ...scope.routesOf(path)] : scope.routesOf(path);
    const isMarked = pair && holdsMarkers(store, pair.after, name);
    if (undoing) {
      const [before, from] = (isMarked && withoutMarkers(store, pair.after, now, name)) || [];
      return before
        ? { routes: [{ path, before, after: pair?.before ?? null }], from }
        : { routes: routes.map(reverse), exact };
    }
    if (isMarked && holdsMarkers(store, now, name)) return { routes: [{ path, before: now, after: now }] };
    if (scope.isStage(path, now)) routes.push({ ...routes[routes.length - 1], before: now });
    // Markers are written once: what clashes with them is their resolution.
    const label = markers && !(isMarked && present.has(path)) ? name : undefined;
    // A route that changes nothing merges with anything, so it comes last.
    return { routes: [...routes.filter(changesFile), ...routes.filter((route) => !changesFile(route))], exact, label };
  });
}

/** The files that hold the run's conflict markers once the plan is carried out. */
export function listMarked(store: Store, { record, here }: Traces, { steps, settled }: Plan): Path[] {
  const merged = new Set(pathsOf(here.pairs));
  return pathsOf(
    [...steps, ...settled].filter(({ path, after }) => merged.has(path) && holdsMarkers(store, after, labelOf(record))),
  );
}

/** The files that an earlier transfer left without some of the run's lines, as the undo of a run that shared them does. */
export async function listIncomplete(store: Store, { here }: Traces, { wanted, routesOf }: Scope): Promise<Path[]> {
  const merged = pathsOf(here.pairs).filter(within(wanted));
  const names = merged.filter((path) => routesOf(path).length > 0);
  return pathsOf((await planSteps(store, names, (path) => ({ routes: routesOf(path) }))).steps);
}

/** Folders come and go with the files in them. One that leads to none of the run's files goes with the whole run. */
export function planFoldersOf(
  { evidence, here }: Traces,
  scope: Scope,
  steps: Change[],
  undoing: boolean,
): FolderChange[] {
  const [around, aside] = [pathsOf(steps), scope.unwanted].map(foldersAround);
  const all = [...byPath([...evidence.folders, ...here.folders]).values()];
  const known = all.filter(({ path }) => around.has(path) || (scope.isWhole && !aside.has(path)));
  return planFolders(here.root, steps, undoing ? known.map(reverseFolder) : known);
}

/**
 * The footprint that a plan leaves. It learns nothing from the files that need no step if none does, or if the last
 * transfer was cut short.
 */
export function footprintAfter(
  { here }: Traces,
  scope: Scope,
  plan: Plan,
  folders: FolderChange[],
  { undoing, markers }: Direction,
): Footprint {
  const [pairs, present, declined] = [byPath(here.pairs), new Set(here.present), new Set(here.declined)];
  const note = (pair: Change): unknown => {
    const [usual] = scope.routesOf(pair.path);
    const isUsual = usual && isSameSide(usual.before, pair.before) && isSameSide(usual.after, pair.after);
    return isUsual ? pairs.delete(pair.path) : pairs.set(pair.path, pair);
  };
  // A repeat that only mends a file does not show it without the run, and must not become all that undo takes out.
  for (const step of plan.steps)
    if (undoing || markers || !present.has(step.path)) note(undoing ? reverse(step) : step);
  for (const found of plan.steps.length > 0 && !here.unfinished ? plan.settled : []) {
    const { path } = found;
    if (undoing && present.has(path) && changesFile(pairs.get(path) ?? scope.routesOf(path)[0])) declined.add(path);
    // What an apply finds already in place is the user's own, and no undo takes it out.
    if (!undoing && !present.has(path) && !pairs.has(path)) note(found);
  }
  for (const path of undoing ? pathsOf(plan.steps) : scope.wanted) declined.delete(path);
  for (const path of scope.wanted) present[undoing ? "delete" : "add"](path);
  const known = foldersAfter(here.folders, folders, undoing, plan.steps.length > 0);
  return {
    root: here.root,
    present: [...present],
    declined: [...declined],
    pairs: [...pairs.values()],
    folders: known,
  };
}

function foldersAfter(
  earlier: FolderChange[],
  planned: FolderChange[],
  undoing: boolean,
  hasSteps: boolean,
): FolderChange[] {
  const known = byPath(earlier);
  for (const folder of planned) {
    const isNews = folder.before !== folder.after || (!undoing && hasSteps && !known.has(folder.path));
    if (isNews) known.set(folder.path, undoing ? reverseFolder(folder) : folder);
  }
  return [...known.values()];
}
