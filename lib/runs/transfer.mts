// One function serves apply and undo. It is all or nothing, and names whatever it has to leave as it is.

import { nameTool } from "../basics/advice.mts";
import { asFailure, attempt, invalid, refuse } from "../basics/errors.mts";
import { exists } from "../basics/files.mts";
import { describeLists } from "../basics/values.mts";
import { forEachGently, NEVER } from "../basics/waits.mts";
import { type Git, type Repo, repin } from "../git/calls.mts";
import { type Change, compose, leftOut, pathsOf } from "../git/changes.mts";
import { lstat, type Path, showPath } from "../git/checkout-files.mts";
import type { Commit } from "../git/commits.mts";
import { loadPatchIndex } from "../git/patch.mts";
import { samePosition } from "../git/position.mts";
import { planRestore, reverse, writeSteps } from "../git/restore-files.mts";
import { type Move, moveGit, prepareMove, restoreStash, reverseMove } from "../git/restore-git.mts";
import { type Store, storedContent } from "../git/store.mts";
import { includedIn } from "./copies.mts";
import { type Evidence, loadEvidence, rescue, saveEvidence } from "./evidence.mts";
import { type RunRecord, recordDecision, rescuePath, storeOf } from "./record.mts";

export type Outcome = { files: string[]; warnings: string[] };
type Plan = { undoing: boolean; steps: Change[]; move?: Move; stash: Commit[] };
type Planned = { store: Store; plan: Plan; obstacle?: string };

export async function transfer(record: RunRecord, checkout: Git, undoing: boolean): Promise<Outcome> {
  const evidence = loadEvidence(record.run.runId);
  const { store, plan, obstacle } = await planTransfer(record, checkout, evidence, undoing);
  const home = record.appliedTo ?? record.checkout.root;
  if (undoing && plan.steps.length === 0 && checkout.root !== home && exists(home)) {
    invalid(`The run's changes are not in that checkout, but in ${home}. Leave workspacePath out.`);
  }
  checkout.signal.throwIfAborted();
  const undoingInPlace = undoing && !record.worktree;
  const rescued = undoingInPlace ? await rescueOnlyCopies(record, store, evidence.changes, plan.steps) : [];
  const pruned = await carryOut(record, store, evidence, plan);
  const left = pathsOf(leftOut(evidence.changes)).map(showPath);
  const warnings = describeLists({
    "Cannot restore unsaved files, submodules or nested repositories": left,
    [`Undo cannot put these back, so they are in ${rescuePath(record.run.runId)}`]: rescued.map(showPath),
    [`Git has pruned these stash entries, so only ${nameTool("apply_run")} brings back what was popped`]: pruned.map(
      ({ id }) => id,
    ),
    "Undo leaves these other branches and tags as they are": undoingInPlace ? otherRefsOf(record, evidence) : [],
  });
  const onlyFiles = `Only files changed. The branch, HEAD and the index stay as they are, because ${obstacle}.`;
  return { files: pathsOf(plan.steps).map(showPath).sort(), warnings: obstacle ? [onlyFiles, ...warnings] : warnings };
}

async function planTransfer(record: RunRecord, checkout: Git, evidence: Evidence, undoing: boolean): Promise<Planned> {
  const { start, end, own = [], dropped = [], applied, restoring = false } = evidence;
  const changes = compose(alreadyApplied(record, checkout).map(reverse), evidence.changes);
  const forward: Move = { from: start, to: end, changes, own };
  const move = undoing ? reverseMove(forward) : forward;
  const gitMoved = !record.worktree && !samePosition(start, end);
  // Someone may have staged or committed the run's files, which an undo must then say. That rewrites the index.
  const mayBeStaged = undoing && !record.worktree && (lstat(checkout.gitDir, "index")?.mtimeMs ?? 0) > record.createdAt;
  const store = storeOf(record, gitMoved || mayBeStaged ? await repin(checkout) : checkout);
  const obstacle = gitMoved || mayBeStaged ? await prepareMove(store, move, undoing, restoring) : undefined;
  const steps = await planRestore(store, (undoing && applied?.map(reverse)) || move.changes);
  const stash = undoing && !record.worktree ? dropped : [];
  return { store, obstacle, plan: { undoing, steps, stash, move: gitMoved && !obstacle ? move : undefined } };
}

/** The changes, oldest first, that the earlier runs which this one includes have really written to a checkout. */
function alreadyApplied(record: RunRecord, { root }: Repo): Change[] {
  const isHere = ({ state, appliedTo = root }: RunRecord): boolean =>
    state === "applied" && (appliedTo === root || !exists(appliedTo));
  const runs = includedIn(record).filter(isHere).reverse();
  return runs.flatMap(({ run }) => {
    const { changes, applied = [] } = loadEvidence(run.runId);
    const written = new Set(pathsOf(applied));
    return changes.filter(({ path }) => written.has(path));
  });
}

/** The branches and tags that moved during a run, apart from those that HEAD was on. */
function otherRefsOf({ run }: RunRecord, { end }: Evidence): string[] {
  const moved = run.commits?.refsChanged.map(({ ref }) => ref) ?? [];
  return moved.filter((ref) => /^refs\/(heads|tags)\//.test(ref) && !(ref in end.tips));
}

/** What an undo would otherwise lose: files that were moved in from out of Git's sight, and those it cannot restore. */
async function rescueOnlyCopies(record: RunRecord, store: Store, changes: Change[], steps: Change[]): Promise<Path[]> {
  const isOlderThanRun = (path: Path): boolean => (lstat(store.repo.root, path)?.birthtimeMs || NaN) < record.createdAt;
  const old = steps.filter(({ path, after }) => !after && isOlderThanRun(path));
  const index = old.length > 0 ? loadPatchIndex(store.folder) : [];
  const renamed = new Set(index.flatMap(({ path, from }) => (from ? path : [])));
  const restored = new Set(steps.map(({ after }) => after?.id));
  const movedIn = old.filter(({ path, before }) => !renamed.has(showPath(path)) && !restored.has(before?.id));
  const rescued: Path[] = [];
  await forEachGently([...movedIn, ...leftOut(changes)], ({ path, before }) => {
    if (before && rescue(record, path, before, () => storedContent(store, before.id))) rescued.push(path);
  });
  return rescued;
}

/** All or nothing, so a cancel is ignored here. Returns the stash entries that could not be put back. */
async function carryOut(record: RunRecord, { repo, folder }: Store, evidence: Evidence, plan: Plan): Promise<Commit[]> {
  const [{ runId }, { undoing, steps, move, stash }] = [record.run, plan];
  const store = { repo: { ...repo, signal: NEVER }, folder };
  // What an apply wrote before it was killed needs no step now, but an undo must still take it back.
  const planned = new Set(pathsOf(steps));
  const written = evidence.restoring ? (evidence.applied ?? []).filter(({ path }) => !planned.has(path)) : [];
  const applied = undoing ? evidence.applied : [...written, ...steps];
  const done: Change[] = [];
  saveEvidence(runId, { ...evidence, applied, restoring: true });
  try {
    await writeSteps(store, steps, done);
    if (move) await moveGit(store, move);
    const pruned = await restoreStash(store.repo, stash);
    recordDecision(record, { state: undoing ? "undone" : "applied", appliedTo: repo.root });
    attempt(() => saveEvidence(runId, { ...evidence, applied, restoring: false }));
    return pruned;
  } catch (error) {
    await writeSteps(store, done.map(reverse));
    if (move && done.length === steps.length) await moveGit(store, reverseMove(move)).catch(() => {});
    attempt(() => saveEvidence(runId, evidence));
    const { code, message, details } = asFailure(error);
    refuse(code, code === "conflict" ? message : `${message} Nothing was changed.`, details);
  }
}
