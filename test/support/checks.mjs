// Steps and assertions that the tests of the server's outer surface share.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { delimiter, dirname, join } from "node:path";
import { pathToFileURL } from "node:url";
import { eventually, pidIn, ROOT, SCRIPTED } from "./bridge.mjs";
import { makeFolder } from "./repo.mjs";

export const PREFIX = "io.modelcontextprotocol/";
const RECORDER = join(ROOT, "test", "support", "recorder.mjs");

/** Test options that skip, with the reason, what Windows does not have. */
export const needs = (feature) => ({ skip: process.platform === "win32" && `needs ${feature}` });

/** `params` as a request of the 2026-07-28 era carries them. */
export const modern = (params = {}, capabilities = {}) => ({
  ...params,
  _meta: { [`${PREFIX}protocolVersion`]: "2026-07-28", [`${PREFIX}clientCapabilities`]: capabilities, ...params._meta },
});

/** The `params` of a `tools/call` that has the scripted worker play `steps`. */
export const delegation = (repo, steps, args = {}) => ({
  name: "delegate_task",
  arguments: { backend: "scripted", task: JSON.stringify(steps), workspacePath: repo.path, ...args },
});

export const cancelRequest = (bridge, requestId) =>
  bridge.send({ method: "notifications/cancelled", params: { requestId } });

export const answersTo = (bridge, id) => bridge.messages.filter((message) => message.id === id);

export const listRuns = async (bridge, repo) =>
  (await bridge.call("workspace_status", { workspacePath: repo.path })).runs;

/** The Run as it is now. */
export const peek = async (bridge, runId) => (await bridge.call("wait_runs", { runIds: [runId], waitMs: 0 })).runs[0];

/** Waits until the Run satisfies `condition`, and returns it. */
export const runWhen = (bridge, runId, condition) =>
  eventually(async () => {
    const run = await peek(bridge, runId);
    return condition(run) && run;
  });

/** Starts a run that plays `steps` and then hangs. Resolves once it does. */
export async function startHanging(bridge, repo, steps = [], args = {}) {
  const file = repo.beside(`pid-${crypto.randomUUID()}`);
  const run = await bridge.delegate(repo, [...steps, { hang: file }], { waitMs: 0, ...args });
  assert.equal(run.ok, true, run.error);
  return { runId: run.runId, pid: await pidIn(file) };
}

/** Starts a run that plays `steps` only after `release()`. */
export async function startHeld(bridge, repo, steps = [], args = {}) {
  const flag = repo.beside(`go-${crypto.randomUUID()}`);
  const run = await bridge.delegate(repo, [{ until: flag }, ...steps], { waitMs: 0, ...args });
  assert.equal(run.ok, true, run.error);
  return { runId: run.runId, release: () => fs.writeFileSync(flag, "") };
}

/** A result that failed with `code`, and whose `error` holds each of `mentions`. */
export function assertFailure(result, code, ...mentions) {
  assert.deepEqual({ ok: result.ok, code: result.code }, { ok: false, code }, JSON.stringify(result));
  for (const mention of mentions) {
    if (mention instanceof RegExp) assert.match(result.error, mention);
    else assert.ok(result.error.includes(mention), `"${mention}" is missing from: ${result.error}`);
  }
}

export const runFolder = (home, runId) => join(home.state, "runs", runId);

export function storedRuns(home) {
  const folder = join(home.state, "runs");
  return fs.existsSync(folder)
    ? fs
        .readdirSync(folder)
        .filter((name) => name !== ".gitignore")
        .sort()
    : [];
}

/** Every name below `folder`, with the bytes of each plain file. Equal twice means that nothing was written. */
export function contents(folder) {
  const read = (path) => {
    try {
      const stats = fs.lstatSync(path);
      return stats.isFile() && stats.size > 0 ? fs.readFileSync(path, "latin1") : "";
    } catch (error) {
      if (error.code === "ENOENT") return ""; // A live server's draft, renamed meanwhile.
      throw error;
    }
  };
  return Object.fromEntries(
    fs.readdirSync(folder, { recursive: true }).map((name) => [name, read(join(folder, name))]),
  );
}

/** A backend whose worker saves how it was started; `seen()` gives its latest `{ args, stdin, cwd, env }`. */
export function makeRecorder(t, { buildArgs = [], resumeArgs = ["--resume", "<session>"], ...entry } = {}) {
  const file = join(makeFolder(t), "seen.json");
  return {
    backend: {
      command: process.execPath,
      buildArgs: [RECORDER, file, ...buildArgs],
      resumeArgs: [RECORDER, file, ...resumeArgs],
      events: [{ when: { type: "session" }, session: "{id}" }],
      ...entry,
    },
    started: () => fs.existsSync(file),
    seen: () => JSON.parse(fs.readFileSync(file, "utf8")),
  };
}

/** Options for a server that reads `backends` alone, so that no probe can reach a real CLI. */
export function onlyBackends(t, backends, env = {}) {
  const file = join(makeFolder(t), "only.json");
  fs.writeFileSync(file, JSON.stringify({ backends }));
  return { env: { CLI_AGENT_BRIDGE_BACKENDS: file, ...env } };
}

/** An environment with `folders` ahead of the machine's PATH. */
export const pathWith = (...folders) => ({ PATH: [...folders, process.env.PATH].join(delimiter) });

export function writeScript(path, body) {
  fs.mkdirSync(dirname(path), { recursive: true });
  fs.writeFileSync(path, `#!/bin/sh\n${body}\n`, { mode: 0o755 });
}

/** A clock for a server started with `options`: `advance(ms)` moves it on, and fires the timers that fall due. */
export function makeClock(t) {
  const file = join(makeFolder(t), "offset");
  const preload = pathToFileURL(join(ROOT, "test", "support", "clock.mjs"));
  preload.searchParams.set("file", file);
  let offset = 0;
  const advance = (ms) => {
    offset += ms;
    // Appended, because Windows cannot replace a file that is being read.
    fs.appendFileSync(file, `${offset}\n`);
  };
  advance(0);
  return { options: { nodeArgs: ["--import", preload.href] }, advance };
}

export const event = (type, text) => ({ emit: { type, text } });

export const withRules = (...events) => ({ config: { backends: { scripted: { ...SCRIPTED, events } } } });

/** Leaves a `delegate_task` pending under `id`, and resolves once its worker hangs. */
export async function pendingDelegation(bridge, repo, id, params = {}) {
  const steps = [{ write: "half.txt" }, { hang: repo.beside("pid") }];
  bridge.request("tools/call", { ...delegation(repo, steps, { waitMs: 600_000 }), ...params }, id);
  const pid = await pidIn(repo.beside("pid"));
  return { pid, runId: (await listRuns(bridge, repo))[0].runId };
}
