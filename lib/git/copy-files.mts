// Lists a folder and copies it file for file, with permissions and times. Nothing is read through a link, a file of the
// user's is never linked to, and whatever cannot be read is named.

import type { Dirent, PathLike } from "node:fs";
import { attempt, codeOf, succeeds } from "../basics/errors.mts";
import { makeFolder, removeAll, rename } from "../basics/files.mts";
import { fs, join } from "../basics/runtime.mts";
import type { Dictionary } from "../basics/values.mts";
import { abortable, forEachGently, together } from "../basics/waits.mts";
import { childEnvironment } from "../process-tree/programs.mts";
import { capture } from "../process-tree/spawning.mts";
import { pathsOf } from "./changes.mts";
import {
  contentOf,
  createFile,
  createLink,
  fromBytes,
  isUtf8,
  lstat,
  nameOf,
  onDisk,
  type Path,
  parentOf,
  signatureOf,
  toBytes,
  under,
  viewOf,
} from "./checkout-files.mts";
import type { Relinked } from "./copy-links.mts";
import { isPointer, relocateLink, relocatePointer } from "./relocation.mts";

/** So many batches are copied side by side. */
const LANES = 4;
/** In entries: below `least`, starting a program costs more than it saves. */
const BATCH = { least: 100, most: 5000 };
/** With no umask, permissions carry over anyway. Asking GNU cp to preserve them costs a sixth more, for the ACLs. */
const COPIER: Dictionary = {
  linux: 'umask 0; exec cp --reflink=auto --preserve=timestamps -P -R "$@"',
  darwin: 'exec cp -c -p -P -R "$@"',
};
/** These concern one file, unlike a full or failing disk. Windows refuses a link with EPERM, and a held file with EBUSY. */
const ONE_FILE = /^(EACCES|EPERM|EBUSY|ENAMETOOLONG)$/;

/**
 * Only a folder's permissions are listed. `weight` counts the entry and all that is in it. It is endless for a folder
 * that `cp` cannot be given whole.
 */
export type Entry = {
  path: Path;
  kind: "folder" | "file" | "link";
  permissions: number;
  weight: number;
  parent?: Entry;
  /** Of a file that was looked at and has other names too. An inode's number alone may be too large to be exact. */
  signature?: string;
};
/** `entries` has each folder just before what is in it. `skipped` and `unreadable` are what it lacks. */
export type FileList = {
  root: string;
  top: Path;
  entries: Entry[];
  bytes: number;
  skipped: Path[];
  unreadable: Path[];
};
export type Allowance = { bytes: number; files: number };
/** One copy in the making. `missed` collects what could not be copied, and `relinked` the links whose text changed. */
export type Copying = {
  relocate(text: string): string;
  signal: AbortSignal;
  missed: Path[];
  relinked?: Relinked[];
  onFiles?(count: number): void;
};
type Walk = { signal: AbortSignal; skip?(path: Path): boolean; most?: Allowance };

/** The path "" is the root itself, which may be a file. */
const placeOf = (root: string, path: Path): PathLike => (path ? onDisk(root, path) : root);
export const exceeds = ({ bytes, entries }: FileList, most: Allowance): boolean =>
  bytes > most.bytes || entries.length > most.files;

/** With `most` it adds up the sizes, and stops as soon as there is more. Sockets, FIFOs and devices count as nothing. */
export async function listFiles(root: string, top: Path, { signal, skip, most }: Walk): Promise<FileList> {
  const listing: FileList = { root, top, entries: [], bytes: 0, skipped: [], unreadable: [] };
  const stack = [newEntry(top)];
  function* unlisted(): Iterable<Entry> {
    while (stack.length > 0 && !(most && exceeds(listing, most))) yield stack.pop() as Entry;
  }
  await forEachGently(unlisted(), (entry) => {
    signal.throwIfAborted();
    for (const found of addEntry(listing, entry)) {
      const inner = newEntry(under(entry.path, found.name), entry);
      if (skip?.(inner.path)) {
        listing.skipped.push(inner.path);
        entry.weight = Infinity;
      } else (most || !found.isFile() ? stack : listing.entries).push(inner);
    }
  });
  for (const { parent, weight } of listing.entries.toReversed()) if (parent) parent.weight += weight;
  return listing;
}

const newEntry = (path: Path, parent?: Entry): Entry => ({
  path,
  kind: "file",
  permissions: 0,
  weight: 1,
  signature: undefined,
  parent,
});

/** Looks at an entry and lists it. Returns what is in it, if it is a folder. */
function addEntry(listing: FileList, entry: Entry): Dirent[] {
  try {
    const place = placeOf(listing.root, entry.path);
    const stats = fs.lstatSync(place);
    const kind = stats.isFile() ? "file" : stats.isDirectory() ? "folder" : stats.isSymbolicLink() && "link";
    const inside = kind === "folder" ? fs.readdirSync(place, { encoding: "latin1", withFileTypes: true }) : [];
    if (kind) listing.entries.push(Object.assign(entry, { kind, permissions: stats.mode & 0o7777 }));
    if (kind === "file") listing.bytes += stats.size;
    if (kind === "file" && stats.nlink > 1) entry.signature = signatureOf(stats);
    // A folder that `cp` makes has the set-group-ID bit of the one that it is in.
    const isOdd = !entry.path || ~stats.mode & 0o700 || (stats.mode ^ (entry.parent?.permissions ?? 0)) & 0o2000;
    if (kind === "folder" && isOdd) entry.weight = Infinity;
    return inside;
  } catch (error) {
    noteMissed(listing.unreadable, entry.path, error);
    if (entry.parent) entry.parent.weight = Infinity;
    return [];
  }
}

/** A file that has gone since it was listed is no loss. */
function noteMissed(missed: Path[], path: Path, error: unknown): void {
  if (ONE_FILE.test(codeOf(error) ?? "")) missed.push(path);
  else if (codeOf(error) !== "ENOENT" && codeOf(error) !== "EEXIST") throw error;
}

/** Copies what is listed to the same paths under `to`. Folders stay open to their owner. */
export async function copyListed(listing: FileList, to: string, copying: Copying, put = copyFile): Promise<void> {
  const { root, top, entries, unreadable } = listing;
  const { frame, batches } = divide(entries);
  const putEntry = (entry: Entry): unknown =>
    entry.kind === "folder" ? putFolder(to, entry) : entry.kind === "file" && put(root, to, entry.path);
  const lane = async (): Promise<void> => {
    for (let batch = batches.pop(); batch; batch = batches.pop()) {
      if (put === copyFile && (await copyWithCp(root, to, batch, copying))) continue;
      await eachEntry(batch, copying, putEntry);
    }
  };
  if (top) makeFolder(onDisk(to, parentOf(top)));
  await forEachGently(frame, (entry) => putFolder(to, entry));
  await together(...Array.from({ length: LANES }, lane));
  // Last, because Windows looks at what a link leads to.
  const links = entries.filter(({ kind }) => kind === "link");
  const read = (path: Path): Path => fs.readlinkSync(onDisk(root, path), "latin1");
  await eachEntry(links, copying, ({ path }) => placeLink(root, to, path, read(path), copying));
  for (const path of unreadable) copying.missed.push(path);
}

/** The `frame` has the folders that are too large or too odd to copy whole. A batch has whole things from one of them. */
function divide(entries: Entry[]): { frame: Entry[]; batches: Entry[][] } {
  const [frame, batches, open] = [[] as Entry[], [] as Entry[][], new Map<Entry | undefined, Entry[]>()];
  for (let at = 0; at < entries.length; ) {
    const { parent, weight } = entries[at];
    if (weight > BATCH.most) {
      frame.push(entries[at++]);
      continue;
    }
    const batch = open.get(parent) ?? [];
    if (batch.length === 0) batches.push(batch);
    batch.push(...entries.slice(at, at + weight));
    open.set(parent, batch.length < BATCH.most ? batch : []);
    at += weight;
  }
  return { frame, batches };
}

async function eachEntry(
  entries: Entry[],
  { signal, missed, onFiles }: Copying,
  put: (entry: Entry) => unknown,
): Promise<void> {
  for (const entry of entries) {
    signal.throwIfAborted();
    try {
      await abortable(Promise.resolve(put(entry)), signal);
    } catch (error) {
      noteMissed(missed, entry.path, error);
    }
    if (entry.kind === "file") onFiles?.(1);
  }
}

/** `cp` is faster than Node, and on macOS it alone can clone. If it fails it leaves nothing, and Node finds out why. */
async function copyWithCp(from: string, to: string, batch: Entry[], { signal, onFiles }: Copying): Promise<boolean> {
  const [copier, parent] = [COPIER[process.platform], parentOf(batch[0].path)];
  const tops = pathsOf(batch.filter((entry) => entry.parent === batch[0].parent));
  if (!copier || batch.length < BATCH.least || !tops.every(isUtf8)) return false;
  const names = tops.map((path) => `./${fromBytes(nameOf(path))}`);
  const [cwd, target] = [from, to].map((root) => join(root, fromBytes(parent)));
  const args = ["-c", copier, "sh", ...names, target];
  const command = { file: "/bin/sh", args, cwd, env: childEnvironment(cwd) };
  const copied = await capture(command, { signal }).catch(() => signal.throwIfAborted());
  if (copied?.exitCode === 0) onFiles?.(batch.filter(({ kind }) => kind === "file").length);
  else await forEachGently(tops, (path) => removeAll(onDisk(to, path)));
  return copied?.exitCode === 0;
}

function putFolder(to: string, { path, permissions }: Entry): void {
  makeFolder(placeOf(to, path));
  fs.chmodSync(placeOf(to, path), permissions | 0o700);
}

/** Without EXCL the new file would be truncated first, which makes ext4 flush it to disk. */
export async function copyFile(from: string, to: string, path: Path): Promise<void> {
  const { COPYFILE_EXCL, COPYFILE_FICLONE } = fs.constants;
  const { mtimeMs } = fs.lstatSync(placeOf(from, path));
  await fs.promises.copyFile(placeOf(from, path), placeOf(to, path), COPYFILE_EXCL | COPYFILE_FICLONE);
  fs.utimesSync(placeOf(to, path), Date.now() / 1000, Math.max(0, mtimeMs) / 1000);
}

/** Makes, in place of any that is there, a link under `to` that does what one with the text `bytes` does under `from`. */
export function placeLink(from: string, to: string, path: Path, bytes: Path, { relocate, relinked }: Copying): void {
  const target = isUtf8(bytes) && relocateLink(from, fromBytes(path), fromBytes(bytes), relocate);
  if (lstat(to, path)?.isSymbolicLink()) fs.unlinkSync(onDisk(to, path));
  createLink(target ? Buffer.from(target) : toBytes(bytes), onDisk(to, path), onDisk(from, path));
  if (!target || target === fromBytes(bytes)) return;
  const place = join(to, fromBytes(path));
  relinked?.push({ place, original: fromBytes(bytes), text: fs.readlinkSync(place) });
}

/** Rewrites those of the copied files in which an installer wrote down where it was. */
export function relocatePointers(entries: Entry[], root: string, { relocate, signal }: Copying): Promise<void> {
  const pointers = entries.filter(({ kind, path }) => kind === "file" && isPointer(path));
  return forEachGently(pointers, ({ kind, path }) => {
    signal.throwIfAborted();
    const text = relocatePointer(onDisk(root, path), relocate);
    if (!text) return;
    const permissions = fs.lstatSync(onDisk(root, path)).mode;
    fs.unlinkSync(onDisk(root, path));
    createFile(onDisk(root, path), { kind, permissions }, contentOf(Buffer.from(text)));
  });
}

/** pnpm installs a `file:` dependency as hard links to its source. Cut, they would have a check run the old code. */
export async function rejoinLinks(main: FileList, listings: FileList[], to: string): Promise<void> {
  const linked = listings.flatMap(({ entries }) => entries.filter(({ signature }) => signature));
  const firsts = new Map<string | undefined, Path>();
  await forEachGently(linked.length > 0 ? main.entries : [], ({ kind, path }) => {
    const stats = kind === "file" ? attempt(() => lstat(main.root, path)) : undefined;
    if (stats && stats.nlink > 1) firsts.set(signatureOf(stats), path);
  });
  const look = viewOf(to);
  await forEachGently(linked, ({ path, signature }) => {
    const first = firsts.get(signature);
    if (!first) firsts.set(signature, path);
    const [source, own] = first ? [look(first), look(path)] : [];
    if (!first || !source?.isFile() || !own?.isFile() || signatureOf(source) === signatureOf(own)) return;
    const draft = onDisk(to, `${path}.link`);
    if (succeeds(() => fs.linkSync(onDisk(to, first), draft))) rename(draft, onDisk(to, path));
  });
}
