// Left to itself, V8 trades a hundred megabytes and more for a little speed. For large work this turns that down.

import { MIB, require } from "./runtime.mts";

const MANY_ITEMS = 30_000;
let collectGarbage: ((options?: object) => void) | undefined;
let lastFullCollection = 0;

function keepHeapSmall(): void {
  if (collectGarbage) return;
  const flags = "--expose-gc --semi-space-growth-factor=1 --heap-growing-percent=25 --no-turbo-inlining";
  require("node:v8").setFlagsFromString(flags);
  collectGarbage = require("node:vm").runInNewContext("gc");
}

/** Before work that makes objects for each of these items. */
export function expectWorkOn<T>(items: T[]): T[] {
  if (items.length > MANY_ITEMS) keepHeapSmall();
  return items;
}

/** In a flood of bytes, V8 would let tens of megabytes of spent chunks pile up. */
export function freeChunks(): void {
  keepHeapSmall();
  if (Date.now() - lastFullCollection < 100) {
    collectGarbage?.({ type: "minor" });
  } else {
    collectGarbage?.(); // Chunks that took long to read have grown too old for a minor collection.
    lastFullCollection = Date.now();
  }
}

/** Before a buffer of this size is made. */
export function makeRoomFor(bytes: number): void {
  if (bytes <= 4 * MIB) return;
  lastFullCollection = 0; // The last one of this size may be too old for a minor collection.
  freeChunks();
}
