// A baseline is a survey plus the exact bytes of every file that Git could not give back, stored outside the checkout.

import type { Stats } from "node:fs";
import { listFolder, makeFolder, readRange, removeAll, writeWhole } from "../basics/files.mts";
import { basename, fs, join } from "../basics/runtime.mts";
import { having, readStored, type Shape, TEXT } from "../basics/shapes.mts";
import { forEachGently } from "../basics/waits.mts";
import type { Git } from "./calls.mts";
import { type FileInfo, LONGEST_LISTING, lstat, type Path, readPath, viewOf } from "./checkout-files.mts";
import { irreplaceableIn, type Survey } from "./status.mts";

/** `at` and `size` place the bytes in the baseline's data file. A `settled` file cannot change unnoticed by `lstat`. */
type Saved = FileInfo & { at: number; size: number; settled: boolean };
export type Baseline = Omit<Survey, "ignored"> & {
  saved: Map<Path, Saved | null>;
  data: string;
  /** Each ignored file or folder, with an identity by which to know it if it is moved. */
  ignored: Map<Path, string>;
};

export const identityOf = (stats?: Stats): string => (stats?.birthtimeMs ? `${stats.ino} ${stats.birthtimeMs}` : "");
export const savedBytes = ({ data }: Baseline, { at, size }: Saved): Buffer => readRange(data, at, size).bytes;

/** The bytes go into one file, with no hashing or compression, because most are never needed. */
export async function saveBaseline(repo: Git, found: Survey, folder: string): Promise<Baseline> {
  const home = join(folder, "baseline");
  const baseline: Baseline = { ...found, saved: new Map(), ignored: new Map(), data: join(home, `${Math.random()}`) };
  makeFolder(home);
  const outdated = listFolder(home).filter((name) => name !== "index.json");
  await forEachGently(found.ignored, (path) => baseline.ignored.set(path, identityOf(lstat(repo.root, path))));
  if (irreplaceableIn(found).length > 0) await saveFiles(repo, irreplaceableIn(found), baseline);
  const asList = (_key: string, value: unknown): unknown => (value instanceof Map ? [...value] : value);
  writeWhole(join(home, "index.json"), JSON.stringify(baseline, asList));
  for (const name of outdated) removeAll(join(home, name));
  return baseline;
}

async function saveFiles(repo: Git, wanted: Path[], { saved, data }: Baseline): Promise<void> {
  const look = viewOf(repo.root, wanted);
  const descriptor = fs.openSync(data, "wx", 0o600);
  let at = 0;
  await forEachGently(wanted, (path) => {
    repo.signal.throwIfAborted();
    const stats = look(path);
    const file = readPath(repo.root, path, stats);
    if (!stats || !file) return void saved.set(path, null);
    const { bytes, ...about } = file;
    fs.writeFileSync(descriptor, bytes);
    // A file that changed just now could change again within the same tick of the file system's clock.
    saved.set(path, { ...about, at, size: bytes.length, settled: stats.ctimeMs < Date.now() - 2500 });
    at += bytes.length;
  }).finally(() => fs.closeSync(descriptor));
}

export function loadBaseline(folder: string): Baseline {
  const shape = having({ head: TEXT, data: TEXT }) as Shape<Baseline>;
  const stored = readStored(join(folder, "baseline", "index.json"), shape, LONGEST_LISTING);
  const { listed, nested, saved, ignored, data, ...rest } = stored;
  const maps = { listed: new Map(listed), nested: new Map(nested), saved: new Map(saved), ignored: new Map(ignored) };
  return { ...rest, ...maps, data: join(folder, "baseline", basename(data)) };
}
