import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome, startBridge } from "./support/bridge.mjs";
import {
  assertOk,
  commitAll,
  filesIn,
  finishedRun,
  headOf,
  LINUX,
  largeFile,
  lines,
  listed,
  liveRun,
  nestedRepository,
  nodeCommand,
  POSIX,
  REFTABLE,
  sinceGit,
  stateOf,
  TOO_LARGE,
} from "./support/checkout.mjs";
import { makeRepo } from "./support/repo.mjs";

test("an editing run refuses a dirty tree unless it is allowed", async (t) => {
  const repo = makeRepo(t);
  repo.write("mine.txt", "mine\n");

  const refusal = await startBridge(t).delegate(repo, [{ write: "theirs.txt" }]);

  assert.equal(refusal.code, "dirty_workspace");
  assert.match(refusal.error, /allowDirty/);
  assert.equal(repo.has("theirs.txt"), false);
});

test("committed, staged, unstaged, untracked, deleted, renamed and binary changes all show", async (t) => {
  const files = { "committed.txt": "1\n", "staged.txt": "2\n", "unstaged.txt": "3\n", "gone.txt": "4\n" };
  const repo = makeRepo(t, { ...files, "old.txt": lines(), "image.bin": "\0one" });
  const base = headOf(repo);

  const { run } = await finishedRun(t, repo, [
    { append: "committed.txt" },
    ...commitAll("work"),
    { append: "staged.txt" },
    { git: ["add", "staged.txt"] },
    { write: "unstaged.txt" },
    { write: "new/untracked.txt", content: "a\nb\n" },
    { remove: "gone.txt" },
    { rename: "old.txt", to: "moved.txt" },
    { write: "image.bin", content: "\0two" },
  ]);

  assert.deepEqual(run.changes.files, [
    { path: "committed.txt", status: "modified", added: 1, deleted: 0 },
    { path: "gone.txt", status: "deleted", added: 0, deleted: 1 },
    { path: "image.bin", status: "modified", added: null, deleted: null },
    { path: "moved.txt", status: "renamed", from: "old.txt", added: 0, deleted: 0 },
    { path: "new/untracked.txt", status: "added", added: 2, deleted: 0 },
    { path: "staged.txt", status: "modified", added: 1, deleted: 0 },
    { path: "unstaged.txt", status: "modified", added: 1, deleted: 1 },
  ]);
  const { state, fileCount, added, deleted } = run.changes;
  assert.deepEqual({ state, fileCount, added, deleted }, { state: "applied", fileCount: 7, added: 5, deleted: 2 });
  assert.deepEqual([run.gitBefore.head, run.git.head], [base, headOf(repo)]);
  assert.deepEqual(run.gitBefore.changedFiles, []);
  assert.match(run.git.statusShort, /^M {2}staged\.txt$/m);
});

test("mode and link changes show", POSIX, async (t) => {
  const repo = makeRepo(t, { "tool.sh": "true\n", "becomes-link": "text\n" });
  fs.symlinkSync("here", join(repo.path, "pointer"));
  repo.commit();

  const { run } = await finishedRun(t, repo, [
    { chmod: "tool.sh", mode: 0o755 },
    { remove: "becomes-link" },
    { link: "becomes-link", to: "tool.sh" },
    { remove: "pointer" },
    { link: "pointer", to: "there" },
  ]);

  assert.deepEqual(listed(run), ["modified pointer", "modified tool.sh", "typechange becomes-link"]);
  assert.match(run.changes.patch, /^old mode 100644\nnew mode 100755$/m);
  assert.match(run.changes.patch, /^\+there$/m);
});

test("the user's earlier edits stay out of the patch, even in a file that the worker edits too", async (t) => {
  const repo = makeRepo(t, { "shared.txt": lines(), "staged.txt": "a\n", "gone.txt": "b\n" });
  repo.write("shared.txt", lines({ 0: "mine" }));
  repo.write("staged.txt", "mine\n");
  repo.git("add", "staged.txt");
  repo.write("untracked.txt", "mine\n");
  fs.rmSync(join(repo.path, "gone.txt"));

  const { run } = await finishedRun(t, repo, [{ append: "shared.txt" }, ...commitAll("everything")]);

  assert.deepEqual(run.changes.files, [{ path: "shared.txt", status: "modified", added: 1, deleted: 0 }]);
  assert.doesNotMatch(run.changes.patch, /mine/);
});

test("overwriting, deleting or reverting the user's uncommitted work shows", async (t) => {
  const repo = makeRepo(t);
  repo.write("base.txt", "my edit\n");
  repo.write("notes.txt", "my notes\n");
  repo.write("draft.txt", "my draft\n");

  const steps = [{ write: "notes.txt" }, { remove: "draft.txt" }, { git: ["checkout", "base.txt"] }];
  const { run } = await finishedRun(t, repo, steps);

  assert.deepEqual(listed(run), ["deleted draft.txt", "modified base.txt", "modified notes.txt"]);
  for (const lost of ["my edit", "my notes", "my draft"]) assert.ok(run.changes.patch.includes(`\n-${lost}\n`));
});

test("an edit of the same size with the same timestamp shows", async (t) => {
  const repo = makeRepo(t, { "clean.txt": "aaa\n" }, { config: { "core.trustctime": "false" } });
  repo.write("dirty.txt", "aaa\n");
  const second = Math.floor(Date.now() / 1000) - 60;
  for (const name of ["clean.txt", "dirty.txt"]) fs.utimesSync(join(repo.path, name), second, second);
  repo.git("update-index", "--refresh");
  fs.utimesSync(join(repo.path, ".git/index"), second, second);
  const edit = (name) => ({
    js: `import fs from "node:fs"; fs.writeFileSync("${name}", "bbb\\n"); fs.utimesSync("${name}", ${second}, ${second});`,
  });

  const { run } = await finishedRun(t, repo, [edit("clean.txt"), edit("dirty.txt")]);

  assert.deepEqual(listed(run), ["modified clean.txt", "modified dirty.txt"]);
});

test("rewriting a file as it was, staging it or untracking it changes no file", async (t) => {
  const repo = makeRepo(t, { "same.txt": "same\n", "untracked-later.txt": "kept\n" });
  repo.write("mine.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [
    { write: "same.txt", content: "same\n" },
    { git: ["add", "mine.txt"] },
    { git: ["rm", "-q", "--cached", "untracked-later.txt"] },
  ]);

  assert.equal(run.status, "no_changes");
  assert.deepEqual([run.changes.fileCount, run.changes.patch], [0, ""]);
});

test("the patch applies with Git, and one file's part of it can be read alone", async (t) => {
  const files = { "a*.txt": "a\n", "ab.txt": "b\n", "image.bin": "\0one" };
  if (POSIX.skip) delete files["a*.txt"];
  const [repo, twin] = [makeRepo(t, files), makeRepo(t, files)];
  const [first] = Object.keys(files);
  const { bridge, run } = await finishedRun(
    t,
    repo,
    Object.keys(files).map((append) => ({ append })),
  );

  fs.writeFileSync(twin.beside("patch"), await bridge.read(run.runId, "patch"));
  twin.git("apply", twin.beside("patch"));

  assert.deepEqual(filesIn(twin.path), filesIn(repo.path));
  const part = await bridge.read(run.runId, "patch", { path: first });
  assert.deepEqual(part.match(/^diff --git .*/gm), [`diff --git a/${first} b/${first}`]);
});

test("a run started in a subfolder reports the whole checkout, by paths from its top", async (t) => {
  const repo = makeRepo(t, { "sub/a.txt": "a\n" }, { config: { "diff.relative": "true" } });

  const steps = [{ append: "a.txt" }, { write: "../top.txt" }];
  const { run } = await finishedRun(t, repo, steps, { workspacePath: join(repo.path, "sub") });

  assert.deepEqual(listed(run), ["added top.txt", "modified sub/a.txt"]);
});

test("failed and cancelled runs have their changes too", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);

  const failed = await bridge.delegate(repo, [{ write: "one.txt" }, { exit: 3 }]);
  const { runId } = await liveRun(bridge, repo, [{ write: "two.txt" }], { allowDirty: true });
  const cancelled = await bridge.call("cancel_run", { runId });

  assert.deepEqual([failed.status, listed(failed)], ["failed", ["added one.txt"]]);
  assert.deepEqual([cancelled.status, listed(cancelled)], ["cancelled", ["added two.txt"]]);
});

test("a read-only run accepts a dirty tree, and warns of files that changed meanwhile", async (t) => {
  const repo = makeRepo(t);
  repo.write("mine.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [{ write: "stray.txt" }], { mode: "read-only", allowDirty: false });

  assert.deepEqual(listed(run), ["added stray.txt"]);
  assert.notDeepEqual(run.warnings, []);
});

test("taking evidence writes none of the user's index, objects or refs", async (t) => {
  const repo = makeRepo(t);
  repo.write("mine.txt", "mine\n");
  fs.utimesSync(join(repo.path, "base.txt"), 1, 1);
  const before = filesIn(join(repo.path, ".git"));

  const { run } = await finishedRun(t, repo, [{ append: "mine.txt" }, { write: "new.txt" }]);

  assert.equal(run.changes.fileCount, 2);
  assert.deepEqual(filesIn(join(repo.path, ".git")), before);
});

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

for (const [kind, steps] of Object.entries({
  "with a commit": nestedRepository("nested"),
  "with no commit": nestedRepository("nested").slice(0, 2),
})) {
  test(`a new nested repository ${kind} is disclosed, and undo leaves it alone`, async (t) => {
    const repo = makeRepo(t);

    const { run, undo } = await finishedRun(t, repo, [...steps, { append: "base.txt" }]);

    assert.match(run.warnings.join("\n"), /nested/);
    assert.match(run.changes.patch, /^\+from the worker$/m);
    assertOk(await undo());
    assert.equal(repo.read("base.txt"), "base\n");
    assert.ok(repo.has("nested/inner.txt") && repo.has("nested/.git"));
  });
}

const IDENTITY = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"];
for (const [kind, steps] of Object.entries({
  "an edit": [{ append: "library/base.txt" }],
  "a commit": [{ git: ["-C", "library", ...IDENTITY, "commit", "-q", "--allow-empty", "-m", "inside"] }],
})) {
  test(`${kind} inside a submodule is disclosed, and the other evidence survives`, async (t) => {
    const repo = makeRepo(t);
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", makeRepo(t).path, "library");
    repo.commit();

    const { run, undo } = await finishedRun(t, repo, [...steps, { write: "new.txt" }]);
    const inside = filesIn(join(repo.path, "library"));

    assert.match(run.warnings.join("\n"), /library/);
    assert.ok(listed(run).includes("added new.txt"));
    assertOk(await undo());
    assert.equal(repo.has("new.txt"), false);
    assert.deepEqual(filesIn(join(repo.path, "library")), inside);
  });
}

test("ignored files are outside the evidence and undo, but assume-unchanged ones are not", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "*.log\n", "hidden.txt": "a\n" });
  repo.git("update-index", "--assume-unchanged", "hidden.txt");

  const { run, undo } = await finishedRun(t, repo, [
    { write: "a.log" },
    { write: "hidden.txt" },
    { write: "seen.txt" },
  ]);

  assert.deepEqual(listed(run), ["added seen.txt", "modified hidden.txt"]);
  assertOk(await undo());
  assert.deepEqual([repo.read("a.log"), repo.read("hidden.txt")], ["from the worker\n", "a\n"]);
});

test("an ignored file that the worker moved or removed is named in a warning", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "/app/local.json\n*.db\n", "app/main.js": "main\n" });
  for (const name of ["app/local.json", "dev.db"]) repo.write(name, "mine\n");

  const { run } = await finishedRun(t, repo, [{ rename: "app", to: "src" }, { remove: "dev.db" }]);

  assert.match(run.warnings.join("\n"), /app\/local\.json.*dev\.db/s);
});

test("a file that the worker starts to ignore is not reported as deleted", async (t) => {
  const repo = makeRepo(t, { "tracked.log": "kept\n" });
  repo.write("build/mine.txt", "mine\n");

  const { run } = await finishedRun(t, repo, [
    { write: ".gitignore", content: "build/\n*.log\n" },
    { git: ["rm", "-q", "--cached", "tracked.log"] },
    ...commitAll("ignore"),
  ]);

  assert.deepEqual(listed(run), ["added .gitignore"]);
});

test("a file over 100 MiB is listed with a warning but not saved, and undo says so", async (t) => {
  const repo = makeRepo(t);
  for (const name of ["untouched.bin", "shrunk.bin"]) {
    repo.write(name, "");
    fs.truncateSync(join(repo.path, name), TOO_LARGE);
  }

  const steps = [largeFile("new.bin"), { write: "shrunk.bin" }, { append: "base.txt" }];
  const { run, undo } = await finishedRun(t, repo, steps);

  assert.deepEqual(listed(run), ["added new.bin", "modified base.txt", "modified shrunk.bin"]);
  assert.match(run.warnings.join("\n"), /new\.bin/);
  assert.doesNotMatch(run.warnings.join("\n"), /untouched/);
  const undone = assertOk(await undo());
  assert.match(undone.warnings.join("\n"), /shrunk\.bin/);
  assert.deepEqual([repo.read("base.txt"), repo.read("shrunk.bin")], ["base\n", "from the worker\n"]);
  assert.equal(fs.statSync(join(repo.path, "new.bin")).size, TOO_LARGE);
});

test("a Git failure before the run starts no worker", async (t) => {
  const repo = makeRepo(t);
  repo.write(".git/index", "not an index");

  const run = await startBridge(t).delegate(repo, [{ write: "new.txt" }]);

  assert.equal(run.ok, false);
  assert.match(run.error, /index/);
  assert.equal(repo.has("new.txt"), false);
});

test("a Git failure after the run is never read as no changes", async (t) => {
  const repo = makeRepo(t);

  const run = await startBridge(t).delegate(repo, [{ write: "new.txt" }, { write: ".git/index" }]);

  assert.notEqual(run.status, "no_changes");
  assert.equal(run.changes, null);
  assert.match([run.error, ...run.warnings].join("\n"), /index/);
});
