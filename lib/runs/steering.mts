// A steering message is a file in the run's inbox, so any server can leave one. The inbox closes in one step that fails
// while it holds a message, so each message is either refused, seen through by a turn, or named in a warning.

import { nameArgument } from "../basics/advice.mts";
import { oneLine } from "../basics/budget.mts";
import { attempt, invalid, refuse, succeeds } from "../basics/errors.mts";
import { exists, listFolder, makeFolder, readWhole, removeAll, rename, writeWhole } from "../basics/files.mts";
import { fs, join } from "../basics/runtime.mts";
import { isLive, type RunRecord, runPath, warn } from "./record.mts";

const LONGEST_STEERING = 100_000;

export const inboxOf = ({ run }: RunRecord): string => runPath(run.runId, "inbox");
export const hasMessages = (record: RunRecord): boolean => listFolder(inboxOf(record)).length > 0;

export function postMessage(record: RunRecord, message: string): void {
  const { runId, backend } = record.run;
  if (Buffer.byteLength(message) > LONGEST_STEERING)
    invalid(`message is over ${LONGEST_STEERING} bytes. Put the material in a file and name that.`);
  const name = `${process.hrtime.bigint()}`.padStart(24, "0");
  const draft = runPath(runId, `message-${name}`);
  if (isLive(record)) {
    writeWhole(draft, message);
    if (succeeds(() => rename(draft, join(inboxOf(record), name)))) return;
    removeAll(draft);
    if (!record.resumable || !record.run.sessionId)
      refuse(
        "unsupported",
        `${backend} has no session in which to take a message. Cancel the run, or wait and start another.`,
      );
  }
  invalid(
    `Run ${runId} has finished its work, so the message was not given. Follow it up with ${nameArgument("continueRunId")}.`,
  );
}

const takenOf = ({ run }: RunRecord): string => runPath(run.runId, "taken");
const readMessage = (path: string): string => attempt(() => readWhole(path).toString()) ?? "";

/** The waiting messages, oldest first. Each stays on disk until `forgetTaken`. */
export function takeFromInbox(record: RunRecord): string[] {
  return listFolder(inboxOf(record))
    .sort()
    .map((name) => {
      makeFolder(takenOf(record));
      rename(join(inboxOf(record), name), join(takenOf(record), name));
      return readMessage(join(takenOf(record), name));
    });
}

/** For when a turn has ended well. */
export function forgetTaken(record: RunRecord): void {
  if (exists(takenOf(record))) removeAll(takenOf(record));
}

/** False if a message is waiting, which then needs a turn. */
export const closeInbox = (record: RunRecord): boolean =>
  !exists(inboxOf(record)) || succeeds(() => fs.rmdirSync(inboxOf(record))) || !hasMessages(record);

/** Closes the inbox of a run that can take no more, and names the messages that no turn saw through. */
export function abandonMessages(record: RunRecord): void {
  const closed = runPath(record.run.runId, "not-taken");
  if (fs.existsSync(inboxOf(record))) attempt(() => rename(inboxOf(record), closed));
  const fates = { [takenOf(record)]: "had finished with", [closed]: "could be given" };
  for (const [folder, fate] of Object.entries(fates).filter(([path]) => fs.existsSync(path))) {
    const texts = listFolder(folder)
      .sort()
      .map((name) => oneLine(readMessage(join(folder, name)), 600));
    for (const text of texts) warn(record, `The worker ended before it ${fate} this message: ${text}`);
    attempt(() => removeAll(folder));
  }
}
