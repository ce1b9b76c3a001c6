// Commands come only from the bundled file and the user's own. A wrong setting fails with file, key and cause.

import { attempt, invalid, messageOf, refuse } from "../basics/errors.mts";
import { exists, pathFromEnvironment, readWhole, statePath } from "../basics/files.mts";
import { basename, fs, isAbsolute, join, PACKAGE, require } from "../basics/runtime.mts";
import { learnSecrets } from "../basics/secrets.mts";
import {
  atLeast,
  BOOLEAN,
  findFault,
  listOf,
  mapOf,
  oneOf,
  only,
  orNull,
  type Shape,
  TEXT,
  TEXTS,
  type TypeOf,
  WORDS,
} from "../basics/shapes.mts";
import { type Data, type Env, isData } from "../basics/values.mts";
import { valueAt } from "./templates.mts";

export const READ_ONLY = "read-only";
export const PLACEHOLDER =
  /<(task|session|newSession|model|effort|cwd|root|files|options|password|program|text\.\w+|(?:inherited|settings)[.\w]*)(:json|:url)?>/g;
export const COUNTERS = ["inputTokens", "outputTokens", "costUsd"] as const;
export const TEXT_EFFECTS = ["session", "answer", "answerPart", "activity", "error", "denial"] as const;
const EFFECTS = [...TEXT_EFFECTS, ...COUNTERS];

const TEMPLATES = Object.fromEntries(EFFECTS.map((effect) => [effect, TEXT])) as Record<Effect, Shape<string>>;
const ANY_OBJECT: Shape<Data> = { type: "object" };
const RULE = only(
  {},
  {
    when: ANY_OBJECT,
    match: mapOf(TEXT),
    each: WORDS,
    ...TEMPLATES,
    problem: oneOf("auth", "rate_limited"),
    retrying: BOOLEAN,
    done: BOOLEAN,
    total: BOOLEAN,
    interim: WORDS,
    final: BOOLEAN,
  },
);
const VARIABLES = mapOf(orNull(TEXT));
const SETTINGS = only(
  { set: ANY_OBJECT },
  { variable: WORDS, from: TEXTS, keep: TEXTS, without: TEXTS, refuseKeys: TEXTS },
);
const GUARD = only({ files: TEXTS }, { args: TEXTS, env: VARIABLES, instructions: TEXTS, refuses: WORDS });
const MODE = only(
  { description: WORDS },
  { args: TEXTS, env: VARIABLES, settings: SETTINGS, guard: GUARD, sessionMode: WORDS, onlyForServers: BOOLEAN },
);
/** docs/backends.md explains each key. */
const BACKEND = only(
  { command: WORDS, buildArgs: TEXTS },
  {
    protocol: oneOf("acp", "claude"),
    conversation: ANY_OBJECT,
    resumeArgs: TEXTS,
    modelArgs: TEXTS,
    effortArgs: TEXTS,
    sessionOptions: listOf(oneOf("model", "effort")),
    mcp: only({}, { args: TEXTS, relayArgs: TEXTS, tool: TEXT, reserved: TEXTS }),
    versionArgs: TEXTS,
    versionPattern: WORDS,
    modes: mapOf(MODE),
    fixedMode: BOOLEAN,
    autoApprove: BOOLEAN,
    steerDelayMs: atLeast(0),
    env: VARIABLES,
    files: mapOf(TEXT),
    brief: BOOLEAN,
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
/** `type` is only for entries that are pasted from a host's settings. */
const MCP_SERVER = only(
  {},
  { type: oneOf("stdio", "http"), command: WORDS, args: TEXTS, env: mapOf(TEXT), url: WORDS, headers: mapOf(TEXT) },
);
const CONFIG = only({}, { backends: mapOf(BACKEND), workspaces: mapOf(WORKSPACE), mcpServers: mapOf(MCP_SERVER) });

type Effect = (typeof EFFECTS)[number];
export type Rule = TypeOf<typeof RULE>;
export type Mode = TypeOf<typeof MODE>;
export type McpServer = TypeOf<typeof MCP_SERVER>;
export type Backend = TypeOf<typeof BACKEND>;
export type Config = Required<TypeOf<typeof CONFIG>> & { file: string };

export const uses = (args: string[] | undefined, name: string): boolean =>
  (args ?? []).some((arg) => arg.includes(`<${name}>`));
export const modesOf = (backend: Backend): Record<string, Mode> =>
  backend.modes ?? { edit: { description: "Whatever the configured command allows." } };
/** An ACP agent is told its session in the conversation, and any other backend by `resumeArgs`. */
export const canResume = ({ protocol, resumeArgs }: Backend): boolean => protocol === "acp" || resumeArgs !== undefined;
export const namesSession = ({ protocol, resumeArgs }: Backend): boolean =>
  protocol === "acp" || uses(resumeArgs, "session");

export function loadConfig(): Config {
  const replacement = pathFromEnvironment("CLI_AGENT_BRIDGE_BACKENDS");
  const file = replacement ?? statePath("backends.json");
  const own = replacement || exists(file) ? readConfigFile(file) : {};
  const merged = replacement ? own : overlay(readBundled(own), own);
  const config: Config = { backends: {}, workspaces: {}, mcpServers: {}, ...(merged as object), file };
  const fault = findFault(merged, CONFIG) ?? findConfigFault(config);
  if (fault) refuse("config", `${file}: ${fault}. Correct the file and call again.`);
  for (const backend of Object.values(config.backends)) {
    for (const { env } of [backend, ...Object.values(modesOf(backend))]) if (env) learnSecrets(givenValues(env));
  }
  for (const server of Object.values(config.mcpServers)) learnServerSecrets(server);
  return config;
}

export const givenValues = (variables: TypeOf<typeof VARIABLES>): Env =>
  Object.fromEntries(Object.entries(variables).flatMap(([name, value]) => (value === null ? [] : [[name, value]])));

/** A header may be a key, and so may the user, password or query of a URL, and a long word with a digit anywhere. */
export function learnServerSecrets({ env = {}, url = "", headers = {} }: McpServer): void {
  const { username = "", password = "", search = "" } = url ? new URL(url) : {};
  const written = [username, password, ...(search.match(/(?<==)[^&]+/g) ?? [])];
  const inUrl = written.flatMap((part) => [part, require("node:querystring").unescape(part)]);
  const custom = Object.entries(headers).filter(([name]) => !/^(accept|content-type)$/i.test(name));
  const inHeaders = custom.flatMap(([, value]) => [value, value.replace(/^\w+ /, "")]);
  const words = [url, ...Object.values(env)].flatMap((text) => (fs.existsSync(text) ? [] : text.split(/[^\w+-]/)));
  const values = [...inUrl, ...inHeaders, ...words.filter((word) => word.length >= 16 && /\d/.test(word))];
  for (const variables of [env, { SECRET: values.join("\n") }]) learnSecrets(variables);
}

function readBundled(own: unknown): unknown {
  const bundled = readConfigFile(join(PACKAGE, "backends.json")) as Pick<Config, "backends">;
  for (const [name, entry] of Object.entries((own as Partial<Config> | null)?.backends ?? {})) {
    if (entry && Object.hasOwn(bundled.backends, name)) makeWayFor(entry, bundled.backends[name]);
  }
  return bundled;
}

/** What the user wrote for a CLI's one-way form would be lost in its conversation, and a wrapper may not pass one on. */
function makeWayFor(entry: Partial<Backend>, bundled: Backend): void {
  const sets = (own: unknown, ...keys: string[]): boolean => own === null || keys.some((key) => key in Object(own));
  // The user's own `null` must still find its key.
  const drop = (key: keyof Backend): boolean => entry[key] !== null && delete bundled[key];
  const program = basename(String(entry.command ?? bundled.command)).replace(/\.(exe|cmd|ps1)$/i, "");
  const isWrapper = program !== bundled.command && !entry.conversation;
  const modes = bundled.conversation?.modes as Data | undefined;
  for (const mode in modes) if (entry.modes === null || sets(entry.modes?.[mode], "args", "env")) delete modes[mode];
  if (isWrapper || sets(entry, "buildArgs", "resumeArgs", "modelArgs", "effortArgs", "files", "events", "protocol"))
    drop("conversation");
  if (isWrapper) drop("versionPattern");
  if (isWrapper && entry.buildArgs) drop("brief"); // It may be a shell.
}

/** The entry as it runs in a mode: with its `conversation` laid over it, unless that lists only other modes. */
export function inMode(backend: Backend, mode: string, servers: string[] = []): Backend {
  const { conversation, ...oneWay } = backend;
  const converses = conversation && (!isData(conversation.modes) || Object.hasOwn(conversation.modes, mode));
  const isNeeded = servers.length > 0 || !valueAt(conversation, `modes.${mode}.onlyForServers`);
  return converses && isNeeded ? withConversation(backend) : oneWay;
}

/** Its rules come before the entry's own, and a `null` with nothing to remove is harmless. */
function withConversation({ conversation, ...oneWay }: Backend): Backend {
  const entries = Object.entries(overlay(oneWay, conversation) as Data);
  const backend = Object.fromEntries(entries.filter(([, value]) => value !== null)) as Backend;
  const addsRules = conversation?.events && Array.isArray(backend.events);
  return addsRules ? { ...backend, events: [backend.events ?? [], oneWay.events ?? []].flat() } : backend;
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

/** Objects merge by key, and anything else replaces. `null` removes a key, but in `env` it stays, to withhold one. */
function overlay(base: unknown, own: unknown, name = ""): unknown {
  if (!isData(base) || !isData(own)) return own;
  const merged = new Map(Object.entries(base));
  for (const [key, value] of Object.entries(own)) {
    if (value !== null || name === "env" || !merged.delete(key)) merged.set(key, overlay(merged.get(key), value, key));
  }
  return Object.fromEntries(merged);
}

function findConfigFault({ backends, workspaces, mcpServers }: Config): string | undefined {
  for (const [name, backend] of Object.entries(backends)) {
    if (!/^\w[\w.-]{0,63}$/.test(name)) return `the backend name "${name}" must be up to 64 letters, digits, . _ or -`;
    const fault = findBackendFault(backend) ?? (backend.conversation && findConversationFault(backend));
    if (fault) return `backends.${name}.${fault}`;
  }
  for (const [name, server] of Object.entries(mcpServers)) {
    const fault = findServerFault(name, server);
    if (fault) return `mcpServers.${name} ${fault}`;
  }
  const relative = Object.keys(workspaces).find((path) => !isAbsolute(path));
  return relative === undefined ? undefined : `the key "${relative}" in workspaces must be an absolute path`;
}

/** The CLIs join a server's name to its tools' with two underscores, so a name cannot hold them. */
function findServerFault(name: string, { command, args, env, url, headers }: McpServer): string | undefined {
  if (!/^[a-z\d]+([_-][a-z\d]+)*$/i.test(name))
    return "must be named with letters and digits, and single _ or - between";
  if (url ? command || args || env : !command || headers)
    return "takes either command, args and env, or url and headers";
  if (command && !isProgram(command)) return "needs a command that is a bare name or an absolute path";
  return url && !(/^https?:/i.test(url) && URL.canParse(url))
    ? "needs a url that is an http or https address"
    : undefined;
}

function findConversationFault(backend: Backend): string | undefined {
  const conversing = withConversation(backend);
  const fault = findFault(conversing, BACKEND) ?? findBackendFault(conversing);
  return fault && `conversation.${fault}`;
}

const isProgram = (command: string): boolean => isAbsolute(command) || basename(command) === command;

function findBackendFault(backend: Backend): string | undefined {
  const { command, sessionPattern = "", versionPattern = "", events = [], files = {} } = backend;
  const isBroken = (pattern: string): boolean => !attempt(() => RegExp(pattern));
  if (!isProgram(command)) return "command must be a bare name or an absolute path";
  for (const key of ["buildArgs", "resumeArgs", "modelArgs", "effortArgs"] as const) {
    const misspelt = backend[key]?.find((arg) => /(^|=)< *\w+ *>$/.test(arg) && !arg.match(PLACEHOLDER));
    if (misspelt) return `${key} has the unknown placeholder ${misspelt.slice(misspelt.lastIndexOf("<"))}`;
  }
  if (uses(backend.buildArgs, "session")) return "buildArgs cannot use <session>, which belongs in resumeArgs";
  if (backend.protocol && uses(backend.buildArgs, "task"))
    return "buildArgs cannot use <task>, which the protocol carries";
  if (backend.modelArgs && !uses(backend.modelArgs, "model")) return "modelArgs must use <model>";
  if (backend.effortArgs && !uses(backend.effortArgs, "effort")) return "effortArgs must use <effort>";
  if (Object.keys(files).some((name) => !/^\w[\w.-]*$/.test(name))) return "files must have plain file names as keys";
  if (isBroken(sessionPattern)) return "sessionPattern is not a regular expression";
  if (isBroken(versionPattern)) return "versionPattern is not a regular expression";
  const broken = events.findIndex(({ match = {} }) => Object.values(match).some(isBroken));
  return broken < 0 ? undefined : `events[${broken}].match holds a text that is not a regular expression`;
}

export function findBackend({ backends }: Config, name: string): Backend {
  if (Object.hasOwn(backends, name)) return backends[name];
  invalid(`There is no backend "${name}". Configured: ${Object.keys(backends).join(", ") || "none"}.`);
}
