// A steering message is a file in the run's inbox, so any server can leave one. The inbox closes in one step that fails
// while it holds a message, so each message is either refused, given to the worker, or named in a warning.

import { nameArgument } from "../basics/advice.mts";
import { oneLine } from "../basics/budget.mts";
import { attempt, invalid, refuse, succeeds } from "../basics/errors.mts";
import { listFolder, readWhole, removeAll, rename, writeWhole } from "../basics/files.mts";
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

/** Empties a folder of messages, oldest first. */
export function drainMessages(folder: string): string[] {
  return listFolder(folder)
    .sort()
    .map((name) => {
      const message = attempt(() => readWhole(join(folder, name)).toString()) ?? "";
      removeAll(join(folder, name));
      return message;
    });
}

/** Closes the inbox of a run that can take no more. */
export function abandonInbox(record: RunRecord): void {
  const closed = runPath(record.run.runId, "undelivered");
  if (!fs.existsSync(inboxOf(record)) || !succeeds(() => rename(inboxOf(record), closed))) return;
  for (const message of attempt(() => drainMessages(closed)) ?? [])
    warn(record, `The worker ended before it could be given this message: ${oneLine(message)}`);
  attempt(() => removeAll(closed));
}
