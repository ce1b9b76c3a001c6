// The official MCP clients and Inspector, each with its default settings.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { describe, test } from "node:test";
import { promisify } from "node:util";
import { Client } from "@modelcontextprotocol/client";
import { TasksClientExtension } from "@modelcontextprotocol/client/ext/tasks";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { Client as ClientV1 } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport as TransportV1 } from "@modelcontextprotocol/sdk/client/stdio.js";
import { ENTRY, eventually, isAlive, makeHome, pidIn } from "../support/bridge.mjs";
import { cleanEnvironment, defer, makeRepo } from "../support/repo.mjs";
import "./offline.mjs";

const INFO = { name: "interop", version: "1" };
const MODERN = { versionNegotiation: { mode: "auto" } };
const CLIENTS = {
  v1: { make: () => new ClientV1(INFO), Transport: TransportV1 },
  "v2, 2025-11-25": { make: () => new Client(INFO), version: "2025-11-25" },
  "v2, 2026-07-28": { make: () => new Client(INFO, MODERN), version: "2026-07-28" },
};

async function connect(t, { make, Transport = StdioClientTransport, version }) {
  const client = make();
  const env = cleanEnvironment(makeHome(t).path);
  await client.connect(new Transport({ command: process.execPath, args: [ENTRY], env }));
  defer(t, () => client.close());
  if (version) assert.equal(client.getNegotiatedProtocolVersion(), version);
  return client;
}

/** v1 takes a result schema before its options. */
function callTool(client, params, options) {
  return client instanceof ClientV1 ? client.callTool(params, undefined, options) : client.callTool(params, options);
}

const delegation = (repo, steps) => ({
  name: "delegate_task",
  arguments: { backend: "scripted", task: JSON.stringify(steps), workspacePath: repo.path },
});

for (const [name, kind] of Object.entries(CLIENTS)) {
  describe(`client ${name}`, () => {
    test("lists the tools, delegates with progress, and undoes", async (t) => {
      const repo = makeRepo(t);
      const client = await connect(t, kind);
      const progress = [];
      const steps = [{ emit: { type: "activity", text: "writing" } }, { sleep: 2000 }, { write: "new.txt" }];
      assert.equal((await client.listTools()).tools.length, 10);
      assert.match(client.getInstructions(), /delegate_task/);

      const result = await callTool(client, delegation(repo, steps), { onprogress: (note) => progress.push(note) });

      assert.match(result.structuredContent.changes.patch, /\+from the worker/);
      assert.match(result.content[0].text, /\+from the worker/);
      assert.ok(progress.some(({ message }) => message.includes("writing")));
      await callTool(client, { name: "undo_run", arguments: { runId: result.structuredContent.runId } });
      assert.equal(repo.has("new.txt"), false);
    });

    test("gets a bad argument back as a result", async (t) => {
      const result = await callTool(await connect(t, kind), { name: "read_run", arguments: { runId: 7 } });
      assert.deepEqual([result.isError, result.structuredContent.code], [true, "invalid_argument"]);
    });

    test("ends the worker by aborting the call", async (t) => {
      const repo = makeRepo(t);
      const abort = new AbortController();
      const params = delegation(repo, [{ hang: repo.beside("pid") }]);
      const call = callTool(await connect(t, kind), params, { signal: abort.signal });
      const pid = await pidIn(repo.beside("pid"));

      abort.abort();

      await assert.rejects(call);
      await eventually(() => !isAlive(pid), 10_000);
    });
  });
}

describe("the Tasks extension of client v2", () => {
  async function startTask(t, repo, steps) {
    const tasks = new TasksClientExtension();
    await connect(t, { make: () => new Client(INFO, { ...MODERN, extensions: [tasks] }), version: "2026-07-28" });
    const outcome = await tasks.callTool(delegation(repo, steps));
    assert.equal(outcome.kind, "task");
    return { tasks, taskId: outcome.task.taskId };
  }

  test("polls a task to its result", async (t) => {
    const { tasks, taskId } = await startTask(t, makeRepo(t), [{ sleep: 3000 }, { write: "new.txt" }]);

    const task = await tasks.waitFor(taskId);

    assert.equal(task.status, "completed");
    assert.match(task.result.structuredContent.changes.patch, /\+from the worker/);
  });

  test("cancels a task", async (t) => {
    const repo = makeRepo(t);
    const { tasks, taskId } = await startTask(t, repo, [{ hang: repo.beside("pid") }]);
    const pid = await pidIn(repo.beside("pid"));

    await tasks.cancel(taskId);

    assert.equal((await tasks.waitFor(taskId)).status, "cancelled");
    assert.equal(isAlive(pid), false);
  });
});

for (const era of ["legacy", "modern"]) {
  test(`the Inspector's strict check finds nothing in tools/list (${era})`, async (t) => {
    const args = ["--cli", process.execPath, ENTRY, "--method", "tools/list", "--strict", "--protocol-era", era];

    const { stdout, stderr } = await promisify(execFile)("mcp-inspector", args, {
      env: cleanEnvironment(makeHome(t).path),
    });

    assert.equal(stderr, "");
    assert.equal(JSON.parse(stdout).tools.length, 10);
    assert.ok(Buffer.byteLength(JSON.stringify(JSON.parse(stdout))) <= 9500);
  });
}

describe("a 150 s task", { concurrency: true }, () => {
  for (const [name, kind] of Object.entries(CLIENTS)) {
    test(`reaches client ${name} under its default 60 s timeout`, async (t) => {
      const steps = [{ write: "new.txt" }, { sleep: 150_000 }];
      const params = delegation(makeRepo(t), steps);
      const client = await connect(t, kind);

      let run = (await callTool(client, params)).structuredContent;
      while (run.status === "running") {
        const waited = await callTool(client, { name: "wait_runs", arguments: { runIds: [run.runId] } });
        [run] = waited.structuredContent.runs;
      }

      assert.equal(run.status, "succeeded");
      assert.ok(run.durationMs >= 150_000);
      assert.match(run.changes.patch, /\+from the worker/);
    });
  }
});
