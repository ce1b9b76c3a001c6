// What a worker is started with, and what is reported when it cannot start or dies.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ENTRY, eventually, isAlive, pidIn, startBridge } from "../support/bridge.mjs";
import {
  assertFailure,
  contents,
  makeClock,
  makeRecorder,
  needs,
  pathWith,
  storedRuns,
  writeScript,
} from "../support/checks.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const AWKWARD = [
  "/help me",
  "$& $1 $` $' $$ $(false) `false` %PATH%",
  `"double" 'single' \\ \\" trailing\\`,
  "\n  two\r\nlines\n\n",
  "<session> <task> <model> <cwd> <files> <options>",
  "<options>",
  "héllo 日本語 🙂",
];

/** Delegates each task to a recorder with these arguments, and checks what arrived with `expected(task)`. */
async function assertArrival(t, buildArgs, tasks, expected) {
  const [repo, recorder] = [makeRepo(t), makeRecorder(t, { buildArgs })];
  const bridge = startBridge(t, { config: { backends: { recorder: recorder.backend } } });
  for (const task of tasks) {
    const run = await bridge.delegate(repo, task, { backend: "recorder" });
    assert.equal(run.status, "no_changes", run.error);
    const { args, stdin } = recorder.seen();
    assert.deepEqual({ args, stdin }, expected(task));
  }
}

test("a task of up to 1 MiB arrives on stdin unchanged, stays out of argv, and stdin is then closed", (t) =>
  assertArrival(t, [], [AWKWARD.join(""), "--help", " \0 ", "é".repeat(2 ** 19)], (stdin) => ({ args: [], stdin })));

test("a task in argv arrives as one unchanged argument, with stdin closed", (t) =>
  assertArrival(t, ["<task>", "end"], AWKWARD, (task) => ({ args: [task, "end"], stdin: "" })));

test("a task that looks like an option may follow --, or sit inside an argument", async (t) => {
  await assertArrival(t, ["--", "<task>"], ["--help", "- a list item"], (task) => ({ args: ["--", task], stdin: "" }));
  await assertArrival(t, ["--prompt=<task>"], ["-y $&"], (task) => ({ args: [`--prompt=${task}`], stdin: "" }));
});

test("a worker that exits before reading its task is no crash", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { config: { backends: { deaf: { command: "git", buildArgs: ["--version"] } } } });

  const run = await bridge.delegate(repo, "x".repeat(2 ** 20), { backend: "deaf" });

  assert.deepEqual([run.status, run.exitCode, bridge.stderr], ["no_changes", 0, ""]);
});

test("the worker starts in the folder that was named, and a stale PWD is corrected", async (t) => {
  const [repo, recorder] = [makeRepo(t, { "sub dir/a.txt": "a\n" }), makeRecorder(t)];
  const bridge = startBridge(t, { config: { backends: { recorder: recorder.backend } }, env: { PWD: makeFolder(t) } });
  const workspacePath = join(repo.path, "sub dir");

  const run = await bridge.delegate(repo, "x", { backend: "recorder", workspacePath });

  assert.deepEqual([recorder.seen().cwd, recorder.seen().env.PWD], [workspacePath, workspacePath]);
  assert.deepEqual([run.workspacePath, run.worktreeRoot], [workspacePath, repo.path]);
});

test("inherited Git routing redirects neither the bridge nor the worker", async (t) => {
  const [repo, decoy] = [makeRepo(t), makeRepo(t, { "decoy.txt": "decoy\n" })];
  const gitFolder = join(decoy.path, ".git");
  const env = {
    GIT_DIR: gitFolder,
    GIT_COMMON_DIR: gitFolder,
    GIT_WORK_TREE: decoy.path,
    GIT_INDEX_FILE: join(gitFolder, "index"),
    GIT_OBJECT_DIRECTORY: join(gitFolder, "objects"),
  };
  const before = contents(decoy.path);
  const steps = [{ write: "new.txt" }, { git: ["add", "-A"] }, { git: ["commit", "-m", "from the worker"] }];

  const run = await startBridge(t, { env }).delegate(repo, steps);

  assert.deepEqual([run.worktreeRoot, run.changes.fileCount, run.commits.createdCount], [repo.path, 1, 1]);
  assert.equal(repo.git("log", "-1", "--format=%s"), "from the worker\n");
  assert.deepEqual(contents(decoy.path), before);
});

test("a relative PATH entry cannot supply Git, a helper or a CLI", needs("shell scripts"), async (t) => {
  const repo = makeRepo(t);
  for (const name of ["git", "perl", "sh", "ps", "mkfifo", "planted-cli"]) {
    for (const folder of [".", "bin"]) writeScript(join(repo.path, folder, name), `: > '${repo.beside("ran")}'`);
  }
  repo.commit();
  const config = { backends: { planted: { command: "planted-cli", buildArgs: [] } } };
  const bridge = startBridge(t, { config, cwd: repo.path, env: pathWith(".", "", "bin") });

  assert.equal((await bridge.delegate(repo, [{ write: "new.txt" }])).status, "succeeded");
  assertFailure(await bridge.delegate(repo, "x", { backend: "planted", allowDirty: true }), "backend_unavailable");
  assert.equal((await bridge.call("list_backends", { backend: "planted" })).backends[0].available, false);
  assert.equal(fs.existsSync(repo.beside("ran")), false);
});

test("a folder or a file that cannot run does not hide the CLI further along PATH", needs("file modes"), async (t) => {
  const folders = [makeFolder(t), makeFolder(t), makeFolder(t)];
  fs.mkdirSync(join(folders[0], "some-cli"));
  fs.writeFileSync(join(folders[1], "some-cli"), "");
  writeScript(join(folders[2], "some-cli"), "echo found");
  const config = { backends: { some: { command: "some-cli", buildArgs: [] } } };

  const run = await startBridge(t, { config, env: pathWith(...folders) }).delegate(makeRepo(t), "x", {
    backend: "some",
  });

  assert.equal(run.answer.trim(), "found");
});

test(
  "a stalled lookup of the repository obeys the deadline and leaves no process",
  needs("shell scripts"),
  async (t) => {
    const [repo, folder, clock] = [makeRepo(t), makeFolder(t), makeClock(t)];
    writeScript(join(folder, "git"), `echo $$ > '${repo.beside("pid")}'; exec sleep 120`);
    const bridge = startBridge(t, { ...clock.options, env: pathWith(folder) });
    const result = bridge.delegate(repo, [], { timeoutMs: 5000 });
    const pid = await pidIn(repo.beside("pid"));

    clock.advance(5000);

    assertFailure(await result, "timed_out");
    await eventually(() => !isAlive(pid));
  },
);

test("death by signal is reported as that, with the edits so far", needs("signals"), async (t) => {
  const steps = [{ write: "half.txt" }, { js: 'process.kill(process.pid, "SIGKILL")' }];

  const run = await startBridge(t).delegate(makeRepo(t), steps);

  assertFailure(run, "worker_failed", "SIGKILL");
  assert.deepEqual([run.signal, run.exitCode, run.changes.fileCount], ["SIGKILL", null, 1]);
});

test("a CLI that cannot start is told from one that exits with 127", needs("shell scripts"), async (t) => {
  const repo = makeRepo(t);
  const command = repo.beside("orphaned-cli");
  fs.writeFileSync(command, "#!/no/such/interpreter\n", { mode: 0o755 });
  const bridge = startBridge(t, { config: { backends: { orphaned: { command, buildArgs: [] } } } });

  assertFailure(await bridge.delegate(repo, "x", { backend: "orphaned" }), "backend_unavailable", command);
  assertFailure(await bridge.delegate(repo, [{ exit: 127 }]), "worker_failed", "127");
});

test("an argument list that the system refuses is reported as too long, and frees the lock", async (t) => {
  const [repo, recorder] = [makeRepo(t), makeRecorder(t, { buildArgs: Array(80).fill("--<task>") })];
  const bridge = startBridge(t, { config: { backends: { recorder: recorder.backend } } });

  const run = await bridge.delegate(repo, "x".repeat(100_000), { backend: "recorder" });

  assert.equal(run.ok, false);
  assert.match(run.error, /too long|limit/);
  assert.equal((await bridge.delegate(repo, [])).status, "no_changes");
});

/** Has a worker call the bridge's own `run` command with the environment that `filter` leaves. */
async function assertNestingRefused(t, filter) {
  const [repo, other] = [makeRepo(t), makeRepo(t)];
  const bridge = startBridge(t);
  const args = [
    ENTRY,
    "run",
    "scripted",
    JSON.stringify([{ write: "never.txt" }]),
    "--workspace",
    other.path,
    "--json",
  ];
  const js = `import { spawnSync } from "node:child_process";
    const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => ${filter}.test(name)));
    const { stdout } = spawnSync(process.execPath, ${JSON.stringify(args)}, { env, encoding: "utf8" });
    console.log(JSON.stringify({ type: "answer", text: stdout }));`;

  const run = await bridge.delegate(repo, [{ js }]);

  assertFailure(JSON.parse(run.answer), "nested_delegation");
  assert.deepEqual([other.has("never.txt"), storedRuns(bridge.home)], [false, [run.runId]]);
}

test("a worker that has this bridge among its own tools is refused", (t) => assertNestingRefused(t, /./));

test(
  "nesting is refused even when the inner host filters the environment",
  { skip: process.platform !== "linux" && "needs the marker in /proc" },
  (t) => assertNestingRefused(t, /^(HOME|PATH)$/),
);
