// A message names a tool or an argument through this module, so that a terminal shows its own command or flag.

import { NAME } from "./runtime.mts";

/** The terminal's command for each tool. */
const COMMAND_FOR = {
  list_backends: "backends",
  workspace_status: "runs",
  delegate_task: "run",
  wait_runs: "watch",
  read_run: "diff",
  steer_run: "steer",
  cancel_run: "cancel",
  apply_run: "apply",
  undo_run: "undo",
  discard_run: "discard",
};
export type ToolName = keyof typeof COMMAND_FOR;
let readerIsPerson = false;

export function adviseInCommands(): void {
  readerIsPerson = true;
}

export const flagOf = (name: string): string =>
  name === "workspacePath" ? "workspace" : name.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
export const commandFor = (tool: ToolName): string => `${NAME} ${COMMAND_FOR[tool]}`;
export const nameTool = (tool: ToolName): string => (readerIsPerson ? `"${commandFor(tool)}"` : tool);
export const nameArgument = (name: string): string => (readerIsPerson ? `--${flagOf(name)}` : name);
/** A boolean argument, switched on. */
export const nameSwitch = (name: string): string => (readerIsPerson ? nameArgument(name) : `${name}: true`);
