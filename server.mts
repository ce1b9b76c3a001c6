#!/usr/bin/env node

/**
 * cli-agent-bridge: an MCP server that runs a local coding CLI in a Git checkout and returns evidence.
 *
 * CONTENTS. dist/server.mjs, which is generated from this file and its imports, lists the modules here.
 *
 * To follow one run, start at `execute` in lib/runs/lifecycle.mts.
 *
 * WORDS. A request, once checked, is an order. It becomes a run, which has a record on disk and, while it is live, a
 * job in its server. Each start of a worker is a turn. A survey is what `git status` says; a baseline adds the bytes
 * that Git could not give back; a change is one path's two sides. A position is where HEAD and the index stand. A copy
 * is where an isolated run works. An owner is a bridge process. A tree is a command with all its descendants. Leave is
 * permission for one command or other act; a question asks the person for it, through an asker: a host or a terminal.
 * A transfer is an apply or an undo; a footprint is what they have left of a run in one checkout.
 *
 * IT RUNS, all through `startProcess`:
 *   - the backends, and in the system's shell the checks and setups, that the configuration names; also a caller's
 *     check, once the person or their `allow` list has allowed it;
 *   - `git`, which may run the filters of the user's or the system's Git configuration, but no repository's;
 *   - on a terminal `ps`, to learn whether it is in the foreground;
 *   - on Linux `perl` with REAPER; on macOS and BSD `ps` and `lsof`; on both `mkfifo`, and `/bin/sh` with GATE,
 *     WATCHDOG, REDIRECT or COPIER, which runs `cp`;
 *   - on Windows, Node with LAUNCHER, PowerShell with ps1-runner.ps1 or a .ps1 backend, and cmd.exe for a .cmd one;
 *   - itself, by way of Node with DETACHER, as the runner of a detached run;
 *   - itself, to finish the runs of a killed server, and to empty the trash.
 *   A worker may in turn start the MCP servers that the configuration names, directly or by way of Node with RELAY.
 *   Codex, OpenCode and Qwen are given small scripts, whose text is in backends.json. Codex's runs `codex execpolicy`.
 * IT SIGNALS only the processes that a bridge started, and their descendants. On macOS and BSD, an orphan that began
 *   during a run and works in its isolated copy counts as one.
 * IT READS its environment, configuration and state folder, PATH and the shims on it, the checkout with its Git
 *   directory, the times of Git's configuration files, the process table, the owner folder that a lock ticket names,
 *   and the terminal for an answer. For a copy it reads the instruction files and node_modules above the checkout, the
 *   object stores that it borrows from, the dependency folders that it links to, and the venvs that are active, on
 *   PATH or named in the check. In read-only it reads a CLI's settings and instructions in the checkout. Like the
 *   configuration, the state folder is trusted: it is checked for damage, not for forgery.
 * IT KEEPS, in the state folder, small ignored files such as .env while a run is measured, and after that those that it
 *   changed; and hard links to the files of each Git directory inside the checkout. A copy has the checkout's ignored
 *   files and Git settings, hard links to its Git objects, and SITE_CUSTOMIZE for Python to run.
 * IT WRITES
 *   - the state folder, ~/.cli-agent-bridge: runs/, copies/, owners/, locks/, sessions/, trash/ and always.jsonl;
 *   - in the Git directory, lock tickets, and it removes the entries of the worktrees that release 0.1.0 made;
 *   - only in the git/restore modules: the checkout's files (by way of a staging folder in it) and folders; and there
 *     and in each repository inside it, the index, objects, HEAD, branches, stash and reflogs, Git's notes of an
 *     unfinished merge, pick or rebase, and the `.git` and core.worktree of a repository that a run added or removed.
 * IT OPENS no network connection, and lets Git LFS open none. A worker does, and its RELAY reaches the URL of a named MCP
 *   server. A filter may, and may write to its store.
 */

import { toJson } from "./lib/basics/budget.mts";
import { asFailure, attempt, codeOf, diagnose, Failure } from "./lib/basics/errors.mts";
import { splitLines } from "./lib/basics/lines.mts";
import { MIB } from "./lib/basics/runtime.mts";
import { type Data, isData } from "./lib/basics/values.mts";
import { atMost, newController } from "./lib/basics/waits.mts";
import { retireOwner } from "./lib/process-tree/owners.mts";
import { runDetached } from "./lib/runs/detach.mts";
import { CANCELLED, type Call, expiring, jobs, shutdown } from "./lib/runs/lifecycle.mts";
import { INTERRUPTED, watchOver } from "./lib/runs/recovery.mts";
import { emptyTrash } from "./lib/runs/trash.mts";
import { runTerminal } from "./lib/terminal/command-line.mts";
import { takeResponses } from "./lib/tools/elicitation.mts";
import { type Host, META, METHODS, protocolFault, readEra, serverInfo } from "./lib/tools/mcp.mts";

// One message a line. Requests run side by side, a bad line harms no other, and a cancelled request gets no answer.

const LONGEST_MESSAGE = 8 * MIB;
const ABANDONED = new Failure("cancelled", "Stopped before there was an answer.");
type Session = Host & { pending: Map<unknown, AbortController> };

const isId = (value: unknown): boolean => typeof value === "string" || Number.isInteger(value);
const send = (message: unknown): void => void process.stdout.write(`${toJson(message)}\n`);
const errorReply = (id: unknown, error: Data): Data => ({ jsonrpc: "2.0", id: isId(id) ? id : undefined, error });

/** Sends the latest text three times a second at most, and at least every five seconds, until the signal aborts. */
function reportProgress(progressToken: unknown, signal: AbortSignal): Call["progress"] {
  if (typeof progressToken !== "string" && typeof progressToken !== "number") return () => {};
  let message = "Working";
  let last = { message, at: Date.now(), progress: 0 };
  const timer = setInterval(() => {
    if (message === last.message && Date.now() - last.at < 5000) return;
    last = { message, at: Date.now(), progress: last.progress + 1 };
    const params = { progressToken, progress: last.progress, message };
    send({ jsonrpc: "2.0", method: "notifications/progress", params });
  }, 330);
  signal.addEventListener("abort", () => clearInterval(timer));
  return (latest) => {
    message = latest;
  };
}

async function dispatch(session: Session, method: string, params: unknown, signal: AbortSignal): Promise<Data> {
  if (!Object.hasOwn(METHODS, method)) protocolFault(-32601, "Method not found");
  if (!isData(params)) protocolFault(-32602, "params must be an object.");
  const meta = isData(params._meta) ? params._meta : {};
  const era = readEra(method, meta);
  const progress = reportProgress(meta.progressToken, signal);
  const result = await METHODS[method](params, { session, signal, progress, ...era });
  return era.modern ? { resultType: "complete", ...result, _meta: { [`${META}serverInfo`]: serverInfo } } : result;
}

/** The response to one message, if it needs one. */
async function respond(session: Session, message: unknown): Promise<Data | undefined> {
  const { jsonrpc, id, method, params = {}, result, error } = isData(message) ? message : ({} as Data);
  const isReply = method === undefined && (result !== undefined || error !== undefined);
  if (isReply) return void takeResponses({ [String(id)]: result });
  if (jsonrpc !== "2.0" || typeof method !== "string" || (id !== undefined && !isId(id)) || session.pending.has(id)) {
    return errorReply(id, { code: -32600, message: 'A request needs jsonrpc "2.0", a method, and an id not in use.' });
  }
  if (id === undefined) {
    if (method === "notifications/cancelled" && isData(params)) session.pending.get(params.requestId)?.abort(CANCELLED);
    return undefined;
  }
  const request = newController();
  session.pending.set(id, request);
  const reply = await dispatch(session, method, params, request.signal).then(
    (value) => ({ jsonrpc, id, result: value }),
    (cause) => errorReply(id, describeFault(method, cause)),
  );
  session.pending.delete(id);
  request.abort(ABANDONED); // Ends its progress.
  return request.signal.reason === CANCELLED ? undefined : reply;
}

function describeFault(method: string, cause: unknown): Data {
  if (codeOf(cause) === "protocol") return asFailure(cause).details;
  diagnose(method, cause);
  return { code: -32603, message: "Internal error" };
}

async function answerLine(session: Session, line: string | null): Promise<unknown> {
  if (line === null) return errorReply(null, { code: -32600, message: "The message is over 8 MiB, and was dropped." });
  if (line.trim() === "") return undefined;
  const message = attempt(() => JSON.parse(line.trim()));
  if (message === undefined) return errorReply(null, { code: -32700, message: "Parse error: the line is not JSON." });
  const isBatch = Array.isArray(message) && message.length > 0 && session.version === "2025-03-26";
  if (!isBatch) return respond(session, message);
  const replies = (await Promise.all(message.map((each) => respond(session, each)))).filter(Boolean);
  return replies.length > 0 ? replies : undefined;
}

/** Resolves once shutdown has begun and every request has been answered. */
async function serve(): Promise<void> {
  const session: Session = { pending: new Map(), send };
  const answering = new Set<Promise<void>>();
  const lines = splitLines(LONGEST_MESSAGE, (line) => {
    const done = answerLine(session, line).then((reply) => {
      answering.delete(done);
      if (reply) send(reply);
    });
    answering.add(done);
  });
  const close = (): void => shutdown.abort(ABANDONED);
  process.stdin.on("data", lines.write).on("end", lines.flush).on("end", close).on("error", close);
  await new Promise((resolve) => shutdown.signal.addEventListener("abort", resolve));
  for (const request of session.pending.values()) request.abort(ABANDONED);
  await Promise.all(answering);
}

// Starting does no probing, Git work or writing. Closed input, broken output and signals share one way out.

async function main(argv: string[]): Promise<number> {
  if (argv[0] === "--finish") return watchOver(argv[1]).then(() => 0);
  if (argv[0] === "--empty-trash") return emptyTrash(argv[1]).then(() => 0);
  const service = argv.length === 0 ? serve : argv[0] === "--runner" ? runDetached : undefined;
  const stop = (): void => shutdown.abort(ABANDONED);
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.on(signal, stop);
  process.stdout.on("error", stop);
  shutdown.signal.addEventListener("abort", () => {
    for (const job of jobs.values()) job.stop.abort(service ? INTERRUPTED : CANCELLED);
  });
  const [lines, status] = await (service ? service().then((): [string[], number] => [[], 0]) : runTerminal(argv));
  stop();
  await Promise.all([...jobs.values()].map((job) => job.done));
  await expiring;
  await retireOwner();
  const flushed = new Promise((resolve) => process.stdout.write(lines.map((line) => `${line}\n`).join(""), resolve));
  // A host that has stopped reading must not keep the server alive; a pager may take its time.
  await (service ? atMost(1000, flushed) : flushed);
  return status;
}

main(process.argv.slice(2)).then(process.exit);
