// What an earlier release stored is read as today's format. Nothing else knows of earlier formats.

import { isData } from "../basics/values.mts";

export const RECORD_FORMAT = 2;

/** Format 1 had no phase: it was implied by the status, and by whether a worker had a place to run in. */
export function migrateRecord(stored: unknown): unknown {
  if (!isData(stored) || stored.format !== 1 || !isData(stored.run)) return stored;
  const { status } = stored.run;
  const running = stored.repo ? "working" : "preparing";
  const phase = status === "queued" ? status : status === "running" ? running : "ended";
  return { ...stored, format: RECORD_FORMAT, phase, settings: { check: stored.run.check !== undefined } };
}
