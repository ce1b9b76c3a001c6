// Workers that try to outlive their run, and ways to see whether any did. POSIX only.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import * as fs from "node:fs";
import { delimiter, join } from "node:path";
import { eventually, pidIn, ROOT, startBridge } from "./bridge.mjs";
import { makeClock } from "./checks.mjs";
import { defer, makeFolder, makeRepo } from "./repo.mjs";

export const findProgram = (name) =>
  process.env.PATH.split(delimiter)
    .map((folder) => join(folder, name))
    .find((path) => fs.existsSync(path));

const PERL = findProgram("perl");
const ESCAPE = join(ROOT, "test", "support", "escape.pl");

export const DEFAULT_TIMEOUT_MS = 3_600_000;

/** Test options. */
export const NEEDS_POSIX = { skip: (process.platform === "win32" || !PERL) && "needs POSIX processes and perl" };
export const NEEDS_LINUX = { skip: (process.platform !== "linux" || !PERL) && "needs Linux and perl" };

export const ESCAPES = {
  "hold-stdout": "holds stdout",
  setsid: "calls setsid",
  "double-fork": "double-forks",
  "clear-environment": "clears its environment",
  "ignore-term": "ignores TERM",
  stop: "stops itself",
  chain: "forks in a chain",
  "chain-of-sessions": "forks in a chain, each link a new session",
};

/** The environment in which a Linux server reaches the given `containment`. */
export function environmentFor(t, containment) {
  if (containment !== "sweep") return {};
  const folder = makeFolder(t);
  for (const name of ["git", "sh", "mkfifo"]) fs.symlinkSync(findProgram(name), join(folder, name));
  return { PATH: folder };
}

/** Whether any process has the FIFO open for writing. Unlike a scan of processes, this cannot be outrun. */
export function isHeld(fifo) {
  const descriptor = fs.openSync(fifo, fs.constants.O_RDONLY | fs.constants.O_NONBLOCK);
  try {
    return fs.readSync(descriptor, Buffer.alloc(1)) > 0;
  } catch (error) {
    if (error.code === "EAGAIN") return true;
    throw error;
  } finally {
    fs.closeSync(descriptor);
  }
}

/** One use of escape.pl. `command("exit")` ends once the descendant is loose, and `command("stay")` waits to be ended. */
export function makeEscape(t, kind) {
  const folder = makeFolder(t);
  const witness = join(folder, "witness");
  execFileSync("mkfifo", [witness]);
  const fugitive = {
    command: (ending) => `exec '${PERL}' '${ESCAPE}' ${kind} '${folder}' ${ending}`,
    workerNow: () => fs.existsSync(join(folder, "worker")) && Number(fs.readFileSync(join(folder, "worker"), "utf8")),
    worker: () => eventually(fugitive.workerNow),
    stray: () => pidIn(join(folder, "stray")),
    isLoose: () => isHeld(witness),
    assertEnded() {
      assert.ok(!fugitive.isLoose(), "a process survived");
      assert.ok(!fs.existsSync(join(folder, "expired")), "a process was waited for, not ended");
    },
  };
  // A stopped process cannot give up by itself.
  defer(t, async () => kind === "stop" && fugitive.isLoose() && signal(await fugitive.stray(), "SIGKILL"));
  return fugitive;
}

/** Starts a process that belongs to no run, and returns its id. */
export function startBystander(t, cwd) {
  const child = spawn("sleep", ["120"], { cwd, detached: true, stdio: "ignore" });
  defer(t, () => child.kill());
  return child.pid;
}

/** Like `process.kill`, for a process that may have ended already. */
export function signal(pid, name) {
  try {
    process.kill(pid, name);
  } catch (error) {
    if (error.code !== "ESRCH") throw error;
  }
}

export function listProcesses() {
  const table = execFileSync("ps", ["-A", "-ww", "-o", "pid=,ppid=,stat=,args="], { encoding: "utf8" });
  return [...table.matchAll(/^ *(\d+) +(\d+) +([^Z ]\S*) +(.*)$/gm)].map(([, pid, parent, , command]) => ({
    pid: Number(pid),
    parent: Number(parent),
    command,
  }));
}

export const parentOf = (pid) => listProcesses().find((row) => row.pid === pid)?.parent;

export const watchdogOf = (bridge) =>
  listProcesses().find((row) => row.parent === bridge.child.pid && row.command.includes("--finish"))?.pid;

/** Kills a server, its watchdog and the reaper above `worker`, if any, so that none of them gets to clean up. */
export function killEverything(bridge, worker) {
  const children = listProcesses().filter((row) => row.parent === bridge.child.pid);
  const reaper = parentOf(worker);
  const helpers = children.filter((row) => row.pid === reaper || row.command.includes("--finish"));
  const pids = [bridge.child.pid, ...helpers.map((row) => row.pid)];
  for (const name of ["SIGSTOP", "SIGKILL"]) for (const pid of pids) signal(pid, name);
}

/** Starts a run whose worker stays, and resolves once its descendant is loose. */
export async function startLoose(bridge, repo, fugitive) {
  const { runId } = await bridge.delegate(repo, fugitive.command("stay"), { waitMs: 0 });
  const worker = await fugitive.worker();
  assert.ok(fugitive.isLoose());
  return { runId, worker };
}

/** Each way for a run to end, resolving to the Run at the moment when nothing of it may be left. */
export const ENDINGS = {
  "the worker exits": {
    status: "succeeded",
    play: ({ t, repo, fugitive, env }) => startBridge(t, { env }).delegate(repo, fugitive.command("exit")),
  },
  "the run times out": {
    status: "timed_out",
    // With a clock of its own, so that no load can bring the deadline before the escape.
    async play({ t, repo, fugitive, env }) {
      const clock = makeClock(t);
      const bridge = startBridge(t, { env, ...clock.options });
      const { runId } = await startLoose(bridge, repo, fugitive);
      clock.advance(DEFAULT_TIMEOUT_MS);
      return bridge.wait(runId);
    },
  },
  "the run is cancelled": {
    status: "cancelled",
    async play({ t, repo, fugitive, env }) {
      const bridge = startBridge(t, { env });
      const { runId } = await startLoose(bridge, repo, fugitive);
      return bridge.call("cancel_run", { runId });
    },
  },
  "the server is killed": {
    status: "interrupted",
    async play({ t, repo, fugitive, env }) {
      const bridge = startBridge(t, { env });
      const { runId } = await startLoose(bridge, repo, fugitive);
      bridge.child.kill("SIGKILL");
      // No other server exists yet, so this is the watchdog's work.
      await eventually(() => !fugitive.isLoose());
      return startBridge(t, { home: bridge.home, env }).wait(runId);
    },
  },
};

/** Plays one kind of escape against one of ENDINGS, and checks all that the Run promises about it. */
export async function assertContained(t, { kind, ending, containment, env }) {
  const repo = makeRepo(t);
  const fugitive = makeEscape(t, kind);

  const run = await ending.play({ t, repo, fugitive, env });

  fugitive.assertEnded();
  await fugitive.stray();
  assert.equal(run.status, ending.status, run.error);
  assert.equal(run.containment, containment);
  assert.equal(run.treeTerminated, true);
  assert.match(run.changes.patch, /^\+edited$/m);
  if (run.status === "succeeded") assert.ok(run.strayProcesses >= 1, "the stray was not counted");
}
