// Every run is concluded once: by its server, else by that server's watchdog, else by whoever finds both dead.
// A lock passes on from a dead owner only after that.

import {
  acquire,
  describeSelf,
  type Liveness,
  type Lock,
  livenessOf,
  type Owner,
  type Ticket,
} from "../../workspace-lock.mts";
import { RESULT_BYTES } from "../basics/budget.mts";
import { asFailure, attempt, Failure, messageOf } from "../basics/errors.mts";
import { exists, isOlder, removeAll, statePath } from "../basics/files.mts";
import { basename, DAY_MS, fs, join, NAME } from "../basics/runtime.mts";
import { readStored } from "../basics/shapes.mts";
import { aFew, digest } from "../basics/values.mts";
import { abortable, NEVER, sleep } from "../basics/waits.mts";
import { type Git, patient } from "../git/calls.mts";
import { withSpare } from "../git/copy-repository.mts";
import {
  becomeOwner,
  isOurOwner,
  listOwnerFolders,
  notesOf,
  readOwner,
  removeOwner,
  takeOverFrom,
  WITNESS_IN_WATCHDOG,
} from "../process-tree/owners.mts";
import { endTree, type Remains, TREE } from "../process-tree/teardown.mts";
import { loadConfig, READ_ONLY } from "../workers/configuration.mts";
import { questionsPath } from "./answers.mts";
import { hasCopy } from "./copies.mts";
import { settleCopy } from "./copy-ending.mts";
import { baselineOf, giveUpMeasuring, measure } from "./evidence.mts";
import { describeHolder, stateLock } from "./locks.mts";
import { noteCut, tailOf } from "./logs.mts";
import { fail, isLive, RUN_ID, type RunRecord, readRecord, runPath, saveRecord, warn } from "./record.mts";
import { abandonMessages } from "./steering.mts";

export const INTERRUPTED = new Failure(
  "interrupted",
  "The server stopped before the run ended. Its edits so far are kept.",
);
export const STOPS = ["timed_out", "cancelled", "interrupted"] as const;

/** Gives a run its final status. `changed` says whether its own workers changed anything. */
export async function conclude(record: RunRecord, changed: boolean): Promise<void> {
  const { run, copy } = record;
  if (copy)
    await settleCopy(record, copy).catch((error) => warn(record, `The copy is left as it is: ${messageOf(error)}`));
  abandonMessages(record);
  if (record.answerIsStdout) run.answer = tailOf(record, "stdout", 2 * RESULT_BYTES).text;
  const stderr = tailOf(record, "stderr", 2000);
  run.stderrTail = stderr.text;
  noteCut(record, "stderrTail", stderr.cut);
  if (record.phase === "queued") run.error += ` No worker had started: ${record.activity?.text}.`;
  if (run.code) run.status = STOPS.find((status) => status === run.code) ?? "failed";
  else run.status = changed || run.mode === READ_ONLY ? "succeeded" : "no_changes";
  record.phase = "ended";
  record.endedAt = Date.now();
  record.activity = undefined;
}

/** The baseline stays if a copy is compared with it, or if it is all that is left of the user's earlier files. */
export function saveFinalRecord(record: RunRecord): void {
  const { run, owner, repo } = record;
  saveRecord(record);
  if (!repo || (run.changes && !hasCopy(record))) attempt(() => removeAll(runPath(run.runId, "baseline")));
  attempt(() => removeAll(runPath(run.runId, "previews")));
  attempt(() => removeAll(questionsPath(run.runId)));
  attempt(() => fs.unlinkSync(statePath("owners", basename(owner.folder), `run-${run.runId}`)));
}

export function noteSurvivors(record: RunRecord, { survivors, suspects = [] }: Remains): void {
  if (survivors.length + suspects.length > 0) record.run.treeTerminated = false;
  if (survivors.length > 0) {
    warn(record, `Could not confirm the end of process ${survivors.join(", ")}. The lock is held until it is gone.`);
  }
  if (suspects.length > 0) {
    const what = "These processes began during the run and may be its leftovers, or yours, so they still run";
    warn(record, `${what}: ${aFew(suspects)}. What they write from now on is not in the patch.`);
  }
}

async function finishOrphan(runId: string, remains: Remains, late: boolean): Promise<void> {
  if (RUN_ID.test(runId) && !exists(runPath(runId, "record.json"))) removeAll(runPath(runId)); // It never began.
  const record = attempt(() => readRecord(runId));
  if (!record || !isLive(record)) return;
  attempt(loadConfig); // Only to learn which secrets to mask.
  fail(record, INTERRUPTED);
  noteSurvivors(record, remains);
  if (record.repo) await measureOrphan(record, patient(record.repo, AbortSignal.abort()), late);
  await conclude(record, true);
  saveFinalRecord(record);
}

async function measureOrphan(record: RunRecord, repo: Git, late: boolean): Promise<void> {
  if (late) record.late = true;
  if (late) warn(record, "The evidence was taken some time after the server died, so it may include other edits.");
  try {
    await measure(record, { repo: record.copy ? withSpare(repo) : repo, baseline: baselineOf(record.run.runId) });
  } catch (error) {
    if (asFailure(error).code === "disk_full") throw error; // Left unfinished, for a later try.
    await giveUpMeasuring(record, error);
  }
}

/** Ends the trees that a dead owner noted, and returns what survives. Those of an earlier boot are gone. */
async function endTreesOf(folder: string, late: boolean): Promise<Remains> {
  if (readOwner(folder)?.boot !== describeSelf("").boot) return { survivors: [] };
  const notes = notesOf(folder, "tree").map((marker) => join(folder, `tree-${marker}`));
  const trees = notes.flatMap((note) => attempt(() => readStored(note, TREE)) ?? []);
  // A note outside this state folder could be anyone's, so its leader is not believed: only its marker counts.
  const doubt = isOurOwner(folder) ? {} : { pid: NaN, known: [], folder: undefined };
  // By now, a person may have gone to work in an isolated copy.
  const shared = late ? { isolated: false } : {};
  const endings = await Promise.all(trees.map((tree) => endTree({ ...tree, ...doubt, ...shared, groups: [] })));
  const suspects = endings.flatMap((ending) => ending.suspects ?? []);
  return { survivors: endings.flatMap(({ survivors }) => survivors), suspects };
}

/** Cleans up after a dead owner, and says whether nothing of it runs any more. `known` are runs known to be its. */
export async function recoverOwner({ folder }: Owner, signal: AbortSignal, known: string[] = []): Promise<boolean> {
  const noted = readOwner(folder);
  // Tickets and records are not trusted to say who is dead.
  if (noted && livenessOf(noted) !== "dead") return false;
  const remains = await endTreesOf(folder, true);
  const ended = remains.survivors.length === 0;
  const ours = isOurOwner(folder); // The runs of another state folder are left to the servers that use it.
  const runIds = ours ? [...known, ...notesOf(folder, "run")] : known;
  await withLock(stateLock(`finish-${digest(folder)}`), { label: "recovery", signal }, async () => {
    for (const runId of runIds) await finishOrphan(runId, remains, true);
    if (ours && ended) removeOwner(folder);
  });
  return ended;
}

/** The watchdog's work. It inherited the witness, so it is the owner now, and needs no lock. */
export async function watchOver(name: string): Promise<void> {
  await new Promise((resolve) => process.stdin.on("error", resolve).on("end", resolve).resume());
  const owner = readOwner(statePath("owners", basename(name)));
  if (!owner) return;
  takeOverFrom(owner);
  let remains = await endTreesOf(owner.folder, false);
  for (const runId of notesOf(owner.folder, "run")) await finishOrphan(runId, remains, false);
  while (remains.survivors.length > 0) remains = await sleep(1000).then(() => endTreesOf(owner.folder, true));
  removeOwner(owner.folder, WITNESS_IN_WATCHDOG);
}

export async function recoverDeadOwners(): Promise<void> {
  for (const folder of listOwnerFolders()) {
    const owner = readOwner(folder);
    if (owner && livenessOf(owner) === "dead") await recoverOwner(owner, NEVER);
    if (!exists(join(folder, "owner.json")) && isOlder(folder, DAY_MS)) removeAll(folder); // Killed while making it.
  }
}

/** `tell` hears who holds the lock, for as long as there is a wait. */
type Claim = { label: string; signal: AbortSignal; tell?: (holder: string) => void };

export async function takeLock(lock: Lock, { label, signal, tell }: Claim): Promise<() => void> {
  const owner = await becomeOwner();
  const recover = (dead: Owner): Promise<boolean> => abortable(recoverOwner(dead, signal), signal);
  const onWait = (ticket: Ticket, liveness: Liveness): void =>
    tell?.(describeHolder(ticket) + (liveness === "unknown" ? `; if that is gone for good, run "${NAME} unlock"` : ""));
  return acquire(lock, { owner, label, signal, recover, onWait });
}

export async function withLock<T>(lock: Lock, claim: Claim, work: () => Promise<T>): Promise<T> {
  const release = await takeLock(lock, claim);
  return work().finally(release);
}
