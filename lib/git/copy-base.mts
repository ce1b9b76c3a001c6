// A copy that starts from a given commit has none of the checkout's uncommitted work, and keeps its ignored files.

import { nameArgument } from "../basics/advice.mts";
import { oneLine } from "../basics/budget.mts";
import { attempt, invalid } from "../basics/errors.mts";
import { listFolder, makeFolder, removeAll } from "../basics/files.mts";
import { fs, join } from "../basics/runtime.mts";
import { together } from "../basics/waits.mts";
import { flagEntries, GITLINK, type Git, git, readIndex, records, tryGit } from "./calls.mts";
import { fromBytes, lstat, onDisk, type Path, showPath, within } from "./checkout-files.mts";
import { type Copying, placeLink } from "./copy-files.mts";
import type { Pair } from "./copy-repository.mts";
import { foldersAround } from "./folders.mts";
import { PENDING } from "./position.mts";
import { surveyAll } from "./repositories.mts";
import { survey } from "./status.mts";

export async function resolveBase(checkout: Git, base: string, argument = "base"): Promise<string> {
  const args = ["rev-parse", "-q", "--verify", "--end-of-options", `${base}^{commit}`];
  const commit = base.includes("\0") ? "" : (await tryGit(checkout, args)).stdout.toString().trim();
  if (/^\w+$/.test(commit)) return commit;
  invalid(`${nameArgument(argument)} "${oneLine(base)}" is not a commit, branch or tag in ${checkout.root}.`);
}

/** The commit at which `start` left `diffBase`. */
export async function findMergeBase(checkout: Git, diffBase: string, start: string): Promise<string> {
  const found = await tryGit(checkout, ["merge-base", await resolveBase(checkout, diffBase, "diffBase"), start]);
  if (found.exitCode === 0) return found.stdout.toString().trim();
  const remedy = "If this clone is shallow, fetch more of it.";
  invalid(`${nameArgument("diffBase")} "${oneLine(diffBase)}" shares no history with ${start}. ${remedy}`);
}

/** Takes a fresh copy, with the `nested` repositories in it, to `commit`. Returns what could not follow. */
export async function moveToBase(pair: Pair, commit: string, nested: Pair[], copying: Copying): Promise<string[]> {
  const { source, copy } = pair;
  const before = await readIndex(copy);
  const behind = (await resetTo(copy, commit)).map(showPath);
  const after = await readIndex(copy);
  for (const [path, entry] of before) {
    if (entry.startsWith(GITLINK) && !after.has(path) && lstat(copy.root, `${path}/.git`))
      removeAll(onDisk(copy.root, path));
  }
  for (const [path, entry] of after) {
    const [mode, id] = entry.split(" ");
    const bytes = mode === "120000" && attempt(() => fs.readlinkSync(onDisk(copy.root, path), "latin1"));
    if (bytes) placeLink(source.root, copy.root, path, bytes, copying);
    const inner = mode === GITLINK && nested.find((each) => each.copy.root === join(copy.root, fromBytes(path)));
    if (inner && (await tryGit(inner.copy, ["cat-file", "-e", id])).exitCode === 0) {
      behind.push(...(await moveToBase(inner, id, nested, copying)).map((name) => `${showPath(path)}/${name}`));
    } else if (inner || (mode === GITLINK && !before.has(path))) {
      behind.push(showPath(path));
    }
  }
  return behind;
}

/** Returns the files that were written without their filter. What it made of the others is kept from the checkout. */
async function resetTo(copy: Git, commit: string): Promise<Path[]> {
  const [[{ tracked, found }], moved] = await together(
    surveyAll(copy),
    git(copy, ["diff-index", "--cached", "--name-only", "-z", commit, "--"]),
  );
  const differs = within([...found.listed.keys(), ...records(moved)]);
  const [hidden, kept] = [tracked.unseen.map(([path]) => path), tracked.muted.filter((path) => !differs(path))];
  await git(copy, ["clean", "-ffdq"]);
  for (const name of listFolder(copy.gitDir)) if (PENDING.test(name)) removeAll(join(copy.gitDir, name));
  await git(copy, ["update-ref", "--no-deref", "HEAD", commit]);
  for (const flag of ["--no-assume-unchanged", "--no-skip-worktree"]) await flagEntries(copy, flag, hidden);
  await flagEntries(copy, "--skip-worktree", kept);
  await git(copy, ["reset", "-q", "--hard"]);
  await flagEntries(copy, "--no-skip-worktree", kept);
  await keepIgnored(copy, found.ignored);
  return tracked.muted.filter((path) => differs(path) && lstat(copy.root, path));
}

/** The base's own rules may be older, and would show the user's secrets to the worker as untracked files. */
async function keepIgnored(copy: Git, ignored: Path[]): Promise<void> {
  const exclude = (names: Path[]): void => {
    const rules = names.map((path) => `\n/${path.replace(/[\\*?[ ]/g, "\\$&").replace(/[\r\n]/g, "?")}`);
    fs.appendFileSync(join(copy.gitDir, "info", "exclude"), `${rules.join("")}\n`, "latin1");
  };
  makeFolder(join(copy.gitDir, "info"));
  // In a folder that holds source at the base, a file that the worker adds must still be seen.
  const holdsSource = foldersAround([...(await readIndex(copy)).keys()]);
  exclude(ignored.filter((path) => !holdsSource.has(path)));
  if (ignored.some((path) => holdsSource.has(path)))
    exclude([...(await survey(copy)).listed.keys()].filter(within(ignored)));
}
