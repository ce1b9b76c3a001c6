// cmd.exe and PowerShell would read a task as shell text, so no argument ever goes on their command lines.

import { attempt, invalid, refuse } from "../basics/errors.mts";
import { readWhole } from "../basics/files.mts";
import { dirname, fs, join } from "../basics/runtime.mts";
import { type Command, findProgram, powerShell, searchPath, shellCommand } from "./programs.mts";

/** How an npm, pnpm or yarn shim calls its target: the interpreter if any, its flags, and a path from the shim. */
const SHIM_CALL = /(?:("%_prog%"|\bnode(?:\.exe)?"?) +((?:-\S+ +)*))?"(?:%dp0%|%~dp0)\\?([^"%]+)" +%\*/i;

export async function unwrapScript(command: Command): Promise<Command> {
  const { file, args, cwd, env } = command;
  if ([file, ...args].map((word) => `"${word.replace(/\\+|"/g, "$&$&")}"`).join(" ").length > 32_700) {
    const remedy = "Shorten the task, or leave <task> out of the backend's arguments so that it goes on stdin.";
    invalid(`The command line is too long for Windows (32,767 characters). ${remedy}`);
  }
  if (!/\.(cmd|bat|ps1)$/i.test(file)) return command;
  const target = await readShim({ ...command, file: file.replace(/\.ps1$/i, ".cmd") });
  if (target) return unwrapScript(target);
  if (/\.ps1$/i.test(file)) {
    const words = [file, ...args].map((word, index) => [`CLI_AGENT_BRIDGE_ARG${index}`, word]);
    const [script, ...rest] = words.map(([name]) => `[string]$env:${name}`);
    const line = `$words = @(${rest.join(", ")}); & (${script}) @words; exit $LASTEXITCODE`;
    return powerShell(["-Command", line], cwd, { ...env, ...Object.fromEntries(words) });
  }
  if (args.length === 0) return shellCommand(`"${file}"`, cwd, env);
  const remedy = `Set "command" to the .exe or .ps1 that it starts, or to node with the script as first argument.`;
  refuse("backend_unavailable", `${file} is a batch file, which cannot take arguments safely. ${remedy}`);
}

async function readShim(command: Command): Promise<Command | undefined> {
  const script = attempt(() => readWhole(fs.realpathSync(command.file)).toString()) ?? "";
  // Node's own npm.cmd and npx.cmd make the same call through variables.
  const text = script.replace(/"%NODE_EXE%" "%(NP[MX])_CLI_JS%"/, (_call, tool) => {
    return `node "%~dp0\\node_modules\\npm\\bin\\${tool.toLowerCase()}-cli.js"`;
  });
  const [call, interpreter, flags = "", name = ""] = SHIM_CALL.exec(text) ?? [];
  const file = join(dirname(command.file), name);
  if (!call || file === command.file) return undefined;
  if (!interpreter) return /\.(exe|cmd)$/i.test(name) ? { ...command, file } : undefined;
  if (!/node\.exe/i.test(text)) return undefined;
  const node = await findProgram("node.exe", [dirname(command.file), ...searchPath(command.env.PATH)]);
  const modules = /SET "?NODE_PATH=([^"%\r\n]+)/i.exec(text)?.[1];
  const env = modules ? { ...command.env, NODE_PATH: modules } : command.env;
  const args = [...flags.split(" ").filter(Boolean), file, ...command.args];
  return { ...command, file: node ?? process.execPath, args, env };
}
