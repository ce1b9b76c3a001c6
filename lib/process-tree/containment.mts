// A contained command starts only once its identity is on disk, and returns only when all that it started is gone.
// This is clean-up, not a sandbox: work handed to Docker, tmux or systemd is not a descendant.

import { attempt } from "../basics/errors.mts";
import { fs, join } from "../basics/runtime.mts";
import { abortable, atMost, sleep, together } from "../basics/waits.mts";
import { chooseLeader, type Leader } from "./leaders.mts";
import { becomeOwner } from "./owners.mts";
import type { Command } from "./programs.mts";
import { closePipes, connect, type Exit, type Streams } from "./spawning.mts";
import {
  type Cleared,
  endTree,
  isInsideWorker,
  MARK,
  MARKER_BASE,
  MARKER_RANGE,
  processTable,
  type Tree,
} from "./teardown.mts";

/** `stopped` says that the signal ended it. `gone` resolves when the survivors, if there are any, have ended too. */
export type Ending = Exit & Cleared & { stopped: boolean; weakened?: boolean; gone: Promise<void> };
export type Role = keyof typeof MARKER_BASE;

export async function runContained(
  command: Command,
  streams: Streams,
  signal: AbortSignal,
  role?: Role,
): Promise<Ending> {
  const [owner, { start }] = await abortable(together(becomeOwner(), chooseLeader()), signal);
  const base = MARKER_BASE[isInsideWorker() ? "worker" : (role ?? "helper")];
  const marker = base + Math.floor(Math.random() * MARKER_RANGE);
  const leader = await start({ ...command, env: { ...command.env, [MARK]: `${marker}` } }, marker);
  const { child } = leader;
  const note = join(owner.folder, `tree-${marker}`);
  const outputs = [child.stdout, child.stderr].map((pipe) => new Promise((resolve) => pipe?.once("close", resolve)));
  connect(child, streams);
  const tree = await noteTree(leader, marker, note, signal);
  const running = leader.open(signal);
  const stopped = !(await abortable(Promise.allSettled([running]), signal).catch(() => false));
  const cleared = await leader.end(tree).catch(() => ({ strays: 0, survivors: [tree.pid] }));
  // A process outside the tree may have been handed the pipes, so their end is not waited for without limit.
  await atMost(1000, Promise.allSettled([...outputs, running]));
  closePipes(child);
  const gone = forgetTree(tree, cleared.survivors, note);
  if (!stopped) return { ...(await running), ...cleared, stopped, gone };
  const exit = await Promise.race([running, undefined]).catch(() => undefined); // A survivor has no exit to report.
  const strays = Math.max(0, cleared.strays - Number(tree.reaper)); // The command itself is no stray.
  return { exitCode: null, ...exit, ...cleared, strays, stopped, gone };
}

async function noteTree({ child, reaper }: Leader, marker: number, note: string, signal: AbortSignal): Promise<Tree> {
  try {
    const pid = child.pid as number;
    const tree = { marker, pid, start: (await processTable.find(pid))[0]?.start ?? "", reaper };
    signal.throwIfAborted();
    fs.writeFileSync(note, JSON.stringify(tree), { flag: "wx", mode: 0o600 });
    return tree;
  } catch (error) {
    child.kill("SIGKILL"); // It has started nothing yet.
    attempt(() => fs.unlinkSync(note));
    throw error;
  }
}

/** Removes a tree's note once nothing of it is left, which is usually at once. */
async function forgetTree(tree: Tree, survivors: number[], note: string): Promise<void> {
  for (let left = survivors; left.length > 0; ) {
    await sleep(1000);
    left = (await endTree(tree).catch(() => ({ survivors }))).survivors;
  }
  attempt(() => fs.unlinkSync(note));
}
