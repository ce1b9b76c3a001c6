// Pages join to the whole. Offsets count bytes, and a page never splits a character.

import { nameTool } from "../basics/advice.mts";
import { RESULT_BYTES, type Result, sizeOf } from "../basics/budget.mts";
import { attempt, invalid, refuse } from "../basics/errors.mts";
import { type Excerpt, exists, readRange } from "../basics/files.mts";
import { mask } from "../basics/secrets.mts";
import { oneOf, type TypeOf } from "../basics/shapes.mts";
import type { Dictionary } from "../basics/values.mts";
import { loadPatchIndex } from "../git/patch.mts";
import { isLive, type RunRecord, runPath } from "../runs/record.mts";

export const PART = oneOf("patch", "files", "answer", "actions", "stdout", "stderr", "check");
export type PartRequest = { runId: string; part: TypeOf<typeof PART>; path?: string; offset?: number };

/** Up to `length` bytes of a part. `exact` asks for the patch with nothing masked. */
export function readPart(record: RunRecord, request: PartRequest, length: number, exact = false): Excerpt {
  const { runId, part, path, offset = 0 } = request;
  const { changes, answer, error } = record.run;
  const isEvidence = part === "patch" || part === "files";
  if (path !== undefined && part !== "patch") invalid('path goes only with part "patch".');
  if (isEvidence && !changes && isLive(record))
    refuse("busy", `Run ${runId} has no ${part} yet. Call ${nameTool("wait_runs")}.`);
  if (isEvidence && !changes) refuse("unsupported", `Run ${runId} has no ${part}: ${error}`);
  const names: Dictionary = {
    patch: exact ? "patch" : "patch.masked",
    answer: record.answerIsStdout ? "stdout" : "answer",
  };
  const file = runPath(runId, names[part] ?? part);
  const { start, end } = path === undefined ? { start: 0, end: Infinity } : locateInPatch(record, path);
  if (!exists(file) && !(isEvidence && changes?.fileCount)) {
    const bytes = Buffer.from(part === "answer" ? mask(answer) : ""); // A live or interrupted run's answer so far.
    return { bytes: bytes.subarray(offset, offset + length), size: bytes.length };
  }
  const read = attempt(() => readRange(file, start + offset, Math.min(length, end - start - offset)));
  if (!read) refuse("unreadable_run", `${file} is missing, or is not a regular file.`);
  return { bytes: read.bytes, size: Math.min(read.size, end) - start };
}

function locateInPatch({ run }: RunRecord, path: string): { start: number; end: number } {
  const index = run.changes?.fileCount ? loadPatchIndex(runPath(run.runId)) : [];
  const found =
    index.find((file) => file.path === path) ?? index.find((file) => [file.from, mask(file.path)].includes(path));
  return found ?? invalid(`Run ${run.runId} did not change "${path}". Part "files" lists what it did.`);
}

export function readPage(record: RunRecord, request: PartRequest): Result {
  const { runId, part, offset = 0 } = request;
  const [room, live] = [RESULT_BYTES - 400, isLive(record)];
  const { bytes, size } = readPart(record, request, room + 1);
  if (offset > size) invalid(`offset ${offset} is past the end of this part, which has ${size} bytes.`);
  for (let length = Math.min(room, bytes.length); ; ) {
    for (let back = 0; back < 3 && (bytes[length] & 0xc0) === 0x80; back++) length--;
    const text = bytes.toString("utf8", 0, length);
    const nextOffset = offset + length < size ? offset + length : null;
    if (sizeOf(text) <= room) return { ok: true, runId, part, text, nextOffset, size, live, truncated: [] };
    length = Math.floor((length * room) / sizeOf(text));
  }
}
