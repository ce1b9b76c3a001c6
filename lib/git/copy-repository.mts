// A copy's Git directory is its own: no command run in it changes the checkout's refs, stash or configuration, and no
// `git gc` in the checkout takes an object from it. A spare beside the copy stands in if a worker removes it.

import { attempt, refuse, succeeds } from "../basics/errors.mts";
import { exists, listFolder, makeFolder, readWhole, realPath, writeWhole } from "../basics/files.mts";
import { basename, fs, join, paths } from "../basics/runtime.mts";
import { unique } from "../basics/values.mts";
import { together } from "../basics/waits.mts";
import { type Git, git, stdoutOf, tryGit } from "./calls.mts";
import { fromBytes, onDisk, type Path, showPath } from "./checkout-files.mts";
import { usesReftable } from "./commits.mts";
import { type Copying, copyFile, copyListed, listFiles } from "./copy-files.mts";
import { PENDING } from "./position.mts";
import { relocator } from "./relocation.mts";

/** What all of a repository's worktrees share, and what each has for itself. The crypt folders hold keys. */
const SHARED_PARTS = /^(refs|packed-refs|reftable|shallow|info|hooks|rr-cache|git-crypt|crypt)$/;
const OWN_PARTS = /^(HEAD|index|sharedindex\..*|info|git-crypt)$/;
/** Settings that say where the checkout is, or whose effect is already among the others. */
const PLACED_SETTINGS = /^(include(if\..*)?\.path|core\.(worktree|bare)|extensions\.worktreeconfig)$/;
/** The reflog shows which commits the worker made. Nothing is worth tidying or watching in a copy, whose paths are longer. */
const COPY_SETTINGS = [
  "core.logallrefupdates\ntrue",
  "core.fsmonitor\n",
  "gc.auto\n0",
  "maintenance.auto\nfalse",
  "core.longpaths\ntrue",
];

/** A repository, and the copy of it. */
export type Pair = { source: Git; copy: Git };

/** The copy of `source` at `root`. Its folders are given, not asked of Git, so no setting can point it elsewhere. */
export const repositoryAt = (source: Git, root: string): Git => ({
  ...source,
  root,
  gitDir: join(root, ".git"),
  commonDir: join(root, ".git"),
});

/** It also holds the objects that the copy began with. */
export const spareOf = (root: string): string => `${root}.spare`;
const alternatesOf = (objects: string): string => join(objects, "info", "alternates");

/** Whether a copy's `.git` has been removed, or replaced by another repository. */
export const hasLostGit = (root: string): boolean =>
  exists(spareOf(root)) &&
  !attempt(() => readWhole(alternatesOf(join(root, ".git", "objects"))).includes(spareOf(root)));

/** The copy with a Git directory by which it can still be measured. */
export const withSpare = (copy: Git): Git =>
  hasLostGit(copy.root) ? { ...copy, gitDir: spareOf(copy.root), commonDir: spareOf(copy.root) } : copy;

export async function keepSpareOf(copy: Git, copying: Copying): Promise<void> {
  await copyParts(copy, spareOf(copy.root), copying);
  fs.copyFileSync(join(copy.gitDir, "config"), join(spareOf(copy.root), "config"));
}

/** Gives `copy` the HEAD, index, refs, hooks and settings of `source`, and its unfinished merge. Objects go under `store`. */
export async function copyRepository(source: Git, copy: Git, store: string, copying: Copying): Promise<void> {
  const [own, borrowed] = [join(copy.gitDir, "objects"), join(store, "objects")];
  for (const folder of [join(own, "info"), join(own, "pack")]) makeFolder(folder);
  writeWhole(alternatesOf(own), `${borrowed}\n`);
  // Refs go first, so that every one finds its objects.
  await together(copyParts(source, copy.gitDir, copying), copySettings(source, copy, copying));
  const stores = new Set([join(source.commonDir, "objects")]);
  for (const objects of stores) {
    await shareObjects(objects, borrowed, copying);
    const others = attempt(() =>
      readWhole(alternatesOf(objects))
        .toString()
        .match(/^[^#\n].*/gm),
    );
    for (const other of others ?? []) stores.add(paths.resolve(objects, other));
  }
  if (source.gitDir !== source.commonDir && usesReftable(source)) await copyHead(source, copy);
  await git(copy, ["update-ref", "-d", "refs/stash"]);
}

async function copyParts({ gitDir, commonDir }: Git, to: string, copying: Copying): Promise<void> {
  const own = listFolder(gitDir).filter((name) => OWN_PARTS.test(name) || PENDING.test(name));
  // In this order, a ref that is being packed is not missed.
  const shared = listFolder(commonDir)
    .filter((name) => SHARED_PARTS.test(name))
    .sort()
    .reverse();
  const parts = unique([...own.map((name) => join(gitDir, name)), ...shared.map((name) => join(commonDir, name))]);
  for (const part of parts) await copyPart(part, join(to, basename(part)), copying);
}

/** A part that is a link is followed, or the copy would write through it. */
async function copyPart(part: string, to: string, copying: Copying, put = copyFile): Promise<void> {
  const skip = (path: Path): boolean => /\.lock$|^[\w-]+\.sample$|^info\/alternates$/.test(path);
  const [listing, missed] = [await listFiles(realPath(part) ?? part, "", { ...copying, skip }), [] as Path[]];
  await copyListed(listing, to, { ...copying, missed, onFiles: undefined }, put);
  if (missed.length > 0)
    refuse("system_error", `No copy was made, as ${join(part, showPath(missed[0]))} is unreadable.`);
}

/** As in `git clone` these are hard links. They lie outside the copy, where a `chmod -R .` does not reach the user's. */
async function shareObjects(objects: string, to: string, copying: Copying): Promise<void> {
  const link: typeof copyFile = async (from, _to, path) => {
    if (!succeeds(() => fs.linkSync(onDisk(from, path), onDisk(to, path)))) await copyFile(from, to, path);
  };
  const listPacks = (): string =>
    listFolder(join(objects, "pack"))
      .filter((name) => name.startsWith("pack-"))
      .join();
  // A `git gc` that is under way moves objects into a new pack.
  for (let packs: string | undefined; packs !== listPacks(); ) {
    packs = listPacks();
    await copyPart(objects, to, copying, link);
  }
}

/** Writes out what Git reads in the checkout. From the first `includeIf` on, the user's own files could differ too. */
async function copySettings(source: Git, copy: Git, { relocate }: Copying): Promise<void> {
  const listing = fromBytes(await git(source, ["config", "-z", "--list", "--show-scope"]));
  const rows = [...listing.matchAll(/(\w+)\0([^\0]*)\0/g)].filter(([, scope]) => scope !== "command");
  const first = rows.findIndex(([, scope, setting]) => scope === "local" || setting.startsWith("includeif."));
  const anchor = (setting: string): string =>
    setting.replace(/(?<=^remote\..*url\n)\.\.\/.*/, (url) => join(source.root, url));
  // A linked worktree's Git directory lies outside the checkout.
  const intoGitDir = relocator({ [source.commonDir]: copy.gitDir });
  const settings = rows.slice(first).map(([, , setting]) => relocate(intoGitDir(anchor(setting))));
  // A setting may name a file of the user's in there, such as a list of what to ignore.
  for (const [, name] of settings.join("\0").matchAll(/\.git[\\/]([^\\/\0]+)(?=\0|$)/g)) {
    attempt(() => fs.copyFileSync(join(source.commonDir, name), join(copy.gitDir, name), fs.constants.COPYFILE_EXCL));
  }
  // Large files stay in the one store, where a commit that is brought over finds them too.
  const [, folder = "lfs"] = /.*\0lfs\.storage\n([^\0]*)/s.exec(listing) ?? [];
  const store = `lfs.storage\n${paths.resolve(source.commonDir, folder)}`;
  writeWhole(join(copy.gitDir, "config"), [...settings, store, ...COPY_SETTINGS].map(formatSetting).join(""));
}

/** From "section.subsection.name", with its value if any after a line break, to the syntax of git-config(1). */
function formatSetting(setting: string): string {
  const [, key, section, subsection, name, value] =
    /^(([^.]+)(?:\.([^\n]*))?\.([\w-]+))(?:\n(.*))?$/s.exec(setting) ?? [];
  const quote = (text: string): string => `"${text.replace(/["\\]/g, "\\$&").replaceAll("\n", "\\n")}"`;
  if (!key || PLACED_SETTINGS.test(key)) return "";
  const heading = subsection === undefined ? section : `${section} ${quote(subsection)}`;
  return `[${heading}]\n\t${name}${value === undefined ? "" : ` = ${quote(value)}`}\n`;
}

/** A shared reftable holds the main worktree's HEAD. */
async function copyHead(source: Git, copy: Git): Promise<void> {
  const branch = fromBytes(stdoutOf("symbolic-ref", await tryGit(source, ["symbolic-ref", "-q", "HEAD"]), 1)).trim();
  if (branch) await git(copy, ["symbolic-ref", "HEAD", branch]);
  else await git(copy, ["update-ref", "--no-deref", "HEAD", (await git(source, ["rev-parse", "HEAD"])).trim()]);
}
