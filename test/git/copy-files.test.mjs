// A copy has all that the checkout has, within a budget, and names what it lacks.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { eventually, makeHome, ROOT, startBridge } from "../support/bridge.mjs";
import { assertOk, filesIn, isolatedRun, LINUX, listed, POSIX, stateOf, withScripts } from "../support/checkout.mjs";
import { pathWith, runWhen, writeScript } from "../support/checks.mjs";
import { copiesIn, EDIT, has } from "../support/copies.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const MIB = 2 ** 20;

/** Takes no room on the disk. */
function writeSparse(repo, name, size) {
  repo.write(name, "");
  fs.truncateSync(join(repo.path, name), size);
}

/** Options for a server in which copying a file whose name holds "trouble" fails with `code`, or never ends. */
function withTrouble(code) {
  const preload = pathToFileURL(join(ROOT, "test", "support", "copy-faults.mjs"));
  preload.searchParams.set("code", code);
  return { nodeArgs: ["--import", preload.href] };
}

test("with no setup, a check that needs installed packages and ignored settings passes", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "node_modules/\n.env\n", "index.js": 'module.exports = require("left");' });
  repo.write("node_modules/left/index.js", "module.exports = 1;");
  repo.write(".env", "PORT=1\n");
  const bridge = withScripts(repo, { check: 'require(process.cwd()); fs.readFileSync(".env");' });

  const { run } = await isolatedRun(t, repo, EDIT, { bridge, check: true });

  assert.deepEqual([run.check.passed, run.warnings, listed(run)], [true, [], ["added new.txt"]]);
});

test("files keep their bytes, permissions and times, and none is shared with the checkout", POSIX, async (t) => {
  const repo = makeRepo(t, { ".gitattributes": "* text=auto\n", ".gitignore": "out/\n", "keys/id": "a\r\nb\n" });
  repo.write("out/built.o", "\0");
  fs.mkdirSync(join(repo.path, "empty"));
  execFileSync("mkfifo", [join(repo.path, "out/pipe")]);
  fs.chmodSync(join(repo.path, "keys/id"), 0o600);
  fs.chmodSync(join(repo.path, "keys"), 0o700);
  fs.utimesSync(join(repo.path, "out/built.o"), 1000, 1000);

  const { run } = await isolatedRun(t, repo, EDIT);

  const stat = (name) => fs.lstatSync(join(run.isolatedPath, name));
  fs.rmSync(join(repo.path, "out/pipe"));
  const { "new.txt": _made, ...copied } = filesIn(run.isolatedPath);
  assert.deepEqual(copied, filesIn(repo.path));
  assert.deepEqual([stat("keys").mode & 0o777, stat("empty").isDirectory()], [0o700, true]);
  assert.deepEqual([stat("out/built.o").mtimeMs, stat("out/built.o").nlink, stat("keys/id").nlink], [1e6, 1, 1]);
});

test("a name that is not UTF-8 is copied, in an ignored folder too", LINUX, async (t) => {
  const repo = makeRepo(t, { ".gitignore": "out/\n" });
  const place = (root) => Buffer.from(`${root}/out/caf\xe9`, "latin1");
  fs.mkdirSync(join(repo.path, "out"));
  fs.writeFileSync(place(repo.path), "x");

  const { run } = await isolatedRun(t, repo, EDIT);

  assert.equal(fs.readFileSync(place(run.isolatedPath), "utf8"), "x");
});

test("an ignored folder past the budget is left out and named, but for what .worktreeinclude lists", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "data/\nsmall/\n*.iso\n", ".worktreeinclude": "*.pem\n" });
  for (const name of ["data/huge.bin", "disk.iso"]) writeSparse(repo, name, 2049 * MIB);
  for (const name of ["data/deep/key.pem", "data/deep/other", "small/a.txt"]) repo.write(name, "a\n");

  const { run } = await isolatedRun(t, repo, EDIT);

  assert.match(run.warnings.join("\n"), /\.worktreeinclude.*: data, disk\.iso\.$/m);
  const names = ["data/deep/key.pem", "small/a.txt", "data/deep/other", "data/huge.bin", "disk.iso"];
  assert.deepEqual(names.filter(has(run)), names.slice(0, 2));
});

test("with a setup, ignored folders are left to it unless .worktreeinclude lists them", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "node_modules/\ncerts/\n.env\n", ".worktreeinclude": "certs/\n" });
  const names = [".env", "certs/a.pem", "node_modules/a/index.js", ".venv/pyvenv.cfg", ".venv/bin/python"];
  for (const name of names) repo.write(name, "a\n");
  repo.write(".venv/.gitignore", "*\n");

  const { run } = await isolatedRun(t, repo, EDIT, { bridge: withScripts(repo, { setup: "" }) });

  assert.deepEqual([names.filter(has(run)), run.warnings], [names.slice(0, 2), []]);
});

test("the repository's other worktrees and the bridge's own state are not copied", async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".tool/\n" });
  repo.write(".tool/settings.json", "{}");
  repo.git("worktree", "add", "-q", "--detach", ".tool/worktrees/other");
  const home = makeHome(t);
  const state = join(repo.path, "state");
  const env = { CLI_AGENT_BRIDGE_HOME: state, CLI_AGENT_BRIDGE_BACKENDS: join(home.state, "backends.json") };
  const { bridge } = await isolatedRun(t, repo, EDIT, { bridge: { home, env } });

  const run = assertOk(await bridge.delegate(repo, EDIT, { isolate: true }));

  const names = [".tool/settings.json", ".tool/worktrees/other", "state/copies", "state/runs"];
  assert.deepEqual([names.filter(has(run)), run.warnings], [names.slice(0, 1), []]);
});

test("a file that cannot be read is named, and its absence is not the worker's change", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "out/\n", "trouble.txt": "a\n" });
  repo.write("out/trouble.key", "a\n");

  const { run, apply } = await isolatedRun(t, repo, EDIT, { bridge: withTrouble("EACCES") });

  assert.match(run.warnings.join("\n"), /not be read.*out\/trouble\.key, trouble\.txt/);
  assert.deepEqual([assertOk(await apply()).files, repo.read("trouble.txt")], [["new.txt"], "a\n"]);
});

test("a full disk fails the run before any worker, and leaves no copy", async (t) => {
  const repo = makeRepo(t, { "a.txt": "a\n", "trouble.txt": "a\n" });
  const [before, bridge] = [stateOf(repo), startBridge(t, withTrouble("ENOSPC"))];

  const run = await bridge.delegate(repo, [{ write: repo.beside("started") }], { isolate: true });

  assert.deepEqual([run.code, fs.existsSync(repo.beside("started"))], ["disk_full", false]);
  assert.deepEqual([copiesIn(bridge.home), stateOf(repo)], [[], before]);
});

for (const ending of ["cancelled", "interrupted"]) {
  test(`a long copy shows its progress, and leaves nothing when it is ${ending}`, async (t) => {
    const repo = makeRepo(t, { "a.txt": "a\n", "trouble.txt": "a\n" });
    const bridge = startBridge(t, withTrouble("never"));
    const { runId } = await bridge.delegate(repo, EDIT, { isolate: true, waitMs: 0 });
    await runWhen(bridge, runId, (run) => /^Making the copy: \d of 2 files$/.test(run.activity.text));

    if (ending === "cancelled") await bridge.call("cancel_run", { runId });
    else bridge.child.kill("SIGKILL");

    assert.equal((await startBridge(t, { home: bridge.home }).wait(runId)).status, ending);
    await eventually(() => copiesIn(bridge.home).length === 0);
  });
}

for (const [outcome, cp] of [
  ["clones", 'shift; /bin/cp "$@"'],
  ["fails halfway", 'mkdir "$6/deps"; : > "$6/deps/0.js"; exit 1'],
]) {
  test(`on macOS a large ignored folder is whole and leads to the copy when cp ${outcome}`, LINUX, async (t) => {
    const repo = makeRepo(t, { ".gitignore": "deps/\n" });
    for (let number = 0; number < 100; number++) repo.write(`deps/${number}.js`, "whole");
    fs.symlinkSync(repo.path, join(repo.path, "deps/self"));
    const tools = makeFolder(t);
    writeScript(join(tools, "cp"), `echo "$@" > "${tools}/called"; ${cp}`);
    const pretend = encodeURIComponent('Object.defineProperty(process, "platform", { value: "darwin" })');
    const env = { NODE_OPTIONS: `--import=data:text/javascript,${pretend}`, ...pathWith(tools) };

    const { run } = await isolatedRun(t, repo, EDIT, { bridge: { env } });

    const [original, copy] = [repo.path, run.isolatedPath].map((root) => join(root, "deps"));
    assert.equal(fs.readFileSync(join(tools, "called"), "utf8"), `-c -p -P -R ./deps ${run.isolatedPath}\n`);
    assert.deepEqual(filesIn(copy), { ...filesIn(original), self: { link: run.isolatedPath } });
  });
}

test("files that cp copies keep their permissions and times, whatever the umask", POSIX, async (t) => {
  const repo = makeRepo(t, { ".gitignore": "deps/\n" });
  const modes = { deps: 0o2775, "deps/open": 0o2777, "deps/open/0": 0o666, "deps/open/1": 0o700, "deps/open/2": 0o444 };
  for (let number = 0; number < 100; number++) repo.write(`deps/open/${number}`, "");
  for (const [name, mode] of Object.entries(modes)) fs.chmodSync(join(repo.path, name), mode);
  for (const name of Object.keys(modes)) fs.utimesSync(join(repo.path, name), 1000, 1000);
  const bridge = { nodeArgs: ["--import", "data:text/javascript,process.umask(0o77)"] };

  const { run } = await isolatedRun(t, repo, EDIT, { bridge });

  for (const [name, mode] of Object.entries(modes)) {
    const stats = fs.statSync(join(run.isolatedPath, name));
    assert.deepEqual(
      [stats.mode & 0o7777, stats.isDirectory() || stats.mtimeMs],
      [mode, stats.isDirectory() || 1e6],
      name,
    );
  }
});

test("a tree that is copied in many batches is whole, read-only folders included", POSIX, async (t) => {
  const repo = makeRepo(t, { ".gitignore": "deps/\n" });
  for (let number = 0; number < 5200; number++) {
    const folder = number < 5100 ? "flat" : `nested/${number % 7}/${number % 3}`;
    repo.write(`deps/${folder}/-${number}`, `${number}`);
  }
  const closed = "deps/nested/0/0";
  fs.chmodSync(join(repo.path, closed), 0o555);

  const { run, discard } = await isolatedRun(t, repo, EDIT);

  fs.chmodSync(join(repo.path, closed), 0o755);
  assert.deepEqual(filesIn(join(run.isolatedPath, "deps")), filesIn(join(repo.path, "deps")));
  assert.equal(fs.statSync(join(run.isolatedPath, closed)).mode & 0o777, 0o555);
  assertOk(await discard());
});
