// Looks at a checkout without the bridge's help, for comparing what it holds before and after a call.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { pidIn, startBridge } from "./bridge.mjs";
import { makeRepo } from "./repo.mjs";

export const POSIX = { skip: process.platform === "win32" && "needs POSIX modes, links or names" };
export const LINUX = { skip: process.platform !== "linux" && "needs Linux" };

const GIT_VERSION = /[\d.]+/.exec(execFileSync("git", ["--version"]))[0];
export const sinceGit = (version) => ({
  skip: GIT_VERSION.localeCompare(version, "en", { numeric: true }) < 0 && `needs Git ${version}`,
});
export const REFTABLE = { init: ["--ref-format=reftable"] };

/** Every file and link outside `.git`, by path. Content is Latin-1, so that no byte is lost. */
export function filesIn(root, folder = "", found = {}) {
  for (const name of fs.readdirSync(join(root, folder))) {
    if (name === ".git") continue;
    const path = folder + name;
    const full = join(root, path);
    const stat = fs.lstatSync(full);
    if (stat.isDirectory()) filesIn(root, `${path}/`, found);
    else if (stat.isSymbolicLink()) found[path] = { link: fs.readlinkSync(full) };
    else found[path] = { content: fs.readFileSync(full, "latin1"), mode: stat.mode & 0o777 };
  }
  return found;
}

/** The branch, HEAD, refs and index. */
export function gitStateOf(repo) {
  const status = repo.git("--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno");
  return {
    head: status.match(/^# branch\.(oid|head) .*/gm),
    refs: repo.git("for-each-ref"),
    index: repo.git("ls-files", "--stage", "-t"),
  };
}

export const stateOf = (repo) => ({ files: filesIn(repo.path), ...gitStateOf(repo) });
export const headOf = (repo, revision = "HEAD") => repo.git("rev-parse", revision).trim();
export const modeOf = (repo, name) => fs.lstatSync(join(repo.path, name)).mode & 0o777;

/** A run's changed files, sorted, as in "added new.txt". */
export function listed(run) {
  assert.ok(run.changes, JSON.stringify(run));
  return run.changes.files.map(({ status, from, path }) => `${status} ${from ? `${from} -> ` : ""}${path}`).sort();
}

export function assertOk(result) {
  assert.equal(result.ok, true, JSON.stringify(result));
  return result;
}

/** Starts a server and has it finish one run well. `bridge` holds the server's options; a dirty tree is allowed. */
export async function finishedRun(t, repo, steps, { bridge: options, ...args } = {}) {
  const bridge = startBridge(t, options);
  const run = assertOk(await bridge.delegate(repo, steps, { allowDirty: true, waitMs: 120_000, ...args }));
  const onRun = (tool) => (extra) => bridge.call(tool, { runId: run.runId, ...extra });
  const followUp = (script, extra) =>
    bridge.call("delegate_task", { continueRunId: run.runId, task: JSON.stringify(script), ...extra });
  return { bridge, run, followUp, apply: onRun("apply_run"), undo: onRun("undo_run"), discard: onRun("discard_run") };
}

/** Resolves to a live Run once its worker has played `steps`. The worker then waits to be ended. */
export async function liveRun(bridge, repo, steps, args = {}) {
  const flag = join(fs.mkdtempSync(repo.beside("live-")), "pid");
  const run = assertOk(await bridge.delegate(repo, [...steps, { hang: flag }], { ...args, waitMs: 0 }));
  await pidIn(flag);
  return run;
}

/** A shell command, good for sh and cmd.exe, that runs `code` as CommonJS with `fs` in scope. */
export function nodeCommand(repo, name, code) {
  const script = repo.beside(`${name}.cjs`);
  fs.writeFileSync(script, `const fs = require("node:fs");\n${code}`);
  return `"${process.execPath}" "${script}"`.replaceAll("\\", "/");
}

/** Twenty numbered lines, with `edits` replacing some, for edits that are far enough apart to merge. */
export const lines = (edits = {}) => Array.from({ length: 20 }, (_, n) => `${edits[n] ?? `line ${n}`}\n`).join("");

/** Worker steps that commit everything. */
export const commitAll = (subject) => [
  { git: ["add", "-A"] },
  { git: ["commit", "-q", "--allow-empty", "-m", subject] },
];

/** Worker steps that make a repository with one commit inside the checkout. */
export const nestedRepository = (folder) => [
  { write: `${folder}/inner.txt` },
  { git: ["-C", folder, "init", "-q"] },
  { git: ["-C", folder, "add", "-A"] },
  { git: ["-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "inner"] },
];

/** A worker step that makes a sparse file one byte over the 100 MiB that a snapshot saves. */
export const TOO_LARGE = 100 * 2 ** 20 + 1;
export const largeFile = (name) => ({
  js: `import fs from "node:fs"; fs.appendFileSync("${name}", ""); fs.truncateSync("${name}", ${TOO_LARGE});`,
});

/** A checkout with every ordinary kind of uncommitted work. */
export function dirtyRepo(t) {
  const repo = makeRepo(t, { "edited.txt": "a\n", "staged.txt": "b\n", "gone.txt": "c\n", "clean.txt": "d\n" });
  repo.write("staged.txt", "only in the index\n");
  repo.git("add", "staged.txt");
  repo.write("staged.txt", "edited after staging\n");
  repo.write("edited.txt", "my edit\n");
  repo.write("notes/untracked.bin", Buffer.from([0, 255, 13, 10]));
  fs.rmSync(join(repo.path, "gone.txt"));
  return repo;
}

/** Worker steps that run Git, for commands with no spaces in an argument. */
export const git = (...commands) => commands.map((command) => ({ git: command.split(" ") }));

/** Options for a server whose configuration gives `repo` a `check` or a `setup`, each as code for `nodeCommand`. */
export function withScripts(repo, scripts) {
  const commands = Object.entries(scripts).map(([name, code]) => [name, nodeCommand(repo, name, code)]);
  return { config: { workspaces: { [repo.path]: Object.fromEntries(commands) } } };
}

export const writes = (name, content) => `fs.writeFileSync("${name}", ${JSON.stringify(content)});`;

export const ignore = (name) => ({ write: ".gitignore", content: `${name}\n` });

export const STORAGES = [
  ["files", {}, {}],
  ["a reftable", REFTABLE, sinceGit("2.45")],
];

/** On the branch `work`, which clashes with `side` in base.txt. */
export function withClash(t, options) {
  const repo = makeRepo(t, { "base.txt": "base\n", "other.txt": "other\n" }, options);
  for (const branch of ["side", "work"]) {
    repo.git("checkout", "-q", "-b", branch, "main");
    repo.write("base.txt", `${branch}\n`);
    repo.commit();
  }
  return repo;
}

export const isolatedRun = (t, repo, steps, args) =>
  finishedRun(t, repo, steps, { isolate: true, allowDirty: false, ...args });
