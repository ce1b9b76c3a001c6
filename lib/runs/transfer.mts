// One function serves apply and undo. It goes by the files, is all or nothing, and names whatever it leaves as it is.

import { nameArgument, nameSwitch } from "../basics/advice.mts";
import { oneLine } from "../basics/budget.mts";
import { asFailure, attempt, invalid, refuse } from "../basics/errors.mts";
import { describeLists } from "../basics/values.mts";
import { forEachGently, NEVER } from "../basics/waits.mts";
import { type Git, repin } from "../git/calls.mts";
import { type Change, pathsOf } from "../git/changes.mts";
import { lstat, type Path, showPath, within } from "../git/checkout-files.mts";
import type { Commit } from "../git/commits.mts";
import type { FolderChange } from "../git/folders.mts";
import { fromTop, surveyAll } from "../git/repositories.mts";
import { reverseFolder, writeSteps } from "../git/restore-files.mts";
import { type Plan, refuseConflicts, reverse } from "../git/restore-plan.mts";
import { type Store, storedContent } from "../git/store.mts";
import {
  type Direction,
  footprintAfter,
  listMarked,
  planFiles,
  planFoldersOf,
  type Scope,
  scopeOf,
} from "./courses.mts";
import { listRenames, listTakenOut, rescue } from "./evidence.mts";
import { isOrMovedTo, loadTraces, ranIn, saveTraces, stateIn, type Traces, updateRelatives } from "./footprints.mts";
import { type RunRecord, recordDecision, rescuePath, storeOf } from "./record.mts";
import { type GitPlan, planGit, type Reversible } from "./transfer-git.mts";

export type Outcome = { files: Path[]; warnings: string[]; commits?: Commit[]; conflicts?: Path[]; branch?: string };
type Transfer = Direction & { force?: boolean };
/** Everything that a transfer will write. */
type Writes = { steps: Change[]; folders: FolderChange[]; moves: GitPlan };

export const showCommit = ({ id, subject }: Commit): string => `${id.slice(0, 10)} ${oneLine(subject, 60)}`.trim();

export async function transfer(record: RunRecord, checkout: Git, request: Transfer): Promise<Outcome> {
  const { undoing } = request;
  const [traces, store] = [loadTraces(record, checkout.root), storeOf(record, checkout)];
  const scope = scopeOf(traces, request);
  const moves = await planGit(store, traces, undoing, scope.isWhole);
  if (undoing && record.late && !request.force) refuseLate(moves.commits);
  const plan = await planFiles(store, traces, scope, request);
  refuseMisfit(traces, scope, plan, request);
  const { steps } = plan;
  const folders = planFoldersOf(traces, scope, steps, undoing);
  const listExposed = await watchIgnored(checkout, steps);
  checkout.signal.throwIfAborted();
  const rescued = undoing ? await rescueOnlyCopies(store, traces, scope, plan) : [];
  const next = { ...traces, here: footprintAfter(traces, scope, plan, folders, undoing) };
  await carryOut(store, { steps, folders, moves }, traces, next, () => noteState(next, scope, steps, undoing));
  attempt(() => updateRelatives(next, undoing ? pathsOf(steps) : []));
  const conflicts = undoing ? [] : listMarked(store, next, plan);
  const warnings = describeLists({
    ...listRemarks(next, scope, plan, request),
    "Resolve the conflict markers in": conflicts.map(showPath),
    [`Undo cannot put these back, so they are in ${rescuePath(record.run.runId)}`]: rescued.map(showPath),
    "These are no longer ignored, so take care not to commit them": (await listExposed()).map(showPath),
  });
  const isIdle = steps.length + moves.later.length + moves.first.length + plan.clashes.length === 0;
  if (isIdle)
    moves.warnings.unshift(
      `The files already are as ${undoing ? "undo" : "apply"} would leave them, so nothing was changed.`,
    );
  const commits = undoing ? moves.commits : undefined;
  return {
    files: pathsOf(steps),
    commits,
    conflicts: undoing ? undefined : conflicts,
    warnings: [...moves.warnings, ...warnings],
  };
}

function refuseLate(commits: Commit[]): never {
  const cause =
    "The evidence was taken some time after the server died, so it may hold edits and commits that are not the worker's.";
  const named = describeLists({ "Undo would take back these commits": commits.map(showCommit) });
  const remedy = `Nothing was changed. Review the patch, and pass ${nameSwitch("force")} to undo it.`;
  refuse("conflict", [cause, ...named, remedy].join(" "), { commits });
}

/** Refuses a clash, and an undo in a checkout that has never had the run. */
function refuseMisfit({ record, here }: Traces, scope: Scope, plan: Plan, { undoing, markers }: Transfer): void {
  const clashes = plan.clashes.filter((path) => !scope.optional.has(path));
  const byHand = `Move those edits aside, leave those files out of ${nameArgument("paths")}, or merge the patch by hand.`;
  const byMarkers = markers
    ? "Markers go only once into a text file that both sides have."
    : `Pass ${nameSwitch("markers")} to merge text with conflict markers.`;
  if (clashes.length > 0) refuseConflicts(clashes, undefined, undoing ? byHand : `${byMarkers} ${byHand}`);
  const home = record.appliedTo ?? record.checkout.root;
  if (undoing && plan.steps.length + here.present.length === 0 && !isOrMovedTo(home, here.root)) {
    invalid(
      `The run's changes are not in that checkout. Leave ${nameArgument("workspacePath")} out to undo it in ${home}.`,
    );
  }
}

function noteState(traces: Traces, { isWhole }: Scope, steps: Change[], undoing: boolean): void {
  const state =
    isWhole && !undoing && traces.here.declined.length === 0
      ? "applied"
      : stateIn(traces, new Set(traces.here.present), undoing && steps.length > 0);
  recordDecision(traces.record, { state, appliedTo: traces.here.root });
}

/** What a caller would not expect from the list of files. */
function listRemarks(
  { record, evidence, here, elsewhere }: Traces,
  scope: Scope,
  plan: Plan,
  request: Transfer,
): Record<string, string[]> {
  const [written, present] = [new Set(pathsOf(plan.steps)), new Set(here.present)];
  const withheld =
    request.paths || ranIn(record, here.root) ? [] : pathsOf(evidence.ignored.filter(({ after }) => after));
  const ofApply = (): Record<string, string[]> => ({
    "This takes out uncommitted work from before the run, which undo gives back": listTakenOut(
      record.run.runId,
      evidence,
    )
      .filter((path) => written.has(path))
      .map(showPath),
    [`Undo found these without the run's change, so they get it only when ${nameArgument("paths")} names them`]:
      here.declined.map(showPath),
    [`Ignored files are written only when ${nameArgument("paths")} names them`]: withheld
      .filter((path) => !present.has(path))
      .map(showPath),
  });
  const others = elsewhere.filter((each) => each.present.length > 0).map(({ root }) => root);
  return {
    "Cannot restore what was too large, unreadable or unsafely named": scope.unsaved.map(({ path }) => showPath(path)),
    "These ignored files have changed again since, and stay as they are": plan.clashes.map(showPath),
    ...(request.undoing ? { "The run is still in": others } : ofApply()),
  };
}

/** Returns a way to list the ignored files that the steps bring into Git's sight. Only a `.gitignore` can do that. */
async function watchIgnored(checkout: Git, steps: Change[]): Promise<() => Promise<Path[]>> {
  if (!steps.some(({ path }) => /(^|\/)\.gitignore$/.test(path))) return async () => [];
  const repo = { ...(await repin(checkout)), signal: NEVER };
  const wasIgnored = within(fromTop(await surveyAll(repo), ({ found }) => found.ignored));
  const written = new Set(pathsOf(steps));
  return async () =>
    fromTop(await surveyAll(repo), ({ found }) => found.listed.keys()).filter(
      (path) => wasIgnored(path) && !written.has(path),
    );
}

/** What an undo would otherwise lose: files that were moved in from out of Git's sight, and those it cannot restore. */
async function rescueOnlyCopies(
  store: Store,
  { record, evidence, here }: Traces,
  scope: Scope,
  { steps, clashes }: Plan,
): Promise<Path[]> {
  const [pairs, stuck] = [new Map(here.pairs.map((pair) => [pair.path, pair])), new Set(clashes)];
  const changedAgain = evidence.ignored
    .filter(({ path }) => stuck.has(path))
    .map((change) => pairs.get(change.path) ?? change);
  const lost = ranIn(record, here.root) ? [...listMovedIn(record, here.root, steps), ...scope.unsaved] : [];
  const rescued: Path[] = [];
  await forEachGently([...changedAgain, ...lost], ({ path, before }) => {
    if (before && rescue(record, path, before, () => storedContent(store, before.id))) rescued.push(path);
  });
  return rescued;
}

function listMovedIn({ run, createdAt }: RunRecord, root: string, steps: Change[]): Change[] {
  const old = steps.filter(({ path, after }) => !after && (lstat(root, path)?.birthtimeMs || NaN) < createdAt);
  if (old.length === 0) return [];
  const renamed = new Set(listRenames(run.runId).map(([, path]) => path));
  const restored = new Set(steps.map(({ after }) => after?.id));
  return old.filter(({ path, before }) => !renamed.has(showPath(path)) && !restored.has(before?.id));
}

/** All or nothing, so a cancel is ignored here. The footprint is saved first, so that a kill loses no part of it. */
async function carryOut(
  store: Store,
  { steps, folders, moves }: Writes,
  was: Traces,
  next: Traces,
  finish: () => void,
): Promise<void> {
  const reversals: Reversible["takeBack"][] = [];
  const done: Change[] = [];
  const takeAll = async (actions: Reversible[]): Promise<void> => {
    for (const { take, takeBack } of actions) {
      reversals.push(takeBack);
      await take();
    }
  };
  const files: Reversible = {
    take: () => writeSteps(store, steps, folders, done),
    takeBack: () => writeSteps(store, done.map(reverse), folders.map(reverseFolder)),
  };
  saveTraces({ ...next, here: { ...next.here, unfinished: true } });
  try {
    await takeAll([...moves.first, files, ...moves.later]);
    finish();
  } catch (error) {
    for (const takeBack of reversals.reverse()) await takeBack?.();
    attempt(() => saveTraces(was));
    const { code, message, details } = asFailure(error);
    refuse(code, code === "conflict" ? message : `${message} Nothing was changed.`, details);
  }
  attempt(() => saveTraces(next));
}
