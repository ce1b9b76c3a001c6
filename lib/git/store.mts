// A run's store holds the exact bytes on both sides of each change, so they outlive `git gc`. They are in `objects` under
// its folder, in Git's loose format; but a large file is there as it is, and is only ever read a chunk at a time.

import type { PathLike, Stats } from "node:fs";
import { attempt, refuse, succeeds } from "../basics/errors.mts";
import { exists, makeFolder, readWhole, removeAll, rename, withFile, writeWhole } from "../basics/files.mts";
import { crypto, dirname, fs, join, zlib } from "../basics/runtime.mts";
import { BOOLEAN, having, NUMBER, oneOf, TEXT, type TypeOf } from "../basics/shapes.mts";
import { type Git, type GitOptions, objectId, privately } from "./calls.mts";
import {
  bytesOf,
  type Content,
  contentAt,
  contentOf,
  createFile,
  type FileContent,
  isSafePath,
  LARGE_FILE,
  LARGEST_FILE,
  lstat,
  onDisk,
  type Path,
  readPath,
  toBytes,
  walkFolder,
  writeContent,
} from "./checkout-files.mts";

/** `id` names the bytes in the store; for the kinds that are not saved it is only a fingerprint. */
export const SIDE = having(
  { kind: oneOf("file", "link", "unsaved", "repository"), permissions: NUMBER, id: TEXT },
  /** As Git would commit it, line endings and filters applied. A before side has it only if the file was clean. */
  { entry: TEXT, large: BOOLEAN },
);
export type Side = TypeOf<typeof SIDE> | null;
export type Store = { repo: Git; folder: string };

const objectPath = ({ folder }: Store, id: string): string => join(folder, "objects", id.slice(0, 2), id.slice(2));
const largePath = (store: Store, id: string): string => `${objectPath(store, id)}.large`;

export function idOfContent({ repo }: Store, content: Content): string {
  const hash = crypto().createHash(repo.hash).update(`blob ${content.size}\0`);
  for (const chunk of content.chunks()) hash.update(chunk);
  return hash.digest("hex");
}

/** Stores bytes of any size where Git can read them. */
export function putBytes(store: Store, bytes: Buffer, kind = "blob"): string {
  const id = objectId(store.repo, kind, bytes);
  const path = objectPath(store, id);
  if (fs.existsSync(path)) return id;
  const object = Buffer.concat([Buffer.from(`${kind} ${bytes.length}\0`), bytes]);
  makeFolder(dirname(path));
  writeWhole(path, zlib().deflateSync(object, { level: 0, chunkSize: object.length + 1024 }));
  return id;
}

/** Stores a tree of these index entries. Having Git do it would take two processes, one after the other. */
export function putTree(store: Store, files: [Path, string][]): string {
  // Git sorts a folder as if its name ended in a slash.
  const inside = new Map<string, [Path, string][]>();
  for (const [path, entry] of files) {
    const name = path.slice(0, path.indexOf("/") + 1) || path;
    if (!inside.has(name)) inside.set(name, []);
    inside.get(name)?.push([path.slice(name.length), entry]);
  }
  const rows = [...inside.keys()].sort().map((name) => {
    const held = inside.get(name) as [Path, string][];
    const [mode, id] = name.endsWith("/") ? ["40000", putTree(store, held)] : held[0][1].split(" ");
    return `${mode} ${name.replace("/", "")}\0${Buffer.from(id, "hex").toString("latin1")}`;
  });
  return putBytes(store, toBytes(rows.join("")), "tree");
}

/** Writes a scratch index of these entries, in version 2 of gitformat-index(5), which spares a process too. */
export function makeIndex(store: Store, file: string, entries: [Path, string][]): GitOptions {
  const sorted = [...new Map(entries)].filter(([path]) => isSafePath(path)).sort(([a], [b]) => (a < b ? -1 : 1));
  const rows = sorted.map(([path, entry]) => {
    const [mode, id] = entry.split(" ");
    const nameAt = 42 + id.length / 2;
    const row = Buffer.alloc((nameAt + path.length + 8) & ~7); // With no times or size, Git reads each file.
    row.writeUInt32BE(Number.parseInt(mode, 8), 24);
    row.write(id, 40, "hex");
    row.writeUInt16BE(Math.min(path.length, 0xfff), nameAt - 2);
    row.write(path, nameAt, "latin1");
    return row;
  });
  const index = Buffer.concat([toBytes("DIRC\0\0\0\x02size"), ...rows]);
  index.writeUInt32BE(rows.length, 8);
  fs.writeFileSync(file, Buffer.concat([index, crypto().createHash(store.repo.hash).update(index).digest()]));
  return privately(store.repo, join(store.folder, "objects"), file);
}

function putLarge(store: Store, content: Content): string {
  const expected = idOfContent(store, content);
  if (exists(largePath(store, expected))) return expected;
  const draft = `${largePath(store, expected)}.${Math.random()}`;
  try {
    makeFolder(dirname(draft));
    const size = withFile(draft, "wx", (descriptor) => writeContent(descriptor, content));
    const id = idOfContent(store, contentAt(draft, 0, size)); // The file may have changed meanwhile.
    makeFolder(dirname(largePath(store, id)));
    rename(draft, largePath(store, id));
    return id;
  } finally {
    removeAll(draft);
  }
}

export function storedContent(store: Store, id: string): Content {
  const read = (): Content => {
    const large = fs.lstatSync(largePath(store, id), { throwIfNoEntry: false });
    if (large) return contentAt(largePath(store, id), 0, large.size);
    const packed = readWhole(objectPath(store, id), 2 * LARGEST_FILE);
    const object = zlib().inflateSync(packed, { chunkSize: packed.length + 1024 });
    return contentOf(object.subarray(object.indexOf(0) + 1));
  };
  const content = /^[0-9a-f]+$/.test(id) && attempt(read);
  return content || refuse("unreadable_run", `A saved file is missing or damaged in ${store.folder}.`);
}

export const getBytes = (store: Store, id: string): Buffer => bytesOf(storedContent(store, id));

export function keep(store: Store, file: FileContent | null): Side {
  if (!file) return null;
  const { kind, permissions, signature } = file;
  if (kind === "unsaved") return { kind, permissions, id: signature };
  if (file.size > LARGE_FILE) return { kind, permissions, id: putLarge(store, file), large: true };
  return { kind, permissions, id: putBytes(store, bytesOf(file)) };
}

export const keepFile = (store: Store, root: string, path: Path, stats: Stats | undefined): Side =>
  keep(store, readPath(root, path, stats));

/** Fails if anything is already there. */
export const writeSide = (store: Store, side: NonNullable<Side>, place: PathLike): void =>
  createFile(place, side, storedContent(store, side.id));

export async function withScratch<T>({ folder }: Store, work: (scratch: string) => Promise<T>): Promise<T> {
  makeFolder(join(folder, "objects"));
  const scratch = fs.mkdtempSync(join(folder, "scratch-"));
  return work(scratch).finally(() => attempt(() => removeAll(scratch)));
}

/** Keeps a folder of Git's for almost nothing: Git replaces its files whole, so a hard link stays as it was. */
export function linkFolder(from: string, to: string, skip: Path = ""): void {
  makeFolder(to);
  for (const path of walkFolder(from, "", (_entry, each) => each === skip)) {
    const [source, target, stats] = [onDisk(from, path), onDisk(to, path), lstat(from, path)];
    if (stats?.isDirectory()) makeFolder(target);
    if (!stats?.isFile() || succeeds(() => fs.linkSync(source, target))) continue;
    if (stats.size > LARGE_FILE) throw new Error(`${from} is on another disk, and too large to copy for each run`);
    fs.copyFileSync(source, target);
  }
}
