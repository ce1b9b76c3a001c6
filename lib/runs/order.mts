// A request is checked in full, and its configuration frozen, before anything is recorded or started.

import { nameArgument, nameSwitch, nameTool } from "../basics/advice.mts";
import { attempt, invalid, refuse } from "../basics/errors.mts";
import { realPath } from "../basics/files.mts";
import { basename, dirname, fs, isAbsolute, join, MIB, paths } from "../basics/runtime.mts";
import { abortable, together } from "../basics/waits.mts";
import { openRepo, type Repo, withoutLimits } from "../git/calls.mts";
import { findMergeBase, resolveBase } from "../git/copy-base.mts";
import { isInsideWorker } from "../process-tree/process-table.mts";
import { takesBrief } from "../workers/brief.mts";
import {
  type Backend,
  type Config,
  canResume,
  findBackend,
  inMode,
  loadConfig,
  namesSession,
  READ_ONLY,
} from "../workers/configuration.mts";
import { commandOf, invocationOf, probeVersion, type Turn } from "../workers/invocation.mts";
import { findServers, type NamedServer } from "../workers/mcp-servers.mts";
import { findWorkspace, type Workspace } from "../workers/workspaces.mts";
import type { Asker } from "./answers.mts";
import { isInCheckout, isLive, listLiveRuns, type RunRecord, readRecord } from "./record.mts";

export type Delegation = { task: string; mcpServers?: string[] } & Partial<
  Record<"backend" | "workspacePath" | "mode" | "model" | "effort" | "continueRunId" | "resumeSessionId", string> &
    Record<"base" | "diffBase" | "checkCommand", string> &
    Record<"allowDirty" | "isolate" | "check" | "detach", boolean> &
    Record<"repairs" | "timeoutMs" | "waitMs", number>
>;
export type Order = {
  request: Delegation;
  /** As it was when the request came. */
  config: Config;
  /** The entry as it runs in the mode. */
  backend: Backend;
  servers: NamedServer[];
  turn: Turn;
  checkout: Repo;
  workspace: Workspace;
  previous?: RunRecord;
  /** The commit that a copy starts from. */
  base?: string;
  /** The commit that the worker's diff starts from, unless that is HEAD. */
  mergeBase?: string;
  setup?: string;
  check?: string;
  /** The check is the caller's proposal, and not the user's own. */
  checkNeedsLeave: boolean;
  /** The process that the request came to, if it can ask the person. */
  asker?: string;
};
/** `isPerson` says that the request was typed on a terminal. */
export type Caller = { signal: AbortSignal; asker?: Pick<Asker, "name">; isPerson?: boolean };

/** Where the worker starts, under the top of the checkout or of its copy. */
export const workerFolder = ({ checkout, turn }: Order, root: string): string =>
  join(root, paths.relative(checkout.root, turn.cwd));

export async function prepareOrder(
  given: Delegation,
  previous: RunRecord | undefined,
  { signal, asker, isPerson }: Caller,
): Promise<Order> {
  if (isInsideWorker()) refuse("nested_delegation", "A worker cannot delegate in turn. Do the task yourself.");
  const config = loadConfig();
  const request = previous ? followUp(given, previous, config) : given;
  const { task, backend: name, workspacePath: cwd, mode = "edit", model, effort, resumeSessionId: session } = request;
  if (!name || !cwd) invalid("backend and workspacePath are required, unless continueRunId is given.");
  const backend = inMode(findBackend(config, name), mode, request.mcpServers);
  const resume = previous?.run.backend === name || session !== undefined;
  const turn = { backend: name, task, mode, model, effort, session, resume, cwd };
  const { args, env } = invocationOf(backend, turn);
  checkRequest(request, backend, turn);
  if (turn.resume) checkResume(backend, turn, previous);
  const lookUp = abortable(commandOf(backend, args, cwd, env), signal);
  const finding = abortable(findServers(config, backend, turn, request.mcpServers), signal);
  const probing = backend.versionPattern && probeVersion(backend, signal);
  const folder = previous && !fs.existsSync(cwd) ? previous.checkout.root : cwd; // The worker may have moved it.
  const [checkout, servers] = await together(openRepo(folder, { signal }), finding, lookUp, probing);
  turn.cwd = realPath(cwd) ?? cwd;
  const workspace = findWorkspace(config, { ...checkout, commonDir: originalOf(checkout).commonDir }, turn.cwd);
  const check = chooseCheck(request, config, workspace);
  const hadLeave = previous?.run.gitBefore && previous.settings?.checkCommand === check;
  const checkNeedsLeave = check !== workspace.check && !isPerson && !hadLeave;
  // Once its changes are in the checkout, a follow-up goes on from there.
  const keptBase = previous && isInCheckout(previous) ? undefined : previous?.base;
  const base = request.base === undefined ? keptBase : await resolveBase(checkout, request.base);
  const { diffBase = "HEAD" } = request;
  const mergeBase = diffBase === "HEAD" ? undefined : await findMergeBase(checkout, diffBase, base ?? "HEAD");
  const commands = { mergeBase, setup: workspace.setup, check, checkNeedsLeave, asker: asker?.name };
  return {
    request,
    config,
    backend,
    servers,
    turn,
    checkout: withoutLimits(checkout),
    workspace,
    previous,
    base,
    ...commands,
  };
}

/** A caller may name another run's copy, which has the settings and answers of the repository that it came from. */
function originalOf(repo: Repo): Repo {
  const maker = attempt(() => readRecord(basename(dirname(repo.root))));
  return maker?.copy?.root === repo.root ? maker.checkout : repo;
}

function chooseCheck({ check, checkCommand }: Delegation, config: Config, workspace: Workspace): string | undefined {
  if (checkCommand || !check) return checkCommand;
  if (workspace.check) return workspace.check;
  const lines = JSON.stringify({ workspaces: { [workspace.repository]: { check: "npm test" } } });
  const remedy = `Pass ${nameArgument("checkCommand")}, or the user can add one to ${config.file}: ${lines}`;
  refuse("config", `This checkout has no check. ${remedy}`);
}

/** A follow-up keeps the folder and isolation, and by default all else. A hand-off leaves out what is one CLI's own. */
function followUp(request: Delegation, previous: RunRecord, config: Config): Delegation {
  const { run, model, effort, workspacePath } = previous;
  const fixed = { workspacePath, isolate: previous.copy !== undefined };
  const given = { backend: run.backend, mode: run.mode, ...fixed, ...request };
  if (isAbsolute(given.workspacePath)) given.workspacePath = realPath(given.workspacePath) ?? given.workspacePath;
  const changed = (["workspacePath", "isolate"] as const).find((key) => given[key] !== fixed[key]);
  if (changed)
    invalid(`A follow-up cannot change ${changed} from ${fixed[changed]}. Leave it out, or start a new run.`);
  if (request.base) invalid(`A follow-up keeps the base of its copy. Leave ${nameArgument("base")} out.`);
  if (request.resumeSessionId) invalid("Give continueRunId or resumeSessionId, not both.");
  if (isLive(previous)) {
    const remedy = `Wait for it with ${nameTool("wait_runs")}, or give it further words with ${nameTool("steer_run")}.`;
    refuse("busy", `Run ${run.runId} is still ${run.status}. ${remedy}`);
  }
  const session = given.backend === run.backend && { model, effort, resumeSessionId: run.sessionId };
  return {
    ...keptSettings(given, previous, findBackend(config, given.backend)),
    ...session,
    ...given,
    allowDirty: true,
  };
}

/** The earlier run's settings, less a check that this one declines or cannot have, and repairs that it cannot make. */
function keptSettings(given: Delegation, { settings = {} }: RunRecord, backend: Backend): Partial<Delegation> {
  const { check, checkCommand, repairs, ...rest } = settings;
  if (given.check === false || !mayWrite(given)) return rest;
  return { ...rest, check: check || undefined, checkCommand, repairs: canResume(backend) ? repairs : undefined };
}

const mayWrite = ({ mode, isolate }: Delegation): boolean => mode !== READ_ONLY || isolate === true;

function checkRequest(request: Delegation, backend: Backend, turn: Turn): void {
  const { task, checkCommand, check = checkCommand !== undefined, repairs, isolate, detach } = request;
  if (detach && !isolate && turn.mode !== READ_ONLY) {
    const remedy = `Pass ${nameSwitch("isolate")} or the mode read-only, or turn ${nameArgument("detach")} off.`;
    invalid(`A detached run cannot edit the checkout in place, as you may be editing it too. ${remedy}`);
  }
  if (request.base && !isolate) invalid(`${nameArgument("base")} needs ${nameSwitch("isolate")}.`);
  if (Buffer.byteLength(task) > MIB) invalid("task is over 1 MiB. Put the material in a file and name that.");
  if (repairs && !check)
    invalid(`${nameArgument("repairs")} needs ${nameSwitch("check")} or ${nameArgument("checkCommand")}.`);
  if (request.diffBase && !takesBrief(backend, true)) {
    const remedy = `Leave ${nameArgument("diffBase")} out, or the user can add "brief": true to its entry.`;
    refuse("unsupported", `${turn.backend} takes no brief, so it cannot be shown a diff. ${remedy}`);
  }
  if (checkCommand && !check) invalid("checkCommand asks for a check, so check cannot be false.");
  if (checkCommand?.includes("\0")) invalid("checkCommand cannot hold a NUL character.");
  if (check && !mayWrite(request)) invalid("A check may write, so an in-place read-only run cannot have one.");
  if (repairs && !canResume(backend)) {
    refuse("unsupported", `${turn.backend} cannot resume a session, which repairs need.`);
  }
}

function checkResume(backend: Backend, { backend: name, mode, session }: Turn, previous?: RunRecord): void {
  const usesSession = (runId: string): boolean => attempt(() => readRecord(runId).run.sessionId) === session;
  if (!previous && !namesSession(backend)) {
    refuse("unsupported", `${name} cannot be told which session to resume. Leave resumeSessionId out.`);
  }
  if (!previous && listLiveRuns().some(usesSession)) {
    refuse("busy", `A live run is using that session. Wait for it with ${nameTool("wait_runs")} first.`);
  }
  if (backend.fixedMode && mode !== (previous?.run.mode ?? "edit")) {
    refuse("unsupported", `A ${name} session keeps the mode it began with. Leave mode out, or start a new run.`);
  }
}
