// A worktree starts as a copy of the checkout, leaves no branch, and is removed only when the patch holds all its work.

import { attempt } from "../basics/errors.mts";
import { copyAll, exists, makeFolder, readWhole, removeAll, stateFolder } from "../basics/files.mts";
import { fs, join, NAME } from "../basics/runtime.mts";
import { unique } from "../basics/values.mts";
import { forEachGently, NEVER, together } from "../basics/waits.mts";
import { type Baseline, loadBaseline } from "../git/baseline.mts";
import { type Git, git, objectId, type Repo, repin, setIndex, stdoutOf, tryGit } from "../git/calls.mts";
import { changesFile, compare, leftOut, pathsOf } from "../git/changes.mts";
import { aFewPaths, lstat, namesIn, onDisk, type Path, parentOf, viewOf, within } from "../git/checkout-files.mts";
import { irreplaceableIn, type Survey, stagedIn, survey, surveyClosely } from "../git/status.mts";
import { type Evidence, loadEvidence } from "./evidence.mts";
import { type RunRecord, readRecord, runPath, storeOf, worktreePath } from "./record.mts";
import { throwAway } from "./retention.mts";

export const latestPath = (name: string): string => `${worktreePath(name)}.latest`;
/** The last run whose worker started in a worktree. Its baseline is the worktree as the bridge last left it. */
export const latestRunIn = (name: string): string | undefined =>
  fs.existsSync(latestPath(name)) ? readWhole(latestPath(name)).toString() : undefined;
const worktreeEntry = ({ commonDir }: Repo, name: string): string => join(commonDir, "worktrees", name);

/** Returns the commit that it starts from. It is never cut short, which could leave half an entry in Git. */
export async function addWorktree(checkout: Repo, name: string): Promise<string> {
  const repo = { ...checkout, signal: NEVER };
  const head = stdoutOf("rev-parse", await tryGit(repo, ["rev-parse", "-q", "--verify", "HEAD"]), 1);
  // A worktree cannot start from an unborn HEAD, so it gets an empty commit that no ref points at.
  const nobody = `${NAME} <> 0 +0000`;
  const input = `tree ${objectId(repo, "tree")}\nauthor ${nobody}\ncommitter ${nobody}\n\nEmpty\n`;
  const commit = (head || (await git(repo, ["hash-object", "-w", "-t", "commit", "--stdin"], { input }))).trim();
  const path = join(stateFolder("worktrees"), name);
  await git(repo, ["worktree", "add", "--quiet", "--force", "--detach", "--no-checkout", path, commit]);
  return commit;
}

/** Makes a new worktree a copy of the checkout, and derives its survey, but for `nested`, from the checkout's. */
export async function fillWorktree(repo: Git, checkout: Git, commit: string): Promise<Survey> {
  // Writing files waits on the disk, so more workers than cores pay off.
  const checkOut = (id: string): Promise<string> =>
    git(repo, ["reset", "-q", "--hard", id], { settings: ["checkout.workers=8"] });
  const [found] = await together(surveyClosely(checkout, "no"), checkOut(commit));
  if (found.head && found.head !== commit) await checkOut(found.head); // Someone committed meanwhile.
  await copyUncommitted(repo, checkout, found);
  const listed = [...found.listed].filter(([path, { code }]) => !found.nested.has(path) || /^[^ ?]/.test(code));
  return { ...found, head: found.head || commit, headRef: "", listed: new Map(listed), closed: undefined };
}

async function copyUncommitted(repo: Git, checkout: Repo, found: Survey): Promise<void> {
  const wanted = irreplaceableIn(found).filter((path) => !found.nested.has(path));
  const [source, target] = [viewOf(checkout.root, wanted), viewOf(repo.root)];
  await forEachGently(wanted, (path) => target(path) && removeAll(onDisk(repo.root, path)));
  await forEachGently(wanted, (path) => {
    repo.signal.throwIfAborted();
    const stats = source(path);
    if (!stats?.isFile() && !stats?.isSymbolicLink()) return;
    const [original, copy] = [checkout, repo].map(({ root }) => onDisk(root, path));
    makeFolder(onDisk(repo.root, parentOf(path)));
    if (stats.isFile()) fs.copyFileSync(original, copy, fs.constants.COPYFILE_FICLONE);
    else fs.symlinkSync(fs.readlinkSync(original, "buffer"), copy);
  });
  await setIndex(repo, stagedIn(found));
}

export async function removeWorktree(checkout: Repo, name: string): Promise<void> {
  if (exists(worktreePath(name))) await throwAway([worktreePath(name)]);
  removeAll(worktreeEntry(checkout, name));
  removeAll(latestPath(name));
}

/** A follow-up in a worktree takes over the earlier run's baseline and, unless they were applied, its changes. */
export function inheritEvidence(record: RunRecord, { run, state }: RunRecord): Evidence {
  for (const name of ["baseline", "objects"].filter((each) => exists(runPath(run.runId, each)))) {
    copyAll(runPath(run.runId, name), runPath(record.run.runId, name));
  }
  const evidence = loadEvidence(run.runId);
  if (state === "applied") return { ...evidence, changes: leftOut(evidence.changes) };
  record.includes = run.runId;
  return evidence;
}

/** The earlier runs whose changes a run's include, the latest first. */
export function includedIn({ includes }: RunRecord): RunRecord[] {
  const earlier = includes && attempt(() => readRecord(includes));
  return earlier ? [earlier, ...includedIn(earlier)] : [];
}

/** Its folders are given, not asked of Git, so that no setting can point it at the checkout. */
export const openWorktree = (checkout: Git, name: string): Promise<Git> =>
  repin({ ...checkout, root: fs.realpathSync.native(worktreePath(name)), gitDir: worktreeEntry(checkout, name) });

/** The ignored files and folders that hold something which a baseline neither knew of nor saved. */
function listNewlyIgnored({ root }: Repo, baseline: Baseline, found: Survey): Path[] {
  const [known, look] = [within([...baseline.ignored.keys(), ...baseline.nested.keys()]), viewOf(root)];
  const isNew = (path: Path): boolean => {
    const stats = known(path) || baseline.saved.get(path) ? undefined : look(path);
    return stats?.isDirectory() ? namesIn(root, path).some((name) => isNew(`${path}/${name}`)) : Boolean(stats);
  };
  // Git does not list an ignored folder that has taken a tracked file's place.
  const deleted = [...found.listed].flatMap(([path, { code }]) => (code === " D" ? path : []));
  return [...found.ignored, ...deleted].filter(isNew);
}

/** Why a run's worktree must stay, if it must: it holds something that the run's patch does not. */
export async function findOtherWork(record: RunRecord, name: string, checkout: Git): Promise<string | undefined> {
  const latest = latestRunIn(name) ?? record.run.runId;
  if (!record.run.changes) return "what the worker changed is unknown";
  const [own, evidence] = [record.run.runId, latest].map(loadEvidence);
  if (JSON.stringify(own.changes) !== JSON.stringify(evidence.changes)) return `run ${latest} went on working in it`;
  const repo = await openWorktree(checkout, name);
  const [baseline, found] = [loadBaseline(runPath(latest)), await survey(repo)];
  const later = await compare(storeOf(record, repo), baseline, found);
  const ignored = [...evidence.hidden, ...later.hidden, ...listNewlyIgnored(repo, baseline, found)];
  const held = Object.entries({
    "edits made after the run": pathsOf(later.changes.filter(changesFile)),
    "unsaved files or nested repositories": pathsOf(leftOut(evidence.changes).filter(({ after }) => after)),
    "ignored files": unique(ignored).filter((path) => lstat(repo.root, path)),
  }).flatMap(([what, names]) => (names.length > 0 ? `${what} (${aFewPaths(names)})` : []));
  return held.length > 0 ? `it holds ${held.join(" and ")}` : undefined;
}
