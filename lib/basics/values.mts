// Small helpers for plain data and for sentences. None of them has an effect.

import { crypto } from "./runtime.mts";

/** The variables of a process. */
export type Env = Record<string, string>;
export type Dictionary = Record<string, string>;
export type Data = Record<string, unknown>;

export const isData = (value: unknown): value is Data =>
  typeof value === "object" && value !== null && !Array.isArray(value);
export const unique = <T,>(items: Iterable<T>): T[] => [...new Set(items)];
export function isNotIn<T>(items: Iterable<T>): (item: T) => boolean {
  const set = new Set(items);
  return (item) => !set.has(item);
}
export const digest = (text: string): string => crypto().createHash("sha256").update(text).digest("hex").slice(0, 32);
export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const aFew = (names: string[]): string =>
  names.slice(0, 5).join(", ") + (names.length > 5 ? ` and ${names.length - 5} more` : "");
/** A sentence for each text whose list is not empty. */
export const describeLists = (lists: Record<string, string[]>): string[] =>
  Object.entries(lists).flatMap(([text, names]) => (names.length > 0 ? `${text}: ${aFew(names)}.` : []));
