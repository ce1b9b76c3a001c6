// Finds what `git status` leaves out, at any size of checkout: the repositories inside it, the files that a filter or an
// index flag hides, and permissions.

import { attempt } from "../basics/errors.mts";
import { exists } from "../basics/files.mts";
import { join } from "../basics/runtime.mts";
import { forEachGently, together } from "../basics/waits.mts";
import { GITLINK, type Git, type GitOptions, git, openRepo, records, terminated } from "./calls.mts";
import {
  fromBytes,
  lstat,
  type Path,
  signatureOf,
  under,
  viewOf,
  walkFolder,
  withExecutable,
} from "./checkout-files.mts";
import { isSettingsFile } from "./ignored.mts";
import { type Survey, survey } from "./status.mts";

/** Past this many tracked files, looking at each would cost more than the run. Only settings and keys are looked at. */
const MOST_INSPECTED = 25_000;

/** What the index adds to a survey. It holds for as long as the index keeps its `signature`. */
export type Tracked = {
  signature: string;
  gitlinks: [Path, string][];
  /** The entries of files that may differ from Git's copy though `git status` is silent. */
  unseen: [Path, string][];
  /** Those of them that are under a filter which is switched off. */
  muted: Path[];
  /** The files whose permissions are not the usual ones. `usual` is given if every file was looked at. */
  unusual: [Path, number][];
  usual?: number;
  /** The size of each file that was looked at. */
  sizes?: [Path, number][];
};
/** One repository of a checkout. Its paths count from its own root, and `path` leads there from the top. */
export type Surveyed = {
  path: Path;
  repo: Git;
  found: Survey;
  tracked: Tracked;
  /** Files in a submodule's folder that has no usable repository, which Git does not look into. */
  strays: Path[];
};
type Surveying = {
  refresh?: boolean;
  ignored?: string;
  inspect?: boolean;
  known?: Map<Path, { tracked: Tracked }>;
};

/** The top repository, and then each one inside it, outer before inner. */
export async function surveyAll(repo: Git, options: Surveying = {}, path: Path = ""): Promise<Surveyed[]> {
  const [known, signature] = [options.known?.get(path)?.tracked, signatureOf(lstat(repo.gitDir, "index"))];
  const reading = known?.signature === signature ? known : readTracked(repo, signature, options.inspect);
  const [found, tracked] = await together(survey(repo, options), reading);
  await dropFalseAlarms(repo, found, tracked.muted);
  const [gitlinks, look] = [new Map(tracked.gitlinks), viewOf(repo.root)];
  const all: Surveyed[] = [{ path, repo, found, tracked, strays: [] }];
  for (const name of gitlinks.keys()) found.nested.add(name);
  for (const name of [...found.nested].filter((each) => look(each)?.isDirectory())) {
    const inner = await openNested(repo, name)
      .then((nested) => nested && surveyAll(nested, options, under(path, name)))
      .catch(() => repo.signal.throwIfAborted());
    const entry = [gitlinks.get(name) ?? ""];
    if (inner?.[0].found.listed.size && !found.listed.has(name)) {
      found.listed.set(name, { code: " m", head: entry, index: entry });
    }
    if (inner) all.push(...inner);
    else all[0].strays = [...all[0].strays, ...walkFolder(repo.root, name)];
  }
  return all;
}

/** The repository whose root is this folder, if there is one. It trusts no command that the outer one does not. */
export async function openNested(outer: Git, path: Path): Promise<Git | undefined> {
  if (!viewOf(outer.root)(`${path}/.git`)) return undefined;
  const root = join(outer.root, fromBytes(path));
  const repo = await openRepo(root, outer).catch(() => outer.signal.throwIfAborted());
  return repo?.root === root ? repo : undefined;
}

async function readTracked(repo: Git, signature: string, inspect?: boolean): Promise<Tracked> {
  const rows = signature ? records(await git(repo, ["ls-files", "-z", "-v", "--stage"])) : [];
  const isGitlink = (row: string): boolean => row.startsWith(GITLINK, 2);
  const [look, sparse] = [viewOf(repo.root), exists(join(repo.gitDir, "info", "sparse-checkout"))];
  // S is skip-worktree, and a small letter assume-unchanged. What lies outside a sparse checkout is simply not there.
  const isFlagged = (row: string): boolean => row[0] === "S" || row[0] >= "a";
  const filters = await readFilters(repo, rows);
  const hides = (row: string): boolean => isFlagged(row) || (filters.size > 0 && filters.has(pathInRow(row)));
  const special = rows.filter((row) => hides(row) || isGitlink(row));
  const unseen = special.filter((row) => !isGitlink(row) && (!sparse || look(pathInRow(row))));
  const asEntry = (row: string): [Path, string] => [pathInRow(row), row.slice(2, row.indexOf("\t"))];
  return {
    signature,
    gitlinks: special.filter(isGitlink).map(asEntry),
    unseen: unseen.map(asEntry),
    muted: [...filters].flatMap(([path, filter]) => (repo.muted.includes(filter) ? path : [])),
    ...(inspect ? await inspectFiles(repo, rows) : { unusual: [] }),
  };
}

const pathInRow = (row: string): Path => row.slice(row.indexOf("\t") + 1);

/** The filter of each file that Git may not give back as it was. Only Git LFS is known to lose nothing. */
async function readFilters(repo: Git, rows: string[]): Promise<Map<Path, string>> {
  const trusted = Object.keys(repo.trusted).flatMap(
    (setting) => /^filter\.(?!lfs\.)(.*)\.\w+$/.exec(setting)?.[1] ?? [],
  );
  const lossy = new Set([...trusted, ...repo.muted]);
  if (lossy.size === 0) return new Map();
  const filters = await listFilters(repo, rows.map(pathInRow));
  return new Map(filters.filter(([, filter]) => lossy.has(filter)));
}

/** Those of the paths that have a filter, each with its name. */
export async function listFilters(repo: Git, names: Path[], options?: GitOptions): Promise<[Path, string][]> {
  const listing = await git(repo, ["check-attr", "-z", "--stdin", "filter"], { ...options, input: terminated(names) });
  const rows = Array.from(listing.matchAll(/([^\0]+)\0filter\0([^\0]*)\0/g), (row): [Path, string] => [
    row[1],
    fromBytes(row[2]),
  ]);
  return rows.filter(([, filter]) => filter !== "unspecified" && filter !== "unset");
}

/** Git makes its index as it makes any file, so that shows which permissions are usual here. */
async function inspectFiles(repo: Git, rows: string[]): Promise<Pick<Tracked, "unusual" | "usual" | "sizes">> {
  const usual = (lstat(repo.gitDir, "index")?.mode ?? 0) & 0o666;
  const inspected = rows.length <= MOST_INSPECTED ? rows : rows.filter((row) => isSettingsFile(pathInRow(row)));
  const [unusual, sizes]: [Path, number][][] = [[], []];
  await forEachGently(inspected, (row) => {
    const path = pathInRow(row);
    const stats = attempt(() => lstat(repo.root, path));
    if (!stats?.isFile()) return;
    const permissions = stats.mode & 0o777;
    if (permissions !== withExecutable(usual, row.startsWith("100755", 2))) unusual.push([path, permissions]);
    sizes.push([path, stats.size]);
  });
  return { unusual, usual: inspected === rows ? usual : undefined, sizes };
}

/** Without its filter, a file looks modified whenever Git rereads it. One whose size and time still match is not. */
async function dropFalseAlarms(repo: Git, { listed }: Survey, muted: Path[]): Promise<void> {
  const suspects = new Set(muted.filter((path) => listed.get(path)?.code === " M"));
  const listing = suspects.size > 0 ? await git(repo, ["ls-files", "-z", "--debug"]) : "";
  const rows = listing.matchAll(/([^\0]*)\0.*\n +mtime: (\d+):(\d+)\n.*\n.*\n +size: (\d+).*\n/gy);
  for (const [, path, seconds, nanoseconds, size] of rows) {
    const stats = suspects.has(path) ? lstat(repo.root, path) : undefined;
    const modified = Number(seconds) * 1000 + Number(nanoseconds) / 1e6;
    if (stats?.size === Number(size) && Math.abs(modified - stats.mtimeMs) < 0.01) listed.delete(path);
  }
}

/** What each repository gives, by paths from the top. */
export const fromTop = (all: Surveyed[], pathsIn: (each: Surveyed) => Iterable<Path>): Path[] =>
  all.flatMap((each) => Array.from(pathsIn(each), (path) => under(each.path, path)));
export const listUncommitted = (all: Surveyed[]): Path[] => fromTop(all, ({ found }) => found.listed.keys());
export const ignoredIn = (all: Surveyed[]): Path[] => fromTop(all, ({ found }) => found.ignored);
