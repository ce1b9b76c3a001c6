// A baseline is a survey of each repository, plus the exact bytes of every file that Git could not give back, stored
// outside the checkout. A run has one, from just before its first worker.

import type { Stats } from "node:fs";
import { attempt, succeeds } from "../basics/errors.mts";
import { makeFolder, readWhole, removeAll, writeWhole } from "../basics/files.mts";
import { basename, fs, join, MIB } from "../basics/runtime.mts";
import { learnSettings, settingsIn } from "../basics/secrets.mts";
import { having, NUMBER, readStored, type Shape, TEXT } from "../basics/shapes.mts";
import { isNotIn, unique } from "../basics/values.mts";
import { forEachGently } from "../basics/waits.mts";
import { type Git, type Repo, withoutLimits } from "./calls.mts";
import {
  bytesOf,
  contentAt,
  type FileContent,
  type FileInfo,
  LONGEST_LISTING,
  lstat,
  nameOf,
  onDisk,
  type Path,
  readPath,
  viewOf,
  writeContent,
} from "./checkout-files.mts";
import { type Folders, listFolders } from "./folders.mts";
import { type Choice, chooseIgnored, isSettingsFile } from "./ignored.mts";
import { fromTop, ignoredIn, type Surveyed, type Tracked } from "./repositories.mts";
import type { Survey } from "./status.mts";
import { linkFolder } from "./store.mts";

/** `at` and `size` place the bytes in the baseline's data file. A `settled` file cannot change unnoticed by `lstat`. */
type Saved = FileInfo & { at: number; size: number; settled: boolean; ignored?: boolean };
/** A repository as it was. One inside the checkout may be removed, so `spare` names a copy of its Git directory. */
export type Earlier = Pick<Survey, "head" | "listed"> & {
  tracked: Tracked;
  nested?: { repo: Repo; identity: string; spare: string };
};
export type Baseline = {
  /** By their paths from the top, which is "". */
  repositories: Map<Path, Earlier>;
  saved: Map<Path, Saved | null>;
  data: string;
  root: string;
  /** Each ignored file or folder, with an identity by which to know it if it is moved. */
  ignored: Map<Path, string>;
  /** The ignored folders that were too large to save, and the `.git` of any that is a repository. */
  unsaved: Path[];
  /** Not every baseline knows them. */
  folders?: Folders;
  /** When it was taken, by the disk's own clock. */
  takenAt: number;
};

const LARGEST_SETTINGS = MIB / 4;
/** It holds real secrets even where nobody has told Git to ignore it. */
const ENV_FILE = /(^|\/)\.env(?!.*(example|sample|template|dist))(\.[^/]+)?$/;

export const identityOf = (stats?: Stats): string => (stats?.birthtimeMs ? `${stats.ino} ${stats.birthtimeMs}` : "");
export const savedFile = ({ data }: Baseline, saved: Saved): FileContent => ({
  ...saved,
  ...contentAt(data, saved.at, saved.size),
});

/** A checkout with nothing in it but a commit's files. */
export function baselineAt(head: string): Baseline {
  const tracked = { signature: "none", gitlinks: [], unseen: [], muted: [], unusual: [] };
  const repositories = new Map([["", { head, listed: new Map(), tracked }]]);
  return { repositories, saved: new Map(), data: "", root: "", ignored: new Map(), unsaved: [], takenAt: 0 };
}

/** Whatever Git says of them, `watched` files are saved, and `hidden` ones count as ignored. */
export async function saveBaseline(
  all: Surveyed[],
  folder: string,
  watched: Path[] = [],
  hidden: Path[] = [],
): Promise<Baseline> {
  const [{ repo }] = all;
  const home = join(folder, "baseline");
  removeAll(home);
  makeFolder(home);
  const baseline = { ...baselineAt(""), data: join(home, "data"), root: repo.root, takenAt: fs.statSync(home).mtimeMs };
  const ignored = [...ignoredIn(all), ...hidden];
  const irreplaceable = fromTop(all, ({ found, tracked, strays }) => [
    ...found.listed.keys(),
    ...new Map(tracked.unseen).keys(),
    ...strays,
  ]).filter(isNotIn(hidden));
  await forEachGently(all.entries(), ([at, each]) =>
    baseline.repositories.set(each.path, keepRepository(each, join(home, `${at}`))),
  );
  await forEachGently(ignored, (path) => baseline.ignored.set(path, identityOf(attempt(() => lstat(repo.root, path)))));
  baseline.folders = await listFolders(repo.root, ignored);
  await saveFiles(repo, baseline, unique([...irreplaceable, ...watched]), await chooseIgnored(repo.root, ignored));
  const asList = (_key: string, value: unknown): unknown => (value instanceof Map ? [...value] : value);
  writeWhole(join(home, "index.json"), JSON.stringify(baseline, asList));
  return learnSavedSecrets(baseline);
}

function keepRepository({ path, repo, found: { head, listed }, tracked }: Surveyed, spare: string): Earlier {
  if (!path) return { head, listed, tracked };
  if (!succeeds(() => linkFolder(repo.gitDir, spare, "modules"))) removeAll(spare);
  const nested = { repo: withoutLimits(repo), identity: identityOf(lstat(repo.gitDir, "")), spare };
  return { head, listed, tracked, nested };
}

/** The bytes go into one file, with no hashing or compression, because most are never needed. */
async function saveFiles(repo: Git, baseline: Baseline, wanted: Path[], { chosen, passedOver }: Choice): Promise<void> {
  const look = viewOf(repo.root, wanted);
  const descriptor = fs.openSync(baseline.data, "w", 0o600);
  let at = 0;
  const save = (path: Path, stats: Stats | undefined, ignored?: boolean, limit?: number): void => {
    repo.signal.throwIfAborted();
    const file = readPath(repo.root, path, stats, limit);
    if (!stats || !file) return void (ignored || baseline.saved.set(path, null));
    const [{ kind, permissions, signature }, size] = [file, writeContent(descriptor, file)];
    // A file that changed just now could change again within the same tick of the file system's clock.
    const settled = stats.ctimeMs < Date.now() - 2500;
    baseline.saved.set(path, { kind, permissions, signature, at, size, settled, ignored });
    at += size;
  };
  const saveIgnored = (path: Path, fits: boolean): void => {
    const stats = attempt(() => look(path));
    if (stats?.isDirectory()) baseline.folders?.set(path, stats.mode & 0o777);
    if (stats?.isDirectory() && !fits) baseline.unsaved.push(path);
    else if (stats?.isDirectory() && attempt(() => look(`${path}/.git`))) baseline.unsaved.push(`${path}/.git`);
    if (!baseline.saved.has(path)) save(path, stats, true, fits ? undefined : -1);
  };
  try {
    await forEachGently(wanted, (path) => save(path, look(path)));
    await forEachGently(chosen, (path) => saveIgnored(path, true));
    await forEachGently(passedOver, (path) => saveIgnored(path, false));
  } finally {
    fs.closeSync(descriptor);
  }
}

/** Source code is passed over: its `key` and `token` are ordinary words. */
function learnSavedSecrets(baseline: Baseline): Baseline {
  const holdsSettings = (path: Path): boolean =>
    isSettingsFile(path) || /\.(json|ya?ml|toml|ini|cfg|conf|properties|tfvars|vars)$/.test(path);
  // A link, as to a .env that several checkouts share, is followed to where it leads now.
  const read = (path: Path, saved: Saved): Buffer | undefined =>
    saved.kind === "link"
      ? attempt(() => readWhole(fs.realpathSync(onDisk(baseline.root, path)), LARGEST_SETTINGS))
      : bytesOf(savedFile(baseline, saved));
  const settings = [...baseline.saved].flatMap(([path, saved]) =>
    saved && saved.size <= LARGEST_SETTINGS && (saved.ignored ? holdsSettings(path) : ENV_FILE.test(path))
      ? settingsIn(nameOf(path), read(path, saved)?.toString() ?? "")
      : [],
  );
  learnSettings(settings);
  return baseline;
}

export function loadBaseline(folder: string, migrate?: (stored: unknown) => unknown): Baseline {
  const shape = having({ data: TEXT, takenAt: NUMBER }) as Shape<Baseline>;
  const stored = readStored(join(folder, "baseline", "index.json"), shape, LONGEST_LISTING, migrate);
  const repositories = new Map(stored.repositories);
  for (const earlier of repositories.values()) earlier.listed = new Map(earlier.listed);
  const maps = {
    saved: new Map(stored.saved),
    ignored: new Map(stored.ignored),
    folders: stored.folders && new Map(stored.folders),
  };
  return learnSavedSecrets({ ...stored, ...maps, repositories, data: join(folder, "baseline", basename(stored.data)) });
}
