// A run's folder gets the exact `patch`, which applies, `patch.masked` for results, and two listings of its files.

import { RESULT_BYTES } from "../basics/budget.mts";
import { exists, readRange, rename, writeWhole } from "../basics/files.mts";
import { fs, join, MIB } from "../basics/runtime.mts";
import { mask, maskStream } from "../basics/secrets.mts";
import { having, listOf, NUMBER, orNull, readStored, TEXT, type TypeOf } from "../basics/shapes.mts";
import type { Data } from "../basics/values.mts";
import { forEachGently, together } from "../basics/waits.mts";
import { git, type Stages, setIndex } from "./calls.mts";
import {
  type Change,
  changesFile,
  isExecutable,
  isRestorable,
  pathsOf,
  type Store,
  scratchIndex,
  withScratch,
} from "./changes.mts";
import { isUtf8, LONGEST_LISTING, type Path, parentOf, showInLine, showPath, within } from "./checkout-files.mts";

const FILE_CHANGE = having(
  { path: TEXT, status: TEXT, added: orNull(NUMBER), deleted: orNull(NUMBER) },
  { from: TEXT },
);
export const SUMMARY = having({
  fileCount: NUMBER,
  added: NUMBER,
  deleted: NUMBER,
  files: listOf(FILE_CHANGE),
  patch: TEXT,
});
/** Where each file's part lies in the masked patch. */
const PATCH_INDEX = listOf(having({ path: TEXT, start: NUMBER, end: NUMBER }, { from: TEXT }));
export type FileChange = TypeOf<typeof FILE_CHANGE>;
type Summary = TypeOf<typeof SUMMARY>;

export const loadPatchIndex = (folder: string): TypeOf<typeof PATCH_INDEX> =>
  readStored(join(folder, "patch.json"), PATCH_INDEX, LONGEST_LISTING);

export async function writePatch(store: Store, all: Change[]): Promise<Summary> {
  const changes = all.filter(changesFile);
  const file = (name: string): string => join(store.folder, name);
  if (changes.length === 0 && !exists(file("patch"))) return summarize([], "");
  const counts = await withScratch(store, (scratch) => diffChanges(store, changes.filter(isRestorable), scratch));
  const raw = listFileChanges(changes, counts);
  const files = raw.map((each) => ({ ...each, path: showPath(each.path), from: each.from && showPath(each.from) }));
  const offsets = await maskPatch(file("patch"), file("patch.masked"));
  const placeOf = (at: number): Data => ({ start: offsets[at] ?? 0, end: offsets[at + 1] ?? offsets[at] ?? 0 });
  writeWhole(file("patch.json"), JSON.stringify(files.map(({ path, from }, at) => ({ path, from, ...placeOf(at) }))));
  writeWhole(file("files"), mask(raw.map(showFileChange).join("")));
  return summarize(files, readRange(file("patch.masked"), 0, 2 * RESULT_BYTES).bytes.toString());
}

function summarize(files: FileChange[], patch: string): Summary {
  const total = (key: "added" | "deleted"): number => files.reduce((sum, each) => sum + (each[key] ?? 0), 0);
  return { fileCount: files.length, added: total("added"), deleted: total("deleted"), files, patch };
}

function showFileChange({ status, added, deleted, path, from }: FileChange): string {
  const names = (from ? [path, from] : [path]).map(showInLine);
  return `${[status, added ?? "-", deleted ?? "-", ...names].join("\t")}\n`;
}

/** Writes the exact patch, and returns Git's count of its lines. */
async function diffChanges(store: Store, changes: Change[], scratch: string): Promise<string> {
  const { repo, folder } = store;
  const [then, now] = ["then", "now"].map((name) => scratchIndex(store, join(scratch, name)));
  // A file that was clean is compared as Git would commit it. One that was dirty is compared byte for byte.
  const entries = (end: "before" | "after"): [Path, Stages][] =>
    changes.flatMap((change) => {
      const [{ path, before }, side] = [change, change[end]];
      const raw = `${side?.kind === "link" ? 120000 : isExecutable(side) ? 100755 : 100644} ${side?.id} 0`;
      return side ? [[path, [before && !before.entry ? raw : (side.entry ?? raw)]]] : [];
    });
  const writing = setIndex(repo, entries("before"), then).then(() => git(repo, ["write-tree"], then));
  const [treeId] = await together(writing, setIndex(repo, entries("after"), now));
  const quoting = `core.quotePath=${!pathsOf(changes).every(isUtf8)}`;
  const options = { ...now, settings: [...(now.settings ?? []), quoting, "diff.suppressBlankEmpty=false"] };
  // `git apply` refuses a patch in which a link is renamed and a folder takes its place.
  const wasLink = within(pathsOf(changes.filter(({ before }) => before?.kind === "link")));
  const renames = changes.some(({ path }) => wasLink(parentOf(path))) ? "--no-renames" : "-M";
  const command = ["diff-index", "--cached", renames, "--no-ext-diff", "--no-textconv"];
  const diff = (...flags: string[]): Promise<string> => git(repo, [...command, ...flags, treeId.trim(), "--"], options);
  const [counts] = await together(diff("--numstat", "-z"), diff("--binary", `--output=${join(scratch, "patch")}`));
  rename(join(scratch, "patch"), join(folder, "patch"));
  return counts;
}

/** In the patch's order, then what a patch cannot show: unsaved files, repositories, permissions that Git ignores. */
function listFileChanges(changes: Change[], counts: string): FileChange[] {
  const left = new Map(changes.map((change) => [change.path, change]));
  const describe = (path: Path, from: Path | undefined, added: number | null, deleted: number | null): FileChange => {
    const { before, after } = left.get(path) as Change;
    const [was, is] = [before, after].map((side) => side?.kind.replace("unsaved", "file"));
    const status = from ? "renamed" : !was ? "added" : !is ? "deleted" : was === is ? "modified" : "typechange";
    for (const done of [path, from ?? path]) left.delete(done);
    return { path, status, from, added, deleted };
  };
  const count = (text: string): number | null => (text === "-" ? null : Number(text));
  const rows = [...counts.matchAll(/([\d-]+)\t([\d-]+)\t(?:\0([^\0]+)\0)?([^\0]+)\0/g)];
  const shown = rows.map(([, added, deleted, from, path]) => describe(path, from, count(added), count(deleted)));
  const lines = (change: Change): number | null => (isRestorable(change) ? 0 : null);
  return [...shown, ...[...left.values()].map((each) => describe(each.path, undefined, lines(each), lines(each)))];
}

/** Returns where each file's part starts in the masked copy, and where the last one ends. */
async function maskPatch(exact: string, masked: string): Promise<number[]> {
  const offsets: number[] = [];
  let size = 0;
  let header = "";
  writeWhole(masked, "");
  const sink = maskStream((bytes) => {
    for (let at = bytes.indexOf("diff --git "); at >= 0; at = bytes.indexOf("diff --git ", at + 1)) {
      if (at > 0 && bytes[at - 1] !== 10) continue;
      const line = bytes.toString("latin1", at, bytes.indexOf("\n", at));
      if (line !== header) offsets.push(size + at); // A change of type has two parts under one header.
      header = line;
    }
    fs.appendFileSync(masked, bytes);
    size += bytes.length;
  });
  const starts = Array.from({ length: Math.ceil(fs.statSync(exact).size / MIB) }, (_, index) => index * MIB);
  await forEachGently(starts, (start) => sink.write(readRange(exact, start, MIB).bytes));
  sink.flush();
  return [...offsets, size];
}
