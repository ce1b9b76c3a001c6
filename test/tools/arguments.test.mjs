// Nothing is coerced, clamped or ignored, and a refused call starts nothing and changes nothing.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { sinceGit } from "../support/checkout.mjs";
import { assertFailure, contents, makeRecorder, storedRuns } from "../support/checks.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

/** `refuse(args, code, ...mentions)` delegates from a server whose own folder is a repository, and proves the refusal. */
function setUp(t, { entry, env } = {}) {
  const repo = makeRepo(t);
  const recorder = makeRecorder(t, entry);
  const bridge = startBridge(t, { config: { backends: { recorder: recorder.backend } }, cwd: repo.path, env });
  async function refuse(args, code, ...mentions) {
    const before = contents(repo.path);
    const call = {
      name: "delegate_task",
      arguments: { backend: "recorder", task: "x", workspacePath: repo.path, ...args },
    };
    const { result } = await bridge.request("tools/call", call);
    assertFailure(result.structuredContent, code, ...mentions);
    assert.deepEqual([result.isError, recorder.started(), storedRuns(bridge.home)], [true, false, []]);
    assert.deepEqual(contents(repo.path), before);
  }
  return { repo, bridge, refuse };
}

test("delegate_task refuses, by name, an argument that is missing, unknown, mistyped or out of range", async (t) => {
  const { refuse } = setUp(t);
  const wrong = {
    backend: [undefined, 7, "", null],
    task: [undefined, "", ["x"], "x".repeat(2 ** 20 + 1), "é".repeat(2 ** 19 + 1)],
    workspacePath: [undefined, "", ".", "repo/sub", "~", true],
    allowDirty: ["true", 1, null],
    isolate: ["false"],
    check: ["npm test"],
    mode: [false],
    repairs: [-1, 4, 1.5, "1"],
    timeoutMs: [4999, 14_400_001, "5000", 5000.5],
    waitMs: [-1, 14_400_001, "0"],
    allow_dirty: [true],
    command: ["sh"],
    constructor: [1],
  };

  for (const [name, values] of Object.entries(wrong)) {
    for (const value of values) await refuse({ [name]: value }, "invalid_argument", name);
  }
});

test("the other tools are as strict", async (t) => {
  const { bridge } = setUp(t);
  const calls = [
    ["list_backends", { backend: 1 }, "backend"],
    ["list_backends", { all: true }, "all"],
    ["workspace_status", {}, "workspacePath"],
    ["workspace_status", { workspacePath: "." }, "workspacePath"],
    ["wait_runs", { runIds: [] }, "runIds"],
    ["wait_runs", { runIds: "one" }, "runIds"],
    ["wait_runs", { runIds: [7] }, "runIds"],
    ["wait_runs", { runIds: Array.from({ length: 17 }, (_, index) => `run-${index}`) }, "runIds"],
    ["wait_runs", { runIds: ["a"], until: "some" }, "until"],
    ["read_run", { runId: "a" }, "part"],
    ["read_run", { runId: "a", part: "record.json" }, "part"],
    ["read_run", { runId: "a", part: "patch", offset: -1 }, "offset"],
    ["cancel_run", {}, "runId"],
    ["apply_run", { runId: "a", force: true }, "force"],
    ["undo_run", { runId: ["a"] }, "runId"],
    ["discard_run", { runId: "a", force: "yes" }, "force"],
  ];

  for (const [tool, args, name] of calls) assertFailure(await bridge.call(tool, args), "invalid_argument", name);
});

test("an unknown backend is refused with the names that exist", async (t) => {
  const { refuse } = setUp(t);

  for (const backend of ["nothing", "constructor", "__proto__", process.execPath]) {
    await refuse({ backend }, "invalid_argument", "recorder", "scripted");
  }
});

test("what a backend lacks is refused rather than dropped", async (t) => {
  const { refuse } = setUp(t, { entry: { resumeArgs: ["--continue"] } });

  await refuse({ mode: "read-only" }, "unsupported", "read-only", "edit");
  await refuse({ mode: "toString" }, "unsupported", "toString");
  await refuse({ model: "large" }, "unsupported", "model");
  await refuse({ effort: "high" }, "unsupported", "effort");
  await refuse({ backend: "sh", resumeSessionId: "abc" }, "unsupported", /resume/i);
  await refuse({ resumeSessionId: "abc" }, "unsupported", /session/i);
});

test("session, model and effort values can never become flags", async (t) => {
  const { refuse } = setUp(t, { entry: { modelArgs: ["--model", "<model>"], effortArgs: ["--effort", "<effort>"] } });

  for (const name of ["resumeSessionId", "model", "effort"]) {
    for (const value of ["--yolo", "-y", "a --yolo", "a\n--yolo", 'a" x="y', "a\0", ""]) {
      await refuse({ [name]: value }, "invalid_argument", name);
    }
  }
});

test("a session id that does not fit the backend's pattern is refused", async (t) => {
  const { refuse } = setUp(t, { entry: { sessionPattern: "^[0-9]+$" } });

  await refuse({ resumeSessionId: "latest" }, "invalid_argument", /session/i);
});

test("a task that cannot travel in argv is refused", async (t) => {
  const { refuse } = setUp(t, { entry: { buildArgs: ["<task>"] } });

  // Lenient parsers read "- y" as a group of short flags.
  for (const task of ["--yolo", "-y", "- y"]) await refuse({ task }, "invalid_argument", /option|flag/);
  await refuse({ task: "a\0b" }, "invalid_argument", /NUL/);
  await refuse({ task: "x".repeat(2 ** 20) }, "invalid_argument", /too long|limit/);
});

test("a mistyped folder, a file, a plain folder and a bare repository are refused, and nothing runs elsewhere", async (t) => {
  const { repo, bridge, refuse } = setUp(t);
  const bare = repo.beside("bare.git");
  repo.git("clone", "-q", "--bare", ".", bare);
  const plain = makeFolder(t);

  for (const workspacePath of [
    join(repo.path, "typo"),
    join(repo.path, "base.txt"),
    plain,
    bare,
    join(repo.path, ".git"),
  ]) {
    await refuse({ workspacePath }, "not_a_repository", workspacePath);
    assertFailure(await bridge.call("workspace_status", { workspacePath }), "not_a_repository", workspacePath);
  }
  assert.deepEqual(contents(plain), {});
});

test("a repository that Git finds unsafely owned is refused with Git's remedy", sinceGit("2.35.2"), async (t) => {
  if (process.getuid?.() !== 0) return t.skip("only root can give a folder away");
  const { repo, refuse } = setUp(t);
  fs.chownSync(repo.path, 12345, 12345);

  await refuse({}, "not_a_repository", "safe.directory");
});

test("a dirty tree is refused, with the ways forward, and left as it was", async (t) => {
  const repo = makeRepo(t);
  repo.write("base.txt", "my edit\n");

  const run = await startBridge(t).delegate(repo, [{ write: "never.txt" }]);

  assertFailure(run, "dirty_workspace", "allowDirty", "isolate");
  assert.equal(repo.git("status", "--porcelain"), " M base.txt\n");
});
