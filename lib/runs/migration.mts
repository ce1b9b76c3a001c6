// What an earlier release stored is read as today's format. Nothing else knows of earlier formats.

import { statePath } from "../basics/files.mts";
import { join } from "../basics/runtime.mts";
import { isData } from "../basics/values.mts";
import { type Change, compose, pathsOf } from "../git/changes.mts";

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
  const late = String(stored.run.warnings).includes("The evidence was taken some time after the server died");
  const settings = { check: stored.run.check !== undefined };
  return { ...stored, format: RECORD_FORMAT, ...isolated, phase, late, settings, settled: stored.state === "undone" };
}

/** Format 1 renewed its baseline after each worker, so what it had measured by then counts as carried over. */
export function migrateEvidence(stored: unknown): unknown {
  if (!isData(stored) || stored.folders) return stored;
  const changes = stored.changes as Change[];
  const before = pathsOf(changes.filter((change) => change.before && !change.before.entry));
  const work = { changes, ignored: [], folders: [], uncommitted: { before, after: pathsOf(changes) } };
  return { ...stored, ...work, carried: work, nested: [], unkept: [] };
}

/** Format 1 kept in its evidence what the last apply wrote. The run's other files were in the checkout already. */
export function migratePairs({ changes, applied }: { changes: Change[]; applied?: Change[] }): Change[] {
  return applied
    ? compose(
        changes.map(({ path, after }) => ({ path, before: after, after })),
        applied,
      )
    : [];
}

/** Format 1 knew one repository. Those inside it stay out of the changes, as what was ignored does. */
export function migrateBaseline(stored: unknown): unknown {
  if (!isData(stored) || stored.repositories) return stored;
  const { head, listed, closed = [], ignored, nested } = stored as Record<string, string[][]>;
  const tracked = { signature: "none", gitlinks: [], unseen: [], muted: [], unusual: closed };
  const unknown = [...ignored, ...nested.map(([path]) => [path, ""])];
  const unsaved = { unsaved: ignored.map(([path]) => path), takenAt: Number.MAX_VALUE }; // Nothing in them counts as new.
  return { ...stored, repositories: [["", { head, listed, tracked }]], ignored: unknown, ...unsaved };
}
