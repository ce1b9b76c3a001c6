// Drives the real server over stdio, and its terminal commands, with a scratch home folder.
import { spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { cleanEnvironment, defer, makeFolder } from "./repo.mjs";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));
export const ENTRY = process.env.BRIDGE_ENTRY ?? join(ROOT, "dist", "server.mjs");
const WORKER = join(ROOT, "test", "support", "worker.mjs");

export const SCRIPTED = {
  label: "Scripted worker (no model)",
  command: process.execPath,
  buildArgs: [WORKER],
  resumeArgs: [WORKER, "--resume", "<session>"],
  modes: { edit: { description: "Plays its script." }, "read-only": { description: "Plays its script, too." } },
  events: [
    { when: { type: "session" }, session: "{id}" },
    { when: { type: "activity" }, activity: "{text}" },
    { when: { type: "answer" }, answer: "{text}" },
    { when: { type: "denial" }, denial: "{text}" },
    { when: { type: "error" }, error: "{text}" },
    { when: { type: "usage" }, inputTokens: "{input}", outputTokens: "{output}", costUsd: "{cost}" },
  ],
};

/** The scripted agent of agent.mjs. Add it to a test's `backends`, and give it its steps as JSON in `task`. */
export const AGENT = {
  command: process.execPath,
  buildArgs: [join(ROOT, "test", "support", "agent.mjs")],
  protocol: "acp",
  modes: SCRIPTED.modes,
};

/** A scratch HOME whose user file adds the backends `scripted` and `sh`, and whatever `config` holds. */
export function makeHome(t, config = {}) {
  const path = makeFolder(t);
  const state = join(path, ".cli-agent-bridge");
  fs.mkdirSync(state, { mode: 0o700 });
  const home = {
    path,
    state,
    configure({ backends, ...rest }) {
      const all = { scripted: SCRIPTED, sh: { command: "sh", buildArgs: ["-c", "<task>"] }, ...backends };
      fs.writeFileSync(join(state, "backends.json"), JSON.stringify({ backends: all, ...rest }));
    },
  };
  home.configure(config);
  return home;
}

/** Options: `home` (shared between servers) or `config`, `env`, `entry`, `node`, `nodeArgs`, and any for `spawn`. */
function launch(t, args, { config, home = makeHome(t, config), env, entry = ENTRY, node, nodeArgs = [], ...options }) {
  const environment = { ...cleanEnvironment(home.path), ...env };
  const child = spawn(node ?? process.execPath, [...nodeArgs, entry, ...args], { env: environment, ...options });
  const process_ = { child, home, stderr: "", exited: once(child, "close") };
  child.stdin.on("error", () => {});
  child.stderr.setEncoding("utf8").on("data", (text) => {
    process_.stderr += text;
  });
  return process_;
}

/** Runs a terminal command to its end. */
export async function terminal(t, args, { input = "", ...options } = {}) {
  const command = launch(t, args, options);
  const chunks = [];
  command.child.stdout.on("data", (chunk) => chunks.push(chunk));
  command.child.stdin.end(input);
  const [status] = await command.exited;
  const bytes = Buffer.concat(chunks);
  return { status, bytes, stdout: bytes.toString(), stderr: command.stderr };
}

export function startBridge(t, options = {}) {
  const bridge = launch(t, [], options);
  const pending = new Map();
  let nextId = 1;
  bridge.messages = [];
  createInterface({ input: bridge.child.stdout }).on("line", (line) => {
    const message = JSON.parse(line);
    bridge.messages.push(message);
    pending.get(message.id)?.(message);
    pending.delete(message.id);
  });
  bridge.send = (message) => bridge.child.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);
  /** Resolves to the whole response. It stays pending if there is none. */
  bridge.request = (method, params, id = nextId++) =>
    new Promise((resolve) => {
      pending.set(id, resolve);
      bridge.send({ id, method, params });
    });
  /** Resolves to the tool's `structuredContent`. */
  bridge.call = async (name, args = {}) => {
    const response = await bridge.request("tools/call", { name, arguments: args });
    if (response.error) throw new Error(JSON.stringify(response.error));
    return response.result.structuredContent;
  };
  /** `steps` is a script for worker.mjs, or a command line for the `sh` backend. */
  bridge.delegate = (repo, steps, args = {}) => {
    const work =
      typeof steps === "string" ? { backend: "sh", task: steps } : { backend: "scripted", task: JSON.stringify(steps) };
    return bridge.call("delegate_task", { ...work, workspacePath: repo.path, ...args });
  };
  bridge.wait = async (runId) => (await bridge.call("wait_runs", { runIds: [runId] })).runs[0];
  /** Joins every page of a part. */
  bridge.read = async (runId, part, args = {}) => {
    let text = "";
    for (let offset = 0; offset !== null; ) {
      const page = await bridge.call("read_run", { runId, part, offset, ...args });
      if (!page.ok) throw new Error(page.error);
      text += page.text;
      offset = page.nextOffset;
    }
    return text;
  };
  bridge.stop = () => {
    bridge.child.stdin.end();
    return bridge.exited;
  };
  defer(t, bridge.stop);
  const clientInfo = { name: "test", version: "1" };
  if (options.initialize !== false) {
    bridge.ready = bridge.request(
      "initialize",
      { protocolVersion: "2025-11-25", capabilities: {}, clientInfo },
      "init",
    );
  }
  return bridge;
}

/** Waits until `probe` gives something truthy, and returns it. */
export async function eventually(probe, limitMs = 60_000) {
  for (const end = Date.now() + limitMs; Date.now() < end; await sleep(10)) {
    const value = await probe();
    if (value) return value;
  }
  throw new Error(`never happened: ${probe}`);
}

/** The process id that a `{ hang }` step, or anything else, wrote to `file`. */
export const pidIn = (file) => eventually(() => fs.existsSync(file) && Number(fs.readFileSync(file, "utf8")));

/** A zombie counts as dead. */
export function isAlive(pid) {
  try {
    process.kill(pid, 0);
    return process.platform !== "linux" || !/\) Z /.test(fs.readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return false;
  }
}
