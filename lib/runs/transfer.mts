// One function serves apply and undo. It goes by the files, is all or nothing, and names whatever it leaves as it is.

import { nameArgument, nameSwitch } from "../basics/advice.mts";
import { oneLine } from "../basics/budget.mts";
import { asFailure, attempt, invalid, refuse } from "../basics/errors.mts";
import { describeLists, isNotIn } from "../basics/values.mts";
import { forEachGently, NEVER } from "../basics/waits.mts";
import { type Git, repin } from "../git/calls.mts";
import { type Change, pathsOf } from "../git/changes.mts";
import { describePaths, lstat, nameOf, type Path, showPath, within } from "../git/checkout-files.mts";
import type { Commit } from "../git/commits.mts";
import type { FolderChange } from "../git/folders.mts";
import { ignoredIn, listUncommitted, surveyAll } from "../git/repositories.mts";
import { reverseFolder, writeSteps } from "../git/restore-files.mts";
import { type Plan, refuseConflicts, reverse } from "../git/restore-plan.mts";
import { type Store, storedContent } from "../git/store.mts";
import { describeAside } from "./copy-ending.mts";
import {
  type Direction,
  footprintAfter,
  listIncomplete,
  listMarked,
  noteReturned,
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
/** A transfer, planned: everything that it will write. */
type Planned = Direction & {
  store: Store;
  traces: Traces;
  scope: Scope;
  plan: Plan;
  folders: FolderChange[];
  moves: GitPlan;
};

export const showCommit = ({ id, subject }: Commit): string => `${id.slice(0, 10)} ${oneLine(subject, 60)}`.trim();

export async function transfer(record: RunRecord, checkout: Git, request: Transfer): Promise<Outcome> {
  const planned = await planTransfer(storeOf(record, checkout), loadTraces(record, checkout.root), request);
  const { store, traces, scope, plan, folders, moves, undoing } = planned;
  const files = pathsOf(plan.steps);
  const listExposed = await watchIgnored(checkout, files);
  checkout.signal.throwIfAborted();
  const rescued = undoing ? await rescueOnlyCopies(planned) : [];
  const next = { ...traces, here: footprintAfter(traces, scope, plan, folders, request) };
  await carryOut(planned, next);
  attempt(() => updateRelatives(next, undoing ? files : []));
  const conflicts = undoing ? [] : listMarked(store, next, plan);
  const gaps = describePaths({
    "Resolve the conflict markers in": conflicts,
    "Some lines of the run's patch were taken out of these since it went in, by you or with another run, and stay out":
      undoing ? [] : await listIncomplete(store, traces, scope).catch(() => []),
    "These are no longer ignored, so take care not to commit them": await listExposed(),
    "These ignored files have changed again since, and stay as they are": plan.clashes,
    "Cannot restore what was too large, unreadable or unsafely named": pathsOf(scope.unsaved),
    [`Undo cannot put these back, so they are in ${rescuePath(record.run.runId)}`]: rescued,
  });
  const remarks = undoing ? remarkOnUndo(next) : [...remarkOnApply(planned, next), ...describeAside(record)];
  const warnings = [...remarkOnIdleness(planned), ...moves.warnings, ...remarks, ...gaps];
  return undoing ? { files, warnings, commits: moves.commits } : { files, warnings, conflicts };
}

async function planTransfer(store: Store, traces: Traces, request: Transfer): Promise<Planned> {
  const { undoing, force } = request;
  if (!undoing) noteReturned(store, traces);
  const scope = scopeOf(traces, request);
  const moves = await planGit(store, traces, undoing, scope.isWhole);
  if (undoing && traces.record.late && !force) refuseLate(moves.commits);
  const plan = await planFiles(store, traces, scope, request);
  refuseMisfit(traces, scope, plan, request);
  const folders = planFoldersOf(traces, scope, plan.steps, undoing);
  return { ...request, store, traces, scope, plan, folders, moves };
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
  const byHand = `move those edits aside, leave those files out of ${nameArgument("paths")}, or merge the patch by hand`;
  const byMarkers = markers
    ? "Markers go only once into a text file that both sides have, so"
    : `Pass ${nameSwitch("markers")} to merge text with conflict markers, or`;
  const remedy = `${undoing ? "First undo any later run that changed them, or" : byMarkers} ${byHand}.`;
  if (clashes.length > 0) refuseConflicts(clashes, undefined, remedy);
  const home = record.appliedTo ?? record.checkout.root;
  if (undoing && plan.steps.length + here.present.length === 0 && !isOrMovedTo(home, here.root)) {
    invalid(
      `The run's changes are not in that checkout. Leave ${nameArgument("workspacePath")} out to undo it in ${home}.`,
    );
  }
}

function remarkOnIdleness({ plan, moves, folders, undoing }: Planned): string[] {
  const work = [plan.steps, plan.clashes, moves.first, moves.later];
  const isIdle =
    work.every((list) => list.length === 0) && folders.every(({ before, after }) => after === null || before === after);
  return isIdle
    ? [`The files already are as ${undoing ? "undo" : "apply"} would leave them, so nothing was changed.`]
    : [];
}

function remarkOnUndo({ elsewhere }: Traces): string[] {
  return describeLists({
    "The run is still in": elsewhere.flatMap(({ root, present }) => (present.length > 0 ? root : [])),
  });
}

function remarkOnApply({ plan, scope, paths: given }: Planned, { record, evidence, here }: Traces): string[] {
  const takenOut = listTakenOut(record.run.runId, evidence).filter(within(pathsOf(plan.steps)));
  const built = pathsOf(evidence.ignored.filter(({ by }) => by));
  const withheld = given ? [] : scope.unwanted.filter(isNotIn([...here.present, ...here.declined, ...built]));
  const onRequest = `written only when ${nameArgument("paths")} names them`;
  return describePaths({
    "This takes out uncommitted work from before the run, which undo gives back": takenOut,
    [`Undo found these without the run's change, so they are ${onRequest}`]: here.declined,
    [`Ignored files are ${onRequest}`]: withheld,
  });
}

/** Returns a way to list the ignored files that a transfer brings into Git's sight. Only a `.gitignore` can do that. */
async function watchIgnored(checkout: Git, written: Path[]): Promise<() => Promise<Path[]>> {
  if (!written.some((path) => nameOf(path) === ".gitignore")) return async () => [];
  const repo = { ...(await repin(checkout)), signal: NEVER };
  const wasIgnored = within(ignoredIn(await surveyAll(repo)));
  return async () => {
    const all = await surveyAll(repo).catch(() => []); // By now the transfer is done, and must not read as failed.
    return listUncommitted(all).filter(wasIgnored).filter(isNotIn(written));
  };
}

/** What an undo would otherwise lose: files that were moved in from out of Git's sight, and those it cannot restore. */
async function rescueOnlyCopies({ store, traces: { record, here }, scope, plan }: Planned): Promise<Path[]> {
  const pairOf = (path: Path): Change => here.pairs.find((pair) => pair.path === path) ?? scope.routesOf(path)[0];
  const changedAgain = plan.clashes.filter(within(here.present)).map(pairOf);
  const lost = ranIn(record, here.root) ? [...listMovedIn(record, here.root, plan.steps), ...scope.unsaved] : [];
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
async function carryOut({ store, traces, scope, plan, folders, moves, undoing }: Planned, next: Traces): Promise<void> {
  const [begun, done]: [Reversible[], Change[]] = [[], []];
  const files: Reversible = {
    take: () => writeSteps(store, plan.steps, folders, done),
    takeBack: () => writeSteps(store, done.map(reverse), folders.map(reverseFolder)),
  };
  const { root, present, declined } = next.here;
  const isAllIn = !undoing && scope.isWhole && declined.length === 0;
  const state = isAllIn ? "applied" : stateIn(next, new Set(present), undoing && plan.steps.length > 0);
  saveTraces({ ...next, here: { ...next.here, unfinished: true } });
  try {
    for (const part of [...moves.first, files, ...moves.later]) {
      begun.unshift(part);
      await part.take();
    }
    recordDecision(next.record, { state, appliedTo: root });
  } catch (error) {
    for (const part of begun) await part.takeBack?.();
    attempt(() => saveTraces(traces));
    const { code, message, details } = asFailure(error);
    refuse(code, code === "conflict" ? message : `${message} Nothing was changed.`, details);
  }
  attempt(() => saveTraces(next));
}
