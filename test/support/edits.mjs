// Seeded random edits to a real checkout. The same seed makes the same edits to the same files, whoever plays it.
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { dirname, join } from "node:path";
import { seeded } from "./random.mjs";

/** Ignored before every run. */
export const PRIVATE = ["secret.env", "data/rows"];
export const IGNORE_PRIVATE = "*.env\ndata/\n";
/** Where a checkout may have a submodule or a nested repository. */
export const NESTED = "sub";
/** Not ignored before a run, but a worker may ignore them. */
export const LOGS = ["one.log", "two.log"];
// Few names, and some are the folders of others, so that edits collide and files swap with folders.
const NAMES = ["a", "a/b", "a/b/c", "a/d", "e.txt", "f g", "f g/[h]", "i/j.txt", "i/k", "ü.txt", ...LOGS];
const POSIX = process.platform !== "win32";

function editor(root, seed, env) {
  const random = seeded(seed);
  const git = (...args) => execFileSync("git", args, { cwd: root, env, stdio: "pipe" });
  const statOf = (name) => fs.lstatSync(join(root, name), { throwIfNoEntry: false });
  const foldersOf = (name) => [...name.matchAll(/\//g)].map(({ index }) => name.slice(0, index));
  const leaves = () => NAMES.filter((name) => foldersOf(name).every((up) => statOf(up)?.isDirectory()) && statOf(name));
  const existing = (test) => random.pick(leaves().filter((name) => test(statOf(name))));
  const ending = () => random.pick(["\n", "\n", "\r\n"]);

  function text() {
    const end = ending();
    const line = () => `line ${random.below(50)}${random.chance(0.05) ? ending() : end}`;
    return Array.from({ length: random.below(12) }, line).join("") + (random.chance(0.2) ? "unfinished" : "");
  }

  /** Clears the way for a new file, and gives its full path. */
  function vacant(name = random.pick(NAMES)) {
    const blocker = foldersOf(name).find((up) => !statOf(up)?.isDirectory());
    if (blocker && statOf(blocker)) fs.unlinkSync(join(root, blocker));
    if (statOf(name)?.isSymbolicLink()) fs.unlinkSync(join(root, name));
    fs.rmSync(join(root, name), { recursive: true, force: true });
    fs.mkdirSync(dirname(join(root, name)), { recursive: true });
    return join(root, name);
  }

  const toFile = (change) => () => {
    const name = existing((stat) => stat.isFile());
    if (name) change(join(root, name), name);
  };
  const rewrite = (change) =>
    toFile((path) => fs.writeFileSync(path, change(fs.readFileSync(path, "latin1")), "latin1"));

  const create = [
    () => fs.writeFileSync(vacant(), text()),
    () => fs.writeFileSync(vacant(), text()),
    () => fs.writeFileSync(vacant(), Buffer.from([0, 13, 10, random.below(256), random.below(256)])),
    () => POSIX && fs.symlinkSync(random.pick(["e.txt", "i", "..", "nowhere"]), vacant()),
  ];
  const change = [
    rewrite((content) => content + text()),
    rewrite((content) => content.replace("line", "LINE")),
    rewrite((content) => content.replace(/\r?\n/g, ending())),
    toFile((path) => POSIX && fs.chmodSync(path, random.pick([0o755, 0o700, 0o644, 0o600]))),
    toFile((path) => {
      fs.renameSync(path, join(root, "moving"));
      fs.renameSync(join(root, "moving"), vacant());
    }),
    () => {
      const name = existing((stat) => !stat.isDirectory());
      if (name) fs.unlinkSync(join(root, name));
    },
  ];
  const record = [
    () => git("add", "-A"),
    toFile((_, name) => git("--literal-pathspecs", "add", "-f", name)),
    toFile((_, name) => git("--literal-pathspecs", "rm", "-qrf", "--cached", "--ignore-unmatch", name)),
  ];
  const commit = () => git("commit", "-q", "--allow-empty", random.pick(["-m", "-am"]), "work");
  const ignore = (...choices) => fs.writeFileSync(join(root, ".gitignore"), random.pick(choices));
  const play = (count, edits) => {
    for (let step = 0; step < count; step++) random.pick(edits)();
  };
  return { random, create, change, record, commit, ignore, play };
}

export function editAsAuthor(root, seed, env) {
  const { random, create, change, play } = editor(root, seed, env);
  play(3 + random.below(8), create);
  play(2, change);
}

export function editAsUser(root, seed, env) {
  const { random, create, change, record, ignore, play } = editor(root, seed, env);
  play(random.below(8), [...create, ...change, ...record, () => ignore(`${IGNORE_PRIVATE}mine\n`)]);
}

export function editAsWorker(root, seed) {
  const { random, create, change, record, commit, ignore, play } = editor(root, seed, process.env);
  const reignore = () => ignore("", "*.log\n", `${IGNORE_PRIVATE}*.log\n`);
  play(1 + random.below(10), [...create, ...change, ...record, commit, commit, reignore]);
}

/** Edits to files alone, as a check makes them, or a person at any time. */
export function editFiles(root, seed) {
  const { random, create, change, play } = editor(root, seed, process.env);
  play(1 + random.below(3), [...create, ...change, ...change]);
}

/** Adds a line to the end of each text file that `chosen` names, which clashes with another's line there. */
export function appendToEach(root, chosen, line) {
  for (const [path, { content }] of Object.entries(chosen)) {
    if (content !== undefined && !content.includes("\0")) fs.appendFileSync(join(root, path), line);
  }
}

export function editPrivateFiles(root, seed) {
  const { pick } = seeded(seed);
  const edits = [() => {}, (path) => fs.appendFileSync(path, "edited\n"), (path) => fs.rmSync(path, { force: true })];
  for (const name of PRIVATE.filter((each) => fs.existsSync(join(root, each)))) pick(edits)(join(root, name));
}
