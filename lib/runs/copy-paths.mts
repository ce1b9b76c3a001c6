// Where a run's copy is, and how a task, a command and its environment are pointed there rather than at the checkout.
// Around the copy lies what the checkout has around it: instruction files, and dependencies installed outside it.

import { attempt } from "../basics/errors.mts";
import { exists, makeFolder, readWhole, realPath, stateFolder, statePath, writeWhole } from "../basics/files.mts";
import { basename, dirname, fs, isAbsolute, join, NAME, os, paths } from "../basics/runtime.mts";
import { digest, unique } from "../basics/values.mts";
import type { Repo } from "../git/calls.mts";
import { onDisk } from "../git/checkout-files.mts";
import { COPY_BUDGET } from "../git/copy.mts";
import { copyListed, type Entry, exceeds, listFiles, relocatePointers } from "../git/copy-files.mts";
import {
  isPointer,
  pathInside,
  type Relocations,
  relocatePointer,
  relocateVariables,
  relocator,
  spellingIn,
} from "../git/relocation.mts";
import type { Command } from "../process-tree/programs.mts";
import type { Order } from "./order.mts";
import type { Copy, RunRecord } from "./record.mts";

/** What the CLIs look for in the folders above the one that they start in. */
const INSTRUCTION_FILES = ["CLAUDE.md", "CLAUDE.local.md", ".claude/CLAUDE.md", "AGENTS.md", "GEMINI.md", "QWEN.md"];

type Placed = { record: RunRecord; order: Order };

/** A copy has a folder to itself, which is named after the first run in it and holds all that goes when it does. */
export const copyFolder = (name: string, ...names: string[]): string => statePath("copies", name, ...names);
export const besideCopy = (name: string, file: string): string => copyFolder(name, `.${NAME}`, file);

/** It keeps the checkout's name, which some tools take for the project's. */
export const placeCopy = (name: string, { root }: Repo): Copy => ({
  name,
  root: join(fs.realpathSync.native(stateFolder("copies")), name, basename(root) || "checkout"),
});

/** A folder of installed dependencies outside the checkout, by its real path and a spelling, and where its copy would be. */
type Install = { folder: string; spelling: string; place: string; isLinked: boolean };

/** The folders above the checkout, the outermost first. What lies above the copy too is seen from there anyway. */
const foldersAbove = (copy: Copy, path: string): string[] =>
  dirname(path) === path || pathInside(dirname(path), copy.root) !== undefined
    ? []
    : [...foldersAbove(copy, dirname(path)), dirname(path)];

/** What a Node project with nothing installed finds above it, as a worktree inside its main checkout does. */
function findModulesAbove(copy: Copy, root: string): string[] {
  const borrows = exists(join(root, "package.json")) && !exists(join(root, "node_modules"));
  const candidates = borrows ? foldersAbove(copy, root).map((folder) => join(folder, "node_modules")) : [];
  return candidates.filter((folder) => fs.existsSync(folder)).slice(-1);
}

/** Those that the checkout links to or borrows, and the venvs that are active, on PATH or named in the check. */
function listOutsideInstalls(copy: Copy, { checkout: { root }, check }: Order): Install[] {
  const { VIRTUAL_ENV = "", PATH } = process.env;
  const borrowed = findModulesAbove(copy, root);
  const linked = [...["node_modules", ".venv", "venv"].map((link) => join(root, link)), ...borrowed];
  const named = [VIRTUAL_ENV, ...(`${PATH} ${check}`.match(/\/[^\s:"']+(?=\/bin\b)/g) ?? [])];
  const venvs = named.filter((venv) => isAbsolute(venv) && fs.existsSync(join(venv, "pyvenv.cfg")));
  return unique([...linked, ...venvs.map((venv) => paths.resolve(venv))]).flatMap((spelling) => {
    const folder = realPath(spelling);
    if (!folder || pathInside(root, folder) !== undefined || !fs.statSync(folder).isDirectory()) return [];
    // Node finds a package's neighbours only in a folder that is named node_modules.
    const apart = join(besideCopy(copy.name, digest(folder).slice(0, 8)), basename(folder));
    const place = borrowed.includes(spelling) ? copyFolder(copy.name, "node_modules") : apart;
    return { folder, spelling, place, isLinked: linked.includes(spelling) };
  });
}

export function relocationsOf(copy: Copy, order: Order): Relocations {
  const { checkout, request } = order;
  const { root } = checkout;
  // On macOS /tmp and /var are links into /private.
  const clues = [root.replace(/^\/private\//, "/"), request.workspacePath, process.env.PWD, process.env.VIRTUAL_ENV];
  const spellings = [root, ...clues.flatMap((clue) => spellingIn(clue ?? "", root) ?? [])];
  const fromHome = spellings.flatMap((spelling) => pathInside(os().homedir(), spelling) || []);
  const all = [...spellings, ...fromHome.map((way) => join("~", way))].map((spelling) => [spelling, copy.root]);
  for (const { folder, spelling, place, isLinked } of listOutsideInstalls(copy, order))
    if (fs.existsSync(place)) all.push([folder, place], [isLinked ? folder : spelling, place]);
  // The copy may itself lie in the checkout, if that is the home folder.
  return Object.fromEntries([...[copy.root, statePath()].map((path) => [path, path]), ...all]);
}

/** For a task, a repair, a steering message or a check. An in-place run's text stays as it is. */
export const intoCopy = ({ record: { copy }, order }: Placed, text: string): string =>
  copy ? relocator(relocationsOf(copy, order))(text) : text;

export function commandInCopy({ record: { copy }, order }: Placed, command: Command): Command {
  if (!copy) return command;
  const env = relocateVariables(command.env, relocator(relocationsOf(copy, order)));
  const python = besideCopy(copy.name, "python");
  if (exists(python)) env.PYTHONPATH = [env.PYTHONPATH, python].filter(Boolean).join(paths.delimiter);
  return { ...command, env };
}

/** The files of one name are joined, the outermost first. */
export function copyInstructions(copy: Copy, { root }: Repo): void {
  for (const name of INSTRUCTION_FILES) {
    const read = (folder: string): string => readWhole(fs.realpathSync(join(folder, name))).toString();
    const texts = foldersAbove(copy, root).flatMap((folder) => attempt(() => read(folder)) ?? []);
    if (texts.length === 0) continue;
    makeFolder(dirname(copyFolder(copy.name, name)));
    writeWhole(copyFolder(copy.name, name), texts.join("\n"));
  }
}

/** If these were shared with the checkout, a check could import the original, and an install would redirect the user's. */
export async function copyInstalls(copy: Copy, order: Order, signal: AbortSignal): Promise<void> {
  for (const { folder, place, isLinked } of listOutsideInstalls(copy, order)) {
    if (exists(place)) continue;
    const listing = await listFiles(folder, "", { signal, most: COPY_BUDGET });
    const relocate = relocator(relocationsOf(copy, order));
    const leadsToCheckout = ({ path }: Entry): unknown =>
      isPointer(path) && relocatePointer(onDisk(folder, path), relocate);
    if (exceeds(listing, COPY_BUDGET) || !(isLinked || listing.entries.some(leadsToCheckout))) continue;
    makeFolder(place); // From here on it is among the relocations.
    const copying = { relocate: relocator(relocationsOf(copy, order)), signal, missed: [] };
    await copyListed(listing, place, copying);
    await relocatePointers(listing.entries, place, copying);
  }
}
