// One baseline; then worker and check, and again for each repair. Evidence is taken after each of them, however it ends,
// so what passed the check is what the run holds.

import { nameSwitch } from "../basics/advice.mts";
import { asFailure, attempt, refuse } from "../basics/errors.mts";
import { realPath, statePath } from "../basics/files.mts";
import { fs } from "../basics/runtime.mts";
import { aFew, plural } from "../basics/values.mts";
import { sleep } from "../basics/waits.mts";
import { patient, type Repo, repin, withoutLimits } from "../git/calls.mts";
import { aFewPaths } from "../git/checkout-files.mts";
import { withSpare } from "../git/copy-repository.mts";
import type { Survey } from "../git/status.mts";
import { READ_ONLY } from "../workers/configuration.mts";
import type { Turn } from "../workers/invocation.mts";
import { briefWorker } from "./briefing.mts";
import { repairTask, runCheck } from "./checks.mts";
import { noteLatestRun } from "./copies.mts";
import { prepareCopy } from "./copy-making.mts";
import { intoCopy } from "./copy-paths.mts";
import { beginEvidence, giveUpMeasuring, measure, type Site } from "./evidence.mts";
import { type Job, saveJob, setActivity, titleOf } from "./job.mts";
import { fail, type RunRecord, warn } from "./record.mts";
import { closeInbox } from "./steering.mts";
import { canTakeTurn, nextTurn, prepareLaunch, runWorker } from "./turns.mts";

export async function runRounds(job: Job): Promise<void> {
  const { record, order, stop } = job;
  const site = await prepareSite(job);
  record.title = titleOf(order.turn.task); // The baseline has shown more secrets to mask.
  let turn = await briefWorker(job, site);
  for (let round = 1, repairs = order.request.repairs ?? 0; ; round++) {
    await takeTurn(job, site, turn);
    if (record.run.code) return;
    const { root } = site.repo;
    const check = order.check && (await runCheck(job, order.check, root, round).finally(() => takeEvidence(job, site)));
    if (record.run.code) return;
    const failed = check && !check.passed;
    if (failed && repairs > 0 && !canTakeTurn(job)) warn(record, "With no session, no repair was tried.");
    const repairing = failed && canTakeTurn(job) && repairs-- > 0;
    // A steering message that came meanwhile gets a turn too, which costs no repair.
    const isLast = !repairing && closeInbox(record);
    if (isLast && !failed) return;
    stop.signal.throwIfAborted();
    if (isLast) refuse("check_failed", `The check failed after ${plural(round, "round")}. See its output.`);
    if (!failed) record.run.check = undefined; // What it passed is about to change.
    turn = nextTurn(job, repairing ? repairTask(check) : "");
  }
}

async function prepareSite(job: Job): Promise<Site> {
  const { record, order, stop } = job;
  // Whatever held the lock until now may have changed Git's configuration.
  const checkout = await repin({ ...order.checkout, signal: stop.signal });
  if (record.copy) return beginEvidence(record, await prepareCopy(job, record.copy, checkout));
  const mayBeDirty = order.turn.mode === READ_ONLY || order.request.allowDirty;
  return beginEvidence(record, { repo: checkout, admit: mayBeDirty ? undefined : refuseDirty });
}

function refuseDirty({ listed }: Survey): void {
  if (listed.size === 0) return;
  const remedy = `Pass ${nameSwitch("allowDirty")} to work on top of them, or ${nameSwitch("isolate")} to work in a copy.`;
  refuse("dirty_workspace", `The checkout has uncommitted changes (${aFewPaths(listed.keys())}). ${remedy}`);
}

/** One worker and its evidence. */
async function takeTurn(job: Job, site: Site, turn: Turn): Promise<void> {
  const { record, stop } = job;
  const launch = await prepareLaunch(job, { ...turn, task: intoCopy(job, turn.task) }, site.repo.root);
  if (record.copy && record.phase !== "working") noteLatestRun(record.copy, record.run.runId);
  record.repo = withoutLimits(site.repo);
  record.phase = "working";
  setActivity(job, `Started ${turn.backend}`);
  saveJob(job);
  const work = (): Promise<void> => runWorker(job, launch).catch((error) => fail(record, error));
  site.repo = patient(await followRenames(record.repo, work), stop.signal);
  await takeEvidence(job, site);
  const { denials, mode, code } = record.run;
  if (denials && !code && !job.changed && mode !== READ_ONLY) {
    refuse("denied", `The worker changed nothing, and was denied: ${aFew(denials)}`);
  }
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
async function takeEvidence(job: Job, site: Site): Promise<void> {
  const { record } = job;
  setActivity(job, "Taking the evidence");
  if (record.copy) site.repo = withSpare(site.repo);
  for (;;) {
    try {
      const changed = (await measure(record, site)) || movedRefs(record);
      job.changed = changed && (!record.checking || job.changed);
      record.checking = undefined;
      return;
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
