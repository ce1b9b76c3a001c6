// A run's usage is its own, even where the CLI counts from the start of the session.

import { attempt } from "../basics/errors.mts";
import { stateFolder, statePath, writeWhole } from "../basics/files.mts";
import { join } from "../basics/runtime.mts";
import { mapOf, NUMBER, readStored } from "../basics/shapes.mts";
import { digest } from "../basics/values.mts";
import { type Backend, COUNTERS } from "../workers/configuration.mts";
import type { Report } from "../workers/events.mts";
import type { Turn } from "../workers/invocation.mts";
import type { Job } from "./job.mts";

export const sessionKey = (backend: string, session: string): string => digest(`${backend} ${session}`);

/** What was last reported for the session is kept, and subtracted. For a session begun elsewhere it is not known. */
export function addUsage({ record: { run }, order }: Job, backend: Backend, turn: Turn, report: Report): void {
  const { added, totals, interim } = report.usage;
  const cumulative = (backend.cumulative ?? []).filter((counter) => totals[counter]);
  const key = cumulative.length > 0 && run.sessionId && sessionKey(run.backend, run.sessionId);
  const last = key && turn.resume ? attempt(() => readStored(statePath("sessions", key), mapOf(NUMBER))) : undefined;
  const begunElsewhere = !last && order.turn.resume && !order.previous;
  for (const counter of COUNTERS) {
    const counted = totals[counter] ?? added[counter];
    if ((counted ?? interim[counter]) === undefined || (begunElsewhere && cumulative.includes(counter))) continue;
    const earlier = (cumulative.includes(counter) && last?.[counter]) || 0;
    const own = (counted ?? 0) >= earlier ? (counted ?? 0) - earlier : (counted ?? 0);
    const sum = (run.usage?.[counter] ?? 0) + own + (interim[counter] ?? 0);
    run.usage = { ...run.usage, [counter]: Number(sum.toFixed(8)) };
  }
  if (key) attempt(() => writeWhole(join(stateFolder("sessions"), key), JSON.stringify(totals)));
}
