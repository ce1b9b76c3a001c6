// Baseline, worker, evidence, check, and again for each repair. Evidence is taken however the worker ends, and what
// a setup or check writes is never the worker's.

import { nameSwitch } from "../basics/advice.mts";
import { asFailure, attempt, refuse } from "../basics/errors.mts";
import { realPath, statePath } from "../basics/files.mts";
import { fs } from "../basics/runtime.mts";
import { aFew, plural } from "../basics/values.mts";
import { sleep, together } from "../basics/waits.mts";
import { loadBaseline, saveBaseline } from "../git/baseline.mts";
import { type Git, patient, type Repo, repin } from "../git/calls.mts";
import { aFewPaths } from "../git/checkout-files.mts";
import { listRefs } from "../git/commits.mts";
import { type Survey, survey, surveyClosely } from "../git/status.mts";
import { READ_ONLY, uses } from "../workers/configuration.mts";
import type { Turn } from "../workers/invocation.mts";
import { repairTask, runCheck } from "./checks.mts";
import { noteLatestRun } from "./copies.mts";
import { prepareCopy } from "./copy-making.mts";
import { intoCopy } from "./copy-paths.mts";
import { beginEvidence, giveUpMeasuring, measure, type Site } from "./evidence.mts";
import { type Job, saveJob, setActivity } from "./job.mts";
import type { Order } from "./order.mts";
import { fail, type RunRecord, runPath, warn, withoutLimits } from "./record.mts";
import { absorbCheck, noteCheckedFiles } from "./side-effects.mts";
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
  const { run, copy } = record;
  // Whatever held the lock until now may have changed Git's configuration.
  const checkout = await repin({ ...order.checkout, signal: stop.signal });
  const made = copy && (await prepareCopy(job, copy, checkout));
  const repo = made?.repo ?? checkout;
  const [found, refs] = await together(made?.found ?? surveyInPlace(order, checkout), listRefs(repo));
  const saving = made?.carried?.start
    ? loadBaseline(runPath(run.runId))
    : saveBaseline(repo, found, runPath(run.runId));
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

/** One worker and its evidence. Returns the survey that followed it, unless Git could not give one. */
async function takeTurn(job: Job, site: Site, turn: Turn): Promise<Survey | undefined> {
  const { record, stop } = job;
  const launch = await prepareLaunch(job, { ...turn, task: intoCopy(job, turn.task) }, site.repo.root);
  if (record.copy) noteLatestRun(record.copy, record.run.runId);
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

/** An editor's background fetch must not hide a denial. */
function movedRefs({ run: { commits, denials } }: RunRecord): boolean {
  const counts = (ref: string): boolean => !(denials && ref.startsWith("refs/remotes/"));
  return commits !== null && (commits.createdCount > 0 || commits.refsChanged.some(({ ref }) => counts(ref)));
}
