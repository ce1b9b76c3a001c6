// Only runs whose record proves them finished, old and of no further use are removed.

import { attempt } from "../basics/errors.mts";
import { exists, isOlder, listFolder, rename, stateFolder, statePath } from "../basics/files.mts";
import { basename, DAY_MS, fs, join } from "../basics/runtime.mts";
import { forEachGently } from "../basics/waits.mts";
import { nodeCommand } from "../process-tree/programs.mts";
import { startProcess } from "../process-tree/spawning.mts";
import { isLive, readRecord, rescuePath, runPath, worktreePath } from "./record.mts";

export const RETENTION_MS = 14 * DAY_MS;
/** Tools such as Go leave read-only folders, which have to be opened up first. */
const REMOVER = `
const fs = require("node:fs");
const remove = (path) => fs.rmSync(path, { recursive: true, force: true, maxRetries: 3 });
function openUp(path) {
  if (!fs.lstatSync(path).isDirectory()) return;
  fs.chmodSync(path, 0o700);
  for (const name of fs.readdirSync(path)) openUp(path + "/" + name);
}
for (const path of process.argv.slice(1)) {
  try {
    remove(path);
  } catch {
    openUp(path);
    remove(path);
  }
}`;

/** Moves folders out of the way at once. Removing a large worktree takes seconds, so another process does that. */
export async function throwAway(folders: string[]): Promise<void> {
  const trash = stateFolder("trash");
  const bins = listFolder(trash).flatMap((name) => (name.startsWith("bin-") ? join(trash, name) : []));
  const bin = fs.mkdtempSync(join(trash, "bin-"));
  for (const folder of folders) rename(folder, join(bin, basename(folder)));
  const command = nodeCommand(REMOVER, [bin, ...bins.filter((path) => isOlder(path, DAY_MS))]);
  await startProcess(command, { stdio: "ignore", detached: true });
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
