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
import { showProgress, showProse, wrap } from "./output.mts";
import { prompting, terminalAsker } from "./prompt.mts";

/** The word for a flag's value, and its description where the tool's would not suit a person. */
const FLAG_HELP: Record<string, [value: string, description?: string]> = {
  backend: ["NAME", `As BACKENDS. "${NAME} backends" lists them.`],
  workspacePath: ["FOLDER"],
  mode: ["MODE"],
  base: ["REVISION"],
  diffBase: ["REVISION"],
  detach: ["", "Return at once, and go on even if the terminal closes. Needs --isolate or --mode read-only."],
  mcpServers: ["NAME", "An MCP server from your backends.json, for the worker. Repeat for several."],
  continueRunId: ["RUN"],
  check: ["", "Afterwards, run the check that you configured for this checkout."],
  checkCommand: ["COMMAND", "Afterwards, run this command as the check. The worker may run it too."],
  paths: ["PATH", "Only this file or folder, from the checkout's top. Repeat for several."],
  branch: ["NAME"],
};

function showHelp(commands: Record<string, TerminalCommand>, name: string): string[] {
  const line = (left: string, right = ""): string =>
    `  ${left.padEnd(27)}${wrap(right.replace(" Default false.", ""), 50).join(`\n${" ".repeat(29)}`)}`;
  if (!Object.hasOwn(commands, name)) {
    const rows = Object.entries(commands).map(([each, [usage, summary]]) => line(`${each} ${usage}`, summary));
    const closing = "Each takes --json and --help. Exit status: 0 success, 1 failure, 2 bad usage.";
    return [`Usage: ${NAME} COMMAND`, "With no command, it serves MCP on stdio.", "", ...rows, "", closing];
  }
  const [usage, summary, flags] = commands[name];
  const rows = Object.entries({ ...flags, json: described(BOOLEAN, "Print the result as JSON.") }).map(
    ([each, shape]) => {
      const [value, description = shape.description] = FLAG_HELP[each] ?? [shape.type === "boolean" ? "" : "VALUE"];
      return line(`--${flagOf(each)} ${value}`, description);
    },
  );
  return [`Usage: ${NAME} ${name} ${usage}`.trim(), ...wrap(summary, 79), "", ...rows];
}

/** Turns flags into a tool's arguments. The tool then checks them, as it would a host's. */
function parseCommandLine([usage, , flags]: TerminalCommand, argv: string[]): { words: string[]; args: Data } {
  const options: Data = { json: { type: "boolean" } };
  for (const [name, { type }] of Object.entries(flags)) {
    options[flagOf(name)] = {
      type: type === "boolean" ? type : "string",
      multiple: name === "backend" || type === "array",
    };
    // For what a follow-up would keep.
    if (type === "boolean" || name === "mcpServers") options[`no-${flagOf(name)}`] = { type: "boolean" };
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
  for (const name of Object.keys(flags))
    if (values[`no-${flagOf(name)}`]) args[name] = name === "mcpServers" ? [] : false;
  return { words, args };
}

/** Returns the lines for stdout, and the exit status. */
export async function runTerminal([name, ...argv]: string[]): Promise<[string[], number]> {
  const commands = terminalCommands();
  const options = [name, ...(argv.includes("--") ? argv.slice(0, argv.indexOf("--")) : argv)];
  const json = options.includes("--json");
  if (process.stderr.isTTY) process.once("SIGINT", () => process.stderr.write("\n")); // After the terminal's ^C.
  process.stderr.on("error", () => {}); // Whoever read the activity may have gone; the run goes on.
  if (name === "help") return [showHelp(commands, argv[0]), 0];
  if (options.includes("--help") || options.includes("-h")) return [showHelp(commands, name), 0];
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
  if (!json) process.stderr.write(`${showProse(`${NAME}: ${result.error}`, process.stderr)}\n`);
  const isMisuse = result.code === "usage" || result.code === "invalid_argument";
  return [json ? [toJson(result, 2)] : [], result.ok ? 0 : isMisuse ? 2 : 1];
}
