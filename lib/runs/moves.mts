// What a run did to HEAD, the refs and the stash, in the top repository and in each one inside it.

import { attempt } from "../basics/errors.mts";
import { exists, readWhole, removeAll } from "../basics/files.mts";
import { basename, join, paths } from "../basics/runtime.mts";
import { having, listOf, type ObjectOf, orNull, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { together } from "../basics/waits.mts";
import { type Baseline, type Earlier, identityOf } from "../git/baseline.mts";
import { isSameRepository } from "../git/candidates.mts";
import { CHANGE, pathsOf } from "../git/changes.mts";
import { lstat, showPath, within } from "../git/checkout-files.mts";
import {
  COMMIT,
  type Commits,
  findCommits,
  listOwnCommits,
  listRefs,
  listStash,
  missingFromStash,
  readReflog,
} from "../git/commits.mts";
import { POSITION, positionOf, tipsOf } from "../git/position.mts";
import type { Surveyed } from "../git/repositories.mts";
import { linkFolder, type Store } from "../git/store.mts";

/** Where Git stood before the run's first worker, with all that is needed to tell later what it did. */
const OUTSET = { refsAtStart: TEXT, reflogAtStart: TEXT };
export const OUTCOME = {
  stashAtStart: listOf(COMMIT),
  /** Those of its entries that were gone at the end. */
  dropped: listOf(COMMIT),
  /** The new commits that the run made, or may have. */
  own: TEXTS,
};
export const MOVES = { start: POSITION, end: POSITION, ...OUTSET };
/** A repository inside the checkout. It has no `start` if the run added it, and no `end` if the run removed it. */
export const NESTED = having(
  {
    path: TEXT,
    start: orNull(POSITION),
    end: orNull(POSITION),
    /** How its index changed, by its own paths. */
    changes: listOf(CHANGE),
    ...OUTSET,
  },
  {
    ...OUTCOME,
    /** Where its Git directory was, from the top, and the text of the `.git` file that led there. */
    gitDir: TEXT,
    gitFile: TEXT,
    /** If that directory is gone: the name, in the run's folder, of a copy from before. */
    kept: TEXT,
  },
);
type Moves = ObjectOf<typeof MOVES, typeof OUTCOME>;
export type Nested = TypeOf<typeof NESTED>;

export async function beginMoves({ repo, found }: Surveyed, refsAtStart: string): Promise<Moves> {
  const [start, reflogAtStart, stashAtStart] = await together(
    positionOf(repo, found),
    readReflog(repo, 1),
    listStash(repo, refsAtStart),
  );
  return { start, end: start, refsAtStart, reflogAtStart, stashAtStart };
}

export async function beginNested([top, ...inner]: Surveyed[]): Promise<Nested[]> {
  const nested: Nested[] = [];
  for (const each of inner) {
    const { path, repo } = each;
    const gitDir = paths.relative(top.repo.root, repo.gitDir);
    const gitFile = attempt(() => readWhole(join(repo.root, ".git")).toString());
    nested.push({ path, changes: [], gitDir, gitFile, ...(await beginMoves(each, await listRefs(repo))) });
  }
  return nested;
}

type Measured = { moves: Pick<Moves, "start" | "end" | "own" | "dropped">; commits: Commits | null };

export async function measureMoves(
  { repo, found }: Surveyed,
  earlier: Omit<Moves, "end">,
  refs: string,
  inCopy: boolean,
): Promise<Measured> {
  const { start, refsAtStart, reflogAtStart, stashAtStart = [] } = earlier;
  const before = { ...start, refs: refsAtStart };
  const commits = await findCommits(repo, before, { ...found, refs }, reflogAtStart, inCopy);
  const branches = commits ? [start.headRef, found.headRef] : [];
  const [end, own, dropped] = await together(
    positionOf(repo, found, tipsOf(branches, refs)),
    commits ? listOwnCommits(repo, before, commits) : [],
    missingFromStash(repo, stashAtStart, refs),
  );
  return { commits, moves: { start: { ...start, tips: tipsOf(branches, refsAtStart) }, end, own, dropped } };
}

/** Returns the repositories, outer before inner, and the commits of those that the run moved. */
export async function measureNested(
  store: Store,
  baseline: Baseline,
  now: Surveyed[],
  earlier: Nested[],
  inCopy: boolean,
): Promise<{ nested: Nested[]; commits: Commits[] }> {
  const [nested, commits]: [Nested[], Commits[]] = [[], []];
  for (const { start, ...was } of earlier) {
    if (!start) continue;
    const then = baseline.repositories.get(was.path);
    const same = now.find((each) => each.path === was.path && isSameRepository(then, each));
    const all = same && (await measureMoves(same, { ...was, start }, await listRefs(same.repo), inCopy));
    const measured = all && same.repo.commonDir === store.repo.commonDir ? withoutShared(all) : all;
    nested.push({ ...was, start, end: null, kept: same ? undefined : keepSpare(store, then), ...measured?.moves });
    if (measured?.commits) commits.push(labelCommits(measured.commits, showPath(was.path)));
  }
  const isRunsOwn = madeOrMovedSince(baseline);
  const stayed = new Set(["", ...pathsOf(nested.filter(({ end }) => end))]);
  for (const { path, repo, found } of now.filter((each) => !stayed.has(each.path) && isRunsOwn(each))) {
    nested.push({
      path,
      start: null,
      end: await positionOf(repo, found),
      changes: [],
      refsAtStart: "",
      reflogAtStart: "",
    });
  }
  return { nested: nested.sort((a, b) => (a.path < b.path ? -1 : 1)), commits };
}

/** Undo shelves only these. A repository that came from out of Git's sight is the user's, and the only one of its kind. */
function madeOrMovedSince({ ignored, repositories, takenAt }: Baseline): (each: Surveyed) => boolean {
  const wasIgnored = within(ignored.keys());
  return (each) => {
    const isOlder = (lstat(each.repo.root, ".git")?.birthtimeMs || Infinity) < takenAt;
    const wasKnown = [...repositories.values()].some((earlier) => earlier.nested && isSameRepository(earlier, each));
    return !wasIgnored(each.path) && (!isOlder || wasKnown);
  };
}

/** A linked worktree of the top repository has only its HEAD to itself. Its refs and stash are reported with the top's. */
function withoutShared({ moves, commits }: Measured): Measured {
  const refsChanged = commits?.refsChanged.filter(({ ref }) => ref === "HEAD") ?? [];
  return { moves: { ...moves, dropped: [] }, commits: commits && { ...commits, refsChanged, otherCount: 0 } };
}

/** The baseline goes when the run ends, so its copy of a Git directory that the run removed has to be kept apart. */
function keepSpare({ folder }: Store, earlier?: Earlier): string | undefined {
  const { repo, identity, spare } = earlier?.nested ?? {};
  if (!repo || !spare || !exists(spare) || (exists(repo.gitDir) && identityOf(lstat(repo.gitDir, "")) === identity))
    return undefined;
  const name = `repository-${basename(spare)}`;
  removeAll(join(folder, name));
  linkFolder(spare, join(folder, name));
  return name;
}

function labelCommits(commits: Commits, repository: string): Commits {
  const label = <T,>(items: T[]): T[] => items.map((item) => ({ ...item, repository }));
  return { ...commits, refsChanged: label(commits.refsChanged), created: label(commits.created) };
}

export function joinCommits(all: Commits[]): Commits | null {
  const total = (key: "createdCount" | "otherCount"): number => all.reduce((sum, each) => sum + each[key], 0);
  const [refsChanged, created] = [all.flatMap((each) => each.refsChanged), all.flatMap((each) => each.created)];
  return all.length > 0
    ? { refsChanged, created, createdCount: total("createdCount"), otherCount: total("otherCount") }
    : null;
}
