// A leader is the first process of a tree. It starts the command only when told to, and exits if the server dies first.

import type { ChildProcess, SpawnOptions } from "node:child_process";
import type { Duplex, Readable } from "node:stream";
import { messageOf, refuse } from "../basics/errors.mts";
import { lineReader } from "../basics/lines.mts";
import { os, WINDOWS } from "../basics/runtime.mts";
import { oneOf, type TypeOf } from "../basics/shapes.mts";
import { abortable, sleep } from "../basics/waits.mts";
import { becomeOwner, JOB_SCRIPT, keptFile } from "./owners.mts";
import {
  type Command,
  childEnvironment,
  findHelper,
  helperCommand,
  nodeCommand,
  powerShell,
  system32,
} from "./programs.mts";
import { closePipes, type Exit, exitOf, refuseToStart, startProcess } from "./spawning.mts";
import { type Cleared, endTree, type Trail } from "./teardown.mts";

export const CONTAINMENT = oneOf("kernel", "sweep", "best-effort");
export type Containment = TypeOf<typeof CONTAINMENT>;
export type Leader = {
  child: ChildProcess;
  reaper: boolean;
  /** Lets the command start, and resolves when it ends. `weakened` says that the reaper failed or was killed. */
  open(signal: AbortSignal): Promise<Exit & { weakened?: boolean }>;
  /** Ends what is left. It may also withdraw an exit status that turns out to mean nothing. */
  end(tree: Trail): Promise<Cleared & { exitCode?: null }>;
};

/** Adopts every orphan, so its exit is the kernel's proof that none is left. Descriptor 3 is its line to the server. */
const REAPER = String.raw`
my ($prctl, $setrlimit, $marker) = map { $_ + 0 } @ARGV;
my @ignored = qw(PIPE HUP INT TERM);
$SIG{$_} = "IGNORE" for @ignored;
open(my $line, "+<&=", 3) or exit 125;
my $adopts = syscall($prctl, 36, 1, 0, 0, 0) == 0;  # PR_SET_CHILD_SUBREAPER
my $size = <$line> or exit;
read($line, my $order, $size) == $size or exit;
my ($count, @words) = split /\0/, $order, -1;
my $worker = fork;
if (!$worker) {
  if (defined $worker) {
    setpgrp;
    $SIG{$_} = "DEFAULT" for @ignored;
    syscall($setrlimit, 5, my $limits = pack("Qq", $marker * 1024, -1));  # RLIMIT_RSS
    %ENV = map { split /=/, $_, 2 } splice @words, $count;
    exec { $words[0] } @words;
  }
  syswrite $line, "error " . ($! + 0) . "\n";
  exit 127;
}
close $_ for *STDIN, *STDOUT, *STDERR;
while ((my $pid = wait) > 0) {
  next if $pid != $worker;
  my $status = $?;
  do { $pid = waitpid -1, 1 } while $pid > 0;  # WNOHANG
  syswrite $line, "exit $status " . (!$adopts ? "unsure" : $pid < 0 ? "alone" : "more") . "\n";
}`;
/** The numbers of prctl and setrlimit. */
const SYSCALLS: Record<string, string[]> = { x64: ["157", "160"], arm64: ["167", "164"] };
const GATE = 'read -r go <&3 || exit; exec 3<&-; ulimit -S -m "$1" 2>/dev/null; shift; exec "$@"';
const LAUNCHER = `
process.once("disconnect", () => process.exit(125));
process.once("message", ({ file, args, cwd, env, verbatim }) => {
  const settings = { cwd, env, stdio: "inherit", windowsHide: true, windowsVerbatimArguments: verbatim };
  const report = (error) => process.send({ error: error.code });
  try {
    const child = require("node:child_process").spawn(file, args, settings);
    child.on("error", report).on("exit", (exitCode) => process.send({ exitCode }));
  } catch (error) {
    report(error);
  }
});`;
const FOUR_PIPES: SpawnOptions = { stdio: ["pipe", "pipe", "pipe", "pipe"] };

async function startReaper(command: Command, marker: number): Promise<Leader> {
  const perl = await helperCommand("perl", ["-e", REAPER, ...SYSCALLS[process.arch], `${marker}`]);
  // Perl gets no environment, so no PERL5OPT or locale can upset it. The command's own goes down the line.
  const child = await startProcess({ ...perl, cwd: command.cwd, env: {} }, FOUR_PIPES);
  const line = child.stdio[3] as Duplex;
  const nextLine = lineReader(line);
  let alone = false;
  const open: Leader["open"] = async () => {
    const variables = Object.entries(command.env).map(([name, value]) => `${name}=${value}`);
    const order = [command.args.length + 1, command.file, ...command.args, ...variables].join("\0");
    line.write(`${Buffer.byteLength(order)}\n${order}`);
    const [kind, status, rest] = (await nextLine()).split(" ");
    if (kind === "error") refuseToStart(command.file, nameIn(os().constants.errno, Number(status)));
    if (kind !== "exit") return { exitCode: null, weakened: true };
    alone = rest === "alone";
    const signal = Number(status) & 127;
    const exitCode = signal === 0 ? Number(status) >> 8 : null;
    return { exitCode, signal: nameIn(os().constants.signals, signal), weakened: rest === "unsure" };
  };
  const end: Leader["end"] = async (tree) => (alone ? { strays: 0, survivors: [] } : endTree(tree));
  return { child, reaper: true, open, end };
}

const nameIn = (constants: object, number: number): string | undefined =>
  Object.entries(constants).find(([, value]) => value === number)?.[0];

async function startGate(command: Command, marker: number): Promise<Leader> {
  const args = ["-c", GATE, "gate", `${marker}`, command.file, ...command.args];
  const child = await startProcess({ ...command, file: "/bin/sh", args }, FOUR_PIPES);
  const exit = exitOf(child);
  const open = (): Promise<Exit> => {
    (child.stdio[3] as Duplex).write("\n");
    return exit;
  };
  return { child, reaper: false, open, end: endTree };
}

/** The command reaches the launcher over IPC once the launcher is inside the job. No job means no worker. */
async function startInJob(command: Command): Promise<Leader> {
  const child = await startProcess(nodeCommand("-e", LAUNCHER), { stdio: ["pipe", "pipe", "pipe", "ipc"] });
  const died = exitOf(child).then(() => ({ exitCode: null }));
  const noJob = (cause: string): never => {
    child.kill();
    const what = "No worker was started, because PowerShell could not create a Job Object to contain it";
    refuse("backend_unavailable", `${what}: ${cause || "it exited without a word"}`);
  };
  const holder = await startJobHolder(child).catch((error) => noJob(messageOf(error)));
  const nextLine = lineReader(holder.stdout as Readable);
  let opened = false;
  const open: Leader["open"] = async (signal) => {
    const word = await abortable(nextLine(), signal);
    if (word !== "ready") noJob(word);
    opened = true;
    child.send(command);
    const replied = new Promise<Exit & { error?: string }>((resolve) => child.once("message", resolve));
    const reply = await Promise.race([replied, died]);
    return "error" in reply ? refuseToStart(command.file, reply.error) : reply;
  };
  const end: Leader["end"] = async (tree) => {
    if (opened) holder.stdin?.end();
    else for (const each of [child, holder]) each.kill();
    const [word, count] = opened ? (await nextLine()).split(" ") : ["empty"];
    // If the holder died, the job closed, and that ends its processes with status 0.
    if (word !== "empty") return { strays: 0, survivors: [tree.pid], ...(word === "" && { exitCode: null }) };
    return { strays: Number(count) || 0, survivors: [] };
  };
  return { child, reaper: true, open, end };
}

async function startJobHolder(launcher: ChildProcess): Promise<ChildProcess> {
  const args = ["-File", keptFile(await becomeOwner(), JOB_SCRIPT), `${launcher.pid}`];
  const holder = await startProcess(powerShell(args, system32(), childEnvironment(system32())));
  holder.stderr?.on("data", (chunk) => holder.stdout?.emit("data", chunk));
  // A system service that PowerShell woke may have inherited its pipes, which then never close.
  holder.once("exit", () => sleep(500).then(() => closePipes(holder)));
  return holder;
}

/** The strongest kind of leader that this machine has. */
export async function chooseLeader(): Promise<{ containment: Containment; start: typeof startReaper }> {
  if (WINDOWS) return { containment: "kernel", start: startInJob };
  if (process.platform !== "linux") return { containment: "best-effort", start: startGate };
  const hasReaper = SYSCALLS[process.arch] && (await findHelper("perl"));
  return hasReaper ? { containment: "kernel", start: startReaper } : { containment: "sweep", start: startGate };
}
