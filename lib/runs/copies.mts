// A copy is removed only when its run holds all the work in it: the changes, the ignored files and the commits.

import { nameArgument, nameTool } from "../basics/advice.mts";
import { attempt, messageOf, refuse } from "../basics/errors.mts";
import { exists, makeFolder, readRange, readWhole, removeAll, writeWhole } from "../basics/files.mts";
import { basename, dirname, fs, join, MIB, paths } from "../basics/runtime.mts";
import { describeLists, digest, unique } from "../basics/values.mts";
import { together } from "../basics/waits.mts";
import { type Git, git, patient, type Repo, repin, stdoutOf, terminated, tryGit } from "../git/calls.mts";
import { changesFile, isSaved, pathsOf } from "../git/changes.mts";
import {
  aFewPaths,
  fromBytes,
  lstat,
  namesIn,
  type Path,
  showPath,
  under,
  walkFolder,
} from "../git/checkout-files.mts";
import { listCommits, listRefs, listStash, parseRefs } from "../git/commits.mts";
import { hasLostGit, repositoryAt, spareOf, withSpare } from "../git/copy-repository.mts";
import { hasCacheName } from "../git/ignored.mts";
import { openNested } from "../git/repositories.mts";
import { keepObjects } from "../git/restore-git.mts";
import type { Store } from "../git/store.mts";
import { reportCheckoutWrites } from "./checkout-watch.mts";
import { besideCopy, copyFolder } from "./copy-paths.mts";
import { type Evidence, findLaterWork, listTakenOut, loadEvidence } from "./evidence.mts";
import { worktreeEntryOf, worktreeOf } from "./migration.mts";
import {
  type Copy,
  isLive,
  listRunIds,
  type RunRecord,
  readRecord,
  recordDecision,
  runPath,
  storeOf,
  warn,
} from "./record.mts";
import { throwAway } from "./trash.mts";

const latestPath = ({ root }: Copy): string => `${root}.latest`;
/** The last run whose worker started in a copy, or "" while the copy is being made. */
export const latestRunIn = (copy: Copy): string | undefined =>
  fs.existsSync(latestPath(copy)) ? readWhole(latestPath(copy)).toString() : undefined;
export const noteLatestRun = (copy: Copy, runId: string): void => writeWhole(latestPath(copy), runId);
export const hasCopy = ({ copy }: RunRecord): boolean => copy !== undefined && exists(copy.root);

/** Whether a run has anything to bring in or to look into. */
const holdsWork = ({ run: { changes, commits } }: RunRecord): boolean =>
  !changes || changes.fileCount > 0 || Boolean(changes.ignoredCount) || commits !== null;
/** Such a run waits for an apply or a discard, and never expires. */
export const isUndecided = (record: RunRecord): boolean =>
  record.copy !== undefined &&
  !isLive(record) &&
  !record.settled &&
  (Boolean(record.aside?.length) || !["applied", "discarded"].includes(record.state)) &&
  holdsWork(record);

/** All that share a run's copy, oldest first. */
export function listRunsInCopy({ copy, checkout }: RunRecord): RunRecord[] {
  const ids = copy ? listRunIds(checkout.root).filter((runId) => runId >= copy.name) : [];
  return ids
    .flatMap((runId) => attempt(() => readRecord(runId)) ?? [])
    .filter((each) => each.copy?.name === copy?.name);
}

/** The earlier runs whose changes a run's include, the latest first. */
export function includedIn({ includes }: RunRecord): RunRecord[] {
  const earlier = includes && attempt(() => readRecord(includes));
  return earlier ? [earlier, ...includedIn(earlier)] : [];
}

/** The commit that a run's changes count from. */
export function originOf(record: RunRecord): string {
  const chain = [record, ...includedIn(record)];
  return (
    chain.find(({ rebuiltAt }) => rebuiltAt)?.rebuiltAt ?? loadEvidence(chain[chain.length - 1].run.runId).start.head
  );
}

export function openCopy(checkout: Git, { name, root }: Copy): Promise<Git> {
  const entry = worktreeEntryOf(checkout.commonDir, name);
  const place = fs.realpathSync.native(root);
  return repin(exists(entry) ? { ...checkout, root: place, gitDir: entry } : withSpare(repositoryAt(checkout, place)));
}

export async function removeCopy({ commonDir }: Repo, copy: Copy): Promise<void> {
  await throwAway([copyFolder(copy.name), worktreeOf(copy.name)].filter(exists));
  for (const path of [latestPath(copy), worktreeEntryOf(commonDir, copy.name)]) removeAll(path);
}

/** As a run ends. A copy with no work in it goes at once. From any other, the run takes the commits. */
export async function settleCopy(record: RunRecord, copy: Copy): Promise<void> {
  const { run, phase } = record;
  const checkout = patient(record.checkout, AbortSignal.abort());
  if (phase !== "working") record.state = "discarded";
  const isHalfMade = phase === "preparing" && (copy.name === run.runId || latestRunIn(copy) === "");
  if (isHalfMade) await removeCopy(checkout, copy);
  if (phase !== "working") return;
  const reporting = reportCheckoutWrites(record, checkout).catch(() => {}); // The checkout may have moved.
  await together(reporting, run.changes && keepOrRemove(record, copy, checkout));
}

async function keepOrRemove(record: RunRecord, copy: Copy, checkout: Git): Promise<void> {
  const { run } = record;
  const evidence = loadEvidence(run.runId);
  const { changes, ignored, unkept, carried } = evidence;
  const takenOut = listTakenOut(run.runId, evidence).map(showPath);
  for (const text of describeLists({ "Applying this run takes out your uncommitted work in": takenOut }))
    warn(record, text);
  if (attempt(() => readRange(runPath(run.runId, "patch"), 0, 16 * MIB).bytes.includes(copy.root))) {
    warn(record, `The patch holds the path of the copy, which will not last: ${copy.root}.`);
  }
  const beside = listBeside(copy);
  const outside = `The worker wrote beside its copy. These are in no patch, and stay in ${dirname(copy.root)}`;
  for (const text of describeLists({ [outside]: beside.map(showPath) })) warn(record, text);
  record.unheld = unique([...(record.unheld ?? []), ...beside.map((name) => `../${name}`)]);
  const work = [...changes, ...ignored].filter((change) => changesFile(change) && !change.by);
  const traces = [work, evidence.hidden, unkept, beside, listOtherRepositories(copy.root)].flat();
  if (!carried && !run.commits && run.treeTerminated && traces.length === 0) {
    if (holdsWork(record)) record.state = "discarded"; // What only the check wrote waits for no decision.
    return removeCopy(checkout, copy);
  }
  const repo = await openCopy(checkout, copy);
  record.tips = await listTips(repo);
  for (const { path, start, own = [], refsAtStart } of [{ ...evidence, path: "" }, ...evidence.nested]) {
    const inner = own.length > 0 && (path ? await openNested(repo, path) : repo);
    const known = [start?.head, ...parseRefs(refsAtStart).values()].flatMap((id) => (id ? `^${id}` : []));
    if (inner) await keepObjects(storeOf(record, inner), path, [...own, ...known], []);
  }
  if (run.commits && exists(checkout.root)) await keepCommits(record, checkout);
  if (run.commits) record.aside = await keepAside(storeOf(record, repo), record, evidence);
  for (const text of describeAside(record)) warn(record, text);
}

/** The ends of the worker's branches, stash entries and last commit, unless HEAD has them. The run gets a pack of those. */
async function keepAside(
  store: Store,
  { run }: RunRecord,
  { own = [], end, refsAtStart }: Evidence,
): Promise<string[]> {
  const refs = await listRefs(store.repo);
  const branches = [...parseRefs(refs)].filter(([ref, id]) => ref.startsWith("refs/heads/") && own.includes(id));
  const last = run.commits?.created.findLast(({ repository }) => !repository);
  const names = new Map([
    ...(last ? [[last.id, "a commit on no branch"] as const] : []),
    ...(await listStash(store.repo, refs)).map(({ id }) => [id, "refs/stash"] as const),
    ...branches.map(([ref, id]) => [id, ref] as const),
  ]);
  const known = [end.head, ...parseRefs(refsAtStart).values()].flatMap((id) => (id ? `^${id}` : []));
  const aside = (await listCommits(store.repo, [...names.keys(), ...known])).filter(({ id }) => names.has(id));
  if (aside.length > 0) await keepObjects(store, "", [...aside.map(({ id }) => id), ...known], []);
  return aside.map(({ id }) => `${names.get(id)} (${id.slice(0, 10)})`);
}

export function describeAside({ aside = [] }: RunRecord): string[] {
  const remedy = `${nameTool("apply_run")} with ${nameArgument("branch")} puts them into your repository, where these ids find them`;
  return describeLists({ [`The worker left commits aside, which are not among the changes. ${remedy}`]: aside });
}

/** What has been written in the folder around a copy since the run's first worker began. It would go with the copy. */
function listBeside(copy: Copy): Path[] {
  const [folder, since] = [copyFolder(copy.name), fs.statSync(latestPath(copy)).mtimeMs];
  const own = [copy.root, latestPath(copy), spareOf(copy.root), besideCopy(copy.name, "")].map((path) =>
    basename(path),
  );
  const isCache = (_entry: unknown, path: Path): boolean => hasCacheName(path);
  const isNew = (path: Path): boolean => (lstat(folder, path)?.ctimeMs ?? 0) >= since;
  const isWritten = (name: Path): boolean =>
    isNew(name) || (lstat(folder, name)?.isDirectory() === true && [...walkFolder(folder, name, isCache)].some(isNew));
  const names = exists(folder) ? namesIn(folder, "") : [];
  return names.filter((name) => !own.includes(fromBytes(name)) && !hasCacheName(name) && isWritten(name));
}

/** A digest of where a copy's HEAD, branches and stash stand. An editor's background fetch does not change it. */
async function listTips(repo: Git): Promise<string> {
  const listing = stdoutOf("show-ref", await tryGit(repo, ["show-ref", "--head"]), 1);
  return digest(listing.replace(/.* refs\/(remotes|tags)\/.*\n/g, ""));
}

/** Also packs what a copy's commits need and the checkout's refs no longer reach, as after a rebase there. */
export async function keepCommits(record: RunRecord, checkout: Git): Promise<void> {
  const { run, copy } = record;
  if (!copy || !exists(copy.root)) return;
  const { start, end, own = [] } = loadEvidence(run.runId);
  const known = [...parseRefs(await listRefs(checkout)).values()].map((id) => `^${id}`);
  const input = terminated([start.head, end.head, ...own, ...known].filter(Boolean), "\n");
  const stores = [join(copy.root, ".git"), checkout.commonDir].map((folder) => JSON.stringify(join(folder, "objects")));
  const env = {
    // So that Git does not open the run's packs: a repeat replaces one, which Windows refuses while it is open.
    GIT_OBJECT_DIRECTORY: runPath(run.runId, "pack"),
    GIT_ALTERNATE_OBJECT_DIRECTORIES: stores.join(paths.delimiter),
  };
  makeFolder(runPath(run.runId, "pack"));
  await git(checkout, ["pack-objects", "-q", "--revs", "--missing=allow-any", runPath(run.runId, "pack", "pack")], {
    input,
    env,
  });
}

/** The worktrees that were added to a copy, and a repository that has taken the place of its own. */
const listOtherRepositories = (root: string): Path[] =>
  [hasLostGit(root) ? ".git" : ".git/worktrees"].filter((path) => lstat(root, path));

/** What no run can hold: files past a budget, and in `.git`, a person's commits and those of a new repository. */
export async function listUnheld(
  repo: Git,
  latest: RunRecord,
  now: Pick<Evidence, "changes" | "unkept">,
): Promise<Path[]> {
  const unsaved = now.changes.filter(({ after }) => !isSaved(after));
  const inner = loadEvidence(latest.run.runId).nested.filter(({ start, end }) => !start && end?.head);
  const isMoved = latest.tips !== undefined && latest.tips !== (await listTips(repo));
  const histories = [...(isMoved ? [""] : []), ...pathsOf(inner)].map((path) => under(path, ".git"));
  const all = [...(latest.unheld ?? []), ...pathsOf(unsaved), ...now.unkept, ...histories];
  return unique([...all, ...listOtherRepositories(repo.root)]).filter((path) => lstat(repo.root, path));
}

/** Why a run's copy must stay, if it must. */
async function findOtherWork(record: RunRecord, copy: Copy, checkout: Git): Promise<string | undefined> {
  const latest = readRecord(latestRunIn(copy) ?? record.run.runId);
  if (!record.run.changes || !latest.run.changes) return "what the worker changed is unknown";
  const [own, evidence] = [record, latest].map(({ run }) => loadEvidence(run.runId));
  if (JSON.stringify([own.changes, own.ignored]) !== JSON.stringify([evidence.changes, evidence.ignored]))
    return `run ${latest.run.runId} went on working in it`;
  const repo = await openCopy(checkout, copy);
  const later = await findLaterWork(storeOf(record, repo), latest.run.runId);
  const held = Object.entries({
    "edits made after the run": pathsOf([...later.edits, ...later.ignoredEdits]),
    "work that the run could not keep": await listUnheld(repo, latest, later),
  }).flatMap(([what, names]) => (names.length > 0 ? `${what} (${aFewPaths(names)})` : []));
  return held.length > 0 ? `it holds ${held.join(" and ")}` : undefined;
}

/** Removes a run's copy if that loses nothing, or by force. Otherwise it says why not. */
export async function releaseCopy(record: RunRecord, target: Git, force = false): Promise<string> {
  const { copy } = record;
  if (!copy) return "";
  // The copy belongs to the run's own checkout, unless that has moved.
  const checkout = exists(record.checkout.commonDir) ? { ...target, ...record.checkout } : target;
  try {
    const reason = !force && exists(copy.root) && (await findOtherWork(record, copy, checkout));
    if (reason) throw new Error(reason);
    await removeCopy(checkout, copy);
    // Their baselines served only to notice later edits.
    for (const { run } of [record, ...includedIn(record)]) if (run.changes) removeAll(runPath(run.runId, "baseline"));
    return "";
  } catch (error) {
    const remedy = `${nameTool("discard_run")} with ${nameArgument("force")} removes it.`;
    return `The copy ${copy.root} is kept, as ${messageOf(error)}. ${remedy}`;
  }
}

/** The runs in a copy no longer wait for a decision once it is discarded. Returns the others. Their patches stay. */
export async function discardCopy(record: RunRecord, signal: AbortSignal, force = false): Promise<string[]> {
  const { run, copy, checkout, state } = record;
  if (!copy)
    refuse("unsupported", `Run ${run.runId} was not isolated, so it has no copy. See ${nameTool("undo_run")}.`);
  const latest = attempt(() => readRecord(latestRunIn(copy) ?? "")) ?? record;
  const kept = await releaseCopy(record, { ...checkout, signal }, force);
  if (kept) refuse("conflict", kept, { runId: run.runId, state, files: [] });
  const others = [latest, ...includedIn(latest)].filter((other) => other.run.runId !== run.runId);
  const undecided = others.filter(isUndecided).map((other) => other.run.runId);
  for (const each of [record, ...others].filter((one) => !one.settled)) {
    recordDecision(each, { state: each.state === "unapplied" ? "discarded" : each.state, settled: true });
  }
  return undecided;
}
