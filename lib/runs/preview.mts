// The patch of files that may still be changing. Making it takes no lock, and writes only to a folder of its own.

import { asFailure, attempt, Failure, refuse } from "../basics/errors.mts";
import { exists, makeFolder, removeAll } from "../basics/files.mts";
import { fs, join } from "../basics/runtime.mts";
import { NEVER } from "../basics/waits.mts";
import type { Baseline } from "../git/baseline.mts";
import { patient, type Repo, repin } from "../git/calls.mts";
import { NO_CHANGES, type Summary, writePatch } from "../git/patch.mts";
import { linkFolder, type Store } from "../git/store.mts";
import { loadConfig } from "../workers/configuration.mts";
import { baselineOf, type Evidence, findWork, loadEvidence } from "./evidence.mts";
import { isLive, type RunRecord, readRecord, runPath, storeOf } from "./record.mts";

type Preview = { store: Store; summary: Summary };

/** Each live run's last preview in this process, so that its pages belong together. */
const previews = new Map<string, Preview>();

/** Writes to `store` the patch from a baseline, which `baselineAt` makes of any commit, to the files as they are. */
export async function writePreview(
  store: Store,
  baseline: Baseline,
  earlier: Partial<Evidence> = {},
): Promise<Summary> {
  return writePatch(store, (await findWork(store, baseline, earlier)).changes);
}

/** A run's patch, from any server. A live run's is made now, unless the caller is paging through the last one. */
export async function findPatch(record: RunRecord, afresh: boolean): Promise<Preview> {
  const { runId, changes, error } = record.run;
  const store = storeOf(record, { ...record.checkout, signal: NEVER });
  if (!isLive(record)) {
    forgetPreview(runId);
    return { store, summary: changes ?? refuse("unsupported", `Run ${runId} has no patch: ${error}`) };
  }
  if (!record.repo) return { store, summary: NO_CHANGES };
  const last = afresh ? undefined : previews.get(runId);
  const preview = last ?? (await previewRun(runId, record.repo).catch(asFailure));
  // A run that has ended meanwhile has removed its previews, and the baseline.
  const latest = readRecord(runId);
  if (!isLive(latest)) return findPatch(latest, afresh);
  if (preview instanceof Failure) throw preview;
  return preview;
}

async function previewRun(runId: string, repo: Repo): Promise<Preview> {
  attempt(loadConfig); // Only to learn which secrets to mask.
  const [baseline, evidence] = [baselineOf(runId), loadEvidence(runId)];
  makeFolder(runPath(runId, "previews"));
  const store = {
    repo: await repin(patient(repo, AbortSignal.abort())),
    folder: fs.mkdtempSync(runPath(runId, "previews", "at-")),
  };
  try {
    if (evidence.carried) linkFolder(runPath(runId, "objects"), join(store.folder, "objects"));
    const preview = { store, summary: await writePreview(store, baseline, evidence) };
    for (const [id, { store }] of previews) if (id === runId || !exists(store.folder)) forgetPreview(id);
    previews.set(runId, preview);
    return preview;
  } catch (error) {
    attempt(() => removeAll(store.folder));
    throw error;
  }
}

function forgetPreview(runId: string): void {
  const folder = previews.get(runId)?.store.folder;
  previews.delete(runId);
  if (folder) attempt(() => removeAll(folder));
}
