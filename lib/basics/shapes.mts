// One checker, over a subset of JSON Schema, for arguments, configuration and stored files. It never coerces.
// A shape also gives its TypeScript type, so that each structure is written down once.

import { messageOf, refuse } from "./errors.mts";
import { readJson } from "./files.mts";
import { MIB } from "./runtime.mts";
import { type Data, isData } from "./values.mts";

export type Shape<T = unknown> = {
  type: "string" | "integer" | "number" | "boolean" | "array" | "object";
  description?: string;
  nullable?: boolean;
  enum?: readonly string[];
  pattern?: string;
  minLength?: number;
  minimum?: number;
  maximum?: number;
  items?: Shape;
  minItems?: number;
  maxItems?: number;
  properties?: Fields;
  required?: string[];
  additionalProperties?: Shape | boolean;
  /** Never set: it only carries the type. */
  value?: T;
};
export type Fields = Record<string, Shape>;
export type TypeOf<S> = S extends Shape<infer T> ? T : never;
export type ObjectOf<Needed, Optional> = { [K in keyof Needed]: TypeOf<Needed[K]> } & {
  [K in keyof Optional]?: TypeOf<Optional[K]>;
};

export const TEXT: Shape<string> = { type: "string" };
export const WORDS: Shape<string> = { type: "string", minLength: 1 };
export const NUMBER: Shape<number> = { type: "number" };
export const BOOLEAN: Shape<boolean> = { type: "boolean" };
export const oneOf = <const T extends string>(...choices: T[]): Shape<T> => ({ type: "string", enum: choices });
export const orNull = <T,>(shape: Shape<T>): Shape<T | null> => ({ ...shape, nullable: true });
export const listOf = <T,>(items: Shape<T>): Shape<T[]> => ({ type: "array", items });
export const mapOf = <T,>(values: Shape<T>): Shape<Record<string, T>> => ({
  type: "object",
  additionalProperties: values,
});
export const atLeast = (minimum: number): Shape<number> => ({ type: "integer", minimum });
export const TEXTS = listOf(TEXT);

/** For stored files, to which a later release may add keys. */
export function having<N extends Fields, O extends object = object>(needed: N, optional?: O): Shape<ObjectOf<N, O>> {
  return { type: "object", properties: { ...needed, ...optional }, required: Object.keys(needed) };
}

/** For what people and models write, where an unknown key is a mistake. */
export const only: typeof having = (needed, optional) => ({ ...having(needed, optional), additionalProperties: false });

/** Says what is wrong with a value, naming the key but never quoting the value, which may be a secret. */
export function findFault(value: unknown, shape: Shape, name = ""): string | undefined {
  if (value === null && shape.nullable) return undefined;
  const kind = value === null ? "null" : Array.isArray(value) ? "array" : typeof value;
  const fits = shape.type === "integer" ? Number.isSafeInteger(value) : kind === shape.type;
  if (!fits) return `${name || "the top level"} must be of type ${shape.type}, not ${kind}`;
  if (typeof value === "string") {
    if (shape.enum && !shape.enum.includes(value)) return `${name} must be one of: ${shape.enum.join(", ")}`;
    if (shape.minLength && value.trim() === "") return `${name} must not be empty`;
    if (shape.pattern && !RegExp(shape.pattern).test(value)) return `${name} must match ${shape.pattern}`;
  }
  const { minimum = -Infinity, maximum = Infinity, items, minItems = 0, maxItems = Infinity } = shape;
  if (typeof value === "number" && value < minimum) return `${name} must be at least ${minimum}`;
  if (typeof value === "number" && value > maximum) return `${name} must be at most ${maximum}`;
  if (!Array.isArray(value)) return isData(value) ? findKeyFault(value, shape, name && `${name}.`) : undefined;
  if (value.length < minItems || value.length > maxItems) return `${name} must have ${minItems} to ${maxItems} items`;
  return items && value.map((item, index) => findFault(item, items, `${name}[${index}]`)).find(Boolean);
}

function findKeyFault(data: Data, shape: Shape, prefix: string): string | undefined {
  const { properties = {}, required = [], additionalProperties = true } = shape;
  for (const [key, value] of Object.entries(data)) {
    const inner = Object.hasOwn(properties, key) ? properties[key] : additionalProperties;
    if (inner === false) return `${prefix}${key} is not a known key (known: ${Object.keys(properties).join(", ")})`;
    const fault = inner !== true && findFault(value, inner, prefix + key);
    if (fault) return fault;
  }
  const missing = required.find((key) => !Object.hasOwn(data, key));
  return missing && `${prefix}${missing} is required`;
}

export function readStored<T>(path: string, shape: Shape<T>, limit = MIB, migrate = (value: unknown) => value): T {
  let fault: string | undefined;
  try {
    const value = migrate(readJson(path, limit));
    fault = findFault(value, shape);
    if (!fault) return value as T;
  } catch (error) {
    fault = error instanceof SyntaxError ? "it is not valid JSON" : messageOf(error);
  }
  refuse("unreadable_run", `${path} is damaged, or was written by a newer release: ${fault}.`);
}
