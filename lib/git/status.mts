// A survey is Git's view of a checkout, from one `git status`. Taking it writes nothing to the user's files.

import { takeWithin } from "../basics/budget.mts";
import { attempt } from "../basics/errors.mts";
import { join, MIB } from "../basics/runtime.mts";
import { having, NUMBER, TEXT, TEXTS, type TypeOf } from "../basics/shapes.mts";
import { digest, plural, unique } from "../basics/values.mts";
import { forEachGently, together } from "../basics/waits.mts";
import {
  GITLINK,
  type Git,
  git,
  INTENT_TO_ADD,
  objectId,
  openRepo,
  readIndex,
  records,
  type Stages,
  stagesOf,
} from "./calls.mts";
import {
  fromBytes,
  isUtf8,
  lstat,
  namesIn,
  type Path,
  showInLine,
  showPath,
  signatureOf,
  toBytes,
} from "./checkout-files.mts";

/** `head` is the path's entry in HEAD, where Git gave it. */
type Listed = { code: string; head: Stages; index: Stages; untracked?: boolean };
export type Survey = {
  head: string;
  headRef: string;
  listed: Map<Path, Listed>;
  ignored: Path[];
  /** A fingerprint of each submodule and nested repository. */
  nested: Map<Path, string>;
  /** Files that may differ from Git's copy though they are not listed, such as those under a muted filter. */
  special: Path[];
  /** The permissions of tracked files that fewer users may read than a new one, if they were looked for. */
  closed?: [Path, number][];
};
export const SNAPSHOT = having({
  head: TEXT,
  headRef: TEXT,
  statusShort: TEXT,
  diffStat: TEXT,
  changedFiles: TEXTS,
  changedCount: NUMBER,
});

/** `refresh` lets Git update the index, which spares later surveys from rereading files. Only a worktree's is ours. */
export async function survey(repo: Git, { refresh = false, ignored = "matching" } = {}): Promise<Survey> {
  const flags = `--porcelain=v2 -z --branch --no-ahead-behind --no-renames -uall --ignored=${ignored}`.split(" ");
  // Left to itself, Git would look inside each submodule under that submodule's own configuration.
  const status = git(repo, ["status", ...flags, "--ignore-submodules=dirty"], {
    env: { GIT_OPTIONAL_LOCKS: refresh ? "1" : "0" },
  });
  const index = lstat(repo.root, ".gitmodules") ? readIndex(repo) : new Map<Path, string>();
  const [output, tracked, special] = await together(status, index, listUnfiltered(repo));
  const found: Survey = { head: "", headRef: "", listed: new Map(), ignored: [], nested: new Map(), special };
  for (const row of records(output)) readStatusRow(found, row);
  await dropFalseAlarms(repo, found);
  const submodules = [...tracked].flatMap(([path, entry]) => (entry.startsWith(GITLINK) ? path : []));
  for (const path of unique([...found.nested.keys(), ...submodules])) {
    if (!lstat(repo.root, path)?.isDirectory() || namesIn(repo.root, path).length === 0) continue;
    const { fingerprint, dirty } = await surveyNested(repo, path);
    const entry = [tracked.get(path) ?? ""];
    found.nested.set(path, fingerprint);
    if (dirty && !found.listed.has(path)) found.listed.set(path, { code: " m", head: entry, index: entry });
  }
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
    found.listed.set(path, { code: "??", head: [], index: [], ...found.listed.get(path), untracked: true });
  } else if (kind === "!") {
    found.ignored.push(path);
  }
  if (/^[1u] .. S/.test(row) || (kind === "?" && name !== path)) found.nested.set(path, "");
}

async function listUnfiltered(repo: Git): Promise<Path[]> {
  if (repo.muted.length === 0) return [];
  const input = toBytes(await git(repo, ["ls-files", "-z"]));
  const listing = await git(repo, ["check-attr", "-z", "--stdin", "filter"], { input });
  const rows = [...listing.matchAll(/([^\0]+)\0filter\0([^\0]*)\0/g)];
  return rows.flatMap(([, path, filter]) => (repo.muted.includes(fromBytes(filter)) ? path : []));
}

/** Without its filter, a file looks modified whenever Git rereads it. One whose size and time still match is not. */
async function dropFalseAlarms(repo: Git, { listed, special }: Survey): Promise<void> {
  const suspects = new Set(special.filter((path) => listed.get(path)?.code === " M"));
  const listing = suspects.size > 0 ? await git(repo, ["ls-files", "-z", "--debug"]) : "";
  const rows = listing.matchAll(/([^\0]*)\0.*\n +mtime: (\d+):(\d+)\n.*\n.*\n +size: (\d+).*\n/gy);
  for (const [, path, seconds, nanoseconds, size] of rows) {
    const stats = suspects.has(path) ? lstat(repo.root, path) : undefined;
    const modified = Number(seconds) * 1000 + Number(nanoseconds) / 1e6;
    if (stats?.size === Number(size) && Math.abs(modified - stats.mtimeMs) < 0.01) listed.delete(path);
  }
}

/** What `git status` does not tell, and undo or a copy needs. In a large checkout it would cost more than the run. */
async function inspectTracked(repo: Git): Promise<{ flagged: Path[]; closed: [Path, number][] }> {
  const index = lstat(repo.gitDir, "index");
  const readers = (index?.mode ?? 0) & 0o044;
  const [flagged, closed] = [[] as Path[], [] as [Path, number][]];
  const rows = index && index.size <= MIB ? records(await git(repo, ["ls-files", "-z", "-v"])) : [];
  await forEachGently(rows, (row) => {
    const path = row.slice(2);
    const stats = attempt(() => lstat(repo.root, path));
    if (stats && /^[Sa-z]/.test(row)) flagged.push(path); // skip-worktree or assume-unchanged
    if (stats && readers & ~stats.mode) closed.push([path, stats.mode & 0o777]);
  });
  return { flagged, closed };
}

export async function surveyClosely(repo: Git, ignored?: string): Promise<Survey> {
  const [found, { flagged, closed }] = await together(survey(repo, { ignored }), inspectTracked(repo));
  return { ...found, special: [...found.special, ...flagged], closed };
}

async function surveyNested(outer: Git, path: Path): Promise<{ fingerprint: string; dirty: boolean }> {
  const root = join(outer.root, fromBytes(path));
  try {
    const repo = await openRepo(root, outer);
    if (repo.root !== root) throw new Error("not a repository of its own");
    const { head, listed, nested } = await survey(repo);
    const stateOf = (name: Path): unknown => nested.has(name) || signatureOf(lstat(root, name));
    const files = [...listed].map(([name, { code }]) => [name, code, stateOf(name)]);
    return { fingerprint: digest(JSON.stringify([head, files, [...nested]])), dirty: listed.size > 0 };
  } catch {
    outer.signal.throwIfAborted();
    // Such as a submodule's folder that has files but no repository, which Git does not look into.
    const files = namesIn(outer.root, path).map((name) => [name, signatureOf(lstat(outer.root, `${path}/${name}`))]);
    return { fingerprint: digest(JSON.stringify(files)), dirty: false };
  }
}

/** Where the index differs from HEAD. */
export const stagedIn = ({ listed }: Survey): [Path, Stages][] =>
  [...listed].flatMap(([path, { code, index }]) => (/^[^ ?]| A/.test(code) ? [[path, index]] : []));
/** The files whose bytes Git could not give back. */
export const irreplaceableIn = ({ listed, special }: Survey): Path[] => unique([...listed.keys(), ...special]);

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
    diffStat(repo, ["diff-index", "--cached", head || objectId(repo, "tree")], whose(/^[^ ?]/)),
  );
  const stat = [...unstaged, ...staged.map((line) => `staged:${line}`)].join("\n");
  const changedFiles = rows.map(([path]) => showPath(path));
  return { head, headRef, statusShort: lines.join("\n"), diffStat: stat, changedFiles, changedCount: rows.length };
}

/** Covers no more paths than a result or a command line has room for, so its cost does not grow with the checkout. */
async function diffStat(repo: Git, command: string[], all: Path[]): Promise<string[]> {
  const shown = takeWithin(all.slice(0, 100).filter(isUtf8).map(fromBytes), 20_000, String) as string[];
  const flags = ["--stat=120", "--stat-graph-width=20", "--no-textconv", "--ignore-submodules=dirty", "--", ...shown];
  const options = { settings: ["core.quotePath=false"] };
  const lines = shown.length > 0 ? records(fromBytes(await git(repo, [...command, ...flags], options)), "\n") : [];
  // Git's closing totals would cover only the paths that are shown.
  if (shown.length < all.length) lines.splice(-1, 1, ` ... and ${plural(all.length - shown.length, "more file")}`);
  return lines;
}
