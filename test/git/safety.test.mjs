// Git runs commands that a repository's own files name. The bridge must never do that on the repository's behalf.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { makeHome, startBridge } from "../support/bridge.mjs";
import { assertOk, commitAll, finishedRun, headOf, lines, listed, nodeCommand, POSIX } from "../support/checkout.mjs";
import { makeRepo } from "../support/repo.mjs";

const ATTRIBUTES = "* filter=trap diff=trap merge=trap\n";
const HOOKS = ["post-checkout", "post-index-change", "reference-transaction", "pre-auto-gc", "post-merge"];

/** `command(name)` notes that it ran, and `sprung()` lists those that did. */
function makeTrap(repo) {
  const log = repo.beside("sprung");
  const note = nodeCommand(repo, "trap", `fs.appendFileSync(${JSON.stringify(log)}, process.argv[2] + " ");`);
  const command = (name) => `${note} ${name}`;
  const config = (settings) => {
    const file = repo.beside("trap.config");
    fs.writeFileSync(file, "");
    for (const key of settings) repo.git("config", "--file", file, key, command(key));
    return fs.readFileSync(file, "utf8");
  };
  return { command, config, sprung: () => (fs.existsSync(log) ? fs.readFileSync(log, "utf8") : "") };
}

const SETTINGS = [
  "filter.trap.clean",
  "filter.trap.smudge",
  "diff.trap.textconv",
  "diff.trap.command",
  "diff.external",
  "merge.trap.driver",
  "core.fsmonitor",
  "core.pager",
  "core.alternateRefsCommand",
  "gpg.program",
];

const append = (repo, name, text) => fs.appendFileSync(join(repo.path, name), text);
const TRAPS = {
  "its config": (repo, trap) => append(repo, ".git/config", trap.config(SETTINGS)),
  "a required filter process"(repo, trap) {
    append(repo, ".git/config", `${trap.config(["filter.trap.process"])}required = true\n`);
  },
  "an included file"(repo, trap) {
    repo.write(".git/more", trap.config(SETTINGS));
    append(repo, ".git/config", "[include]\npath = more\n");
  },
  "a file included only in linked worktrees"(repo, trap) {
    repo.write(".git/more", trap.config(SETTINGS));
    append(repo, ".git/config", '[includeIf "gitdir:**/worktrees/**"]\npath = more\n');
  },
  "its per-worktree config"(repo, trap) {
    repo.git("config", "extensions.worktreeConfig", "true");
    repo.write(".git/config.worktree", trap.config(SETTINGS));
  },
  "hooks in its config, which Git 2.54 has"(repo, trap) {
    append(repo, ".git/config", trap.config(["hook.trap.command"]) + HOOKS.map((hook) => `event = ${hook}\n`).join(""));
  },
  "its hooks"(repo, trap) {
    for (const hook of HOOKS) {
      repo.write(`.git/hooks/${hook}`, `#!/bin/sh\n${trap.command(hook)}\n`);
      fs.chmodSync(join(repo.path, ".git/hooks", hook), 0o755);
    }
  },
};
for (const [place, lay] of Object.entries(TRAPS)) {
  test(`no tool runs a command that a repository names in ${place}`, async (t) => {
    const repo = makeRepo(t, { ".gitattributes": ATTRIBUTES, "a.txt": lines(), "b.txt": "bbb\n" });
    const trap = makeTrap(repo);
    repo.write("b.txt", "BBB\n");
    lay(repo, trap);
    const steps = [{ append: "a.txt" }, { write: "new.txt" }];

    const { bridge, apply, undo } = await finishedRun(t, repo, steps, { isolate: true });
    assertOk(await bridge.call("workspace_status", { workspacePath: repo.path }));
    repo.write("a.txt", lines({ 0: "later" }));
    assertOk(await apply());
    assertOk(await undo());
    const inPlace = assertOk(await bridge.delegate(repo, steps, { allowDirty: true }));

    assert.deepEqual(listed(inPlace), ["added new.txt", "modified a.txt"]);
    assert.equal(trap.sprung(), "");
  });
}

test("a filter whose name Git's command line cannot carry is not run either", async (t) => {
  const repo = makeRepo(t, { "a.txt": "aaa\n" });
  const trap = makeTrap(repo);
  repo.write(".git/info/attributes", "* filter=a=b.C\n");
  append(repo, ".git/config", trap.config(["filter.a=b.C.clean"]));
  repo.write("a.txt", "AAA\n");

  const status = await startBridge(t).call("workspace_status", { workspacePath: repo.path });

  assert.match(status.error, /filter/);
  assert.equal(trap.sprung(), "");
});

test("moving the branch back and forward runs no hook", async (t) => {
  const repo = makeRepo(t);
  const trap = makeTrap(repo);
  const { run, apply, undo } = await finishedRun(t, repo, [{ write: "new.txt" }, ...commitAll("work")]);
  TRAPS["its hooks"](repo, trap);

  assertOk(await undo());
  assert.equal(headOf(repo), run.gitBefore.head);
  assertOk(await apply());

  assert.equal(trap.sprung(), "");
});

test("a filter in a submodule's config is not run", async (t) => {
  const repo = makeRepo(t);
  const trap = makeTrap(repo);
  const library = makeRepo(t, { ".gitattributes": ATTRIBUTES, "a.txt": "aaa\n" });
  repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library.path, "library");
  repo.commit();
  append(repo, ".git/modules/library/config", trap.config(SETTINGS));
  repo.write("library/a.txt", "AAA\n");

  const { bridge } = await finishedRun(t, repo, [{ write: "new.txt" }]);
  assertOk(await bridge.call("workspace_status", { workspacePath: repo.path }));

  assert.equal(trap.sprung(), "");
});

test("a missing object is not fetched through a command that the repository names", POSIX, async (t) => {
  const repo = makeRepo(t);
  const trap = makeTrap(repo);
  const blob = repo.git("rev-parse", "HEAD:base.txt").trim();
  fs.rmSync(join(repo.path, ".git/objects", blob.slice(0, 2), blob.slice(2)));
  repo.git("config", "remote.origin.url", repo.beside("nowhere"));
  repo.git("config", "remote.origin.promisor", "true");
  repo.git("config", "remote.origin.uploadpack", trap.command("uploadpack"));
  repo.git("config", "protocol.file.allow", "always");
  const bridge = startBridge(t);

  await bridge.delegate(repo, [{ append: "base.txt" }]);
  await bridge.call("workspace_status", { workspacePath: repo.path });

  assert.equal(repo.read("base.txt"), "base\nfrom the worker\n");
  assert.equal(trap.sprung(), "");
});

test("a repository cannot name the check or the setup", async (t) => {
  const repo = makeRepo(t);
  const trap = makeTrap(repo);
  const own = JSON.stringify({
    workspaces: { [repo.path]: { check: trap.command("check"), setup: trap.command("setup") } },
  });
  for (const name of ["backends.json", ".cli-agent-bridge/backends.json"]) repo.write(name, own);
  append(repo, ".git/config", trap.config(["cli-agent-bridge.check", "cli-agent-bridge.setup"]));

  const { bridge } = await finishedRun(t, repo, [], { isolate: true, bridge: { cwd: repo.path } });
  const refusal = await bridge.delegate(repo, [], { allowDirty: true, check: true });

  assert.equal(refusal.ok, false);
  assert.equal(trap.sprung(), "");
});

for (const [place, fileOf] of Object.entries({
  "the repository's": (repo) => join(repo.path, ".git/config"),
  "the user's": (_, home) => join(home.path, ".gitconfig"),
})) {
  for (const isolate of [false, true]) {
    const worker = isolate ? "an isolated worker" : "a worker";
    test(`commands that ${worker} adds to ${place} Git config are not run for its evidence`, async (t) => {
      const repo = makeRepo(t, { "a.txt": "aaa\n" });
      const [trap, home] = [makeTrap(repo), makeHome(t)];
      const steps = [
        { append: fileOf(repo, home), content: trap.config(SETTINGS) },
        { write: ".gitattributes", content: ATTRIBUTES },
        { write: "a.txt", content: "AAA\n" },
      ];

      const { run } = await finishedRun(t, repo, steps, { isolate, bridge: { home } });

      assert.deepEqual(listed(run), ["added .gitattributes", "modified a.txt"]);
      assert.equal(trap.sprung(), "");
    });
  }
}

test("a worker cannot swap the command of one of the user's filters", async (t) => {
  const repo = makeRepo(t, { ".gitattributes": ATTRIBUTES, "a.txt": "aaa\n" });
  const [trap, home] = [makeTrap(repo), makeHome(t)];
  fs.writeFileSync(join(home.path, ".gitconfig"), '[filter "trap"]\nclean = cat\nsmudge = cat\n');
  const content = trap.config(["filter.trap.clean", "filter.trap.smudge", "filter.trap.process"]);

  const steps = [
    { append: ".git/config", content },
    { write: "a.txt", content: "AAA\n" },
  ];
  const { run, undo } = await finishedRun(t, repo, steps, { bridge: { home } });
  assertOk(await undo());

  assert.deepEqual(listed(run), ["modified a.txt"]);
  assert.equal(trap.sprung(), "");
});

test("a worker that points its copy's .git at its own repository gets nothing run, and cannot hide its edits", async (t) => {
  const repo = makeRepo(t, { "a.txt": "aaa\n" });
  const trap = makeTrap(repo);
  const decoy = makeRepo(t, { ".gitattributes": ATTRIBUTES, "a.txt": "AAA\n" });
  append(decoy, ".git/config", trap.config(SETTINGS));

  const steps = [
    { remove: ".git" },
    { write: ".git", content: `gitdir: ${join(decoy.path, ".git")}\n` },
    { write: ".gitattributes", content: ATTRIBUTES },
    { write: "a.txt", content: "AAA\n" },
  ];
  const { bridge, run } = await finishedRun(t, repo, steps, { isolate: true });
  const discarded = await bridge.call("discard_run", { runId: run.runId });

  assert.deepEqual(listed(run), ["added .gitattributes", "modified a.txt"]);
  assert.match(run.changes.patch, /^-aaa\n\+AAA$/m);
  assert.equal(discarded.code, "conflict");
  assert.equal(trap.sprung(), "");
  assert.ok(decoy.has(".git/HEAD"));
});

test("a worker that sets core.worktree redirects neither the evidence nor undo", async (t) => {
  const [repo, other] = [makeRepo(t), makeRepo(t, { "base.txt": "from the worker\n" })];

  const steps = [{ write: "base.txt" }, { git: ["config", "core.worktree", other.path] }];
  const { run, undo } = await finishedRun(t, repo, steps);
  await undo();

  assert.deepEqual(listed(run), ["modified base.txt"]);
  assert.equal(other.read("base.txt"), "from the worker\n");
});

test("a replace ref cannot hide a worker's committed edit", async (t) => {
  const repo = makeRepo(t);

  const steps = [{ append: "base.txt" }, ...commitAll("work"), { git: ["replace", "HEAD:base.txt", "HEAD~:base.txt"] }];
  const { run } = await finishedRun(t, repo, steps);

  assert.match(run.changes.patch, /^\+from the worker$/m);
});
