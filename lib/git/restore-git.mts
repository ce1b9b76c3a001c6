// HEAD, its branches and the index move only from exactly where a run, or the last undo, left them. Each step can be
// repeated, and what it would leave unreachable is packed into the run's store first.

import { listFolder, makeFolder, removeAll } from "../basics/files.mts";
import { basename, fs, join, NAME } from "../basics/runtime.mts";
import { type Dictionary, digest, unique } from "../basics/values.mts";
import { together } from "../basics/waits.mts";
import { flagEntries, type Git, git, privately, records, type Stages, setIndex, terminated, tryGit } from "./calls.mts";
import type { Change } from "./changes.mts";
import { fromBytes, isSafePath, lstat, onDisk, type Path, parentOf } from "./checkout-files.mts";
import { type Commit, excluding, listCommits, listRefs } from "./commits.mts";
import { PENDING, type Position, pendingRefsOf, positionOf, samePosition, tipsOf } from "./position.mts";
import { reverse } from "./restore-plan.mts";
import { survey } from "./status.mts";
import type { Store } from "./store.mts";

/** `path` leads to the repository from the top. `own` are the run's commits, not those that it fetched or merged. */
type Move = { path: Path; from: Position; to: Position; changes: Change[]; own: string[] };

const blobsIn = (stages: Stages): string[] => stages.flatMap((entry) => /^1[02]0\d+ (\w+)/.exec(entry)?.[1] ?? []);

export function reverseMove({ from, to, changes, ...rest }: Move): Move {
  return { ...rest, from: to, to: from, changes: changes.map(reverse) };
}

/** As revisions for Git: the commits that a move leaves behind. */
function commitsLeftBy({ from, to }: Move): string[] {
  const [left, kept] = [from, to].map(({ head, tips }) => unique([head, ...Object.values(tips)]).filter(Boolean));
  return left.some((id) => !kept.includes(id)) ? [...left, ...excluding(kept)] : [];
}

async function isPushed(repo: Git, revisions: string[], commits: string[]): Promise<boolean> {
  const list = async (...more: string[]): Promise<Set<string>> =>
    new Set(records(await git(repo, ["rev-list", "--stdin", ...more], { input: terminated(revisions, "\n") }), "\n"));
  const [all, local] = await together(list(), list("--not", "--remotes"));
  return commits.some((id) => all.has(id) && !local.has(id));
}

/** The branches that the repository's worktrees are on. */
export async function listCheckedOut(repo: Git): Promise<string[]> {
  return fromBytes(await git(repo, ["worktree", "list", "--porcelain"])).match(/(?<=^branch ).*/gm) ?? [];
}

/** Why a move must not happen, or else the commits that it takes back. It has neither if Git is there already. */
type Readiness = { obstacle?: string; commits?: Commit[] };

/** Makes a move safe, if it may happen. `resuming` allows for one that was cut short. */
export async function prepareMove(store: Store, move: Move, undoing: boolean, resuming: boolean): Promise<Readiness> {
  const { repo } = store;
  const [found, refs] = await together(survey(repo), listRefs(repo));
  const now = await positionOf(repo, found, tipsOf(Object.keys(move.from.tips), refs));
  if (samePosition(now, move.to)) return {};
  if (!samePosition(now, move.from) && !(resuming && isHalfway(now, move)))
    return { obstacle: "they have changed since" };
  const isTaken = move.to.headRef !== now.headRef && (await listCheckedOut(repo)).includes(move.to.headRef);
  if (isTaken) return { obstacle: "that branch is now in another worktree" };
  if (await lacksObjects(store, move)) return { obstacle: "Git no longer has what they would point to" };
  if (!undoing) return { commits: [] };
  const left = commitsLeftBy(move);
  if (left.length > 0 && (await isPushed(repo, left, move.own))) return { obstacle: "its commits are on a remote" };
  const staged = move.changes.flatMap(({ index }) => index?.before ?? []);
  const [commits] = await together(
    left.length > 0 ? listCommits(repo, left) : [],
    keepObjects(store, move.path, left, staged),
  );
  return { commits };
}

/** Unpacks what the run has kept. Git may have pruned the rest, or this may be a new clone in the old one's place. */
async function lacksObjects(store: Store, { path, to, changes }: Move): Promise<boolean> {
  await unpackObjects(store, path);
  // Only what is staged is asked for, as a partial clone lacks other files by design.
  const staged = to.staged ? blobsIn(changes.flatMap(({ after, index }) => (after && index?.after) || [])) : [];
  const input = terminated([to.head, ...Object.values(to.tips), ...staged].filter(Boolean), "\n");
  const { exitCode, stdout } = await tryGit(store.repo, ["cat-file", "--batch-check"], { input });
  return exitCode !== 0 || stdout.includes(" missing\n");
}

/** The index moves before HEAD, so until HEAD has arrived the two may differ in any way. */
function isHalfway(now: Position, { from, to }: Move): boolean {
  const atAnEnd = (part: (position: Position) => string): boolean => [part(from), part(to)].includes(part(now));
  const tipsAre = Object.keys(from.tips).every((branch) => atAnEnd(({ tips }) => tips[branch]));
  const headIs = atAnEnd(({ head }) => head) && atAnEnd(({ headRef }) => headRef);
  return tipsAre && headIs && (atAnEnd(({ staged }) => staged) || now.head !== to.head);
}

/** Each repository has packs of its own, so that none is given another's objects. */
const packsOf = ({ folder }: Store, path: Path): string => join(folder, path && `objects-${digest(path)}`, "pack");

/** Packs commits and staged files into the run's store, out of the reach of `git gc`. */
export async function keepObjects(store: Store, path: Path, revisions: string[], stages: Stages): Promise<void> {
  const [{ repo }, folder] = [store, packsOf(store, path)];
  const blobs = blobsIn(stages);
  if (revisions.length + blobs.length === 0) return;
  makeFolder(folder);
  // A partial clone lacks objects that its remote still has.
  const flags = ["-q", "--revs", "--missing=allow-any", "--window=0", "--compression=1", join(folder, "pack")];
  const input = terminated([...revisions, ...blobs], "\n");
  // Git is not shown the earlier packs: a repeat replaces one, which Windows refuses while it is open.
  await git(repo, ["pack-objects", ...flags], { ...privately(repo, folder, join(folder, "index")), input });
}

export async function unpackObjects(store: Store, path: Path = ""): Promise<void> {
  for (const name of listFolder(packsOf(store, path)).filter((file) => file.endsWith(".pack"))) {
    await git(store.repo, ["unpack-objects", "-q"], { input: fs.createReadStream(join(packsOf(store, path), name)) });
  }
}

export async function moveGit({ repo, folder }: Store, { from, to, changes }: Move): Promise<void> {
  const entries = changes.flatMap(({ path, index }): [Path, Stages][] => (index ? [[path, index.after]] : []));
  await moveIndex(repo, entries);
  const logged = (command: string, ...args: string[]): Promise<string> =>
    git(repo, [command, "-m", `${NAME}: restore ${basename(folder)}`, ...args]);
  const moved = Object.entries(to.tips).filter(([branch, tip]) => tip !== from.tips[branch]);
  for (const [branch, tip] of moved) if (tip) await logged("update-ref", "--", branch, tip);
  if (!to.headRef) await logged("update-ref", "--no-deref", "--", "HEAD", to.head);
  else if (to.headRef !== from.headRef) await logged("symbolic-ref", "--", "HEAD", to.headRef);
  for (const [branch, tip] of moved) if (!tip) await logged("update-ref", "-d", "--", branch);
  await movePending(repo, from.pending, to.pending);
}

async function movePending(repo: Git, from: Dictionary, to: Dictionary): Promise<void> {
  const refs = pendingRefsOf(repo);
  const isFile = (path: Path): boolean => PENDING.test(path) && isSafePath(path) && !refs.includes(path);
  for (const path of Object.keys(from).filter(isFile)) removeAll(join(repo.gitDir, path.split("/")[0]));
  for (const path of Object.keys(to).filter(isFile)) {
    makeFolder(onDisk(repo.gitDir, parentOf(path)));
    fs.writeFileSync(onDisk(repo.gitDir, path), to[path], "latin1");
  }
  for (const ref of refs.filter((name) => from[name] !== to[name])) {
    await git(repo, ["update-ref", ...(to[ref] ? ["--", ref, to[ref]] : ["-d", "--", ref])]);
  }
}

/** Puts back the entries that a worker popped or dropped. Returns those that Git has since pruned. */
export async function restoreStash(repo: Git, missing: Commit[]): Promise<Commit[]> {
  const lost: Commit[] = [];
  for (const entry of missing) {
    const store = ["update-ref", "--create-reflog", "-m", entry.subject || "restored", "--", "refs/stash", entry.id];
    if ((await tryGit(repo, store)).exitCode !== 0) lost.push(entry);
  }
  return lost;
}

async function moveIndex(repo: Git, entries: [Path, Stages][]): Promise<void> {
  if (entries.length === 0) return;
  const tracked = new Set(records(await git(repo, ["ls-files", "-z", "-t"])));
  const sparse = new Set([...tracked].filter((row) => row.startsWith("S ")));
  await setIndex(repo, entries);
  // Otherwise a path outside a sparse checkout would look deleted. A new one is known by its folder's absence.
  const isOutside = (path: Path): boolean =>
    sparse.has(`S ${path}`) || (sparse.size > 0 && !tracked.has(`H ${path}`) && !lstat(repo.root, parentOf(path)));
  const outside = entries.filter(([path, stages]) => isOutside(path) && stages.length === 1);
  await flagEntries(
    repo,
    "--skip-worktree",
    outside.map(([path]) => path),
  );
  // The new entries have no file times yet. If this fails, Git merely rereads those files.
  await tryGit(repo, ["update-index", "-q", "--unmerged", "--ignore-submodules", "--refresh"]);
}
