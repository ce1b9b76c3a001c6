// Git's own state goes back and forth with an in-place run: in the checkout, and in each repository inside it. What has
// moved on since stays as it is, and is named.

import { nameTool } from "../basics/advice.mts";
import { join } from "../basics/runtime.mts";
import { describeLists, digest } from "../basics/values.mts";
import { NEVER } from "../basics/waits.mts";
import { type Git, repin } from "../git/calls.mts";
import { lstat, type Path, showPath } from "../git/checkout-files.mts";
import { type Commit, listRefs, missingFromStash } from "../git/commits.mts";
import { type Position, positionOf, samePosition } from "../git/position.mts";
import { openNested } from "../git/repositories.mts";
import { moveGit, prepareMove, restoreStash, reverseMove } from "../git/restore-git.mts";
import { type Shelving, shelve, unshelve } from "../git/restore-nested.mts";
import { survey } from "../git/status.mts";
import type { Store } from "../git/store.mts";
import type { Evidence } from "./evidence.mts";
import { ranIn, type Traces } from "./footprints.mts";
import type { Nested } from "./moves.mts";
import type { RunRecord } from "./record.mts";

/** `takeBack` is also called after a `take` that failed halfway. */
export type Reversible = { take: () => unknown; takeBack?: () => unknown };
/** What happens to Git before the files change, and after. `commits` are those that it takes back. */
export type GitPlan = { first: Reversible[]; later: Reversible[]; commits: Commit[]; warnings: string[] };
type Planner = { store: Store; plan: GitPlan; undoing: boolean; resuming: boolean };

const hasMoved = ({ start, end }: Nested): boolean => !start || !end || !samePosition(start, end);
const uncancellable = (store: Store, repo: Git): Store => ({ ...store, repo: { ...repo, signal: NEVER } });

function onlyFiles(path: Path, reason: string): string {
  const where = path && ` in ${showPath(path)}`;
  return `Only files changed${where}. The branch, HEAD and the index stay as they are, because ${reason}.`;
}

export async function planGit(store: Store, traces: Traces, undoing: boolean, isWhole: boolean): Promise<GitPlan> {
  const { record, evidence, here } = traces;
  const plan: GitPlan = { first: [], later: [], commits: [], warnings: [] };
  const top = { ...evidence, path: "" };
  if (!ranIn(record, here.root)) {
    const moved = undoing ? [] : evidence.nested.filter(hasMoved);
    return { ...plan, warnings: moved.map(({ path }) => onlyFiles(path, "the run took place elsewhere")) };
  }
  if (!isWhole) {
    if ([top, ...evidence.nested].some(hasMoved)) plan.warnings.push(onlyFiles("", "only a part of the run was named"));
    return plan;
  }
  const planner = { store, plan, undoing, resuming: here.unfinished === true };
  // Someone may have staged or committed the run's files, which an undo must then say. That rewrites the index.
  const mayBeStaged = undoing && (lstat(store.repo.gitDir, "index")?.mtimeMs ?? 0) > record.createdAt;
  if (hasMoved(top) || top.dropped?.length || mayBeStaged) await planMove(planner, await repin(store.repo), top);
  const moved = evidence.nested.filter((nested) => hasMoved(nested) || nested.dropped?.length);
  await planNested(planner, moved);
  const others = undoing ? otherRefsOf(record, evidence) : [];
  plan.warnings.push(...describeLists({ "Undo leaves these other branches and tags as they are": others }));
  return plan;
}

/** Where a run replaced one repository with another, the one must leave before the other arrives. */
async function planNested(planner: Planner, all: Nested[]): Promise<void> {
  const { store, plan, undoing } = planner;
  const [from, to] = undoing ? (["end", "start"] as const) : (["start", "end"] as const);
  const vacated = new Set<Path>();
  for (const nested of all) {
    const { path, [from]: position } = nested;
    const repo = position && (await openNested(store.repo, path));
    if (position && !repo && nested[to]) plan.warnings.push(onlyFiles(path, "it is no longer a repository"));
    if (!repo) continue;
    if (nested[to]) await planMove(planner, repo, nested);
    else if (samePosition(await positionOf(repo, await survey(repo)), position))
      vacated.add(planLeaving(planner, nested));
    else plan.warnings.push(onlyFiles(path, "they have changed since"));
  }
  for (const nested of all.filter((each) => !each[from])) {
    if (vacated.has(nested.path) || !lstat(store.repo.root, `${nested.path}/.git`)) planArriving(planner, nested);
  }
}

function shelvingOf(store: Store, { path, start }: Nested): Shelving {
  const shelf = join(store.folder, `repository-${digest(path)}-${start ? "before" : "after"}`);
  return { store: uncancellable(store, store.repo), path, shelf };
}

function planLeaving({ store, plan }: Planner, nested: Nested): Path {
  const place = shelvingOf(store, nested);
  plan.first.push({ take: () => shelve(place), takeBack: () => unshelve(place, {}) });
  return nested.path;
}

function planArriving({ store, plan }: Planner, nested: Nested): void {
  const place = shelvingOf(store, nested);
  const take = async (): Promise<void> => {
    if (!(await unshelve(place, nested))) plan.warnings.push(onlyFiles(nested.path, "its repository is gone"));
  };
  plan.later.push({ take, takeBack: () => shelve(place) });
}

async function planMove({ store, plan, undoing, resuming }: Planner, repo: Git, history: Nested): Promise<void> {
  const { path, start, end, changes, own = [], dropped = [] } = history;
  const forward = {
    path,
    from: start as Position,
    to: end as Position,
    changes: changes.filter(({ index }) => index),
    own,
  };
  const move = undoing ? reverseMove(forward) : forward;
  const { obstacle, commits } = await prepareMove({ ...store, repo }, move, undoing, resuming);
  const steady = uncancellable(store, repo);
  if (obstacle) plan.warnings.push(onlyFiles(path, obstacle));
  if (commits) {
    const takeBack = (): Promise<void> => moveGit(steady, reverseMove(move)).catch(() => {});
    plan.later.push({ take: () => moveGit(steady, move), takeBack });
    plan.commits.push(...commits.map((commit) => ({ ...commit, repository: showPath(path) || undefined })));
  }
  const missing = undoing && dropped.length > 0 ? await missingFromStash(repo, dropped, await listRefs(repo)) : [];
  const take = async (): Promise<void> => {
    const pruned = (await restoreStash(steady.repo, missing)).map(({ id }) => id);
    plan.warnings.push(
      ...describeLists({
        [`Git has pruned these stash entries, so only ${nameTool("apply_run")} brings back what was popped`]: pruned,
      }),
    );
  };
  if (missing.length > 0) plan.later.push({ take });
}

/** The branches and tags that moved during a run, apart from those that HEAD was on. */
function otherRefsOf({ run }: RunRecord, { end }: Evidence): string[] {
  const moved = run.commits?.refsChanged.flatMap(({ ref, repository }) => (repository ? [] : ref)) ?? [];
  return moved.filter((ref) => /^refs\/(heads|tags)\//.test(ref) && !(ref in end.tips));
}
