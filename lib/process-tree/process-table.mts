// Reads what the system knows of its processes: from /proc on Linux, and from `ps` and `lsof` on macOS and BSD.

import { attempt, refuse } from "../basics/errors.mts";
import { realPath, withFile } from "../basics/files.mts";
import { basename, fs } from "../basics/runtime.mts";
import { helperCommand } from "./programs.mts";
import { capture } from "./spawning.mts";

/** A marker is a random number that descendants inherit: in this variable, and as a memory limit that none can reach. */
export const MARK = "CLI_AGENT_BRIDGE_MARK";
export const MARKER_RANGE = 1e12;
/** Workers have a range of their own, by which a bridge knows that it is inside one. */
export const MARKER_BASE = { helper: 6 * MARKER_RANGE, worker: 7 * MARKER_RANGE };
const LSOF_MS = 10_000;

export type Identity = { pid: number; start: string };
/** `recent` says that it is no older than the leader asked about. `marker` is NaN if it has none, or hides it. */
export type Process = Identity & {
  parent: number;
  group: number;
  name: string;
  dead: boolean;
  recent: boolean;
  marker: number;
};

/** Files under /proc report no size, and one read gets the whole. */
function readProc(name: string): string {
  const buffer = Buffer.allocUnsafe(2048);
  const read = (descriptor: number): string => buffer.toString("latin1", 0, fs.readSync(descriptor, buffer));
  return attempt(() => withFile(`/proc/${name}`, "r", read)) ?? "";
}

const markerOf = (pid: number | "self"): number =>
  Number(/^Max resident set +(\d+)/m.exec(readProc(`${pid}/limits`))?.[1]) / 1024;

function readLinuxProcess(pid: number, leader?: Identity): Process[] {
  const stat = readProc(`${pid}/stat`);
  const fields = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
  const { 0: state, 1: parent, 2: group, 17: threads, 19: start } = fields;
  if (!start) return [];
  const name = stat.slice(stat.indexOf("(") + 1, stat.lastIndexOf(")"));
  const dead = /[ZX]/.test(state) && Number(threads) <= 1; // A zombie's other threads may still run.
  const recent = Number(start) >= Number(leader?.start);
  const marker = recent ? markerOf(pid) : NaN;
  return [{ pid, start, parent: Number(parent), group: Number(group), name, dead, recent, marker }];
}

function listWithProc(leader: Identity): Process[] {
  const newestPid = (): number => Number(readProc("loadavg").split(" ")[4]);
  let visited = newestPid();
  const table = fs.readdirSync("/proc").flatMap((name) => (/^\d+$/.test(name) ? readLinuxProcess(+name, leader) : []));
  // A chain of forks outruns a listing, so also visit each id that was handed out meanwhile.
  for (let round = 0, newest = newestPid(); round < 8 && newest > visited; round++, newest = newestPid()) {
    while (visited < newest) table.push(...readLinuxProcess(++visited, leader));
  }
  return table;
}

/** macOS leaves out the environment of its own programs, such as `sh`, and of any that has changed its title. */
async function listWithPs(selection: string[], leader?: Identity): Promise<Process[]> {
  const columns = ["pid=", "ppid=", "pgid=", "stat=", "lstart=", "command="].flatMap((column) => ["-o", column]);
  const output = await capture(await helperCommand("ps", [...selection, ...columns], { LC_ALL: "C", TZ: "UTC" }));
  const rows = [...output.stdout.toString().matchAll(/^ *(\d+) +(\d+) +(\d+) +(\S+) +(\w+ \w+ +\d+ [\d:]+ \d+)(.*)/gm)];
  if (rows.length === 0) refuse("system_error", `ps listed no process: ${output.stderr}`);
  const timeOf = (start?: string): number => Date.parse(`${start} UTC`);
  return rows.map(([, pid, parent, group, state, start, command]) => ({
    pid: Number(pid),
    start,
    parent: Number(parent),
    group: Number(group),
    name: basename(command.trim().split(" ", 1)[0]),
    dead: state[0] === "Z",
    // Start times are in whole seconds, and within one the ids tell the order.
    recent: start === leader?.start ? Number(pid) >= leader.pid : timeOf(start) > timeOf(leader?.start),
    marker: Number(RegExp(` ${MARK}=(\\d+)`).exec(command)?.[1]),
  }));
}

/** Node's report gives the limit in bytes, under a name that varies with the release. */
function readOwnLimit(): number {
  const { userLimits } = process.report.getReport() as { userLimits: Record<string, { soft: unknown }> };
  return Number((userLimits.max_memory_size_bytes ?? userLimits.max_memory_size_kbytes)?.soft) / 1024;
}

type ProcessTable = {
  find(pid: number): Process[] | Promise<Process[]>;
  list(leader: Identity): Process[] | Promise<Process[]>;
  ownMarker(): number;
  /** A descendant may show no marker. */
  hidesMarkers?: boolean;
};
const PROCESS_TABLES: Record<string, ProcessTable> = {
  linux: { find: readLinuxProcess, list: listWithProc, ownMarker: () => markerOf("self") },
  // A job closes with its holder, and that kills all that is in it. There is never a process to look for.
  win32: { find: () => [], list: () => [], ownMarker: () => NaN },
  other: {
    find: (pid) => listWithPs(["-p", `${pid}`]),
    list: (leader) => listWithPs(["axeww"], leader),
    ownMarker: readOwnLimit,
    hidesMarkers: true,
  },
};
export const processTable = PROCESS_TABLES[process.platform] ?? PROCESS_TABLES.other;

let ownMarker: number | undefined;

/** The limit gives a worker away even when its CLI filtered the environment. */
export function isInsideWorker(): boolean {
  ownMarker ??= processTable.ownMarker();
  return [Number(process.env[MARK]), ownMarker].some(
    (marker) => marker - (marker % MARKER_RANGE) === MARKER_BASE.worker,
  );
}

/** The working folders of those of `pids` that this user may see. It throws if `lsof` is missing, hangs or fails. */
export async function findWorkingFolders(pids: number[]): Promise<Map<number, string>> {
  // Its exit status is 1 if any process has ended, so this one is listed too, as the proof that it works.
  const args = ["-w", "-a", "-d", "cwd", "-p", [process.pid, ...pids].join(), "-Fpn"];
  const command = await helperCommand("lsof", args, { LC_ALL: "C" });
  const { stdout, stderr } = await capture(command, { signal: AbortSignal.timeout(LSOF_MS) });
  const rows = [...stdout.toString("latin1").matchAll(/^p(\d+)\n(?:f.*\n)?n(.*)/gm)];
  const folders = new Map(rows.map(([, pid, name]) => [Number(pid), readLsofName(name)]));
  return folders.has(process.pid) ? folders : refuse("system_error", `lsof listed no folder: ${stderr}`);
}

/** lsof writes each byte beyond ASCII as \xNN, and a name as it was typed, whatever its case on disk. */
function readLsofName(name: string): string {
  const bytes = name.replace(/\\\\|\\x(\w\w)/g, (_all, hex) => (hex ? String.fromCharCode(Number(`0x${hex}`)) : "\\"));
  const path = Buffer.from(bytes, "latin1").toString();
  return realPath(path) ?? path;
}
