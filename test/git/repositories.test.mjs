// Evidence holds in every kind of repository, under any Git settings and for any file name.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome } from "../support/bridge.mjs";
import {
  assertOk,
  filesIn,
  finishedRun,
  LINUX,
  lines,
  listed,
  nodeCommand,
  POSIX,
  REFTABLE,
  sinceGit,
  stateOf,
} from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const FILES = { "base.txt": lines(), "in/a.txt": "a\n", "out/b.txt": "b\n" };
const prepared =
  (...commands) =>
  (t) => {
    const repo = makeRepo(t, FILES);
    for (const command of commands) repo.git(...command.split(" "));
    return repo;
  };
const sparse = prepared("sparse-checkout init --cone", "sparse-checkout set in");
const USER_SETTINGS = {
  "color.ui": "always",
  "diff.noprefix": "true",
  "diff.mnemonicPrefix": "true",
  "diff.context": "0",
  "diff.renames": "copies",
  "diff.suppressBlankEmpty": "true",
  "status.showUntrackedFiles": "no",
  "status.showStash": "true",
  "status.renames": "copies",
  "core.abbrev": "4",
  "core.untrackedCache": "true",
  "apply.whitespace": "error",
  "log.showSignature": "true",
  "merge.conflictStyle": "diff3",
};
const REPOSITORIES = {
  "an unborn HEAD": (t) => makeRepo(t, null),
  "a detached HEAD": prepared("checkout -q --detach"),
  "SHA-256": (t) => makeRepo(t, FILES, { init: ["--object-format=sha256"] }),
  "a reftable": (t) => makeRepo(t, FILES, REFTABLE),
  "a split index": prepared("config core.splitIndex true", "update-index --split-index"),
  "a sparse checkout": sparse,
  "a sparse index": prepared("sparse-checkout set --cone --sparse-index in"),
  "a separate Git folder": prepared("init -q --separate-git-dir ../elsewhere.git"),
  "the user's diff and status settings": (t) => makeRepo(t, FILES, { config: USER_SETTINGS }),
  "a linked worktree"(t) {
    const [main, repo] = [makeRepo(t, FILES), makeRepo(t, null)];
    fs.rmSync(repo.path, { recursive: true });
    main.git("worktree", "add", "-q", "-b", "linked", repo.path);
    return repo;
  },
  "a file added with intent only"(t) {
    const repo = makeRepo(t, FILES);
    repo.write("intended.txt", "later\n");
    repo.git("add", "-N", "intended.txt");
    return repo;
  },
  "an unfinished merge"(t) {
    const repo = prepared("checkout -q -b side")(t);
    repo.write("in/a.txt", "side\n");
    repo.commit();
    repo.git("checkout", "-q", "main");
    repo.write("in/a.txt", "main\n");
    repo.commit();
    assert.throws(() => repo.git("merge", "side"));
    return repo;
  },
};
const NEEDED = { "a sparse index": sinceGit("2.35"), "a reftable": sinceGit("2.45") };
for (const [kind, make] of Object.entries(REPOSITORIES)) {
  test(`evidence, undo and isolation work with ${kind}`, NEEDED[kind] ?? {}, async (t) => {
    const repo = make(t);
    repo.write("base.txt", lines({ 0: "mine" }));
    const before = stateOf(repo);
    const steps = [{ append: "base.txt" }, { write: "in/new.txt", content: "trailing space \n" }];

    const { bridge, run, undo } = await finishedRun(t, repo, steps);
    const after = stateOf(repo);

    assert.deepEqual(listed(run), ["added in/new.txt", "modified base.txt"]);
    assert.match(run.changes.patch, /^--- a\/base\.txt\n\+\+\+ b\/base\.txt\n@@ -18,3 \+18,4 @@/m);
    assertOk(await undo());
    assert.deepEqual(stateOf(repo), before);

    const isolated = assertOk(await bridge.delegate(repo, steps, { isolate: true }));
    assert.equal(isolated.changes.patch, run.changes.patch);
    assertOk(await bridge.call("apply_run", { runId: isolated.runId }));
    assert.deepEqual(stateOf(repo), after);
  });
}

test("widening a sparse checkout adds no file, and narrowing it deletes none", async (t) => {
  const repo = sparse(t);

  const { run } = await finishedRun(t, repo, [{ git: ["sparse-checkout", "set", "out"] }]);

  assert.deepEqual(listed(run), []);
});

for (const scope of ["global", "local"]) {
  test(`a file under an LFS-like filter from ${scope} config shows, and undo restores its bytes`, async (t) => {
    const repo = makeRepo(t, { ".gitattributes": "*.big filter=store\n" });
    const home = makeHome(t);
    const filter = (name, change) => nodeCommand(repo, name, `fs.writeSync(1, fs.readFileSync(0, "utf8")${change});`);
    const configure = (...args) => repo.git("config", `--${scope}`, ...args);
    configure("filter.store.clean", filter("clean", '.replace(/^/, "pointer to ")'));
    configure("filter.store.smudge", filter("smudge", '.replace(/^pointer to /, "")'));
    configure("filter.store.required", "true");
    if (scope === "global") fs.copyFileSync(repo.beside(".gitconfig"), join(home.path, ".gitconfig"));
    for (const name of ["clean.big", "dirty.big", "untouched.big"]) repo.write(name, `${name}\n`);
    repo.commit();
    repo.write("dirty.big", "mine\n");
    const before = filesIn(repo.path);

    const steps = [{ append: "clean.big" }, { append: "dirty.big" }];
    const { run, undo } = await finishedRun(t, repo, steps, { bridge: { home } });

    assert.deepEqual(listed(run), ["modified clean.big", "modified dirty.big"]);
    assertOk(await undo());
    assert.deepEqual(filesIn(repo.path), before);
  });
}

test("under autocrlf the patch holds the edited line alone, and undo restores every line ending", async (t) => {
  const crlf = (text) => text.replaceAll("\n", "\r\n");
  const repo = makeRepo(t, { "clean.txt": crlf(lines()) }, { config: { "core.autocrlf": "true" } });
  repo.write("mixed.txt", "one\r\ntwo\nthree\r\n");
  const before = stateOf(repo);

  const { run, undo } = await finishedRun(t, repo, [
    { write: "clean.txt", content: crlf(lines({ 5: "edited" })) },
    { append: "mixed.txt", content: "four\r\n" },
  ]);

  assert.deepEqual([run.changes.added, run.changes.deleted], [2, 1]);
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("awkward names are reported and undone without loss", POSIX, async (t) => {
  const names = [
    "new\nline",
    "trailing ",
    " leading",
    "st*r",
    "[ab]",
    ":(top)x",
    "-rf",
    'q"uote',
    "back\\slash",
    "日本",
  ];
  const repo = makeRepo(t, { ...Object.fromEntries(names.map((name) => [name, `${name}\n`])), star: "", a: "" });
  for (const name of names) repo.write(`mine/${name}`, "mine\n");
  const before = stateOf(repo);
  const paths = [...names, ...names.map((name) => `mine/${name}`)];

  const { run, undo } = await finishedRun(
    t,
    repo,
    paths.map((append) => ({ append })),
  );

  assert.deepEqual(listed(run), paths.map((path) => `modified ${path}`).sort());
  assertOk(await undo());
  assert.deepEqual(stateOf(repo), before);
});

test("names that are not UTF-8 are reported in Git's quoted form, and undone", LINUX, async (t) => {
  const repo = makeRepo(t);
  const mine = Buffer.concat([Buffer.from(`${repo.path}/caf`), Buffer.from([0xe9])]);
  fs.writeFileSync(mine, "mine\n");

  const script = String.raw`echo more >> "$(printf 'caf\351')"; echo new > "$(printf 'caf\350')"`;
  const { bridge, run, undo } = await finishedRun(t, repo, script);

  assert.deepEqual(listed(run), [String.raw`added "caf\350"`, String.raw`modified "caf\351"`]);
  assert.match(await bridge.read(run.runId, "patch", { path: String.raw`"caf\351"` }), /^\+more$/m);
  assertOk(await undo());
  assert.equal(fs.readFileSync(mine, "utf8"), "mine\n");
  assert.equal(fs.readdirSync(repo.path).length, 3);
});
