// A survey is Git's view of a checkout, from one `git status`. Taking it writes nothing to the user's files.

import type { PathLike } from "node:fs";
import { takeWithin } from "../basics/budget.mts";
import { succeeds } from "../basics/errors.mts";
import { expectWorkOn } from "../basics/memory.mts";
import { fs } from "../basics/runtime.mts";
import { having, NUMBER, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { plural } from "../basics/values.mts";
import { together } from "../basics/waits.mts";
import { type Git, git, INTENT_TO_ADD, records, type Stages, stagesOf, treeOf } from "./calls.mts";
import { fromBytes, isUtf8, onDisk, type Path, showInLine, showPath } from "./checkout-files.mts";

/** `head` is the path's entry in HEAD, where Git gave it. */
type Listed = { code: string; head: Stages; index: Stages; untracked?: boolean };
export type Survey = {
  head: string;
  headRef: string;
  listed: Map<Path, Listed>;
  ignored: Path[];
  /** The folders that are, or should be, repositories of their own. */
  nested: Set<Path>;
};
const UNTRACKED: Listed = { code: "??", head: [], index: [], untracked: true };
/** A survey as a result shows it. */
export const SNAPSHOT = having({
  head: TEXT,
  headRef: TEXT,
  statusShort: TEXT,
  diffStat: TEXT,
  changedFiles: TEXTS,
  changedCount: NUMBER,
});

/** `refresh` lets Git update the index, which spares later surveys from rereading files. Only a copy's is ours. */
export async function survey(repo: Git, { refresh = false, ignored = "matching" } = {}): Promise<Survey> {
  const flags = `--porcelain=v2 -z --branch --no-ahead-behind --no-renames -uall --ignored=${ignored}`.split(" ");
  // Left to itself, Git would look inside each submodule under that submodule's own configuration.
  const env = { GIT_OPTIONAL_LOCKS: refresh ? "1" : "0" };
  const output = await git(repo, ["status", ...flags, "--ignore-submodules=dirty"], { env });
  const found: Survey = { head: "", headRef: "", listed: new Map(), ignored: [], nested: new Set() };
  for (const row of expectWorkOn(records(output))) readStatusRow(found, row);
  return found;
}

/** The formats are in git-status(1), under "Porcelain Format Version 2". */
function readStatusRow(found: Survey, row: string): void {
  const [kind, ...fields] = row.split(" ");
  const name = fields.slice(kind === "1" ? 7 : kind === "u" ? 9 : 0).join(" ");
  const path = name.replace(/\/$/, "");
  const code = fields[0].replaceAll(".", " ");
  if (kind === "#") {
    if (fields[0] === "branch.oid" && fields[1] !== "(initial)") found.head = fields[1];
    if (fields[0] === "branch.head" && fields[1] !== "(detached)") found.headRef = `refs/heads/${fromBytes(fields[1])}`;
  } else if (kind === "1") {
    const index = code === " A" ? [INTENT_TO_ADD] : stagesOf(fields[3], fields[6]);
    found.listed.set(path, { code, head: stagesOf(fields[2], fields[5]), index });
  } else if (kind === "u") {
    const index = [1, 2, 3].flatMap((stage) => stagesOf(fields[1 + stage], fields[5 + stage], stage));
    found.listed.set(path, { code, head: [], index });
  } else if (kind === "?") {
    const removed = found.listed.get(path);
    found.listed.set(path, removed ? { ...removed, untracked: true } : UNTRACKED);
    if (name !== path) found.nested.add(path);
  } else if (kind === "!") {
    found.ignored.push(path);
  }
}

/** Where the index differs from HEAD. */
export const stagedIn = ({ listed }: Survey): [Path, Stages][] =>
  [...listed].flatMap(([path, { code, index }]) => (/^[^ ?]| A/.test(code) ? [[path, index]] : []));

export async function describeSurvey(
  repo: Git,
  { head, headRef, listed, nested }: Survey,
): Promise<TypeOf<typeof SNAPSHOT>> {
  const rows = [...listed];
  const lines = rows.flatMap(([path, { code, untracked }]) => {
    const name = showInLine(path) + (untracked && nested.has(path) ? "/" : "");
    return untracked && code !== "??" ? [`${code} ${name}`, `?? ${name}`] : `${code} ${name}`;
  });
  const whose = (pattern: RegExp): Path[] => rows.flatMap(([path, { code }]) => (pattern.test(code) ? path : []));
  const [unstaged, staged] = await together(
    diffStat(repo, ["diff-files"], whose(/[^ ?m]$/)),
    diffStat(repo, ["diff-index", "--cached", treeOf(repo, head)], whose(/^[^ ?]/)),
  );
  const stat = [...unstaged, ...staged.map((line) => `staged:${line}`)].join("\n");
  const changedFiles = rows.map(([path]) => showPath(path));
  return { head, headRef, statusShort: lines.join("\n"), diffStat: stat, changedFiles, changedCount: rows.length };
}

/** Git's diff dies of one file that it may not read. */
const isForbidden = (place: PathLike): boolean =>
  fs.existsSync(place) && !succeeds(() => fs.accessSync(place, fs.constants.R_OK));

/** Covers no more paths than a result or a command line has room for, so its cost does not grow with the checkout. */
async function diffStat(repo: Git, command: string[], all: Path[]): Promise<string[]> {
  const usable = all.slice(0, 100).filter((path) => isUtf8(path) && !isForbidden(onDisk(repo.root, path)));
  const shown = takeWithin(usable.map(fromBytes), 20_000, String) as string[];
  const flags = ["--stat=120", "--stat-graph-width=20", "--no-textconv", "--ignore-submodules=dirty", "--", ...shown];
  const options = { settings: ["core.quotePath=false"] };
  const lines = shown.length > 0 ? records(fromBytes(await git(repo, [...command, ...flags], options)), "\n") : [];
  // Git's closing totals would cover only the paths that are shown.
  if (shown.length < all.length) lines.splice(-1, 1, ` ... and ${plural(all.length - shown.length, "more file")}`);
  return lines;
}
