// A change holds the exact bytes and permissions on both sides, in the run's own store, so it outlives `git gc`.
// What was ignored at the baseline is never a change, even if it has been un-ignored or moved.

import { attempt, refuse } from "../basics/errors.mts";
import { makeFolder, readWhole, removeAll, writeWhole } from "../basics/files.mts";
import { dirname, fs, join, paths, zlib } from "../basics/runtime.mts";
import { having, NUMBER, oneOf, orNull, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { unique } from "../basics/values.mts";
import { forEachGently, together } from "../basics/waits.mts";
import { type Baseline, identityOf, savedBytes } from "./baseline.mts";
import {
  GITLINK,
  type Git,
  type GitOptions,
  git,
  INTENT_TO_ADD,
  objectId,
  privately,
  readIndex,
  type Stages,
  setIndex,
  stagesOf,
  terminated,
} from "./calls.mts";
import {
  ancestorsOf,
  type FileContent,
  LARGEST_FILE,
  lstat,
  type Path,
  readPath,
  signatureOf,
  type View,
  viewOf,
  within,
} from "./checkout-files.mts";
import { type Survey, stagedIn } from "./status.mts";

/** `id` names the bytes in the store; for the kinds that are not saved it is only a fingerprint. */
const SIDE = having(
  { kind: oneOf("file", "link", "unsaved", "repository"), permissions: NUMBER, id: TEXT },
  /** As Git would commit it, line endings and filters applied. A before side has it only if the file was clean. */
  { entry: TEXT },
);
/** `index` is there if the path's stages differ too. */
export const CHANGE = having(
  { path: TEXT, before: orNull(SIDE), after: orNull(SIDE) },
  /** `replaceable` is the id of a version that differs from one side only by what a setup or check wrote. */
  { index: having({ before: TEXTS, after: TEXTS }), replaceable: TEXT },
);
export type Side = TypeOf<typeof SIDE> | null;
export type Change = TypeOf<typeof CHANGE>;
/** A run keeps its objects in Git's loose format, in `objects` under its own folder. */
export type Store = { repo: Git; folder: string };
/** A path that may have changed: its entry in the baseline's HEAD, and its stages then and now. */
type Candidate = { path: Path; base: Stages; index: { before: Stages; after: Stages } };
type Comparison = { store: Store; baseline: Baseline; now: Survey; look: View };

const isSaved = (side: Side): boolean => side === null || side.kind === "file" || side.kind === "link";
/** A patch shows, and apply and undo handle, only these. */
export const isRestorable = ({ before, after }: Change): boolean => isSaved(before) && isSaved(after);
export const sameContent = (a: Side, b: Side): boolean => a?.kind === b?.kind && a?.id === b?.id;
export const changesFile = ({ before, after }: Change): boolean =>
  !sameContent(before, after) || before?.permissions !== after?.permissions;
export const pathsOf = (items: { path: Path }[]): Path[] => items.map(({ path }) => path);
export const leftOut = (changes: Change[]): Change[] =>
  changes.filter((each) => changesFile(each) && !isRestorable(each));
export const isExecutable = (side: Side): boolean => ((side?.permissions ?? 0) & 0o100) !== 0;
export const withExecutable = (bits: number, on: boolean): number => (bits & 0o666) | (on ? (bits & 0o444) >> 2 : 0);
const objectPath = ({ folder }: Store, id: string): string => join(folder, "objects", id.slice(0, 2), id.slice(2));
export const scratchIndex = (store: Store, path: string): GitOptions =>
  privately(store.repo, join(store.folder, "objects"), path);

export function putBytes(store: Store, bytes: Buffer): string {
  const id = objectId(store.repo, "blob", bytes);
  const path = objectPath(store, id);
  if (fs.existsSync(path)) return id;
  const object = Buffer.concat([Buffer.from(`blob ${bytes.length}\0`), bytes]);
  makeFolder(dirname(path));
  writeWhole(path, zlib().deflateSync(object, { level: 0, chunkSize: object.length + 1024 }));
  return id;
}

export function getBytes(store: Store, id: string): Buffer {
  const read = (): Buffer => zlib().inflateSync(readWhole(objectPath(store, id), 2 * LARGEST_FILE));
  const object = /^[0-9a-f]+$/.test(id) && attempt(read);
  if (!object) refuse("unreadable_run", `A saved file is missing or damaged in ${store.folder}.`);
  return object.subarray(object.indexOf(0) + 1);
}

export function keep(store: Store, file: FileContent | null): Side {
  if (!file) return null;
  const { kind, permissions, signature, bytes } = file;
  return { kind, permissions, id: kind === "unsaved" ? signature : putBytes(store, bytes) };
}

export async function withScratch<T>({ folder }: Store, work: (scratch: string) => Promise<T>): Promise<T> {
  makeFolder(join(folder, "objects"));
  const scratch = fs.mkdtempSync(join(folder, "scratch-"));
  return work(scratch).finally(() => attempt(() => removeAll(scratch)));
}

/** What differs between a baseline and the checkout now. `hidden` lists the paths left out for having been ignored. */
export async function compare(
  store: Store,
  baseline: Baseline,
  now: Survey,
): Promise<{ changes: Change[]; hidden: Path[] }> {
  const candidates = await listCandidates(store.repo, baseline, now);
  const comparison = { store, baseline, now, look: viewOf(store.repo.root, pathsOf(candidates)) };
  const wasHidden = hiddenAt(comparison);
  const changes: Change[] = [];
  const hidden: Path[] = [];
  await forEachGently(candidates, (candidate) => {
    const { path, index } = candidate;
    const skip = wasHidden(candidate);
    if (skip && !baseline.saved.has(path)) hidden.push(path);
    const [before, after] = (!skip && readSides(comparison, candidate)) || [null, null];
    changes.push({ path, before, after, index: index.before.join() === index.after.join() ? undefined : index });
  });
  const touched = changes.filter(changesFile);
  const bases = new Map(candidates.map(({ path, base }) => [path, base]));
  if (touched.length > 0) await withScratch(store, (scratch) => consultGit(comparison, touched, bases, scratch));
  return { changes: changes.filter((change) => change.index || changesFile(change)), hidden };
}

/** Dirty then, dirty now, or different between the two HEADs. No other path can have changed. */
async function listCandidates(repo: Git, baseline: Baseline, now: Survey): Promise<Candidate[]> {
  // `git status` gives each path's entry in HEAD, which serves unless HEAD moved or the path is unmerged.
  const sameHead = baseline.head === now.head && !stagedIn(now).some(([, stages]) => /[123]$/.test(stages[0]));
  const flags = ["--cached", "-z", "--no-renames", "--ignore-submodules=dirty"];
  const diff = sameHead ? "" : await git(repo, ["diff-index", ...flags, baseline.head || objectId(repo, "tree"), "--"]);
  const moved = new Map<Path, { base: Stages; index: Stages }>();
  for (const [, oldMode, newMode, oldId, newId, path] of diff.matchAll(/:(\d+) (\d+) (\w+) (\w+) \w+\0([^\0]+)\0/g)) {
    moved.set(path, { base: stagesOf(oldMode, oldId), index: stagesOf(newMode, newId) });
  }
  const sources = [baseline.saved, baseline.nested, now.listed, now.nested, moved];
  return unique(sources.flatMap((map) => [...map.keys()])).map((path) => {
    const [was, is] = [baseline.listed.get(path), now.listed.get(path)];
    // A path that the diff does not list is in the index as it was in the baseline's HEAD.
    const unmoved = sameHead ? is?.head : is?.index.filter((entry) => entry !== INTENT_TO_ADD);
    const base = moved.get(path)?.base ?? unmoved ?? was?.head ?? [];
    return { path, base, index: { before: was?.index ?? base, after: is?.index ?? moved.get(path)?.index ?? base } };
  });
}

/** Tests whether a path that Git sees now is something of the user's that Git did not see at the baseline. */
function hiddenAt({ baseline, now, look }: Comparison): (candidate: Candidate) => boolean {
  const [wasIgnored, wasNested] = [within(baseline.ignored.keys()), within(baseline.nested.keys())];
  const stillThere = new Set(now.ignored);
  const moved = new Set(
    [...baseline.ignored].flatMap(([path, identity]) => (stillThere.has(path) ? [] : identity || [])),
  );
  const wasMoved = (path: Path): boolean =>
    moved.size > 0 && [...ancestorsOf(path), path].some((each) => moved.has(identityOf(look(each))));
  return ({ path, base, index }) => {
    const wasKnown = base.length + index.before.length > 0 || baseline.nested.has(path);
    if (baseline.saved.has(path)) return !wasKnown && wasIgnored(path);
    return wasMoved(path) || (!wasKnown && (wasIgnored(path) || wasNested(path)));
  };
}

function repositorySide({ nested }: Pick<Survey, "nested">, path: Path, [entry = ""]: Stages): Side {
  const id = nested.get(path) || (entry.startsWith(GITLINK) ? entry : "");
  return id ? { kind: "repository", permissions: 0, id } : null;
}

/** Undefined if the file is as it was. The before side of a clean file has only its entry until `consultGit`. */
function readSides({ store, baseline, now, look }: Comparison, { path, base, index }: Candidate): Side[] | undefined {
  const [saved, stats] = [baseline.saved.get(path), look(path)];
  if (saved?.signature === signatureOf(stats) && (saved.settled || saved.kind === "unsaved")) return undefined;
  // Tracked, absent and yet not listed: it lies outside a sparse checkout.
  if (!saved && !stats && index.after.length > 0 && !now.listed.has(path)) return undefined;
  const old = saved ? { ...saved, bytes: savedBytes(baseline, saved) } : null;
  const file = readPath(store.repo.root, path, stats);
  const sameBytes = old && file?.kind === old.kind && old.kind !== "unsaved" && file.bytes.equals(old.bytes);
  if (sameBytes && file.permissions === old.permissions) return undefined;
  const clean: Side = saved === undefined && base[0] ? { kind: "file", permissions: 0, id: "", entry: base[0] } : null;
  const before = repositorySide(baseline, path, index.before) ?? keep(store, old) ?? clean;
  return [before, keep(store, file) ?? (stats ? repositorySide(now, path, index.after) : null)];
}

/** Fills in what only Git knows: the bytes of files that were clean, and what it would commit for each file now. */
async function consultGit(
  comparison: Comparison,
  touched: Change[],
  bases: Map<Path, Stages>,
  scratch: string,
): Promise<void> {
  const [{ store }, closed] = [comparison, new Map(comparison.baseline.closed)];
  const present = pathsOf(touched.filter(({ after }) => after && isSaved(after)));
  const withBase = present.map((path): [Path, Stages] => [path, bases.get(path) ?? []]);
  const [entries] = await together(normalize(store, withBase, scratch), checkOutClean(store, touched, scratch));
  for (const change of touched) {
    const { before, after } = change;
    if (after) after.entry = entries.get(change.path);
    if (!before?.entry) continue;
    if (before.kind === "file") before.permissions = closed.get(change.path) ?? likelyPermissions(before, after);
    if (before.entry === after?.entry) change.before = after; // Only its index entry, say, changed.
  }
}

/** Git does not record who may read a file, so a clean one is taken to have been no more open than it is now. */
function likelyPermissions(before: NonNullable<Side>, after: Side): number {
  if (after?.kind !== "file") return before.permissions;
  const narrowed = before.permissions & after.permissions & 0o666;
  const sameMode = before.entry?.slice(0, 6) === after.entry?.slice(0, 6);
  return sameMode ? narrowed | (after.permissions & 0o111) : withExecutable(narrowed, isExecutable(before));
}

/** The entries that Git would make for these files. Line endings and modes depend on the entries replaced. */
async function normalize(store: Store, files: [Path, Stages][], scratch: string): Promise<Map<Path, string>> {
  if (files.length === 0) return new Map();
  const options = scratchIndex(store, join(scratch, "now"));
  const replaced = files.filter(([, base]) => base.length > 0);
  await setIndex(store.repo, replaced, options);
  const input = terminated(files.map(([path]) => path));
  await git(store.repo, ["update-index", "--add", "--replace", "-z", "--stdin"], { ...options, input });
  return readIndex(store.repo, options);
}

async function checkOutClean(store: Store, touched: Change[], scratch: string): Promise<void> {
  const clean = touched.filter(({ before }) => before?.entry);
  if (clean.length === 0) return;
  const options = scratchIndex(store, join(scratch, "then"));
  // Git reads attributes from the index first, which hides any that the worker changed.
  const attributes = touched.filter(({ path, before }) => /(^|\/)\.gitattributes$/.test(path) && isSaved(before));
  const entryOf = (side: Side): string => side?.entry ?? `100644 ${side?.id ?? putBytes(store, Buffer.alloc(0))} 0`;
  const entries = [...attributes, ...clean].map(({ path, before }): [Path, Stages] => [path, [entryOf(before)]]);
  await setIndex(store.repo, entries, options);
  const files = join(scratch, "files");
  const args = ["checkout-index", `--prefix=${files.replaceAll(paths.sep, "/")}/`, "-f", "-z", "--stdin"];
  await git(store.repo, args, { ...options, input: terminated(pathsOf(clean)) });
  await forEachGently(clean, (change) => {
    const side = keep(store, readPath(files, change.path, lstat(files, change.path)));
    change.before = side && { ...side, entry: change.before?.entry };
  });
}

/** One list for two stretches of work. What happened between them is left out, except in a file that both changed. */
export function compose(earlier: Change[], later: Change[]): Change[] {
  const byPath = new Map(earlier.map((change) => [change.path, change]));
  for (const last of later) {
    const first = byPath.get(last.path) ?? last;
    const index = last.index ? { ...last.index, before: (first.index ?? last.index).before } : first.index;
    const { before } = changesFile(first) ? first : last;
    const { after } = changesFile(first) && !changesFile(last) ? first : last;
    const replaceable = first.replaceable ?? last.replaceable;
    byPath.set(last.path, { path: last.path, before, after, index, replaceable });
  }
  return [...byPath.values()].sort((a, b) => (a.path < b.path ? -1 : 1));
}
