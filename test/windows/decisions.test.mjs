// Ignored files, submodules and the ways to apply a part, where lines end in CRLF and files can be read-only.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { SCRIPTED } from "../support/bridge.mjs";
import { assertOk, commitAll, filesIn, finishedRun, lines, listed, stateOf } from "../support/checkout.mjs";
import { makeRecorder } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const crlf = (text) => text.replaceAll("\n", "\r\n");
const AUTOCRLF = { config: { "core.autocrlf": "true" } };

/** As `git submodule add` leaves it, which is a shell script that the rig's Git cannot run. */
function addSubmodule(repo, folder) {
  fs.mkdirSync(join(repo.path, ".git", "modules"));
  repo.git("init", "-q", "--separate-git-dir", join(repo.path, ".git", "modules", "lib"), folder);
  fs.unlinkSync(join(repo.path, folder, ".git"));
  repo.write(`${folder}/.git`, "gitdir: ../.git/modules/lib\n");
  repo.write(`${folder}/inner.txt`, "inner\n");
  repo.git("-C", folder, "add", "-A");
  repo.git("-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "inner");
  repo.write(".gitmodules", `[submodule "lib"]\npath = ${folder}\nurl = ../lib\n`);
  repo.commit("add a submodule");
  repo.write(`${folder}/inner.txt`, "my edit\r\n");
}

test("ignored files that are overwritten or removed are named, and undo restores them", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\n数据/\n" });
  repo.write(".env", "PORT=1\r\n");
  repo.write("数据/dev.sqlite", "rows");
  fs.chmodSync(join(repo.path, "数据/dev.sqlite"), 0o444);
  const before = stateOf(repo);

  const { run, undo } = await finishedRun(t, repo, [{ write: ".env" }, { remove: "数据" }]);

  assert.deepEqual(run.changes.ignored, [".env", "数据/dev.sqlite"]);
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("uncommitted work in a submodule is in the patch, and undo restores it", async (t) => {
  const repo = makeRepo(t);
  addSubmodule(repo, "库");
  const before = stateOf(repo);

  const { run, undo } = await finishedRun(t, repo, [{ write: "库/inner.txt" }, { write: "库/new.txt" }]);

  assert.deepEqual(listed(run), ["added 库/new.txt", "modified 库/inner.txt"]);
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("a copy has the submodule, and an edit in it is applied", async (t) => {
  const repo = makeRepo(t);
  addSubmodule(repo, "库");

  const { run, apply } = await finishedRun(t, repo, [{ append: "库/inner.txt", content: "more\r\n" }], {
    isolate: true,
  });

  assert.deepEqual([listed(run), run.warnings], [["modified 库/inner.txt"], []]);
  assertOk(await apply());
  assert.equal(repo.read("库/inner.txt"), "my edit\r\nmore\r\n");
});

test("paths bring in and take out a part, written with either slash", async (t) => {
  const repo = makeRepo(t);
  const steps = ["src/新/a.txt", "src/b.txt", "c.txt"].map((write) => ({ write }));
  const { apply, undo } = await finishedRun(t, repo, steps, { isolate: true });

  assert.equal(assertOk(await apply({ paths: ["src/新", ".\\src\\b.txt"] })).state, "partial");
  assertOk(await undo({ paths: ["src\\新\\"] }));

  assert.deepEqual(Object.keys(filesIn(repo.path)), ["base.txt", "src/b.txt"]);
});

test("markers keep a file's CRLF, and undo takes them out", async (t) => {
  const repo = makeRepo(t, { "a.txt": crlf(lines()) }, AUTOCRLF);
  const steps = [{ write: "a.txt", content: crlf(lines({ 3: "theirs" })) }];
  const { apply, undo } = await finishedRun(t, repo, steps, { isolate: true });
  repo.write("a.txt", crlf(lines({ 3: "mine" })));
  const before = stateOf(repo);

  assert.deepEqual(assertOk(await apply({ markers: true })).conflicts, ["a.txt"]);

  assert.match(repo.read("a.txt"), /^<{7}.*\r\nmine\r\n={7}\r\ntheirs\r\n>{7}.*\r\n/m);
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("a branch has the worker's commit and the rest, with the line ends that Git would commit", async (t) => {
  const repo = makeRepo(t, { "a.txt": "a\r\n" }, AUTOCRLF);
  const steps = [{ write: "新.txt" }, ...commitAll("first"), { append: "a.txt", content: "b\r\n" }];
  const { apply } = await finishedRun(t, repo, steps, { isolate: true });
  const before = filesIn(repo.path);

  assertOk(await apply({ branch: "review/one" }));

  assert.equal(repo.git("show", "review/one:a.txt"), "a\nb\n");
  assert.equal(repo.git("log", "-1", "--format=%s", "review/one~"), "first\n");
  assert.deepEqual(filesIn(repo.path), before);
});

test("a run with a commit and a staged file is undone and applied twice", async (t) => {
  const repo = makeRepo(t);
  const steps = [{ write: "a.txt" }, ...commitAll("first"), { write: "b.txt" }, { git: ["add", "b.txt"] }];
  const { undo, apply } = await finishedRun(t, repo, steps);
  const after = stateOf(repo);

  for (const decide of [undo, apply, undo, apply]) assertOk(await decide());

  assert.deepEqual(stateOf(repo), after);
});

test("a read-only worker's brief shows the diff", async (t) => {
  const repo = makeRepo(t);
  repo.write("新.txt", "my notes\r\n");
  const { backend, seen } = makeRecorder(t, { brief: true, modes: SCRIPTED.modes });

  await finishedRun(t, repo, [], {
    bridge: { config: { backends: { backend } } },
    backend: "backend",
    mode: "read-only",
  });

  assert.match(seen().stdin, /^\+my notes/m);
});
