// A question is answered only by a line typed on the terminal after the question was shown, never by a pipe.

import type { Readable } from "node:stream";
import { attempt } from "../basics/errors.mts";
import { fs, require, WINDOWS } from "../basics/runtime.mts";
import { isInsideWorker } from "../process-tree/process-table.mts";
import { helperCommand } from "../process-tree/programs.mts";
import { capture } from "../process-tree/spawning.mts";
import {
  ANSWERS_MEAN,
  type Answer,
  type Asker,
  answerQuestion,
  nameAsker,
  type Question,
  untilClosed,
} from "../runs/answers.mts";
import { showPlainly } from "../workers/permissions.mts";
import { paint } from "./output.mts";

/** Enter alone says no. */
const TYPED_ANSWERS: [RegExp, Answer][] = [
  [/^(d|deny|n|no|)$/, "deny"],
  [/^(o|once|y|yes)$/, "once"],
  [/^(a|always)$/, "always"],
];
const PROMPT = "[d]eny, [o]nce or [a]lways? ";
export let prompting = false;

/** Undefined where nobody could see or answer a question. A task from stdin leaves the keyboard free. */
export async function terminalAsker(words: string[]): Promise<Asker | undefined> {
  const hasKeyboard = process.stderr.isTTY && (words.includes("-") || process.stdin.isTTY);
  if (!hasKeyboard || isInsideWorker() || (await isInBackground())) return undefined;
  const ask = (question: Question): boolean => {
    if (!prompting) void prompt(question);
    return false;
  };
  return { name: nameAsker("terminal"), ask };
}

/** The system would stop a background job, and its run with it, for reading the keyboard. */
async function isInBackground(): Promise<boolean> {
  if (WINDOWS) return false;
  const state = helperCommand("ps", ["-o", "stat=", "-p", `${process.pid}`]).then(capture);
  return state.then(
    ({ exitCode, stdout }) => exitCode === 0 && !stdout.includes("+"),
    () => false,
  );
}

/** What was typed before a question, perhaps for an earlier one, is thrown away. */
function openKeyboard(): Readable {
  const { O_RDONLY, O_NONBLOCK } = fs.constants;
  const descriptor = WINDOWS ? fs.openSync("\\\\.\\CONIN$", "r+") : fs.openSync("/dev/tty", O_RDONLY | O_NONBLOCK);
  const keyboard = new (require("node:tty").ReadStream)(descriptor).on("error", () => {});
  if (WINDOWS) return keyboard;
  keyboard.setRawMode(true); // Or a line that is not finished could not be read.
  while (attempt(() => fs.readSync(descriptor, Buffer.alloc(4096))));
  return keyboard.setRawMode(false);
}

async function prompt({ key, heading, leave }: Question): Promise<void> {
  const keyboard = attempt(openKeyboard);
  if (!keyboard) return answerQuestion(key, "deny");
  prompting = true;
  const text = paint("bold", showPlainly(leave.text), process.stderr);
  process.stderr.write(`\n${heading}:\n\n  ${text}\n\n${ANSWERS_MEAN}\n`);
  const answer = await Promise.race([readAnswer(keyboard).catch(() => "deny" as const), untilClosed(key)]);
  if (answer) answerQuestion(key, answer);
  process.stderr.write(answer ? "\n" : "(no longer asked)\n\n");
  keyboard.destroy();
  prompting = false;
}

/** The end of input, as by Ctrl-D, says no. */
async function readAnswer(keyboard: Readable): Promise<Answer> {
  process.stderr.write(PROMPT);
  for await (const line of require("node:readline").createInterface({ input: keyboard })) {
    const found = TYPED_ANSWERS.find(([pattern]) => pattern.test(line.trim().toLowerCase()));
    if (found) return found[1];
    process.stderr.write(PROMPT);
  }
  return "deny";
}
