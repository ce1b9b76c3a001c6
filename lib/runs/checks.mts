// A setup or check runs contained, in the system's shell, and all that it prints is in the `check` log.

import { join } from "../basics/runtime.mts";
import type { TypeOf } from "../basics/shapes.mts";
import type { Ending } from "../process-tree/containment.mts";
import { type Command, childEnvironment, shellCommand } from "../process-tree/programs.mts";
import { throughFifo } from "../process-tree/spawning.mts";
import { intoCopy } from "./copy-paths.mts";
import { type Job, logAction, logOf, markLog, runFor, saveJob, setActivity } from "./job.mts";
import { logSink, noteCut } from "./logs.mts";
import type { CHECK } from "./record.mts";

type ShellEnding = Ending & { tail: string; cut: boolean };

/** Both a setup and a check write to the `check` log. A configured one runs in the folder of its entry. */
export async function runShell(job: Job, kind: "setup" | "check", line: string, root: string): Promise<ShellEnding> {
  const { record, order } = job;
  const cwd = join(root, line === order.workspace[kind] ? order.workspace.folders[kind] : "");
  const log = logOf(job, "check");
  const [stdout, stderr] = [logSink(record, log), logSink(record, log)];
  setActivity(job, `Running the ${kind}: ${line}`);
  logAction(job, kind, line);
  stdout.write(Buffer.from(`$ ${line}\n`));
  const readOutput = markLog(job, "check", 6000);
  const env = childEnvironment(cwd, { CLI_AGENT_BRIDGE_CHECKOUT: order.checkout.root });
  // A setup is left as it is written, since it may well fetch something from the checkout.
  const command = shellCommand(kind === "check" ? intoCopy(job, line) : line, cwd, env);
  const fifo = join(record.owner.folder, `output-${record.run.runId}`);
  const run = (piped: Command): Promise<Ending> => runFor(job, piped, "", [[stdout], [stderr]]);
  const ending = await throughFifo(fifo, logSink(record, log), command, run);
  return { ...ending, ...readOutput() };
}

export async function runCheck(job: Job, command: string, cwd: string, rounds: number): Promise<TypeOf<typeof CHECK>> {
  job.record.checking = true;
  saveJob(job); // If the server dies now, what the check wrote must not be measured as the worker's.
  const { exitCode, stopped, tail, cut } = await runShell(job, "check", command, cwd);
  noteCut(job.record, "check.outputTail", cut);
  job.record.run.check = { passed: exitCode === 0 && !stopped, command, exitCode, outputTail: tail, rounds };
  return job.record.run.check;
}

export const repairTask = ({ command, exitCode, outputTail }: TypeOf<typeof CHECK>): string =>
  `The check failed after your changes. Fix the cause.\n\nCommand: ${command}\nExit status: ${exitCode}\n` +
  `The end of its output:\n${outputTail.replaceAll("\0", "")}`;
