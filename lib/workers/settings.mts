// A mode that turns a repository's own settings off, because they can name commands, carries over only the keys that
// it lists, such as deny rules. Where the CLI would run such a command all the same, the mode is refused.

import { attempt, refuse } from "../basics/errors.mts";
import { readWhole } from "../basics/files.mts";
import { fs, join, paths } from "../basics/runtime.mts";
import { type Data, isData } from "../basics/values.mts";
import type { Mode } from "./configuration.mts";
import { mapValues, valueAt } from "./templates.mts";

/** A string, which is kept, or a comment or trailing comma, which the CLIs accept and JSON does not. */
const COMMENTS = /("(?:[^"\\]|\\.)*"?)|\/\/.*|\/\*[\s\S]*?(?:\*\/|$)/g;
const TRAILING_COMMAS = /("(?:[^"\\]|\\.)*"?)|,(?=\s*[\]}])/g;

type ModeSettings = NonNullable<Mode["settings"]>;
type Place = { backend: string; mode: string; root?: string; cwd: string };
type Guard = Mode["guard"] & { preface: string };
type Fill = (text: string) => string;

/** Lays what the mode sets over what it keeps of the repository's files, and both over what its variable holds. */
export function gatherSettings(settings: ModeSettings, place: Place, variables: Data, fill: Fill): unknown {
  const { variable = "", from = [], keep = [], without = [] } = settings;
  const set = JSON.parse(JSON.stringify(settings.set), (_key, item) => (typeof item === "string" ? fill(item) : item));
  const held = parseSettings(String({ ...process.env, ...variables }[variable]));
  const found = filesIn(place, from).map((file) => {
    const own = parseSettings(readRepositoryFile(file), without);
    const key = settings.refuseKeys?.find((path) => Object.keys(valueAt(own, path) ?? {}).length > 0);
    return key ? refuseUnsafe(place, `"${key}" in ${file}`) : own;
  });
  const kept = found.flatMap((own) => keep.map((path) => nest(path, valueAt(own, path))));
  return [...kept, held, set].reduce(mergeSettings);
}

/** The mode's guard, if the repository has a file that calls for it, with the instructions that it makes the CLI miss. */
export function findGuard({ guard }: Mode, place: Place, fill: (name: string) => string[]): Guard | undefined {
  const [cause] = filesIn(place, guard?.files ?? []);
  if (!guard || !cause) return undefined;
  if (guard.refuses) refuse("unsupported", `${place.backend} would load ${cause}. ${guard.refuses}`);
  const quote = (file: string): string => `Follow the instructions of ${file}:\n${readRepositoryFile(file)}\n\n`;
  const instructions = filesIn(place, guard.instructions?.flatMap(fill) ?? []);
  return { ...guard, preface: instructions.map(quote).join("") };
}

const readRepositoryFile = (file: string): string => attempt(() => readWhole(fs.realpathSync(file)).toString()) ?? "";

function refuseUnsafe({ backend, mode }: Place, what: string): never {
  refuse(
    "unsupported",
    `${backend} cannot be kept from running ${what}, which mode ${mode} forbids. Use another backend.`,
  );
}

/** Those that exist, in each folder from the top down to the worker's. */
function filesIn({ root, cwd }: Place, names: string[]): string[] {
  if (root === undefined) return [];
  const way = ["", ...paths.relative(root, cwd).split(paths.sep).filter(Boolean)];
  const folders = way.map((_name, depth) => join(root, ...way.slice(0, depth + 1)));
  return folders.flatMap((folder) => names.map((name) => join(folder, name))).filter((file) => fs.existsSync(file));
}

/** What cannot be parsed holds no rule for the CLI either. */
function parseSettings(text: string, without: string[] = []): Data {
  const json = text.trim().replace(COMMENTS, "$1").replace(TRAILING_COMMAS, "$1");
  const value = attempt(() => JSON.parse(json, (key, item) => (without.includes(key) ? undefined : item)));
  return isData(value) ? value : {};
}

const nest = (path: string, value: unknown): unknown =>
  value === undefined ? {} : path.split(".").reduceRight((inner: unknown, key) => ({ [key]: inner }), value);

/** Lists are joined, so that no rule is lost. */
function mergeSettings(under: unknown, over: unknown): unknown {
  if (Array.isArray(under) && Array.isArray(over)) return [...under, ...over];
  if (!isData(under) || !isData(over)) return over;
  return { ...under, ...mapValues(over, (value, key) => mergeSettings(under[key], value)) };
}
