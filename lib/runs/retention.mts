// Only runs whose record proves them finished, old and of no further use are removed.

import { attempt } from "../basics/errors.mts";
import { exists, isOlder, listFolder, removeAll, rename, stateFolder, statePath } from "../basics/files.mts";
import { basename, DAY_MS, ENTRY, fs, join } from "../basics/runtime.mts";
import { forEachGently } from "../basics/waits.mts";
import { nodeCommand } from "../process-tree/programs.mts";
import { startProcess } from "../process-tree/spawning.mts";
import { isLive, readRecord, rescuePath, runPath, worktreePath } from "./record.mts";

export const RETENTION_MS = 14 * DAY_MS;

/** Moves folders out of the way at once. Removing a large worktree takes seconds, so another process does that. */
export async function throwAway(folders: string[]): Promise<void> {
  const bin = fs.mkdtempSync(join(stateFolder("trash"), "bin-"));
  for (const folder of folders) rename(folder, join(bin, basename(folder)));
  await startProcess(nodeCommand(ENTRY, "--empty-trash", basename(bin)), { stdio: "ignore", detached: true });
}

/** The work of that process. It also takes any bin that an earlier one did not finish. */
export async function emptyTrash(bin: string): Promise<void> {
  for (const name of listFolder(statePath("trash")).filter((each) => each.startsWith("bin-"))) {
    const path = statePath("trash", name);
    if (name === bin || isOlder(path, DAY_MS)) attempt(() => removeAll(path));
  }
}

export async function expireRuns(): Promise<void> {
  const cutoff = Date.now() - RETENTION_MS;
  const expired: string[] = [];
  await forEachGently(listFolder(statePath("runs")), (runId) => {
    const record = Number.parseInt(runId, 36) < cutoff && attempt(() => readRecord(runId));
    if (!record || isLive(record) || (record.decidedAt ?? record.endedAt ?? Infinity) > cutoff) return;
    const holdsWork = record.worktree && (record.state === "unapplied" || exists(worktreePath(record.worktree)));
    if (!holdsWork && !exists(rescuePath(runId))) expired.push(runPath(runId));
  });
  const counters = listFolder(statePath("sessions")).filter((name) => /^[0-9a-f]{32}$/.test(name));
  const unused = counters.map((name) => statePath("sessions", name)).filter((path) => isOlder(path, 2 * RETENTION_MS));
  if (expired.length + unused.length > 0) await throwAway([...expired, ...unused]);
}
