// The terminal's commands call the same functions as the tools, and take the tools' arguments as flags.

import { listTickets, livenessOf } from "../../workspace-lock.mts";
import type { ToolName } from "../basics/advice.mts";
import { RESULT_BYTES, type Result } from "../basics/budget.mts";
import { Failure, refuse } from "../basics/errors.mts";
import { removeAll } from "../basics/files.mts";
import { NAME, require } from "../basics/runtime.mts";
import type { Fields } from "../basics/shapes.mts";
import type { Data } from "../basics/values.mts";
import { abortable, NEVER, together } from "../basics/waits.mts";
import { openRepo } from "../git/calls.mts";
import { isDetached, launchRun } from "../runs/detach.mts";
import { type Call, findRun, waitForRuns } from "../runs/lifecycle.mts";
import { describeHolder, lockOf } from "../runs/locks.mts";
import { type Delegation, prepareOrder } from "../runs/order.mts";
import { isOk, isUnderWay } from "../runs/record.mts";
import { recoverOwner } from "../runs/recovery.mts";
import { listRuns } from "../tools/listing.mts";
import { PART, type PartRequest, readPart } from "../tools/pages.mts";
import { describeRuns } from "../tools/results.mts";
import {
  callTool,
  checkArguments,
  described,
  findTool,
  flag,
  LONGEST_WAIT_MS,
  MOST_COMPARED,
  type Tool,
  textArg,
} from "../tools/table.mts";
import { READ_ONLY } from "../workers/configuration.mts";
import { showBackends, showDecision, showListing, showPart, showRuns, showSteered, showUnlocked } from "./output.mts";

type Invoked = { words: string[]; args: Data; json: boolean; call: Call };
type Action = (invoked: Invoked) => Promise<Result>;
/** In `usage`, a word in brackets may be left out, and one with "..." may be repeated. */
export type TerminalCommand = [
  usage: string,
  summary: string,
  flags: Fields,
  run: Action,
  show: (result: Data) => string[],
];

const callByName = (name: string, args: Data, call: Call): Promise<Result> =>
  callTool(findTool(name) as Tool, args, call);
const inHere = (args: Data): Data => (args.continueRunId ? args : { workspacePath: process.cwd(), ...args });
export const usageFailure = (message: string): Failure => new Failure("usage", `${message} See "${NAME} --help".`);

/** A command that is one tool, given a run. The tool's other arguments are its flags, or the words after the run. */
function onRun(name: ToolName, usage: string, summary: string, show: TerminalCommand[4]): TerminalCommand {
  const { properties = {}, required = [] } = (findTool(name) as Tool).input;
  const flags = Object.fromEntries(Object.entries(properties).filter(([key]) => !required.includes(key)));
  const run: Action = ({ words, args, call }) =>
    callByName(name, { ...args, ...Object.fromEntries(required.map((key, at) => [key, words[at]])) }, call);
  return [usage, summary, flags, run, show];
}

/** A function, so that a server does not pay for it at start-up. */
export function terminalCommands(): Record<string, TerminalCommand> {
  const { task: _task, waitMs: _waitMs, ...delegation } = findTool("delegate_task")?.input.properties ?? {};
  const here = { workspacePath: textArg("The checkout, or a folder in it. Default: the current folder.") };
  const part = { part: described(PART, `One of ${PART.enum?.join(", ")}. Default: patch.`) };
  const listing = { ...here, all: flag("Every run, not only the latest.") };
  const running = { ...delegation, ...here };
  const backends: Action = ({ words: [backend], call }) =>
    callByName("list_backends", backend ? { backend } : {}, call);
  return {
    run: [
      "[BACKENDS] TASK",
      "Delegate a task (- for stdin). Several backends, as in claude,codex, are compared.",
      running,
      delegate,
      showRuns,
    ],
    backends: ["[BACKEND]", "Show which CLIs are ready.", {}, backends, showBackends],
    runs: ["", "List the checkout's live and latest runs.", listing, listHere, showListing],
    watch: ["[RUN...]", "Follow runs to their end; by default, the checkout's live ones.", here, watch, showRuns],
    diff: [
      "RUN [PATH]",
      "Print a run's patch, even while it is live, or another part. PATH is from the checkout's top.",
      part,
      printPart,
      showPart,
    ],
    steer: onRun("steer_run", "RUN MESSAGE", "Give a live run further words.", showSteered),
    cancel: onRun("cancel_run", "RUN", "Stop a run, keeping its edits so far.", showRuns),
    apply: onRun("apply_run", "RUN", "Bring in a run's changes, or some of them.", showDecision),
    undo: onRun("undo_run", "RUN", "Take a run's changes back out.", showDecision),
    discard: onRun("discard_run", "RUN", "Drop an isolated run, and remove its copy.", showDecision),
    unlock: ["", "Clear a lock whose owner cannot be observed.", here, unlock, showUnlocked],
  };
}

async function listHere({ args: { all, ...args }, call }: Invoked): Promise<Result> {
  if (!all) return callByName("workspace_status", inHere(args), call);
  const { root } = await openRepo(inHere(args).workspacePath as string, call);
  return { ok: true, worktreeRoot: root, ...(await listRuns(root, call.signal, 0, Infinity)) };
}

async function delegate({ words, args, call }: Invoked): Promise<Result> {
  const backends = [...((args.backend as string[]) ?? []), ...words.slice(0, -1)].flatMap((list) => list.split(","));
  const hasBackend = backends.length > 0 || args.continueRunId;
  if (!hasBackend) throw usageFailure("run takes a backend and then one task, in quotes.");
  if (backends.length > MOST_COMPARED) throw usageFailure(`run compares at most ${MOST_COMPARED} backends.`);
  const readInput = (): Promise<string> => abortable(require("node:stream/consumers").text(process.stdin), call.signal);
  const request: Data = { ...inHere(args), task: words.at(-1) === "-" ? await readInput() : words.at(-1) };
  if (backends.length === 1) request.backend = backends[0];
  const waitMs = isDetached(request as Delegation) ? 0 : LONGEST_WAIT_MS;
  if (backends.length < 2) return callByName("delegate_task", { ...request, waitMs }, call);
  if (args.continueRunId) throw usageFailure("A follow-up goes to one backend.");
  const isolation = request.mode === READ_ONLY ? {} : { isolate: true }; // Reviewers can share the checkout.
  const requests = backends.map((backend) => ({ ...request, backend, ...isolation }) as Delegation);
  return delegateToEach(requests, call);
}

async function delegateToEach(requests: Delegation[], call: Call): Promise<Result> {
  for (const each of requests) {
    checkArguments(findTool("delegate_task") as Tool, each);
    await prepareOrder(each, undefined, call); // So that a mistake in one starts none.
  }
  const runIds = await together(...requests.map((each) => launchRun(each, call)));
  // Ctrl-C cancels the runs, which then end by themselves and are still worth showing.
  return follow(runIds, { ...call, signal: NEVER }, requests[0].detach ? 0 : Infinity);
}

async function follow(runIds: string[], call: Call, waitMs = Infinity): Promise<Result> {
  const found = await waitForRuns(runIds, waitMs, call);
  return { ...describeRuns(found, RESULT_BYTES * found.length), ok: found.every(isOk) };
}

async function watch({ words, args, call }: Invoked): Promise<Result> {
  if (words.length > MOST_COMPARED) throw usageFailure(`watch follows at most ${MOST_COMPARED} runs.`);
  if (words.length > 0) return follow(words, call);
  const { root } = await openRepo(inHere(args).workspacePath as string, call);
  const live = (await listRuns(root, call.signal)).runs.filter(isUnderWay).map(({ runId }) => runId as string);
  return follow(live.slice(0, MOST_COMPARED), call);
}

/** A patch that goes to a pipe is written exactly, so that it applies. */
async function printPart({ words: [runId, path], args, json, call }: Invoked): Promise<Result> {
  const request = { runId, part: "patch", ...args, ...(path !== undefined && { path }) } as PartRequest;
  checkArguments(findTool("read_run") as Tool, request);
  const raw = request.part === "patch" && !json && !process.stdout.isTTY;
  const { bytes } = await readPart(await findRun(runId, call.signal), request, Infinity, raw);
  if (raw) process.stdout.write(bytes);
  return { ok: true, runId, part: request.part, text: raw ? "" : bytes.toString(), nextOffset: null };
}

/** Clears the tickets of owners that cannot be observed. A live one is never displaced; a dead one is recovered. */
async function unlock({ args, call: { signal } }: Invoked): Promise<Result> {
  const repo = await openRepo(inHere(args).workspacePath as string, { signal });
  const cleared: string[] = [];
  for (const ticket of listTickets(lockOf(repo))) {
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
