// A detached run is an ordinary run in a bridge process of its own, its runner, which is no descendant of the server.

import type { Readable } from "node:stream";
import { adviseInCommands } from "../basics/advice.mts";
import { asFailure, attempt, refuse } from "../basics/errors.mts";
import { lineReader } from "../basics/lines.mts";
import { ENTRY, fs, require } from "../basics/runtime.mts";
import type { Data, Env } from "../basics/values.mts";
import { abortable, together } from "../basics/waits.mts";
import { nodeCommand } from "../process-tree/programs.mts";
import { closePipes, exitOf, startProcess } from "../process-tree/spawning.mts";
import { shutdown, startRun } from "./lifecycle.mts";
import type { Caller, Delegation } from "./order.mts";
import { readRecord } from "./record.mts";

/** Starts the runner, passes the request on and exits, so that a host which ends its server's descendants finds none. */
const DETACHER = `
const [file, ...args] = process.argv.slice(1);
const settings = { stdio: ["pipe", "inherit", "ignore"], detached: true, windowsHide: true };
const runner = require("node:child_process").spawn(file, args, settings);
process.stdin.pipe(runner.stdin);
runner.unref();`;

export const isDetached = ({ detach, continueRunId }: Delegation): boolean =>
  detach ?? attempt(() => readRecord(continueRunId ?? "").settings?.detach) ?? false;

/** Starts a run, here or in a runner, and returns its id once it is recorded. */
export async function launchRun(request: Delegation, caller: Caller): Promise<string> {
  const { signal, asker, isPerson } = caller;
  if (!isDetached(request)) return (await startRun(request, caller)).record.run.runId;
  signal.throwIfAborted();
  const command = nodeCommand("-e", DETACHER, process.execPath, ENTRY, "--runner");
  const detacher = await startProcess({ ...command, env: process.env as Env }, { stdio: ["pipe", "pipe", "ignore"] });
  const nextLine = lineReader(detacher.stdout as Readable);
  detacher.stdin?.end(JSON.stringify({ request, asker, isPerson }));
  const [line] = await abortable(together(nextLine(), exitOf(detacher)), signal).finally(() => closePipes(detacher));
  if (!line) refuse("system_error", `${ENTRY} did not start. If it was moved or updated, restart this server.`);
  const { runId, code, message } = JSON.parse(line);
  return runId ?? refuse(code, message);
}

/** The runner's work. It answers with one line, and from then on needs nothing of whoever started it. */
export async function runDetached(): Promise<void> {
  const reply = (answer: Data): unknown => attempt(() => fs.writeSync(1, `${JSON.stringify(answer)}\n`));
  try {
    const { request, ...caller } = await require("node:stream/consumers").json(process.stdin);
    if (caller.isPerson) adviseInCommands();
    const job = await startRun(request, { ...caller, signal: shutdown.signal });
    reply({ runId: job.record.run.runId });
    await job.done;
  } catch (error) {
    const { code, message } = asFailure(error);
    reply({ code, message });
  }
}
