// Every new file is staged before any changes. Whatever is replaced is saved first, nothing is written through a link
// or over a file that the plan did not know, and an interrupted call can be repeated.

import type { PathLike } from "node:fs";
import { attempt } from "../basics/errors.mts";
import { makeFolder, removeAll, rename } from "../basics/files.mts";
import { basename, fs, join, NAME } from "../basics/runtime.mts";
import { unique } from "../basics/values.mts";
import { forEachGently } from "../basics/waits.mts";
import { type Change, pathsOf, sameContent } from "./changes.mts";
import { isSafePath, lstat, namesIn, onDisk, type Path, parentOf, viewOf } from "./checkout-files.mts";
import { type FolderChange, foldersAround, permissionsOf } from "./folders.mts";
import { refuseConflicts } from "./restore-plan.mts";
import { keepFile, type Store, writeSide } from "./store.mts";

export const reverseFolder = ({ path, before, after }: FolderChange): FolderChange => ({
  path,
  before: after,
  after: before,
});

/** A folder's permissions, or null if there is none. Folders come and go here, so no view is kept. */
const folderAt = (root: string, path: Path): number | null =>
  permissionsOf(isSafePath(path) ? viewOf(root)(path) : undefined);

/**
 * What becomes of the `known` folders and of those around the steps, outer ones first. A folder of which nothing is
 * known goes when it is left empty, as with Git.
 */
export function planFolders(root: string, steps: Change[], known: FolderChange[] = []): FolderChange[] {
  const [filled, emptied] = [steps.filter(({ after }) => after), steps.filter(({ after }) => !after)]
    .map(pathsOf)
    .map(foldersAround);
  const routes = new Map(known.map((folder) => [folder.path, folder]));
  const targetOf = (path: Path, now: number | null): number | null => {
    const route = routes.get(path);
    if (filled.has(path) && now === null) return route?.after ?? null;
    if (!route || route.after === null) return filled.has(path) ? now : null;
    return now === route.before ? route.after : now;
  };
  return unique([...filled, ...emptied, ...routes.keys()])
    .sort()
    .map((path) => {
      const before = folderAt(root, path);
      return { path, before, after: targetOf(path, before) };
    });
}

/** New files are staged on the same disk and renamed into place. Each step that has been taken is added to `done`. */
export async function writeSteps(
  store: Store,
  steps: Change[],
  folders = planFolders(store.repo.root, steps),
  done: Change[] = [],
): Promise<void> {
  const { root } = store.repo;
  const staging = join(root, `.${NAME}-${basename(store.folder)}`);
  const [writes, removals] = [steps.filter(({ after }) => after), steps.filter(({ after }) => !after)];
  const take = (step: Change, act: (place: PathLike) => void): void => {
    const { path, before } = step;
    // Someone may have saved the file since it was planned for.
    if (!sameContent(keepFile(store, root, path, lstat(root, path)), before)) refuseConflicts([path]);
    act(onDisk(root, path));
    done.push(step);
  };
  try {
    await stageFiles(store, staging, writes);
    await withFoldersOpen(root, folders, async () => {
      await forEachGently(removals, (step) => take(step, fs.unlinkSync));
      await placeFolders(root, folders);
      await forEachGently(writes.entries(), ([at, step]) =>
        take(step, () => placeFile(root, step.path, join(staging, `${at}`))),
      );
    });
  } finally {
    removeAll(staging);
  }
}

async function stageFiles(store: Store, staging: string, writes: Change[]): Promise<void> {
  removeAll(staging);
  if (writes.length === 0) return;
  fs.mkdirSync(staging, 0o700);
  fs.writeFileSync(join(staging, ".gitignore"), "*\n");
  await forEachGently(writes.entries(), ([at, { after }]) => after && writeSide(store, after, join(staging, `${at}`)));
}

/** A folder may be read-only before or after, so it is open to its owner meanwhile, and gets its permissions last. */
async function withFoldersOpen(root: string, folders: FolderChange[], work: () => Promise<void>): Promise<void> {
  const permit = (path: Path, permissions: number | null): void => {
    const now = folderAt(root, path);
    if (now === null || permissions === null || now === permissions) return;
    const special = (lstat(root, path)?.mode ?? 0) & 0o7000;
    attempt(() => fs.chmodSync(onDisk(root, path), special | permissions)); // It may be another user's.
  };
  await forEachGently(folders, ({ path, before }) => permit(path, before && before | 0o700));
  await work().finally(() =>
    forEachGently(folders.toReversed(), ({ path, before, after }) => permit(path, after ?? before)),
  );
}

/** A folder that still holds something stays, and so does a file that is in the way of an empty one. */
async function placeFolders(root: string, folders: FolderChange[]): Promise<void> {
  await forEachGently(folders.toReversed(), ({ path, after }) => {
    if (after === null && folderAt(root, path) !== null) attempt(() => fs.rmdirSync(onDisk(root, path)));
  });
  await forEachGently(folders, ({ path, after }) => {
    const hasPlace = isSafePath(path) && (!parentOf(path) || folderAt(root, parentOf(path)) !== null);
    if (after !== null && hasPlace && !lstat(root, path)) fs.mkdirSync(onDisk(root, path), after | 0o700);
  });
}

function placeFile(root: string, path: Path, staged: string): void {
  // This fails rather than remove a file.
  const removeEmpty = (folder: Path): void => {
    for (const name of namesIn(root, folder)) removeEmpty(`${folder}/${name}`);
    fs.rmdirSync(onDisk(root, folder));
  };
  const old = lstat(root, path);
  if (old?.isDirectory()) removeEmpty(path);
  if (old?.isFile()) attempt(() => fs.lchownSync(staged, old.uid, old.gid));
  if (!old) makeFolder(onDisk(root, parentOf(path)));
  rename(staged, onDisk(root, path));
}
