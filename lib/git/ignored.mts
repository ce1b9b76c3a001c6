// Chooses the ignored files to save: whatever fits the budget, settings first and then the smallest. A cache, or a
// folder that is too large, costs next to nothing to pass over.

import type { Dirent } from "node:fs";
import { attempt } from "../basics/errors.mts";
import { statePath } from "../basics/files.mts";
import { join, MIB, paths } from "../basics/runtime.mts";
import { forEachGently } from "../basics/waits.mts";
import { fromBytes, lstat, nameOf, type Path, parentOf, under, walkFolder, within } from "./checkout-files.mts";
import { foldersAround } from "./folders.mts";

const IGNORED_BUDGET = { files: 2000, bytes: 64 * MIB };
const CACHES = String.raw`
  node_modules bower_components jspm_packages \.pnpm-store \.next \.nuxt \.svelte-kit \.turbo \.angular \.vite \.nyc_output
  __pycache__ site-packages \.venv \.tox \.nox \.eggs \.hypothesis [^/]+\.egg-info \.gradle \.terraform \.dart_tool Pods
  \.[\w-]*cache \.DS_Store Thumbs\.db [^/]+\.(py[co]|o|class|tsbuildinfo|swp)`;
/** Only where the folder itself is ignored: people keep their own work under this name too. */
const VENDOR = /(^|\/)vendor$/;
/** Files by which a folder of any name says that it is a cache or an environment. */
const CACHE_MARKS = ["CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"];
const SETTINGS_WORDS =
  /(?<![a-z])(env|envrc|secret|credential|token|password|key|pem|local|setting|config|id_[a-z\d]+)s?(?![a-z])|\.\w+rc$/i;
let cacheNames: RegExp | undefined;

export const isSettingsFile = (path: Path): boolean => SETTINGS_WORDS.test(nameOf(path));

export function hasCacheName(path: Path): boolean {
  cacheNames ??= RegExp(`(^|/)(${CACHES.trim().split(/\s+/).join("|")})(/|$)`);
  return cacheNames.test(path) || nameOf(path) === "cache";
}

const isMarkedCache = (root: string, folder: Path): boolean =>
  CACHE_MARKS.some((mark) => attempt(() => lstat(root, under(folder, mark))));

/** Other people and runs work in a linked worktree, and in the state folder, at the same time. */
const isElsewhere = (root: string, folder: Path): boolean =>
  attempt(() => lstat(root, `${folder}/.git`))?.isFile() === true || join(root, fromBytes(folder)) === statePath();

/** Paths that are saved together or not at all: an ignored folder, or the loose files of one kind in one folder. */
type Group = { name: Path; members: Iterable<Path>; loose: boolean };
type Weighed = Group & { members: Path[]; oversized: Path[]; bytes: number };
/** `chosen` has files and folders. `passedOver` has what was too much, a folder standing for all that is in it. */
export type Choice = { chosen: Path[]; passedOver: Path[] };

/** Of the paths that Git lists as ignored, and what is in them, it considers only the `wanted`. */
export async function chooseIgnored(root: string, ignored: Path[], wanted = (_path: Path) => true): Promise<Choice> {
  const weighed: Weighed[] = [];
  await forEachGently(await groupIgnored(root, ignored), (group) => weighed.push(weigh(root, group, wanted)));
  const shareOf = ({ members, bytes }: Weighed): number =>
    Math.max(members.length / IGNORED_BUDGET.files, bytes / IGNORED_BUDGET.bytes);
  const rankOf = (group: Weighed): number => shareOf(group) - Number(group.loose && isSettingsFile(group.name));
  const left = { ...IGNORED_BUDGET };
  const [chosen, passedOver]: Path[][][] = [[], []];
  for (const { name, members, loose, oversized, bytes } of weighed.sort((a, b) => rankOf(a) - rankOf(b))) {
    const fits = members.length <= left.files && bytes <= left.bytes;
    if (fits) Object.assign(left, { files: left.files - members.length, bytes: left.bytes - bytes });
    if (fits) chosen.push(members);
    passedOver.push(fits ? oversized : loose ? [...members, ...oversized] : [name]);
  }
  return { chosen: chosen.flat(), passedOver: passedOver.flat() };
}

async function groupIgnored(root: string, ignored: Path[]): Promise<Group[]> {
  const isSkipped = (folder: Path): boolean => isMarkedCache(root, folder) || isElsewhere(root, folder);
  // A folder that ignores itself, as a venv does, is listed by what is in it.
  const around = [...foldersAround(ignored)];
  const inSkipped = within(
    around.filter((folder) => isMarkedCache(root, folder) || join(root, folder) === statePath()),
  );
  const skip = (entry: Dirent, path: Path): boolean => hasCacheName(path) || (entry.isDirectory() && isSkipped(path));
  function* whole(folder: Path): Iterable<Path> {
    yield folder;
    yield* walkFolder(root, folder, skip);
  }
  const folders: Group[] = [];
  const kinds = new Map<string, Group & { members: Path[] }>();
  await forEachGently(ignored, (name) => {
    if (hasCacheName(name) || VENDOR.test(name) || inSkipped(name)) return;
    if (attempt(() => lstat(root, name))?.isDirectory()) {
      if (!isSkipped(name)) folders.push({ name, members: whole(name), loose: false });
      return;
    }
    const kind = isSettingsFile(name) ? name : `${parentOf(name)}/*${paths.extname(name)}`;
    if (!kinds.has(kind)) kinds.set(kind, { name, members: [], loose: true });
    kinds.get(kind)?.members.push(name);
  });
  return [...kinds.values(), ...folders];
}

/** Stops as soon as the group is past the budget. A file that is past it all alone does not count against the rest. */
function weigh(root: string, group: Group, wanted: (path: Path) => boolean): Weighed {
  const all: Path[] = [];
  for (const path of group.members) {
    if (wanted(path) && all.push(path) > IGNORED_BUDGET.files && !group.loose) break;
  }
  const oversized = new Set<Path>();
  let bytes = all.length > IGNORED_BUDGET.files ? Infinity : 0;
  for (const path of all) {
    if (bytes > IGNORED_BUDGET.bytes) break;
    const size = attempt(() => lstat(root, path))?.size ?? 0;
    if (size > IGNORED_BUDGET.bytes) oversized.add(path);
    else bytes += size;
  }
  return { ...group, members: all.filter((path) => !oversized.has(path)), oversized: [...oversized], bytes };
}
