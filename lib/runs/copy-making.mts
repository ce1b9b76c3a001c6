// Readies the copy for an isolated run's first worker: makes it and runs the setup, or takes it over from an earlier
// run. A copy that has gone is made again, with the changes and commits that were still undecided.

import { refuse } from "../basics/errors.mts";
import { copyAll, exists, makeFolder } from "../basics/files.mts";
import { fs } from "../basics/runtime.mts";
import { isNotIn, unique } from "../basics/values.mts";
import { saveBaseline } from "../git/baseline.mts";
import { type Git, git, repin, tryGit } from "../git/calls.mts";
import { type Change, changesFile, compose, isSaved, leftOut, pathsOf, sameContent } from "../git/changes.mts";
import { type Path, viewOf } from "../git/checkout-files.mts";
import { type Made, makeCopy } from "../git/copy.mts";
import { repositoryAt } from "../git/copy-repository.mts";
import type { Position } from "../git/position.mts";
import { writeSiteCustomize } from "../git/relocation.mts";
import { ignoredIn, listUncommitted, surveyAll } from "../git/repositories.mts";
import { planFolders, writeSteps } from "../git/restore-files.mts";
import { unpackObjects } from "../git/restore-git.mts";
import { planSteps } from "../git/restore-plan.mts";
import { survey } from "../git/status.mts";
import { keepFile } from "../git/store.mts";
import { describeExit } from "../process-tree/spawning.mts";
import { watchCheckout } from "./checkout-watch.mts";
import { runShell } from "./checks.mts";
import {
  includedIn,
  isUndecided,
  latestRunIn,
  listRunsInCopy,
  listUnheld,
  noteLatestRun,
  openCopy,
  originOf,
  removeCopy,
} from "./copies.mts";
import { besideCopy, copyFolder, copyInstalls, copyInstructions, relocationsOf } from "./copy-paths.mts";
import { findLaterWork, loadEvidence, type Outset } from "./evidence.mts";
import { type Job, saveJob, setActivity } from "./job.mts";
import { type Copy, isInCheckout, type RunRecord, readRecord, runPath, storeOf, warn, warnOfPaths } from "./record.mts";

export async function prepareCopy(job: Job, copy: Copy, checkout: Git): Promise<Outset> {
  const { record, order } = job;
  setActivity(job, "Making the copy");
  saveJob(job); // If the server dies now, its watchdog must know to remove what there is of it.
  const all = await surveyAll(checkout);
  await watchCheckout(record, all);
  const latest = exists(copy.root) ? latestRunIn(copy) : "";
  if (latest === undefined) refuse("unreadable_run", `${copy.root}.latest is missing, so that copy is left as it is.`);
  if (latest) return reopenCopy(record, await openCopy(checkout, copy), readRecord(latest));
  const ignored = ignoredIn(all);
  const { repo, rejoin } = await buildCopy(job, copy, checkout, ignored);
  const fresh = order.setup ? await runSetup(job, order.setup, repo) : { repo };
  // As when the copy is still there, a follow-up goes on from the last run that worked in it.
  const last = order.previous && listRunsInCopy(record).findLast(({ run }) => run.changes);
  if (!last || isInCheckout(last)) return fresh;
  if (isUndecided(last) || last.state === "applied") return replay(record, fresh, last).finally(rejoin);
  if (last.state === "undone")
    warn(record, `Run ${last.run.runId} was undone, so this one starts without its changes.`);
  return fresh;
}

async function buildCopy(job: Job, copy: Copy, checkout: Git, ignored: Path[]): Promise<Made & { repo: Git }> {
  const { record, order } = job;
  await removeCopy(checkout, copy); // What is left of one that was removed by hand.
  for (const folder of [copyFolder(copy.name), copy.root]) makeFolder(folder);
  noteLatestRun(copy, "");
  copyInstructions(copy, checkout);
  await copyInstalls(copy, order, checkout.signal);
  const [root, relocations] = [fs.realpathSync.native(copy.root), relocationsOf(copy, order)];
  const tell = (progress: string): void => setActivity(job, progress);
  const plan = { root, relocations, base: record.base, hasSetup: order.setup !== undefined, tell };
  const made = await makeCopy(checkout, ignored, plan);
  for (const gap of made.gaps) warn(record, gap);
  if (made.hasPython) writeSiteCustomize(besideCopy(copy.name, "python"), relocations);
  return { ...made, repo: repositoryAt(checkout, root) };
}

/** The run takes over all that is in the copy and not yet applied, a person's edits included. */
async function reopenCopy(record: RunRecord, repo: Git, latest: RunRecord): Promise<Outset> {
  const { run } = latest;
  takeObjects(record, run.runId);
  const { changes, generated } = loadEvidence(run.runId);
  const work = await findLaterWork(storeOf(record, repo), run.runId);
  record.unheld = await listUnheld(repo, latest, work);
  if (isInCheckout(latest)) {
    const carried = { ...work, changes: compose(leftOut(changes), work.edits), folders: [] };
    return { repo, carried, generated: generated?.filter(isNotIn(pathsOf(changes))) };
  }
  record.includes = run.runId;
  return { repo, carried: work, generated };
}

function takeObjects({ run }: RunRecord, earlier: string): void {
  if (exists(runPath(earlier, "objects"))) copyAll(runPath(earlier, "objects"), runPath(run.runId, "objects"));
}

/** Merges an earlier run's changes into a new copy. A file that clashes is as the worker left it, for apply to report. */
async function replay(record: RunRecord, { repo, generated }: Outset, previous: RunRecord): Promise<Outset> {
  const { run } = previous;
  takeObjects(record, run.runId);
  const [store, evidence, look] = [storeOf(record, repo), loadEvidence(run.runId), viewOf(repo.root)];
  const now = await surveyAll(repo);
  const wanted = [...evidence.changes, ...evidence.ignored].filter((each) => changesFile(each) && isSaved(each.after));
  const routes = new Map(wanted.map((change) => [change.path, change]));
  const routeOf = (path: Path): Change => routes.get(path) as Change;
  const { steps, clashes } = await planSteps(store, pathsOf(wanted), (path) => ({ routes: [routeOf(path)] }));
  const forced = clashes.map((path) => ({ ...routeOf(path), before: keepFile(store, repo.root, path, look(path)) }));
  const all = [...steps, ...forced].filter(changesFile);
  await writeSteps(store, all, planFolders(repo.root, all, evidence.folders));
  for (const step of steps)
    if (!sameContent(step.after, routeOf(step.path).after)) Object.assign(routeOf(step.path), step);
  record.includes = run.runId;
  record.rebuiltAt = now[0].found.head;
  if (record.rebuiltAt === originOf(previous)) await replayCommits(repo, previous, evidence.end);
  const clashing =
    "Later edits in the checkout clash with the earlier changes, so the copy has the worker's version of";
  warnOfPaths(record, { [clashing]: clashes });
  // A branch must hold nothing that is the user's own by now, and must not overwrite what clashed.
  const { before, ignored = [] } = evidence.uncommitted;
  const uncommitted = {
    before: unique([...before, ...listUncommitted(now), ...clashes]),
    after: [],
    ignored: unique([...ignored, ...ignoredIn(now)]),
  };
  return { repo, generated, carried: { ...evidence, uncommitted } };
}

/** Only if the checkout is still at the commit that they were made on. Otherwise their changes are uncommitted ones. */
async function replayCommits(repo: Git, previous: RunRecord, end: Position): Promise<void> {
  if (!end.head || end.head === originOf(previous)) return;
  for (const earlier of [previous, ...includedIn(previous)].reverse()) await unpackObjects(storeOf(earlier, repo));
  if ((await tryGit(repo, ["cat-file", "-e", end.head])).exitCode !== 0) return;
  await git(repo, end.headRef ? ["symbolic-ref", "HEAD", end.headRef] : ["update-ref", "--no-deref", "HEAD", end.head]);
  await git(repo, ["update-ref", "HEAD", end.head]);
  await git(repo, ["reset", "-q"]);
}

async function runSetup(job: Job, line: string, fresh: Git): Promise<Outset> {
  const all = await surveyAll(fresh);
  await saveBaseline(all, runPath(job.record.run.runId)); // Only to learn which secrets to mask in its output.
  const ending = await runShell(job, "setup", line, fresh.root);
  fresh.signal.throwIfAborted();
  const how = `${describeExit(ending)}, so no worker started`;
  if (ending.exitCode !== 0) refuse("setup_failed", `The setup ${how}: ${ending.tail.slice(-600)}`);
  const repo = await repin(fresh);
  const found = await survey(repo, { ignored: "no" });
  const untracked = [...found.listed].flatMap(([path, { code }]) => (code === "??" ? path : []));
  return { repo, generated: untracked.filter(isNotIn(all[0].found.listed.keys())) };
}
