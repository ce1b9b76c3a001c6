// A caller's text is substituted once and never becomes a flag. What a backend cannot pass on is refused.

import { invalid, refuse } from "../basics/errors.mts";
import type { Shape } from "../basics/shapes.mts";
import type { Data, Env } from "../basics/values.mts";
import { type Backend, modesOf, PLACEHOLDER, uses } from "./configuration.mts";

/** A session, model or effort: no leading dash, and nothing that a shell or TOML would read. */
export const PLAIN_VALUE: Shape<string> = { type: "string", pattern: "^\\w[\\w.:/@+=,\\[\\]-]{0,199}$" };
const LONGEST_ARGUMENT = 128_000; // Linux allows 128 KiB.

/** One start of a worker. Apart from `backend` and `resume`, the keys are the placeholders' names. */
export type Turn = {
  backend: string;
  task: string;
  mode: string;
  model?: string;
  effort?: string;
  resume: boolean;
  session?: string;
  cwd: string;
  files?: string;
};

function checkTurn(backend: Backend, { backend: name, mode, model, effort, resume, session }: Turn): void {
  const modes = Object.keys(modesOf(backend));
  const afresh = "Start a new run with a self-contained task.";
  if (!modes.includes(mode)) refuse("unsupported", `${name} has no mode "${mode}". Use: ${modes.join(", ")}.`);
  if (model && !backend.modelArgs) refuse("unsupported", `${name} has no model flag. Leave model out.`);
  if (effort && !backend.effortArgs) refuse("unsupported", `${name} has no effort flag. Leave effort out.`);
  if (!resume) return;
  if (!backend.resumeArgs) refuse("unsupported", `${name} cannot resume a session. ${afresh}`);
  if (!session && uses(backend.resumeArgs, "session")) refuse("unsupported", `${name} reported no session. ${afresh}`);
  if (session && !RegExp(backend.sessionPattern ?? "").test(session)) {
    invalid(`"${session}" is not a ${name} session id, which must match ${backend.sessionPattern}.`);
  }
}

export function invocationOf(backend: Backend, turn: Turn): { args: string[]; env: Env; input: string } {
  checkTurn(backend, turn);
  const mode = modesOf(backend)[turn.mode];
  const modeArgs = turn.resume && backend.fixedMode ? [] : mode.args;
  const options = [modeArgs, turn.model && backend.modelArgs, turn.effort && backend.effortArgs];
  const own = (turn.resume && backend.resumeArgs) || backend.buildArgs;
  // A mode's flags are never dropped, even from arguments that a user replaced.
  const at = own.includes("<options>") ? own.indexOf("<options>") : own.length;
  const template = own.toSpliced(at, 1, ...options.flatMap((args) => args || []));
  const task = backend.taskPrefix ? `${backend.taskPrefix}\n${turn.task}` : turn.task;
  const values: Data = { ...turn, task };
  const fill = (text: string): string => text.replace(PLACEHOLDER, (_all, name) => String(values[name] ?? ""));
  const env = Object.entries({ ...backend.env, ...mode.env }).map(([name, value]) => [name, fill(value)]);
  if (uses(template, "task")) checkTaskArgument(template, task);
  return { args: template.map(fill), env: Object.fromEntries(env), input: uses(template, "task") ? "" : task };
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
