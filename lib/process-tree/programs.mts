// A program is found on absolute PATH entries only, so that a repository cannot supply one, and inherits neither
// Git's routing nor the host's own session.

import { attempt, refuse, succeeds } from "../basics/errors.mts";
import { readRange } from "../basics/files.mts";
import { dirname, fs, isAbsolute, join, paths, WINDOWS } from "../basics/runtime.mts";
import type { Env } from "../basics/values.mts";

export type Command = { file: string; args: string[]; cwd: string; env: Env; verbatim?: boolean };

const WITHHELD = String.raw`
  GIT_(COMMON_)?DIR GIT_(IMPLICIT_)?WORK_TREE GIT_(INDEX|GRAFT|SHALLOW)_FILE GIT_\w*OBJECT_DIRECTOR\w+ GIT_NAMESPACE
  GIT_PREFIX GIT_CONFIG(_PARAMETERS)? GIT_QUARANTINE_PATH GIT_DIFF_OPTS GIT_ATTR_SOURCE GIT_\w+_PATHSPECS OLDPWD
  CLAUDECODE CLAUDE_(PID|PROJECT_DIR|PLUGIN_\w+) CLAUDE_CODE_(\w*SESSION\w*|MESSAGING_\w+|CHILD_\w+|ENTRYPOINT|SSE_PORT)
  CODEX_(THREAD_ID|SESSION_ID|CI|SANDBOX\w*) COPILOT_(AGENT_SESSION_ID|LOADER_PID|CLI|CLI_\w+) OPENCODE(_PID)?
  GEMINI_CLI(_NO_RELAUNCH|_TRUST_WORKSPACE)? KIMI_CODE_SESSION_ID PLUGIN_(ROOT|DATA)
  QWEN_CODE_(SESSION_ID|PROJECT_DIR|LAUNCHER_PID|NO_RELAUNCH|PRIVATE_\w+|MODEL(_IDENTITY)?|STARTUP_VERSION|CLI)`;
let inherited: Env | undefined;

/** On Windows, a path with no drive depends on the current one. */
const ROOTED = WINDOWS ? /^([a-z]:[\\/]|[\\/]{2})/i : /^\//;
export const searchPath = (list = ""): string[] =>
  (WINDOWS ? list.replaceAll('"', "") : list).split(paths.delimiter).filter((entry) => ROOTED.test(entry));

/** Windows ignores the case of variable names, so there they are all spelt in capitals. */
const toEnv = (variables: [string, string | undefined][]): Env =>
  Object.fromEntries(variables.map(([name, value = ""]) => [WINDOWS ? name.toUpperCase() : name, value]));

export function childEnvironment(cwd: string, extra: Env = {}): Env {
  if (!inherited) {
    const withheld = RegExp(`^(${WITHHELD.trim().split(/\s+/).join("|")})$`, "i");
    inherited = toEnv(Object.entries(process.env).filter(([name]) => !withheld.test(name)));
  }
  const env = { ...inherited, ...toEnv(Object.entries(extra)) };
  // An empty PATH would mean the current folder.
  return { ...env, PATH: searchPath(env.PATH).join(paths.delimiter) || dirname(process.execPath), PWD: cwd };
}

export async function findProgram(name: string, folders: string[]): Promise<string | undefined> {
  const endings = WINDOWS && !/\.(exe|com|cmd|bat|ps1)$/i.test(name) ? [".exe", ".com", ".cmd", ".bat", ".ps1"] : [""];
  const stems = isAbsolute(name) ? [name] : folders.map((folder) => join(folder, name));
  for (const file of stems.flatMap((stem) => endings.map((ending) => stem + ending))) {
    // Asynchronous, so that a stalled network folder on PATH blocks neither the deadline nor other calls.
    const stats = await fs.promises.stat(file).catch(() => undefined);
    if (stats?.isFile() && succeeds(() => fs.accessSync(file, fs.constants.X_OK))) return file;
  }
  return undefined;
}

/**
 * A desktop host's short PATH may have no `node`, or an old one. A Node script gets the one that is installed beside
 * it, as under nvm, and any command that would have none gets the server's own.
 */
export async function withNode(command: Command): Promise<Command> {
  const [folders, beside] = [searchPath(command.env.PATH), dirname(command.file)];
  const firstLine = (): string => readRange(fs.realpathSync(command.file), 0, 100).bytes.toString();
  const wantsItsOwn = !folders.includes(beside) && /^#!.*\benv\b.* node\b/.test(attempt(firstLine) ?? "");
  if (wantsItsOwn && (await findProgram("node", [beside]))) folders.unshift(beside);
  else if (!(await findProgram("node", folders))) folders.push(dirname(process.execPath));
  return { ...command, env: { ...command.env, PATH: folders.join(paths.delimiter) } };
}

const helpers = new Map<string, string | undefined>();

/** Unlike a backend, one of the bridge's own helpers is looked for again only if it has gone. */
export async function findHelper(name: string, also: string[] = []): Promise<string | undefined> {
  const known = helpers.get(name);
  if (known && fs.existsSync(known)) return known;
  helpers.set(name, await findProgram(name, [...searchPath(process.env.PATH), ...also]));
  return helpers.get(name);
}

export async function helperCommand(name: string, args: string[], env: Env = {}): Promise<Command> {
  const file = await findHelper(name, name === "git" ? [] : ["/usr/bin", "/bin", "/usr/sbin"]);
  if (!file) refuse("system_error", `${name} was not found. Install it, or add its folder to PATH.`);
  return { file, args, cwd: dirname(file), env: childEnvironment(dirname(file), env) };
}

/** Runs Node outside any checkout, and without the user's preloads. */
export function nodeCommand(...args: string[]): Command {
  const [file, cwd] = [process.execPath, dirname(process.execPath)];
  return { file, args, cwd, env: childEnvironment(cwd, { NODE_OPTIONS: "" }) };
}

export const system32 = (...names: string[]): string =>
  join(process.env.SystemRoot ?? "C:\\Windows", "System32", ...names);

export function shellCommand(line: string, cwd: string, env = childEnvironment(cwd)): Command {
  if (!WINDOWS) return { file: "/bin/sh", args: ["-c", line], cwd, env };
  return { file: system32("cmd.exe"), args: ["/d", "/s", "/c", `"${line}"`], cwd, env, verbatim: true };
}

/** A stale PSModulePath or LIB breaks Windows PowerShell 5.1. */
export function powerShell(args: string[], cwd: string, { PSMODULEPATH: _modules, LIB: _lib, ...env }: Env): Command {
  const file = system32("WindowsPowerShell", "v1.0", "powershell.exe");
  return { file, args: ["-NoProfile", "-NonInteractive", "-ExecutionPolicy", "Bypass", ...args], cwd, env };
}
