// Pages join to the whole. Offsets count bytes, and a page never splits a character.

import { RESULT_BYTES, type Result, sizeOf } from "../basics/budget.mts";
import { attempt, invalid, refuse } from "../basics/errors.mts";
import { type Excerpt, exists, readRange } from "../basics/files.mts";
import { join } from "../basics/runtime.mts";
import { mask } from "../basics/secrets.mts";
import { oneOf, type TypeOf } from "../basics/shapes.mts";
import { loadPatchIndex, readExactPatch, shownPatch } from "../git/patch.mts";
import { findPatch } from "../runs/preview.mts";
import { isLive, type RunRecord, runPath } from "../runs/record.mts";

export const PART = oneOf("patch", "files", "answer", "actions", "stdout", "stderr", "check");
export type PartRequest = { runId: string; part: TypeOf<typeof PART>; path?: string; offset?: number };

/** Up to `length` bytes of a part. `exact` asks for the patch with nothing masked. */
export async function readPart(
  record: RunRecord,
  request: PartRequest,
  length: number,
  exact = false,
): Promise<Excerpt> {
  const { runId, part, path, offset = 0 } = request;
  if (path !== undefined && part !== "patch") invalid('path goes only with part "patch".');
  if (part === "patch" || part === "files") return readChanges(record, request, length, exact);
  const file = runPath(runId, part === "answer" && record.answerIsStdout ? "stdout" : part);
  if (exists(file)) return readStoredPart(file, offset, length);
  const bytes = Buffer.from(part === "answer" ? mask(record.run.answer) : ""); // A live or interrupted run's answer so far.
  return { bytes: bytes.subarray(offset, offset + length), size: bytes.length };
}

const readStoredPart = (file: string, start: number, length: number): Excerpt =>
  attempt(() => readRange(file, start, length)) ??
  refuse("unreadable_run", `${file} is missing, or is not a regular file.`);

async function readChanges(record: RunRecord, request: PartRequest, length: number, exact: boolean): Promise<Excerpt> {
  const { runId, part, path, offset = 0 } = request;
  const { store, summary } = await findPatch(record, offset === 0);
  const index = path !== undefined && summary.fileCount > 0 ? loadPatchIndex(store.folder) : [];
  const entry = index.find((file) => file.path === path) ?? index.find((file) => file.from === path);
  if (path !== undefined && !entry) invalid(`Run ${runId} did not change "${path}". Part "files" lists what it did.`);
  if (summary.fileCount === 0) return { bytes: Buffer.alloc(0), size: 0 };
  if (exact) {
    const bytes = await readExactPatch(store, entry && index.indexOf(entry));
    return { bytes, size: bytes.length };
  }
  const { start, end } = entry ?? { start: 0, end: Infinity };
  const file = part === "patch" ? shownPatch(store.folder) : join(store.folder, part);
  const { bytes, size } = readStoredPart(file, start + offset, Math.min(length, end - start - offset));
  return { bytes, size: Math.min(size, end) - start };
}

export async function readPage(record: RunRecord, request: PartRequest): Promise<Result> {
  const { runId, part, offset = 0 } = request;
  const [room, live] = [RESULT_BYTES - 400, isLive(record)];
  const { bytes, size } = await readPart(record, request, room + 1);
  if (offset > size) invalid(`offset ${offset} is past the end of this part, which has ${size} bytes.`);
  for (let length = Math.min(room, bytes.length); ; ) {
    for (let back = 0; back < 3 && (bytes[length] & 0xc0) === 0x80; back++) length--;
    const text = bytes.toString("utf8", 0, length);
    const nextOffset = offset + length < size ? offset + length : null;
    if (sizeOf(text) <= room) return { ok: true, runId, part, text, nextOffset, size, live, truncated: [] };
    length = Math.floor((length * room) / sizeOf(text));
  }
}
