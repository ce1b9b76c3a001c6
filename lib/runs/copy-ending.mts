// As an isolated run ends, it takes from its copy all that it can hold, and names the rest. A copy with no work goes.

import { nameArgument, nameTool } from "../basics/advice.mts";
import { attempt } from "../basics/errors.mts";
import { exists, makeFolder, readRange } from "../basics/files.mts";
import { basename, dirname, fs, join, MIB, paths } from "../basics/runtime.mts";
import { describeLists, unique } from "../basics/values.mts";
import { together } from "../basics/waits.mts";
import { type Git, git, patient, terminated } from "../git/calls.mts";
import { changesFile } from "../git/changes.mts";
import { fromBytes, lstat, namesIn, type Path, walkFolder } from "../git/checkout-files.mts";
import { excluding, listCommits, listRefs, listStash, parseRefs } from "../git/commits.mts";
import { spareOf } from "../git/copy-repository.mts";
import { hasCacheName } from "../git/ignored.mts";
import { openNested } from "../git/repositories.mts";
import { keepObjects } from "../git/restore-git.mts";
import type { Store } from "../git/store.mts";
import { reportCheckoutWrites } from "./checkout-watch.mts";
import {
  holdsWork,
  latestPath,
  latestRunIn,
  listOtherRepositories,
  listTips,
  openCopy,
  removeCopy,
} from "./copies.mts";
import { besideCopy, copyFolder } from "./copy-paths.mts";
import { type Evidence, listTakenOut, loadEvidence } from "./evidence.mts";
import { type Copy, type RunRecord, runPath, storeOf, warn, warnOfPaths } from "./record.mts";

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
  const beside = listBeside(copy);
  warnOfPaths(record, {
    "Applying this run takes out your uncommitted work in": listTakenOut(run.runId, evidence),
    [`The worker wrote beside its copy. These are in no patch, and stay in ${dirname(copy.root)}`]: beside,
  });
  if (attempt(() => readRange(runPath(run.runId, "patch"), 0, 16 * MIB).bytes.includes(copy.root))) {
    warn(record, `The patch holds the path of the copy, which will not last: ${copy.root}.`);
  }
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
    const known = excluding([start?.head ?? "", ...parseRefs(refsAtStart).values()]);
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
  { own = [], end, refsAtStart, stashAtStart = [] }: Evidence,
): Promise<string[]> {
  const refs = await listRefs(store.repo);
  const branches = [...parseRefs(refs)].filter(([ref, id]) => ref.startsWith("refs/heads/") && own.includes(id));
  const last = run.commits?.created.findLast(({ repository }) => !repository);
  const names = new Map([
    ...(last ? [[last.id, "a commit on no branch"] as const] : []),
    ...(await listStash(store.repo, refs)).map(({ id }) => [id, "refs/stash"] as const),
    ...branches.map(([ref, id]) => [id, ref] as const),
  ]);
  const known = excluding([end.head, ...parseRefs(refsAtStart).values(), ...stashAtStart.map(({ id }) => id)]);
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

/** Also packs what a copy's commits need and the checkout's refs no longer reach, as after a rebase there. */
export async function keepCommits(record: RunRecord, checkout: Git): Promise<void> {
  const { run, copy } = record;
  if (!copy || !exists(copy.root)) return;
  const { start, end, own = [] } = loadEvidence(run.runId);
  const known = excluding([...parseRefs(await listRefs(checkout)).values()]);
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
