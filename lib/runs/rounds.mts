// Baseline, worker, evidence, check, and again for each repair. Evidence is taken however the worker ends, and what
// a setup or check writes is never the worker's.

import { nameSwitch } from "../basics/advice.mts";
import { asFailure, attempt, refuse } from "../basics/errors.mts";
import { exists, realPath, statePath, writeWhole } from "../basics/files.mts";
import { fs } from "../basics/runtime.mts";
import { aFew, plural } from "../basics/values.mts";
import { sleep, together } from "../basics/waits.mts";
import { loadBaseline, saveBaseline } from "../git/baseline.mts";
import { type Git, patient, type Repo, repin } from "../git/calls.mts";
import { aFewPaths } from "../git/checkout-files.mts";
import { listRefs } from "../git/commits.mts";
import { type Survey, survey, surveyClosely } from "../git/status.mts";
import { describeExit } from "../process-tree/spawning.mts";
import { READ_ONLY, uses } from "../workers/configuration.mts";
import type { Turn } from "../workers/invocation.mts";
import { repairTask, runCheck, runShell } from "./checks.mts";
import {
  addWorktree,
  fillWorktree,
  inheritEvidence,
  latestPath,
  latestRunIn,
  openWorktree,
  removeWorktree,
} from "./copies.mts";
import { beginEvidence, giveUpMeasuring, measure, type Outset, type Site } from "./evidence.mts";
import { type Job, saveJob, setActivity } from "./job.mts";
import { worktreeListLock } from "./locks.mts";
import type { Order } from "./order.mts";
import { fail, type RunRecord, readRecord, runPath, warn, withoutLimits, worktreePath } from "./record.mts";
import { withLock } from "./recovery.mts";
import { absorbCheck, findPrepared, noteCheckedFiles } from "./side-effects.mts";
import { prepareLaunch, runWorker } from "./turns.mts";

export async function runRounds(job: Job): Promise<void> {
  const { record, order, stop } = job;
  const site = await prepareSite(job);
  let { turn } = order;
  for (let round = 1; ; round++) {
    const found = await takeTurn(job, site, turn);
    if (!found || record.run.code || !order.check) return;
    const check = await runCheck(job, order.check, site.repo.root, round);
    const resumable = record.run.sessionId || !uses(order.backend.resumeArgs, "session");
    const repairing = !check.passed && resumable && round <= (order.request.repairs ?? 0);
    if (repairing || record.worktree) await absorbCheck(record, site, found);
    if (!record.worktree) await noteCheckedFiles(site.repo, record.run.runId);
    record.checking = false;
    if (!check.passed && !resumable && order.request.repairs) warn(record, "With no session, no repair was tried.");
    if (check.passed) return;
    stop.signal.throwIfAborted();
    if (!repairing) refuse("check_failed", `The check failed after ${plural(round, "round")}. See its output.`);
    turn = { ...turn, task: repairTask(check), resume: true, session: record.run.sessionId };
  }
}

async function prepareSite(job: Job): Promise<Site> {
  const { record, order, stop } = job;
  const { run, worktree } = record;
  // Whatever held the lock until now may have changed Git's configuration.
  const checkout = await repin({ ...order.checkout, signal: stop.signal });
  if (worktree && exists(worktreePath(worktree))) return reopenWorktree(record, worktree, checkout);
  const made = worktree ? await makeWorktree(job, worktree, checkout) : undefined;
  const repo = made?.repo ?? checkout;
  const [found, refs] = await together(made?.found ?? surveyInPlace(order, checkout), listRefs(repo));
  const saving = saveBaseline(repo, found, runPath(run.runId));
  const [baseline] = await together(saving, beginEvidence(record, { ...made, repo, found }, refs));
  return { repo, baseline };
}

async function surveyInPlace({ turn, request }: Order, checkout: Git): Promise<Survey> {
  if (turn.mode === READ_ONLY) return survey(checkout);
  const found = await surveyClosely(checkout);
  if (found.listed.size === 0 || request.allowDirty) return found;
  const remedy = `Pass ${nameSwitch("allowDirty")} to work on top of them, or ${nameSwitch("isolate")} to work in a copy.`;
  refuse("dirty_workspace", `The checkout has uncommitted changes (${aFewPaths(found.listed.keys())}). ${remedy}`);
}

async function reopenWorktree(record: RunRecord, name: string, checkout: Git): Promise<Site> {
  const { runId } = record.run;
  const latest = latestRunIn(name);
  if (!latest) refuse("unreadable_run", `${latestPath(name)} is missing, so that worktree is left as it is.`);
  const repo = await openWorktree(checkout, name);
  const [found, refs] = await together(survey(repo), listRefs(repo));
  await beginEvidence(record, { repo, found, carried: inheritEvidence(record, readRecord(latest)) }, refs);
  return { repo, baseline: loadBaseline(runPath(runId)) };
}

async function makeWorktree(job: Job, name: string, checkout: Git): Promise<Outset> {
  const { record, order } = job;
  const { signal } = checkout;
  setActivity(job, "Making the isolated worktree");
  record.madeWorktree = true;
  saveJob(job);
  const commit = await withLock(worktreeListLock(checkout), { label: "a new worktree", signal }, async () => {
    await removeWorktree(checkout, name); // What is left of one whose folder was removed by hand.
    return addWorktree(checkout, name);
  });
  const repo = await openWorktree(checkout, name);
  const found = await fillWorktree(repo, checkout, commit);
  const nested = aFewPaths(found.nested.keys());
  found.nested.clear();
  if (nested) warn(record, `Submodules and nested repositories are not copied into the worktree: ${nested}.`);
  if (order.previous?.state === "unapplied") warn(record, "The earlier worktree is gone, and its changes with it.");
  return order.setup ? runSetup(job, order.setup, { repo, found }) : { repo, found };
}

async function runSetup(job: Job, line: string, fresh: Outset): Promise<Outset> {
  const baseline = await saveBaseline(fresh.repo, fresh.found, runPath(job.record.run.runId));
  const ending = await runShell(job, "setup", line, fresh.repo.root);
  fresh.repo.signal.throwIfAborted();
  const how = `${describeExit(ending)}, so no worker started`;
  if (ending.exitCode !== 0) refuse("setup_failed", `The setup ${how}: ${ending.tail.slice(-600)}`);
  const repo = await repin(fresh.repo);
  const found = await survey(repo, { refresh: true });
  return { repo, found, carried: { prepared: await findPrepared(job.record, { repo, baseline }, found) } };
}

/** One worker and its evidence. Returns the survey that followed it, unless Git could not give one. */
async function takeTurn(job: Job, site: Site, turn: Turn): Promise<Survey | undefined> {
  const { record, stop } = job;
  const launch = await prepareLaunch(job, turn, site.repo.root);
  if (record.worktree) writeWhole(latestPath(record.worktree), record.run.runId);
  record.repo = withoutLimits(site.repo);
  record.phase = "working";
  record.unmeasured = true;
  setActivity(job, `Started ${turn.backend}`);
  saveJob(job);
  const work = (): Promise<void> => runWorker(job, launch).catch((error) => fail(record, error));
  site.repo = patient(await followRenames(record.repo, work), stop.signal);
  setActivity(job, "Taking the evidence");
  const found = await takeEvidence(job, site);
  const { denials, mode, code } = record.run;
  if (denials && !code && !job.changed && mode !== READ_ONLY) {
    refuse("denied", `The worker changed nothing, and was refused: ${aFew(denials)}. Use a mode that allows it.`);
  }
  return found;
}

/** Returns the repository as it is named after `work`. Only Linux can find an open folder again after a rename. */
async function followRenames(repo: Repo, work: () => Promise<void>): Promise<Repo> {
  const descriptor = process.platform === "linux" ? attempt(() => fs.openSync(repo.root, "r")) : undefined;
  await work();
  if (descriptor === undefined) return repo;
  const root = realPath(`/proc/self/fd/${descriptor}`) ?? repo.root;
  fs.closeSync(descriptor);
  const move = (path: string): string =>
    path.startsWith(`${repo.root}/`) ? root + path.slice(repo.root.length) : path;
  return { ...repo, root, gitDir: move(repo.gitDir), commonDir: move(repo.commonDir) };
}

/** With a full disk it waits for space, still holding the lock, since giving up would lose the patch. */
async function takeEvidence(job: Job, site: Site): Promise<Survey | undefined> {
  for (;;) {
    try {
      const { found, changed } = await measure(job.record, site);
      job.changed ||= changed || movedRefs(job.record);
      return found;
    } catch (error) {
      if (asFailure(error).code !== "disk_full" || job.stop.signal.aborted) return giveUpMeasuring(job.record, error);
      setActivity(job, `Waiting for free disk space in ${statePath()} to store the evidence`);
      await sleep(500);
    }
  }
}

/** A worktree shares its refs with the checkout, and an editor's background fetch must not hide a denial. */
function movedRefs({ run: { commits, denials }, worktree }: RunRecord): boolean {
  const counts = (ref: string): boolean => (worktree ? ref === "HEAD" : !(denials && ref.startsWith("refs/remotes/")));
  return commits !== null && (commits.createdCount > 0 || commits.refsChanged.some(({ ref }) => counts(ref)));
}
