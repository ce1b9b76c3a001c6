// A branch is built in a scratch folder and index, and comes into being with one last write. It holds none of the
// user's uncommitted work, and the checkout's files, index and HEAD are never touched.

import { nameArgument } from "../basics/advice.mts";
import { oneLine } from "../basics/budget.mts";
import { invalid, refuse } from "../basics/errors.mts";
import { makeFolder } from "../basics/files.mts";
import { basename, join, NAME } from "../basics/runtime.mts";
import { describeLists, isNotIn, unique } from "../basics/values.mts";
import { together } from "../basics/waits.mts";
import {
  type Git,
  type GitOptions,
  git,
  privately,
  readIndex,
  records,
  type Stages,
  setIndex,
  terminated,
  treeOf,
  tryGit,
} from "./calls.mts";
import { type Change, pathsOf } from "./changes.mts";
import { type Path, showPath, viewOf, within } from "./checkout-files.mts";
import { type Commit, excluding, listCommits, listRefs, parseRefs } from "./commits.mts";
import { listFilters } from "./repositories.mts";
import { writeSteps } from "./restore-files.mts";
import { listCheckedOut } from "./restore-git.mts";
import { planSteps, refuseConflicts } from "./restore-plan.mts";
import { type Store, withScratch } from "./store.mts";

/** The `changes` go on top of `tip`, the last of the worker's commits since `base`. Either is "" before any commit. */
type BranchPlan = {
  base: string;
  tip: string;
  changes: Change[];
  /** The paths that were uncommitted before the run, and after it. */
  uncommitted: { before: Path[]; after: Path[] };
  /** The files and folders that were ignored before the run, and the places that such files were moved to. */
  ignored: Path[];
  nested: Path[];
  message: string;
};

const NEEDS_UNCOMMITTED = "A branch cannot hold the uncommitted work that the run builds on";

export async function checkBranchName(repo: Git, name: string): Promise<void> {
  const ref = `refs/heads/${name}`;
  const isPlain = !/^(-|@$|HEAD$)|\0/.test(name) && (await tryGit(repo, ["check-ref-format", ref])).exitCode === 0;
  if (!isPlain) invalid(`"${oneLine(name)}" is not a name that Git allows for a branch.`);
  // A branch with no commit yet has no ref, but making one would move that checkout's HEAD.
  const [refs, checkedOut] = await together(listRefs(repo, "refs/heads"), listCheckedOut(repo));
  const clashes = (other: string): boolean => `${other}/`.startsWith(`${ref}/`) || ref.startsWith(`${other}/`);
  const taken = [...parseRefs(refs).keys(), ...checkedOut].find(clashes)?.slice("refs/heads/".length);
  if (taken) invalid(`Cannot make the branch ${name}, as the branch ${taken} already exists. Give another name.`);
}

/** Returns the branch's new commits, and the paths in which it differs from the base. */
export async function makeBranch(
  store: Store,
  name: string,
  plan: BranchPlan,
): Promise<{ commits: Commit[]; files: Path[] }> {
  const { repo } = store;
  const { base, tip, message } = plan;
  const tree = await withScratch(store, (scratch) => buildTree(store, plan, scratch));
  const differing = async (commit: string): Promise<Path[]> =>
    records(await git(repo, ["diff-tree", "-r", "-z", "--name-only", treeOf(repo, commit), tree]));
  const [files, rest] = await together(differing(base), differing(tip));
  if (tip === base && files.length === 0)
    refuse("unsupported", "The run left nothing to commit, so no branch was made.");
  const commit = ["commit-tree", ...(tip ? ["-p", tip] : []), tree];
  const last = rest.length > 0 ? (await git(repo, commit, { input: Buffer.from(message) })).trim() : tip;
  const commits = await listCommits(repo, since(base, last));
  await git(repo, [
    "update-ref",
    "-m",
    `${NAME}: branch of ${basename(store.folder)}`,
    "--",
    `refs/heads/${name}`,
    last,
    "",
  ]);
  return { commits, files };
}

const since = (base: string, tip: string): string[] => [tip, ...excluding([base])];

/** Every path that the worker's commits touch. They must not have swept up the user's work. */
async function listCommitted(repo: Git, { base, tip, changes, uncommitted, ignored }: BranchPlan): Promise<Path[]> {
  if (tip === base) return [];
  const input = terminated(
    (await listCommits(repo, since(base, tip))).map(({ id }) => id),
    "\n",
  );
  const flags = ["--stdin", "--root", "-r", "-c", "-z", "--name-only", "--no-commit-id", "--ignore-submodules=none"];
  const committed = unique(records(await git(repo, ["diff-tree", ...flags], { input })));
  const secret = committed.filter(within(ignored)).filter(isNotIn(pathsOf(changes)));
  const swept = unique([...committed.filter(within(uncommitted.before)), ...secret]);
  const remedy = `Pass ${nameArgument("paths")} for one commit of the run's own changes, without the worker's commits.`;
  return swept.length > 0
    ? refuseConflicts(swept, "The worker's commits hold work that was uncommitted or ignored before the run", remedy)
    : committed;
}

/** Writes the files that the commits do not hold to a folder that stands in for the checkout, and has Git add them. */
async function buildTree(store: Store, plan: BranchPlan, scratch: string): Promise<string> {
  const { base, tip, changes, uncommitted } = plan;
  const repo = { ...store.repo, root: join(scratch, "files") };
  const { env, settings = [] } = privately(repo, join(repo.commonDir, "objects"), join(scratch, "index"));
  const options = { env, settings: settings.filter((setting) => !/fsync|Compression/.test(setting)) };
  const withPaths = async (args: string[], names: Path[]): Promise<unknown> =>
    names.length > 0 && git(repo, args, { ...options, input: terminated(names) });
  makeFolder(repo.root);
  const [committed] = await together(listCommitted(repo, plan), git(repo, ["read-tree", tip || "--empty"], options));
  const [isCommitted, isLoose] = [within(committed), within(uncommitted.after)];
  const rest = changes.filter(({ path }) => isLoose(path) || !isCommitted(path));
  // What the worker committed and then changed back is not among the changes.
  const reset = ["reset", "-q", treeOf(repo, base), "--pathspec-from-file=-", "--pathspec-file-nul"];
  await withPaths(
    reset,
    committed.filter((path) => isLoose(path) && !plan.nested.includes(path)),
  );
  await writeRest({ ...store, repo }, plan, rest, options);
  const look = viewOf(repo.root);
  const isThere = (path: Path): boolean => look(path)?.isDirectory() === false;
  await setIndex(
    repo,
    pathsOf(rest).flatMap((path): [Path, Stages][] => (isThere(path) ? [] : [[path, []]])),
    options,
  );
  await withPaths(["update-index", "--add", "--replace", "-z", "--stdin"], pathsOf(rest).filter(isThere));
  return (await git(repo, ["write-tree", "--missing-ok"], options)).trim();
}

/** Where a file held the user's own edits, only the run's are merged into the committed version. */
async function writeRest(store: Store, plan: BranchPlan, rest: Change[], options: GitOptions): Promise<void> {
  const { repo } = store;
  const filters = new Map(await listFilters(repo, pathsOf(rest), options));
  refuseUncommittable(repo, plan, rest, filters);
  const listed = new Set(plan.uncommitted.before);
  // An index flag hides edits from Git's listing, so a file whose bytes were saved is in doubt, unless for its filter.
  const mayBeEdited = ({ path, before }: Change): boolean =>
    listed.has(path) || Boolean(before && !before.entry && !filters.has(path));
  const [edited, tracked] = [rest.filter(mayBeEdited), await readIndex(repo, options)];
  const input = terminated(pathsOf(edited).filter((path) => tracked.has(path)));
  if (input.length > 0) await git(repo, ["checkout-index", "-z", "--stdin"], { ...options, input });
  const routes = new Map(
    rest.map((change) => [change.path, mayBeEdited(change) ? change : { ...change, before: null }]),
  );
  const { steps, clashes } = await planSteps(store, [...routes.keys()], (path) => ({
    routes: [routes.get(path) as Change],
  }));
  const remedy = `Apply the run to the checkout and commit there, or leave those files out of ${nameArgument("paths")}.`;
  if (clashes.length > 0) refuseConflicts(clashes, NEEDS_UNCOMMITTED, remedy);
  await writeSteps(store, steps);
}

/** Without its filter, a file that git-crypt guards would be committed as plain text. */
function refuseUncommittable(repo: Git, { nested }: BranchPlan, rest: Change[], filters: Map<Path, string>): void {
  const reasons = describeLists({
    "These are in a submodule or nested repository": pathsOf(rest).filter(within(nested)).map(showPath),
    "These need a filter that only the repository configures, which the bridge never runs": pathsOf(rest)
      .filter((path) => repo.muted.includes(filters.get(path) ?? ""))
      .map(showPath),
  });
  const remedy = `Apply the run and commit by hand, or leave them out of ${nameArgument("paths")}.`;
  if (reasons.length > 0) refuse("unsupported", `No branch was made. ${reasons.join(" ")} ${remedy}`);
}
