// An idle copy goes unless it holds work that its run does not. A run goes only when its record proves it finished,
// old and of no further use.

import { attempt } from "../basics/errors.mts";
import { exists, isOlder, listFolder, statePath } from "../basics/files.mts";
import { DAY_MS } from "../basics/runtime.mts";
import { forEachGently } from "../basics/waits.mts";
import { patient } from "../git/calls.mts";
import { hasCopy, isUndecided, latestRunIn, releaseCopy } from "./copies.mts";
import { runLock } from "./locks.mts";
import { isLive, type RunRecord, readRecord, rescuePath, runPath, timeOf } from "./record.mts";
import { withLock } from "./recovery.mts";
import { throwAway } from "./trash.mts";

export const RETENTION_MS = 14 * DAY_MS;

export async function expireRuns(): Promise<void> {
  const cutoff = Date.now() - RETENTION_MS;
  const idle: RunRecord[] = [];
  await forEachGently(listFolder(statePath("runs")), (runId) => {
    const record = timeOf(runId) < cutoff && attempt(() => readRecord(runId));
    if (record && !isLive(record) && (record.decidedAt ?? record.endedAt ?? Infinity) <= cutoff) idle.push(record);
  });
  for (const record of idle) await expireCopy(record).catch(() => {}); // Whoever has its lock is using it.
  const isNeeded = (record: RunRecord): unknown =>
    isUndecided(record) || hasCopy(record) || exists(rescuePath(record.run.runId));
  const expired = idle.filter((record) => !isNeeded(record)).map(({ run }) => runPath(run.runId));
  const counters = listFolder(statePath("sessions")).filter((name) => /^[0-9a-f]{32}$/.test(name));
  const unused = counters.map((name) => statePath("sessions", name)).filter((path) => isOlder(path, 2 * RETENTION_MS));
  await throwAway([...expired, ...unused]);
}

async function expireCopy(record: RunRecord): Promise<void> {
  const { run, copy, checkout } = record;
  const isLatest = (): boolean => copy !== undefined && latestRunIn(copy) === run.runId;
  if (!copy || !isLatest()) return;
  await withLock(runLock(copy.name), { label: "expiry", signal: AbortSignal.timeout(1000) }, async () => {
    if (isLatest()) await releaseCopy(record, patient(checkout, AbortSignal.abort()));
  });
}
