// A path or a template reads any JSON, however it is shaped, and never throws.

import { attempt } from "../basics/errors.mts";
import type { Data } from "../basics/values.mts";

export const textOf = (value: unknown): string =>
  typeof value === "string" ? value : (attempt(() => JSON.stringify(value)) ?? "");

export const mapValues = <T, U>(map: Record<string, T>, change: (value: T, key: string) => U): Record<string, U> =>
  Object.fromEntries(Object.entries(map).map(([key, value]) => [key, change(value, key)]));

/** `a.*.b` is the `b` of each value in `a`, written as a sum. */
export function valueAt(whole: unknown, path: string): unknown {
  const star = path.indexOf(".*.");
  if (star < 0)
    return path.split(".").reduce((value, key) => (value instanceof Object ? (value as Data)[key] : undefined), whole);
  const items = Object.values(valueAt(whole, path.slice(0, star)) ?? {});
  return items.map((item) => textOf(valueAt(item, path.slice(star + 3)))).join("+") || undefined;
}

/** Fills in `{path|other}`. Undefined when the template has paths and the event has none of them. */
export function render(template: string | undefined, event: Data): string | undefined {
  let found: boolean | undefined;
  const text = template?.replace(/\{([\w.|*-]+)\}/g, (_all, choices: string) => {
    const value = choices.split("|").reduce<unknown>((first, path) => first ?? valueAt(event, path), undefined);
    found ||= value !== undefined && value !== null;
    return textOf(value ?? "");
  });
  return found === false ? undefined : text;
}
