// A link that had to be pointed elsewhere in a copy is no change: the worker's Git passes over it, and the evidence has
// each link as it is, or would be, in the checkout.

import { exists, writeWhole } from "../basics/files.mts";
import { dirname, join } from "../basics/runtime.mts";
import { having, listOf, readStored, TEXT, type TypeOf } from "../basics/shapes.mts";
import { flagEntries, type Git, objectId, readIndex } from "./calls.mts";
import type { Change } from "./changes.mts";
import { fromBytes, LONGEST_LISTING } from "./checkout-files.mts";
import { relocator } from "./relocation.mts";
import { getBytes, putBytes, type Side, type Store } from "./store.mts";

/** `place` is the link's whole path in the copy. `original` is its text in the checkout. */
const RELINKED = having({ place: TEXT, original: TEXT, text: TEXT });
const LINKS = having({ checkout: TEXT, links: listOf(RELINKED) });
export type Relinked = TypeOf<typeof RELINKED>;

const linksPath = (root: string): string => `${root}.links`;

/** `copies` are the copy's repositories, the top one first. */
export async function noteLinks(checkout: Git, copies: Git[], links: Relinked[]): Promise<void> {
  writeWhole(linksPath(copies[0].root), JSON.stringify({ checkout: checkout.root, links }));
  const originals = new Map(links.map(({ place, original }) => [place, Buffer.from(original)]));
  for (const copy of links.length > 0 ? copies : []) {
    const clean = [...(await readIndex(copy))].flatMap(([path, entry]) => {
      const original = entry.startsWith("120000") && originals.get(join(copy.root, fromBytes(path)));
      return original && entry.includes(objectId(copy, "blob", original)) ? path : [];
    });
    await flagEntries(copy, "--assume-unchanged", clean);
  }
}

/** Rewrites the links among a copy's changes. One that the worker moved keeps its text, as it would in place. */
export function pointLinksBack(store: Store, changes: Change[]): void {
  const { root } = store.repo;
  const ofLinks = changes.filter(({ before, after }) => before?.kind === "link" || after?.kind === "link");
  if (ofLinks.length === 0 || !exists(linksPath(root))) return;
  const { checkout, links } = readStored(linksPath(root), LINKS, LONGEST_LISTING);
  const placeOf = ({ path }: Change): string => join(root, fromBytes(path));
  const [changed, back] = [new Set(ofLinks.map(placeOf)), relocator({ [root]: checkout })];
  // Several links may lead to one target. The one at this place comes first, then one from the same folder.
  const keysOf = (place: string, text: string): string[] =>
    [place, dirname(place), ""].map((near) => `${near}\0${text}`);
  const originals = new Map(
    links.flatMap(({ place, text, original }) =>
      (changed.has(place) ? keysOf(place, text) : []).map((key) => [key, original]),
    ),
  );
  const pointBack = (side: Side, place: string): Side => {
    if (side?.kind !== "link") return side;
    const text = getBytes(store, side.id).toString();
    const original =
      keysOf(place, text)
        .map((key) => originals.get(key))
        .find(Boolean) ?? back(text);
    const id = original === text ? side.id : putBytes(store, Buffer.from(original));
    return { ...side, id, entry: side.entry && `120000 ${id} 0` };
  };
  for (const change of ofLinks) {
    change.before = pointBack(change.before, placeOf(change));
    change.after = pointBack(change.after, placeOf(change));
  }
}
