// Only the user's own words allow a command unasked: an `allow` entry, or an earlier answer of "always".
// A wildcard admits nothing that sh, cmd or PowerShell would read as more than an argument.

import { escapeCharacter, oneLine } from "../basics/budget.mts";
import { attempt } from "../basics/errors.mts";
import { readWhole, statePath } from "../basics/files.mts";
import { fs, MIB } from "../basics/runtime.mts";
import { LONGEST_SECRET } from "../basics/secrets.mts";
import { having, oneOf, TEXT, type TypeOf } from "../basics/shapes.mts";
import type { Config } from "./configuration.mts";
import type { Workspace } from "./workspaces.mts";

/** What leave is asked for: a command line, or anything else, described in words. */
export const LEAVE = having({ kind: oneOf("command", "other"), text: TEXT });
export type Leave = TypeOf<typeof LEAVE>;

/** An `@` may begin only a package's scope, because PowerShell would put a variable's value in place of `@name`. */
const PLAIN_WORD = /^(@[\w-]+\/|(?!@))[\w\p{Ll}\p{Lu}\p{Lo}@.:/=+-]*$/u;
/** Whatever could hide a part of a command, or make one line pass for two. */
const INVISIBLE = /(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]/gu;
/** Claude Code cuts a field's description at 2,000 characters, and Codex shows what fits on the screen. */
export const LONGEST_SHOWN = 1000;

const stemOf = (entry: string): string | undefined => /^(.*\S) \*$/.exec(entry)?.[1];

function matchesEntry(entry: string, command: string): boolean {
  const stem = stemOf(entry);
  if (command === entry) return true;
  if (stem === undefined || !`${command} `.startsWith(`${stem} `)) return false;
  const words = command.slice(stem.length).split(" ");
  return words.every((word) => PLAIN_WORD.test(word));
}

const alwaysFile = (): string => statePath("always.jsonl");
const alwaysLine = (repository: string, { kind, text }: Leave): string => JSON.stringify({ repository, [kind]: text });
const readAlways = (): string => attempt(() => readWhole(fs.realpathSync(alwaysFile()), 16 * MIB).toString()) ?? "";

/** The texts of one kind that the person has allowed for good. A line that cannot be read allows nothing. */
export function listAlways(repository: string, kind: Leave["kind"]): string[] {
  const lines = readAlways().split("\n").filter(Boolean);
  const entries = lines.map((line) => attempt(() => JSON.parse(line.trim())));
  return entries.flatMap((entry) => (entry?.repository === repository && entry[kind]) || []);
}

/** A line is appended, so that two servers cannot lose each other's. */
export function keepAlways(repository: string, leave: Leave): void {
  const lineBreak = /[^\n]/.test(readAlways().slice(-1)) ? "\n" : "";
  fs.appendFileSync(alwaysFile(), `${lineBreak}${alwaysLine(repository, leave)}\n`, { mode: 0o600 });
}

export const isAlways = (repository: string, { kind, text }: Leave): boolean =>
  listAlways(repository, kind).includes(text);

export const isAllowed = ({ allow = [], repository }: Workspace, leave: Leave): boolean =>
  (leave.kind === "command" && allow.some((entry) => matchesEntry(entry, leave.text))) || isAlways(repository, leave);

/** The text itself; or, if it holds a line break or anything else that cannot be seen, the text as a JSON string. */
export function showPlainly(text: string): string {
  if (text.search(INVISIBLE) < 0) return text;
  return JSON.stringify(text).replace(INVISIBLE, (hidden) => hidden.split("").map(escapeCharacter).join(""));
}

/** For a list, where a line break must not pass for a space. It is masked and cut. */
export const plainLine = (text: string, bytes?: number): string =>
  oneLine(showPlainly(text.slice(0, LONGEST_SECRET).trim()), bytes);

/** As an `allow` entry, a command that ends in ` *` would allow more than itself. */
export function howToAllow({ file }: Config, { repository, allowedBy = repository }: Workspace, leave: Leave): string {
  const isEntry = leave.kind === "command" && stemOf(leave.text) === undefined;
  const entry = JSON.stringify({ workspaces: { [allowedBy]: { allow: [leave.text] } } });
  return `The user can allow it in ${isEntry ? `${file}: ${entry}` : `${alwaysFile()}: ${alwaysLine(repository, leave)}`}`;
}
