// A caller's text is substituted once and never becomes a flag. What a backend cannot pass on is refused.

import { oneLine } from "../basics/budget.mts";
import { Failure, invalid, refuse } from "../basics/errors.mts";
import { crypto, dirname, ENTRY, WINDOWS } from "../basics/runtime.mts";
import { LONGEST_SECRET } from "../basics/secrets.mts";
import type { Shape } from "../basics/shapes.mts";
import type { Data, Dictionary } from "../basics/values.mts";
import { abortable, withDeadline } from "../basics/waits.mts";
import { runContained } from "../process-tree/containment.mts";
import type { Command } from "../process-tree/programs.mts";
import { backendCommand, capture, describeExit } from "../process-tree/spawning.mts";
import { type Backend, canResume, givenValues, modesOf, namesSession, PLACEHOLDER, uses } from "./configuration.mts";
import { findGuard, gatherSettings } from "./settings.mts";
import { mapValues, textOf, valueAt } from "./templates.mts";

/** A session, model or effort: no leading dash, and nothing that a shell or TOML would read. */
export const PLAIN_VALUE: Shape<string> = { type: "string", pattern: "^\\w[\\w.:/@+=,\\[\\]-]{0,199}$" };
const PROBE_MS = 20_000;
export const LONGEST_ARGUMENT = 128_000; // Linux allows 128 KiB.

/** One start of a worker. Apart from `backend` and `resume`, the keys are the placeholders' names. */
export type Turn = {
  backend: string;
  task: string;
  /** Goes before the task. */
  brief?: string;
  mode: string;
  model?: string;
  effort?: string;
  resume: boolean;
  session?: string;
  cwd: string;
  /** The top of the checkout or copy, once it is known. */
  root?: string;
  files?: string;
};

function checkTurn(backend: Backend, { backend: name, mode, model, effort, resume, session }: Turn): void {
  const modes = Object.keys(modesOf(backend));
  const afresh = "Start a new run with a self-contained task.";
  if (!modes.includes(mode)) refuse("unsupported", `${name} has no mode "${mode}". Use: ${modes.join(", ")}.`);
  const { sessionOptions: options = backend.protocol === "acp" ? ["model", "effort"] : [] } = backend;
  if (model && !backend.modelArgs && !options.includes("model"))
    refuse("unsupported", `${name} has no model flag. Leave model out.`);
  if (effort && !backend.effortArgs && !options.includes("effort"))
    refuse("unsupported", `${name} has no effort flag. Leave effort out.`);
  if (!resume) return;
  if (!canResume(backend)) refuse("unsupported", `${name} cannot resume a session. ${afresh}`);
  if (!session && namesSession(backend)) refuse("unsupported", `${name} reported no session. ${afresh}`);
  if (session && !RegExp(backend.sessionPattern ?? "").test(session)) {
    invalid(`"${session}" is not a ${name} session id, which must match ${backend.sessionPattern}.`);
  }
}

export type Invocation = {
  args: string[];
  env: Variables;
  task: string;
  input: string;
  files: Dictionary;
  newSession?: string;
};
type Variables = NonNullable<Backend["env"]>;

/** `more` are arguments that go after the mode's own. */
export function invocationOf(backend: Backend, turn: Turn, more: string[] = []): Invocation {
  checkTurn(backend, turn);
  const mode = modesOf(backend)[turn.mode];
  const own = { ...backend.env, ...mode.env };
  const settings = mode.settings && gatherSettings(mode.settings, turn, own, (text) => fillIn(text, turn));
  const guard = findGuard(mode, turn, (name) => fillEach(name, { settings }));
  const leadIn = turn.brief ? `${turn.brief}\n\n${backend.taskPrefix ?? "Task:"}` : backend.taskPrefix;
  const task = [!turn.resume && guard?.preface, leadIn && `${leadIn}\n`, turn.task].filter(Boolean).join("");
  const template = argumentsOf(backend, turn, [...(guard?.args ?? []), ...more]);
  const newSession = uses(template, "newSession") ? crypto().randomUUID() : undefined;
  const values = {
    ...turn,
    task,
    settings,
    newSession,
    program: backend.command,
    text: backend.files,
    inherited: process.env,
  };
  const fillVariable = (text: string, name: string): string | null =>
    fillIn(text.replace("<inherited>", `<inherited.${name}>`), values) || (process.env[name] ?? null);
  const env = mapValues({ ...own, ...guard?.env }, (text, name) => text && fillVariable(text, name));
  if (mode.settings?.variable) env[mode.settings.variable] = textOf(settings);
  const files = mapValues(backend.files ?? {}, (text) =>
    settings && text.includes("<settings") ? fillIn(text, values) : text,
  );
  if (uses(template, "task")) checkTaskArgument(template, task);
  const args = template.flatMap((arg) => fillEach(arg, values));
  return { args, env, task, input: uses(template, "task") ? "" : task, files, newSession };
}

function argumentsOf(backend: Backend, { mode, model, effort, resume }: Turn, more: string[]): string[] {
  const modeArgs = resume && backend.fixedMode ? [] : modesOf(backend)[mode].args;
  const options = [modeArgs, model && backend.modelArgs, effort && backend.effortArgs, more];
  const own = (resume && backend.protocol !== "acp" && backend.resumeArgs) || backend.buildArgs;
  // A mode's flags are never dropped, even from arguments that a user replaced.
  const at = own.includes("<options>") ? own.indexOf("<options>") : own.length;
  return own.toSpliced(at, 1, ...options.flatMap((args) => args || []));
}

function fillIn(text: string, values: Data): string {
  return text.replace(PLACEHOLDER, (_all, name, form) => {
    const value = name === "password" ? crypto().randomUUID() : (valueAt(values, name) ?? "");
    if (form === ":url") return encodeURIComponent(textOf(value));
    return form ? JSON.stringify(value) : textOf(value);
  });
}

/** A list in the settings gives one text for each item. A flag is repeated, so no item can be a flag of its own. */
function fillEach(arg: string, values: Data): string[] {
  const [, flag = "", path] = /^(--[\w-]+=)?<(settings\.[.\w]+)>$/.exec(arg) ?? [];
  return path ? [valueAt(values, path) ?? []].flat().map((item) => flag + textOf(item)) : [fillIn(arg, values)];
}

/** Finds the backend's program. A variable that is `null` is withheld from it. */
export async function commandOf(
  { command }: Backend,
  args: string[],
  cwd: string,
  env: Variables = {},
): Promise<Command> {
  const found = await backendCommand(command, args, cwd, givenValues(env));
  for (const name in env) if (env[name] === null) delete found.env[WINDOWS ? name.toUpperCase() : name];
  return found;
}

/** The first line that the backend gives as its version. One that fails, or that its entry does not cover, is refused. */
export function probeVersion(backend: Backend, caller: AbortSignal): Promise<string> {
  const { command, versionArgs = ["--version"], versionPattern = "" } = backend;
  const late = new Failure("backend_unavailable", `did not answer within ${PROBE_MS / 1000} s`);
  return withDeadline(caller, PROBE_MS, late, async (signal) => {
    const program = await abortable(commandOf(backend, versionArgs, dirname(ENTRY), backend.env), signal);
    const output = await capture(program, { run: runContained, signal, limit: LONGEST_SECRET });
    caller.throwIfAborted();
    if (output.exitCode !== 0 || signal.aborted) {
      const how = signal.aborted ? late.message : describeExit(output);
      refuse("backend_unavailable", `${[command, ...versionArgs].join(" ")} ${how}. ${output.stderr}`.trim());
    }
    const version = oneLine((output.stdout.toString().trim() || output.stderr).split("\n")[0]);
    if (RegExp(versionPattern).test(version)) return version;
    const remedy = `Its modes are known to hold only in versions that match ${versionPattern}: install one of those.`;
    refuse("backend_unavailable", `The version of ${command}, ${version}, is not supported. ${remedy}`);
  });
}

function checkTaskArgument(template: string[], task: string): void {
  const because = "This backend takes the task as an argument, so";
  const at = template.findIndex((arg) => arg.startsWith("<task>"));
  if (task.includes("\0")) invalid(`${because} task cannot hold a NUL character.`);
  if (Buffer.byteLength(task) > LONGEST_ARGUMENT) {
    invalid(`${because} a task over ${LONGEST_ARGUMENT} bytes is too long. Put it in a file and name that.`);
  }
  if (at >= 0 && task.startsWith("-") && !template.slice(0, at).includes("--")) {
    invalid(`${because} this one would be read as an option. Start it with a word, or configure "--" before <task>.`);
  }
}
