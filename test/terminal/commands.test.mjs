// The terminal commands: what they print, and exit status 0 for ok, 1 for failed and 2 for bad usage.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { stripVTControlCharacters } from "node:util";
import {
  AGENT,
  ENTRY,
  eventually,
  isAlive,
  makeHome,
  pidIn,
  SCRIPTED,
  startBridge,
  terminal,
} from "../support/bridge.mjs";
import { largeFile } from "../support/checkout.mjs";
import { assertFailure, makeRecorder, needs, onlyBackends, startHanging, storedRuns } from "../support/checks.mjs";
import { cleanEnvironment, defer, makeFolder, makeRepo } from "../support/repo.mjs";

const COMMANDS = ["run", "backends", "runs", "watch", "diff", "steer", "cancel", "apply", "undo", "discard", "unlock"];
const EDIT = JSON.stringify([{ write: "new.txt" }, { answer: "Wrote it." }]);
const AS_TTY = {
  nodeArgs: ["--import", "data:text/javascript,process.stdout.isTTY=true"],
  env: { NO_COLOR: "", TERM: "xterm" },
};

/** A person in a checkout. `type(status, ...args)` runs a command and checks its exit status. */
function setUp(t, config) {
  const [repo, home] = [makeRepo(t), makeHome(t, config)];
  async function type(expected, ...args) {
    const options = typeof args.at(-1) === "object" ? args.pop() : {};
    const result = await terminal(t, args, { home, cwd: repo.path, ...options });
    assert.equal(result.status, expected, `${args.join(" ")}\n${result.stdout}${result.stderr}`);
    return result;
  }
  const json = async (expected, ...args) =>
    JSON.parse((await type(expected, args[0], "--json", ...args.slice(1))).stdout);
  /** Starts a command whose output is read while it runs. */
  function begin(...args) {
    const child = spawn(process.execPath, [ENTRY, ...args], { cwd: repo.path, env: cleanEnvironment(home.path) });
    const command = { child, output: "", exited: once(child, "close") };
    for (const stream of [child.stdout, child.stderr]) stream.on("data", (chunk) => (command.output += chunk));
    defer(t, () => child.kill() && command.exited);
    return command;
  }
  return { repo, home, type, json, begin };
}

test("--help lists every command, and a command's help lists its flags", async (t) => {
  const { type } = setUp(t);

  const { stdout } = await type(0, "--help");

  for (const command of COMMANDS) assert.match(stdout, new RegExp(`^ +${command} `, "m"));
  assert.match((await type(0, "run", "--help")).stdout, /--workspace.*--allow-dirty.*--timeout-ms.*--json/s);
});

test("help fits 80 columns, and advice names flags and commands rather than tools", async (t) => {
  const { type } = setUp(t);

  for (const command of COMMANDS) {
    const { stdout } = await type(0, "help", command);
    assert.ok(stdout.startsWith(`Usage: cli-agent-bridge ${command}`));
    assert.doesNotMatch(stdout, /.{81}|\w_\w|changes\.files|this server/);
  }
  assert.match((await type(2, "run", "scripted", EDIT, "--detach")).stderr, /Pass --isolate/);
});

test("on a terminal, prose breaks between words, and never inside quotes", async (t) => {
  const { type } = setUp(t);
  const task = JSON.stringify([{ answer: 'Afterwards I ran "npm run lint" and it passed.\n\n  indented' }]);
  const nodeArgs = ["--import", "data:text/javascript,process.stdout.columns=24"];

  const { stdout } = await type(0, "run", "scripted", task, { nodeArgs });

  assert.ok(stdout.includes('Afterwards I ran\n"npm run lint" and it\npassed.\n\n  indented'), stdout);
});

test("bad usage exits with 2, says why on stderr, and starts nothing", async (t) => {
  const { type, json, home } = setUp(t);
  const mistakes = [
    [["launch"], /launch/],
    [["constructor"], /constructor/],
    [["run", "scripted"], /task/],
    [["run", "scripted", "two", "words"], /task/],
    [["run", "scripted", EDIT, "--isolated"], /--isolated/],
    [["run", "scripted", EDIT, "--timeout-ms", "1e4"], /timeout/],
    [["run", "scripted,nothing", EDIT], /nothing/],
    [["diff"], /RUN/],
    [["runs", "extra"], /no arguments/],
  ];

  for (const [args, reason] of mistakes) {
    const { stdout, stderr } = await type(2, ...args);
    assert.match(stderr, reason);
    assert.equal(stdout, "");
  }
  assertFailure(await json(2, "run", "scripted", EDIT, "--repairs", "9"), "invalid_argument", "repairs");
  assert.deepEqual(storedRuns(home), []);
});

test("a refusal or an unknown run exits with 1", async (t) => {
  const { type } = setUp(t);

  for (const command of ["watch", "diff", "cancel", "apply", "undo", "discard"]) {
    assert.match((await type(1, command, "nothing")).stderr, /no run "nothing"/);
  }
  for (const args of [["run", "scripted", EDIT], ["runs"], ["watch"], ["unlock"]]) {
    assert.match((await type(1, ...args, { cwd: makeFolder(t) })).stderr, /Git checkout/);
  }
});

test("run works in the current folder; diff, undo and apply then take its id", async (t) => {
  const { repo, home, type, json } = setUp(t);

  const { stdout } = await type(0, "run", "scripted", EDIT);
  const [runId] = storedRuns(home);

  assert.match(stdout, new RegExp(`${runId} +scripted +succeeded.*Wrote it.*new.txt`, "s"));
  assert.deepEqual(
    await json(0, "watch", runId),
    await startBridge(t, { home }).call("wait_runs", { runIds: [runId] }),
  );
  assert.match((await type(0, "diff", runId)).stdout, /^diff --git.*\+from the worker\n$/s);
  assert.match((await type(0, "undo", runId)).stdout, /undone.*new.txt/s);
  assert.equal(repo.has("new.txt"), false);
  repo.write("new.txt", "mine\n");
  assert.match((await type(1, "apply", runId)).stderr, /new.txt/);
  fs.rmSync(join(repo.path, "new.txt"));
  assert.equal((await json(0, "apply", runId)).state, "applied");
  assert.equal(repo.read("new.txt"), "from the worker\n");
});

test("a run that fails exits with 1 and shows why", async (t) => {
  const { type } = setUp(t);

  const { stdout } = await type(1, "run", "scripted", JSON.stringify([{ stderr: "it broke" }, { exit: 3 }]));

  assert.match(stdout, /failed.*it broke/s);
});

test("run takes the tool's arguments as flags, and a task from stdin or after --", async (t) => {
  const recorder = makeRecorder(t, { modelArgs: ["<model>"] });
  const { repo, home, type, json } = setUp(t, { backends: { recorder: recorder.backend } });
  repo.write("sub/dirty.txt", "mine\n");
  const flags = ["--workspace", "sub", "--allow-dirty", "--model=big", "--timeout-ms", "600000"];

  await type(0, "run", "recorder", "-", ...flags, { input: "from\nstdin\n" });
  const { stdin, args, cwd } = recorder.seen();
  await type(0, "run", "--continue-run-id", storedRuns(home)[0], "--", "--help");

  assert.deepEqual([stdin, args, cwd], ["from\nstdin\n", ["big"], join(repo.path, "sub")]);
  assert.deepEqual([recorder.seen().stdin, recorder.seen().args[0]], ["--help", "--resume"]);
  assertFailure(await json(1, "run", "recorder", "x"), "dirty_workspace");
});

test("run with several backends compares them in isolation, in aligned columns", async (t) => {
  const { repo, type, json } = setUp(t, { backends: { "another-longer-name": SCRIPTED } });

  const { stdout } = await type(0, "run", "scripted,another-longer-name", EDIT);

  const [heading, ...rows] = stdout.split("\n").slice(0, 3);
  for (const row of rows) assert.equal(row.indexOf("succeeded"), heading.indexOf("STATUS"));
  assert.equal(repo.has("new.txt"), false);
  const [kept, dropped] = rows.map((row) => row.split(" ")[0]);
  await type(0, "apply", kept);
  assert.match((await type(0, "discard", dropped)).stdout, /discarded/);
  const states = (await json(0, "runs")).runs.map((run) => [run.runId, run.changes.state]);
  assert.deepEqual(Object.fromEntries(states), { [kept]: "applied", [dropped]: "discarded" });
});

test("diff pipes the whole exact patch, or one file's, and a terminal gets colour but none of the worker's escapes", async (t) => {
  const { repo, type, json } = setUp(t);
  const bytes = Buffer.from(`\x1b[2Jcaf\xe9\r\n${"line\n".repeat(5000)}`, "latin1");
  const steps = [{ write: "odd.txt", content: bytes.toString("hex"), encoding: "hex" }, { write: "other.txt" }];
  const { runId } = await json(0, "run", "scripted", "-", "--isolate", { input: JSON.stringify(steps) });

  fs.writeFileSync(repo.beside("patch"), (await type(0, "diff", runId)).bytes);
  repo.git("apply", repo.beside("patch"));
  const { stdout: shown } = await type(0, "diff", runId, AS_TTY);

  assert.deepEqual(fs.readFileSync(join(repo.path, "odd.txt")), bytes);
  assert.deepEqual((await type(0, "diff", runId, "other.txt")).stdout.match(/^\+.*/gm), [
    "+++ b/other.txt",
    "+from the worker",
  ]);
  assert.ok(shown.includes("\x1b[32m+line") && !shown.includes("\x1b[2J"));
});

test("backends says which CLIs are ready, in colour only on a terminal that wants it", async (t) => {
  const { type } = setUp(t);
  const { env } = onlyBackends(t, { scripted: SCRIPTED, absent: { command: "absent-cli", buildArgs: [] } });

  const { stdout: plain } = await type(0, "backends", { env });
  const { stdout: coloured } = await type(0, "backends", { ...AS_TTY, env: { ...AS_TTY.env, ...env } });
  const { stdout: unwanted } = await type(0, "backends", { ...AS_TTY, env: { ...env, NO_COLOR: "1" } });

  assert.match(plain, new RegExp(`^scripted +yes .*${process.version}\nabsent +no .*not found`, "m"));
  assert.notEqual(coloured, plain);
  assert.deepEqual([stripVTControlCharacters(coloured), unwanted], [plain, plain]);
});

test("runs, watch, unlock and cancel reach a run that a server owns", async (t) => {
  const { repo, home, type, begin } = setUp(t);
  const steps = [{ emit: { type: "activity", text: "pondering" } }];
  const { runId, pid } = await startHanging(startBridge(t, { home }), repo, steps);
  const watcher = begin("watch");
  await eventually(() => watcher.output.includes("pondering"));

  assert.match((await type(0, "runs")).stdout, new RegExp(`${runId} +scripted +running .*pondering`));
  assert.match((await type(1, "unlock")).stderr, new RegExp(`${runId}.*alive`));
  assert.match((await type(0, "cancel", runId)).stdout, /cancelled/);

  assert.deepEqual([isAlive(pid), await watcher.exited], [false, [1, null]]);
  assert.match(watcher.output, /cancelled/);
  assert.match((await type(0, "unlock")).stdout, /not locked/);
  assert.match((await type(0, "watch")).stdout, /No run is live/);
});

test("run shows live activity, and Ctrl-C cancels it and shows the edits so far", needs("signals"), async (t) => {
  const { repo, begin } = setUp(t);
  const steps = [
    { write: "half.txt" },
    { emit: { type: "activity", text: "pondering" } },
    { hang: repo.beside("pid") },
  ];
  const command = begin("run", "scripted", JSON.stringify(steps));
  const pid = await pidIn(repo.beside("pid"));
  await eventually(() => command.output.includes("pondering"));

  command.child.kill("SIGINT");

  assert.deepEqual([await command.exited, isAlive(pid)], [[1, null], false]);
  assert.match(command.output, /cancelled.*half.txt/s);
});

test("Ctrl-C on watch leaves the run alone", needs("signals"), async (t) => {
  const { repo, home, json, begin } = setUp(t);
  const { runId } = await startHanging(startBridge(t, { home }), repo);
  const watcher = begin("watch", runId);
  await eventually(() => watcher.output.includes("scripted"));

  watcher.child.kill("SIGINT");
  await watcher.exited;

  assert.equal((await json(0, "runs")).runs[0].status, "running");
  assert.doesNotMatch(watcher.output, /was cancelled/);
});

test("run goes on when nobody reads its activity any more", async (t) => {
  const { repo, begin } = setUp(t);
  const steps = [
    { until: repo.beside("go") },
    { emit: { type: "activity", text: "unread" } },
    { sleep: 200 },
    { write: "new.txt" },
  ];
  const command = begin("run", "scripted", JSON.stringify(steps));

  await once(command.child.stderr.destroy(), "close");
  fs.writeFileSync(repo.beside("go"), "");

  assert.deepEqual(await command.exited, [0, null]);
  assert.match(command.output, /succeeded/);
});

test("a comparison shows each run's warnings, and advice names commands rather than tools", async (t) => {
  const { type } = setUp(t);

  const { stdout } = await type(0, "run", "scripted,scripted", JSON.stringify([largeFile("large.bin")]));
  const { stderr } = await type(1, "discard", /\w+-[0-9a-f]{10}/.exec(stdout)[0]);

  assert.equal(stdout.match(/^scripted: Over 100 MiB/gm).length, 2);
  assert.match(stderr, /"cli-agent-bridge discard" with --force removes it/);
});

test("steer gives a server's live run further words, and actions shows them", async (t) => {
  const { repo, home, type } = setUp(t, { backends: { agent: AGENT } });
  const { runId } = await startHanging(startBridge(t, { home }), repo, [], { backend: "agent" });

  await type(0, "steer", runId, "Use tabs.");

  assert.match((await type(0, "watch", runId)).stdout, /Heard: .*Use tabs\./s);
  assert.match((await type(0, "diff", runId, "--part", "actions")).stdout, /^[\d.]+s\ttold\tUse tabs\.$/m);
  assert.match((await type(2, "steer", runId, "Too late.")).stderr, /--continue-run-id/);
});
