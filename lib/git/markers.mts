// Both ends of a conflict carry its label, so one run's markers can be taken out from among those of others.

import { toBytes } from "./checkout-files.mts";
import { getBytes, putBytes, type Side, type Store } from "./store.mts";

/** For the file as it was, the base, and the change that clashed with it. */
export const markerLabels = (label: string): string[] => [`checkout before ${label}`, "base", label];

export const holdsMarkers = (store: Store, side: Side, label: string): boolean =>
  side?.kind === "file" && getBytes(store, side.id).includes(`>>>>>>> ${label}`);

/** What markers add to a file: each opening line, and all from the end of the file's own side to the closing line. */
function listAdditions(text: string, label: string): string[] {
  const [end, body] = [String.raw`\r?\n`, String.raw`(?:(?!={7}\r?\n)[^\n]*\n)*?`];
  const opening = `<{7} ${markerLabels(label)[0]}${end}`;
  const closing = `(?:\\|{7} base${end}${body})?={7}${end}${body}>{7} ${label}${end}`;
  return text.match(RegExp(`^(?:${opening}|${closing})`, "gm")) ?? [];
}

/** Both versions without the markers that `written` has. Undefined if someone has edited or resolved any of those. */
export function withoutMarkers(store: Store, written: Side, now: Side, label: string): Side[] | undefined {
  if (written?.kind !== "file" || now?.kind !== "file") return undefined;
  const texts = [written, now].map(({ id }) => getBytes(store, id).toString("latin1"));
  const [added, left] = texts.map((text) => listAdditions(text, label));
  if (added.length === 0 || added.join() !== left.join()) return undefined;
  const bare = texts.map((text) => added.reduce((rest, addition) => rest.replace(addition, ""), text));
  return [written, now].map((side, at) => ({ ...side, id: putBytes(store, toBytes(bare[at])) }));
}
