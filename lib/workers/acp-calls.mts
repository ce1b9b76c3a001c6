// What an ACP agent's tool call is, and whether it needs anyone's leave. Whatever is not understood needs it.

import { attempt } from "../basics/errors.mts";
import { exists, realPath } from "../basics/files.mts";
import { dirname, join, NAME, paths } from "../basics/runtime.mts";
import { type Data, unique } from "../basics/values.mts";
import { pathInside } from "../git/relocation.mts";
import { type Backend, READ_ONLY } from "./configuration.mts";
import { listIn, type Talk } from "./conversation.mts";
import type { Turn } from "./invocation.mts";
import type { Leave } from "./permissions.mts";
import { render, textOf, valueAt } from "./templates.mts";

/** What is kept of a tool call, whose fields may come in several messages. */
export type ToolCall = {
  kind?: string;
  title?: string;
  status?: string;
  /** Its arguments, unless it works on files, whose contents they would hold. */
  input?: unknown;
  files: string[];
  /** The name that the backend's `mcp.tool` gives it. */
  tool?: string;
  logged?: boolean;
};

const FILE_KINDS = /^(read|search|edit|delete)$/;
/** With one of these, a command's text does not say what would run. */
const ADDITIONS = ["args", "arguments", "env", "environment", "stdin"];

const hasContent = (value: unknown): boolean =>
  value instanceof Object ? Object.keys(value).length > 0 : (value ?? "") !== "";

export function mergeCall({ mcp }: Backend, known: ToolCall | undefined, fields: Data): ToolCall {
  const call: ToolCall = known ?? { files: [] };
  for (const key of ["kind", "title", "status"] as const) if (typeof fields[key] === "string") call[key] = fields[key];
  const written = call.kind === "edit" && render("{rawInput.file_path|rawInput.filePath|rawInput.path}", fields);
  const places = [...listIn(fields.locations), ...listIn(fields.content), { path: written }];
  const files = places.flatMap(({ path }) => (typeof path === "string" ? path : []));
  if (files.length > 0) call.files = unique(files);
  if (hasContent(fields.rawInput)) call.input = fields.rawInput;
  if (FILE_KINDS.test(call.kind ?? "") && call.files.length > 0) call.input = undefined;
  call.tool = render(mcp?.tool ?? "{title}", fields) ?? call.tool;
  return call;
}

/** Only a call that gives no arguments has its command as its title: elsewhere the title is the model's own words. */
function commandIn({ kind, title, input }: ToolCall): string | undefined {
  const command = input ? valueAt(input, "command") : title;
  const isWhole = !ADDITIONS.some((key) => hasContent(valueAt(input, key)));
  return kind === "execute" && typeof command === "string" && isWhole ? command : undefined;
}

export function describeCall(call: ToolCall): string {
  const { files, input, tool } = call;
  const title = (tool?.startsWith("mcp__") ? tool : call.title) ?? "";
  return commandIn(call) ?? [title, ...files.filter((file) => !title.includes(file)), textOf(input)].join(" ").trim();
}

/** A command that would run outside the worker's folder is not the command that the user allowed. */
export function leaveForCall(call: ToolCall, { root = "", cwd }: Turn): Leave {
  const command = commandIn(call);
  if (command === undefined) return { kind: "other", text: describeCall(call) };
  const folder = render("{input.cwd|input.workdir|input.directory}", call) ?? "";
  const elsewhere = folder !== "" && placeIn(root, cwd, folder) === undefined;
  return { kind: "command", text: elsewhere ? `cd ${folder} && ${command}` : command };
}

/** The run's own MCP servers may be called, and files in its folder may be read and, if the mode writes, changed. */
export function needsNoLeave({ backend, turn, serverNames }: Talk, { kind = "", files, tool }: ToolCall): boolean {
  if (kind !== "execute" && files.length === 0) return serverNames.some((name) => tool?.startsWith(`mcp__${name}__`));
  const reads = kind === "read" || kind === "search";
  if (backend.autoApprove === false || !FILE_KINDS.test(kind) || (!reads && turn.mode === READ_ONLY)) return false;
  // An agent that asks before it reads a hidden file suspects a secret.
  const isGuarded = (name: string): boolean => (reads ? name.startsWith(".") : holdsCommands(name, turn));
  return files.every((file) => placeIn(turn.root ?? "", turn.cwd, file)?.some(isGuarded) === false);
}

/** Git's folder, the top folder that holds it, and the bridge's and the agent's own, in whose settings it could give itself leave. */
const holdsCommands = (name: string, { backend }: Turn): boolean =>
  ["", ".git", `.${NAME}`, `.${backend}`, `.${backend}-code`].includes(name.toLowerCase());

/** The names that lead from `root` to a path, links followed. Undefined if it is outside, or that cannot be told. */
function placeIn(root: string, cwd: string, path: string): string[] | undefined {
  if (/(^|[\\/])\.\.([\\/]|$)|^~/.test(path)) return undefined;
  const whole = paths.resolve(cwd, path);
  let existing = whole;
  while (!attempt(() => exists(existing)) && dirname(existing) !== existing) existing = dirname(existing);
  const [top, real] = [realPath(root), realPath(existing)];
  return top && real ? pathInside(top, join(real, paths.relative(existing, whole)))?.split(paths.sep) : undefined;
}
