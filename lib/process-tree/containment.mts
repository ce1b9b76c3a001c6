// A contained command starts only once its identity is on disk, and returns only when all that it started is gone.
// This is clean-up, not a sandbox: work handed to Docker, tmux or systemd is not a descendant.

import { attempt } from "../basics/errors.mts";
import { writeWhole } from "../basics/files.mts";
import { fs, join } from "../basics/runtime.mts";
import { abortable, atMost, sleep, together } from "../basics/waits.mts";
import { chooseLeader, type Leader } from "./leaders.mts";
import { becomeOwner } from "./owners.mts";
import { isInsideWorker, MARK, MARKER_BASE, MARKER_RANGE, processTable } from "./process-table.mts";
import { type Command, withNode } from "./programs.mts";
import { closePipes, connect, type Exit, type Streams } from "./spawning.mts";
import { type Cleared, endTree, lookAtTree, type Trail, type Tree } from "./teardown.mts";

/** `stopped` says that the signal ended it. `gone` resolves when the survivors, if there are any, have ended too. */
export type Ending = Exit & Cleared & { stopped: boolean; weakened?: boolean; gone: Promise<void> };
export type Role = keyof typeof MARKER_BASE;
type Purpose = { role?: Role } & Pick<Tree, "folder" | "isolated">;

const WATCH_MS = 1000;

export async function runContained(
  command: Command,
  streams: Streams,
  signal: AbortSignal,
  { role = "helper", ...place }: Purpose = {},
): Promise<Ending> {
  const [owner, { start }, { env }] = await abortable(
    together(becomeOwner(), chooseLeader(), withNode(command)),
    signal,
  );
  const marker = MARKER_BASE[isInsideWorker() ? "worker" : role] + Math.floor(Math.random() * MARKER_RANGE);
  const leader = await start({ ...command, env: { ...env, [MARK]: `${marker}` } }, marker);
  const { child } = leader;
  const note = join(owner.folder, `tree-${marker}`);
  const outputs = [child.stdout, child.stderr].map((pipe) => new Promise((resolve) => pipe?.once("close", resolve)));
  connect(child, streams);
  const tree = await noteTree(leader, { marker, ...place }, note, signal);
  const running = leader.open(signal);
  const outcome = abortable(Promise.allSettled([running]), signal).catch(() => "stopped");
  if (processTable.hidesMarkers) await watchTree(tree, note, outcome);
  const stopped = (await outcome) === "stopped";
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

async function noteTree(
  { child, reaper }: Leader,
  about: Pick<Tree, "marker">,
  note: string,
  signal: AbortSignal,
): Promise<Trail> {
  try {
    const pid = child.pid as number;
    const tree = { ...about, pid, start: (await processTable.find(pid))[0]?.start ?? "", reaper };
    signal.throwIfAborted();
    fs.writeFileSync(note, JSON.stringify(tree), { flag: "wx", mode: 0o600 });
    return { ...tree, groups: [pid] };
  } catch (error) {
    child.kill("SIGKILL"); // It has started nothing yet.
    attempt(() => fs.unlinkSync(note));
    throw error;
  }
}

/** Notes descendants while their parents live, on disk too for the watchdog. */
async function watchTree(tree: Trail, note: string, end: Promise<unknown>): Promise<void> {
  while (!(await atMost(WATCH_MS, end))) {
    const before = tree.known?.join();
    await lookAtTree(tree).catch(() => {});
    if (tree.known?.join() !== before) attempt(() => writeWhole(note, JSON.stringify({ ...tree, groups: undefined })));
  }
}

/** Removes a tree's note once nothing of it is left, which is usually at once. */
async function forgetTree(tree: Trail, survivors: number[], note: string): Promise<void> {
  for (let left = survivors; left.length > 0; ) {
    await sleep(1000);
    left = (await endTree(tree).catch(() => ({ survivors }))).survivors;
  }
  attempt(() => fs.unlinkSync(note));
}
