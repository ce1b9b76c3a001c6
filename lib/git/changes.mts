// A change is one path's exact bytes and permissions on both sides.

import { having, oneOf, orNull, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import type { Path } from "./checkout-files.mts";
import { SIDE, type Side } from "./store.mts";

export const CHANGE = having(
  { path: TEXT, before: orNull(SIDE), after: orNull(SIDE) },
  /** `index` is there if the path's stages differ too, and `by` if no worker wrote the file. */
  { index: having({ before: TEXTS, after: TEXTS }), by: oneOf("check") },
);
export type Change = TypeOf<typeof CHANGE>;

export const isSaved = (side: Side): boolean => side === null || side.kind === "file" || side.kind === "link";
/** A patch shows, and apply and undo handle, only these. */
export const isRestorable = ({ before, after }: Change): boolean => isSaved(before) && isSaved(after);
export const sameContent = (a: Side, b: Side): boolean => a?.kind === b?.kind && a?.id === b?.id;
export const changesFile = ({ before, after }: Pick<Change, "before" | "after">): boolean =>
  !sameContent(before, after) || before?.permissions !== after?.permissions;
export const pathsOf = (items: { path: Path }[]): Path[] => items.map(({ path }) => path);
export const leftOut = (changes: Change[]): Change[] =>
  changes.filter((each) => changesFile(each) && !isRestorable(each));
export const isExecutable = (side: Side): boolean => ((side?.permissions ?? 0) & 0o100) !== 0;
/** An index entry for the bytes as they are on disk. */
export const rawEntryOf = (side: NonNullable<Side>): string =>
  `${side.kind === "link" ? 120000 : isExecutable(side) ? 100755 : 100644} ${side.id} 0`;

/** One list for two stretches of work. What happened between them is left out, except in a file that both changed. */
export function compose(earlier: Change[], later: Change[]): Change[] {
  const byPath = new Map(earlier.map((change) => [change.path, { ...change }]));
  for (const last of later) {
    const first = byPath.get(last.path) ?? last;
    const index = last.index ? { ...last.index, before: (first.index ?? last.index).before } : first.index;
    const { before } = changesFile(first) ? first : last;
    const { after } = changesFile(first) && !changesFile(last) ? first : last;
    byPath.set(last.path, { path: last.path, before, after, index, by: first.by && last.by });
  }
  return [...byPath.values()].sort((a, b) => (a.path < b.path ? -1 : 1));
}
