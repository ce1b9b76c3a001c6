// One table serves the listing, argument checks, dispatch and the terminal's flags.

import { nameTool } from "../basics/advice.mts";
import { fit, type Result } from "../basics/budget.mts";
import { invalid, messageOf, refuse } from "../basics/errors.mts";
import { atLeast, BOOLEAN, findFault, listOf, oneOf, only, type Shape, TEXT, WORDS } from "../basics/shapes.mts";
import type { Data } from "../basics/values.mts";
import { together } from "../basics/waits.mts";
import { discardRun, transferRun } from "../runs/decisions.mts";
import { launchRun } from "../runs/detach.mts";
import {
  type Call,
  DEFAULT_TIMEOUT_MS,
  findRun,
  jobs,
  requestStop,
  shutdown,
  waitForRuns,
} from "../runs/lifecycle.mts";
import { isLive, readRecord } from "../runs/record.mts";
import { postMessage } from "../runs/steering.mts";
import { type Backend, canResume, findBackend, inMode, loadConfig, modesOf } from "../workers/configuration.mts";
import { PLAIN_VALUE, probeVersion } from "../workers/invocation.mts";
import { mapValues } from "../workers/templates.mts";
import { describeWorkspace } from "./listing.mts";
import { PART, readPage } from "./pages.mts";
import { describeFailure, describeRun, describeRuns } from "./results.mts";

const DEFAULT_WAIT_MS = 45_000;
export const LONGEST_WAIT_MS = 14_400_000;
/** A later cancel may only be the host's own timeout, which must not cost the work. */
const DELIBERATE_CANCEL_MS = 50_000;
export const MOST_COMPARED = 16;

export type Tool<Args = never> = {
  name: string;
  description: string;
  effect: "reads" | "writes" | "delegates";
  input: Shape<Args> | Shape;
  run(args: Args, call: Call): Promise<Result>;
};

const tool = <Args,>(row: Tool<Args> & { input: Shape<Args> }): Tool => row as Tool;
export const described = <T,>(shape: Shape<T>, description: string): Shape<T> => ({ ...shape, description });
export const textArg = (description: string): Shape<string> => described(WORDS, description);
export const flag = (description: string): Shape<boolean> => described(BOOLEAN, `${description} Default false.`);
const range = (minimum: number, maximum: number, fallback: number, description: string): Shape<number> =>
  described(
    { type: "integer", minimum, maximum },
    `${description} From ${minimum} to ${maximum}, default ${fallback}.`,
  );

const RUN_IDS = { ...listOf(WORDS), minItems: 1, maxItems: MOST_COMPARED };
const WHICH_RUN = { runId: textArg("The whole id, from delegate_task or workspace_status.") };
const ELSEWHERE = {
  workspacePath: textArg("Absolute path of the checkout, only if it has moved or is another one."),
};
const PATHS = { paths: described(listOf(WORDS), "Only these files or folders, as in changes.files.") };
const WAIT = range(0, LONGEST_WAIT_MS, DEFAULT_WAIT_MS, "How long this call waits, in ms. The run goes on.");

export const TOOLS = [
  tool({
    name: "list_backends",
    description: "List the configured coding CLIs: whether each is installed, its version, and what each mode allows.",
    effect: "reads",
    input: only({}, { backend: textArg("Only this one.") }),
    async run({ backend }, { signal }) {
      const config = loadConfig();
      const names = backend === undefined ? Object.keys(config.backends) : [backend];
      const probes = names.map((name) => probe(name, findBackend(config, name), signal));
      return { ok: true, backends: await together(...probes) };
    },
  }),
  tool({
    name: "workspace_status",
    description: "Show a checkout's branch and uncommitted changes, and count and list its runs. Never waits.",
    effect: "reads",
    input: only(
      { workspacePath: textArg("Absolute path of the checkout, or of a folder in it.") },
      { offset: described(atLeast(0), "The last nextOffset, for older runs. Default 0.") },
    ),
    run: ({ workspacePath, offset }, { signal }) => describeWorkspace(workspacePath, signal, offset),
  }),
  tool({
    name: "delegate_task",
    description:
      "Have a local coding CLI do a task in a Git checkout. Returns its answer and the exact patch of what changed. " +
      "If the status is queued or running, call wait_runs. Needs backend and workspacePath, or continueRunId.",
    effect: "delegates",
    input: only(
      {
        task: textArg(
          "Self-contained, as the worker cannot see this chat: goal, files, limits, when done. Up to 1 MiB.",
        ),
      },
      {
        backend: textArg("The CLI, such as claude or codex. list_backends has them all."),
        workspacePath: textArg("Absolute path of the checkout, or of a folder in it. The worker starts there."),
        allowDirty: flag("Edit in place despite uncommitted changes. They stay out of the patch."),
        mode: textArg('A mode of the backend. Default "edit". "read-only" suits reviews, and accepts a dirty tree.'),
        isolate: flag("Work in parallel, in a private copy of the checkout with its uncommitted work."),
        base: textArg("With isolate: start from this revision, without the uncommitted work."),
        detach: flag("Go on even if this server ends. Needs isolate or read-only."),
        diffBase: textArg("Show the worker the diff since this revision, such as main. In read-only, default HEAD."),
        mcpServers: described(listOf(WORDS), "MCP servers for the worker, by their names in the user's file."),
        model: described(PLAIN_VALUE, "The model, as the CLI names it."),
        effort: described(PLAIN_VALUE, "Reasoning effort, as the CLI names it."),
        continueRunId: textArg("Follow up a finished run, keeping its settings. Another backend takes it over."),
        resumeSessionId: described(PLAIN_VALUE, "Resume a CLI session that began elsewhere."),
        check: flag("Afterwards, run the check that the user configured for this checkout."),
        checkCommand: textArg("Afterwards, run this command as the check, if the user allows it."),
        repairs: range(0, 3, 0, "Times to send a failing check's output back to the worker."),
        timeoutMs: range(5000, LONGEST_WAIT_MS, DEFAULT_TIMEOUT_MS, "Limit in ms on queueing, worker and checks."),
        waitMs: WAIT,
      },
    ),
    async run(request, call) {
      const began = call.round?.began ?? Date.now();
      const runId = call.round?.runId ?? (await launchRun(request, call));
      const job = jobs.get(runId);
      await waitForRuns([runId], began + (request.waitMs ?? DEFAULT_WAIT_MS) - Date.now(), call).catch(() => {
        // A host that is closing may cancel its calls, which is what a detached run is meant to outlast.
        if (job && Date.now() - began < DELIBERATE_CANCEL_MS) requestStop(job.record);
      });
      if (job && (shutdown.signal.aborted || !isLive(job.record))) await job.done;
      return describeRun(job?.record ?? readRecord(runId));
    },
  }),
  tool({
    name: "wait_runs",
    description:
      "Wait for runs. One id gives the whole run; several are compared by files, lines, check, time and cost.",
    effect: "reads",
    input: only(
      { runIds: described(RUN_IDS, `From 1 to ${MOST_COMPARED} run ids.`) },
      { until: described(oneOf("all", "any"), 'Return when "all" (default) or "any" have ended.'), waitMs: WAIT },
    ),
    async run({ runIds, until, waitMs = DEFAULT_WAIT_MS }, call) {
      const waited = call.round ? Date.now() - call.round.began : 0;
      return describeRuns(await waitForRuns(runIds, waitMs - waited, call, until));
    },
  }),
  tool({
    name: "read_run",
    description: "Read the whole of what a result cut, a page at a time. Logs can be read while the run is live.",
    effect: "reads",
    input: only(
      {
        ...WHICH_RUN,
        part: described(
          PART,
          "actions is what the worker did. files has a line each: status, added, deleted, path, old path.",
        ),
      },
      {
        path: described(TEXT, "With part patch: only this file, named as in changes.files."),
        offset: described(atLeast(0), "The last page's nextOffset. Default 0."),
      },
    ),
    run: async (request, { signal }) => readPage(await findRun(request.runId, signal), request),
  }),
  tool({
    name: "steer_run",
    description: "Give a live run's worker further words. It stays one run, with one patch.",
    effect: "delegates",
    input: only({ ...WHICH_RUN, message: textArg("What to add or change.") }),
    async run({ runId, message }, { signal }) {
      const record = await findRun(runId, signal);
      postMessage(record, message);
      const run = describeRun(record);
      return { ...run, next: `The worker will be given the message. ${run.next}` };
    },
  }),
  tool({
    name: "cancel_run",
    description: "Stop a run and every process it started. Its edits so far are kept. Harmless on a finished run.",
    effect: "writes",
    input: only(WHICH_RUN),
    async run({ runId }, call) {
      requestStop(await findRun(runId, call.signal));
      const [record] = await waitForRuns([runId], DEFAULT_WAIT_MS, { ...call, asker: undefined });
      if (!isLive(record)) return { ...describeRun(record), ok: true };
      refuse(
        "busy",
        `Run ${runId} was told to stop, but process ${record.owner.pid} has yet to. Call ${nameTool("wait_runs")}.`,
      );
    },
  }),
  tool({
    name: "apply_run",
    description:
      "Bring in an isolated or undone run's changes, merging around later edits. A conflict changes nothing.",
    effect: "writes",
    input: only(WHICH_RUN, {
      ...PATHS,
      markers: flag("Write text conflicts with Git's markers, rather than refuse."),
      branch: textArg("Commit to this new branch instead. The checkout is untouched."),
      ...ELSEWHERE,
    }),
    run: (decision, { signal }) => transferRun("apply", decision, signal),
  }),
  tool({
    name: "undo_run",
    description: "Take a run's changes back out, keeping earlier work and later edits. A conflict changes nothing.",
    effect: "writes",
    input: only(WHICH_RUN, { ...PATHS, force: flag("Undo a read-only run, or one measured late."), ...ELSEWHERE }),
    run: (decision, { signal }) => transferRun("undo", decision, signal),
  }),
  tool({
    name: "discard_run",
    description: "Remove an isolated run's copy, unless it holds work that the patch does not. The patch stays.",
    effect: "writes",
    input: only(WHICH_RUN, { force: flag("Remove it anyway, losing that work.") }),
    run: (decision, { signal }) => discardRun(decision, signal),
  }),
];

async function probe(name: string, backend: Backend, caller: AbortSignal): Promise<Data> {
  const { label = name, command, experimental = false, notes } = backend;
  const found = await probeVersion(backend, caller).then(
    (version) => ({ available: true, version, error: null }),
    (error) => ({ available: false, version: null, error: messageOf(error) }),
  );
  caller.throwIfAborted();
  const modes = mapValues(modesOf(backend), (_mode, mode) => modesOf(inMode(backend, mode))[mode].description);
  return { name, label, command, ...found, experimental, resumeSupported: canResume(backend), modes, notes };
}

export const findTool = (name: unknown): Tool | undefined => TOOLS.find((each) => each.name === name);

export function checkArguments({ name, input }: Tool, args: unknown): void {
  const fault = findFault(args, input);
  if (fault) invalid(`${name}: ${fault}.`);
}

/** Never rejects: a failure is a result too. Whatever it returns is masked and within the size limit. */
export async function callTool(row: Tool, args: unknown, call: Call): Promise<Result> {
  try {
    checkArguments(row, args);
    shutdown.signal.throwIfAborted();
    return fit(await row.run(args as never, call));
  } catch (error) {
    return describeFailure(error);
  }
}
