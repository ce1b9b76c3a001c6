// Asks each repository which of its paths may have changed: dirty then, dirty now, hidden from `git status`, or different
// between the two HEADs. No other path can have.

import { exists } from "../basics/files.mts";
import { type Baseline, type Earlier, identityOf } from "./baseline.mts";
import {
  GITLINK,
  type Git,
  git,
  INTENT_TO_ADD,
  readIndex,
  repin,
  type Stages,
  stagesOf,
  treeOf,
  tryGit,
} from "./calls.mts";
import { lstat, type Path, within } from "./checkout-files.mts";
import type { Surveyed } from "./repositories.mts";
import { type Survey, stagedIn } from "./status.mts";

/** A path's entry in the baseline's HEAD, and its stages then and now. An `unlisted` one is tracked and not dirty. */
export type Candidate = { base: Stages; index: { before: Stages; after: Stages }; unlisted?: boolean };
/** A repository at `path`, with its candidates by its own paths. `repo` can give the files that were clean in it. */
export type Source = { path: Path; repo: Git; candidates: Map<Path, Candidate>; usual?: number; lost?: boolean };

const NEW_FILE: Candidate = { base: [], index: { before: [], after: [] } };

/** Whether a repository is the one that the baseline had in its place. */
export const isSameRepository = (earlier: Earlier | undefined, { repo }: Surveyed): boolean =>
  earlier !== undefined && (!earlier.nested || earlier.nested.identity === identityOf(lstat(repo.gitDir, "")));

/** The repositories of the baseline come first, so that theirs is the word on what a file was. */
export async function listSources(baseline: Baseline, now: Surveyed[]): Promise<Source[]> {
  const sources: Source[] = [];
  for (const [path, earlier] of baseline.repositories) {
    const same = now.find((each) => each.path === path && isSameRepository(earlier, each));
    const source = same
      ? { repo: same.repo, candidates: await listCandidates(earlier, same) }
      : await recall(earlier, now[0].repo);
    sources.push({ path, usual: earlier.tracked.usual, ...source });
  }
  const wasIgnored = within(baseline.ignored.keys());
  for (const added of now.filter((each) => !isSameRepository(baseline.repositories.get(each.path), each))) {
    const { path, repo } = added;
    const head =
      baseline.repositories.has(path) || wasIgnored(path) ? "" : await findRecordedCommit(added, sources, now);
    sources.push({ path, repo, candidates: await listCandidates({ head, listed: new Map() }, added) });
  }
  return sources;
}

const isUnmerged = ([first = ""]: Stages): boolean => /[123]$/.test(first);

async function listCandidates(then: Pick<Survey, "head" | "listed">, now: Surveyed): Promise<Map<Path, Candidate>> {
  const { repo, found, tracked } = now;
  // `git status` gives each path's entry in HEAD, which serves unless HEAD moved or the path is unmerged.
  const sameHead = then.head === found.head && !stagedIn(found).some(([, stages]) => isUnmerged(stages));
  const flags = ["--cached", "-z", "--no-renames", "--ignore-submodules=dirty"];
  const diff = sameHead ? "" : await git(repo, ["diff-index", ...flags, treeOf(repo, then.head), "--"]);
  const moved = new Map<Path, { base: Stages; index: Stages }>();
  for (const [, oldMode, newMode, oldId, newId, path] of diff.matchAll(/:(\d+) (\d+) (\w+) (\w+) \w+\0([^\0]+)\0/g)) {
    moved.set(path, { base: stagesOf(oldMode, oldId), index: stagesOf(newMode, newId) });
  }
  const unseen = new Map(tracked.unseen.map(([path, entry]) => [path, [entry]]));
  // Nor did it give that entry then. If the path is neither listed nor in the diff now, the index has it.
  const index = [...then.listed.values()].some((was) => isUnmerged(was.index)) ? await readIndex(repo) : undefined;
  const describe = (path: Path): Candidate => {
    const [was, is] = [then.listed.get(path), found.listed.get(path)];
    if (is?.code === "??" && !was && !moved.has(path)) return NEW_FILE;
    // A path that the diff does not list is in the index as it was in the baseline's HEAD.
    const unmoved = sameHead ? is?.head : is?.index.filter((entry) => entry !== INTENT_TO_ADD);
    const base =
      moved.get(path)?.base ??
      unmoved ??
      (index?.has(path) ? [index.get(path) as string] : was?.head) ??
      unseen.get(path) ??
      [];
    const after = is?.index ?? moved.get(path)?.index ?? base;
    return { base, index: { before: was?.index ?? base, after }, unlisted: !is && after.length > 0 };
  };
  const candidates = new Map<Path, Candidate>();
  for (const map of [then.listed, found.listed, moved, unseen]) {
    for (const path of map.keys()) if (!candidates.has(path)) candidates.set(path, describe(path));
  }
  return candidates;
}

/** Every file of a repository that is gone, from the baseline's spare copy of its Git directory. */
async function recall({ head, nested }: Earlier, top: Git): Promise<Omit<Source, "path">> {
  const { repo: was, spare } = nested as NonNullable<Earlier["nested"]>;
  const gitDir = exists(spare) ? spare : was.gitDir;
  const repo = {
    ...top,
    ...was,
    root: gitDir,
    gitDir,
    commonDir: was.commonDir === was.gitDir ? gitDir : was.commonDir,
  };
  const pinned = await repin(repo).catch(() => repo);
  const listing = await tryGit(pinned, ["ls-tree", "-r", "-z", treeOf(repo, head), "--"]);
  const candidates = new Map<Path, Candidate>();
  for (const [, mode, id, path] of listing.stdout.toString("latin1").matchAll(/(\d+) \w+ (\w+)\t([^\0]+)\0/g)) {
    candidates.set(path, { ...NEW_FILE, base: stagesOf(mode, id) });
  }
  return { repo: pinned, candidates, lost: listing.exitCode !== 0 };
}

/** Initialising a submodule changes no file: its files count from the commit that the outer repository recorded. */
async function findRecordedCommit(
  { path, repo, found }: Surveyed,
  sources: Source[],
  now: Surveyed[],
): Promise<string> {
  const outer = now.findLast((each) => each.path === "" || path.startsWith(`${each.path}/`)) as Surveyed;
  const name = path.slice((outer.path && outer.path.length + 1) || 0);
  const candidate = sources.findLast((each) => each.path === outer.path)?.candidates.get(name);
  const [entry = ""] = candidate?.index.before ?? [new Map(outer.tracked.gitlinks).get(name)];
  const [mode, id] = entry.split(" ");
  if (mode !== GITLINK) return "";
  return (await tryGit(repo, ["cat-file", "-e", id])).exitCode === 0 ? id : found.head;
}
