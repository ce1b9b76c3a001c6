// Lists a folder and copies it file for file, with permissions and times. Nothing is read through a link, a file of the
// user's is never linked to, and whatever cannot be read is named.

import type { PathLike } from "node:fs";
import { attempt, codeOf } from "../basics/errors.mts";
import { exists, makeFolder, removeAll } from "../basics/files.mts";
import { fs, isAbsolute, join, WINDOWS } from "../basics/runtime.mts";
import { abortable, forEachGently, together } from "../basics/waits.mts";
import { helperCommand } from "../process-tree/programs.mts";
import { capture } from "../process-tree/spawning.mts";
import {
  contentOf,
  createFile,
  fromBytes,
  isUtf8,
  lstat,
  namesIn,
  onDisk,
  type Path,
  parentOf,
  toBytes,
} from "./checkout-files.mts";
import { isPointer, relocateLink, relocatePointer } from "./relocation.mts";

/** Each lane copies its own stretch of a listing, because two writers in one folder wait for each other. */
const LANES = 16;
/** These concern one file, unlike a full or failing disk. Windows refuses a link with EPERM, and a held file with EBUSY. */
const ONE_FILE = /^(EACCES|EPERM|EBUSY|ENAMETOOLONG)$/;

export type Entry = { path: Path; kind: "folder" | "file" | "link"; permissions: number; size: number; time: number };
/** `entries` has folders before what is in them. `skipped` and `unreadable` are what it lacks. */
export type FileList = {
  root: string;
  top: Path;
  entries: Entry[];
  bytes: number;
  skipped: Path[];
  unreadable: Path[];
};
export type Allowance = { bytes: number; files: number };
/** One copy in the making. `missed` collects what could not be copied, and `onFile` hears of each file that was. */
export type Copying = { relocate(text: string): string; signal: AbortSignal; missed: Path[]; onFile?(): void };
type Walk = { signal: AbortSignal; skip?(path: Path): boolean; most?: Allowance };

/** The path "" is the root itself, which may be a file. */
const placeOf = (root: string, path: Path): PathLike => (path ? onDisk(root, path) : root);
export const exceeds = ({ bytes, entries }: FileList, most: Allowance): boolean =>
  bytes > most.bytes || entries.length > most.files;

/** Stops early once the listing exceeds `most`. Sockets, FIFOs and devices count as nothing. */
export async function listFiles(root: string, top: Path, { signal, skip, most }: Walk): Promise<FileList> {
  const listing: FileList = { root, top, entries: [], bytes: 0, skipped: [], unreadable: [] };
  const queue = [top];
  await forEachGently(queue, (path) => {
    signal.throwIfAborted();
    if (most && exceeds(listing, most)) return;
    for (const name of addEntry(listing, path)) {
      const inner = path ? `${path}/${name}` : name;
      (skip?.(inner) ? listing.skipped : queue).push(inner);
    }
  });
  return listing;
}

/** Returns the names in it, if it is a folder. */
function addEntry(listing: FileList, path: Path): Path[] {
  try {
    const stats = fs.lstatSync(placeOf(listing.root, path));
    const kind = stats.isFile() ? "file" : stats.isDirectory() ? "folder" : stats.isSymbolicLink() && "link";
    const names = kind === "folder" ? namesIn(listing.root, path) : [];
    if (kind)
      listing.entries.push({ path, kind, permissions: stats.mode & 0o7777, size: stats.size, time: stats.mtimeMs });
    if (kind === "file") listing.bytes += stats.size;
    return names;
  } catch (error) {
    noteMissed(listing.unreadable, path, error);
    return [];
  }
}

/** A file that has gone since it was listed is no loss. */
function noteMissed(missed: Path[], path: Path, error: unknown): void {
  if (ONE_FILE.test(codeOf(error) ?? "")) missed.push(path);
  else if (codeOf(error) !== "ENOENT" && codeOf(error) !== "EEXIST") throw error;
}

/** Copies what is listed to the same paths under `to`, and leaves alone what is there. Folders stay open to their owner. */
export async function copyListed(listing: FileList, to: string, copying: Copying, put = copyFile): Promise<void> {
  const { root, top, entries, unreadable } = listing;
  const ofKind = (wanted: Entry["kind"]): Entry[] => entries.filter(({ kind }) => kind === wanted);
  const each = (kind: Entry["kind"], copy: (entry: Entry) => Promise<void> | void): Promise<void> =>
    inLanes(ofKind(kind), async (entry) => {
      copying.signal.throwIfAborted();
      try {
        await copy(entry);
      } catch (error) {
        noteMissed(copying.missed, entry.path, error);
      }
    });
  if (top) makeFolder(onDisk(to, parentOf(top)));
  await cloneWhole(listing, to, copying.signal);
  await forEachGently(ofKind("folder"), ({ path, permissions }) => {
    makeFolder(placeOf(to, path));
    fs.chmodSync(placeOf(to, path), permissions | 0o700);
  });
  await each("file", (entry) => abortable(put(root, to, entry), copying.signal).finally(copying.onFile));
  // Last, because Windows looks at what a link leads to.
  await each("link", ({ path }) => placeLink(root, to, path, fs.readlinkSync(onDisk(root, path), "latin1"), copying));
  for (const path of unreadable) copying.missed.push(path);
}

async function inLanes<T>(items: T[], work: (item: T) => Promise<void>): Promise<void> {
  const length = Math.ceil(items.length / LANES);
  const lane = async (_nothing: unknown, at: number): Promise<void> => {
    for (const item of items.slice(at * length, (at + 1) * length)) await work(item);
  };
  await together(...Array.from({ length: LANES }, lane));
}

/** Node cannot clone a file on macOS, so there `cp` goes first. Should it fail, the files are copied one by one. */
async function cloneWhole({ root, top, entries, skipped }: FileList, to: string, signal: AbortSignal): Promise<void> {
  if (process.platform !== "darwin" || !top || skipped.length > 0 || entries.length < 100) return;
  const [source, target] = [root, to].map((folder) => join(folder, fromBytes(top)));
  if (exists(target)) return;
  const { exitCode } = await capture(await helperCommand("cp", ["-c", "-p", "-R", source, target]), { signal });
  if (exitCode !== 0) removeAll(target);
}

/** Without EXCL the new file would be truncated first, which makes ext4 flush it to disk. */
export async function copyFile(from: string, to: string, { path, time }: Entry): Promise<void> {
  const { COPYFILE_EXCL, COPYFILE_FICLONE } = fs.constants;
  await fs.promises.copyFile(placeOf(from, path), placeOf(to, path), COPYFILE_EXCL | COPYFILE_FICLONE);
  fs.utimesSync(placeOf(to, path), Date.now() / 1000, Math.max(0, time) / 1000);
}

/** Makes, in place of any that is there, a link under `to` that does what one with the text `bytes` does under `from`. */
export function placeLink(from: string, to: string, path: Path, bytes: Path, { relocate }: Copying): void {
  const target = isUtf8(bytes) && relocateLink(from, fromBytes(path), fromBytes(bytes), relocate);
  const isToFolder = (): unknown => attempt(() => fs.statSync(onDisk(from, path)).isDirectory());
  // A junction needs no privilege, and is what npm and pnpm make.
  const isJunction = WINDOWS && target && isAbsolute(target) && isToFolder();
  if (lstat(to, path)?.isSymbolicLink()) fs.unlinkSync(onDisk(to, path));
  fs.symlinkSync(target || toBytes(bytes), onDisk(to, path), isJunction ? "junction" : undefined);
}

/** Rewrites those of the copied files in which an installer wrote down where it was. */
export function relocatePointers(entries: Entry[], root: string, { relocate, signal }: Copying): Promise<void> {
  return forEachGently(entries, ({ kind, path, permissions }) => {
    signal.throwIfAborted();
    const text = kind === "file" && isPointer(path) && relocatePointer(onDisk(root, path), relocate);
    if (!text) return;
    fs.unlinkSync(onDisk(root, path));
    createFile(onDisk(root, path), { kind, permissions }, contentOf(Buffer.from(text)));
  });
}
