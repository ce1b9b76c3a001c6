// Each real CLI asks, is steered, and calls the MCP servers that it is given.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { eventually, startBridge } from "../support/bridge.mjs";
import { findInFiles, MCP_SERVER, serveHttp } from "../support/mcp-server.mjs";
import { ANSWER, SUBTASK } from "./model.mjs";
import { addSettings } from "./offline.mjs";
import { TOKENS } from "./wire-formats.mjs";
import { assertStatus, CLIS, paths, prepare, TASK } from "./worker-setting.mjs";

const SECRET = "phrase-7f3a9c1e";
const TEST = "node -e \"fs.writeFileSync('tested.txt', '')\"";
const OTHER = "node -e \"fs.writeFileSync('other.txt', '')\"";
const commitTests = (repo, test) => {
  repo.write("package.json", JSON.stringify({ scripts: { test } }));
  repo.commit();
};
/** Claude and Qwen offer an MCP tool only once it has been looked up, and Qwen only through `tool_call`. */
const callsOf = (...names) =>
  names.flatMap((name) => [
    { tool: /^tool_?search$/i, args: { query: `select:mcp__${name}__ping` } },
    { tool: RegExp(`${name}.*ping`) },
    { tool: /^tool_call$/, args: { name: `mcp__${name}__ping`, arguments: {} } },
  ]);

for (const cli of CLIS.filter((name) => name !== "dsh")) {
  const keepsToSandbox = cli === "codex" && "it keeps to its sandbox, and does not ask";

  describe(cli, () => {
    test("runs an allowed test, is denied other commands, and goes on", async (t) => {
      const denied = keepsToSandbox ? [] : [OTHER, "npm test $(touch x)", "npm test; touch x"];
      const steps = [...["npm test", ...denied].map((shell) => ({ shell })), { write: "after.txt" }];
      const { repo, setting, allow, delegate } = await prepare(t, cli, { turns: [steps] });
      commitTests(repo, TEST);
      allow("npm test");

      const run = await delegate();

      assertStatus(run, "succeeded");
      assert.deepEqual([paths(run), run.answer.trim()], [["after.txt", "tested.txt"], ANSWER]);
      assert.ok((run.denials?.length ?? 0) === denied.length, `${run.denials}`);
      assert.match(await startBridge(t, setting).read(run.runId, "actions"), /\tdid\t.*npm test/);
    });

    test("takes a steering message from another server, and gives one patch", async (t) => {
      const steps = [{ write: "first.txt" }, { shell: "npm test" }, { write: "steered.txt", after: "okapi" }];
      const { repo, setting, allow, sent } = await prepare(t, cli, { turns: [steps] });
      commitTests(repo, "test -e began || { touch began; sleep 4; }");
      allow("npm test");
      const [bridge, other] = [startBridge(t, setting), startBridge(t, setting)];
      const args = { backend: cli, task: TASK, workspacePath: repo.path, waitMs: 0 };
      const { runId } = await bridge.call("delegate_task", args);
      await eventually(() => repo.has("began"));

      assert.equal((await other.call("steer_run", { runId, message: "Think of the okapi." })).ok, true);

      const run = await bridge.wait(runId);
      assertStatus(run, "succeeded");
      assert.deepEqual([paths(run), run.answer.trim()], [["began", "first.txt", "steered.txt"], ANSWER]);
      assert.match(sent(), /not a command here.*okapi/);
    });

    for (const mode of ["edit", "read-only"]) {
      test(`calls a named MCP server by command and one by URL in ${mode}, and their secrets are not stored`, async (t) => {
        const { setting, delegate } = await prepare(t, cli, { turns: [callsOf("local", "remote")] });
        const calls = join(setting.home.path, "calls");
        const remote = await serveHttp(t);
        const local = { command: "node", args: [MCP_SERVER, calls], env: { PING_TOKEN: SECRET } };
        const url = `${remote.url.replace("//", `//me:${SECRET}@`)}?key=${SECRET}`;
        setting.home.configure({ mcpServers: { local, remote: { url, headers: { "X-Phrase": SECRET } } } });

        const run = await delegate({ mode, mcpServers: ["local", "remote"] });

        assert.deepEqual([run.ok, run.denials], [true, undefined], JSON.stringify(run));
        assert.equal(fs.readFileSync(calls, "utf8"), `${SECRET}\n`);
        const [{ url: path, headers }] = remote.calls;
        const expected = [`/mcp?key=${SECRET}`, SECRET, `Basic ${btoa(`me:${SECRET}`)}`];
        assert.deepEqual([path, headers["x-phrase"], headers.authorization], expected);
        assert.deepEqual(findInFiles(join(setting.home.state, "runs"), SECRET), []);
      });
    }

    test("cannot write to the checkout from a copy", async (t) => {
      const { repo, model, delegate } = await prepare(t, cli, { folder: undefined });
      model.turns = [[{ write: join(repo.path, "escaped.txt") }]];

      const run = await delegate({ isolate: true });

      assert.deepEqual([repo.has("escaped.txt"), run.code], [false, "denied"], JSON.stringify(run));
    });

    test("can be continued from a session that began one-way, and back", async (t) => {
      const turns = ["first.txt", "second.txt", "third.txt"].map((write) => [{ write }]);
      const { setting, delegate, followUp } = await prepare(t, cli, { turns });
      const oneWay = { backends: cli === "codex" ? {} : { [cli]: { conversation: null } } };
      setting.home.configure(oneWay);
      const first = await delegate();
      setting.home.configure({});

      const second = await followUp(first);
      setting.home.configure(oneWay);
      const third = await followUp(second);

      for (const run of [first, second, third]) assertStatus(run, "succeeded");
      assert.deepEqual([paths(second), paths(third)], [["second.txt"], ["third.txt"]]);
      assert.doesNotMatch(await startBridge(t, setting).read(second.runId, "actions"), /first\.txt/);
      if (cli !== "kimi") assert.equal(second.usage.inputTokens, 2 * TOKENS.input);
    });
  });
}

test("an agent that is not bundled edits, asks, is steered and followed up from a one-line entry", async (t) => {
  const first = [
    { write: "first.txt" },
    { shell: OTHER },
    { shell: "npm test" },
    { write: "steered.txt", after: "okapi" },
  ];
  const config = { backends: { any: { command: "claude-agent-acp", buildArgs: [], protocol: "acp" } } };
  const { repo, setting, model, allow, followUp } = await prepare(t, "claude", { turns: [first] }, config);
  commitTests(repo, "test -e began || { touch began; sleep 4; }");
  allow("npm test");
  const bridge = startBridge(t, setting);
  const { runId } = await bridge.call("delegate_task", {
    backend: "any",
    task: "Go.",
    workspacePath: repo.path,
    waitMs: 0,
  });
  await eventually(() => repo.has("began"));

  await bridge.call("steer_run", { runId, message: "Think of the okapi." });

  const run = await bridge.wait(runId);
  assertStatus(run, "succeeded");
  assert.deepEqual([paths(run), run.answer, run.denials.length], [["began", "first.txt", "steered.txt"], ANSWER, 1]);
  model.turns = [[], ...Array(3).fill([{ write: "second.txt" }])];
  assert.deepEqual(paths(await followUp(run)), ["second.txt"]);
});

const UNAUTHORIZED = { status: 401, error: { type: "authentication_error", message: "the key is stale" } };

for (const cli of ["claude", "codex"]) {
  test(`${cli} finishes after one 401 that its retry survives`, async (t) => {
    const { delegate } = await prepare(t, cli, { turns: [[{ write: "a.txt" }]], refusals: [UNAUTHORIZED] });

    assertStatus(await delegate(), "succeeded");
  });
}

const DAILY = { "@type": "type.googleapis.com/google.rpc.QuotaFailure", violations: [{ quotaId: "RequestsPerDay" }] };
const NO_QUOTA = `${"You exceeded your current quota. ".repeat(9)}\nPlease retry in 3h2m1.5s.`;
const EXHAUSTED = { code: 429, status: "RESOURCE_EXHAUSTED", message: NO_QUOTA, details: [DAILY] };
const LIMITS = [
  ["codex", "edit", { type: "usage_limit_reached", plan_type: "plus", resets_at: 2e9 }, /Try again at/i],
  ["codex", "edit", { type: "insufficient_quota", code: "insufficient_quota", message: "No quota." }, /Quota/],
  ...["edit", "read-only"].map((mode) => ["gemini", mode, EXHAUSTED, /retry in 3h2m1\.5s.*daily quota/]),
];

for (const [cli, mode, error, words] of LIMITS) {
  test(`${cli} in ${mode} is rate_limited by ${error.type ?? "its daily quota"}`, async (t) => {
    const { delegate } = await prepare(t, cli, { refusals: Array(20).fill({ status: 429, error }) });

    const run = await delegate({ mode });

    assert.equal(run.code, "rate_limited", run.error);
    assert.match(run.error, words);
  });
}

test("gemini fails as auth when it would need a browser to sign in", async (t) => {
  const { setting, delegate } = await prepare(t, "gemini");
  addSettings(setting.home, ".gemini/settings.json", { security: { auth: { selectedType: "oauth-personal" } } });
  setting.env.NO_BROWSER = "true";

  for (const mode of ["edit", "read-only"]) {
    const run = await delegate({ mode });

    assert.equal(run.code, "auth", JSON.stringify(run));
  }
});

test("claude's background subagent may still ask, and its usage is counted once", async (t) => {
  const args = { description: "Test", prompt: SUBTASK, subagent_type: "general-purpose", run_in_background: true };
  const script = { turns: [[{ tool: /^(Agent|Task)$/, args }]], subagent: [{ shell: "npm test" }, { shell: OTHER }] };
  const { repo, model, allow, delegate, followUp } = await prepare(t, "claude", script);
  commitTests(repo, "sleep 1");
  allow("npm test", OTHER);

  const run = await delegate();

  assertStatus(run, "succeeded");
  const requests = model.requests.filter(({ tools }) => tools.length > 0).length;
  const { usage } = await followUp(run);
  assert.deepEqual([run.usage.inputTokens, usage.inputTokens], [requests * TOKENS.input, TOKENS.input]);
  assert.equal(run.usage.costUsd.toFixed(6), (requests * usage.costUsd).toFixed(6));
});

test("claude is ended when it leaves a command in the background, and the check still runs", async (t) => {
  const tail = { tool: /^Bash$/, args: { command: "tail -f base.txt", run_in_background: true } };
  const { repo, setting, delegate } = await prepare(t, "claude", { turns: [[tail, { write: "a.txt" }]] });
  setting.home.configure({ workspaces: { [repo.path]: { check: "true" } } });

  const run = await delegate({ check: true });

  assertStatus(run, "succeeded");
  assert.deepEqual([run.check.passed, run.treeTerminated], [true, true]);
  assert.match(`${run.warnings}`, /30 s of silence/);
});

test("opencode asks in spite of a repository's rules, keeps their denials, and refuses its subagent", async (t) => {
  const task = { tool: /^task$/, args: { description: "Run", prompt: SUBTASK, subagent_type: "general" } };
  const script = {
    turns: [[{ shell: OTHER }, { shell: TEST }, task, { write: "after.txt" }]],
    subagent: [{ shell: OTHER }],
  };
  const { repo, allow, delegate } = await prepare(t, "opencode", script);
  const permission = { bash: { "*": "allow", "*tested*": "deny" } };
  const settings = { $schema: "https://opencode.ai/config.json", agent: { build: { permission } } };
  repo.write("opencode.json", JSON.stringify(settings));
  repo.commit();
  allow(TEST);

  const run = await delegate();

  assert.deepEqual(paths(run), ["after.txt"], JSON.stringify(run));
  assert.match(`${run.denials}`, /subagent/);
});
