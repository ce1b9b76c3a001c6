// A workspace entry serves its folder, all that is in it, and the same folder of the repository's linked worktrees.
// For each setting, the entry that is nearest to where the run starts wins.

import { realPath } from "../basics/files.mts";
import { basename, dirname, join } from "../basics/runtime.mts";
import { unique } from "../basics/values.mts";
import type { Repo } from "../git/calls.mts";
import { pathInside } from "../git/relocation.mts";
import type { Config } from "./configuration.mts";

type Settings = Config["workspaces"][string];
export type Workspace = Settings & {
  /** For each setting, the folder of the entry that gave it, from the top of the checkout. */
  folders: Record<string, string>;
  /** The main worktree, which names the repository. */
  repository: string;
  /** The key of the entry that gave `allow`. */
  allowedBy?: string;
};

export function findWorkspace({ workspaces }: Config, { root, commonDir }: Repo, cwd: string): Workspace {
  // A bare repository has no main worktree, and is named itself.
  const main = basename(commonDir) === ".git" ? dirname(commonDir) : commonDir;
  const entries = unique([main, root]).flatMap((top) =>
    Object.entries(workspaces).flatMap(([key, settings]) => {
      const folder = pathInside(top, realPath(key) ?? key);
      return folder !== undefined && pathInside(join(root, folder), cwd) !== undefined ? { key, folder, settings } : [];
    }),
  );
  const workspace: Workspace = { folders: {}, repository: main };
  for (const { key, folder, settings } of entries.sort((a, b) => a.folder.length - b.folder.length)) {
    Object.assign(workspace, settings, settings.allow && { allowedBy: key });
    for (const name of Object.keys(settings)) workspace.folders[name] = folder;
  }
  return workspace;
}
