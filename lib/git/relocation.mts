// Whatever pointed into the checkout points into its copy: a path in a text, a link, a variable, or a file in which an
// installer wrote down where it was. Nothing is rewritten in the checkout itself.

import type { PathLike } from "node:fs";
import { escapeCharacter } from "../basics/budget.mts";
import { attempt } from "../basics/errors.mts";
import { makeFolder, readWhole, realPath, writeWhole } from "../basics/files.mts";
import { dirname, isAbsolute, join, paths, WINDOWS } from "../basics/runtime.mts";
import type { Env } from "../basics/values.mts";
import { fromBytes, type Path, toBytes } from "./checkout-files.mts";

/** Each folder that was copied, in every spelling that is known, and where its copy is. */
export type Relocations = Record<string, string>;

/** The files in which Python's and Node's installers, Dart and CMake keep absolute paths. */
const POINTERS = [
  /(^|\/)(bin|\.bin|Scripts)\/[^/]+$/,
  /-packages\/([^/]+\.(pth|egg-link)|_[^/]*editable[^/]*\.py|[^/]+\/direct_url\.json)$/,
  /(^|\/)(pyvenv\.cfg|\.modules\.yaml|\.pnpm-workspace-state[^/]*|package_config\.json)$/,
  /CMakeFiles\/|(CMakeCache\.txt|Makefile|\.cmake|\.ninja)$/,
];
/** These say where a CLI or the bridge keeps its sign-in and sessions, which must outlast a copy. */
const HOME_VARIABLES =
  /^(HOME|USERPROFILE|(LOCAL)?APPDATA)$|^(XDG|CLAUDE|CODEX|COPILOT|GEMINI|KIMI|OPENCODE|QWEN)_\w*(HOME|(CONFIG|SHARE)_DIR)$|^CLI_AGENT_BRIDGE_/;
/** Python runs this as it starts, after it has read where its editable installs are. `RELOCATIONS` is put before it. */
const SITE_CUSTOMIZE = `
import os, sys
def folder(path):
    return os.path.join(os.path.realpath(path), "")
def relocate(path):
    real, own = folder(path), folder(sys.prefix)
    old = max([old for old in RELOCATIONS if real.startswith(os.path.join(old, ""))] or [""], key=len)
    stays = not old or RELOCATIONS[old] == old or (real.startswith(own) and own.startswith(old))
    return path if stays else RELOCATIONS[old] + real[len(old):-1]
here = os.path.dirname(__file__)
sys.path[:] = [relocate(path) for path in sys.path if path != here]
for name, finder in list(sys.modules.items()):
    if name.startswith("__editable__"):
        for package, path in getattr(finder, "MAPPING", {}).items():
            finder.MAPPING[package] = relocate(path)
        for folders in getattr(finder, "NAMESPACES", {}).values():
            folders[:] = map(relocate, folders)
this = sys.modules.pop(__name__)
try:
    import sitecustomize  # The one that this file hides.
except ImportError:
    sys.modules[__name__] = this
`;

const escapePattern = (text: string): string => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
/** On Windows a path is also written with forward slashes, and in source code with doubled backslashes. */
const spellingsOf = (path: string): string[] =>
  WINDOWS ? [path, path.replaceAll("\\", "/"), path.replaceAll("\\", "\\\\")] : [path];

/** Returns a function that replaces whole paths only: `/a/app` in `/a/app/x` and `-I/a/app`, but not in `/a/app.old`. */
export function relocator(relocations: Relocations): (text: string) => string {
  const pairs = Object.entries(relocations)
    .flatMap(([from, to]) => spellingsOf(from).map((spelling, at) => [spelling, spellingsOf(to)[at]]))
    .sort(([a], [b]) => b.length - a.length);
  const choices = pairs.map(([from]) => `(${escapePattern(from)})`).join("|");
  const whole = String.raw`(?:(?<![\w.~-])|(?<=(?:^|\s)-[A-Z]))(?:${choices})(?!\.*[\w@+~-])`;
  const pattern = RegExp(whole, WINDOWS ? "gi" : "g");
  return (text) => text.replace(pattern, (_path, ...groups) => pairs[groups.findIndex(Boolean)][1]);
}

/** The way from `folder` down to `path`, if that is the folder or lies in it. */
export function pathInside(folder: string, path: string): string | undefined {
  const way = paths.relative(folder, path);
  return way.split(paths.sep)[0] === ".." || isAbsolute(way) ? undefined : way;
}

/** How `path` spells the folder `root`, if it leads through it: by way of a link, say. */
export function spellingIn(path: string, root: string): string | undefined {
  if (!isAbsolute(path) || dirname(path) === path) return undefined;
  return realPath(path) === root ? paths.resolve(path) : spellingIn(dirname(path), root);
}

/** A relative link that stays inside `root` needs no change. One that leaves it still has to find its target. */
export function relocateLink(root: string, path: string, target: string, relocate: (text: string) => string): string {
  if (!isAbsolute(target) && join(dirname(path), target).split(paths.sep)[0] !== "..") return target;
  const absolute = isAbsolute(target) ? target : join(root, dirname(path), target);
  const places = [absolute, realPath(absolute) ?? absolute];
  return relocate(places.find((place) => relocate(place) !== place) ?? absolute);
}

export const isPointer = (path: Path): boolean => POINTERS.some((pattern) => pattern.test(path));

/** The content of a pointer file as the copy needs it, or undefined if it is right as it is or cannot be changed. */
export function relocatePointer(place: PathLike, relocate: (text: string) => string): string | Buffer | undefined {
  if (`${place}`.endsWith(".exe")) return attempt(() => relocateLauncher(readWhole(place), relocate));
  const text = attempt(() => new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(readWhole(place)));
  if (!text || text.includes("\0") || relocate(text) === text) return undefined;
  if (WINDOWS && `${place}`.endsWith(".pth")) return relocate(text).replace(/^[a-z]:.*[^\0-\x7f].*/gim, appendInAscii);
  // The kernel would end the interpreter's name at a space in the copy's path.
  const [line, interpreter = ""] = /^#!(\/\S+)/.exec(text) ?? [];
  const needsQuotes = line && relocate(interpreter).includes(" ");
  return relocate(needsQuotes ? `#!/usr/bin/env -S "${interpreter}"${text.slice(line.length)}` : text);
}

/** On Windows, pip makes each script a program that holds a line naming its Python, and then a zip file. */
function relocateLauncher(bytes: Buffer, relocate: (text: string) => string): Buffer | undefined {
  const text = bytes.toString("latin1");
  const [line, python] = /#!"?([a-z]:\\[^"\n]+?\.exe)"?(?=[ -~]*\s+PK)/i.exec(text) ?? [];
  const moved = python && Buffer.from(relocate(fromBytes(python))).toString("latin1");
  return line && moved !== python ? toBytes(text.replace(line, () => `#!"${moved}"`)) : undefined;
}

/** Python before 3.12 reads a .pth file in the code page of Windows, which only agrees with UTF-8 on ASCII. */
const appendInAscii = (folder: string): string =>
  `import sys; sys.path.append(${JSON.stringify(folder).replace(/[^ -~]/g, escapeCharacter)})`;

export function relocateVariables(env: Env, relocate: (text: string) => string): Env {
  const entries = Object.entries(env).map(([name, value]) => [
    name,
    HOME_VARIABLES.test(name) ? value : relocate(value),
  ]);
  return Object.fromEntries(entries);
}

/** With `folder` on PYTHONPATH, any Python that has the checkout installed as editable imports the copy instead. */
export function writeSiteCustomize(folder: string, relocations: Relocations): void {
  makeFolder(folder);
  writeWhole(
    join(folder, "sitecustomize.py"),
    `# coding: utf-8\nRELOCATIONS = ${JSON.stringify(relocations)}${SITE_CUSTOMIZE}`,
  );
}
