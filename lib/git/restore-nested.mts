// A nested repository is never deleted. Its `.git` is shelved in the run's folder, from where it can be put back.

import { attempt, succeeds } from "../basics/errors.mts";
import { copyAll, exists, makeFolder, readWhole, removeAll, rename } from "../basics/files.mts";
import { basename, dirname, fs, join, paths } from "../basics/runtime.mts";
import { type Git, git, tryGit } from "./calls.mts";
import { fromBytes, isSafePath, type Path, viewOf } from "./checkout-files.mts";
import type { Store } from "./store.mts";

/** The folder `path` of a checkout, and where its `.git` is while it is not there. */
export type Shelving = { store: Store; path: Path; shelf: string };
/** What the evidence has of a `.git` that the run removed: its text if it was a file, and a copy of what is gone. */
type Leftovers = { gitDir?: string; gitFile?: string; kept?: string };

const dotGitOf = ({ store, path }: Shelving): string => join(store.repo.root, fromBytes(path), ".git");

export function shelve(place: Shelving): void {
  if (!viewOf(place.store.repo.root)(`${place.path}/.git`)) return;
  removeAll(place.shelf);
  moveAll(dotGitOf(place), place.shelf);
}

/** Says whether the folder then has a repository. One that is there already stays. */
export async function unshelve(place: Shelving, { gitDir, gitFile, kept }: Leftovers): Promise<boolean> {
  const { store, path, shelf } = place;
  const dotGit = dotGitOf(place);
  if (!isSafePath(path) || !viewOf(store.repo.root)(path)?.isDirectory()) return false;
  if (exists(dotGit)) return true;
  const home = paths.resolve(store.repo.root, gitDir ?? "");
  if (exists(shelf)) moveAll(shelf, dotGit);
  if (kept && !exists(home)) copyWhole(join(store.folder, basename(kept)), home);
  if (gitFile && !exists(dotGit) && exists(home)) fs.writeFileSync(dotGit, gitFile, { flag: "wx" });
  await pointBack(store.repo, dotGit);
  return exists(dotGit);
}

/** A submodule's Git directory names its folder, which `git mv` changes. */
async function pointBack(outer: Git, dotGit: string): Promise<void> {
  const link = attempt(() => /^gitdir: (.*)/.exec(readWhole(dotGit).toString())?.[1]);
  if (!link) return;
  const gitDir = paths.resolve(dirname(dotGit), link);
  const setting = ["config", "--file", join(gitDir, "config"), "core.worktree"];
  const folder = paths.relative(gitDir, dirname(dotGit)).replaceAll(paths.sep, "/");
  if ((await tryGit(outer, setting)).exitCode === 0) await git(outer, [...setting, folder]);
}

function copyWhole(from: string, to: string): void {
  const draft = `${to}.new`;
  makeFolder(dirname(to));
  try {
    copyAll(from, draft);
    rename(draft, to);
  } finally {
    removeAll(draft);
  }
}

/** The state folder may be on another disk. */
function moveAll(from: string, to: string): void {
  if (succeeds(() => rename(from, to))) return;
  copyWhole(from, to);
  removeAll(from);
}
