// Where a run's copy is, and how a task, a command and its environment are pointed there rather than at the checkout.
// Around the copy lies what the checkout has around it: instruction files, and a venv that has the checkout installed.

import { attempt } from "../basics/errors.mts";
import { exists, makeFolder, readWhole, stateFolder, statePath, writeWhole } from "../basics/files.mts";
import { basename, dirname, fs, isAbsolute, join, NAME, os, paths } from "../basics/runtime.mts";
import { digest } from "../basics/values.mts";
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

/** The active venv, if it lies outside the checkout, and where its copy would be. */
function outsideVenv({ name }: Copy, { root }: Repo): { venv: string; place: string } | undefined {
  const venv = process.env.VIRTUAL_ENV;
  if (!venv || !isAbsolute(venv) || spellingIn(venv, root)) return undefined;
  return { venv: paths.resolve(venv), place: besideCopy(name, `venv-${digest(venv).slice(0, 8)}`) };
}

export function relocationsOf(copy: Copy, { checkout, request }: Order): Relocations {
  const { root } = checkout;
  // On macOS /tmp and /var are links into /private.
  const clues = [root.replace(/^\/private\//, "/"), request.workspacePath, process.env.PWD, process.env.VIRTUAL_ENV];
  const spellings = [root, ...clues.flatMap((clue) => spellingIn(clue ?? "", root) ?? [])];
  const fromHome = spellings.flatMap((spelling) => pathInside(os().homedir(), spelling) || []);
  const all = [...spellings, ...fromHome.map((way) => join("~", way))].map((spelling) => [spelling, copy.root]);
  const { venv, place = "" } = outsideVenv(copy, checkout) ?? {};
  if (venv && fs.existsSync(place)) all.push([venv, place]);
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

/** The files of one name are joined, the outermost first. Those above both the checkout and the copy are seen anyway. */
export function copyInstructions(copy: Copy, { root }: Repo): void {
  const above = (folder: string): string[] =>
    pathInside(folder, copy.root) !== undefined
      ? []
      : [...(dirname(folder) === folder ? [] : above(dirname(folder))), folder];
  for (const name of INSTRUCTION_FILES) {
    const read = (folder: string): string => readWhole(fs.realpathSync(join(folder, name))).toString();
    const texts = above(dirname(root)).flatMap((folder) => attempt(() => read(folder)) ?? []);
    if (texts.length === 0) continue;
    makeFolder(dirname(copyFolder(copy.name, name)));
    writeWhole(copyFolder(copy.name, name), texts.join("\n"));
  }
}

/** In a venv that is shared with the checkout, a worker's `pip install -e .` would redirect the user's own imports. */
export async function copyVenv(copy: Copy, order: Order, signal: AbortSignal): Promise<void> {
  const { venv, place = "" } = outsideVenv(copy, order.checkout) ?? {};
  if (!venv || !fs.existsSync(join(venv, "pyvenv.cfg"))) return;
  const relocations = relocationsOf(copy, order);
  const listing = await listFiles(fs.realpathSync.native(venv), "", { signal, most: COPY_BUDGET });
  const relocate = relocator(relocations);
  const leadsToCheckout = ({ path }: Entry): unknown =>
    isPointer(path) && relocatePointer(onDisk(venv, path), relocate);
  if (exceeds(listing, COPY_BUDGET) || !listing.entries.some(leadsToCheckout)) return;
  const copying = { relocate: relocator({ ...relocations, [venv]: place, [listing.root]: place }), signal, missed: [] };
  await copyListed(listing, place, copying);
  await relocatePointers(listing.entries, place, copying);
}
