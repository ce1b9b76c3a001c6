// Before this process starts a tree or takes a lock, it has a folder that lists them, a witness that shows whether it
// is alive, and a watchdog that cleans up if it is killed.

import type { ChildProcess } from "node:child_process";
import { describeSelf, dropTickets, holdWitness, type Owner, witnessOf } from "../../workspace-lock.mts";
import { attempt, diagnose } from "../basics/errors.mts";
import { exists, listFolder, makeFolder, removeAll, stateFolder, statePath, writeWhole } from "../basics/files.mts";
import { basename, dirname, ENTRY, fs, join, PACKAGE, paths, WINDOWS } from "../basics/runtime.mts";
import { having, NUMBER, readStored, type Shape, TEXT } from "../basics/shapes.mts";
import type { Env } from "../basics/values.mts";
import { atMost, sleep } from "../basics/waits.mts";
import { exitOf, makeFifo, startProcess } from "./spawning.mts";

/** Waits for the server's end of a pipe to close. It shares the witness, so nobody else cleans up at the same time. */
const WATCHDOG = 'read -r line; exec "$@"';
export const JOB_SCRIPT = join(PACKAGE, "ps1-runner.ps1");
export const OWNER: Shape<Owner> = having({
  folder: TEXT,
  pid: NUMBER,
  user: NUMBER,
  host: TEXT,
  boot: TEXT,
  namespace: TEXT,
});

type Ownership = { owner: Owner; witness: number; watchdog?: ChildProcess };
let ownership: Promise<Ownership> | undefined;

export async function becomeOwner(): Promise<Owner> {
  const current = ownership;
  const held = await current?.catch(() => undefined);
  if (held && fs.existsSync(held.owner.folder)) return held.owner;
  if (!ownership || ownership === current) ownership = createOwnership();
  return (await ownership).owner;
}

async function createOwnership(): Promise<Ownership> {
  const owner = describeSelf(fs.mkdtempSync(join(stateFolder("owners"), `${process.pid}-`)));
  try {
    if (!WINDOWS) await makeFifo(witnessOf(owner.folder));
    const held: Ownership = { owner, witness: holdWitness(owner.folder) };
    writeWhole(join(owner.folder, "owner.json"), JSON.stringify(owner));
    attempt(() => keepPackage(owner));
    await startWatchdog(held);
    return held;
  } catch (error) {
    attempt(() => removeAll(owner.folder));
    throw error;
  }
}

/** A host may replace or remove a plugin's folder during a run, and the watchdog and Job Objects still need these. */
function keepPackage({ folder }: Owner): void {
  if (!ENTRY.endsWith(".mjs")) return; // Its sources are no plugin.
  for (const path of [join(PACKAGE, "backends.json"), ...(WINDOWS ? [JOB_SCRIPT] : []), ENTRY]) {
    makeFolder(dirname(keptPath(folder, path)));
    fs.copyFileSync(path, keptPath(folder, path), fs.constants.COPYFILE_EXCL);
  }
}

const keptPath = (folder: string, path: string): string => join(folder, "package", paths.relative(PACKAGE, path));
/** An owner's copy of one of the package's files, or else that file. */
export const keptFile = ({ folder }: Owner, path: string): string =>
  exists(keptPath(folder, path)) ? keptPath(folder, path) : path;
/** A watchdog removes its own copy as it ends, so it cannot start this program again. */
export const canRestart = (): boolean => process.argv[2] !== "--finish" && exists(ENTRY);

async function startWatchdog(held: Ownership): Promise<void> {
  const finish = [process.execPath, keptFile(held.owner, ENTRY), "--finish", basename(held.owner.folder)];
  const [file, ...args] = WINDOWS ? finish : ["/bin/sh", "-c", WATCHDOG, "watchdog", ...finish];
  const command = { file, args, cwd: dirname(file), env: process.env as Env };
  held.watchdog = await startProcess(command, { stdio: ["pipe", "ignore", "ignore", held.witness], detached: true });
  held.watchdog.once("exit", async (_code, signal) => {
    if (!signal) await sleep(1000); // One that cannot start must not spin.
    if (held.watchdog) await startWatchdog(held).catch((error) => diagnose("watchdog", error));
  });
}

export const WITNESS_IN_WATCHDOG = 3;

/** Makes the watchdog the owner, since it has inherited the witness. */
export function takeOverFrom(owner: Owner): void {
  ownership = Promise.resolve({ owner, witness: WITNESS_IN_WATCHDOG });
}

export function readOwner(folder: string): Owner | undefined {
  const owner = attempt(() => readStored(join(folder, "owner.json"), OWNER));
  return owner && { ...owner, folder };
}

export const listOwnerFolders = (): string[] =>
  listFolder(statePath("owners")).flatMap((name) => (/^\d+-\w{6}$/.test(name) ? statePath("owners", name) : []));

export const isOurOwner = (folder: string): boolean => listOwnerFolders().includes(folder);

/** An owner keeps a note, a file named `<kind>-<id>`, for each run or tree that it has not finished with. */
export const notesOf = (folder: string, kind: "run" | "tree"): string[] =>
  listFolder(folder).flatMap((name) => RegExp(`^${kind}-([\\w-]+)$`).exec(name)?.[1] ?? []);

/** On the way out. Anything unfinished is left to the watchdog. */
export async function retireOwner(): Promise<void> {
  const held = await ownership?.catch(() => undefined);
  if (!held || notesOf(held.owner.folder, "run").length + notesOf(held.owner.folder, "tree").length > 0) return;
  const { watchdog } = held;
  held.watchdog = undefined;
  if (watchdog?.kill("SIGKILL") && WINDOWS) await atMost(1000, exitOf(watchdog)); // An open witness cannot be removed.
  removeOwner(held.owner.folder, held.witness);
}

export function removeOwner(folder: string, witness?: number): void {
  dropTickets(folder);
  if (witness !== undefined) attempt(() => fs.closeSync(witness));
  attempt(() => removeAll(folder));
}
