// A commit counts as created only if HEAD's reflog shows it being made. Nothing is claimed about the rest.

import { attempt } from "../basics/errors.mts";
import { exists, readRange, readWhole } from "../basics/files.mts";
import { join } from "../basics/runtime.mts";
import { having, listOf, NUMBER, TEXT, type TypeOf } from "../basics/shapes.mts";
import { unique } from "../basics/values.mts";
import { type Git, git, type Repo, records, terminated, tryGit } from "./calls.mts";
import { fromBytes, LARGEST_FILE, lstat, type Path, signatureOf, walkFolder } from "./checkout-files.mts";

/** The path of a submodule or nested repository, for what is not the top one's. */
const INSIDE = { repository: TEXT };
export const COMMIT = having({ id: TEXT, subject: TEXT }, INSIDE);
export const COMMITS = having({
  refsChanged: listOf(having({ ref: TEXT, before: TEXT, after: TEXT }, INSIDE)),
  created: listOf(COMMIT),
  createdCount: NUMBER,
  otherCount: NUMBER,
});
export type Commit = TypeOf<typeof COMMIT>;
export type Commits = TypeOf<typeof COMMITS>;
/** `refs` has a line for each ref. */
type Heads = { head: string; headRef: string; refs: string };

const MAKES_A_COMMIT = [
  /^(commit( \([\w-]+\))?|cherry-pick|revert|am):(?! fast-forward$)/,
  /^(rebase|pull).*\((pick|reword|edit|squash|fixup|continue|merge)\): /,
  /^(merge|pull)\b.*: Merge made by/,
];

export const usesReftable = ({ commonDir }: Repo): boolean => exists(join(commonDir, "reftable"));
export const listRefs = (repo: Git, ...selection: string[]): Promise<string> =>
  git(repo, ["for-each-ref", "--format=%(refname) %(objectname)", ...selection]);
/** Changes whenever a ref does, and costs less than asking Git. */
export function stampRefs({ gitDir, commonDir }: Repo): string {
  const filesIn = (root: string): Path[] => [
    "packed-refs",
    ...walkFolder(root, "refs"),
    ...walkFolder(root, "reftable"),
  ];
  return unique([gitDir, commonDir])
    .flatMap((root) => filesIn(root).map((path) => path + signatureOf(lstat(root, path))))
    .join();
}

export const parseRefs = (refs: string): Map<string, string> =>
  new Map(records(fromBytes(refs), "\n").map((line) => line.split(" ") as [string, string]));

/** About the last `entries` of HEAD's reflog, oldest first, each as "old new ...<tab>message". */
export async function readReflog(repo: Git, entries: number): Promise<string> {
  if (!usesReftable(repo)) {
    return attempt(() => readRange(join(repo.gitDir, "logs", "HEAD"), -512 * entries).bytes.toString("latin1")) ?? "";
  }
  const args = ["log", "-g", `-${entries}`, "--date=raw", "--format=- %H %gd%x09%gs", "HEAD", "--"];
  const lines = records((await tryGit(repo, args)).stdout.toString("latin1"), "\n"); // It fails on an unborn HEAD.
  return lines.reduceRight((text, line) => `${text}${line}\n`, "");
}

/** The commits that the reflog shows being made since `mark`, its earlier end. */
async function listMade(repo: Git, mark: string): Promise<Set<string>> {
  const reflog = await readReflog(repo, 20_000);
  const at = mark ? reflog.lastIndexOf(mark) : -1;
  const entries = [...reflog.slice(at < 0 ? 0 : at + mark.length).matchAll(/^\S+ (\w+) [^\t]*\t(.*)/gm)];
  return new Set(entries.flatMap(([, id, message]) => (MAKES_A_COMMIT.some((kind) => kind.test(message)) ? id : [])));
}

/** In a copy, a commit that no ref reaches counts too, since the reflog that could find it again goes with the copy. */
export async function findCommits(
  repo: Git,
  before: Heads,
  after: Heads,
  mark: string,
  inCopy: boolean,
): Promise<Commits | null> {
  const stayed = before.refs === after.refs && before.head === after.head && before.headRef === after.headRef;
  const made = stayed && !inCopy ? new Set<string>() : await listMade(repo, mark);
  if (stayed && made.size === 0) return null;
  const [then, now] = [before, after].map(({ refs, head }) => parseRefs(refs).set("HEAD", head));
  const refsChanged = unique([...then.keys(), ...now.keys()])
    .map((ref) => ({ ref, before: then.get(ref) ?? "", after: now.get(ref) ?? "" }))
    .filter((move) => move.before !== move.after || (move.ref === "HEAD" && before.headRef !== after.headRef));
  const reachable = await listNewCommits(repo, refsChanged, [...then.values()], inCopy ? [...made] : []);
  const created = reachable.filter(({ id }) => made.has(id));
  return { refsChanged, created, createdCount: created.length, otherCount: reachable.length - created.length };
}

const parseCommits = (listing: string): Commit[] =>
  [...fromBytes(listing).matchAll(/(\w+) ([^\n]*)\n/gy)].map(([, id, subject]) => ({ id, subject }));

/** Oldest first. */
export async function listCommits(repo: Git, revisions: string[]): Promise<Commit[]> {
  const walk = "rev-list --ignore-missing --reverse --topo-order --pretty=oneline --encoding=UTF-8 --stdin".split(" ");
  return parseCommits(await git(repo, walk, { input: terminated(revisions, "\n") }));
}

/** As revisions for Git: none of what these commits reach. An empty id, as before any commit, excludes nothing. */
export const excluding = (ids: string[]): string[] => unique(ids).flatMap((id) => (id ? `^${id}` : []));

/** What the moved refs and the `left` commits reach and the `known` commits do not. */
function listNewCommits(
  repo: Git,
  moved: Commits["refsChanged"],
  known: string[],
  left: string[] = [],
): Promise<Commit[]> {
  const tips = [...moved.map(({ after }) => after), ...left.toReversed()].filter(Boolean);
  return listCommits(repo, [...tips, ...excluding(known)]);
}

/** The commits that a run made, or may have: all the new ones, but for those that the last fetch accounts for. */
export async function listOwnCommits(repo: Git, before: Heads, commits: Commits): Promise<string[]> {
  const fetchHead = attempt(() => readWhole(join(repo.gitDir, "FETCH_HEAD"), LARGEST_FILE).toString()) ?? "";
  const known = [before.head, ...parseRefs(before.refs).values(), ...(fetchHead.match(/^\w+/gm) ?? [])];
  const unfetched = commits.otherCount > 0 ? await listNewCommits(repo, commits.refsChanged, known) : [];
  return unique([...commits.created, ...unfetched].map(({ id }) => id));
}

/** The stash, oldest first. `refs` spares the call where there is none. */
export async function listStash(repo: Git, refs: string): Promise<Commit[]> {
  if (!/^refs\/stash /m.test(refs)) return [];
  const listing = await git(repo, ["log", "-g", "--format=%H %gs", "--encoding=UTF-8", "refs/stash", "--"]);
  return parseCommits(listing).reverse();
}

export async function missingFromStash(repo: Git, entries: Commit[], refs: string): Promise<Commit[]> {
  const present = new Set(entries.length > 0 ? (await listStash(repo, refs)).map(({ id }) => id) : []);
  return entries.filter(({ id }) => !present.has(id));
}
