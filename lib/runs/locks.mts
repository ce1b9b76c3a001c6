// Every spelling of a checkout's path finds the same lock, from any server. workspace-lock.mts has the mechanism.

import type { Lock, Ticket } from "../../workspace-lock.mts";
import { oneLine } from "../basics/budget.mts";
import { exists, stateFolder } from "../basics/files.mts";
import { basename, NAME } from "../basics/runtime.mts";
import type { Repo } from "../git/calls.mts";
import { RUN_ID, worktreePath } from "./record.mts";

export const stateLock = (name: string): Lock => ({ folder: stateFolder("locks"), name });
/** Guards an isolated worktree, and the records of the runs in it; or else the record of one run. */
export const runLock = (name: string): Lock => stateLock(`run-${name}`);
/** Git trips over a sibling worktree that is half made or half removed. */
export const worktreeListLock = ({ commonDir }: Repo): Lock => ({ folder: commonDir, name: `${NAME}-worktrees` });

/** An isolated worktree comes and goes, Git directory and all, so its lock is kept in the state folder. */
export function lockOf({ root, gitDir }: Repo): Lock {
  const isolated = RUN_ID.test(basename(root)) && exists(worktreePath(basename(root)));
  return isolated ? runLock(basename(root)) : { folder: gitDir, name: `${NAME}-lock` };
}

export const describeHolder = ({ label, owner }: Ticket): string =>
  oneLine(owner ? `${label} (process ${owner.pid} of user ${owner.user} on ${owner.host})` : label, 120);
