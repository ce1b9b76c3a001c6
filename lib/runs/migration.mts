// What an earlier release stored is read as today's format. Nothing else knows of earlier formats.

import { statePath } from "../basics/files.mts";
import { join } from "../basics/runtime.mts";
import { isData } from "../basics/values.mts";

export const RECORD_FORMAT = 2;

/** In format 1 a copy was a linked worktree. It keeps its path, by which a CLI finds its sessions. */
export const worktreeOf = (name: string): string => statePath("worktrees", name);
export const worktreeEntryOf = (commonDir: string, name: string): string => join(commonDir, "worktrees", name);

/** Format 1 had no phase: it was implied by the status, and by whether a worker had a place to run in. */
export function migrateRecord(stored: unknown): unknown {
  if (!isData(stored) || stored.format !== 1 || !isData(stored.run)) return stored;
  const { status } = stored.run;
  const running = stored.repo ? "working" : "preparing";
  const phase = status === "queued" ? status : status === "running" ? running : "ended";
  const { worktree: name } = stored;
  const isolated = typeof name === "string" && { copy: { name, root: worktreeOf(name) } };
  return { ...stored, format: RECORD_FORMAT, ...isolated, phase, settings: { check: stored.run.check !== undefined } };
}
