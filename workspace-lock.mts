// A fair lock between processes, made of plain files. It knows nothing of MCP, Git or backends.
//
// - A lock is a folder and a name. Each process that wants it publishes a ticket, `<name>.<number>.<nonce>`, and the
//   earliest ticket holds it. There are no hard links, heartbeats or clocks, so a slow owner is never displaced.
// - A ticket names its owner: a process with a private folder. That folder holds a witness, which the kernel drops when
//   the owner dies, and a stub for each ticket that the owner still means.
// - A dead owner's ticket is removed once the caller's `recover` has cleaned up after it.
// - An owner that cannot be observed (another user, machine or PID namespace) is "unknown", and is waited for.
// - Releasing twice is harmless, and a release that fails strands nobody: the missing stub voids the ticket.

import { attempt, codeOf } from "./lib/basics/errors.mts";
import { basename, fs, join, os } from "./lib/basics/runtime.mts";
import { sleep } from "./lib/basics/waits.mts";

/** `seats` is how many may hold it at once. The default is one. */
export type Lock = { folder: string; name: string; seats?: number };
export type Owner = { folder: string; pid: number; user: number; host: string; boot: string; namespace: string };
export type Liveness = "alive" | "dead" | "unknown";
/** `owner` is missing from a ticket that cannot be read. */
export type Ticket = { path: string; label: string; owner?: Owner };
type LockRequest = {
  owner: Owner;
  /** Tells waiters what they queue behind. */
  label: string;
  signal: AbortSignal;
  /** Cleans up after a dead owner. False means that it is not yet safe to go on. */
  recover(owner: Owner): Promise<boolean>;
  onWait(holder: Ticket, liveness: Liveness): void;
};

const { O_RDONLY, O_RDWR, O_CREAT, O_NONBLOCK = 0 } = fs.constants;
const WINDOWS_EXCLUSIVE = 0x10000000; // libuv's UV_FS_O_EXLOCK
const TICKET = /^\.(\d{12})\.[0-9a-z]+(\.new)?$/;
const LONGEST_POLL_MS = 25;

// ---- Owners ----

let thisProcess: Omit<Owner, "folder"> | undefined;

export function describeSelf(folder: string): Owner {
  const onLinux = (read: () => string): string => (process.platform === "linux" && attempt(read)) || "";
  thisProcess ??= {
    pid: process.pid,
    user: process.getuid?.() ?? 0,
    host: os().hostname(),
    boot: onLinux(() => fs.readFileSync("/proc/sys/kernel/random/boot_id", "utf8").trim()),
    namespace: onLinux(() => fs.readlinkSync("/proc/self/ns/pid")),
  };
  return { folder, ...thisProcess };
}

export const witnessOf = (folder: string): string => join(folder, "witness");

/** The owner lives while any process holds this descriptor. Except on Windows, the witness must already be a FIFO. */
export function holdWitness(folder: string): number {
  const flags = process.platform === "win32" ? O_CREAT | WINDOWS_EXCLUSIVE : O_NONBLOCK;
  return fs.openSync(witnessOf(folder), O_RDWR | flags, 0o600);
}

export function livenessOf(owner: Owner): Liveness {
  const self = describeSelf("");
  if (owner.boot !== self.boot) return owner.host === self.host && owner.boot && self.boot ? "dead" : "unknown";
  const sameMachine = self.boot !== "" || owner.host === self.host || isOnOwnDisk(owner.folder);
  if (!sameMachine || owner.user !== self.user || owner.namespace !== self.namespace) return "unknown";
  try {
    // Reading a FIFO gives EAGAIN while it has a writer, and the end of the file after. Windows refuses the open.
    readSome(witnessOf(owner.folder));
    return "dead";
  } catch (error) {
    if (codeOf(error) === "EAGAIN" || codeOf(error) === "EBUSY") return "alive";
    return codeOf(error) === "ENOENT" && !mayExist(owner.pid) ? "dead" : "unknown";
  }
}

/** A Mac changes its name with the network. An owner whose folder is on this machine's own disk ran here all the same. */
const isOnOwnDisk = (folder: string): boolean =>
  attempt(() => fs.statSync(folder).dev === fs.statSync(os().tmpdir()).dev) === true;

function mayExist(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return codeOf(error) !== "ESRCH";
  }
}

/** Never blocks, whatever kind of file it is given. */
function readSome(path: string): string {
  const descriptor = fs.openSync(path, O_RDONLY | O_NONBLOCK);
  try {
    const buffer = Buffer.allocUnsafe(8192);
    return buffer.toString("utf8", 0, fs.readSync(descriptor, buffer, 0, buffer.length, null));
  } finally {
    fs.closeSync(descriptor);
  }
}

// ---- Tickets ----

const stubOf = (owner: Owner, ticket: string): string => join(owner.folder, `stub-${basename(ticket)}`);
const unlink = (path: string): void => attempt(() => fs.unlinkSync(path));

/** The lock's files in queue order, half-published ones included. */
function listLockFiles({ folder, name }: Lock): string[] {
  const files = fs.readdirSync(folder).filter((file) => file.startsWith(name) && TICKET.test(file.slice(name.length)));
  return files.sort().map((file) => join(folder, file));
}

const listQueue = (lock: Lock): string[] => listLockFiles(lock).filter((path) => !path.endsWith(".new"));

function readTicket(path: string): Ticket {
  const { label, owner } = attempt(() => JSON.parse(readSome(path))) ?? {};
  const sound = typeof label === "string" && typeof owner?.folder === "string" && owner.pid > 0;
  return sound ? { path, label, owner } : { path, label: `the unreadable ticket ${basename(path)}` };
}

/** The holder first, then those who wait. */
export const listTickets = (lock: Lock): Ticket[] => listQueue(lock).map(readTicket);

/** Removes every ticket of an owner that is dead and has been cleaned up after. */
export function dropTickets(folder: string): void {
  for (const stub of (attempt(() => fs.readdirSync(folder)) ?? []).filter((name) => name.startsWith("stub-"))) {
    const ticket = attempt(() => readSome(join(folder, stub))) ?? "";
    if (readTicket(ticket).owner?.folder === folder) unlink(ticket);
  }
}

function withdraw(owner: Owner, ticket: string): void {
  unlink(ticket);
  unlink(stubOf(owner, ticket));
}

/** Joins the queue. If another ticket sorts later, its owner may not have seen this one, so the place is given up. */
function tryToQueue(lock: Lock, { owner, label }: LockRequest): string | undefined {
  const last = listQueue(lock).at(-1);
  const number = last ? Number(basename(last).slice(lock.name.length + 1, lock.name.length + 13)) + 1 : 1;
  const nonce = process.pid.toString(36) + Math.random().toString(36).slice(2);
  const ticket = join(lock.folder, `${lock.name}.${String(number).padStart(12, "0")}.${nonce}`);
  try {
    fs.writeFileSync(stubOf(owner, ticket), ticket, { flag: "wx", mode: 0o600 });
    fs.writeFileSync(`${ticket}.new`, JSON.stringify({ label, owner }), { flag: "wx" });
    attempt(() => fs.chmodSync(`${ticket}.new`, 0o644)); // Other users of a shared folder need to see who holds it.
    fs.renameSync(`${ticket}.new`, ticket);
    const files = listLockFiles(lock);
    // A killed process can leave a half-published ticket. One that is only slow finds it gone, and tries again.
    for (const path of files) if (path.endsWith(".new") && path < ticket) unlink(path);
    if (files.findLast((path) => !path.endsWith(".new")) === ticket) return ticket;
  } catch (error) {
    unlink(`${ticket}.new`);
    withdraw(owner, ticket);
    if (codeOf(error) !== "ENOENT" || (error as NodeJS.ErrnoException).syscall !== "rename") throw error;
  }
  withdraw(owner, ticket);
  return undefined;
}

/** Whether a ticket no longer counts: it was released, or its owner died and has been cleaned up after. */
async function isVoid({ path, owner }: Ticket, liveness: Liveness, claim: LockRequest): Promise<boolean> {
  if (owner && liveness === "dead") return claim.recover(owner);
  const stats = fs.lstatSync(owner && liveness === "alive" ? stubOf(owner, path) : path, { throwIfNoEntry: false });
  // Only a power cut leaves a ticket empty.
  return !stats || (!owner && stats.size === 0 && stats.mtimeMs < Date.now() - os().uptime() * 1000);
}

async function waitInQueue(lock: Lock, mine: string, claim: LockRequest): Promise<void> {
  const { seats = 1 } = lock;
  // Nobody can get ahead of a queued ticket, so the tickets seen now are all that there is to wait for.
  const ahead = listQueue(lock).filter((other) => other < mine);
  for (let holders = 0, pause = 1; ahead.length >= seats; ) {
    claim.signal.throwIfAborted();
    const ticket = readTicket(ahead[holders]);
    const liveness = ticket.owner ? livenessOf(ticket.owner) : "unknown";
    if (await isVoid(ticket, liveness, claim)) {
      unlink(ticket.path);
      ahead.splice(holders, 1);
    } else if (++holders === seats) {
      claim.onWait(ticket, liveness);
      await sleep(Math.min(pause++, LONGEST_POLL_MS));
      holders = 0;
    }
  }
  claim.signal.throwIfAborted();
  if (!fs.existsSync(mine)) throw new Error(`the lock in ${lock.folder} was moved or cleared during the wait`);
}

/** Resolves, once the lock is held, to the function that releases it. */
export async function acquire(lock: Lock, claim: LockRequest): Promise<() => void> {
  let queued = tryToQueue(lock, claim);
  while (!queued) {
    await sleep(Math.random() * 4);
    claim.signal.throwIfAborted();
    queued = tryToQueue(lock, claim);
  }
  const ticket = queued;
  const release = (): void => withdraw(claim.owner, ticket);
  try {
    await waitInQueue(lock, ticket, claim);
  } catch (error) {
    release();
    throw error;
  }
  return release;
}
