// Ignored files are saved within a budget, named when they change, and never shown.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { assertOk, filesIn, finishedRun, listed, POSIX, withScripts, writes } from "../support/checkout.mjs";
import { contents } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

function withSettings(t, patterns = "") {
  const repo = makeRepo(t, { ".gitignore": `.env\ndata/\n${patterns}`, ".env.example": "NAME=\n" });
  repo.write(".env", "NAME=only mine\n");
  repo.write("data/dev.sqlite", Buffer.from([0, 1, 255]));
  return repo;
}

function writeMany(repo, count, nameOf) {
  for (let number = 0; number < count; number++) repo.write(nameOf(number), "");
}

function writeSparse(repo, name, mebibytes) {
  repo.write(name, "");
  fs.truncateSync(join(repo.path, name), mebibytes * 2 ** 20);
}

const DESTROY = [{ write: ".env", content: "NAME=theirs\n" }, { remove: "data/dev.sqlite" }];

test("overwritten and removed ignored files are named but not shown, and undo restores them", async (t) => {
  const repo = withSettings(t);
  const before = filesIn(repo.path);

  const { bridge, run, undo } = await finishedRun(t, repo, DESTROY, { allowDirty: false });

  assert.deepEqual([run.status, listed(run), run.changes.ignored], ["succeeded", [], [".env", "data/dev.sqlite"]]);
  assert.match(run.warnings.join(), /\.env, data\/dev\.sqlite/);
  assert.equal(await bridge.read(run.runId, "patch"), "");
  assert.doesNotMatch(JSON.stringify(bridge.messages), /only mine/);
  assertOk(await undo());
  assert.deepEqual(filesIn(repo.path), before);
});

test("undo brings back an ignored file that the worker copied before overwriting it", POSIX, async (t) => {
  const repo = withSettings(t);
  const before = filesIn(repo.path);
  const { undo } = await finishedRun(t, repo, "cp .env .env.backup; cp .env.example .env");

  assertOk(await undo());

  assert.deepEqual(filesIn(repo.path), before);
});

test("an ignored file that is rewritten as it was, or is new, is no change in place", async (t) => {
  const steps = [{ write: ".env", content: "NAME=only mine\n" }, { write: "data/new.csv" }];

  const { run } = await finishedRun(t, withSettings(t), steps);

  assert.deepEqual([run.status, run.changes.ignored, run.warnings], ["no_changes", [], []]);
});

test("an ignored file that is un-ignored and edited is named, and stays out of the patch", async (t) => {
  const { run } = await finishedRun(t, withSettings(t), [{ remove: ".gitignore" }, { append: ".env" }]);

  assert.deepEqual([listed(run), run.changes.ignored], [["deleted .gitignore"], [".env"]]);
});

test("no crowd of other ignored files keeps the small ones from being saved", async (t) => {
  const repo = withSettings(t, "node_modules/\nmedia/\n*.log\n");
  writeMany(repo, 2100, (number) => `${number}.log`);
  writeMany(repo, 2100, (number) => `media/${number}`);
  writeSparse(repo, "data/huge.bin", 10_000);
  repo.write("node_modules/left-pad/index.js", "installed\n");
  const { run, undo } = await finishedRun(t, repo, [...DESTROY, { write: "node_modules/left-pad/index.js" }]);

  assertOk(await undo());

  assert.deepEqual(run.changes.ignored, [".env", "data/dev.sqlite"]);
  assert.deepEqual([repo.read(".env"), repo.has("data/dev.sqlite")], ["NAME=only mine\n", true]);
});

test("caches are known by name or by their marks, and are neither saved nor named", async (t) => {
  const repo = withSettings(t, "__pycache__/\ntarget/\n");
  const caches = ["src/__pycache__/a.pyc", "target/debug/app", "my-env/lib/module.py"];
  for (const name of [...caches, "target/CACHEDIR.TAG", "my-env/pyvenv.cfg"]) repo.write(name, "cached\n");
  repo.write("my-env/.gitignore", "*\n");

  const steps = caches.map((write) => ({ write }));
  const { run } = await finishedRun(t, repo, steps);

  assert.deepEqual([run.status, run.changes.ignored], ["no_changes", []]);
});

test("what is past the budget is still named when it goes, as something that cannot be restored", async (t) => {
  const repo = withSettings(t, "*.iso\nmedia/\n");
  for (const name of ["media/a", "media/b"]) writeSparse(repo, name, 40);
  writeSparse(repo, "disk.iso", 65);

  const { run } = await finishedRun(t, repo, [{ remove: "media" }, { write: "disk.iso" }]);

  assert.deepEqual([run.status, run.changes.ignored], ["succeeded", ["disk.iso", "media"]]);
  assert.match(run.warnings.join(), /cannot restore.*disk\.iso, media\.$/);
});

test("a finished run keeps no copy of the ignored files that did not change", async (t) => {
  const { bridge } = await finishedRun(t, withSettings(t), [{ write: "new.txt" }]);

  for (const [name, bytes] of Object.entries(contents(bridge.home.state)))
    assert.ok(!bytes.includes("only mine"), name);
});

test("an ignored file that only the check overwrote is restored, and is no change of the worker's", async (t) => {
  const repo = withSettings(t);
  const bridge = withScripts(repo, { check: writes(".env", "NAME=test\n") });
  const { run, undo } = await finishedRun(t, repo, [], { bridge, check: true });

  assertOk(await undo());

  assert.deepEqual([run.status, run.changes.ignored, repo.read(".env")], ["no_changes", [".env"], "NAME=only mine\n"]);
});

test("in a copy, the ignored files that the worker made or changed are named, but no cache is", async (t) => {
  const repo = withSettings(t, "node_modules/\nmedia/\n");
  for (const name of ["media/a", "media/b"]) writeSparse(repo, name, 40);
  const steps = [{ append: ".env" }, { write: "data/new.csv" }, { write: "media/c" }, { write: "node_modules/a/b.js" }];

  const { run } = await finishedRun(t, repo, steps, { isolate: true });

  assert.deepEqual([run.status, listed(run)], ["succeeded", []]);
  assert.deepEqual(run.changes.ignored, [".env", "data/new.csv", "media/c"]);
});

test("undo takes back the ignored files that moved along with their folder", async (t) => {
  const repo = makeRepo(t, { "app/.gitignore": ".env\ndata/\n" });
  for (const name of ["app/.env", "app/data/dev.sqlite"]) repo.write(name, "mine\n");
  const before = filesIn(repo.path);
  const { run, undo } = await finishedRun(t, repo, [{ git: ["mv", "app", "web"] }]);

  assertOk(await undo());

  assert.deepEqual([run.changes.ignored, filesIn(repo.path)], [["app/.env", "app/data/dev.sqlite"], before]);
});

test("an ignored file that is moved aside for a new one stays out of the patch", async (t) => {
  const { run } = await finishedRun(t, withSettings(t), [{ rename: ".env", to: "old.txt" }, { write: ".env" }]);

  assert.deepEqual([listed(run), run.changes.ignored], [[], [".env"]]);
});

test("a tracked file that an isolated worker untracks, ignores and edits is an ordinary change", async (t) => {
  const steps = "git rm -q --cached base.txt; echo base.txt > .gitignore; git commit -qm out; echo more >> base.txt";

  const { run } = await finishedRun(t, makeRepo(t), steps, { isolate: true });

  assert.deepEqual([listed(run), run.changes.ignored], [["added .gitignore", "modified base.txt"], []]);
});

test("a new file that the worker un-ignores in a saved folder is in the patch, and the old ones are not", async (t) => {
  const steps = [{ write: ".gitignore", content: ".env\n" }, { write: "data/schema.sql" }];

  const { run } = await finishedRun(t, withSettings(t), steps, { isolate: true });

  assert.deepEqual(listed(run), ["added data/schema.sql", "modified .gitignore"]);
});

test("the history of an ignored repository that the worker removed is named as lost", async (t) => {
  const repo = withSettings(t);
  repo.git("init", "-q", "data");

  const { run, undo } = await finishedRun(t, repo, [{ remove: "data" }]);

  for (const { warnings } of [run, assertOk(await undo())])
    assert.match(warnings.join("\n"), /annot restore.*data\/\.git/);
  assert.ok(repo.has("data/dev.sqlite"));
});

test("a tracked file that is moved into an ignored folder by Git is a rename", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "data/\n", "seed.sql": "rows\n" });
  repo.write("data/db", "mine\n");

  const { run } = await finishedRun(t, repo, [{ git: ["mv", "seed.sql", "data"] }]);

  assert.deepEqual([listed(run), run.warnings], [["renamed seed.sql -> data/seed.sql"], []]);
});

test("a folder named vendor inside an ignored folder is saved with it", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "notes/\n" });
  repo.write("notes/vendor/terms.md", "mine\n");
  const { undo } = await finishedRun(t, repo, [{ remove: "notes" }]);

  assertOk(await undo());

  assert.equal(repo.read("notes/vendor/terms.md"), "mine\n");
});
