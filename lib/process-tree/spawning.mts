// Every process starts in `startProcess`, by absolute path. A failure to start is reported as what it is.

import type { ChildProcess, SpawnOptions } from "node:child_process";
import type { Readable } from "node:stream";
import { codeOf, refuse } from "../basics/errors.mts";
import { removeAll } from "../basics/files.mts";
import { fs, isAbsolute, require, WINDOWS } from "../basics/runtime.mts";
import { LONGEST_SECRET, mask, type Sink } from "../basics/secrets.mts";
import type { Dictionary, Env } from "../basics/values.mts";
import { abortable, atMost, NEVER } from "../basics/waits.mts";
import { type Command, childEnvironment, findProgram, helperCommand, searchPath } from "./programs.mts";
import { unwrapScript } from "./windows-scripts.mts";

export type Exit = { exitCode: number | null; signal?: string };
export type Output = Exit & { stdout: Buffer; stderr: string };
export type Input = string | Buffer | Readable;
export type Streams = { input: Input; stdout(chunk: Buffer): void; stderr(chunk: Buffer): void };
/** `limit` is how much of stdout to keep. */
export type Capture = { run?: typeof runPlain; signal?: AbortSignal; input?: Input; limit?: number };

export async function backendCommand(name: string, args: string[], cwd: string, extra?: Env): Promise<Command> {
  const env = childEnvironment(cwd, extra);
  const file = await findProgram(name, searchPath(env.PATH));
  if (file) return WINDOWS ? unwrapScript({ file, args, cwd, env }) : { file, args, cwd, env };
  const where = isAbsolute(name) ? "" : ` Looked in: ${searchPath(env.PATH).join(", ")}.`;
  const remedy = `Install it, or give its absolute path as "command" in the user's backends.json.`;
  refuse("backend_unavailable", `"${name}" was not found, or is not executable. ${remedy}${where}`);
}

/** Except on Windows, the process leads a session of its own. */
export async function startProcess(command: Command, options: SpawnOptions = {}): Promise<ChildProcess> {
  const { file, args, cwd, env, verbatim } = command;
  const settings = { cwd, env, detached: !WINDOWS, windowsHide: true, windowsVerbatimArguments: verbatim, ...options };
  try {
    const child: ChildProcess = require("node:child_process").spawn(file, args, settings);
    if (child.pid === undefined) await new Promise((_resolve, reject) => child.once("error", reject));
    for (const emitter of [child, ...child.stdio]) emitter?.on("error", () => {}); // It may not read its input.
    return child;
  } catch (error) {
    refuseToStart(file, codeOf(error));
  }
}

export function refuseToStart(file: string, code = "unknown error"): never {
  const causes: Dictionary = {
    E2BIG: "its argument list is too long (E2BIG). Shorten the task",
    ENOENT: "it, its interpreter or its working folder is missing (ENOENT)",
  };
  refuse("backend_unavailable", `${file} could not start: ${causes[code] ?? code}.`);
}

export const exitOf = (child: ChildProcess, event = "exit"): Promise<Exit> =>
  new Promise((resolve) => child.once(event, (exitCode, signal) => resolve({ exitCode, signal: signal ?? undefined })));
export const describeExit = ({ exitCode, signal }: Exit): string =>
  signal ? `was killed by ${signal}` : `exited with status ${exitCode ?? "unknown"}`;

export function connect({ stdin, stdout, stderr }: ChildProcess, streams: Streams): void {
  const { input } = streams;
  stdout?.on("data", streams.stdout).on("end", () => streams.stdout(Buffer.alloc(0))); // An empty chunk is the end.
  stderr?.on("data", streams.stderr);
  if (typeof input === "string" || Buffer.isBuffer(input)) stdin?.end(input);
  else if (stdin) input.on("error", () => stdin.end()).pipe(stdin);
}

export function closePipes(child: ChildProcess): void {
  for (const stream of child.stdio) stream?.destroy();
}

/** For programs that start nothing of anyone else's. */
async function runPlain(command: Command, streams: Streams, signal: AbortSignal): Promise<Exit> {
  signal.throwIfAborted();
  const child = await startProcess(command, { stdio: [streams.input === "" ? "ignore" : "pipe", "pipe", "pipe"] });
  connect(child, streams);
  return abortable(exitOf(child, "close"), signal).finally(() => child.kill()); // Harmless once it has exited.
}

/** Collects stdout, and the masked end of stderr. */
export async function capture(command: Command, options: Capture = {}): Promise<Output> {
  const { run = runPlain, signal = NEVER, input = "", limit = Infinity } = options;
  const chunks: Buffer[] = [];
  let size = 0;
  let errors = Buffer.alloc(0);
  const stdout = (chunk: Buffer): void => {
    if (size < limit) chunks.push(chunk);
    size += chunk.length;
  };
  const stderr = (chunk: Buffer): void => {
    errors = Buffer.concat([errors, chunk]).subarray(-2 * LONGEST_SECRET);
  };
  const exit = await run(command, { input, stdout, stderr }, signal);
  return { ...exit, stdout: Buffer.concat(chunks), stderr: mask(errors.toString()).trim().slice(-2000) };
}

export async function makeFifo(path: string): Promise<void> {
  const { exitCode, stderr } = await capture(await helperCommand("mkfifo", [path]));
  if (exitCode !== 0) refuse("system_error", `The state folder is unusable: ${stderr}`);
}

/** Node's pipes are sockets, which Linux cannot reopen, as a script's `> /dev/stderr` does. A FIFO it can. */
const REDIRECT = 'out=$1; shift; exec "$@" </dev/null >"$out" 2>&1';

type Runner<T> = (command: Command) => Promise<T>;

/** Has `run` run a command whose output goes to `sink` by way of a FIFO at `path`. */
export async function throughFifo<T>(path: string, sink: Sink, command: Command, run: Runner<T>): Promise<T> {
  if (process.platform !== "linux") return run(command);
  await makeFifo(path);
  const fd = fs.openSync(path, fs.constants.O_RDONLY | fs.constants.O_NONBLOCK);
  const writer = fs.openSync(path, "w"); // Or the reader could meet the end before the command has begun.
  const reader: Readable = new (require("node:net").Socket)({ fd, writable: false });
  const closed = new Promise((resolve) => reader.on("data", sink.write).on("error", resolve).on("close", resolve));
  try {
    const args = ["-c", REDIRECT, "sh", path, command.file, ...command.args];
    return await run({ ...command, file: "/bin/sh", args });
  } finally {
    fs.closeSync(writer);
    await atMost(1000, closed);
    reader.destroy();
    sink.flush();
    removeAll(path);
  }
}
