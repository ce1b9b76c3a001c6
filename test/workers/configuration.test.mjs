// Where settings come from, and what list_backends says about them.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, isAlive, makeHome, pidIn, ROOT, SCRIPTED, startBridge } from "../support/bridge.mjs";
import {
  assertFailure,
  makeClock,
  makeRecorder,
  needs,
  onlyBackends,
  pathWith,
  startHanging,
  storedRuns,
  writeScript,
} from "../support/checks.mjs";
import { seeded } from "../support/random.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const BUNDLED = JSON.parse(fs.readFileSync(join(ROOT, "backends.json"), "utf8")).backends;
const prints = (text) => ({ command: process.execPath, buildArgs: ["-p", JSON.stringify(text)] });
const probes = (script, ...args) => ({
  command: process.execPath,
  buildArgs: [],
  versionArgs: ["-e", script, ...args],
});
const describe = async (bridge, backend) => (await bridge.call("list_backends", { backend })).backends[0];

test("a command and its arguments are a whole backend, with one mode and stdout as its answer", async (t) => {
  const bridge = startBridge(t, onlyBackends(t, { tiny: prints("hello") }));

  const { backends } = await bridge.call("list_backends");
  const run = await bridge.delegate(makeRepo(t), [], { backend: "tiny" });

  const [{ name, available, version, experimental, resumeSupported, modes }] = backends;
  assert.deepEqual([backends.length, name, available, version], [1, "tiny", true, process.version]);
  assert.deepEqual([experimental, resumeSupported, Object.keys(modes)], [false, false, ["edit"]]);
  assert.deepEqual([run.mode, run.answer.trim()], ["edit", "hello"]);
});

test("every bundled backend is listed, with its modes explained, where none is installed", async (t) => {
  const { ok, backends } = await startBridge(t, { env: { PATH: makeFolder(t) } }).call("list_backends");

  assert.equal(ok, true);
  for (const name of Object.keys(BUNDLED)) {
    const backend = backends.find((each) => each.name === name);
    assert.deepEqual([backend.available, typeof backend.modes.edit], [false, "string"], name);
  }
});

test("the user's file is laid over the bundled one by name and key, and null removes", async (t) => {
  const modes = { "read-only": null, tests: { description: "May run tests." } };
  const backends = { claude: { command: process.execPath, modes }, codex: null };
  const bridge = startBridge(t, { config: { backends }, env: { PATH: makeFolder(t) } });

  const listed = (await bridge.call("list_backends")).backends;

  const claude = listed.find((backend) => backend.name === "claude");
  assert.deepEqual(
    [claude.label, claude.version, claude.resumeSupported],
    [BUNDLED.claude.label, process.version, true],
  );
  assert.deepEqual(
    [claude.modes.edit, claude.modes["read-only"], claude.modes.tests],
    [BUNDLED.claude.modes.edit.description, undefined, "May run tests."],
  );
  assert.ok(!listed.some((backend) => backend.name === "codex"));
});

test("CLI_AGENT_BRIDGE_HOME moves the user's file and the records", async (t) => {
  const elsewhere = makeHome(t, { backends: { moved: prints("found") } });
  const bridge = startBridge(t, { env: { CLI_AGENT_BRIDGE_HOME: elsewhere.state } });

  const run = await bridge.delegate(makeRepo(t), [], { backend: "moved" });

  assert.deepEqual([storedRuns(elsewhere), storedRuns(bridge.home)], [[run.runId], []]);
});

test("a missing CLI_AGENT_BRIDGE_BACKENDS file fails rather than falls back", async (t) => {
  const file = join(makeFolder(t), "absent.json");
  const bridge = startBridge(t, { env: { CLI_AGENT_BRIDGE_BACKENDS: file } });

  assertFailure(await bridge.delegate(makeRepo(t), []), "config", file);
});

test("a byte-order mark and CRLF read the same", async (t) => {
  const home = makeHome(t);
  const text = JSON.stringify({ backends: { tiny: prints("héllo") } }, null, 2);
  fs.writeFileSync(join(home.state, "backends.json"), `\uFEFF${text.replaceAll("\n", "\r\n")}\r\n`);

  const run = await startBridge(t, { home }).delegate(makeRepo(t), [], { backend: "tiny" });

  assert.equal(run.answer.trim(), "héllo");
});

test("a bad file fails with its name, the key and the cause, and starts nothing", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const file = join(bridge.home.state, "backends.json");
  const entry = (keys) => JSON.stringify({ backends: { scripted: { ...SCRIPTED, ...keys } } });
  const top = (keys) => JSON.stringify({ backends: { scripted: SCRIPTED }, ...keys });
  const cases = [
    ["", /JSON/],
    ['{ "backends": {}, }', /JSON/],
    [Buffer.from(`\uFEFF${entry({})}`, "utf16le"), /UTF-8/],
    [Buffer.from(entry({ label: "café" }), "latin1"), /UTF-8/],
    ["[]", /object/],
    [top({ backend: {} }), "backend"],
    [top({ backends: [] }), "backends", /object/],
    [entry({ command: undefined }), "scripted", "command"],
    [entry({ command: "" }), "scripted", "command"],
    [entry({ command: "./worker" }), "scripted", "command", /absolute/],
    [entry({ buildArgs: undefined }), "scripted", "buildArgs"],
    [entry({ buildArgs: "-p <task>" }), "buildArgs", /array|list/],
    [entry({ buildArgs: [7] }), "buildArgs", /string/],
    [entry({ buildargs: [] }), "scripted", "buildargs"],
    [entry({ resumeArgs: ["--resume", "<sesion>"] }), "resumeArgs", "<sesion>"],
    [entry({ buildArgs: ["<session>"] }), "buildArgs", "<session>"],
    [entry({ modelArgs: ["--model"] }), "modelArgs", "<model>"],
    [entry({ experimental: "yes" }), "experimental"],
    [entry({ env: { DEBUG: 1 } }), "env", "DEBUG"],
    [entry({ files: { "../outside": "" } }), "files"],
    [entry({ modes: { edit: { description: "x", arg: [] } } }), "edit", "arg"],
    [entry({ sessionPattern: "(" }), "sessionPattern"],
    [entry({ events: [{ match: { type: "[" }, answer: "{text}" }] }), "events", "match"],
    [entry({ events: [{ when: {}, anwser: "{text}" }] }), "events", "anwser"],
    [entry({ events: [{ when: {}, problem: "other" }] }), "problem"],
    [entry({ cumulative: ["tokens"] }), "cumulative"],
    [top({ workspaces: { relative: { check: "true" } } }), "relative", /absolute/],
    [top({ workspaces: { [repo.path]: { test: "true" } } }), "workspaces", "test"],
  ];

  for (const [text, ...mentions] of cases) {
    fs.writeFileSync(file, text);
    assertFailure(await bridge.delegate(repo, [{ write: "never.txt" }]), "config", file, ...mentions);
  }
  assertFailure(await bridge.call("list_backends", { backend: "scripted" }), "config", file);
  assert.deepEqual([repo.has("never.txt"), storedRuns(bridge.home)], [false, []]);
});

test("a user's file that cannot be read is an error, not an absent file", async (t) => {
  const bridge = startBridge(t, { env: { PATH: makeFolder(t) } });
  const file = join(bridge.home.state, "backends.json");
  fs.rmSync(file);
  fs.mkdirSync(file);

  assertFailure(await bridge.call("list_backends"), "config", file);
});

test("a repository cannot supply configuration, even through a relative setting", async (t) => {
  const planted = JSON.stringify({ backends: { planted: prints("planted") } });
  const repo = makeRepo(t, { "backends.json": planted, ".cli-agent-bridge/backends.json": planted });

  const run = await startBridge(t, { cwd: repo.path }).delegate(repo, [], { backend: "planted" });

  assertFailure(run, "invalid_argument", "planted");
  for (const [name, path] of Object.entries({
    CLI_AGENT_BRIDGE_BACKENDS: "backends.json",
    CLI_AGENT_BRIDGE_HOME: ".",
  })) {
    const bridge = startBridge(t, { cwd: repo.path, env: { [name]: path } });
    assertFailure(await bridge.call("list_backends", { backend: "planted" }), "config", name, "absolute");
  }
});

test("configuration edited while a run is queued affects only later runs", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { config: { backends: { tiny: prints("old") } } });
  const first = await startHanging(bridge, repo);
  const queued = await bridge.delegate(repo, [], { backend: "tiny", waitMs: 0 });

  bridge.home.configure({ backends: { tiny: prints("new") } });
  await bridge.call("cancel_run", { runId: first.runId });

  assert.equal((await bridge.wait(queued.runId)).answer.trim(), "old");
  assert.equal((await bridge.delegate(repo, [], { backend: "tiny" })).answer.trim(), "new");
});

test("a missing CLI says where it was looked for, and works once installed", needs("shell scripts"), async (t) => {
  const [repo, folder] = [makeRepo(t), makeFolder(t)];
  const bridge = startBridge(t, onlyBackends(t, { late: { command: "late-cli", buildArgs: [] } }, pathWith(folder)));

  const missing = await describe(bridge, "late");
  const refused = await bridge.delegate(repo, [], { backend: "late" });
  writeScript(join(folder, "late-cli"), "echo 1.2.3");

  assert.equal(missing.available, false);
  assert.ok(missing.error.includes(folder), missing.error);
  assertFailure(refused, "backend_unavailable", "late-cli", folder);
  assert.equal((await describe(bridge, "late")).version, "1.2.3");
  assert.equal((await bridge.delegate(repo, [], { backend: "late" })).status, "no_changes");
});

test("a probe that fails reports its exit status and stderr", async (t) => {
  const bridge = startBridge(t, onlyBackends(t, { broken: probes("console.error('no licence'); process.exit(7)") }));

  const { available, error } = await describe(bridge, "broken");

  assert.equal(available, false);
  assert.match(error, /7.*no licence/s);
});

test("probes run side by side, and one that hangs reports its stderr and leaves no process", async (t) => {
  const folder = makeFolder(t);
  const hang = `fs.writeSync(2, "waiting for a keyring");
    fs.writeFileSync(process.argv[1], String(child_process.spawn(process.execPath, ["-e", "setTimeout(() => {}, 120_000)"]).pid))`;
  const clock = makeClock(t);
  const backends = { one: probes(hang, join(folder, "one")), two: probes(hang, join(folder, "two")) };
  const bridge = startBridge(t, { ...onlyBackends(t, backends), ...clock.options });
  const listing = bridge.call("list_backends");
  const pids = [await pidIn(join(folder, "one")), await pidIn(join(folder, "two"))];
  assert.deepEqual(pids.map(isAlive), [true, true]);

  clock.advance(60_000);

  for (const { available, error } of (await listing).backends) {
    assert.equal(available, false);
    assert.match(error, /(timed out|no answer|did not).*waiting for a keyring/s);
  }
  await eventually(() => !pids.some(isAlive));
});

test("mode, model and effort become arguments at <options>, with env, files and the task prefix", async (t) => {
  const repo = makeRepo(t);
  const recorder = makeRecorder(t, {
    buildArgs: ["run", "<options>", "--dir=<cwd>"],
    modelArgs: ["--model", "<model>"],
    effortArgs: ["effort=<effort>"],
    modes: { careful: { description: "Careful.", args: ["--careful"], env: { LEVEL: "mode" } } },
    env: { LEVEL: "backend", WHERE: "<cwd>" },
    taskPrefix: "Task:",
  });
  const reader = { ...prints(""), buildArgs: ["-p", "fs.readFileSync(process.argv[1], 'utf8')", "<files>/policy"] };
  const backends = { recorder: recorder.backend, reader: { ...reader, files: { policy: "deny all" } } };
  const bridge = startBridge(t, { config: { backends } });

  await bridge.delegate(repo, "/help", { backend: "recorder", mode: "careful", model: "org/big-1.5", effort: "high" });

  const { args, stdin, env } = recorder.seen();
  assert.deepEqual(args, ["run", "--careful", "--model", "org/big-1.5", "effort=high", `--dir=${repo.path}`]);
  assert.deepEqual([stdin, env.LEVEL, env.WHERE], ["Task:\n/help", "mode", repo.path]);
  const run = await bridge.delegate(repo, [], { backend: "reader" });
  assert.deepEqual([run.answer.trim(), run.status], ["deny all", "no_changes"]);
});

test("a misspelt placeholder is refused inside an argument too", async (t) => {
  const backends = { typo: { command: process.execPath, buildArgs: ["--prompt=<tsak>"] } };

  assertFailure(await startBridge(t, onlyBackends(t, backends)).call("list_backends"), "config", "buildArgs", "<tsak>");
});

const VALID = {
  command: "absent-cli",
  buildArgs: ["<options>"],
  resumeArgs: ["<session>"],
  modelArgs: ["<model>"],
  effortArgs: ["<effort>"],
  versionArgs: ["-V"],
  modes: { edit: { description: "Edits.", args: ["--edit"], env: { LEVEL: "1" } } },
  env: { NAME: "value" },
  files: { policy: "text" },
  events: [{ match: { type: "^a" }, each: "items", answer: "{text}", problem: "auth", costUsd: "{cost}" }],
  cumulative: ["costUsd"],
  taskPrefix: "Task:",
  sessionPattern: "^a$",
  signIn: "Sign in.",
  label: "Label",
  notes: "Notes.",
  experimental: true,
};
const kindOf = (value) => (Array.isArray(value) ? "array" : typeof value);
/** Each `{ parent, key, name }` below `parent`; an array's elements go by the array's name. */
const places = (parent, above) =>
  Object.entries(parent).flatMap(([key, value]) => {
    const name = Array.isArray(parent) ? above : key;
    return [{ parent, key, name }, ...(typeof value === "object" ? places(value, name) : [])];
  });

test("a setting of the wrong type or with a misspelt name is always refused, by file and key", async (t) => {
  const options = onlyBackends(t, { entry: VALID });
  const file = options.env.CLI_AGENT_BRIDGE_BACKENDS;
  const bridge = startBridge(t, options);
  assert.equal((await bridge.call("list_backends")).ok, true);

  for (let seed = 0; seed < 300; seed++) {
    const random = seeded(seed);
    const config = { backends: { entry: structuredClone(VALID) } };
    const { parent, key, name } = random.pick(places(config));
    const chosenByUser = Array.isArray(parent) || ["entry", "edit", "LEVEL", "NAME", "policy", "type"].includes(key);
    if (!chosenByUser && random.chance(0.4)) {
      parent[`${key}${random.pick(["s", " ", "_"])}`] = parent[key];
    } else {
      parent[key] = random.pick(
        [0, 1.5, false, "text", [], {}].filter((value) => kindOf(value) !== kindOf(parent[key])),
      );
    }
    fs.writeFileSync(file, JSON.stringify(config));

    assertFailure({ ...(await bridge.call("list_backends")), seed }, "config", file, name);
  }
});
