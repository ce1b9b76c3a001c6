// They call the same functions as the tools, and take the tools' arguments as flags.

import { listTickets, livenessOf } from "../../workspace-lock.mts";
import { adviseInCommands, flagOf } from "../basics/advice.mts";
import { RESULT_BYTES, type Result, toJson } from "../basics/budget.mts";
import { codeOf, Failure, messageOf, refuse } from "../basics/errors.mts";
import { removeAll } from "../basics/files.mts";
import { NAME, paths, require, VERSION } from "../basics/runtime.mts";
import { BOOLEAN, type Fields } from "../basics/shapes.mts";
import { type Data, plural } from "../basics/values.mts";
import { abortable, NEVER, together } from "../basics/waits.mts";
import { openRepo } from "../git/calls.mts";
import { type Call, findRun, shutdown, startRun, waitForRuns } from "../runs/lifecycle.mts";
import { describeHolder, lockOf, worktreeListLock } from "../runs/locks.mts";
import { type Delegation, prepareOrder } from "../runs/order.mts";
import { isOk, isUnderWay } from "../runs/record.mts";
import { recoverOwner } from "../runs/recovery.mts";
import { PART, type PartRequest, readPart } from "../tools/pages.mts";
import { describeFailure, describeRuns, listRuns } from "../tools/results.mts";
import {
  callTool,
  checkArguments,
  described,
  ELSEWHERE,
  findTool,
  flag,
  LONGEST_WAIT_MS,
  MOST_COMPARED,
  type Tool,
  textArg,
} from "../tools/table.mts";
import {
  printable,
  type ShownRun,
  showBackends,
  showDecision,
  showPart,
  showProgress,
  showRows,
  showRuns,
  showUnlocked,
} from "./output.mts";

type Invoked = { words: string[]; args: Data; json: boolean; call: Call };
type Action = (invoked: Invoked) => Promise<Result>;
/** In `usage`, a word in brackets may be left out, and one with "..." may be repeated. */
type TerminalCommand = [usage: string, summary: string, flags: Fields, run: Action, show: (result: Data) => string[]];

const callByName = (name: string, args: Data, call: Call): Promise<Result> =>
  callTool(findTool(name) as Tool, args, call);
const inHere = (args: Data): Data => (args.continueRunId ? args : { workspacePath: process.cwd(), ...args });
const usageFailure = (message: string): Failure => new Failure("usage", `${message} See "${NAME} --help".`);

function onRun(name: string): Action {
  return ({ words: [runId], args, call }) => callByName(name, { ...args, runId }, call);
}

/** A function, so that a server does not pay for it at start-up. */
function terminalCommands(): Record<string, TerminalCommand> {
  const { task: _task, waitMs: _waitMs, ...delegation } = findTool("delegate_task")?.input.properties ?? {};
  const here = { workspacePath: textArg("The checkout, or a folder in it. Default: the current folder.") };
  const part = { part: described(PART, `One of ${PART.enum?.join(", ")}. Default: patch.`) };
  const force = { force: flag("Even if it holds other work.") };
  const running = { ...delegation, ...here };
  const backends: Action = ({ words: [backend], call }) =>
    callByName("list_backends", backend ? { backend } : {}, call);
  const runs: Action = ({ args, call }) => callByName("workspace_status", inHere(args), call);
  const showListed = (result: Data): string[] => showRows(result.runs as ShownRun[]);
  return {
    run: ["[BACKENDS] TASK", "Delegate a task (- for stdin). a,b,c compares them.", running, delegate, showRuns],
    backends: ["[BACKEND]", "Show which CLIs are ready.", {}, backends, showBackends],
    runs: ["", "List the checkout's active and latest runs.", here, runs, showListed],
    watch: ["[RUN...]", "Follow runs to their end; by default, the checkout's live ones.", here, watch, showRuns],
    diff: ["RUN [PATH]", "Print a run's patch (PATH is from the checkout's top).", part, printPart, showPart],
    cancel: ["RUN", "Stop a run, keeping its edits so far.", {}, onRun("cancel_run"), showRuns],
    apply: ["RUN", "Bring in an isolated or undone run's changes.", ELSEWHERE, onRun("apply_run"), showDecision],
    undo: ["RUN", "Take a run's changes back out.", ELSEWHERE, onRun("undo_run"), showDecision],
    discard: ["RUN", "Remove an isolated run's worktree.", force, onRun("discard_run"), showDecision],
    unlock: ["", "Clear a lock whose owner cannot be observed.", here, unlock, showUnlocked],
  };
}

async function delegate({ words, args, call }: Invoked): Promise<Result> {
  const backends = [...((args.backend as string[]) ?? []), ...words.slice(0, -1)].flatMap((list) => list.split(","));
  const hasBackend = backends.length > 0 || args.continueRunId;
  if (!hasBackend) throw usageFailure("run takes a backend and then one task, in quotes.");
  if (backends.length > MOST_COMPARED) throw usageFailure(`run compares at most ${MOST_COMPARED} backends.`);
  const readInput = (): Promise<string> => abortable(require("node:stream/consumers").text(process.stdin), call.signal);
  const request: Data = { ...inHere(args), task: words.at(-1) === "-" ? await readInput() : words.at(-1) };
  if (backends.length === 1) request.backend = backends[0];
  if (backends.length < 2) return callByName("delegate_task", { ...request, waitMs: LONGEST_WAIT_MS }, call);
  if (args.continueRunId) throw usageFailure("A follow-up goes to one backend.");
  const requests = backends.map((backend) => ({ ...request, backend, isolate: true }) as Delegation);
  return delegateToEach(requests, call);
}

async function delegateToEach(requests: Delegation[], call: Call): Promise<Result> {
  for (const each of requests) {
    checkArguments(findTool("delegate_task") as Tool, each);
    await prepareOrder(each, undefined, call.signal); // So that a mistake in one starts none.
  }
  const started = await together(...requests.map((each) => startRun(each, call.signal)));
  const runIds = started.map(({ record }) => record.run.runId);
  // Ctrl-C cancels the runs, which then end by themselves and are still worth showing.
  return follow(runIds, { ...call, signal: NEVER });
}

async function follow(runIds: string[], call: Call): Promise<Result> {
  const found = await waitForRuns(runIds, Infinity, call);
  return { ...describeRuns(found, RESULT_BYTES * found.length), ok: found.every(isOk) };
}

async function watch({ words, args, call }: Invoked): Promise<Result> {
  if (words.length > MOST_COMPARED) throw usageFailure(`watch follows at most ${MOST_COMPARED} runs.`);
  if (words.length > 0) return follow(words, call);
  const { root } = await openRepo(inHere(args).workspacePath as string, call);
  const live = (await listRuns(root, call.signal)).filter(isUnderWay).map(({ runId }) => runId as string);
  return follow(live.slice(0, MOST_COMPARED), call);
}

/** A patch that goes to a pipe is written exactly, so that it applies. */
async function printPart({ words: [runId, path], args, json, call }: Invoked): Promise<Result> {
  const request = { runId, part: "patch", ...args, ...(path !== undefined && { path }) } as PartRequest;
  checkArguments(findTool("read_run") as Tool, request);
  const raw = request.part === "patch" && !json && !process.stdout.isTTY;
  const { bytes } = readPart(await findRun(runId, call.signal), request, Infinity, raw && path === undefined);
  if (raw) process.stdout.write(bytes);
  return { ok: true, runId, part: request.part, text: raw ? "" : bytes.toString(), nextOffset: null };
}

/** Clears the tickets of owners that cannot be observed. A live one is never displaced; a dead one is recovered. */
async function unlock({ args, call: { signal } }: Invoked): Promise<Result> {
  const repo = await openRepo(inHere(args).workspacePath as string, { signal });
  const cleared: string[] = [];
  for (const ticket of [lockOf(repo), worktreeListLock(repo)].flatMap(listTickets)) {
    const { owner, path } = ticket;
    const liveness = owner ? livenessOf(owner) : "unknown";
    const alive = liveness === "alive" || (owner && liveness === "dead" && !(await recoverOwner(owner, signal)));
    if (alive && cleared.length > 0) break;
    if (alive) refuse("busy", `The lock is held by ${describeHolder(ticket)}, which is alive. Cancel it, or wait.`);
    removeAll(path);
    cleared.push(describeHolder(ticket));
  }
  return { ok: true, worktreeRoot: repo.root, cleared };
}

function showHelp(commands: Record<string, TerminalCommand>, name: string): string[] {
  const wrap = (words: string): string => words.replace(/(.{1,50})(?: |$)/g, `$1\n${" ".repeat(29)}`).trimEnd();
  const line = (left: string, right = ""): string =>
    `  ${left.padEnd(27)}${wrap(right.replace(" Default false.", ""))}`;
  if (!Object.hasOwn(commands, name)) {
    const rows = Object.entries(commands).map(([each, [usage, summary]]) => line(`${each} ${usage}`, summary));
    const closing = "Each takes --json and --help. Exit status: 0 success, 1 failure, 2 bad usage.";
    return [`Usage: ${NAME} COMMAND`, "With no command, it serves MCP on stdio.", "", ...rows, "", closing];
  }
  const [usage, summary, flags] = commands[name];
  const rows = Object.entries({ ...flags, json: described(BOOLEAN, "Print the result as JSON.") }).map(
    ([each, shape]) => line(`--${flagOf(each)}${shape.type === "boolean" ? "" : " VALUE"}`, shape.description),
  );
  return [`Usage: ${NAME} ${name} ${usage}`.trim(), summary, "", ...rows];
}

/** Turns flags into a tool's arguments. The tool then checks them, as it would a host's. */
function parseCommandLine([usage, , flags]: TerminalCommand, argv: string[]): { words: string[]; args: Data } {
  const options: Data = { json: { type: "boolean" } };
  for (const [name, { type }] of Object.entries(flags)) {
    options[flagOf(name)] = {
      type: type === "boolean" ? type : "string",
      multiple: name === "backend" || type === "array",
    };
  }
  const { parseArgs } = require("node:util");
  const { values, positionals: words } = parseArgs({ args: argv, options, allowPositionals: true });
  const slots = usage.split(" ").filter(Boolean);
  const most = usage.includes("...") ? Infinity : slots.length;
  if (words.length < slots.filter((slot) => !slot.startsWith("[")).length || words.length > most) {
    const quoting = usage.includes("TASK") ? " Put the task in quotes." : "";
    throw usageFailure(`Expected ${usage || "no arguments"}, but got ${plural(words.length, "argument")}.${quoting}`);
  }
  const args: Data = {};
  for (const name of Object.keys(flags).filter((each) => flagOf(each) in values)) {
    const value = values[flagOf(name)];
    const isNumber = flags[name].type === "integer" && /^\d+$/.test(value);
    args[name] = isNumber ? Number(value) : name === "workspacePath" ? paths.resolve(value) : value;
  }
  return { words, args };
}

/** Returns the lines for stdout, and the exit status. */
export async function runTerminal([name, ...argv]: string[]): Promise<[string[], number]> {
  const commands = terminalCommands();
  const options = [name, ...(argv.includes("--") ? argv.slice(0, argv.indexOf("--")) : argv)];
  const json = options.includes("--json");
  if (process.stderr.isTTY) process.once("SIGINT", () => process.stderr.write("\n")); // After the terminal's ^C.
  process.stderr.on("error", () => {}); // Whoever read the activity may have gone; the run goes on.
  if (options.includes("--help") || options.includes("-h") || name === "help") return [showHelp(commands, name), 0];
  if (!json) adviseInCommands();
  if (name === "--version") return [[VERSION], 0];
  let result: Result;
  try {
    if (!Object.hasOwn(commands, name)) throw usageFailure(`There is no command "${name}".`);
    const [, , , run, show] = commands[name];
    const call = { signal: shutdown.signal, progress: json ? () => {} : showProgress() };
    result = await run({ ...parseCommandLine(commands[name], argv), json, call });
    if (!json && (result.ok || result.status || result.runs)) return [show(result), result.ok ? 0 : 1];
  } catch (error) {
    result = describeFailure(codeOf(error)?.startsWith("ERR_PARSE_ARGS") ? usageFailure(messageOf(error)) : error);
  }
  if (!json) process.stderr.write(`${NAME}: ${printable(String(result.error))}\n`);
  const isMisuse = result.code === "usage" || result.code === "invalid_argument";
  return [json ? [toJson(result, 2)] : [], result.ok ? 0 : isMisuse ? 2 : 1];
}
