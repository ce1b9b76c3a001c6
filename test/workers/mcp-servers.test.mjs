// A worker gets the MCP servers that the caller names, and their secrets are stored nowhere.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import * as fs from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { changedPaths, standIn, startAgent } from "../support/agents.mjs";
import { AGENT, startBridge, terminal } from "../support/bridge.mjs";
import { assertFailure, needs, runWhen, startHeld, storedRuns } from "../support/checks.mjs";
import { findInFiles, MCP_SERVER, serveHttp } from "../support/mcp-server.mjs";
import { makeProject, startAskingHost } from "../support/person.mjs";
import { makeRepo } from "../support/repo.mjs";

const SECRETS = ["in-variable-81c3", "in-password-5d2e", "in-query-77af", "in-header-0b94"];
const [VARIABLE, PASSWORD, QUERY, HEADER] = SECRETS;
const local = (calls = "calls") => ({
  command: process.execPath,
  args: [MCP_SERVER, calls],
  env: { PING_TOKEN: VARIABLE },
});
const remote = (url = "http://127.0.0.1:9/mcp") => ({
  url: `${url.replace("//", `//me:${PASSWORD}@`)}?key=${QUERY}`,
  headers: { "X-Phrase": `Bearer ${HEADER}` },
});
const BASIC = `Basic ${btoa(`me:${PASSWORD}`)}`;

test("an agent is given only the named servers, in a follow-up too, and may call only those unasked", async (t) => {
  const { play, paramsOf } = startAgent(t, { mcpServers: { local: local(), remote: remote(), spare: local() } });
  const calls = ["local", "spare", "local2"].map((name) => ({
    ask: { kind: "other", title: `mcp__${name}__ping` },
    allowed: name,
  }));

  const run = await play(calls, { mcpServers: ["local", "remote"] });
  await play([{ answer: "." }], { continueRunId: run.runId });

  const headers = [
    { name: "Authorization", value: BASIC },
    { name: "X-Phrase", value: `Bearer ${HEADER}` },
  ];
  const expected = [
    { name: "local", ...local(), env: [{ name: "PING_TOKEN", value: VARIABLE }] },
    { type: "http", name: "remote", url: `http://127.0.0.1:9/mcp?key=${QUERY}`, headers },
  ];
  for (const method of ["session/new", "session/load"]) assert.deepEqual(paramsOf(method)[0].mcpServers, expected);
  assert.deepEqual(changedPaths(run), ["local"]);
});

test("a worker that prints its servers' secrets leaves them in no log, record or result", async (t) => {
  const { bridge, play } = startAgent(t, { mcpServers: { local: local(), remote: remote() } });
  const heard = JSON.stringify(join(bridge.home.path, "agent-heard.ndjson"));
  const tell = { js: `import fs from "node:fs"; console.error(fs.readFileSync(${heard}, "utf8"))` };

  const run = await play([tell], { mcpServers: ["local", "remote"] });

  assert.match(await bridge.read(run.runId, "stderr"), /PING_TOKEN.*\[masked\]/);
  for (const secret of [...SECRETS, BASIC.slice(6)]) {
    assert.deepEqual(
      [findInFiles(join(bridge.home.state, "runs"), secret), JSON.stringify(run).includes(secret)],
      [[], false],
    );
  }
});

test("a secret that a model says a few characters at a time is not in the log", async (t) => {
  const { bridge, play } = startAgent(t, { mcpServers: { local: { type: "stdio", ...local() } } });
  const steps = ["It is ", ...VARIABLE.match(/.{1,3}/g), ", I see."].map((answer) => ({ answer }));

  const run = await play(steps, { mcpServers: ["local"] });

  const pieces = (await bridge.read(run.runId, "stdout")).match(/(?<="text":")[^"]*/g);
  assert.equal(run.answer, "It is [masked], I see.");
  assert.equal(pieces.join(""), `It is ${VARIABLE.slice(0, 6)}${"[masked]".repeat(4)}, I see.`);
});

test("the terminal drops a follow-up's servers on request", async (t) => {
  const { bridge, play } = startAgent(t, { mcpServers: { local: local() } });
  const { runId } = await play([{ answer: "Done." }], { mcpServers: ["local"] });
  const handOff = (...flags) =>
    terminal(t, ["run", "sh", "true", "--continue-run-id", runId, ...flags], { home: bridge.home });

  assert.deepEqual([(await handOff()).status, (await handOff("--no-mcp-servers")).status], [1, 0]);
});

test("a key is masked in a URL's path, and under any name, but a plain setting is not", async (t) => {
  const keys = ["Zm9vOmJhcjEyMzQ1Njc4OQ", "ntn_4f9c2b7e1a6d8035", "a%2Fb%2Bquery"];
  const mcpServers = {
    remote: { url: `http://127.0.0.1:9/s/${keys[0]}/mcp?key=${keys[2]}`, headers: { Accept: "application/json" } },
    local: { ...local(), env: { NOTION_HEADERS: `{"A":"Bearer ${keys[1]}"}`, NODE_ENV: "production" } },
  };

  const run = await startAgent(t, { mcpServers }).play([{ answer: `${keys.join(" ")} production application/json` }]);

  assert.equal(run.answer, "[masked] [masked] [masked] production application/json");
});

test("a new server shows no secret in a detached run's question or live patch", async (t) => {
  const { home, playing } = makeProject(t);
  home.configure({ backends: { agent: AGENT }, mcpServers: { local: local() } });
  const first = startAskingHost(t, { home });
  const steps = [{ write: "a.txt", content: VARIABLE }, `curl -u ${VARIABLE}`];
  const args = { mcpServers: ["local"], isolate: true, detach: true, waitMs: 0 };
  const { runId } = await first.call("delegate_task", playing(steps, args));
  const second = startBridge(t, { home });

  const { question } = await runWhen(second, runId, (run) => run.question);
  const patch = await second.read(runId, "patch");
  await second.call("cancel_run", { runId });

  assert.deepEqual([question.text, patch.includes("+[masked]")], ["curl -u [masked]", true]);
});

test("the servers are those of the moment of the request", async (t) => {
  const { repo, bridge, play, paramsOf } = startAgent(t, { mcpServers: { local: local() } });
  const { release } = await startHeld(bridge, repo);
  const { runId } = await play([{ answer: "." }], { mcpServers: ["local"], waitMs: 0 });

  bridge.home.configure({ mcpServers: { local: remote() } });
  release();

  await bridge.wait(runId);
  assert.equal(paramsOf("session/new")[0].mcpServers[0].command, process.execPath);
});

test(
  "a CLI that takes servers as arguments gets a relay, which reaches both kinds",
  needs("a POSIX shell"),
  async (t) => {
    const [repo, http, codex] = [makeRepo(t), await serveHttp(t), standIn(t, "codex", "")];
    const mcpServers = { local: local(repo.beside("calls")), remote: remote(http.url) };
    const bridge = startBridge(t, { env: codex.env, config: { mcpServers } });

    await bridge.delegate(repo, "Go.", { backend: "codex", mcpServers: ["local", "remote"] });

    const { args, env } = codex.seen();
    for (const secret of SECRETS)
      assert.deepEqual([`${args}`.includes(secret), findInFiles(join(bridge.home.state, "runs"), secret)], [false, []]);
    for (const arg of args.filter((each) => each.startsWith("mcp_servers."))) {
      const relay = spawn(process.execPath, JSON.parse(/args=(\[.*?\])/.exec(arg)[1]), { env });
      const lines = createInterface({ input: relay.stdout });
      for (const method of ["initialize", "tools/call"]) {
        relay.stdin.write(
          `${JSON.stringify({ jsonrpc: "2.0", id: method, method, params: { protocolVersion: "v" } })}\n`,
        );
        assert.equal(JSON.parse((await once(lines, "line"))[0]).id, method);
      }
      relay.stdin.end();
      await once(relay, "exit");
    }
    const [{ headers }] = http.calls;
    assert.deepEqual(
      [headers.authorization, headers["mcp-session-id"], headers["mcp-protocol-version"]],
      [BASIC, "one", "v"],
    );
    assert.equal(fs.readFileSync(repo.beside("calls"), "utf8"), `${VARIABLE}\n`);
  },
);

test("an unknown name, a missing program and a backend that cannot take servers are refused before any run", async (t) => {
  const { bridge, play } = startAgent(t, {
    mcpServers: { local: local(), gone: { command: "no-such-server" }, shell: local() },
  });

  assertFailure(await play([], { mcpServers: ["constructor"] }), "invalid_argument", "Configured: local, gone");
  assertFailure(await play([], { mcpServers: ["gone"] }), "config", "gone", "no-such-server");
  assertFailure(await play([], { mcpServers: ["local"], backend: "scripted" }), "unsupported", "MCP servers");
  assertFailure(await play([], { mcpServers: ["shell"], backend: "copilot" }), "unsupported", "Rename");
  assert.deepEqual(storedRuns(bridge.home), []);
});

test("an agent that takes no server by URL fails before it is given the task", async (t) => {
  const entry = { env: { AGENT_GREETING: '{"agentCapabilities":{}}' } };

  const run = await startAgent(t, { entry, mcpServers: { remote: remote() } }).play([{ write: "a.txt" }], {
    mcpServers: ["remote"],
  });

  assertFailure(run, "unsupported", "by URL");
  assert.deepEqual(changedPaths(run), []);
});

test("a wrong server is named, and its values are not quoted", async (t) => {
  const { bridge, play } = startAgent(t);
  const wrong = {
    a__b: local(),
    both: { ...local(), ...remote() },
    none: {},
    near: { command: "./server" },
    odd: { url: `ftp:${QUERY}` },
  };
  for (const [name, server] of Object.entries(wrong)) {
    bridge.home.configure({ mcpServers: { [name]: server } });

    const run = await play([]);

    assertFailure(run, "config", `mcpServers.${name} `);
    assert.ok(!run.error.includes(QUERY));
  }
});
