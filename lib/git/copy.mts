// A copy has all that the checkout has, as it is on disk, so no filter has to make its files: uncommitted work,
// submodules and, within a budget, ignored files. What it lacks is named. The checkout is only read.

import { attempt } from "../basics/errors.mts";
import { exists, listFolder, readWhole, realPath, statePath } from "../basics/files.mts";
import { dirname, fs, join, MIB, paths } from "../basics/runtime.mts";
import { describeLists, plural, unique } from "../basics/values.mts";
import { abortable, NEVER, together } from "../basics/waits.mts";
import { type Git, git, records } from "./calls.mts";
import { pathsOf } from "./changes.mts";
import { fromBytes, lstat, nameOf, onDisk, type Path, parentOf, showPath, within } from "./checkout-files.mts";
import { moveToBase } from "./copy-base.mts";
import {
  type Allowance,
  type Copying,
  copyListed,
  type Entry,
  exceeds,
  type FileList,
  listFiles,
  rejoinLinks,
  relocatePointers,
} from "./copy-files.mts";
import { noteLinks, type Relinked } from "./copy-links.mts";
import { copyRepository, keepSpareOf, type Pair, repositoryAt, spareOf } from "./copy-repository.mts";
import { pathInside, type Relocations, relocator } from "./relocation.mts";
import { openNested } from "./repositories.mts";

export const COPY_BUDGET: Allowance = { bytes: 2048 * MIB, files: 200_000 };
const OVER_BUDGET = "The copy takes 2 GiB and 200,000 ignored files, and what .worktreeinclude lists. It leaves out";

/** With `base` the copy starts from that commit. With `hasSetup` ignored folders are left to the setup. */
type CopyPlan = {
  root: string;
  relocations: Relocations;
  base?: string;
  hasSetup: boolean;
  tell(progress: string): void;
};
/** `gaps` has a sentence for each kind of thing that the copy lacks. `rejoin` mends the hard links of replaced files. */
export type Made = { gaps: string[]; hasPython: boolean; rejoin(): Promise<void> };
/** The ignored paths that are always copied, and those that have to fit the budget. No walk enters what `skip` names. */
type Selection = { included: Path[]; optional: Path[]; skip(path: Path): boolean };
type Put = (listing: FileList) => Promise<void>;

const walks = new Map<string, Promise<FileList>>();

const isGitFolder = (path: Path): boolean => path === ".git" || path.endsWith("/.git");
const venvsAmong = (names: Path[]): Path[] => names.filter((path) => path.endsWith("/pyvenv.cfg")).map(parentOf);
const repositoriesIn = ({ skipped }: FileList): Path[] => skipped.filter(isGitFolder).map(parentOf).filter(Boolean);

/** `ignored` is what Git ignores in the checkout and its submodules. */
export async function makeCopy(checkout: Git, ignored: Path[], plan: CopyPlan): Promise<Made> {
  const copy = repositoryAt(checkout, plan.root);
  const [relinked, listings]: [Relinked[], FileList[]] = [[], []];
  const [relocate, onFiles] = [relocator(plan.relocations), countFiles(plan.tell)];
  const copying: Copying = { relocate, signal: checkout.signal, missed: [], relinked, onFiles };
  const put: Put = async (listing) => {
    listings.push(listing);
    onFiles(0, listing.entries.filter(({ kind }) => kind === "file").length);
    await copyListed(listing, copy.root, copying);
  };
  const selection = await select(checkout, ignored, plan);
  const main = await listFiles(checkout.root, "", { signal: checkout.signal, skip: selection.skip });
  const [, overBudget] = await together(
    together(put(main), copyRepository(checkout, copy, spareOf(copy.root), copying)).then(() => refreshIndex(copy)),
    copyIgnored(checkout, selection, put),
  );
  for (const listing of listings) {
    await relocatePointers(listing === main ? listInstalled(main) : listing.entries, copy.root, copying);
  }
  outdateBuilds(main, listings, copy.root);
  const nested = await copyNested(checkout, copy, listings.flatMap(repositoriesIn), copying);
  const behind = plan.base ? await moveToBase({ source: checkout, copy }, plan.base, nested, copying) : [];
  const rejoin = (): Promise<void> => rejoinLinks(main, listings, copy.root);
  await rejoin();
  await noteLinks(checkout, [copy, ...nested.map((pair) => pair.copy).filter(({ root }) => exists(root))], relinked);
  await keepSpareOf(copy, copying);
  for (const listing of listings) closeFolders(listing, copy.root);
  const gaps = describeLists({
    [OVER_BUDGET]: overBudget.sort().map(showPath),
    "Could not be read, so the copy lacks": copying.missed.sort().map(showPath),
    "Not as at the base, which would take a fetch or a filter that only the repository defines": behind,
  });
  return { gaps, rejoin, hasPython: main.entries.some(({ path }) => path.endsWith(".py")) };
}

async function select(checkout: Git, ignored: Path[], { hasSetup }: CopyPlan): Promise<Selection> {
  const foreign = listForeign(checkout);
  const isForeign = within(foreign);
  const included = outermost(await listIncluded(checkout));
  const isIncluded = within(included);
  // A venv may ignore itself, and Git then lists its parts.
  const optional = outermost([...ignored, ...venvsAmong(ignored)]).filter((path) => !isIncluded(path));
  const apart = new Set([...included, ...optional, ...foreign]);
  const skip = (path: Path): boolean => apart.has(path) || isGitFolder(path);
  const isWanted = (path: Path): boolean =>
    !isForeign(path) && !(hasSetup && lstat(checkout.root, path)?.isDirectory());
  return { included: included.filter((path) => !isForeign(path)), optional: optional.filter(isWanted), skip };
}

/** Returns what is over the budget. */
async function copyIgnored({ root, signal }: Git, { included, optional, skip }: Selection, put: Put): Promise<Path[]> {
  const listings: FileList[] = [];
  for (const top of optional) listings.push(await abortable(listIgnored(root, top, skip), signal));
  const { fitting, overBudget } = fitBudget(listings);
  for (const top of included) await put(await listFiles(root, top, { signal, skip }));
  for (const listing of fitting) await put(listing);
  return overBudget;
}

/** Runs that start together share one walk of an ignored folder. */
function listIgnored(root: string, top: Path, skip: (path: Path) => boolean): Promise<FileList> {
  const key = `${root}/${top}`;
  const walk =
    walks.get(key) ?? listFiles(root, top, { signal: NEVER, skip, most: COPY_BUDGET }).finally(() => walks.delete(key));
  walks.set(key, walk);
  return walk;
}

function outermost(names: Path[]): Path[] {
  const isListed = within(names);
  return unique(names).filter((path) => !isListed(parentOf(path)));
}

/** What lies in the checkout but is no part of it: the repository's other worktrees, and the bridge's own state. */
function listForeign({ root, commonDir }: Git): Path[] {
  const entries = listFolder(join(commonDir, "worktrees")).map((name) => join(commonDir, "worktrees", name));
  const placeOf = (entry: string): string => paths.resolve(entry, readWhole(join(entry, "gitdir")).toString().trim());
  const worktrees = entries.flatMap((entry) => attempt(() => dirname(placeOf(entry))) ?? []);
  const state = listFolder(statePath()).filter((name) => fs.existsSync(statePath(name, ".gitignore")));
  return [...worktrees, ...state.map((name) => statePath(name))]
    .flatMap((folder) => pathInside(root, realPath(folder) ?? folder) || [])
    .map((way) => Buffer.from(way.replaceAll(paths.sep, "/")).toString("latin1"));
}

/** `.worktreeinclude` has the syntax of `.gitignore`. */
async function listIncluded(checkout: Git): Promise<Path[]> {
  if (!fs.existsSync(join(checkout.root, ".worktreeinclude"))) return [];
  const args = "ls-files -z --others --ignored -X .worktreeinclude".split(" ");
  // `--directory` names whole folders, but with it Git 2.31 does not look into a folder that has no tracked file.
  const listings = await together(git(checkout, [...args, "--directory"]), git(checkout, args));
  return records(listings.join("")).map((path) => path.replace(/\/$/, ""));
}

/** The smallest go first. Installed dependencies count as small, since without them no check can pass. */
function fitBudget(listings: FileList[]): { fitting: FileList[]; overBudget: Path[] } {
  const rankOf = ({ top, bytes, entries }: FileList): number =>
    (bytes / COPY_BUDGET.bytes + entries.length / COPY_BUDGET.files) /
    (/(node_modules|vendor|env)$/.test(top) ? 100 : 1);
  const [left, fitting, overBudget] = [{ ...COPY_BUDGET }, [] as FileList[], [] as Path[]];
  for (const listing of listings.sort((a, b) => rankOf(a) - rankOf(b))) {
    if (exceeds(listing, left)) {
      overBudget.push(listing.top);
      continue;
    }
    fitting.push(listing);
    left.bytes -= listing.bytes;
    left.files -= listing.entries.length;
  }
  return { fitting, overBudget };
}

/** Returns a function that counts the files that were copied, and those that were found to need it. */
function countFiles(tell: CopyPlan["tell"]): (copied: number, found?: number) => void {
  let [done, total, toldAt] = [0, 0, 0];
  return (copied, found = 0) => {
    [done, total] = [done + copied, total + found];
    if (!found && Date.now() - toldAt < 100) return;
    toldAt = Date.now();
    tell(`Making the copy: ${done} of ${plural(total, "file")}`);
  };
}

/** The index still describes the checkout's inodes. Once Git has read each file, later calls need not. */
const refreshIndex = (copy: Git): Promise<unknown> =>
  git(copy, "update-index -q --unmerged --ignore-submodules --no-untracked-cache --refresh".split(" "));

/** What was installed by someone who has not told Git to ignore it. */
function listInstalled({ entries }: FileList): Entry[] {
  const inVenv = within(venvsAmong(pathsOf(entries)));
  return entries.filter(({ path }) => inVenv(path) || path.includes("node_modules/"));
}

/** What Cargo and CMake have built may hold the checkout's path. A newer time on these has them build it again. */
function outdateBuilds(main: FileList, listings: FileList[], root: string): void {
  const hasTarget = listings.some(({ top }) => nameOf(top) === "target");
  const sources = hasTarget ? main.entries.filter(({ path }) => path.endsWith(".rs")) : [];
  const caches = listings.flatMap(({ entries }) => entries.filter(({ path }) => path.endsWith("/CMakeCache.txt")));
  const time = new Date(Date.now() + 1);
  for (const { path } of [...sources, ...caches]) attempt(() => fs.lutimesSync(onDisk(root, path), time, time));
}

/** Now that nothing more is written, read-only folders become so again. */
function closeFolders({ entries }: FileList, root: string): void {
  const closed = entries.filter(({ kind, permissions }) => kind === "folder" && ~permissions & 0o700);
  for (const { path, permissions } of closed.reverse()) attempt(() => fs.chmodSync(onDisk(root, path), permissions));
}

/** A `.git` file that was copied as it is would lead back to the user's repository, so each gets a private one. */
async function copyNested(checkout: Git, top: Git, folders: Path[], copying: Copying): Promise<Pair[]> {
  const pairs: Pair[] = [];
  for (const folder of folders) {
    const source = await openNested(checkout, folder);
    if (!source) continue;
    const copy = repositoryAt(source, join(top.root, fromBytes(folder)));
    await copyRepository(source, copy, join(spareOf(top.root), `nested-${pairs.length}`), copying);
    await refreshIndex(copy);
    pairs.push({ source, copy });
  }
  return pairs;
}
