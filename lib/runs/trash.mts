// What is thrown away is out of the way at once. Removing a large copy takes seconds, so another process does that.

import { attempt } from "../basics/errors.mts";
import { isOlder, listFolder, removeAll, rename, stateFolder, statePath } from "../basics/files.mts";
import { basename, DAY_MS, ENTRY, fs, join } from "../basics/runtime.mts";
import { canRestart } from "../process-tree/owners.mts";
import { nodeCommand } from "../process-tree/programs.mts";
import { startProcess } from "../process-tree/spawning.mts";

export async function throwAway(folders: string[]): Promise<void> {
  if (folders.length === 0) return;
  try {
    const bin = fs.mkdtempSync(join(stateFolder("trash"), "bin-"));
    for (const [at, folder] of folders.entries()) rename(folder, join(bin, `${at}`));
    if (!canRestart()) return emptyTrash(basename(bin));
    await startProcess(nodeCommand(ENTRY, "--empty-trash", basename(bin)), { stdio: "ignore", detached: true });
  } catch {
    for (const folder of folders) removeAll(folder); // A full disk has no room even for a bin.
  }
}

/** The work of that process. It also takes any bin that an earlier one did not finish. */
export async function emptyTrash(bin: string): Promise<void> {
  for (const name of listFolder(statePath("trash")).filter((each) => each.startsWith("bin-"))) {
    const path = statePath("trash", name);
    if (name === bin || isOlder(path, DAY_MS)) attempt(() => removeAll(path));
  }
}
