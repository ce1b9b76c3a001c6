// Finds what differs between a baseline and the checkout now, and stores both sides. What was ignored at the baseline is
// never among the changes that a patch shows, even if it has been un-ignored or moved.

import { attempt } from "../basics/errors.mts";
import { expectWorkOn } from "../basics/memory.mts";
import { join, paths } from "../basics/runtime.mts";
import { unique } from "../basics/values.mts";
import { forEachGently, together } from "../basics/waits.mts";
import { type Baseline, identityOf, savedFile } from "./baseline.mts";
import { GITLINK, git, readIndex, type Stages, terminated } from "./calls.mts";
import { type Candidate, listSources, type Source } from "./candidates.mts";
import { type Change, changesFile, compose, isExecutable, isSaved, rawEntryOf } from "./changes.mts";
import {
  ancestorsOf,
  bytesOf,
  contentOf,
  type FileContent,
  LARGE_FILE,
  lstat,
  nameOf,
  type Path,
  readPath,
  signatureOf,
  toBytes,
  under,
  type View,
  viewOf,
  withExecutable,
  within,
} from "./checkout-files.mts";
import { chooseIgnored } from "./ignored.mts";
import { fromTop, ignoredIn, type Surveyed } from "./repositories.mts";
import {
  getBytes,
  idOfContent,
  keep,
  keepFile,
  makeIndex,
  putBytes,
  type Side,
  type Store,
  withScratch,
} from "./store.mts";

export type Differences = {
  changes: Change[];
  /** The changes to ignored files. */
  ignored: Change[];
  /** Paths that Git sees now, and that the changes leave out for having been ignored. */
  hidden: Path[];
  /** Those of them whose bytes the baseline lacks, so that nothing is recorded of them. */
  unrecorded: Path[];
  /** How the index of each repository inside the checkout changed, by its own paths. */
  staged: Map<Path, Change[]>;
};
/** `unusual` and `sizes` are the permissions and sizes that the baseline saw of tracked files, by paths from the top. */
type Comparison = { store: Store; baseline: Baseline; look: View } & Record<"unusual" | "sizes", Map<Path, number>>;
/** A path from the top, as the repository that had it at the baseline knows it, or else the one that has it now. */
type Suspect = Candidate & { source: Source };

const UNSAVED: NonNullable<Side> = { kind: "unsaved", permissions: 0, id: "" };

export async function compare(
  store: Store,
  baseline: Baseline,
  now: Surveyed[],
  inCopy?: boolean,
): Promise<Differences> {
  const sources = await listSources(baseline, now);
  const suspects = listSuspects(sources);
  const [unusual, sizes] = [gatherInspected(baseline, "unusual"), gatherInspected(baseline, "sizes")];
  const all = unique([
    ...suspects.keys(),
    ...baseline.saved.keys(),
    ...unusual.keys(),
    ...fromTop(now, ({ strays }) => strays),
  ]);
  const comparison = { store, baseline, unusual, sizes, look: viewOf(store.repo.root, all) };
  const pastOf = readPasts(comparison);
  const [files, ignored]: Change[][] = [[], []];
  const [hidden, unrecorded]: Path[][] = [[], []];
  await forEachGently(expectWorkOn(all), (path) => {
    const suspect = suspects.get(path);
    const past = pastOf(path, suspect);
    const change = past !== "unsaved" && readSides(comparison, path, suspect);
    if (suspect && past !== "visible") hidden.push(path);
    if (past === "unsaved") unrecorded.push(path);
    if (change) (past === "visible" ? files : ignored).push(change);
  });
  const unsettled = [...files, ...ignored.filter(({ before }) => before?.entry)];
  if (unsettled.length > 0) await withScratch(store, (scratch) => consultGit(comparison, unsettled, suspects, scratch));
  const lost = sources.filter((source) => source.lost).map(({ path }) => ({ path, before: UNSAVED, after: null }));
  const gone = baseline.unsaved
    .filter((path) => !comparison.look(path))
    .map((path) => ({ path, before: UNSAVED, after: null }));
  const [top, ...inner] = sources.map(({ path, candidates }) => [path, listStaged(candidates)] as const);
  const changes = compose([...top[1], ...lost], files.filter(changesFile));
  const made = await findOutput(comparison, now, suspects, inCopy);
  return { changes, ignored: [...ignored, ...gone, ...made], hidden, unrecorded, staged: new Map(inner) };
}

function gatherInspected({ repositories }: Baseline, list: "unusual" | "sizes"): Map<Path, number> {
  const all = new Map<Path, number>();
  for (const [top, { tracked }] of repositories) {
    for (const [path, value] of tracked[list] ?? []) all.set(under(top, path), value);
  }
  return all;
}

const listStaged = (candidates: Map<Path, Candidate>): Change[] =>
  [...candidates].flatMap(([path, { index }]) =>
    index.before.join() === index.after.join() ? [] : { path, before: null, after: null, index },
  );

function listSuspects(sources: Source[]): Map<Path, Suspect> {
  const suspects = new Map<Path, Suspect>();
  for (const source of sources) {
    for (const [name, { base, index, unlisted }] of source.candidates) {
      const path = under(source.path, name);
      if (!suspects.get(path)?.base.length) suspects.set(path, { base, index, unlisted, source });
    }
  }
  return suspects;
}

/** The ignored files and folders that are no longer where they were, by their identities. */
function findDisplaced({ ignored }: Baseline, look: View): Map<string, Path> {
  const displaced = [...ignored].filter(
    ([path, identity]) => identity && identity !== identityOf(attempt(() => look(path))),
  );
  return new Map(displaced.map(([path, identity]) => [identity, path]));
}

/** Whether a file was ignored at the baseline, here or where it has been moved from, and if so whether it was saved. */
type Past = "visible" | "saved" | "unsaved";

function readPasts({ baseline, look }: Comparison): (path: Path, candidate?: Candidate) => Past {
  const [wasIgnored, moved] = [within(baseline.ignored.keys()), findDisplaced(baseline, look)];
  const wasAllSaved = within([...baseline.ignored.keys()].filter((path) => wasSavedFolder(baseline, path)));
  const originOf = (path: Path): Path | undefined => {
    const place = moved.size > 0 && [...ancestorsOf(path), path].find((each) => moved.has(identityOf(look(each))));
    return place ? moved.get(identityOf(look(place))) + path.slice(place.length) : undefined;
  };
  // A folder is saved without its caches, so only a file's times show that it was made, or moved there, since.
  const isNew = (path: Path): boolean => wasAllSaved(path) && (look(path)?.ctimeMs ?? 0) >= baseline.takenAt;
  return (path, candidate) => {
    if (!candidate || baseline.saved.has(path)) return baseline.saved.get(path)?.ignored ? "saved" : "visible";
    const origin = originOf(path);
    if (origin) return (baseline.saved.get(origin)?.kind ?? "unsaved") === "unsaved" ? "unsaved" : "saved";
    const wasTracked = candidate.base.length + candidate.index.before.length > 0;
    return wasTracked || !wasIgnored(path) || isNew(path) ? "visible" : "unsaved";
  };
}

const wasSavedFolder = ({ folders, unsaved }: Baseline, path: Path): boolean =>
  folders?.has(path) === true && !unsaved.includes(path);

/** Undefined if the file is as it was. The before side of a clean file has only its entry until `consultGit`. */
function readSides({ store, baseline, look, unusual }: Comparison, path: Path, suspect?: Suspect): Change | undefined {
  const [saved, stats] = [baseline.saved.get(path), look(path)];
  if (saved?.signature === signatureOf(stats) && (saved.settled || saved.kind === "unsaved")) return undefined;
  if (!saved && !stats && suspect?.unlisted) return undefined; // It lies outside a sparse checkout.
  // Git vouches for the content of a file that it does not list, but not for its permissions.
  const permissions = saved === undefined && !suspect ? unusual.get(path) : undefined;
  if (permissions !== undefined && (!stats || permissions === (stats.mode & 0o777))) return undefined;
  const old = saved ? savedFile(baseline, saved) : null;
  const file = readPath(store.repo.root, path, stats, saved?.ignored && saved.kind === "unsaved" ? -1 : undefined);
  if (old && file && isSameFile(store, old, file)) return undefined;
  const [entry = GITLINK] = (saved === undefined && suspect?.base) || [];
  const clean: Side = entry.startsWith(GITLINK) ? null : { kind: "file", permissions: 0, id: "", entry };
  const after = keep(store, file);
  const before = after && permissions !== undefined ? { ...after, permissions } : (keep(store, old) ?? clean);
  return before || after ? { path, before, after } : undefined;
}

const isSameFile = (store: Store, a: FileContent, b: FileContent): boolean =>
  a.kind !== "unsaved" &&
  (["kind", "permissions", "size"] as const).every((key) => a[key] === b[key]) &&
  idOfContent(store, a) === idOfContent(store, b);

/** Fills in what only Git knows: the bytes of files that were clean, and what it would commit for each file now. */
async function consultGit(
  comparison: Comparison,
  files: Change[],
  suspects: Map<Path, Suspect>,
  scratch: string,
): Promise<void> {
  const { store } = comparison;
  const sourceOf = ({ path }: Change): Source | undefined => suspects.get(path)?.source;
  const checkOutAll = async (): Promise<void> => {
    for (const [at, source] of unique(files.map(sourceOf)).entries()) {
      const own = files.filter((change) => sourceOf(change) === source);
      if (source) await checkOutClean(comparison, source, own, join(scratch, `${at}`));
    }
  };
  // A patch is the top repository's, so it has the files of the others byte for byte.
  const present = files.filter(
    (change) => sourceOf(change)?.path === "" && change.after && isSaved(change.after) && !change.after.large,
  );
  const withBase = present.map(({ path }): [Path, Stages] => [path, suspects.get(path)?.base ?? []]);
  const [entries] = await together(normalize(store, withBase, scratch), checkOutAll());
  for (const change of files) {
    const { path, before, after } = change;
    const entry = entries.get(path);
    if (after && (before || entry !== rawEntryOf(after))) after.entry = entry;
    if (before?.entry) change.before = settleClean(comparison, change, before, sourceOf(change) as Source);
  }
}

/** Gives the before side of a clean file its permissions. */
function settleClean(comparison: Comparison, { path, after }: Change, before: NonNullable<Side>, source: Source): Side {
  const { unusual, sizes, look } = comparison;
  const known = unusual.get(path) ?? (source.usual && withExecutable(source.usual, /^100755/.test(before.entry ?? "")));
  const permissions = before.kind === "file" ? (known ?? likelyPermissions(before, after)) : before.permissions;
  // Git would commit the same file, so its bytes are as they were, unless its size shows other line endings.
  const isResized = sizes.has(path) && sizes.get(path) !== look(path)?.size;
  if (after && before.entry === after.entry && !isResized) return known ? { ...after, permissions } : after;
  return { ...before, permissions, entry: source.path ? undefined : before.entry };
}

/** Where a clean file's permissions were not looked at, it is taken to have been no more open than it is now. */
function likelyPermissions(before: NonNullable<Side>, after: Side): number {
  if (after?.kind !== "file") return before.permissions;
  const narrowed = before.permissions & after.permissions & 0o666;
  const sameMode = before.entry?.slice(0, 6) === after.entry?.slice(0, 6);
  return sameMode ? narrowed | (after.permissions & 0o111) : withExecutable(narrowed, isExecutable(before));
}

/** The entries that Git would make for these files. Line endings and modes depend on the entries replaced. */
async function normalize(store: Store, files: [Path, Stages][], scratch: string): Promise<Map<Path, string>> {
  if (files.length === 0) return new Map();
  const replaced = files.flatMap(([path, [entry]]): [Path, string][] => (entry ? [[path, entry]] : []));
  const options = makeIndex(store, join(scratch, "now"), replaced);
  const input = terminated(files.map(([path]) => path));
  await git(store.repo, ["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], { ...options, input });
  return readIndex(store.repo, options);
}

async function checkOutClean(
  { store, sizes }: Comparison,
  { path: top, repo }: Source,
  touched: Change[],
  files: string,
): Promise<void> {
  const clean = touched.filter(({ before }) => before?.entry);
  if (clean.length === 0) return;
  const nameInRepo = ({ path }: Change): Path => (top ? path.slice(top.length + 1) : path);
  // Git reads attributes from the index first, which hides any that the worker changed.
  const attributes = touched.filter(({ path, before }) => nameOf(path) === ".gitattributes" && isSaved(before));
  const entryOf = (side: Side): string =>
    side?.entry ?? `100644 ${putBytes({ ...store, repo }, side ? getBytes(store, side.id) : Buffer.alloc(0))} 0`;
  const entries = [...attributes, ...clean].map((change): [Path, string] => [
    nameInRepo(change),
    entryOf(change.before),
  ]);
  const options = makeIndex({ ...store, repo }, `${files}.index`, entries);
  const args = ["checkout-index", `--prefix=${files.replaceAll(paths.sep, "/")}/`, "-f", "-z", "--stdin"];
  await git(repo, args, { ...options, input: terminated(clean.map(nameInRepo)) });
  await forEachGently(clean, (change) => {
    const name = nameInRepo(change);
    const file = readPath(files, name, lstat(files, name));
    const side = keep(store, file && withEndingsFor(store, file, change.after, sizes.get(change.path)));
    change.before = side && { ...side, entry: change.before?.entry };
  });
}

/**
 * Where Git converts line endings, it calls a file clean with any of them. The file's size tells which it had: one kind,
 * or the mix that it has `now`.
 */
function withEndingsFor(store: Store, file: FileContent, now: Side, size = file.size): FileContent {
  if (size === file.size || file.size > LARGE_FILE) return file;
  const text = bytesOf(file).toString("latin1").replaceAll("\r\n", "\n");
  const mixed = now?.kind === "file" && !now.large ? getBytes(store, now.id).toString("latin1") : "";
  const fits = (each: string): boolean => each.length === size && each.replaceAll("\r\n", "\n") === text;
  const fitting = [text, text.replaceAll("\n", "\r\n"), mixed].find(fits);
  return fitting ? { ...file, ...contentOf(toBytes(fitting)) } : file;
}

/** The ignored paths in which new files count. In a copy all do; in place, only what was saved and has been moved there. */
function listOutputPlaces(baseline: Baseline, now: Surveyed[], look: View, inCopy?: boolean): Path[] {
  const ignored = ignoredIn(now);
  // Git does not list an ignored folder that has taken a tracked file's place.
  const deletedIn = ({ found }: Surveyed): Path[] =>
    [...found.listed].flatMap(([path, { code }]) => (code === " D" ? path : []));
  if (inCopy) return [...ignored, ...fromTop(now, deletedIn)];
  const displaced = findDisplaced(baseline, look);
  const wasSaved = (origin = ""): boolean =>
    wasSavedFolder(baseline, origin) || baseline.saved.get(origin)?.kind === "file";
  return displaced.size > 0 ? ignored.filter((path) => wasSaved(displaced.get(identityOf(look(path))))) : [];
}

/** The new ignored files that are part of a run's work. What is past the budget is named, with an unsaved side. */
async function findOutput(
  { store, baseline }: Comparison,
  now: Surveyed[],
  known: Map<Path, Suspect>,
  inCopy?: boolean,
): Promise<Change[]> {
  const look = viewOf(store.repo.root);
  const { root } = store.repo;
  const wasUnsaved = within(baseline.unsaved);
  const isOutput = (path: Path): boolean => {
    const stats = baseline.saved.get(path) || known.has(path) ? undefined : attempt(() => look(path));
    return stats !== undefined && !stats.isDirectory() && (!wasUnsaved(path) || stats.ctimeMs > baseline.takenAt);
  };
  const places = listOutputPlaces(baseline, now, look, inCopy);
  const { chosen, passedOver } = await chooseIgnored(root, places, isOutput);
  const beforeOf = (path: Path): Side => (wasUnsaved(path) ? UNSAVED : null);
  const made = passedOver.map(
    (path): Change => ({ path, before: beforeOf(path), after: { ...UNSAVED, id: "written" } }),
  );
  await forEachGently(chosen, (path) =>
    made.push({ path, before: beforeOf(path), after: keepFile(store, root, path, look(path)) }),
  );
  return made;
}
