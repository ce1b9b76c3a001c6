// What a worker is told before its task: where it works, which commands it may run, and the diff.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { AGENT, ROOT, startBridge } from "../support/bridge.mjs";
import { assertFailure, contents, makeRecorder, needs, storedRuns } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const MODES = { edit: { description: "Edits." }, "read-only": { description: "Reads." } };
const REVIEW = { mode: "read-only" };

/** `told(args)` runs a backend that asks for a brief, and gives the whole of what it was told. */
function briefed(t, repo, { entry, workspace = {}, env } = {}) {
  const recorder = makeRecorder(t, { brief: true, modes: MODES, ...entry });
  const config = { backends: { recorder: recorder.backend, agent: AGENT }, workspaces: { [repo.path]: workspace } };
  const bridge = startBridge(t, { config, env });
  const delegate = (args) =>
    bridge.call("delegate_task", { backend: "recorder", task: "Do it.", workspacePath: repo.path, ...args });
  async function told(args) {
    const run = await delegate(args);
    assert.equal(run.ok, true, run.error);
    return recorder.seen().stdin || recorder.seen().args.at(-1);
  }
  return { bridge, delegate, told };
}

const addedLines = (text) => text.match(/(?<=^\+)[^+].*/gm)?.sort() ?? [];

test("every bundled backend asks for a brief", () => {
  const { backends } = JSON.parse(fs.readFileSync(join(ROOT, "backends.json"), "utf8"));

  assert.deepEqual(
    Object.keys(backends).filter((name) => !backends[name].brief),
    [],
  );
});

test("the brief names the folder, the check and the allowed commands, and the task comes last", async (t) => {
  const repo = makeRepo(t);
  const { bridge, told } = briefed(t, repo, { workspace: { check: "git status", allow: ["npx vitest *"] } });
  fs.writeFileSync(join(bridge.home.state, "always.jsonl"), JSON.stringify({ repository: repo.path, command: "make" }));

  const [inPlace, isolated] = [await told({ check: true }), await told({ isolate: true })];

  assert.ok(inPlace.startsWith(`You work in ${repo.path}.`));
  assert.match(
    inPlace,
    /checked with: git status\n.*\n {2}git status\n {2}npx vitest \*\n {2}make\n.*\n\nTask:\nDo it\.$/s,
  );
  assert.ok(isolated.includes("private copy") && isolated.includes(bridge.home.state) && !isolated.includes(repo.path));
  assert.doesNotMatch(inPlace, /diff/);
});

test("an entry of the user's own gets only its task, and a diff only if it holds a conversation", async (t) => {
  const repo = makeRepo(t);
  repo.write("base.txt", "edited\n");
  const { delegate, told } = briefed(t, repo, { entry: { brief: undefined } });

  assert.equal(await told(REVIEW), "Do it.");
  assertFailure(await delegate({ ...REVIEW, diffBase: "main" }), "unsupported", '"brief": true');
  assert.equal((await delegate({ ...REVIEW, backend: "agent" })).answer, "Heard: Do it.");
  assert.match((await delegate({ ...REVIEW, backend: "agent", diffBase: "main" })).answer, /^\+edited$/m);
});

test("a review sees all that is uncommitted, nothing ignored, and leaves the repository untouched", async (t) => {
  const repo = makeRepo(t, { "a.txt": "a\n", "b.txt": "b\n", "gone.txt": "gone\n", ".gitignore": ".env\n" });
  repo.write("a.txt", "staged\n");
  repo.git("add", "a.txt");
  for (const [name, text] of Object.entries({ "b.txt": "unstaged", "new/ü.txt": "untracked", ".env": "ignored" })) {
    repo.write(name, `${text}\n`);
  }
  repo.write("key.txt", "a-secret-value\n");
  fs.rmSync(join(repo.path, "gone.txt"));
  const before = contents(repo.path);

  const text = await briefed(t, repo, { env: { MY_TOKEN: "a-secret-value" } }).told(REVIEW);

  assert.deepEqual(addedLines(text), ["[masked]", "staged", "unstaged", "untracked"]);
  assert.ok(text.includes("\n-gone\n") && text.includes("b/new/ü.txt") && !text.includes(".env"));
  assert.deepEqual(contents(repo.path), before);
});

test("diffBase shows a branch from where it left the base, in place, in a copy and from another start", async (t) => {
  const repo = makeRepo(t);
  repo.git("checkout", "-qb", "topic");
  repo.write("topic.txt", "committed\n");
  repo.commit();
  repo.git("checkout", "-q", "main");
  repo.write("base.txt", "later on main\n");
  repo.commit();
  repo.git("checkout", "-q", "topic");
  const { told } = briefed(t, repo);
  assert.match(await told(REVIEW), /No file has changed since HEAD/);
  repo.write("new.txt", "untracked\n");

  for (const args of [REVIEW, { allowDirty: true }, { isolate: true }]) {
    const text = await told({ ...args, diffBase: "main" });
    assert.deepEqual([addedLines(text), text.includes("later on main")], [["committed", "untracked"], false]);
  }
  assert.deepEqual(addedLines(await told({ isolate: true, base: "main", diffBase: "topic" })), ["later on main"]);
});

test("a repository with no commit, and a submodule, have their diffs too", async (t) => {
  const [unborn, outer] = [makeRepo(t, null), makeRepo(t)];
  unborn.write("first.txt", "first\n");
  outer.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", makeRepo(t).path, "inner");
  outer.commit();
  outer.write("inner/base.txt", "inside\n");

  assert.deepEqual(addedLines(await briefed(t, unborn).told({ ...REVIEW, diffBase: "HEAD" })), ["first"]);
  assert.match(await briefed(t, outer).told(REVIEW), /\+\+\+ b\/inner\/base\.txt\n.*\n-base\n\+inside\n/);
});

test("a revision that is unknown, unrelated or an option is refused before anything starts", async (t) => {
  const repo = makeRepo(t);
  const unrelated = repo.git("commit-tree", "-m", "alone", "HEAD^{tree}").trim();
  const { bridge, delegate } = briefed(t, repo);

  for (const diffBase of ["mian", unrelated, "--octopus", "main..HEAD"]) {
    assertFailure(await delegate({ ...REVIEW, diffBase }), "invalid_argument", "diffBase", diffBase);
  }
  assert.deepEqual(storedRuns(bridge.home), []);
});

test("a diff that Git cannot make fails a run that asked for it", async (t) => {
  const repo = makeRepo(t);
  const blob = repo.git("rev-parse", "HEAD:base.txt").trim();
  repo.write("base.txt", "edited\n");
  repo.commit();
  const { delegate } = briefed(t, repo);
  fs.rmSync(join(repo.path, ".git", "objects", blob.slice(0, 2), blob.slice(2)));

  assertFailure(await delegate({ ...REVIEW, diffBase: "HEAD~" }), "git_failed", "could not be shown the diff");
});

test("taking the diff runs none of the repository's commands", needs("a POSIX shell"), async (t) => {
  const repo = makeRepo(t, { "a.txt": "a\n", ".gitattributes": "* diff=own filter=own\n" });
  repo.write("a.txt", "edited\n");
  repo.write("new.txt", "untracked\n");
  for (const key of ["diff.external", "diff.own.command", "diff.own.textconv", "filter.own.clean", "core.fsmonitor"]) {
    repo.git("config", key, `touch ${repo.beside("ran")}; cat`);
  }

  assert.deepEqual(addedLines(await briefed(t, repo).told(REVIEW)), ["edited", "untracked"]);
  assert.equal(fs.existsSync(repo.beside("ran")), false);
});

test("a diff that is too long keeps the small files whole, and names what it cut", async (t) => {
  const repo = makeRepo(t);
  repo.write("a-lock.json", "a long line of a lock file\n".repeat(30_000));
  repo.write("data.csv", "1,2,3\n".repeat(300_000));
  repo.write("logo.png", Buffer.from("\0\x01".repeat(9000)));
  repo.write("z.js", "the change that matters\n");

  const text = await briefed(t, repo).told(REVIEW);

  assert.ok(text.length > 50_000 && text.length < 101_000 && text.includes("+the change that matters\n"));
  assert.match(text, /logo\.png\n.*\n.*\nA binary file changed\.\n/);
  assert.match(text, /Cut or left out.*: a-lock\.json.*\.\n\nTask:\nDo it\.$/);
});

test("for a backend that takes its task as an argument, the diff gives way to the task", async (t) => {
  const repo = makeRepo(t);
  for (let count = 0; count < 300; count++) repo.write(`file-${count}.txt`, '語"\n'.repeat(500));
  const { told } = briefed(t, repo, { entry: { buildArgs: ["<task>"] } });
  const [long, longest] = process.platform === "win32" ? [20_000, 30_000] : [100_000, 127_990];

  assert.match(await told({ ...REVIEW, task: "x".repeat(long) }), /<diff>.*Cut or left out.* and \d+ more\./s);
  assert.equal(await told({ ...REVIEW, task: "x".repeat(longest) }), "x".repeat(longest));
});

test("in a copy, the brief's commands name the copy", async (t) => {
  const repo = makeRepo(t);
  const { told } = briefed(t, repo, { workspace: { check: `cd ${repo.path}`, allow: [`ls ${repo.path}`] } });

  const text = await told({ isolate: true, check: true });

  assert.deepEqual([text.match(/^ {2}(cd|ls) .*copies/gm).length, text.includes(repo.path)], [2, false]);
});
