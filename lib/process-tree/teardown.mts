// Finds a tree's processes by ancestry and by marker, and ends them. A reused process id is never signalled.

import { attempt, refuse } from "../basics/errors.mts";
import { withFile } from "../basics/files.mts";
import { fs } from "../basics/runtime.mts";
import { atLeast, BOOLEAN, having, TEXT, type TypeOf } from "../basics/shapes.mts";
import { unique } from "../basics/values.mts";
import { sleep } from "../basics/waits.mts";
import { helperCommand } from "./programs.mts";
import { capture } from "./spawning.mts";

const GRACE_MS = 3000;
const KILL_MS = 5000;
/** A marker is a random number that descendants inherit: in this variable, and on Linux as an unenforced limit. */
export const MARK = "CLI_AGENT_BRIDGE_MARK";
export const MARKER_RANGE = 1e12;
/** Workers have a range of their own, by which a bridge knows that it is inside one. */
export const MARKER_BASE = { helper: 6 * MARKER_RANGE, worker: 7 * MARKER_RANGE };
/** `pid` and `start` identify the leader, which is either a reaper or the command itself. */
export const TREE = having({ marker: atLeast(MARKER_BASE.helper), pid: atLeast(2), start: TEXT, reaper: BOOLEAN });

export type Tree = TypeOf<typeof TREE>;
type Process = { pid: number; parent: number; group: number; start: string; dead: boolean; marked: boolean };
export type Cleared = { strays: number; survivors: number[] };

/** Files under /proc report no size, and one read gets the whole. */
function readProc(name: string): string {
  const buffer = Buffer.allocUnsafe(2048);
  const read = (descriptor: number): string => buffer.toString("latin1", 0, fs.readSync(descriptor, buffer));
  return attempt(() => withFile(`/proc/${name}`, "r", read)) ?? "";
}

const markerOf = (pid: number | "self"): number =>
  Number(/^Max resident set +(\d+)/m.exec(readProc(`${pid}/limits`))?.[1]) / 1024;

const marksAWorker = (marker: number): boolean => marker - (marker % MARKER_RANGE) === MARKER_BASE.worker;
/** The limit gives a worker away even when its CLI filtered the environment. */
export const isInsideWorker = (): boolean => [Number(process.env[MARK]), markerOf("self")].some(marksAWorker);

function readLinuxProcess(pid: number, tree?: Tree): Process[] {
  const stat = readProc(`${pid}/stat`);
  const fields = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
  const { 0: state, 1: parent, 2: group, 17: threads, 19: start } = fields;
  if (!start) return [];
  const dead = /[ZX]/.test(state) && Number(threads) <= 1; // A zombie's other threads may still run.
  const marked = tree !== undefined && Number(start) >= Number(tree.start) && markerOf(pid) === tree.marker;
  return [{ pid, parent: Number(parent), group: Number(group), start, dead, marked }];
}

function listWithProc(tree: Tree): Process[] {
  const newestPid = (): number => Number(readProc("loadavg").split(" ")[4]);
  let visited = newestPid();
  const table = fs.readdirSync("/proc").flatMap((name) => (/^\d+$/.test(name) ? readLinuxProcess(+name, tree) : []));
  // A chain of forks outruns a listing, so also visit each id that was handed out meanwhile.
  for (let round = 0, newest = newestPid(); round < 8 && newest > visited; round++, newest = newestPid()) {
    while (visited < newest) table.push(...readLinuxProcess(++visited, tree));
  }
  return table;
}

async function listWithPs(selection: string[], marker = 0): Promise<Process[]> {
  const columns = ["pid=", "ppid=", "pgid=", "stat=", "lstart=", "command="].flatMap((column) => ["-o", column]);
  const output = await capture(await helperCommand("ps", [...selection, ...columns], { LC_ALL: "C", TZ: "UTC" }));
  const rows = [...output.stdout.toString().matchAll(/^ *(\d+) +(\d+) +(\d+) +(\S+) +(\w+ \w+ +\d+ [\d:]+ \d+)(.*)/gm)];
  if (rows.length === 0) refuse("system_error", `ps listed no process: ${output.stderr}`);
  return rows.map(([, pid, parent, group, state, start, command]) => {
    const marked = command.includes(` ${MARK}=${marker}`);
    return { pid: Number(pid), parent: Number(parent), group: Number(group), start, dead: state[0] === "Z", marked };
  });
}

type ProcessTable = {
  find(pid: number): Process[] | Promise<Process[]>;
  list(tree: Tree): Process[] | Promise<Process[]>;
};
const PROCESS_TABLES: Record<string, ProcessTable> = {
  linux: { find: readLinuxProcess, list: listWithProc },
  // A job closes with its holder, and that kills all that is in it. There is never a process to look for.
  win32: { find: () => [], list: () => [] },
  other: { find: (pid) => listWithPs(["-p", `${pid}`]), list: (tree) => listWithPs(["axeww"], tree.marker) },
};
export const processTable = PROCESS_TABLES[process.platform] ?? PROCESS_TABLES.other;

const identify = ({ pid, start }: Process | Tree): string => `${pid} ${start}`;
const isReaperOf = (tree: Tree, { pid }: Process): boolean => tree.reaper && pid === tree.pid;
const signalProcess = (target: number, signal: string): unknown => attempt(() => process.kill(target, signal));

/** Whatever is `known` or marked, and their descendants. Only a `fresh` tree's group id cannot have been reused. */
function membersOf(tree: Tree, table: Process[], known: Set<string>, fresh: boolean): Process[] {
  const ownsGroup = fresh && !table.some(({ pid, start }) => pid === tree.pid && start !== tree.start);
  const isRoot = (each: Process): boolean =>
    each.marked || known.has(identify(each)) || (ownsGroup && each.group === tree.pid);
  const members = new Set(table.filter(isRoot));
  const children = new Map<number, Process[]>(table.map(({ pid }) => [pid, []]));
  for (const each of table) children.get(each.parent)?.push(each);
  for (const member of members) for (const child of children.get(member.pid) ?? []) members.add(child);
  return [...members].filter(({ pid }) => pid > 1 && pid !== process.pid);
}

/** Whole groups, and the newest first: a chain of forks cannot outrun that. A reaper and its group are spared. */
function targetsOf(tree: Tree, members: Process[]): number[] {
  const targetOf = ({ pid, group }: Process): number =>
    group > 1 && !(tree.reaper && group === tree.pid) ? -group : pid;
  return unique(members.filter((each) => !isReaperOf(tree, each)).map(targetOf)).reverse();
}

/** TERM, the grace, then KILL, until two looks in a row find nothing. */
export async function endTree(tree: Tree, fresh = false): Promise<Cleared> {
  const began = Date.now();
  const known = new Set([identify(tree)]);
  const asked = new Set<number>();
  let live: Process[] = [];
  let [looks, cleanLooks, kills] = [0, 0, 0];
  // It gives up only after both a time and many rounds of KILL, so that a starved machine raises no false alarm.
  while (cleanLooks < 2 && (kills < 200 || Date.now() - began < GRACE_MS + KILL_MS)) {
    const members = membersOf(tree, await processTable.list(tree), known, fresh);
    live = members.filter(({ dead }) => !dead);
    for (const each of live) known.add(identify(each));
    if (Date.now() - began >= GRACE_MS) kills++;
    for (const target of targetsOf(tree, members)) {
      if (kills > 0) signalProcess(target, "SIGKILL");
      else if (!asked.has(target)) for (const signal of ["SIGTERM", "SIGCONT"]) signalProcess(target, signal);
      asked.add(target);
    }
    if (live.some((each) => isReaperOf(tree, each))) signalProcess(tree.pid, "SIGCONT");
    cleanLooks = live.length > 0 ? 0 : cleanLooks + 1;
    if (cleanLooks === 0) await sleep(Math.min(++looks, kills > 0 ? 5 : 25));
  }
  const others = live.filter((each) => !isReaperOf(tree, each));
  return { strays: known.size - 1, survivors: (others.length > 0 ? others : live).map(({ pid }) => pid) };
}
