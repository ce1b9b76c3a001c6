// A position holds all of Git's state that undo takes back, so two that are equal mean that nobody has moved it.

import { attempt } from "../basics/errors.mts";
import { listFolder, readWhole } from "../basics/files.mts";
import { require } from "../basics/runtime.mts";
import { having, mapOf, TEXT, type TypeOf } from "../basics/shapes.mts";
import { type Dictionary, digest } from "../basics/values.mts";
import type { Git, Repo } from "./calls.mts";
import { LARGE_FILE, lstat, namesIn, onDisk, type Path } from "./checkout-files.mts";
import { listRefs, parseRefs, usesReftable } from "./commits.mts";
import { type Survey, stagedIn } from "./status.mts";

export const POSITION = having({
  head: TEXT,
  headRef: TEXT,
  /** The branches that HEAD was on at the run's two ends; "" where one does not exist. */
  tips: mapOf(TEXT),
  /** A digest of how the index differs from HEAD. */
  staged: TEXT,
  /** The files and refs by which Git knows of an unfinished merge, pick or rebase. */
  pending: mapOf(TEXT),
});
export type Position = TypeOf<typeof POSITION>;

export const PENDING =
  /^(MERGE_[A-Z]+|SQUASH_MSG|(CHERRY_PICK|REVERT|REBASE)_HEAD|rebase-(merge|apply)|sequencer)(\/|$)/;
/** Those of them that a reftable holds in place of a file. */
export const pendingRefsOf = (repo: Repo): string[] =>
  usesReftable(repo) ? ["CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "MERGE_AUTOSTASH"] : [];
export const samePosition = (a: Position, b: Position): boolean => require("node:util").isDeepStrictEqual(a, b);

export function tipsOf(branches: string[], refs: string): Dictionary {
  const tipOf = (branch: string): string => parseRefs(refs).get(branch) ?? "";
  return Object.fromEntries(branches.filter(Boolean).map((branch) => [branch, tipOf(branch)]));
}

async function readPending(repo: Git): Promise<Dictionary> {
  const { gitDir } = repo;
  const readAll = (path: Path): [Path, string][] => {
    const stats = lstat(gitDir, path);
    if (stats?.isDirectory()) return namesIn(gitDir, path).flatMap((name) => readAll(`${path}/${name}`));
    return [[path, attempt(() => readWhole(onDisk(gitDir, path), LARGE_FILE).toString("latin1")) ?? ""]];
  };
  const all = listFolder(gitDir).flatMap((name) => (PENDING.test(name) ? readAll(name) : []));
  // Unless a merge is under way, MERGE_RR is empty, and comes and goes.
  const files = all.filter(([path, content]) => path !== "MERGE_RR" || content !== "");
  const refs = usesReftable(repo) ? await listRefs(repo, "--include-root-refs", ...pendingRefsOf(repo)) : "";
  return Object.fromEntries([...files, ...parseRefs(refs)]);
}

export async function positionOf(repo: Git, found: Survey, tips: Dictionary = {}): Promise<Position> {
  const staged = stagedIn(found).length > 0 ? digest(JSON.stringify(stagedIn(found))) : "";
  return { head: found.head, headRef: found.headRef, tips, staged, pending: await readPending(repo) };
}
