// Every spelling of a checkout's path finds the same lock, from any server. workspace-lock.mts has the mechanism.

import type { Lock, Ticket } from "../../workspace-lock.mts";
import { oneLine } from "../basics/budget.mts";
import { exists, stateFolder } from "../basics/files.mts";
import { basename, dirname, NAME } from "../basics/runtime.mts";
import type { Repo } from "../git/calls.mts";
import { RUN_ID } from "./record.mts";

export const stateLock = (name: string): Lock => ({ folder: stateFolder("locks"), name });
/** Guards a copy, and the records of the runs in it; or else the record of one run. */
export const runLock = (name: string): Lock => stateLock(`run-${name}`);

/** A copy comes and goes, Git directory and all, so its lock is kept in the state folder. */
export function lockOf({ root, gitDir }: Repo): Lock {
  const name = [root, dirname(root)].map((folder) => basename(folder)).find((each) => RUN_ID.test(each));
  return name && exists(`${root}.latest`) ? runLock(name) : { folder: gitDir, name: `${NAME}-lock` };
}

export const describeHolder = ({ label, owner }: Ticket): string =>
  oneLine(owner ? `${label} (process ${owner.pid} of user ${owner.user} on ${owner.host})` : label, 120);
