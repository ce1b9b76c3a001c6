// They go to a pinned repository, and run no command that a repository or a worker configured.
// A failed call throws: it is never read as "nothing changed".

import type { Stats } from "node:fs";
import { attempt, Failure, invalid, refuse } from "../basics/errors.mts";
import { crypto, fs, isAbsolute, join, os, WINDOWS } from "../basics/runtime.mts";
import { mask } from "../basics/secrets.mts";
import { having, mapOf, oneOf, TEXT, TEXTS, type TypeOf, WORDS } from "../basics/shapes.mts";
import type { Dictionary, Env } from "../basics/values.mts";
import { abortable, NEVER, together, withGrace } from "../basics/waits.mts";
import { runContained } from "../process-tree/containment.mts";
import { helperCommand } from "../process-tree/programs.mts";
import { type Capture, capture, describeExit, type Input, type Output } from "../process-tree/spawning.mts";
import { fromBytes, lstat, type Path, signatureOf, toBytes } from "./checkout-files.mts";

export const REPO = having(
  {
    root: WORDS,
    gitDir: WORDS,
    commonDir: WORDS,
    hash: oneOf("sha1", "sha256"),
    /** The filter commands in the user's own Git configuration when the repository was opened. */
    trusted: mapOf(TEXT),
    /** Settings that pin those, and switch off every other filter and every hook that is defined in configuration. */
    overrides: TEXTS,
    /** The filters that are switched off. Files under them are saved and compared as they are on disk. */
    muted: TEXTS,
  },
  {
    /** What the configuration's files were like when it was read, if that tells whether it has changed. */
    stamp: TEXT,
  },
);
export type Repo = TypeOf<typeof REPO>;
/** When to give up: as soon as `signal` aborts, and for clean-up, when one call has outlived `stop` for too long. */
type Limits = { signal: AbortSignal; stop?: AbortSignal };
export type Git = Repo & Limits;
export type GitOptions = { input?: Input; env?: Env; settings?: string[] };
/** A path's index entries, each "mode id stage": none, one, or the several of an unfinished merge. */
export type Stages = string[];

/** With nowhere to download from, Git LFS leaves a pointer whose object is absent as it is. */
const GIT_SETTINGS = `core.hooksPath=${WINDOWS ? "NUL" : "/dev/null"} core.fsmonitor= core.safecrlf=false core.longpaths=true
  core.useReplaceRefs=false gc.auto=0 maintenance.auto=false submodule.recurse=false log.showSignature=false
  lfs.url=file:///dev/null lfs.skipDownloadErrors=true`;
/** With no protocol allowed, a partial clone cannot fetch, and so cannot run a transport command. */
const GIT_ENV = { GIT_ALLOW_PROTOCOL: "none", GIT_OPTIONAL_LOCKS: "0", GIT_LITERAL_PATHSPECS: "1", LC_ALL: "C" };
/** Git LFS is a filter that runs further commands, which it too takes from Git's configuration. */
const COMMAND_SECTIONS = "filter|hook|lfs\\.extension|lfs\\.customtransfer";
const LIST_COMMANDS = ["config", "-z", "--show-scope", "--get-regexp", `^((${COMMAND_SECTIONS})\\..*\\.|include)`];
const RUNS_FILTERS = ["status", "diff-files", "update-index", "checkout-index", "reset", "add"];
export const GITLINK = "160000";
export const INTENT_TO_ADD = "intent";

export const terminated = (items: string[], end = "\0"): Buffer => toBytes(items.map((item) => item + end).join(""));
export const records = (output: string, end = "\0"): string[] => output.split(end).slice(0, -1);
export const stagesOf = (mode: string, id: string, stage = 0): Stages =>
  mode === "000000" ? [] : [`${mode} ${id} ${stage}`];
export const objectId = (repo: Repo, kind: string, bytes: Buffer = Buffer.alloc(0)): string =>
  crypto().createHash(repo.hash).update(`${kind} ${bytes.length}\0`).update(bytes).digest("hex");
/** Before the first commit there is only the empty tree. */
export const treeOf = (repo: Repo, commit: string): string => commit || objectId(repo, "tree");

async function callGit(
  folder: string,
  args: string[],
  options: GitOptions & Limits,
  run?: Capture["run"],
): Promise<Output> {
  const { settings = [], env, input, stop } = options;
  const flags = [...GIT_SETTINGS.split(/\s+/), ...settings].flatMap((setting) => ["-c", setting]);
  const call = async (signal: AbortSignal): Promise<Output> => {
    const command = helperCommand("git", ["-C", folder, ...flags, ...args], { ...GIT_ENV, ...env });
    const output = await capture(await abortable(command, signal), { run, signal, input });
    signal.throwIfAborted();
    return output;
  };
  if (!stop) return call(options.signal);
  const seconds = run ? 20 : 120;
  const late = new Failure("git_failed", `git ${args[0]} took over ${seconds} s. A filter or a disk may be hanging.`);
  return withGrace(stop, seconds * 1000, late, call);
}

/** For the few commands whose failure is an answer. */
export function tryGit(repo: Git, args: string[], { input, env, settings = [] }: GitOptions = {}): Promise<Output> {
  const pins = { GIT_DIR: repo.gitDir, GIT_COMMON_DIR: repo.commonDir, GIT_WORK_TREE: repo.root };
  const options = { ...repo, input, env: { ...pins, ...env }, settings: [...repo.overrides, ...settings] };
  // A filter may fork or hang, so it is contained; but not on Windows, where a job costs a second or more.
  const filters = !WINDOWS && RUNS_FILTERS.includes(args[0]) && Object.keys(repo.trusted).length > 0;
  return callGit(repo.root, args, options, filters ? runContained : undefined);
}

/** Returns stdout, one character a byte. `highest` is the highest exit status that is no failure. */
export function stdoutOf(command: string, output: Output, highest = 0): string {
  if (output.exitCode !== null && output.exitCode <= highest) return output.stdout.toString("latin1");
  const code = /No space left|Out of diskspace|quota exceeded/i.test(output.stderr) ? "disk_full" : "git_failed";
  refuse(code, `git ${command} ${describeExit(output)}: ${mask(output.stderr)}`);
}

export const git = async (repo: Git, args: string[], options?: GitOptions): Promise<string> =>
  stdoutOf(args[0], await tryGit(repo, args, options));
export const withoutLimits = ({ signal: _signal, stop: _stop, ...repo }: Git): Repo => repo;
/** Evidence is taken even after a run was stopped. */
export const patient = (repo: Repo, stop: AbortSignal): Git => ({ ...repo, signal: NEVER, stop });

export async function openRepo(folder: string, { signal, stop, trusted }: Limits & Partial<Repo>): Promise<Git> {
  if (!isAbsolute(folder) || folder.includes("\0")) invalid(`workspacePath must be an absolute path, not "${folder}".`);
  const questions = "--show-object-format --is-inside-work-tree --show-toplevel --git-dir --git-common-dir".split(" ");
  const began = Date.now();
  const [place, commands] = await together(
    callGit(folder, ["rev-parse", "--path-format=absolute", ...questions], { signal, stop }),
    callGit(folder, LIST_COMMANDS, { signal, stop }),
  );
  const [hash, inside, ...folders] = records(place.stdout.toString(), "\n");
  if (hash?.startsWith("--")) refuse("unsupported", "This Git is too old. Install Git 2.31 or later.");
  if (place.exitCode !== 0 && place.exitCode !== 128) {
    // Git's own failures have status 128. On a Mac without the developer tools, /usr/bin/git is only a stub.
    refuse(
      "system_error",
      `git ${describeExit(place)}: ${place.stderr} Install Git, or put a working one first on PATH.`,
    );
  }
  if (place.exitCode !== 0 || inside !== "true" || folders.length !== 3) {
    const cause = place.stderr || "it lies outside the working tree, or its name holds a line break";
    refuse("not_a_repository", `${folder} is not a folder in a usable Git checkout (${cause}). Check the path.`);
  }
  const [root, gitDir, commonDir] = folders.map((path) => fs.realpathSync.native(path));
  const repo = { root, gitDir, commonDir, hash: hash as Repo["hash"], ...pinCommands(commands, trusted), signal, stop };
  // Files that are included could be anywhere, and one that changed just now may have done so after it was read.
  const isPlain =
    !commands.stdout.includes("\0include") &&
    configurationFiles(repo).every((stats) => !stats || stats.ctimeMs < began - 20);
  return { ...repo, stamp: isPlain ? stampConfiguration(repo) : undefined };
}

function configurationFiles({ gitDir, commonDir }: Repo): (Stats | undefined)[] {
  const {
    HOME = os().homedir(),
    XDG_CONFIG_HOME,
    GIT_CONFIG_GLOBAL,
    GIT_CONFIG_SYSTEM = "/etc/gitconfig",
  } = process.env;
  const user = [
    GIT_CONFIG_GLOBAL ?? join(HOME, ".gitconfig"),
    join(XDG_CONFIG_HOME || join(HOME, ".config"), "git", "config"),
  ];
  const files = [GIT_CONFIG_SYSTEM, ...user, join(commonDir, "config"), join(gitDir, "config.worktree")];
  return files.map((file) => attempt(() => fs.statSync(file, { throwIfNoEntry: false })));
}

const stampConfiguration = (repo: Repo): string => configurationFiles(repo).map(signatureOf).join(" ");

/** Switches off whatever has since been added to any Git configuration, as a worker may have done. */
export async function repin(repo: Git): Promise<Git> {
  if (repo.stamp === stampConfiguration(repo)) return repo;
  return {
    ...repo,
    stamp: undefined,
    ...pinCommands(await tryGit({ ...repo, overrides: [] }, LIST_COMMANDS), repo.trusted),
  };
}

function pinCommands(listing: Output, pinned?: Dictionary): Pick<Repo, "trusted" | "overrides" | "muted"> {
  const [trusted, overrides, muted] = [{ ...pinned }, [] as string[], [] as string[]];
  const row = RegExp(String.raw`(\w+)\0((${COMMAND_SECTIONS})\.([^\n\0]*)\.([\w-]+))\n?([^\0]*)\0`, "g");
  // Git lists the user's own files before the repository's.
  for (const [, scope, setting, section, name, key, value] of fromBytes(stdoutOf("config", listing, 1)).matchAll(row)) {
    if (/[=\ufffd]/.test(name)) refuse("git_failed", `Git's ${section} "${name}" cannot be switched off. Rename it.`);
    if (section === "hook") overrides.push(`hook.${name}.enabled=false`);
    if (section === "hook" || !["clean", "smudge", "process", "path"].includes(key)) continue;
    if (!pinned && scope !== "local" && scope !== "worktree") trusted[setting] = value;
    if (setting in trusted) continue;
    overrides.push(`${setting}=`, `filter.${name}.required=false`);
    muted.push(name);
  }
  overrides.push(...Object.entries(trusted).map(([setting, value]) => `${setting}=${value}`));
  return { trusted, overrides, muted };
}

/** Options under which Git uses a scratch index, and writes objects only to `objects`. */
export function privately(repo: Repo, objects: string, index: string): GitOptions {
  const alternate = JSON.stringify(join(repo.commonDir, "objects")); // Quoted, as it may hold the list separator.
  const env = { GIT_INDEX_FILE: index, GIT_OBJECT_DIRECTORY: objects, GIT_ALTERNATE_OBJECT_DIRECTORIES: alternate };
  const off = ["sparseCheckout", "splitIndex", "untrackedCache", "ignoreCase", "ignoreStat"];
  const settings = [...off.map((name) => `core.${name}=false`), `core.protectNTFS=${WINDOWS}`];
  return { env, settings: [...settings, "core.looseCompression=0", "core.fsync=none"] };
}

/** Replaces whatever the index has for these paths. */
export async function setIndex(repo: Git, entries: [Path, Stages][], options: GitOptions = {}): Promise<void> {
  if (entries.length === 0) return;
  const removals = entries.map(([path]) => `0 ${"0".repeat(repo.hash === "sha256" ? 64 : 40)} 0\t${path}`);
  const real = entries.filter(([, stages]) => stages[0] !== INTENT_TO_ADD);
  const lines = real.flatMap(([path, stages]) => stages.map((stage) => `${stage}\t${path}`));
  await git(repo, ["update-index", "-z", "--index-info"], { ...options, input: terminated([...removals, ...lines]) });
  const intended = entries.filter(([path, [first]]) => first === INTENT_TO_ADD && lstat(repo.root, path));
  const add = ["add", "--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul"];
  if (intended.length > 0) await git(repo, add, { ...options, input: terminated(intended.map(([path]) => path)) });
}

/** Sets or clears one flag of these paths' index entries. */
export async function flagEntries(repo: Git, flag: string, names: Path[]): Promise<void> {
  if (names.length > 0) await git(repo, ["update-index", flag, "-z", "--stdin"], { input: terminated(names) });
}

export async function readIndex(repo: Git, options?: GitOptions): Promise<Map<Path, string>> {
  const rows = records(await git(repo, ["ls-files", "-z", "--stage"], options));
  return new Map(rows.map((row) => [row.slice(row.indexOf("\t") + 1), row.slice(0, row.indexOf("\t"))]));
}
