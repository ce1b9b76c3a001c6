// A run becomes a branch, with the commits of the runs that it includes. Its state stays, as the checkout does.

import { describeLists } from "../basics/values.mts";
import type { Git } from "../git/calls.mts";
import { changesFile, isRestorable, leftOut, pathsOf } from "../git/changes.mts";
import { showPath } from "../git/checkout-files.mts";
import { openNested } from "../git/repositories.mts";
import { checkBranchName, makeBranch } from "../git/restore-branch.mts";
import { unpackObjects } from "../git/restore-git.mts";
import type { Store } from "../git/store.mts";
import { includedIn, originOf } from "./copies.mts";
import { keepCommits } from "./copy-ending.mts";
import { listTakenOut, loadEvidence } from "./evidence.mts";
import type { Nested } from "./moves.mts";
import { type RunRecord, runPath, storeOf } from "./record.mts";
import { selectPaths } from "./selection.mts";
import { type Outcome, showCommit } from "./transfer.mts";

export async function branchRun(record: RunRecord, checkout: Git, name: string, given?: string[]): Promise<Outcome> {
  const store = storeOf(record, checkout);
  const chain = [record, ...includedIn(record)];
  const evidence = loadEvidence(record.run.runId);
  const base = originOf(record);
  const named = given && selectPaths(record, pathsOf(evidence.changes), [], given);
  const asked = evidence.changes.filter((change) => changesFile(change) && (!named || named.has(change.path)));
  const created = chain
    .toReversed()
    .flatMap(({ run }) => run.commits?.created.filter((commit) => !commit.repository) ?? []);
  // If a worker left commits aside and changed nothing but to sweep the user's work into them, they are all its work.
  const swept = new Set(record.aside?.length ? listTakenOut(record.run.runId, evidence) : []);
  const left =
    !named && asked.every(({ path, by }) => by || swept.has(path)) && (created.at(-1)?.id ?? evidence.own?.at(-1));
  const all = left && left !== evidence.end.head ? [] : asked;
  const tip = named ? base : left || evidence.end.head;
  await checkBranchName(checkout, name);
  await keepCommits(record, checkout);
  for (const { run } of chain) await unpackAll({ ...store, folder: runPath(run.runId) }, evidence.nested);
  const { uncommitted, nested, hidden } = evidence;
  const ignored = [...(uncommitted.ignored ?? []), ...hidden];
  const message = `${record.title}\n\nMade by ${record.run.backend} in run ${record.run.runId}.\n`;
  const plan = { base, tip, changes: all.filter(isRestorable), uncommitted, ignored, nested: pathsOf(nested), message };
  const { commits, files } = await makeBranch(store, name, plan);
  const onBranch = new Set(commits.map(({ id }) => id));
  const inner = record.copy && !named ? (record.run.commits?.created.filter(({ repository }) => repository) ?? []) : [];
  const warnings = describeLists({
    "These commits were made in submodules, where no branch has them; push them there first": inner.map(showCommit),
    "The branch lacks what was too large, unreadable or unsafely named": pathsOf(leftOut(all)).map(showPath),
    "These commits of the worker's are now in the repository, but not on the branch": created
      .filter(({ id }) => !onBranch.has(id))
      .map(showCommit),
  });
  return { files, commits, branch: name, warnings };
}

/** A commit of the worker's may point at one that it made in a submodule. */
async function unpackAll(store: Store, nested: Nested[]): Promise<void> {
  await unpackObjects(store);
  for (const { path } of nested.filter(({ start }) => start)) {
    const repo = await openNested(store.repo, path);
    if (repo) await unpackObjects({ ...store, repo }, path);
  }
}
