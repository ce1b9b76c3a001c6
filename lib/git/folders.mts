// Git knows nothing of folders. These are their permissions, and the empty ones, at the two ends of a run.

import type { Stats } from "node:fs";
import { attempt } from "../basics/errors.mts";
import { fs } from "../basics/runtime.mts";
import { having, NUMBER, orNull, TEXT, type TypeOf } from "../basics/shapes.mts";
import { unique } from "../basics/values.mts";
import { forEachGently } from "../basics/waits.mts";
import { ancestorsOf, isSafePath, lstat, onDisk, type Path, parentOf, under, viewOf } from "./checkout-files.mts";

/** Permissions, or null where there was no such folder. */
export const FOLDER_CHANGE = having({ path: TEXT, before: orNull(NUMBER), after: orNull(NUMBER) });
export type FolderChange = TypeOf<typeof FOLDER_CHANGE>;
export type Folders = Map<Path, number>;

export const permissionsOf = (stats?: Stats): number | null => (stats?.isDirectory() ? stats.mode & 0o777 : null);
export const foldersAround = (files: Path[]): Set<Path> =>
  new Set(unique(files.map(parentOf)).flatMap((folder) => ancestorsOf(`${folder}/`)));

/** Every folder of a checkout, apart from those in `skipped`. */
export async function listFolders(root: string, skipped: Iterable<Path>): Promise<Folders> {
  const [skip, queue, folders] = [new Set(skipped), [""], new Map<Path, number>()];
  await forEachGently(queue, (folder) => {
    const stats = attempt(() => lstat(root, folder));
    if (folder && stats) folders.set(folder, stats.mode & 0o777);
    if (stats?.nlink === 2) return; // With two links it holds no folder, so its files need not be listed.
    const entries = attempt(() => fs.readdirSync(onDisk(root, folder), { encoding: "latin1", withFileTypes: true }));
    for (const entry of entries ?? []) {
      const path = entry.isDirectory() && under(folder, entry.name);
      if (path && isSafePath(entry.name) && !skip.has(path)) queue.push(path);
    }
  });
  return folders;
}

/** The folders that came, went or changed their permissions, and those that lead to the `changed` files. */
export function compareFolders(root: string, then: Folders | undefined, now: Folders, changed: Path[]): FolderChange[] {
  if (!then) return [];
  const leading = foldersAround(changed);
  const names = unique([...then.keys(), ...now.keys(), ...leading]);
  const look = viewOf(root, names);
  return names.flatMap((path) => {
    const [before, after] = [then.get(path) ?? null, now.get(path) ?? permissionsOf(attempt(() => look(path)))];
    return before !== after || leading.has(path) ? { path, before, after } : [];
  });
}

/** One list for two stretches of work, outer folders first. */
export function composeFolders(earlier: FolderChange[], later: FolderChange[]): FolderChange[] {
  const byPath = new Map(earlier.map((folder) => [folder.path, folder]));
  for (const last of later) byPath.set(last.path, { ...last, before: (byPath.get(last.path) ?? last).before });
  return [...byPath.values()].sort((a, b) => (a.path < b.path ? -1 : 1));
}
