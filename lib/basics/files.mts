// State is private. Its files are replaced whole, and are read without following a link or waiting on a FIFO.

import type { PathLike } from "node:fs";
import { attempt, codeOf, refuse } from "./errors.mts";
import { makeRoomFor } from "./memory.mts";
import { fs, isAbsolute, join, MIB, NAME, os, WINDOWS } from "./runtime.mts";

export function withFile<T>(path: PathLike, flags: string | number, use: (descriptor: number) => T): T {
  const descriptor = fs.openSync(path, flags, 0o600);
  try {
    return use(descriptor);
  } finally {
    fs.closeSync(descriptor);
  }
}

/** `size` is that of the whole. */
export type Excerpt = { bytes: Buffer; size: number };

/** A negative `start` counts from the end. */
export function readRange(path: PathLike, start: number, length = Infinity): Excerpt {
  const { O_RDONLY, O_NOFOLLOW = 0, O_NONBLOCK = 0 } = fs.constants;
  return withFile(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK, (descriptor) => {
    const stats = fs.fstatSync(descriptor);
    if (!stats.isFile()) throw new Error("it is not a regular file");
    const from = start < 0 ? Math.max(0, stats.size + start) : start;
    const wanted = Math.max(0, Math.min(length, stats.size - from));
    makeRoomFor(wanted);
    const bytes = Buffer.allocUnsafe(wanted);
    return { bytes: bytes.subarray(0, fs.readSync(descriptor, bytes, 0, bytes.length, from)), size: stats.size };
  });
}

export function readWhole(path: PathLike, limit = MIB): Buffer {
  const { bytes, size } = readRange(path, 0, limit);
  if (size > limit) throw new Error(`it is larger than ${limit / MIB} MiB`);
  return bytes;
}

export const readJson = (path: string, limit = MIB): unknown => JSON.parse(readWhole(path, limit).toString());
export const listFolder = (path: string): string[] => attempt(() => fs.readdirSync(path)) ?? [];
export const exists = (path: string): boolean => fs.lstatSync(path, { throwIfNoEntry: false }) !== undefined;
export const realPath = (path: string): string | undefined => attempt(() => fs.realpathSync.native(path));
export const isOlder = (path: string, ms: number): boolean =>
  (attempt(() => fs.lstatSync(path).mtimeMs) ?? NaN) < Date.now() - ms;
export const makeFolder = (path: PathLike): void => void fs.mkdirSync(path, { recursive: true });

/** On Windows a virus scanner or another reader can hold a file for a moment. */
function persist(action: () => void, tries = WINDOWS ? 40 : 1): void {
  try {
    action();
  } catch (error) {
    if (tries === 1 || !/EPERM|EACCES|EBUSY|ENOTEMPTY/.test(codeOf(error) ?? "")) throw error;
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 25);
    persist(action, tries - 1);
  }
}

export const rename = (from: PathLike, to: PathLike): void => persist(() => fs.renameSync(from, to));

/** Only bytes hold every POSIX name, and only text gets past the 260 characters of Windows in every Node. */
const inFolder = (folder: PathLike, name: Buffer): PathLike =>
  WINDOWS ? `${folder}/${name}` : Buffer.concat([Buffer.from(folder as string), Buffer.from("/"), name]);

/**
 * Removes a file, a link or a whole folder, if it is there, and follows no link or junction. In some releases of
 * Node, `fs.rmSync` skips a dangling link, and on Windows it and `fs.cpSync` fail on a path that is not ASCII.
 */
export function removeAll(path: PathLike): void {
  try {
    const stats = fs.lstatSync(path);
    if (stats.isDirectory()) {
      if (~stats.mode & 0o700) attempt(() => fs.chmodSync(path, 0o700)); // Tools such as Go leave read-only folders.
      for (const name of fs.readdirSync(path, "buffer")) removeAll(inFolder(path, name));
    }
    persist(() => (stats.isDirectory() ? fs.rmdirSync(path) : fs.unlinkSync(path)));
  } catch (error) {
    if (codeOf(error) !== "ENOENT") throw error;
  }
}

/** Copies a file of the state folder, or a folder of such files. */
export function copyAll(from: string, to: string): void {
  const isFolder = fs.lstatSync(from).isDirectory();
  if (isFolder) makeFolder(to);
  else fs.copyFileSync(from, to, fs.constants.COPYFILE_FICLONE);
  for (const name of isFolder ? fs.readdirSync(from) : []) copyAll(join(from, name), join(to, name));
}

export function writeWhole(path: string, data: string | Buffer): void {
  const draft = `${path}.${Math.random().toString(36).slice(2)}.new`;
  makeRoomFor(data.length);
  try {
    fs.writeFileSync(draft, data, { flag: "wx", mode: 0o600 });
    rename(draft, path);
  } catch (error) {
    attempt(() => fs.unlinkSync(draft));
    throw error;
  }
}

/** A relative path would be found in whichever folder the host started the server, perhaps a stranger's repository. */
export function pathFromEnvironment(name: string): string | undefined {
  const path = process.env[name] || undefined;
  if (path && !isAbsolute(path)) refuse("config", `${name} must be an absolute path, not "${path}".`);
  return path;
}

export const statePath = (...names: string[]): string =>
  join(pathFromEnvironment("CLI_AGENT_BRIDGE_HOME") ?? join(os().homedir(), `.${NAME}`), ...names);

/** Makes a part of the state folder. It ignores itself, in case the home folder is a Git checkout. */
export function stateFolder(name: string): string {
  const folder = statePath(name);
  if (fs.mkdirSync(folder, { recursive: true, mode: 0o700 })) writeWhole(join(folder, ".gitignore"), "*\n");
  return folder;
}
