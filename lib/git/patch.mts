// A run's folder gets the exact `patch`, two listings of its files, and `patch.masked` if results must show something
// else. Paths are never masked. A large file is only named there: its part is made when the exact patch is asked for.

import { RESULT_BYTES } from "../basics/budget.mts";
import { exists, readRange, removeAll, rename, writeWhole } from "../basics/files.mts";
import { fs, join } from "../basics/runtime.mts";
import { mask, maskBytes, maskStream } from "../basics/secrets.mts";
import { having, listOf, NUMBER, orNull, readStored, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { unique } from "../basics/values.mts";
import { forEachGently, together } from "../basics/waits.mts";
import { git } from "./calls.mts";
import { CHANGE, type Change, changesFile, isRestorable, pathsOf, rawEntryOf } from "./changes.mts";
import {
  contentAt,
  isUtf8,
  LONGEST_LISTING,
  type Path,
  parentOf,
  showInLine,
  showPath,
  toBytes,
  within,
} from "./checkout-files.mts";
import { getBytes, makeIndex, putBytes, putTree, type Side, type Store, withScratch } from "./store.mts";

const FILE_CHANGE = having(
  { path: TEXT, status: TEXT, added: orNull(NUMBER), deleted: orNull(NUMBER) },
  { from: TEXT, by: TEXT },
);
export const SUMMARY = having(
  { fileCount: NUMBER, added: NUMBER, deleted: NUMBER, files: listOf(FILE_CHANGE), patch: TEXT },
  { ignored: TEXTS, ignoredCount: NUMBER },
);
/** Where each file's part lies in the patch that results show. */
const PATCH_INDEX = listOf(having({ path: TEXT, start: NUMBER, end: NUMBER }, { from: TEXT, large: CHANGE }));
/** The lines that hold nothing but paths. */
const PATH_LINES = /(?<=^|\n)((?:diff --git |rename (?:from|to) |--- "?a\/|\+\+\+ "?b\/)[^\n]*)/;
export type FileChange = TypeOf<typeof FILE_CHANGE>;
export type Summary = TypeOf<typeof SUMMARY>;
export const NO_CHANGES: Summary = { fileCount: 0, added: 0, deleted: 0, files: [], patch: "" };

export const loadPatchIndex = (folder: string): TypeOf<typeof PATCH_INDEX> =>
  readStored(join(folder, "patch.json"), PATCH_INDEX, LONGEST_LISTING);

const isLarge = ({ before, after }: Change): boolean => Boolean(before?.large || after?.large);
export const shownPatch = (folder: string): string =>
  join(folder, exists(join(folder, "patch.masked")) ? "patch.masked" : "patch");

export async function writePatch(store: Store, all: Change[]): Promise<Summary> {
  const changes = all.filter(changesFile);
  const file = (name: string): string => join(store.folder, name);
  if (changes.length === 0 && !exists(file("patch"))) return NO_CHANGES;
  const [small, large] = [false, true].map((kind) =>
    changes.filter((each) => isRestorable(each) && isLarge(each) === kind),
  );
  const counts = await diffChanges(store, small, file("patch"));
  const files = listFileChanges(unique([...large, ...changes]), counts);
  const offsets = await maskPatch(store.folder, large);
  const byPath = new Map(large.map((change) => [change.path, change]));
  const index = files.map(({ path, from }, at) => {
    const [start = 0, end = start] = offsets.slice(at, at + 2);
    return { path: showPath(path), from: from && showPath(from), start, end, large: byPath.get(path) };
  });
  writeWhole(file("patch.json"), JSON.stringify(index));
  writeWhole(file("files"), files.map(showFileChange).join(""));
  return summarize(files, readRange(shownPatch(store.folder), 0, 2 * RESULT_BYTES).bytes.toString());
}

/** It lists more files than a result has room for, so that the result says that they were cut. */
function summarize(all: FileChange[], patch: string): Summary {
  const total = (key: "added" | "deleted"): number => all.reduce((sum, each) => sum + (each[key] ?? 0), 0);
  const files = all
    .slice(0, 1000)
    .map((each) => ({ ...each, path: showPath(each.path), from: each.from && showPath(each.from) }));
  return { fileCount: all.length, added: total("added"), deleted: total("deleted"), files, patch };
}

function showFileChange({ status, added, deleted, path, from }: FileChange): string {
  const names = (from ? [path, from] : [path]).map(showInLine);
  return `${[status, added ?? "-", deleted ?? "-", ...names].join("\t")}\n`;
}

/** Writes the exact patch, and returns Git's count of its lines. */
const diffChanges = (store: Store, changes: Change[], target: string): Promise<string> =>
  withScratch(store, (scratch) => diffIn(scratch, store, changes, target));

async function diffIn(scratch: string, store: Store, changes: Change[], target: string): Promise<string> {
  // A file that was clean is compared as Git would commit it. One that was dirty is compared byte for byte.
  const entries = (end: "before" | "after"): [Path, string][] =>
    changes.flatMap((change) => {
      const [{ path, before }, side] = [change, change[end]];
      return side ? [[path, ((!before || before.entry) && side.entry) || rawEntryOf(side)]] : [];
    });
  const trees = [putTree(store, entries("before")), putTree(store, entries("after"))];
  const { env, settings = [] } = makeIndex(store, join(scratch, "index"), []);
  const quoting = `core.quotePath=${!pathsOf(changes).every(isUtf8)}`;
  const options = { env, settings: [...settings, quoting, "diff.suppressBlankEmpty=false"] };
  // `git apply` refuses a patch in which a link is renamed and a folder takes its place.
  const wasLink = within(pathsOf(changes.filter(({ before }) => before?.kind === "link")));
  const renames = changes.some(({ path }) => wasLink(parentOf(path))) ? "--no-renames" : "-M";
  const command = ["diff-tree", "-r", renames, "--no-ext-diff", "--no-textconv"];
  const diff = (...flags: string[]): Promise<string> =>
    git(store.repo, [...command, ...flags, ...trees, "--"], options);
  const [counts] = await together(diff("--numstat", "-z"), diff("--binary", `--output=${join(scratch, "patch")}`));
  rename(join(scratch, "patch"), target);
  return counts;
}

/** In the patch's order, then what Git did not show: large and unsaved files, and permissions that it ignores. */
function listFileChanges(changes: Change[], counts: string): FileChange[] {
  const left = new Map(changes.map((change) => [change.path, change]));
  const describe = (path: Path, from: Path | undefined, added: number | null, deleted: number | null): FileChange => {
    const { before, after, by } = left.get(path) as Change;
    const onlyBy = left.get(from ?? path)?.by && by;
    const [was, is] = [before, after].map((side) => side?.kind.replace("unsaved", "file"));
    const status = from ? "renamed" : !was ? "added" : !is ? "deleted" : was === is ? "modified" : "typechange";
    for (const done of [path, from ?? path]) left.delete(done);
    return { path, status, from, added, deleted, by: onlyBy };
  };
  const count = (text: string): number | null => (text === "-" ? null : Number(text));
  const rows = [...counts.matchAll(/([\d-]+)\t([\d-]+)\t(?:\0([^\0]+)\0)?([^\0]+)\0/g)];
  const shown = rows.map(([, added, deleted, from, path]) => describe(path, from, count(added), count(deleted)));
  const lines = (change: Change): number | null => (isRestorable(change) && !isLarge(change) ? 0 : null);
  return [...shown, ...[...left.values()].map((each) => describe(each.path, undefined, lines(each), lines(each)))];
}

function maskPatchLines(bytes: Buffer): Buffer {
  if (maskBytes(bytes).equals(bytes)) return bytes;
  const pieces = bytes.toString("latin1").split(PATH_LINES);
  return toBytes(pieces.map((piece, at) => (at % 2 === 0 ? mask(piece) : piece)).join(""));
}

/** Reads a patch in whole lines. Returns where each file's part starts, and where the last one ends. */
async function scanPatch(
  path: string,
  hide = (bytes: Buffer) => bytes,
  pass = (_bytes: Buffer) => {},
): Promise<number[]> {
  const offsets: number[] = [];
  let size = 0;
  let header = "";
  const sink = maskStream((bytes) => {
    for (let at = bytes.indexOf("diff --git "); at >= 0; at = bytes.indexOf("diff --git ", at + 1)) {
      if (at > 0 && bytes[at - 1] !== 10) continue;
      const line = bytes.toString("latin1", at, bytes.indexOf("\n", at));
      if (line !== header) offsets.push(size + at); // A change of type has two parts under one header.
      header = line;
    }
    pass(bytes);
    size += bytes.length;
  }, hide);
  await forEachGently(contentAt(path, 0, fs.statSync(path).size).chunks(), (chunk) => sink.write(Buffer.from(chunk)));
  sink.flush();
  return [...offsets, size];
}

/** Returns the offsets of the parts in the patch that results show. */
async function maskPatch(folder: string, large: Change[]): Promise<number[]> {
  const [exact, masked] = [join(folder, "patch"), join(folder, "patch.masked")];
  let differs = large.length > 0;
  const look = (bytes: Buffer): Buffer => {
    differs ||= maskPatchLines(bytes) !== bytes;
    return bytes;
  };
  removeAll(masked);
  const unmasked = await scanPatch(exact, look);
  if (!differs) return unmasked;
  writeWhole(masked, "");
  const offsets = await scanPatch(exact, maskPatchLines, (bytes) => fs.appendFileSync(masked, bytes));
  for (const { path } of large) {
    const [a, b] = ["a", "b"].map((side) => showInLine(`${side}/${path}`));
    fs.appendFileSync(masked, `diff --git ${a} ${b}\nBinary files ${a} and ${b} differ\n`);
    offsets.push(fs.statSync(masked).size);
  }
  return offsets;
}

/** The patch with nothing masked or left out, or only the part of the file at `position` in the index. */
export async function readExactPatch(store: Store, position?: number): Promise<Buffer> {
  const [index, file] = [loadPatchIndex(store.folder), join(store.folder, "patch")];
  const large = index.flatMap((entry, at) => (entry.large && at === (position ?? at) ? entry.large : []));
  const [start = 0, end = start] = position === undefined ? [0, Infinity] : (await scanPatch(file)).slice(position);
  const { bytes } = readRange(file, start, end - start);
  return large.length > 0
    ? Buffer.concat([bytes, await withScratch(store, (scratch) => diffLarge(store, large, scratch))])
    : bytes;
}

/** It uses a repository of its own, because the checkout may be gone by now. */
async function diffLarge(store: Store, changes: Change[], scratch: string): Promise<Buffer> {
  const own = {
    repo: { ...store.repo, root: scratch, gitDir: join(scratch, ".git"), commonDir: join(scratch, ".git") },
    folder: scratch,
  };
  await git(own.repo, ["init", "-q", "--template=", `--object-format=${own.repo.hash}`]);
  const forGit = (side: Side): Side =>
    side && { ...side, id: putBytes(own, getBytes(store, side.id)), entry: undefined };
  const raw = changes.map(({ path, before, after }) => ({ path, before: forGit(before), after: forGit(after) }));
  await diffChanges(own, raw, join(scratch, "patch"));
  return readRange(join(scratch, "patch"), 0).bytes;
}
