// Commands come only from the bundled file and the user's own. A wrong setting fails with file, key and cause.

import { attempt, invalid, messageOf, refuse } from "../basics/errors.mts";
import { exists, pathFromEnvironment, readWhole, statePath } from "../basics/files.mts";
import { basename, fs, isAbsolute, join, PACKAGE } from "../basics/runtime.mts";
import { learnSecrets } from "../basics/secrets.mts";
import {
  BOOLEAN,
  findFault,
  listOf,
  mapOf,
  oneOf,
  only,
  type Shape,
  TEXT,
  TEXTS,
  type TypeOf,
  WORDS,
} from "../basics/shapes.mts";
import { type Data, isData } from "../basics/values.mts";

export const READ_ONLY = "read-only";
export const PLACEHOLDER = /<(task|session|model|effort|cwd|files|options)>/g;
export const COUNTERS = ["inputTokens", "outputTokens", "costUsd"] as const;
export const EFFECTS = ["session", "answer", "answerPart", "activity", "error", "denial", ...COUNTERS] as const;

const TEMPLATES = Object.fromEntries(EFFECTS.map((effect) => [effect, TEXT])) as Record<Effect, Shape<string>>;
const WHEN: Shape<Data> = { type: "object" };
const RULE = only(
  {},
  { when: WHEN, match: mapOf(TEXT), each: WORDS, problem: oneOf("auth", "rate_limited"), ...TEMPLATES },
);
const MODE = only({ description: WORDS }, { args: TEXTS, env: mapOf(TEXT) });
/** docs/backends.md explains each key. */
const BACKEND = only(
  { command: WORDS, buildArgs: TEXTS },
  {
    resumeArgs: TEXTS,
    modelArgs: TEXTS,
    effortArgs: TEXTS,
    versionArgs: TEXTS,
    modes: mapOf(MODE),
    fixedMode: BOOLEAN,
    env: mapOf(TEXT),
    files: mapOf(TEXT),
    taskPrefix: WORDS,
    sessionPattern: WORDS,
    events: listOf(RULE),
    cumulative: listOf(oneOf(...COUNTERS)),
    label: TEXT,
    notes: TEXT,
    signIn: TEXT,
    experimental: BOOLEAN,
  },
);
const WORKSPACE = only({}, { check: WORDS, setup: WORDS, allow: listOf(WORDS) });
const CONFIG = only({}, { backends: mapOf(BACKEND), workspaces: mapOf(WORKSPACE) });

export type Effect = (typeof EFFECTS)[number];
export type Rule = TypeOf<typeof RULE>;
export type Backend = TypeOf<typeof BACKEND>;
export type Config = Required<TypeOf<typeof CONFIG>> & { file: string };

export const uses = (args: string[] | undefined, name: string): boolean =>
  (args ?? []).some((arg) => arg.includes(`<${name}>`));
export const modesOf = (backend: Backend): Record<string, TypeOf<typeof MODE>> =>
  backend.modes ?? { edit: { description: "Whatever the configured command allows." } };

export function loadConfig(): Config {
  const replacement = pathFromEnvironment("CLI_AGENT_BRIDGE_BACKENDS");
  const file = replacement ?? statePath("backends.json");
  const own = replacement || exists(file) ? readConfigFile(file) : {};
  const merged = replacement ? own : overlay(readConfigFile(join(PACKAGE, "backends.json")), own);
  const config: Config = { backends: {}, workspaces: {}, ...(merged as object), file };
  const fault = findFault(merged, CONFIG) ?? findConfigFault(config);
  if (fault) refuse("config", `${file}: ${fault}. Correct the file and call again.`);
  for (const backend of Object.values(config.backends)) {
    for (const { env } of [backend, ...Object.values(modesOf(backend))]) if (env) learnSecrets(env);
  }
  return config;
}

function readConfigFile(file: string): unknown {
  try {
    const json = new TextDecoder("utf-8", { fatal: true }).decode(readWhole(fs.realpathSync(file)));
    const value = JSON.parse(json);
    checkKeysAreUnique(json);
    return value;
  } catch (error) {
    // Some of V8's messages quote the text around the fault, which may hold a key.
    const cause = messageOf(error).replace(/, (\.\.\.)?".*is not valid JSON$/s, "");
    const advice = "It must be JSON, saved as UTF-8, with straight double quotes and no comments or trailing commas.";
    refuse("config", `${file} cannot be read: ${cause}. ${advice}`);
  }
}

/** `JSON.parse` would silently drop the first of two blocks that were pasted in. */
function checkKeysAreUnique(json: string): void {
  const open: Set<string>[] = [];
  for (const [token, key, colon] of json.matchAll(/("(?:[^"\\]|\\.)*")\s*(:)?|[{}]/g)) {
    if (token === "{") open.unshift(new Set());
    if (token === "}") open.shift();
    if (colon && open[0].has(key)) throw new Error(`the key ${key} is given twice in one object`);
    if (colon) open[0].add(key);
  }
}

/** Objects merge by key, `null` removes a key, and anything else replaces. */
function overlay(base: unknown, own: unknown): unknown {
  if (!isData(base) || !isData(own)) return own;
  const merged = new Map(Object.entries(base));
  for (const [key, value] of Object.entries(own)) {
    if (value !== null || !merged.delete(key)) merged.set(key, overlay(merged.get(key), value));
  }
  return Object.fromEntries(merged);
}

function findConfigFault({ backends, workspaces }: Config): string | undefined {
  for (const [name, backend] of Object.entries(backends)) {
    if (!/^\w[\w.-]{0,63}$/.test(name)) return `the backend name "${name}" must be up to 64 letters, digits, . _ or -`;
    const fault = findBackendFault(backend);
    if (fault) return `backends.${name}.${fault}`;
  }
  const relative = Object.keys(workspaces).find((path) => !isAbsolute(path));
  return relative === undefined ? undefined : `the key "${relative}" in workspaces must be an absolute path`;
}

function findBackendFault(backend: Backend): string | undefined {
  const { command, sessionPattern = "", events = [], files = {} } = backend;
  const isBroken = (pattern: string): boolean => !attempt(() => RegExp(pattern));
  if (!isAbsolute(command) && basename(command) !== command) return "command must be a bare name or an absolute path";
  for (const key of ["buildArgs", "resumeArgs", "modelArgs", "effortArgs"] as const) {
    const misspelt = backend[key]?.find((arg) => /(^|=)< *\w+ *>$/.test(arg) && !arg.match(PLACEHOLDER));
    if (misspelt) return `${key} has the unknown placeholder ${misspelt.slice(misspelt.lastIndexOf("<"))}`;
  }
  if (uses(backend.buildArgs, "session")) return "buildArgs cannot use <session>, which belongs in resumeArgs";
  if (backend.modelArgs && !uses(backend.modelArgs, "model")) return "modelArgs must use <model>";
  if (backend.effortArgs && !uses(backend.effortArgs, "effort")) return "effortArgs must use <effort>";
  if (Object.keys(files).some((name) => !/^\w[\w.-]*$/.test(name))) return "files must have plain file names as keys";
  if (isBroken(sessionPattern)) return "sessionPattern is not a regular expression";
  const broken = events.findIndex(({ match = {} }) => Object.values(match).some(isBroken));
  return broken < 0 ? undefined : `events[${broken}].match holds a text that is not a regular expression`;
}

export function findBackend({ backends }: Config, name: string): Backend {
  if (Object.hasOwn(backends, name)) return backends[name];
  invalid(`There is no backend "${name}". Configured: ${Object.keys(backends).join(", ") || "none"}.`);
}
