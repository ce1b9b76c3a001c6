// Finds a tree's processes by ancestry, group and marker, and ends them. A process that may be someone else's is only
// named, and a reused process id is never signalled.

import { attempt } from "../basics/errors.mts";
import { atLeast, BOOLEAN, having, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { unique } from "../basics/values.mts";
import { sleep } from "../basics/waits.mts";
import { findWorkingFolders, type Identity, MARKER_BASE, type Process, processTable } from "./process-table.mts";

const GRACE_MS = 3000;
const KILL_MS = 5000;
/**
 * `pid` and `start` identify the leader, which is either a reaper or the command itself. `known` identifies the members
 * at the last look. `folder` is the checkout that it works in, and `isolated` says that nobody else works there.
 */
export const TREE = having(
  { marker: atLeast(MARKER_BASE.helper), pid: atLeast(2), start: TEXT, reaper: BOOLEAN },
  { known: TEXTS, folder: TEXT, isolated: BOOLEAN },
);

export type Tree = TypeOf<typeof TREE>;
/** A group's id can be reused once it is empty, so only a tree that is being followed has `groups`. None are stored. */
export type Trail = Tree & { groups?: number[] };
/** `survivors` outlived KILL. `suspects` name the orphans that may or may not be the tree's. */
export type Remains = { survivors: number[]; suspects?: string[] };
export type Cleared = Remains & { strays: number };
type Sighting = { members: Process[]; others: Process[] };

const identify = ({ pid, start }: Identity): string => `${pid} ${start}`;
const isReaperOf = (tree: Tree, { pid }: Process): boolean => tree.reaper && pid === tree.pid;
const signalProcess = (target: number, signal: string): unknown => attempt(() => process.kill(target, signal));

/** Whatever is known, marked or in one of the tree's groups, and their descendants. */
function membersOf(tree: Trail, table: Process[]): Set<Process> {
  const known = new Set([identify(tree), ...(tree.known ?? [])]);
  const groups = new Set(tree.groups);
  for (const each of table) if (!known.has(identify(each))) groups.delete(each.pid); // The id has been reused.
  const isRoot = (each: Process): boolean =>
    each.marker === tree.marker || known.has(identify(each)) || groups.has(each.group);
  const members = new Set(table.filter(isRoot));
  const children = new Map<number, Process[]>(table.map(({ pid }) => [pid, []]));
  for (const each of table) children.get(each.parent)?.push(each);
  for (const member of members) for (const child of children.get(member.pid) ?? []) members.add(child);
  return members;
}

/** Looks once, and notes the members and their groups, by which they are still found once they are orphans. */
export async function lookAtTree(tree: Trail): Promise<Sighting> {
  const table = await processTable.list(tree);
  const found = membersOf(tree, table);
  const members = [...found].filter(({ pid }) => pid > 1 && pid !== process.pid);
  const others = table.filter((each) => !found.has(each));
  const foreign = new Set(others.flatMap(({ group, recent }) => (recent ? [] : group)));
  tree.known = members.map(identify);
  tree.groups = unique(members.map(({ group }) => group)).filter((group) => group > 1 && !foreign.has(group));
  return { members, others };
}

/** Whole groups, and the newest first: a chain of forks cannot outrun that. A reaper and its group are spared. */
function targetsOf(tree: Trail, members: Process[]): number[] {
  const groups = new Set(tree.groups);
  if (tree.reaper) groups.delete(tree.pid);
  const targetOf = ({ pid, group }: Process): number => (groups.has(group) ? -group : pid);
  return unique(members.filter((each) => !isReaperOf(tree, each)).map(targetOf)).reverse();
}

/** The new, unmarked orphans that work in the tree's folder. Where `lsof` cannot tell, any of them may. */
async function findOrphans(
  { folder, isolated }: Tree,
  others: Process[],
): Promise<Record<"own" | "unsure", Process[]>> {
  const orphans = others.filter(({ parent, recent, marker, dead }) => parent === 1 && recent && !marker && !dead);
  if (!processTable.hidesMarkers || !folder || orphans.length === 0) return { own: [], unsure: [] };
  const folders = await findWorkingFolders(orphans.map(({ pid }) => pid)).catch(() => undefined);
  if (!folders) return { own: [], unsure: orphans };
  const inside = orphans.filter(({ pid }) => `${folders.get(pid)}/`.startsWith(`${folder}/`));
  return isolated ? { own: inside, unsure: [] } : { own: [], unsure: inside };
}

/** TERM, the grace, then KILL, until two looks in a row find nothing. `seen` gains each process that it meets. */
async function endMembers(tree: Trail, seen: Set<string>): Promise<Sighting> {
  const began = Date.now();
  const asked = new Set<number>();
  for (let [looks, cleanLooks, kills] = [0, 0, 0]; ; ) {
    const { members, others } = await lookAtTree(tree);
    const live = members.filter(({ dead }) => !dead);
    for (const each of live) seen.add(identify(each));
    if (Date.now() - began >= GRACE_MS) kills++;
    for (const target of targetsOf(tree, members)) {
      if (kills > 0) signalProcess(target, "SIGKILL");
      else if (!asked.has(target)) for (const signal of ["SIGTERM", "SIGCONT"]) signalProcess(target, signal);
      asked.add(target);
    }
    if (live.some((each) => isReaperOf(tree, each))) signalProcess(tree.pid, "SIGCONT");
    cleanLooks = live.length > 0 ? 0 : cleanLooks + 1;
    // It gives up only after both a time and many rounds of KILL, so that a starved machine raises no false alarm.
    if (cleanLooks === 2 || (kills >= 200 && Date.now() - began >= GRACE_MS + KILL_MS))
      return { members: live, others };
    if (cleanLooks === 0) await sleep(Math.min(++looks, kills > 0 ? 5 : 25));
  }
}

/** Ends the members, then the orphans in an isolated copy, and names any orphan that is left. */
export async function endTree(tree: Trail): Promise<Cleared> {
  const seen = new Set([identify(tree)]);
  let left = await endMembers(tree, seen);
  let orphans = await findOrphans(tree, left.others);
  if (orphans.own.length > 0) {
    tree.known = [...left.members, ...orphans.own].map(identify);
    left = await endMembers(tree, seen);
    orphans = await findOrphans(tree, left.others);
  }
  const commands = left.members.filter((each) => !isReaperOf(tree, each));
  const survivors = (commands.length > 0 ? commands : left.members).map(({ pid }) => pid);
  const suspects = [...orphans.own, ...orphans.unsure].map(({ pid, name }) => `${pid} (${name})`);
  return { strays: seen.size - 1, survivors, suspects };
}
