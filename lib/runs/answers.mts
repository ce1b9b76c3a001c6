// A question is a file in its run's folder, so any server or terminal that follows the run can put it to the person.
// It is answered by renaming that file: the first answer wins, and a late one finds nothing to rename.

import { attempt, codeOf, diagnose, succeeds } from "../basics/errors.mts";
import { exists, listFolder, makeFolder, rename, writeWhole } from "../basics/files.mts";
import { crypto, fs } from "../basics/runtime.mts";
import { having, readStored, TEXT, type TypeOf } from "../basics/shapes.mts";
import { sleep } from "../basics/waits.mts";
import { isAlways, keepAlways, LEAVE, type Leave } from "../workers/permissions.mts";
import { RUN_ID, type RunRecord, runPath } from "./record.mts";

/** In the order shown: Enter alone picks a host's first choice. */
export const ANSWERS = ["deny", "once", "always"] as const;
export const ANSWERS_MEAN = '"always" allows exactly this in this repository from now on.';
const QUESTION_POLL_MS = 15;
/** A mask could hide a part of the command from the person. Results get `masked`, by the server that knows the secrets. */
const QUESTION = having({ heading: TEXT, leave: LEAVE, masked: TEXT, repository: TEXT });

/** "declined" is a host's reply without an answer. It may be the person's word, or mean that nobody is there. */
export type Answer = (typeof ANSWERS)[number] | "declined";
/** `key` is the run's id and a random one, joined by a dot. No result holds it. */
export type Question = TypeOf<typeof QUESTION> & { key: string };
/** A way to reach the person. `ask` hears of an open question again and again, and may end the wait by giving true. */
export type Asker = { name: string; ask(question: Question): boolean };

export const questionsPath = (runId: string, ...names: string[]): string => runPath(runId, "questions", ...names);
const questionPath = (key: string, state = "open"): string => questionsPath(key.split(".")[0], `${key}.${state}`);
/** The questions that this server's host has declined, and that a terminal may still answer. */
const leftToTerminal = new Set<string>();

export const nameAsker = (place: "host" | "terminal"): string => `${place}-${process.pid}`;

/** Where the person can be asked: the processes that have followed the run and still live, if only between two calls. */
export function listPlaces(runId: string, firstAsker = ""): string[] {
  return [firstAsker, ...listFolder(questionsPath(runId))].flatMap((name) => {
    const [, place, pid] = /^(host|terminal)-([1-9]\d*)$/.exec(name) ?? [];
    return place && succeeds(() => process.kill(Number(pid), 0)) ? place : [];
  });
}

function readQuestion(key: string): Question | undefined {
  return attempt(() => ({ ...readStored(questionPath(key), QUESTION), key }));
}

function readOpenQuestion(runId: string): Question | undefined {
  const name = listFolder(questionsPath(runId)).find((each) => each.endsWith(".open"));
  return name === undefined ? undefined : readQuestion(name.slice(0, -".open".length));
}

/** The open question as a result may show it. */
export function findQuestion(runId: string): Leave | undefined {
  const question = readOpenQuestion(runId);
  return question && { ...question.leave, text: question.masked };
}

/** Makes it known that `asker` follows these runs, and hands it their open questions. Says whether to stop waiting. */
export const offerQuestions = (live: RunRecord[], asker?: Asker): boolean =>
  asker !== undefined && live.map(({ run }) => offerQuestion(run.runId, asker)).includes(true);

function offerQuestion(runId: string, asker: Asker): boolean {
  const mark = questionsPath(runId, asker.name);
  if (!exists(mark)) attempt(() => writeInQuestions(runId, mark, ""));
  const question = readOpenQuestion(runId);
  if (question && leftToTerminal.has(question.key)) answerQuestion(question.key, "declined"); // It may have closed.
  if (!question || leftToTerminal.has(question.key) || isAlways(question.repository, question.leave)) return false;
  return asker.ask(question);
}

function writeInQuestions(runId: string, path: string, text: string): void {
  makeFolder(questionsPath(runId));
  writeWhole(path, text);
}

/** A key that names no open question is ignored. */
export function answerQuestion(key: string, answer: Answer): void {
  const [, runId = ""] = /^(.*)\.[\w-]+$/.exec(key) ?? [];
  const question = RUN_ID.test(runId) && readQuestion(key);
  if (!question) return;
  if (answer === "declined" && listPlaces(runId).includes("terminal")) return void leftToTerminal.add(key);
  try {
    rename(questionPath(key), questionPath(key, answer));
    if (answer === "always") keepAlways(question.repository, question.leave);
  } catch (error) {
    if (codeOf(error) !== "ENOENT") diagnose("storing an answer", error);
  }
}

export async function untilClosed(key: string): Promise<void> {
  while (exists(questionPath(key))) await sleep(QUESTION_POLL_MS);
}

/** Leaves a question open until it is answered, or `isOver` says so. */
export async function putQuestion(
  runId: string,
  question: TypeOf<typeof QUESTION>,
  isOver: () => boolean,
): Promise<Answer | undefined> {
  const key = `${runId}.${crypto().randomUUID()}`;
  writeInQuestions(runId, questionPath(key), JSON.stringify(question));
  while (exists(questionPath(key)) && !isOver()) await sleep(QUESTION_POLL_MS);
  const remove = (state: string): boolean => succeeds(() => fs.unlinkSync(questionPath(key, state)));
  return remove("open") ? undefined : [...ANSWERS, "declined" as const].find(remove);
}
