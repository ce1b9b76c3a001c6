// Paths are looked up as Git does: byte for byte, and never through a symbolic link.

import type { Dirent, PathLike, Stats } from "node:fs";
import { attempt, codeOf } from "../basics/errors.mts";
import { readRange, readWhole, withFile } from "../basics/files.mts";
import { fs, isAbsolute, MIB, WINDOWS } from "../basics/runtime.mts";
import { aFew, describeLists } from "../basics/values.mts";

export const LARGEST_FILE = 100 * MIB;
/** A larger file is never held in memory whole, and is not given to Git, which would hold it several times. */
export const LARGE_FILE = 16 * MIB;
/** For stored files that have an entry for each path. V8 allows no longer text. */
export const LONGEST_LISTING = 500 * MIB;
/** A path in a checkout, one character a byte, so that every name survives. `showPath` makes it readable. */
export type Path = string;
/** A file that is too large, unreadable or unsafely named is "unsaved". `signature` changes whenever the file does. */
export type FileInfo = { kind: "file" | "link" | "unsaved"; permissions: number; signature: string };
export type FileMode = { kind: string; permissions: number };
/** A chunk is valid only until the next one is read. */
export type Content = { size: number; chunks(): Iterable<Buffer> };
export type FileContent = FileInfo & Content;
export type View = (path: Path) => Stats | undefined;

const isAscii = (text: string): boolean => !/[\x80-\xff]/.test(text);
export const toBytes = (text: string): Buffer => Buffer.from(text, "latin1");
export const fromBytes = (text: string): string => (isAscii(text) ? text : toBytes(text).toString());
export const isUtf8 = (path: Path): boolean =>
  isAscii(path) || Buffer.from(fromBytes(path)).toString("latin1") === path;
const octal = (byte: string): string => (/["\\]/.test(byte) ? byte : byte.charCodeAt(0).toString(8).padStart(3, "0"));
/** Git's quoted form, which loses nothing. */
export const quotePath = (path: Path): string => `"${path.replace(/[^ -~]|["\\]/g, (byte) => `\\${octal(byte)}`)}"`;
export const showPath = (path: Path): string => (isUtf8(path) && path[0] !== '"' ? fromBytes(path) : quotePath(path));
/** For listings with a path on each line. */
export const showInLine = (path: Path): string =>
  /[^ -~\x80-\xff]|^ | $/.test(path) ? quotePath(path) : showPath(path);
export const aFewPaths = (names: Iterable<Path>): string => aFew([...names].map(showPath));
/** A sentence for each text whose list is not empty. */
export const describePaths = (lists: Record<string, Path[]>): string[] =>
  Object.entries(lists).flatMap(([text, names]) => describeLists({ [text]: names.map(showPath) }));

/** On Windows, some releases of Node get past 260 characters only with text. */
export const onDisk = (root: string, path: Path): PathLike =>
  WINDOWS || isAscii(path) ? `${root}/${fromBytes(path)}` : Buffer.concat([Buffer.from(`${root}/`), toBytes(path)]);
export const parentOf = (path: Path): Path => path.slice(0, Math.max(0, path.lastIndexOf("/")));
export const ancestorsOf = (path: Path): Path[] =>
  parentOf(path) ? [...ancestorsOf(parentOf(path)), parentOf(path)] : [];
export const nameOf = (path: Path): string => path.slice(path.lastIndexOf("/") + 1);
/** The top of the checkout is the folder "". */
export const under = (folder: Path, path: Path): Path => (folder ? `${folder}/${path}` : path);
export const foldCase = (path: Path): string => fromBytes(path).toLowerCase();
export const namesIn = (root: string, path: Path): Path[] => fs.readdirSync(onDisk(root, path), "latin1");
export const withExecutable = (bits: number, on: boolean): number => (bits & 0o666) | (on ? (bits & 0o444) >> 2 : 0);
export const signatureOf = (stats?: Stats): string =>
  stats ? [stats.ino, stats.mode, stats.size, stats.mtimeMs, stats.ctimeMs].join() : "";
/** A path in a damaged record could point anywhere, and on another disk a worker's `.GIT` may be `.git`. */
export const isSafePath = (path: Path): boolean =>
  !path.includes("\0") && !path.split(WINDOWS ? /[\\/:]/ : "/").some((name) => /^(\.?\.?|\.git)$/i.test(name));

/** Tests whether a path is, or lies inside, one of `names`. */
export function within(names: Iterable<Path>): (path: Path) => boolean {
  const set = new Set(names);
  return (path) => set.size > 0 && (set.has(path) || ancestorsOf(path).some((folder) => set.has(folder)));
}

export function lstat(root: string, path: Path): Stats | undefined {
  try {
    return fs.lstatSync(onDisk(root, path), { throwIfNoEntry: false });
  } catch (error) {
    if (codeOf(error) === "ENOTDIR" || codeOf(error) === "ENAMETOOLONG") return undefined;
    throw error;
  }
}

/** Where `among` spells one name in two ways and the disk ignores case, only the true spelling exists. */
export function viewOf(root: string, among: Path[] = []): View {
  const folders = new Map<Path, boolean>([["", true]]);
  const spellings = new Map<string, number>();
  for (const name of among.map(foldCase)) spellings.set(name, (spellings.get(name) ?? 0) + 1);
  const isFolder = (path: Path): boolean => {
    if (!folders.has(path)) folders.set(path, isFolder(parentOf(path)) && lstat(root, path)?.isDirectory() === true);
    return folders.get(path) === true;
  };
  const isSpelt = (path: Path): boolean => namesIn(root, parentOf(path)).includes(nameOf(path));
  return (path) => {
    const stats = isFolder(parentOf(path)) ? lstat(root, path) : undefined;
    const hasTwin = stats && spellings.size < among.length && spellings.get(foldCase(path)) !== 1;
    return hasTwin && ![...ancestorsOf(path), path].every(isSpelt) ? undefined : stats;
  };
}

export const contentOf = (bytes: Buffer): Content => ({ size: bytes.length, chunks: () => [bytes] });

/** Part of a file, read only when it is wanted. One buffer serves every chunk, so a large file leaves no garbage. */
export function contentAt(place: PathLike, at: number, size: number): Content {
  function* chunks(): Iterable<Buffer> {
    const [descriptor, buffer] = [fs.openSync(place, "r"), Buffer.allocUnsafe(Math.min(size, MIB))];
    try {
      for (let done = 0, length = 1; done < size && length > 0; done += length) {
        length = fs.readSync(descriptor, buffer, 0, Math.min(buffer.length, size - done), at + done);
        yield buffer.subarray(0, length);
      }
    } finally {
      fs.closeSync(descriptor);
    }
  }
  return { size, chunks };
}

export const bytesOf = (content: Content): Buffer =>
  Buffer.concat(Array.from(content.chunks(), (chunk) => Buffer.from(chunk)));

/** Returns how many bytes that was. */
export function writeContent(descriptor: number, content: Content): number {
  let size = 0;
  for (const chunk of content.chunks()) {
    fs.writeFileSync(descriptor, chunk);
    size += chunk.length;
  }
  return size;
}

/** Folders and devices count as nothing. A file over `limit` is unsaved. */
export function readPath(root: string, path: Path, stats: Stats | undefined, limit = LARGEST_FILE): FileContent | null {
  if (!stats?.isFile() && !stats?.isSymbolicLink()) return null;
  const place = onDisk(root, path);
  const [kind, permissions] = stats.isFile() ? (["file", stats.mode & 0o777] as const) : (["link", 0] as const);
  const read = (): Content => {
    if (kind === "link") return contentOf(fs.readlinkSync(place, "buffer"));
    if (stats.size <= LARGE_FILE) return contentOf(readWhole(place, LARGE_FILE));
    return contentAt(place, 0, readRange(place, 0, 0).size); // Opening it shows that it can be read.
  };
  const content = stats.size <= limit && isSafePath(path) ? attempt(read) : undefined;
  const { size, chunks } = content ?? contentOf(Buffer.alloc(0));
  return { kind: content ? kind : "unsaved", permissions, signature: signatureOf(stats), size, chunks };
}

/** On Windows a junction, unlike other links, needs no privilege. It is what npm and pnpm make for a folder `like` it. */
export function createLink(target: Buffer, place: PathLike, like: PathLike = target): void {
  const isJunction = WINDOWS && isAbsolute(`${target}`) && attempt(() => fs.statSync(like).isDirectory());
  fs.symlinkSync(WINDOWS ? `${target}` : target, place, isJunction ? "junction" : undefined);
}

/** Fails if anything is already there. */
export function createFile(place: PathLike, about: FileMode, content: Content): void {
  if (about.kind === "link") createLink(bytesOf(content), place);
  else withFile(place, "wx", (descriptor) => writeContent(descriptor, content));
  if (about.kind !== "link") fs.chmodSync(place, about.permissions & 0o777);
}

/** The files and folders under a folder, read only as far as they are wanted. It leaves out Git's own, and `skip`. */
export function* walkFolder(root: string, folder: Path, skip = (_entry: Dirent, _path: Path) => false): Iterable<Path> {
  const listing = attempt(() => fs.opendirSync(onDisk(root, folder), { encoding: "latin1", bufferSize: 256 }));
  try {
    for (let entry = listing?.readSync(); entry; entry = listing?.readSync()) {
      const path = under(folder, entry.name);
      if (entry.name === ".git" || skip(entry, path)) continue;
      yield path;
      if (entry.isDirectory()) yield* walkFolder(root, path, skip);
    }
  } finally {
    listing?.closeSync();
  }
}
