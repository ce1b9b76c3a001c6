// JSON-RPC as hosts speak it: both eras, framing, ids, batches and the tool list.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { eventually, isAlive, makeHome, ROOT, startBridge } from "../support/bridge.mjs";
import {
  answersTo,
  contents,
  delegation,
  modern,
  needs,
  onlyBackends,
  PREFIX,
  pathWith,
  peek,
  startHanging,
  writeScript,
} from "../support/checks.mjs";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const { version } = JSON.parse(fs.readFileSync(join(ROOT, "package.json"), "utf8"));
const initialize = (bridge, protocolVersion) =>
  bridge.request("initialize", { protocolVersion, capabilities: {}, clientInfo: { name: "test", version: "1" } });
const listTools = async (bridge) => (await bridge.request("tools/list")).result.tools;

/** Sends `line` as it is, and returns what the server said before it answered a later ping. */
async function repliesTo(bridge, line) {
  await bridge.ready;
  const start = bridge.messages.length;
  bridge.child.stdin.write(line);
  const pings = [await bridge.request("ping"), await bridge.request("ping")];
  return bridge.messages.slice(start).filter((message) => !pings.includes(message));
}

for (const protocolVersion of ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]) {
  test(`a ${protocolVersion} client gets its own version, the server's name and instructions`, async (t) => {
    const { result } = await initialize(startBridge(t, { initialize: false }), protocolVersion);

    assert.equal(result.protocolVersion, protocolVersion);
    assert.deepEqual([result.serverInfo.name, result.serverInfo.version], ["cli-agent-bridge", version]);
    assert.deepEqual(result.capabilities.tools, {});
    assert.match(result.instructions, /delegate_task/);
  });
}

test("a client of an unknown version is offered the newest one that has a handshake", async (t) => {
  for (const unknown of ["1900-01-01", "2026-07-28"]) {
    const { result } = await initialize(startBridge(t, { initialize: false }), unknown);
    assert.equal(result.protocolVersion, "2025-11-25");
  }
});

test("server/discover describes the server to a 2026 client", async (t) => {
  const { result } = await startBridge(t, { initialize: false }).request("server/discover", modern());

  assert.equal(result.resultType, "complete");
  assert.ok(result.supportedVersions.includes("2026-07-28"));
  assert.deepEqual(result.capabilities, { tools: {}, extensions: { [`${PREFIX}tasks`]: {} } });
  assert.equal(result._meta[`${PREFIX}serverInfo`].version, version);
  assert.ok(result.ttlMs >= 0);
  assert.match(result.cacheScope, /^(public|private)$/);
  assert.match(result.instructions, /delegate_task/);
});

test("a 2026 client lists and calls tools with no handshake at all", async (t) => {
  const bridge = startBridge(t, { initialize: false });

  const { result: list } = await bridge.request("tools/list", modern());
  const { result: call } = await bridge.request("tools/call", modern(delegation(makeRepo(t), [{ write: "new.txt" }])));

  assert.deepEqual([list.resultType, call.resultType], ["complete", "complete"]);
  assert.ok(list.ttlMs >= 0);
  assert.match(list.cacheScope, /^(public|private)$/);
  assert.equal(call.structuredContent.status, "succeeded");
});

test("one process serves both eras, request by request", async (t) => {
  const bridge = startBridge(t);

  const { result: newer } = await bridge.request("tools/list", modern());
  const { result: older } = await bridge.request("tools/list", { _meta: { progressToken: 1 } });

  assert.equal(newer.resultType, "complete");
  assert.deepEqual(older, { tools: newer.tools });
});

test("a 2026 request of an unknown version, or without capabilities, is refused", async (t) => {
  const bridge = startBridge(t, { initialize: false });

  const unknown = await bridge.request("tools/list", modern({ _meta: { [`${PREFIX}protocolVersion`]: "1900-01-01" } }));
  const bare = await bridge.request("tools/list", { _meta: { [`${PREFIX}protocolVersion`]: "2026-07-28" } });

  assert.equal(unknown.error.code, -32022);
  assert.equal(unknown.error.data.requested, "1900-01-01");
  assert.ok(unknown.error.data.supported.includes("2026-07-28"));
  assert.equal(bare.error.code, -32602);
});

test("unknown methods and tools, and malformed params, are JSON-RPC errors", async (t) => {
  const bridge = startBridge(t);
  const codeOf = async (method, params) => (await bridge.request(method, params)).error?.code;

  for (const method of ["resources/list", "constructor", "__proto__"]) assert.equal(await codeOf(method), -32601);
  for (const params of [{ name: "nothing" }, { name: "constructor" }, { name: 7 }, {}, undefined]) {
    assert.equal(await codeOf("tools/call", params), -32602, JSON.stringify(params));
  }
});

test('ids 7 and "7" are different requests, and 0 is a real id', async (t) => {
  const bridge = startBridge(t);

  const responses = await Promise.all([7, "7", 0, ""].map((id) => bridge.request("ping", undefined, id)));

  assert.deepEqual(
    responses,
    [7, "7", 0, ""].map((id) => ({ jsonrpc: "2.0", id, result: {} })),
  );
});

test("blank lines, notifications and stray responses get no reply", async (t) => {
  const lines = [
    "",
    "  \r",
    '{"jsonrpc":"2.0","method":"notifications/initialized"}',
    '{"jsonrpc":"2.0","method":"no/such/notification"}',
    '{"jsonrpc":"2.0","method":"notifications/cancelled"}',
    '{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":99}}',
    '{"jsonrpc":"2.0","id":99,"result":{}}',
  ];

  assert.deepEqual(await repliesTo(startBridge(t), `${lines.join("\n")}\n`), []);
});

test("a line that is not JSON, or not a request, gets an error and the server goes on", async (t) => {
  const bridge = startBridge(t);
  const faults = [
    ["{not json", -32700],
    [Buffer.from([0xff, 0xfe, 0x00]), -32700],
    ["null", -32600],
    ["7", -32600],
    ["[]", -32600],
    ['{"jsonrpc":"2.0","id":"x"}', -32600],
    ['{"jsonrpc":"1.0","id":"x","method":"ping"}', -32600],
    ['{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600],
    ['{"jsonrpc":"2.0","id":{},"method":"ping"}', -32600],
  ];

  for (const [line, code] of faults) {
    const replies = await repliesTo(bridge, Buffer.concat([Buffer.from(line), Buffer.from("\n")]));
    assert.deepEqual(
      replies.map((reply) => reply.error?.code),
      [code],
      String(line),
    );
  }
});

test("a line past 8 MiB gets one error before it ends, is dropped, and live runs go on", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const live = await startHanging(bridge, repo);
  const errors = () => bridge.messages.filter((message) => message.error);

  bridge.child.stdin.write(`{"jsonrpc":"2.0","id":"long","method":"ping","params":{"x":"${"x".repeat(9 * 2 ** 20)}`);
  await eventually(() => errors().length > 0);
  bridge.child.stdin.write(`${"x".repeat(9 * 2 ** 20)}"}}\n`);

  assert.equal((await peek(bridge, live.runId)).status, "running");
  assert.ok(isAlive(live.pid));
  assert.equal(errors().length, 1);
  assert.deepEqual(answersTo(bridge, "long"), []);
});

test("a 2025-03-26 batch gets one array, with a response for each request in it", async (t) => {
  const bridge = startBridge(t, { initialize: false });
  await initialize(bridge, "2025-03-26");
  const notification = { jsonrpc: "2.0", method: "notifications/initialized" };
  const batch = [
    { jsonrpc: "2.0", id: "a", method: "tools/call", params: delegation(makeRepo(t), [{ write: "new.txt" }]) },
    notification,
    { jsonrpc: "2.0", id: "b", method: "nothing" },
    { jsonrpc: "2.0", id: "c", method: "ping" },
  ];

  assert.deepEqual(await repliesTo(bridge, `${JSON.stringify([notification])}\n`), []);
  bridge.child.stdin.write(`${JSON.stringify(batch)}\n`);
  const responses = await eventually(() => bridge.messages.find(Array.isArray));

  const [a, b, c, ...others] = responses.sort((left, right) => left.id.localeCompare(right.id));
  assert.equal(JSON.parse(a.result.content[0].text).status, "succeeded");
  assert.deepEqual([b.error.code, c.result, others], [-32601, {}, []]);
});

test("a slow call blocks no other, and each call names its own workspace", async (t) => {
  const [slow, quick] = [makeRepo(t), makeRepo(t)];
  const bridge = startBridge(t);

  const first = bridge.delegate(slow, [{ until: slow.beside("go") }, { write: "slow.txt" }]);
  const second = await bridge.delegate(quick, [{ write: "quick.txt" }]);
  fs.writeFileSync(slow.beside("go"), "");

  for (const [run, repo, file] of [
    [second, quick, "quick.txt"],
    [await first, slow, "slow.txt"],
  ]) {
    const status = await bridge.call("workspace_status", { workspacePath: repo.path });
    assert.deepEqual([run.worktreeRoot, status.git.changedFiles, status.runs.length], [repo.path, [file], 1]);
  }
});

test("start-up probes nothing, runs no Git and writes nothing", needs("shell scripts"), async (t) => {
  const [home, tools] = [makeFolder(t), makeFolder(t)];
  for (const name of ["git", "claude", "codex", "perl", "ps"]) writeScript(join(tools, name), `: > "${home}/${name}"`);
  const bridge = startBridge(t, { home: { path: home }, cwd: home, env: pathWith(tools) });

  await listTools(bridge);
  await bridge.request("server/discover", modern());

  assert.deepEqual(await bridge.stop(), [0, null]);
  assert.deepEqual(contents(home), {});
  assert.equal(bridge.stderr, "");
});

test("the tool list is the same whatever is installed or configured", async (t) => {
  const broken = makeHome(t);
  fs.writeFileSync(join(broken.state, "backends.json"), "{ not json");

  const usual = await listTools(startBridge(t));

  assert.deepEqual(await listTools(startBridge(t, { home: broken })), usual);
  assert.deepEqual(await listTools(startBridge(t, onlyBackends(t, {}, { PATH: "" }))), usual);
});

test("tools/list names the ten tools in 9,500 bytes, with truthful annotations", async (t) => {
  const response = await startBridge(t).request("tools/list", modern());
  const { tools } = response.result;
  const named = (wanted) => tools.filter((tool) => wanted(tool.annotations)).map((tool) => tool.name);

  assert.ok(Buffer.byteLength(JSON.stringify(response)) <= 9500);
  assert.deepEqual(
    named((hints) => hints.readOnlyHint),
    ["list_backends", "workspace_status", "wait_runs", "read_run"],
  );
  assert.deepEqual(
    named((hints) => !hints.readOnlyHint),
    ["delegate_task", "steer_run", "cancel_run", "apply_run", "undo_run", "discard_run"],
  );
  assert.ok(
    named((hints) => hints.destructiveHint !== false && hints.openWorldHint !== false).includes("delegate_task"),
  );
});

test("schemas are flat, and descriptions repeat the bounds and defaults that hosts drop", async (t) => {
  for (const { name, inputSchema } of await listTools(startBridge(t))) {
    assert.deepEqual([inputSchema.type, inputSchema.additionalProperties], ["object", false], name);
    for (const [key, property] of Object.entries(inputSchema.properties)) {
      assert.match(property.type, /^(string|integer|boolean|array)$/, `${name}.${key}`);
      const words = property.description.replace(/(?<=\d),(?=\d{3})/g, "");
      const huge = (value) => value === Number.MAX_SAFE_INTEGER;
      for (const value of [property.minimum, property.maximum, property.maxItems, property.default]) {
        if (value !== undefined && !huge(value)) assert.ok(words.includes(value), `${name}.${key} omits ${value}`);
      }
    }
  }
});
