// A command line becomes the arguments of a command, and its result becomes lines and an exit status.

import { adviseInCommands, flagOf } from "../basics/advice.mts";
import { type Result, toJson } from "../basics/budget.mts";
import { codeOf, messageOf } from "../basics/errors.mts";
import { NAME, paths, require, VERSION } from "../basics/runtime.mts";
import { BOOLEAN } from "../basics/shapes.mts";
import { type Data, plural } from "../basics/values.mts";
import { shutdown } from "../runs/lifecycle.mts";
import { describeFailure } from "../tools/results.mts";
import { described } from "../tools/table.mts";
import { type TerminalCommand, terminalCommands, usageFailure } from "./commands.mts";
import { printable, showProgress } from "./output.mts";
import { prompting, terminalAsker } from "./prompt.mts";

function showHelp(commands: Record<string, TerminalCommand>, name: string): string[] {
  const wrap = (words: string): string => words.replace(/(.{1,50})(?: |$)/g, `$1\n${" ".repeat(29)}`).trimEnd();
  const line = (left: string, right = ""): string =>
    `  ${left.padEnd(27)}${wrap(right.replace(" Default false.", ""))}`;
  if (!Object.hasOwn(commands, name)) {
    const rows = Object.entries(commands).map(([each, [usage, summary]]) => line(`${each} ${usage}`, summary));
    const closing = "Each takes --json and --help. Exit status: 0 success, 1 failure, 2 bad usage.";
    return [`Usage: ${NAME} COMMAND`, "With no command, it serves MCP on stdio.", "", ...rows, "", closing];
  }
  const [usage, summary, flags] = commands[name];
  const rows = Object.entries({ ...flags, json: described(BOOLEAN, "Print the result as JSON.") }).map(
    ([each, shape]) => line(`--${flagOf(each)}${shape.type === "boolean" ? "" : " VALUE"}`, shape.description),
  );
  return [`Usage: ${NAME} ${name} ${usage}`.trim(), summary, "", ...rows];
}

/** Turns flags into a tool's arguments. The tool then checks them, as it would a host's. */
function parseCommandLine([usage, , flags]: TerminalCommand, argv: string[]): { words: string[]; args: Data } {
  const options: Data = { json: { type: "boolean" } };
  for (const [name, { type }] of Object.entries(flags)) {
    options[flagOf(name)] = {
      type: type === "boolean" ? type : "string",
      multiple: name === "backend" || type === "array",
    };
    if (type === "boolean") options[`no-${flagOf(name)}`] = { type }; // For what a follow-up would keep.
  }
  const { parseArgs } = require("node:util");
  const { values, positionals: words } = parseArgs({ args: argv, options, allowPositionals: true });
  const slots = usage.split(" ").filter(Boolean);
  const most = usage.includes("...") ? Infinity : slots.length;
  if (words.length < slots.filter((slot) => !slot.startsWith("[")).length || words.length > most) {
    const quoting = usage.includes("TASK") ? " Put the task in quotes." : "";
    throw usageFailure(`Expected ${usage || "no arguments"}, but got ${plural(words.length, "argument")}.${quoting}`);
  }
  const args: Data = {};
  for (const name of Object.keys(flags).filter((each) => flagOf(each) in values)) {
    const value = values[flagOf(name)];
    const isNumber = flags[name].type === "integer" && /^\d+$/.test(value);
    args[name] = isNumber ? Number(value) : name === "workspacePath" ? paths.resolve(value) : value;
  }
  for (const name of Object.keys(flags)) if (values[`no-${flagOf(name)}`]) args[name] = false;
  return { words, args };
}

/** Returns the lines for stdout, and the exit status. */
export async function runTerminal([name, ...argv]: string[]): Promise<[string[], number]> {
  const commands = terminalCommands();
  const options = [name, ...(argv.includes("--") ? argv.slice(0, argv.indexOf("--")) : argv)];
  const json = options.includes("--json");
  if (process.stderr.isTTY) process.once("SIGINT", () => process.stderr.write("\n")); // After the terminal's ^C.
  process.stderr.on("error", () => {}); // Whoever read the activity may have gone; the run goes on.
  if (options.includes("--help") || options.includes("-h") || name === "help") return [showHelp(commands, name), 0];
  if (!json) adviseInCommands();
  if (name === "--version") return [[VERSION], 0];
  let result: Result;
  try {
    if (!Object.hasOwn(commands, name)) throw usageFailure(`There is no command "${name}".`);
    const [, , , run, show] = commands[name];
    const progress = json ? () => {} : showProgress(() => prompting);
    const follows = name === "watch" || (name === "run" && !options.includes("--detach"));
    const asker = follows ? await terminalAsker(argv) : undefined;
    const call = { signal: shutdown.signal, progress, asker, isPerson: true };
    result = await run({ ...parseCommandLine(commands[name], argv), json, call });
    if (!json && (result.ok || result.status || result.runs)) return [show(result), result.ok ? 0 : 1];
  } catch (error) {
    result = describeFailure(codeOf(error)?.startsWith("ERR_PARSE_ARGS") ? usageFailure(messageOf(error)) : error);
  }
  if (!json) process.stderr.write(`${NAME}: ${printable(String(result.error))}\n`);
  const isMisuse = result.code === "usage" || result.code === "invalid_argument";
  return [json ? [toJson(result, 2)] : [], result.ok ? 0 : isMisuse ? 2 : 1];
}
