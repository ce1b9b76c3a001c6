// A run is a private folder, found only by its whole id. Its record is versioned, replaced whole and checked when
// it is read, so a damaged one harms no other run.

import { nameTool } from "../basics/advice.mts";
import { type Cutters, cutText, fit, keepEnd, oneLine, RESULT_BYTES } from "../basics/budget.mts";
import { asFailure, refuse } from "../basics/errors.mts";
import { keepFailures } from "../basics/failures.mts";
import { listFolder, statePath, writeWhole } from "../basics/files.mts";
import { fs, MIB } from "../basics/runtime.mts";
import {
  BOOLEAN,
  having,
  mapOf,
  NUMBER,
  oneOf,
  orNull,
  readStored,
  type Shape,
  TEXT,
  TEXTS,
  type TypeOf,
  WORDS,
} from "../basics/shapes.mts";
import type { Data } from "../basics/values.mts";
import { type Git, REPO } from "../git/calls.mts";
import { describePaths, type Path } from "../git/checkout-files.mts";
import { COMMITS } from "../git/commits.mts";
import { SUMMARY } from "../git/patch.mts";
import { SNAPSHOT } from "../git/status.mts";
import type { Store } from "../git/store.mts";
import { CONTAINMENT } from "../process-tree/leaders.mts";
import { listOwnerFolders, notesOf, OWNER } from "../process-tree/owners.mts";
import { PLAIN_VALUE } from "../workers/invocation.mts";
import { migrateRecord, RECORD_FORMAT } from "./migration.mts";

/** The time, so that ids sort, then a tag of the checkout, so that its runs are listed without opening the others. */
export const RUN_ID = /^[0-9a-z]{8,9}-[0-9a-f]{10}$/;
const ID: Shape<string> = { type: "string", pattern: RUN_ID.source };
const TIME: Shape<number> = { type: "number", minimum: 0, maximum: 8.64e15 };
export const CHECK = having({
  passed: BOOLEAN,
  command: TEXT,
  exitCode: orNull(NUMBER),
  outputTail: TEXT,
  rounds: NUMBER,
});
/** Stored cut to about the size of a result. The whole of each long part is in a file beside the record. */
const RUN = having(
  {
    runId: ID,
    status: oneOf("queued", "running", "succeeded", "no_changes", "failed", "timed_out", "cancelled", "interrupted"),
    backend: TEXT,
    mode: TEXT,
    exitCode: orNull(NUMBER),
    answer: TEXT,
    stderrTail: TEXT,
    changes: orNull(SUMMARY),
    commits: orNull(COMMITS),
    gitBefore: orNull(SNAPSHOT),
    git: orNull(SNAPSHOT),
    containment: CONTAINMENT,
    treeTerminated: BOOLEAN,
    strayProcesses: NUMBER,
    warnings: TEXTS,
    truncated: TEXTS,
  },
  { code: TEXT, error: TEXT, signal: TEXT, sessionId: PLAIN_VALUE, usage: mapOf(NUMBER), denials: TEXTS, check: CHECK },
);
/** An isolated run's copy is named after the first run in it. */
const COPY = having({ name: ID, root: WORDS });
const RECORD = having(
  {
    format: { ...NUMBER, minimum: RECORD_FORMAT, maximum: RECORD_FORMAT },
    /** From "working" on, a baseline is on disk and a worker may have started. */
    phase: oneOf("queued", "preparing", "working", "ended"),
    run: RUN,
    state: oneOf("applied", "partial", "unapplied", "undone", "discarded"),
    title: TEXT,
    createdAt: TIME,
    owner: OWNER,
    workspacePath: WORDS,
    checkout: REPO,
    resumable: BOOLEAN,
  },
  {
    endedAt: TIME,
    /** The last apply, undo or discard. A run's time to expire counts from it. */
    decidedAt: TIME,
    /** It has been wholly applied or discarded, whatever became of it after that. */
    settled: BOOLEAN,
    activity: having({ text: TEXT, at: TIME }),
    model: PLAIN_VALUE,
    effort: PLAIN_VALUE,
    /** The other arguments that a follow-up keeps. */
    settings: having({}, { check: BOOLEAN, checkCommand: TEXT, repairs: NUMBER, mcpServers: TEXTS, detach: BOOLEAN }),
    /** The earlier run in the same copy whose changes this one's include. */
    includes: ID,
    /** The run that this one follows up. */
    continues: ID,
    copy: COPY,
    /** The commit that its copy starts from, if that is not the checkout as it is. */
    base: TEXT,
    /** The commit at which its copy was made again, for the changes of the run that it includes. */
    rebuiltAt: TEXT,
    /** The branches and stash of its copy that hold work of its own which is not in HEAD, and so not in the changes. */
    aside: TEXTS,
    /** Where the copy's refs stood at the run's end. */
    tips: TEXT,
    /** The paths with work that no run holds: in the copy when this run took it over, and beside it at the end. */
    unheld: TEXTS,
    /** Where the worker runs: the checkout, or the copy. It is set just before the first one starts. */
    repo: REPO,
    appliedTo: WORDS,
    answerIsStdout: BOOLEAN,
    /** The evidence was taken long after the server died, so it may hold other people's work. */
    late: BOOLEAN,
    /** Whatever has changed since the last measuring is a check's. */
    checking: BOOLEAN,
  },
);
export type Copy = TypeOf<typeof COPY>;
export type Run = TypeOf<typeof RUN>;
export type RunRecord = TypeOf<typeof RECORD>;

export const isUnderWay = ({ status }: Data): boolean => status === "queued" || status === "running";
export const isLive = ({ phase }: RunRecord): boolean => phase !== "ended";
export const isOk = (record: RunRecord): boolean => isLive(record) || record.run.code === undefined;
/** Then a follow-up goes on from the checkout, and not from the run's changes. */
export const isInCheckout = ({ state, checkout, appliedTo = checkout.root }: RunRecord): boolean =>
  state === "applied" && appliedTo === checkout.root;
export const runPath = (runId: string, ...names: string[]): string => statePath("runs", runId, ...names);
export const rescuePath = (runId: string): string => runPath(runId, "rescued");
export const storeOf = ({ run }: RunRecord, repo: Git): Store => ({ repo, folder: runPath(run.runId) });
export const cuttersOf = ({ run, answerIsStdout }: RunRecord): Cutters => ({
  answer: answerIsStdout ? keepEnd : cutText,
  outputTail: run.check?.passed ? keepEnd : keepFailures,
});

const hex = (number: number, digits: number): string => Math.floor(number).toString(16).padStart(digits, "0");
const checksum = (text: string): number => Buffer.from(text).reduce((sum, byte) => (sum * 31 + byte) % 65521);
const tagOf = (root: string): string => `-${hex(checksum(root), 4)}`;
export const newRunId = (root: string): string =>
  Date.now().toString(36) + tagOf(root) + hex(Math.random() * 16 ** 6, 6);

export const timeOf = (runId: string): number => Number.parseInt(runId, 36);

/** Oldest first. A few may be another checkout's, whose tag is the same. */
export function listRunIds(root: string): string[] {
  const tag = tagOf(root);
  return listFolder(statePath("runs"))
    .filter((runId) => runId.includes(tag))
    .sort();
}

export const listLiveRuns = (): string[] => listOwnerFolders().flatMap((folder) => notesOf(folder, "run"));

export function readRecord(runId: string): RunRecord {
  const folder = RUN_ID.test(runId) && fs.lstatSync(runPath(runId), { throwIfNoEntry: false });
  const hint = `Give the whole id, as ${nameTool("workspace_status")} lists it. Finished runs are removed after 14 days.`;
  if (!folder) refuse("unknown_run", `There is no run "${oneLine(runId)}". ${hint}`);
  const record = folder.isDirectory()
    ? readStored(runPath(runId, "record.json"), RECORD, MIB, migrateRecord)
    : undefined;
  if (record?.run.runId === runId) return record;
  refuse("unreadable_run", `${runPath(runId)} is damaged: it is not that run's folder.`);
}

export function saveRecord(record: RunRecord): void {
  const run = fit(record.run, RESULT_BYTES + 2000, cuttersOf(record));
  writeWhole(runPath(run.runId, "record.json"), JSON.stringify({ ...record, run }));
}

/** Stores what an apply, undo or discard has done to a finished run. */
export function recordDecision(record: RunRecord, decided: Pick<RunRecord, "state" | "appliedTo" | "settled">): void {
  const isAllIn = decided.state === "applied" && !record.aside?.length;
  const news = { settled: record.settled || isAllIn, ...decided, decidedAt: Date.now() };
  saveRecord({ ...record, ...news });
  Object.assign(record, news);
}

export function warn({ run }: RunRecord, warning: string): void {
  if (!run.warnings.includes(warning)) run.warnings.push(warning);
}

/** A warning for each text whose list is not empty. */
export function warnOfPaths(record: RunRecord, lists: Record<string, Path[]>): void {
  for (const warning of describePaths(lists)) warn(record, warning);
}

/** The first cause wins. */
export function fail({ run }: RunRecord, cause: unknown): void {
  const { code, message } = asFailure(cause);
  if (run.code === undefined) [run.code, run.error] = [code, message];
}
