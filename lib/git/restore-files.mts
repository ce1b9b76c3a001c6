// Everything is planned and staged before a file changes. Whatever is replaced is saved first, nothing is written
// through a link or over a file that the run did not know, and an interrupted call can be repeated.

import { nameTool } from "../basics/advice.mts";
import { attempt, refuse, succeeds } from "../basics/errors.mts";
import { makeFolder, removeAll, rename } from "../basics/files.mts";
import { basename, fs, join, NAME } from "../basics/runtime.mts";
import { unique } from "../basics/values.mts";
import { forEachGently } from "../basics/waits.mts";
import { stdoutOf, tryGit } from "./calls.mts";
import { type Change, changesFile, isExecutable, isRestorable, pathsOf, sameContent } from "./changes.mts";
import {
  aFewPaths,
  ancestorsOf,
  foldCase,
  isSafePath,
  lstat,
  namesIn,
  onDisk,
  type Path,
  parentOf,
  quotePath,
  showPath,
  toBytes,
  viewOf,
  withExecutable,
} from "./checkout-files.mts";
import { getBytes, keepFile, putBytes, type Side, type Store, withScratch, writeSide } from "./store.mts";

export function reverse({ before, after, index, ...rest }: Change): Change {
  return { ...rest, before: after, after: before, index: index && { before: index.after, after: index.before } };
}

/** Works out the steps that take the checkout, as it is now, from each change's before side to its after side. */
export async function planRestore(store: Store, changes: Change[]): Promise<Change[]> {
  const { root } = store.repo;
  const wanted = changes.filter(changesFile).filter(isRestorable);
  const look = viewOf(root, pathsOf(wanted));
  const found: [Change, Side][] = [];
  await forEachGently(wanted, (change) => {
    const { path } = change;
    if (!isSafePath(path)) refuse("unreadable_run", `The run's record names the unsafe path ${quotePath(path)}.`);
    found.push([change, keepFile(store, root, path, look(path))]);
  });
  const steps: Change[] = [];
  const clashes: Path[] = [];
  for (const [change, now] of found) {
    const untouched = sameContent(now, change.before) || sameContent(now, change.after);
    const content = untouched ? change.after : await merge(store, change, now);
    const step = { path: change.path, before: now, after: withPermissions(content ?? null, change, now) };
    if (content === undefined) clashes.push(change.path);
    else if (changesFile(step)) steps.push(step);
  }
  const conflicts = [...clashes, ...findBlocked(root, steps)];
  return conflicts.length > 0 ? refuseConflicts(conflicts) : steps;
}

function refuseConflicts(conflicts: Path[]): never {
  const remedy = `Nothing was changed. Move those edits aside, or get the patch from ${nameTool("read_run")} and merge it by hand.`;
  const details = { conflictCount: conflicts.length, conflicts: conflicts.sort().map(showPath) };
  refuse("conflict", `Later edits clash with the run in ${aFewPaths(conflicts)}. ${remedy}`, details);
}

/** Permissions that someone set since the run stay, apart from an executable bit that the run itself changed. */
function withPermissions(content: Side, { before, after }: Change, now: Side): Side {
  if (now?.kind !== "file" || content?.kind !== "file" || !after) return content;
  if (now.permissions === before?.permissions) return { ...content, permissions: after.permissions };
  const wanted = isExecutable(after);
  const flip = before?.kind === "file" && isExecutable(before) !== wanted && isExecutable(now) !== wanted;
  return { ...content, permissions: flip ? withExecutable(now.permissions, wanted) : now.permissions };
}

/** Merges a change around later edits to the same text file. Undefined means that they clash. */
async function merge(store: Store, { before, after }: Change, now: Side): Promise<Side | undefined> {
  if (before?.kind !== "file" || now?.kind !== "file" || after?.kind === "link") return undefined;
  if (sameContent(before, after)) return now;
  const texts = [now, before, after].map((side) => (side ? getBytes(store, side.id).toString("latin1") : ""));
  if (texts.some((text) => text.includes("\0"))) return undefined;
  const differOnlyInEndings = unique(texts.map((text) => text.replaceAll("\r\n", "\n"))).length === 1;
  if (after && differOnlyInEndings) return { ...now, id: after.id };
  const [current, base, target] = alignLineEndings(texts);
  if (!after) return current === base ? null : undefined;
  return withScratch(store, async (scratch) => {
    const files = [current, base, target].map((text, index) => {
      fs.writeFileSync(join(scratch, `${index}`), text, "latin1");
      return join(scratch, `${index}`);
    });
    const output = await tryGit(store.repo, ["merge-file", "-p", ...files]);
    const merged = stdoutOf("merge-file", output, 127); // Its exit status counts the clashes.
    return output.exitCode === 0 ? { ...now, id: putBytes(store, toBytes(merged)) } : undefined;
  });
}

/** Git may since have checked the file out with the other line endings. Unless those are the change, follow it. */
function alignLineEndings([current, base, target]: string[]): string[] {
  const endingOf = (text: string): string | undefined => (text.includes("\r\n") ? "\r\n" : /\n/.exec(text)?.[0]);
  const ending = endingOf(current);
  if (!ending || ending === (endingOf(base) ?? ending)) return [current, base, target];
  const converted = [base, target].map((text) => text.replace(/\r?\n/g, ending));
  return converted[0] === converted[1] ? [current, base, target] : [current, ...converted];
}

/** The new files that cannot be written, because a link, file or folder that stays is in the way. */
function findBlocked(root: string, steps: Change[]): Path[] {
  // On a disk that ignores case, a file that is leaving may be found under another spelling.
  const keyOf = (path: Path): string => `${foldCase(path)} ${lstat(root, path)?.ino}`;
  const leaving = new Set(pathsOf(steps.filter(({ after }) => !after)).map(keyOf));
  const clears = (path: Path): boolean => {
    const stats = lstat(root, path);
    if (!stats?.isDirectory()) return !stats || leaving.has(keyOf(path));
    return namesIn(root, path).every((name) => clears(`${path}/${name}`));
  };
  const obstacleOf = (path: Path): Path => ancestorsOf(path).find((each) => !lstat(root, each)?.isDirectory()) ?? path;
  return pathsOf(steps.filter(({ before }) => !before)).filter((path) => !clears(obstacleOf(path)));
}

/** New files are staged on the same disk and renamed into place. Each step that has been taken is added to `done`. */
export async function writeSteps(store: Store, steps: Change[], done: Change[] = []): Promise<void> {
  const { root } = store.repo;
  const staging = join(root, `.${NAME}-${basename(store.folder)}`);
  const writes = steps.filter(({ after }) => after);
  const staged = new Map(writes.map((step, at) => [step, join(staging, `${at}`)]));
  removeAll(staging);
  try {
    if (writes.length > 0) fs.mkdirSync(staging);
    if (writes.length > 0) fs.writeFileSync(join(staging, ".gitignore"), "*\n");
    await forEachGently(staged, ([{ after }, file]) => after && writeSide(store, after, file));
    await forEachGently([...steps.filter(({ after }) => !after), ...writes], (step) => {
      const [{ path, before }, file] = [step, staged.get(step)];
      // Someone may have saved the file since it was planned for.
      if (!sameContent(keepFile(store, root, path, lstat(root, path)), before)) refuseConflicts([path]);
      if (file) placeFile(root, path, file);
      else removeFile(root, path);
      done.push(step);
    });
  } finally {
    removeAll(staging);
  }
}

/** Like Git, it also removes the folders that this leaves empty. */
function removeFile(root: string, path: Path): void {
  fs.unlinkSync(onDisk(root, path));
  for (const folder of ancestorsOf(path).reverse()) if (!succeeds(() => fs.rmdirSync(onDisk(root, folder)))) break;
}

function placeFile(root: string, path: Path, staged: string): void {
  // This fails rather than remove a file.
  const removeEmpty = (folder: Path): void => {
    for (const name of namesIn(root, folder)) removeEmpty(`${folder}/${name}`);
    fs.rmdirSync(onDisk(root, folder));
  };
  makeFolder(onDisk(root, parentOf(path)));
  const old = lstat(root, path);
  if (old?.isDirectory()) removeEmpty(path);
  if (old?.isFile()) attempt(() => fs.lchownSync(staged, old.uid, old.gid));
  rename(staged, onDisk(root, path));
}
