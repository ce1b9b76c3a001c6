// A setup or check runs contained, in the system's shell, and all that it prints is in the `check` log.

import { keepEnd } from "../basics/budget.mts";
import { keepFailures } from "../basics/failures.mts";
import { join, MIB } from "../basics/runtime.mts";
import type { TypeOf } from "../basics/shapes.mts";
import type { Ending } from "../process-tree/containment.mts";
import { type Command, childEnvironment, shellCommand } from "../process-tree/programs.mts";
import { throughFifo } from "../process-tree/spawning.mts";
import { intoCopy } from "./copy-paths.mts";
import { type Job, logAction, logOf, runFor, saveJob, setActivity } from "./job.mts";
import { logSink, noteCut } from "./logs.mts";
import { workerFolder } from "./order.mts";
import type { CHECK } from "./record.mts";

const TAIL_BYTES = 6000;

/** After a failure, `tail` also has the lines that report it. */
type ShellEnding = Ending & { tail: string; cut: boolean };

/** Both a setup and a check write to the `check` log. A configured one runs in its entry's folder, another in the worker's. */
export async function runShell(job: Job, kind: "setup" | "check", line: string, root: string): Promise<ShellEnding> {
  const { record, order } = job;
  const { workspace, checkout } = order;
  const cwd = line === workspace[kind] ? join(root, workspace.folders[kind]) : workerFolder(order, root);
  const log = logOf(job, "check");
  const output = { text: "", cut: false };
  const [stdout, stderr, both] = [1, 2, 3].map(() => logSink(record, log, (lines) => gather(output, lines)));
  setActivity(job, `Running the ${kind}: ${line}`);
  logAction(job, kind, line);
  logSink(record, log).write(Buffer.from(`$ ${line}\n`));
  const env = childEnvironment(cwd, { CLI_AGENT_BRIDGE_CHECKOUT: checkout.root });
  // A setup is left as it is written, since it may well fetch something from the checkout.
  const command = shellCommand(kind === "check" ? intoCopy(job, line) : line, cwd, env);
  const fifo = join(record.owner.folder, `output-${record.run.runId}`);
  const run = (piped: Command): Promise<Ending> => runFor(job, piped, "", [[stdout], [stderr]]);
  const ending = await throughFifo(fifo, both, command, run);
  const tail = (ending.exitCode === 0 ? keepEnd : keepFailures)(output.text, TAIL_BYTES);
  return { ...ending, tail, cut: output.cut || tail !== output.text };
}

/** Output is cut as it grows, so that no failure is lost in the middle of more than a log keeps. */
function gather(output: { text: string; cut: boolean }, lines: Buffer): void {
  output.text += lines.toString();
  if (output.text.length < MIB / 4) return;
  output.text = keepFailures(output.text, 4 * TAIL_BYTES);
  output.cut = true;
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
  `Its output, which if long is cut to the failures and the end:\n${outputTail.replaceAll("\0", "")}`;
