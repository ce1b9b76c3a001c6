// A log is masked before it is stored, can be read while it grows, and keeps both ends of a stream that is too long.

import { attempt, codeOf } from "../basics/errors.mts";
import { readRange } from "../basics/files.mts";
import { freeChunks } from "../basics/memory.mts";
import { basename, fs, MIB } from "../basics/runtime.mts";
import { maskBytes, maskStream, type Sink } from "../basics/secrets.mts";
import { type RunRecord, runPath, warn } from "./record.mts";

const LONGEST_LOG = 16 * MIB;
const HALF_A_LOG = LONGEST_LOG / 2 - 100;
/** Once the log is full, its end goes round in `ring`, whose oldest byte is at `cursor`, and is stored now and then. */
export type Log = { path: string; size: number; ring?: Buffer; cursor: number; settledAt?: number };

export function appendToLog(log: Log, bytes: Buffer): void {
  if (log.size + bytes.length > LONGEST_LOG) log.ring ??= readRange(log.path, -HALF_A_LOG).bytes;
  if (log.ring) {
    bytes.copy(log.ring, 0, bytes.copy(log.ring, log.cursor));
    log.cursor = (log.cursor + bytes.length) % HALF_A_LOG;
  } else {
    fs.appendFileSync(log.path, bytes, { mode: 0o600 });
  }
  log.size += bytes.length;
  if (Date.now() - (log.settledAt ?? 0) > 2000) settleLog(log);
  if (log.size % (2 * MIB) < bytes.length) freeChunks();
}

function settleLog(log: Log): void {
  const { path, size, ring, cursor } = log;
  if (!ring) return;
  const cut = `\n[log cut here: ${size - 2 * HALF_A_LOG} bytes left out]\n`;
  log.settledAt = Date.now();
  fs.truncateSync(path, HALF_A_LOG);
  for (const part of [cut, ring.subarray(cursor), ring.subarray(0, cursor)]) fs.appendFileSync(path, part);
}

/** One stream's way into a log. A log that cannot be written costs a warning, not the run. */
export function logSink(record: RunRecord, log: Log, onOutput = (_masked: Buffer): void => {}, hide = maskBytes): Sink {
  const guarded = (write: () => void): void => {
    try {
      write();
    } catch (error) {
      warn(record, `The ${basename(log.path)} log is incomplete (${codeOf(error)}).`);
    }
  };
  const masking = maskStream((bytes) => {
    guarded(() => appendToLog(log, bytes));
    onOutput(bytes);
  }, hide);
  const flush = (): void => {
    masking.flush();
    guarded(() => settleLog(log));
  };
  return { write: masking.write, flush };
}

/** The last `bytes` of a log, less a character that the cut splits. */
export function tailOf({ run }: RunRecord, name: string, bytes: number): { text: string; cut: boolean } {
  const path = runPath(run.runId, name);
  const found = bytes > 0 && fs.existsSync(path) && attempt(() => readRange(path, -bytes));
  if (!found) return { text: "", cut: false };
  return { text: found.bytes.toString().replace(/^\ufffd{1,3}/, ""), cut: found.size > bytes };
}

export function noteCut({ run }: RunRecord, field: string, isCut: boolean): void {
  run.truncated = [...run.truncated.filter((each) => each !== field), ...(isCut ? [field] : [])];
}
