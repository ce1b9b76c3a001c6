// A mode that turns a repository's own settings off, because they can name commands, carries over only the keys that
// it lists, such as deny rules.

import { attempt } from "../basics/errors.mts";
import { readWhole } from "../basics/files.mts";
import { fs, join, paths } from "../basics/runtime.mts";
import { type Data, isData } from "../basics/values.mts";
import type { Mode } from "./configuration.mts";
import { mapValues, valueAt } from "./templates.mts";

/** A string, which is kept, or a comment or trailing comma, which the CLIs accept and JSON does not. */
const COMMENTS = /("(?:[^"\\]|\\.)*"?)|\/\/.*|\/\*[\s\S]*?(?:\*\/|$)/g;
const TRAILING_COMMAS = /("(?:[^"\\]|\\.)*"?)|,(?=\s*[\]}])/g;

type ModeSettings = NonNullable<Mode["settings"]>;
type Place = { root?: string; cwd: string };
type Fill = (text: string) => string;

/** Lays what the mode sets over what it keeps of the repository's files, and both over what its variable holds. */
export function gatherSettings(settings: ModeSettings, place: Place, variables: Data, fill: Fill): unknown {
  const { variable = "", from = [], keep = [], without = [] } = settings;
  const set = JSON.parse(JSON.stringify(settings.set), (_key, item) => (typeof item === "string" ? fill(item) : item));
  const held = parseSettings(String({ ...process.env, ...variables }[variable]));
  const kept = foldersDownTo(place)
    .flatMap((folder) => from.map((name) => join(folder, name)))
    .map((file) => parseSettings(attempt(() => readWhole(fs.realpathSync(file)).toString()) ?? "", without))
    .flatMap((found) => keep.map((path) => nest(path, valueAt(found, path))));
  return [...kept, held, set].reduce(mergeSettings);
}

function foldersDownTo({ root, cwd }: Place): string[] {
  const names = root === undefined ? [] : ["", ...paths.relative(root, cwd).split(paths.sep).filter(Boolean)];
  return names.map((_name, depth) => join(root ?? "", ...names.slice(0, depth + 1)));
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
