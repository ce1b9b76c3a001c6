// Undo and apply reach what `git status` does not show: ignored files, folders, submodules and nested repositories.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { assertOk, filesIn, finishedRun, isolatedRun, lines, modeOf, POSIX, stateOf } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const COMMIT = "-c user.name=test -c user.email=test@example.invalid commit -q";
const chmod = (repo, name, mode) => fs.chmodSync(join(repo.path, name), mode);

/** Has a shell worker run `line` in place. Undo must give back all that `observe` saw before, and apply all after. */
async function assertRoundTrip(t, repo, line, observe = stateOf) {
  const before = observe(repo);
  const { apply, undo } = await finishedRun(t, repo, line);
  const after = observe(repo);
  assert.notDeepEqual(after, before);
  for (const [call, state] of [
    [undo, before],
    [undo, before],
    [apply, after],
    [undo, before],
  ]) {
    assertOk(await call());
    assert.deepEqual(observe(repo), state);
  }
}

function withIgnored(t) {
  const repo = makeRepo(t, { ".gitignore": ".env\ndata/\n", ".env.example": "PORT=\n" });
  repo.write(".env", "PORT=1\n");
  repo.write("data/dev.sqlite", "\0rows");
  chmod(repo, ".env", 0o600);
  return repo;
}

for (const line of [
  "cp .env.example .env; rm data/dev.sqlite",
  "cp .env .env.backup; rm .env",
  "git clean -fdxq",
  "sed -i.bak s/1/2/ .env; mv data seen",
  "mv .env .env.example",
  "echo new > data/schema.sql; git add -f data/schema.sql",
]) {
  test(`undo restores ignored files after ${line}`, POSIX, (t) => assertRoundTrip(t, withIgnored(t), line));
}

test("undo of a folder restores the ignored files in it too", POSIX, async (t) => {
  const repo = withIgnored(t);
  const before = stateOf(repo);
  const { undo } = await finishedRun(t, repo, "echo worker | tee .env .env.example");

  assert.equal(assertOk(await undo({ paths: ["."] })).state, "undone");

  assert.deepEqual(stateOf(repo), before);
});

test("an ignored file that changed again stays, blocks nothing, and its earlier copy is rescued", POSIX, async (t) => {
  const repo = withIgnored(t);
  const { bridge, run, undo } = await finishedRun(t, repo, "echo worker > .env; rm -r data; echo > new.txt");
  repo.write(".env", "later\n");

  const { files, warnings, state } = assertOk(await undo());

  assert.deepEqual([state, files, repo.read(".env")], ["undone", ["data/dev.sqlite", "new.txt"], "later\n"]);
  assert.match(warnings.join(), /rescued: \.env\./);
  assert.equal(fs.readFileSync(join(bridge.home.state, "runs", run.runId, "rescued", ".env"), "utf8"), "PORT=1\n");
});

test("a file in place of an ignored folder does not block undo", POSIX, async (t) => {
  const repo = withIgnored(t);
  const { undo } = await finishedRun(t, repo, "rm -r data; echo > new.txt");
  repo.write("data", "later\n");

  assert.match(assertOk(await undo()).warnings.join(), /rescued: data\/dev\.sqlite\./);
  assert.deepEqual([repo.read("data"), repo.has("new.txt")], ["later\n", false]);
});

test("apply writes a copy's ignored file only when paths names it", POSIX, async (t) => {
  const repo = withIgnored(t);
  const before = stateOf(repo);
  const line = "echo worker > .env; mkdir app; echo inner > app/.env; echo > app/new.txt; echo > data/more";
  const { apply, undo } = await isolatedRun(t, repo, line);

  assert.deepEqual(assertOk(await apply({ paths: ["app"] })).files, ["app/new.txt"]);
  assert.match(assertOk(await apply()).warnings.join(), /paths.*\.env/);
  assert.equal(repo.read(".env"), "PORT=1\n");
  assert.deepEqual(assertOk(await apply({ paths: [".env", "data"] })).files, [".env", "data/more"]);
  assert.equal(repo.read(".env"), "worker\n");

  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("apply names the ignored files that it exposes", POSIX, async (t) => {
  const repo = makeRepo(t, { "app/.gitignore": ".env\n", "app/main.js": lines() });
  const { apply } = await isolatedRun(t, repo, "git mv app web");
  repo.write("app/.env", "PORT=1\n");

  assert.match(assertOk(await apply()).warnings.join(), /no longer ignored.*: app\/\.env\./);
});

test("a private folder and an empty one come back as they were", POSIX, async (t) => {
  const repo = makeRepo(t, { "priv/deep/key": "k\n" });
  chmod(repo, "priv", 0o700);
  fs.mkdirSync(join(repo.path, "empty"));
  const folders = () => ["priv", "empty", "made"].map((name) => repo.has(name) && modeOf(repo, name));

  await assertRoundTrip(t, repo, "rm -r priv; touch empty/x; mkdir -m 750 made; touch made/x", folders);
});

test("an isolated run keeps files and folders private, and its undo leaves an empty folder", POSIX, async (t) => {
  const repo = makeRepo(t, { key: lines(), "priv/a": "a\n" });
  chmod(repo, "key", 0o600);
  chmod(repo, "priv", 0o700);
  const { apply, undo } = await isolatedRun(t, repo, "mv key key2; mv priv priv2; mkdir empty; touch empty/x");
  fs.mkdirSync(join(repo.path, "empty"));

  assertOk(await apply());
  assert.deepEqual([modeOf(repo, "key2"), modeOf(repo, "priv2"), repo.has("priv")], [0o600, 0o700, false]);
  assertOk(await undo());
  assert.deepEqual([modeOf(repo, "key"), modeOf(repo, "priv"), repo.has("empty")], [0o600, 0o700, true]);
});

const NESTINGS = {
  submodule(repo, inner) {
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", inner.path, "sub");
    repo.commit();
  },
  "gitlink with no .gitmodules"(repo, inner) {
    repo.git("clone", "-q", inner.path, "sub");
    repo.commit();
  },
  "nested repository": (repo, inner) => repo.git("clone", "-q", inner.path, "sub"),
};

function withNested(t, kind) {
  const repo = makeRepo(t);
  NESTINGS[kind](repo, makeRepo(t, { "a.txt": "a\n", "b.txt": "b\n" }));
  repo.write("sub/a.txt", "staged\n");
  repo.git("-C", "sub", "add", "a.txt");
  repo.write("sub/a.txt", "mine\n");
  repo.write("sub/notes.txt", "mine\n");
  return repo;
}

const withInner = (repo) => [
  stateOf(repo),
  repo.has("sub/.git") && repo.git("-C", "sub", "status", "--porcelain=v2", "--branch"),
];

for (const kind of Object.keys(NESTINGS)) {
  for (const line of [
    "echo x > sub/a.txt; rm sub/b.txt sub/notes.txt",
    `cd sub; echo x > b.txt; git add -A; git ${COMMIT} -m inner; cd ..; git add -A; git commit -qm outer`,
  ]) {
    test(`in a ${kind}, files, HEAD and the index go back and forth after ${line}`, POSIX, (t) =>
      assertRoundTrip(t, withNested(t, kind), line, withInner),
    );
  }

  test(`an isolated run's edits in a ${kind} are applied and undone`, POSIX, async (t) => {
    const repo = withNested(t, kind);
    const before = withInner(repo);
    const { run, apply, undo } = await isolatedRun(t, repo, "echo x >> sub/a.txt; rm sub/b.txt");
    const after = filesIn(run.isolatedPath);

    assertOk(await apply());
    assert.deepEqual(filesIn(repo.path), after);
    assertOk(await undo());
    assert.deepEqual(withInner(repo), before);
  });
}

for (const line of ["rm -rf sub", "git rm -qf sub", "git mv sub moved", "git submodule -q deinit -f sub"]) {
  test(`a submodule comes back with its uncommitted work after ${line}`, POSIX, (t) =>
    assertRoundTrip(t, withNested(t, "submodule"), line, withInner),
  );
}

test("a repository that the worker replaced with a new one comes back", POSIX, (t) =>
  assertRoundTrip(t, withNested(t, "nested repository"), "rm -rf sub; git init -q sub; echo > sub/c", withInner),
);

test("a repository that the worker made stays if the user has committed in it since", POSIX, async (t) => {
  const repo = makeRepo(t);
  const { undo } = await finishedRun(t, repo, "git init -q sub; echo > sub/a");
  repo.git("-C", "sub", ...COMMIT.split(" "), "--allow-empty", "-m", "mine");

  assert.match(assertOk(await undo()).warnings.join(), /Only files changed in sub/);
  assert.match(repo.git("-C", "sub", "log", "--format=%s"), /^mine/);
});

test("a repository that the worker made goes with undo, and comes back with apply", POSIX, (t) =>
  assertRoundTrip(t, makeRepo(t), `git init -q sub; cd sub; echo > a; git add a; git ${COMMIT} -m inner`, withInner),
);

test("a pull in a sparse partial clone is undone, applied again and made a branch", POSIX, async (t) => {
  const config = { "uploadpack.allowFilter": "true", "uploadpack.allowAnySHA1InWant": "true" };
  const origin = makeRepo(t, { "a.txt": "a\n", "out/b.txt": "b\n" }, { config });
  const repo = makeRepo(t, null);
  fs.rmSync(join(repo.path, ".git"), { recursive: true });
  repo.git("clone", "-q", "--filter=blob:none", "--sparse", pathToFileURL(origin.path).href, ".");
  for (const name of ["out/b.txt", "out/new.txt", "top.txt"]) origin.write(name, "upstream\n");
  origin.commit();

  await assertRoundTrip(t, repo, "git pull -q; echo y >> a.txt", () => ({ ...stateOf(repo), refs: undefined }));

  for (const [key, value] of Object.entries({ name: "test", email: "test@example.invalid" }))
    repo.git("config", `user.${key}`, value);
  const { apply } = await finishedRun(t, repo, "git pull -q; echo y >> a.txt");
  assertOk(await apply({ branch: "topic" }));
  assert.equal(repo.git("diff", "--name-only", "origin/main", "topic"), "a.txt\n");
});

test("undo does not take away a repository of the user's that the worker moved into sight", POSIX, async (t) => {
  const repo = withIgnored(t);
  for (const folder of ["data", "../outside"]) repo.git("init", "-q", folder);
  const { undo } = await finishedRun(t, repo, "mv data one; mv ../outside two");

  assertOk(await undo());

  assert.ok(["one/.git", "two/.git", "data/dev.sqlite"].every(repo.has));
});
