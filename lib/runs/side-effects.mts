// What a setup or check writes counts neither as the worker's change nor as someone's later edit.

import { forEachGently } from "../basics/waits.mts";
import { objectId, type Repo, repin } from "../git/calls.mts";
import { type Change, changesFile, compare, pathsOf } from "../git/changes.mts";
import { readPath, viewOf, within } from "../git/checkout-files.mts";
import { type Survey, survey } from "../git/status.mts";
import { loadEvidence, type Prepared, renewBaseline, type Site, saveEvidence } from "./evidence.mts";
import { type RunRecord, storeOf } from "./record.mts";

/** What they have changed since a site's baseline, apart from the user's own work, which must never give way. */
export async function findPrepared(
  record: RunRecord,
  site: Site,
  found: Survey,
  worked: Change[] = [],
): Promise<Prepared[]> {
  const { changes } = await compare(storeOf(record, site.repo), site.baseline, found);
  const theWorkers = new Set(pathsOf(worked.filter(changesFile)));
  const mayGiveWay = ({ path, before }: Change): unknown => !before || before.entry || theWorkers.has(path);
  const prepared = changes.filter((change) => changesFile(change) && mayGiveWay(change));
  return prepared.map(({ path, before }) => ({ path, id: before?.id ?? "" }));
}

/** Renews the baseline after a check. Without the survey from `before` it, no ignored file counts as the check's. */
export async function absorbCheck(record: RunRecord, site: Site, before?: Survey): Promise<void> {
  site.repo = await repin(site.repo);
  const [found, evidence] = [await survey(site.repo), loadEvidence(record.run.runId)];
  if (record.worktree) {
    const prepared = [...(evidence.prepared ?? []), ...(await findPrepared(record, site, found, evidence.changes))];
    saveEvidence(record.run.runId, { ...evidence, prepared });
  }
  const older = within((before ?? found).ignored);
  const hidden = [...evidence.hidden, ...found.ignored.filter((path) => !older(path))];
  await renewBaseline(record, site, found, { ...evidence, hidden });
}

/** Lets undo tell what a check made of the worker's files from someone's later edit. */
export async function noteCheckedFiles(repo: Repo, runId: string): Promise<void> {
  const evidence = loadEvidence(runId);
  const look = viewOf(repo.root);
  await forEachGently(evidence.changes, (change) => {
    const file = change.after && readPath(repo.root, change.path, look(change.path));
    change.replaceable = file?.kind === "file" ? objectId(repo, "blob", file.bytes) : undefined;
  });
  saveEvidence(runId, evidence);
}
