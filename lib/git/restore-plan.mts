// A plan is worked out from the files as they are now, around later edits, and changes nothing in the checkout.

import { refuse } from "../basics/errors.mts";
import { fs, join } from "../basics/runtime.mts";
import { forEachGently } from "../basics/waits.mts";
import { stdoutOf, tryGit } from "./calls.mts";
import { type Change, changesFile, isExecutable, pathsOf, sameContent } from "./changes.mts";
import {
  aFewPaths,
  ancestorsOf,
  foldCase,
  isSafePath,
  lstat,
  namesIn,
  type Path,
  quotePath,
  showPath,
  viewOf,
  withExecutable,
} from "./checkout-files.mts";
import { markerLabels } from "./markers.mts";
import { getBytes, keepFile, putBytes, type Side, type Store, storedContent, withScratch } from "./store.mts";

/** A path that is to change. `routes` are the known ways from one version of it to another, the most exact first. */
type Course = {
  routes: Change[];
  /** Only a file that is just as a route has it may change. */
  exact?: boolean;
  /** A clash in text is then written with Git's markers, and this names the last route's side in them. */
  label?: string;
  /** What to merge into, if not the file as it is. */
  from?: Side;
};
/** A step takes a file from what it is now to what it will be. For a path in `settled`, those are the same. */
export type Plan = { steps: Change[]; settled: Change[]; clashes: Path[] };

export function reverse({ before, after, index, ...rest }: Change): Change {
  return { ...rest, before: after, after: before, index: index && { before: index.after, after: index.before } };
}

export function refuseConflicts(conflicts: Path[], cause = "Later edits clash with the run", remedy = ""): never {
  const details = { conflictCount: conflicts.length, conflicts: conflicts.sort().map(showPath) };
  refuse("conflict", `${cause} in ${aFewPaths(conflicts)}. Nothing was changed. ${remedy}`.trim(), details);
}

export async function planSteps(
  store: Store,
  wanted: Path[],
  courseOf: (path: Path, now: Side) => Course,
): Promise<Plan> {
  const { root } = store.repo;
  const look = viewOf(root, wanted);
  const plan: Plan = { steps: [], settled: [], clashes: [] };
  const edited: [Course, Side][] = [];
  await forEachGently(wanted, (path) => {
    if (!isSafePath(path)) refuse("unreadable_run", `The run's record names the unsafe path ${quotePath(path)}.`);
    const now = keepFile(store, root, path, look(path));
    const course = courseOf(path, now);
    const route = course.routes.find(({ before, after }) => sameContent(now, before) || sameContent(now, after));
    if (route) addStep(plan, route, now, route.after);
    else edited.push([course, now]);
  });
  for (const [course, now] of edited) await planMerge(store, plan, course, now);
  const blocked = new Set(findBlocked(root, plan.steps));
  return {
    ...plan,
    steps: plan.steps.filter(({ path }) => !blocked.has(path)),
    clashes: [...plan.clashes, ...blocked],
  };
}

function addStep(plan: Plan, route: Change, now: Side, content: Side): void {
  const step = { path: route.path, before: now, after: withPermissions(content, route, now) };
  (changesFile(step) ? plan.steps : plan.settled).push(step);
}

async function planMerge(store: Store, plan: Plan, { routes, exact, label, from }: Course, now: Side): Promise<void> {
  for (const route of exact ? [] : routes) {
    const merged = await mergeFile(store, route, from ?? now);
    if (merged !== undefined) return addStep(plan, route, now, merged);
  }
  const last = routes[routes.length - 1];
  const marked = label && (await mergeFile(store, last, now, label));
  if (marked) addStep(plan, last, now, marked);
  else plan.clashes.push(last.path);
}

/** Permissions that someone set since the run stay, apart from an executable bit that the run itself changed. */
function withPermissions(content: Side, { before, after }: Change, now: Side): Side {
  if (now?.kind !== "file" || content?.kind !== "file" || !after) return content;
  if (now.permissions === before?.permissions) return { ...content, permissions: after.permissions };
  const wanted = isExecutable(after);
  const flip = before?.kind === "file" && isExecutable(before) !== wanted && isExecutable(now) !== wanted;
  return { ...content, permissions: flip ? withExecutable(now.permissions, wanted) : now.permissions };
}

/** Whether a file has a change. Its content tells, unless the change is to permissions alone. */
export function holdsChange(now: Side, change: Change): boolean {
  if (!sameContent(now, change.after)) return false;
  return !sameContent(now, change.before) || withPermissions(now, change, now)?.permissions === now?.permissions;
}

/** Merges a change around later edits to the same text file. Undefined means that they clash. */
async function mergeFile(
  store: Store,
  { before, after }: Change,
  now: Side,
  label?: string,
): Promise<Side | undefined> {
  if (now?.kind !== "file" || before?.kind === "link" || after?.kind === "link" || !(before || label)) return undefined;
  if (sameContent(before, after)) return before ? now : undefined;
  if ([now, before, after].some((side) => side && isBinarySide(store, side.id))) return undefined;
  const texts = [now, before, after].map((side) => (side ? getBytes(store, side.id).toString("latin1") : ""));
  const [current, base, target] = texts.map((text) => text.replaceAll("\r\n", "\n"));
  if (!after) return current === base ? null : undefined;
  // A clean file's earlier side comes from Git, which does not keep mixed endings. They are no later edit.
  const lostEndings = hasMixedEndings(texts[0]) && !hasMixedEndings(texts[1]);
  if (current === base && (base === target || lostEndings)) return { ...now, id: after.id };
  const merged = await mergeTexts(store, alignLineEndings(texts), label);
  return merged && { ...now, id: putBytes(store, merged) };
}

const hasMixedEndings = (text: string): boolean => text.includes("\r\n") && /(?<!\r)\n/.test(text);

function isBinarySide(store: Store, id: string): boolean {
  for (const chunk of storedContent(store, id).chunks()) if (chunk.includes(0)) return true;
  return false;
}

function mergeTexts(store: Store, texts: string[], label?: string): Promise<Buffer | undefined> {
  return withScratch(store, async (scratch) => {
    const files = texts.map((_, at) => join(scratch, `${at}`));
    for (const [at, file] of files.entries()) fs.writeFileSync(file, texts[at], "latin1");
    const labels = label ? markerLabels(label).flatMap((name) => ["-L", name]) : [];
    const output = await tryGit(store.repo, ["merge-file", "-p", ...labels, ...files]);
    stdoutOf("merge-file", output, 127); // Its exit status counts the clashes.
    return output.exitCode === 0 || label ? output.stdout : undefined;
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
