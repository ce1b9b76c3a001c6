// However long a line is, and however it is split into chunks, reading it takes bounded memory.

import type { Readable } from "node:stream";
import { makeRoomFor } from "./memory.mts";
import { MIB } from "./runtime.mts";
import type { Sink } from "./secrets.mts";

/** A line over `limit` is reported once, as null. Neither it, nor one whose first byte is not `wanted`, is kept. */
export function splitLines(
  limit: number,
  onLine: (line: string | null) => void,
  wanted = (_first: number) => true,
): Sink {
  // Only for a line that spans chunks. Holding the chunks themselves would keep it in memory several times over.
  let held: Buffer | undefined;
  let [length, isKept] = [0, false];
  const add = (chunk: Buffer, start: number, end: number): void => {
    if (length === 0) isKept = end > start && wanted(chunk[start]);
    length += end - start;
    if (!isKept) return;
    isKept = length <= limit;
    held ??= Buffer.allocUnsafeSlow(limit); // Its pages cost nothing until they are written.
    if (isKept) chunk.copy(held, length - (end - start), start, end);
    else onLine(null);
  };
  const flush = (): void => {
    const size = isKept ? length : 0;
    [length, isKept] = [0, false];
    makeRoomFor(size);
    if (held && size > 0) onLine(held.toString("utf8", 0, size));
  };
  const write = (chunk: Buffer): void => {
    let start = 0;
    for (let end = chunk.indexOf(10); end >= 0; start = end + 1, end = chunk.indexOf(10, start)) {
      if (length === 0 && end - start <= limit) {
        if (end > start && wanted(chunk[start])) onLine(chunk.toString("utf8", start, end));
      } else {
        add(chunk, start, end);
        flush();
      }
    }
    add(chunk, start, chunk.length);
  };
  return { write, flush };
}

/** Each call resolves to the stream's next line, or to "" once it has closed. */
export function lineReader(stream: Readable): () => Promise<string> {
  const lines: string[] = [];
  const waiting: (() => void)[] = [];
  const wake = (): void => {
    for (const resolve of waiting.splice(0)) resolve();
  };
  stream.on("data", splitLines(MIB, (line) => lines.push(line?.trim() ?? "")).write);
  stream.on("data", wake).on("close", wake);
  return async () => {
    while (lines.length === 0 && !stream.closed) await new Promise<void>((resolve) => waiting.push(resolve));
    return lines.shift() ?? "";
  };
}
