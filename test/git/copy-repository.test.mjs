// A copy's Git directory works as the checkout's does, and is its own.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { makeHome, startBridge } from "../support/bridge.mjs";
import {
  assertOk,
  commitAll,
  dirtyRepo,
  filesIn,
  git,
  headOf,
  isolatedRun,
  listed,
  POSIX,
  REFTABLE,
  sinceGit,
  stateOf,
} from "../support/checkout.mjs";
import { assertFailure, runWhen, startHeld, writeScript } from "../support/checks.mjs";
import { addSubmodule, EDIT, has, needsProgram, readIn } from "../support/copies.mjs";
import { defer, makeRepo } from "../support/repo.mjs";

const gitIn = (repo, run, ...args) => repo.git("-C", run.isolatedPath, ...args);
const subjectsOf = (run) => run.commits.created.map(({ subject }) => subject);

test("two workers that stash and pop at the same time each get their own work back", async (t) => {
  const repo = makeRepo(t, { "a.txt": "a\n", "b.txt": "b\n" });
  repo.write("a.txt", "mine\n");
  repo.git("stash", "-q");
  const [bridge, stash] = [startBridge(t), repo.git("stash", "list")];
  const stashAndPop = (own, other) => [
    { append: own },
    ...git("stash"),
    { write: repo.beside(own) },
    { until: repo.beside(other) },
    ...git("stash pop"),
  ];

  const scripts = [stashAndPop("a.txt", "b.txt"), stashAndPop("b.txt", "a.txt")];
  const runs = await Promise.all(scripts.map((steps) => bridge.delegate(repo, steps, { isolate: true })));

  assert.deepEqual(runs.map(listed), [["modified a.txt"], ["modified b.txt"]]);
  assert.deepEqual([gitIn(repo, runs[0], "stash", "list"), repo.git("stash", "list")], ["", stash]);
});

test("what a worker does to branches, tags, settings and hooks leaves the user's Git directory as it was", async (t) => {
  const repo = makeRepo(t);
  repo.git("branch", "wip");
  repo.git("remote", "add", "origin", "../elsewhere");
  const before = filesIn(join(repo.path, ".git"));
  const steps = git("branch -D wip", "tag v9", "config user.email x", "remote remove origin", "gc -q --prune=now");

  await isolatedRun(t, repo, [...commitAll("work"), ...steps, { append: ".git/info/exclude" }]);

  assert.deepEqual(filesIn(join(repo.path, ".git")), before);
});

for (const [kind, options, make] of [
  ["a linked worktree", {}, (repo, path) => repo.git("worktree", "add", "-q", "-b", "topic", path)],
  ["a detached worktree", {}, (repo, path) => repo.git("worktree", "add", "-q", "--detach", path, "HEAD~")],
  ["a reftable's worktree", REFTABLE, (repo, path) => repo.git("worktree", "add", "-q", "-b", "topic", path)],
  ["a shallow clone", {}, (repo, path) => repo.git("clone", "-q", "--depth=1", pathToFileURL(repo.path).href, path)],
  ["a clone that borrows objects", {}, (repo, path) => repo.git("clone", "-q", "--shared", ".", path)],
  [
    "a sparse, blobless clone",
    { config: { "uploadpack.allowFilter": "true" } },
    (repo, path) => repo.git("clone", "-q", "--sparse", "--filter=blob:none", pathToFileURL(repo.path).href, path),
  ],
  [
    "a checkout in the middle of a merge",
    {},
    (repo, path) => {
      repo.git("worktree", "add", "-q", "-b", "topic", path, "HEAD~");
      fs.writeFileSync(join(path, "a.txt"), "theirs\n");
      repo.git("-C", path, "commit", "-qam", "clash");
      assert.throws(() => repo.git("-C", path, "merge", "main"));
    },
  ],
]) {
  test(`Git says the same in ${kind} and in its copy`, options.init ? sinceGit("2.45") : {}, async (t) => {
    const repo = makeRepo(t, { "a.txt": "a\n", "deep/b.txt": "b\n" }, options);
    repo.write("a.txt", "second\n");
    repo.commit("second");
    const path = repo.beside("other");
    make(repo, path);
    fs.appendFileSync(join(path, "a.txt"), "mine\n");

    const { run } = await isolatedRun(t, repo, EDIT, { workspacePath: path });

    const answers = (root) =>
      ["status -uno", "log --all", "diff"].map((line) => repo.git("-C", root, ...line.split(" ")));
    assert.deepEqual([answers(run.isolatedPath), listed(run)], [answers(path), ["added new.txt"]]);
  });
}

test("the copy has the settings that Git reads in the checkout, those of an includeIf too", async (t) => {
  const repo = makeRepo(t, undefined, { config: { "alias.odd": 'log "a\\b"\n#c', 'url.x"y.z.insteadOf': "w" } });
  const home = makeHome(t);
  const condition = `[includeIf "gitdir:${repo.path.replaceAll("\\", "/")}/"]`;
  fs.writeFileSync(join(home.path, ".gitconfig"), `[my]\nkey = home\n${condition}\npath = work\n`);
  fs.writeFileSync(join(home.path, "work"), "[my]\nkey = work\nflag\n");
  fs.appendFileSync(join(repo.path, ".git/info/exclude"), "private.txt\n");

  const { run } = await isolatedRun(t, repo, [...EDIT, { write: "private.txt" }], { bridge: { home } });

  const read = (key) => gitIn(repo, run, "config", key).trim();
  assert.deepEqual(["my.key", "alias.odd", 'url.x"y.z.insteadOf'].map(read), ["work", 'log "a\\b"\n#c', "w"]);
  assert.deepEqual([gitIn(repo, run, "config", "--bool", "my.flag"), listed(run)], ["true\n", ["added new.txt"]]);
});

for (const [kind, folder, setting] of [
  ["in the Git directory", ".git/hooks"],
  ["in an ignored folder", ".husky/_", () => ".husky/_"],
  ["named by their whole path", ".husky/_", (repo) => join(repo.path, ".husky/_")],
]) {
  test(`hooks ${kind} run for the worker, from the copy`, POSIX, async (t) => {
    const repo = makeRepo(t, { ".gitignore": ".husky/_\n" });
    writeScript(join(repo.path, folder, "pre-commit"), 'cd "$(dirname "$0")" && pwd > "$OLDPWD/hook.txt"');
    if (setting) repo.git("config", "core.hooksPath", setting(repo));

    const { run } = await isolatedRun(t, repo, commitAll("work"));

    assert.equal(readIn(run, "hook.txt"), `${join(run.isolatedPath, folder)}\n`);
  });
}

test("a submodule arrives with its uncommitted and ignored files, and with a Git directory of its own", async (t) => {
  const repo = makeRepo(t);
  addSubmodule(t, repo, "lib", { "a.txt": "a\n", "b.txt": "b\n", ".gitignore": ".env\n" });
  repo.write("lib/a.txt", "mine\n");
  repo.write("lib/.env", "PORT=1\n");
  const before = filesIn(join(repo.path, ".git"));

  const { run, apply } = await isolatedRun(t, repo, [{ append: "lib/b.txt" }, ...git("-C lib commit -qm work b.txt")]);

  assert.deepEqual([readIn(run, "lib/a.txt"), readIn(run, "lib/.env")], ["mine\n", "PORT=1\n"]);
  assert.match(gitIn(repo, run, "submodule", "status"), /^\+\w+ lib/);
  assert.deepEqual([listed(run), filesIn(join(repo.path, ".git"))], [["modified lib/b.txt"], before]);
  assertOk(await apply());
  assert.deepEqual([repo.read("lib/b.txt"), has(run)("")], ["b\nfrom the worker\n", false]);
});

test("another repository's worktree in an ignored folder does not lead back to that repository", async (t) => {
  const [repo, other] = [makeRepo(t, { ".gitignore": "deps/\n" }), makeRepo(t)];
  other.git("worktree", "add", "-q", "-b", "topic", join(repo.path, "deps/other"));
  const before = stateOf(other);

  await isolatedRun(t, repo, git("-C deps/other commit -q --allow-empty -m work"));

  assert.deepEqual(stateOf(other), before);
});

test("git-crypt's files are readable, and Git can compare them", needsProgram("git-crypt", "--version"), async (t) => {
  const repo = makeRepo(t, { ".gitattributes": "*.key filter=git-crypt diff=git-crypt\n" });
  repo.git("crypt", "init");
  for (const name of ["a.key", "b.key"]) repo.write(name, "a secret of more than a few bytes\n");
  repo.commit("secrets");

  for (const base of [undefined, "HEAD"]) {
    const { run } = await isolatedRun(t, repo, "echo more >> a.key; git status -s; git diff; cat b.key", { base });

    assert.match(
      run.answer,
      /^ M a\.key\ndiff.* a secret of more than a few bytes\n\+more\na secret of more than a few bytes\n$/s,
    );
    assert.deepEqual([listed(run), run.gitBefore.statusShort, run.warnings], [["modified a.key"], "", []]);
  }
});

test("the bridge fetches no LFS object that is absent", needsProgram("git-lfs", "version"), async (t) => {
  const requests = [];
  const server = createServer((request, response) => response.writeHead(404).end(`${requests.push(request.url)}`));
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  defer(t, () => server.close());
  const repo = makeRepo(t, { ".gitattributes": "*.bin filter=lfs -text\n" });
  const home = makeHome(t);
  repo.git("lfs", "install", "--skip-repo");
  fs.copyFileSync(repo.beside(".gitconfig"), join(home.path, ".gitconfig"));
  repo.git("remote", "add", "origin", `http://127.0.0.1:${server.address().port}/repo`);
  const pointer = (digit) => `version https://git-lfs.github.com/spec/v1\noid sha256:${digit.repeat(64)}\nsize 9\n`;
  for (const digit of ["1", "2"]) {
    repo.write("absent.bin", pointer(digit));
    repo.write("present.bin", `large ${digit}\n`);
    repo.commit(digit);
  }

  for (const [base, digit] of [
    [undefined, "2"],
    ["HEAD~", "1"],
  ]) {
    const { run } = await isolatedRun(t, repo, "cat *.bin; rm absent.bin", { base, bridge: { home } });

    assert.deepEqual([run.answer, listed(run)], [`${pointer(digit)}large ${digit}\n`, ["deleted absent.bin"]]);
  }
  assert.deepEqual(requests, []);
});

test("a run survives a rebase, a deleted branch and git gc in the checkout", async (t) => {
  const repo = makeRepo(t);
  repo.git("checkout", "-qb", "topic");
  repo.write("topic.txt", "only on the topic\n");
  repo.commit("topic");
  const [start, bridge] = [headOf(repo), startBridge(t)];
  const steps = [{ append: "topic.txt" }, ...commitAll("work"), ...git("fsck --no-dangling")];
  const { runId, release } = await startHeld(bridge, repo, steps, { isolate: true });
  await runWhen(bridge, runId, (run) => run.gitBefore);
  repo.git("checkout", "-q", "main");
  repo.commit("meanwhile");
  for (const line of [
    "rebase -q main topic",
    "checkout -q -B main",
    "branch -qD topic",
    "reflog expire --expire=now --all",
    "gc -q --prune=now",
  ])
    repo.git(...line.split(" "));
  assert.throws(() => repo.git("cat-file", "-e", start));

  release();
  const run = assertOk(await bridge.wait(runId));

  assert.deepEqual([listed(run), subjectsOf(run)], [["modified topic.txt"], ["work"]]);
  assertOk(await bridge.call("apply_run", { runId }));
  assert.equal(repo.read("topic.txt"), "only on the topic\nfrom the worker\n");
  assertOk(await bridge.call("apply_run", { runId, branch: "result" }));
  assert.equal(headOf(repo, "result~"), start);
});

test("a commit that the worker made and left is named, and outlasts the copy", async (t) => {
  const repo = makeRepo(t);
  const steps = [...git("checkout -q --detach"), ...EDIT, ...commitAll("left behind"), ...git("checkout -q main")];
  const { bridge, run, discard } = await isolatedRun(t, repo, steps);

  assertOk(await discard());

  assert.deepEqual([run.status, subjectsOf(run), has(run)("")], ["succeeded", ["left behind"], false]);
  assertOk(await bridge.call("apply_run", { runId: run.runId, branch: "found" }));
  assert.equal(repo.git("show", "found:new.txt"), "from the worker\n");
});

test("with base, the copy starts from that revision, with the ignored files and no uncommitted work", async (t) => {
  const repo = dirtyRepo(t);
  repo.write(".gitignore", ".env\n");
  repo.git("add", ".gitignore");
  repo.git("commit", "-qm", "ignore", ".gitignore");
  repo.git("tag", "v1");
  repo.write("clean.txt", "later\n");
  repo.git("commit", "-qm", "later", "clean.txt");
  repo.write(".env", "PORT=1\n");
  const before = stateOf(repo);

  const { run } = await isolatedRun(t, repo, EDIT, { base: "v1" });

  assert.deepEqual([run.gitBefore.head, run.gitBefore.statusShort], [headOf(repo, "v1"), ""]);
  assert.deepEqual(
    ["clean.txt", "edited.txt", ".env"].map((name) => readIn(run, name)),
    ["d\n", "a\n", "PORT=1\n"],
  );
  assert.deepEqual([listed(run), stateOf(repo)], [["added new.txt"], before]);
});

test("with a base that is older than the rule, an ignored file stays ignored, and its secrets masked", async (t) => {
  const repo = makeRepo(t);
  repo.write(".gitignore", "*.json\n");
  repo.commit();
  repo.write("my [secrets].json", '{"token":"hidden-value"}\n');
  const print = { js: 'import fs from "node:fs"; console.error(fs.readFileSync("my [secrets].json", "utf8"))' };

  const { run } = await isolatedRun(t, repo, [print, { append: "my [secrets].json" }], { base: "HEAD~" });

  assert.deepEqual([listed(run), run.changes.ignored], [[], ["my [secrets].json"]]);
  assert.match(run.stderrTail, /"token":"\[masked\]"/);
});

test("with a base that has source in a folder which is ignored now, a new file there is a change", async (t) => {
  const repo = makeRepo(t, { "lib/a.js": "source\n" });
  repo.git("rm", "-rq", "lib");
  repo.write(".gitignore", "lib/\n");
  repo.commit();
  repo.write("lib/built.js", "built\n");

  const { run } = await isolatedRun(t, repo, [{ write: "lib/new.js" }], { base: "HEAD~" });

  assert.deepEqual([run.gitBefore.statusShort, listed(run)], ["", ["added lib/new.js"]]);
});

for (const flag of ["--skip-worktree", "--assume-unchanged"]) {
  test(`with base, an edit that ${flag} hides is left behind too`, async (t) => {
    const repo = makeRepo(t);
    repo.write("base.txt", "later\n");
    repo.commit();
    repo.git("update-index", flag, "base.txt");
    repo.write("base.txt", "mine\n");

    const { run } = await isolatedRun(t, repo, EDIT, { base: "HEAD~" });

    assert.deepEqual([readIn(run, "base.txt"), repo.read("base.txt")], ["base\n", "mine\n"]);
  });
}

test("a list of ignored files that a setting names inside .git holds in the copy", async (t) => {
  const repo = makeRepo(t);
  repo.write(".git/my-rules", "local.json\n");
  repo.git("config", "core.excludesFile", join(repo.path, ".git", "my-rules"));
  repo.write("local.json", "{}\n");

  const { run } = await isolatedRun(t, repo, [{ append: "local.json" }]);

  assert.deepEqual([listed(run), run.changes.ignored], [[], ["local.json"]]);
});

test("with base, each submodule is as it was then", async (t) => {
  const repo = makeRepo(t);
  addSubmodule(t, repo, "lib", { "a.txt": "old\n" });
  const base = headOf(repo);
  repo.write("lib/a.txt", "new\n");
  repo.git("-C", "lib", "commit", "-qam", "new");
  addSubmodule(t, repo, "later", { "a.txt": "a\n" });
  repo.write("lib/mine.txt", "mine\n");

  const { run } = await isolatedRun(t, repo, EDIT, { base });

  assert.deepEqual([readIn(run, "lib/a.txt"), ["lib/mine.txt", "later"].filter(has(run))], ["old\n", []]);
  assert.deepEqual([run.gitBefore.statusShort, run.warnings], ["", []]);
});

test("a base that is no commit, lacks isolate or comes with a follow-up is refused", async (t) => {
  const repo = makeRepo(t);
  const { bridge, followUp } = await isolatedRun(t, repo, EDIT);

  for (const base of ["nowhere", "--all", "HEAD:base.txt", "^HEAD", "HEAD..HEAD", "a\0b"])
    assertFailure(await bridge.delegate(repo, [], { isolate: true, base }), "invalid_argument", "base");
  assertFailure(await bridge.delegate(repo, [], { base: "HEAD" }), "invalid_argument", "isolate");
  assertFailure(await followUp([], { base: "HEAD" }), "invalid_argument", "base");
});

test("a command on every file in the copy does not reach the user's objects", POSIX, async (t) => {
  const repo = makeRepo(t);
  addSubmodule(t, repo, "sub", { "a.txt": "a\n" });
  const before = filesIn(join(repo.path, ".git"));
  const overwrite = `chmod -R a+w . && find . -type f -exec sh -c 'echo x > "$1"' sh {} \\;`;

  const run = await startBridge(t).delegate(repo, overwrite, { isolate: true });

  assert.deepEqual([run.exitCode, filesIn(join(repo.path, ".git"))], [0, before]);
});

for (const [what, then, isKept] of [
  ["removes the copy's .git", "true", false],
  ["starts the copy's history again", "git init -q && git add .", true],
]) {
  test(`a worker that ${what} still has its patch`, POSIX, async (t) => {
    const repo = makeRepo(t);
    repo.write("mine.txt", "mine\n");

    const { run, apply } = await isolatedRun(t, repo, `rm -rf .git && echo more >> base.txt && ${then}`);

    assert.deepEqual(listed(run), ["modified base.txt"]);
    assertOk(await apply());
    assert.deepEqual([repo.read("base.txt"), fs.existsSync(run.isolatedPath)], ["base\nmore\n", isKept]);
  });
}

test("a worktree that the worker added keeps the copy, as the run does not hold its files", POSIX, async (t) => {
  const { run, discard } = await isolatedRun(t, makeRepo(t), "git worktree add -qd ../side && echo a > ../side/work");

  assertFailure(await discard(), "conflict", ".git/worktrees");
  assert.equal(readIn(run, "../side/work"), "a\n");
});

test("a copy of a copy outlasts the first", async (t) => {
  const repo = makeRepo(t);
  const { bridge, run, discard } = await isolatedRun(t, repo, [...EDIT, ...commitAll("work")]);
  const second = assertOk(await bridge.delegate({ path: run.isolatedPath }, [{ write: "two" }], { isolate: true }));

  assertOk(await discard());

  assert.equal(gitIn(repo, second, "log", "--format=%s"), "work\nbase\n");
});

test("hooks that a linked worktree finds by a whole path are the copy's own", POSIX, async (t) => {
  const repo = makeRepo(t);
  repo.git("config", "core.hooksPath", join(repo.path, ".git/hooks"));
  repo.git("worktree", "add", "-q", repo.beside("linked"));

  await isolatedRun(t, { path: repo.beside("linked") }, 'echo > "$(git rev-parse --git-path hooks)/pre-push"');

  assert.equal(repo.has(".git/hooks/pre-push"), false);
});

test("a run keeps its commits though the checkout was moved meanwhile", POSIX, async (t) => {
  const repo = makeRepo(t);
  const moved = repo.beside("moved");
  // The quotes keep the path from being replaced by the copy's.
  const task = `echo more >> base.txt && git commit -qam work && mv ${repo.beside("rep")}"o" ${moved}`;
  const { bridge, run, discard } = await isolatedRun(t, repo, task);
  assertOk(await discard());
  fs.renameSync(moved, repo.path);

  assertOk(await bridge.call("apply_run", { runId: run.runId, branch: "kept" }));

  assert.equal(repo.git("log", "--format=%s", "kept"), "work\nbase\n");
});
