// Any result can be made to fit: texts and lists are cut, numbers never are, and `truncated` names each cut field.

import { LONGEST_SECRET, mask } from "./secrets.mts";
import { type Data, isData } from "./values.mts";

/** What a tool returns. */
export type Result = Data & { ok: boolean };

/** How to cut the fields of these names. Any other text keeps its start, or its end if it is named a tail. */
export type Cutters = Record<string, ((text: string, bytes: number) => string) | undefined>;

export const RESULT_BYTES = 10_000;
const LINE_BYTES = 210;
/** How many times the room of an ordinary field each of these gets. */
const WEIGHTS: Data = { answer: 8, patch: 8, conflicts: 8, error: 4, files: 3, outputTail: 4, denials: 3, warnings: 3 };
/** What a caller passes back or acts on: cut last, and never masked, should a secret be an ordinary word. */
const HANDLES = /^(runId|sessionId|status|state|code|backends?|name|mode|runs|next|truncated|\w+Path|worktreeRoot)$/;
/** Paths are never masked, nor the bridge's own sentences that name them. A patch was masked around its paths. */
const WITH_PATHS = /^(path|from|repository|files|ignored|conflicts|changedFiles|statusShort|diffStat|patch|warnings)$/;
const holdsPaths = (key: string, { code, part }: Data): boolean =>
  WITH_PATHS.test(key) ||
  (key === "error" && (code === "conflict" || code === "dirty_workspace")) ||
  (key === "text" && (part === "patch" || part === "files"));
/** Beyond what JSON escapes: the other characters that drive a terminal, or break or reorder a line. */
export const UNSAFE = /[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]/g;

export const escapeCharacter = (character: string): string =>
  `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
export const toJson = (value: unknown, gap = 0): string =>
  JSON.stringify(value, null, gap).replace(UNSAFE, escapeCharacter);
export const sizeOf = (value: unknown): number => Buffer.byteLength(toJson(value));
export const oneLine = (text: string, bytes = LINE_BYTES): string =>
  cutText(mask(text.slice(0, LONGEST_SECRET)).replace(/\s+/g, " ").trim(), bytes);

/** About the longest start, or end, of `text` that takes at most `bytes` as JSON. No character is split. */
export function cutText(text: string, bytes: number, fromEnd = false): string {
  if (text.length * 6 + 2 <= bytes) return text;
  for (let length = Math.min(text.length, bytes); ; ) {
    const part = fromEnd ? text.slice(text.length - length) : text.slice(0, length);
    const size = sizeOf(part);
    if (size <= bytes) return part === text ? text : part.replace(/^[\udc00-\udfff]|[\ud800-\udbff]$/g, "");
    length = Math.floor((length * bytes) / size);
  }
}

export const keepEnd = (text: string, bytes: number): string => cutText(text, bytes, true);

/** Gives each text and list in `whole` its weight times `share` bytes. */
function cutTo<T extends Data>(whole: T, share: number, cutters: Cutters): T {
  const cut = new Set(whole.truncated as string[] | undefined);
  const shrink = (value: unknown, field: string, key: string): unknown => {
    if (isData(value)) {
      const inside = (name: string): string => (field ? `${field}.${name}` : name);
      return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, shrink(item, inside(name), name)]));
    }
    if (typeof value !== "string" && !Array.isArray(value)) return value;
    const room = share * (HANDLES.test(key) ? 1000 : Number(WEIGHTS[key]) || 1);
    const kept = Array.isArray(value)
      ? takeWithin(value, room, (item) => shrink(item, field, key))
      : (cutters[key] ?? (key.endsWith("Tail") ? keepEnd : cutText))(value, Math.max(room, LINE_BYTES));
    if (kept.length < value.length) cut.add(field);
    return kept;
  };
  return { ...(shrink(whole, "", "") as T), truncated: [...cut] };
}

export function takeWithin(list: unknown[], bytes: number, shrink: (item: unknown) => unknown): unknown[] {
  const kept: unknown[] = [];
  for (let used = 0; kept.length < list.length; ) {
    const item = shrink(list[kept.length]);
    used += sizeOf(item) + 1;
    if (used > bytes) break;
    kept.push(item);
  }
  return kept;
}

function maskFields(value: unknown, key = "", parent: Data = {}): unknown {
  if (Array.isArray(value)) return value.map((item) => maskFields(item, key));
  if (isData(value)) {
    const given = Object.entries(value).filter(([, item]) => item !== undefined);
    return Object.fromEntries(given.map(([name, item]) => [name, maskFields(item, name, value)]));
  }
  return typeof value === "string" && !HANDLES.test(key) && !holdsPaths(key, parent) ? mask(value) : value;
}

/** Masks a result, then finds the largest share at which it fits. */
export function fit<T extends Data>(value: T, bytes = RESULT_BYTES, cutters: Cutters = {}): T {
  // Cut generously first, so that megabytes need not be masked, and so that no secret is cut in two and missed.
  const whole = maskFields(cutTo(value, bytes + LONGEST_SECRET, cutters)) as T;
  if (sizeOf(whole) <= bytes) return whole;
  let [low, high] = [0, bytes];
  while (high - low > 4) {
    const share = (low + high) >> 1;
    if (sizeOf(cutTo(whole, share, cutters)) > bytes) high = share;
    else low = share;
  }
  return cutTo(whole, low, cutters);
}
