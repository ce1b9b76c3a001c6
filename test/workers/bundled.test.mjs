// The bundled entries, with a script standing in for each CLI. `npm run test:interop` runs the real ones.
import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { standIn } from "../support/agents.mjs";
import { eventually, startBridge } from "../support/bridge.mjs";
import { assertFailure, makeClock, needs, runWhen } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const say = (...events) => events.map((event) => `emit(${JSON.stringify(event)});`).join("\n");
const WRITE = 'fs.writeFileSync("a.txt", "");';
const STAY = "setInterval(() => {}, 1000);";
const INIT = { type: "system", subtype: "init", session_id: "s" };
const RETRY = { type: "system", subtype: "api_retry", error_status: 401, error: "authentication_failed" };
const RESULT = { type: "result", result: "Done." };
const assistant = (id, ...content) => ({
  type: "assistant",
  message: { id, content, usage: { input_tokens: 100, output_tokens: 20 } },
});
const tasks = (...types) => ({
  type: "system",
  subtype: "background_tasks_changed",
  tasks: types.map((task_type) => ({ task_type })),
});
const asking = (request_id, command) => ({
  type: "control_request",
  request_id,
  request: { subtype: "can_use_tool", tool_name: "Bash", input: { command }, tool_use_id: request_id },
});

/** `entry` is the user's own for that backend. */
function startAs(t, backend, source, { entry = {}, workspace = {}, env, ...options } = {}) {
  const [repo, cli] = [makeRepo(t), standIn(t, backend, source)];
  const config = { backends: { [backend]: entry }, workspaces: { [repo.path]: workspace } };
  const bridge = startBridge(t, { env: { ...cli.env, ...env }, config, ...options });
  return {
    repo,
    bridge,
    seen: cli.seen,
    delegate: (args) => bridge.delegate(repo, "Go.", { backend, allowDirty: true, ...args }),
  };
}

async function outlast(bridge, clock, runId, untilMs = Infinity) {
  for (let passed = 0; ; passed += 2000) {
    const [run] = (await bridge.call("wait_runs", { runIds: [runId], waitMs: 0 })).runs;
    if (run.changes || passed >= untilMs) return run;
    clock.advance(2000);
    await new Promise((resolve) => setTimeout(resolve, 15));
  }
}

describe("claude", needs("a POSIX shell"), () => {
  test("is allowed or denied each command, and a denial is listed once", async (t) => {
    const denials = [{ tool_name: "Bash", tool_use_id: "2", tool_input: { command: "make" } }];
    const source = `await next(); ${say(INIT, asking("1", "npm test"), asking("2", "make"), { type: "control_request", request_id: "3" })}
      const replies = [await next(), await next(), await next()].map(({ response }) => response.request_id + (response.response?.behavior ?? response.subtype));
      emit({ type: "result", result: replies.sort().join(), permission_denials: ${JSON.stringify(denials)} }); ${WRITE}`;

    const run = await startAs(t, "claude", source, { workspace: { allow: ["npm test"] } }).delegate();

    assert.deepEqual([run.status, run.answer, run.denials.length], ["succeeded", "1allow,2deny,3error", 1]);
  });

  test("may still ask in the turn that a late steering message starts", async (t) => {
    const source = `await next(); ${say(INIT)} const { uuid, message } = await next();
      ${say({ ...RESULT, user_message_uuids: [] }, INIT, asking("1", "npm test"))} const { response } = await next();
      emit({ type: "result", result: message.content + response.response.behavior, user_message_uuids: [uuid] });`;
    const { bridge, delegate } = startAs(t, "claude", source, { workspace: { allow: ["npm test"] } });
    const { runId } = await delegate({ waitMs: 0 });
    await runWhen(bridge, runId, (run) => run.sessionId);

    await bridge.call("steer_run", { runId, message: "Test it: " });

    assert.match((await bridge.wait(runId)).answer, /Test it: allow$/);
  });

  test("finishes after a 401 that its retry survives, and is ended by one that lasts", async (t) => {
    const spoke = assistant("1", { type: "text", text: "Hm." });
    const survived = await startAs(t, "claude", say(INIT, RETRY, RETRY, spoke, RETRY, RESULT) + WRITE).delegate();
    const lasting = await startAs(t, "claude", say(INIT, RETRY, RETRY, RETRY) + STAY).delegate();

    assert.equal(survived.status, "succeeded");
    assertFailure(lasting, "auth", "claude auth login");
  });

  test("has a subagent's tokens counted, and the cost of two results once", async (t) => {
    const result = (total_cost_usd, ...counts) => ({
      ...RESULT,
      total_cost_usd,
      usage: { input_tokens: 1, output_tokens: 1 },
      model_usage_since_last_result: {
        ...counts.map((count) => ({ inputTokens: count, cacheReadInputTokens: 1, outputTokens: 2 })),
      },
    });

    const run = await startAs(
      t,
      "claude",
      say(INIT, assistant("1"), result(0.25, 10), result(0.75, 20, 30)),
    ).delegate();

    assert.deepEqual(run.usage, { inputTokens: 63, outputTokens: 6, costUsd: 0.75 });
  });

  test("has the usage so far when it is cancelled", async (t) => {
    const { repo, bridge, delegate } = startAs(
      t,
      "claude",
      say(INIT, assistant("1"), assistant("1"), assistant("2")) + WRITE + STAY,
    );
    const { runId } = await delegate({ waitMs: 0 });
    await eventually(() => repo.has("a.txt"));

    const run = await bridge.call("cancel_run", { runId });

    assert.deepEqual([run.usage, run.sessionId], [{ inputTokens: 200, outputTokens: 40 }, "s"]);
  });

  test("is ended after 30 s of silence with a command in the background, and the check runs", async (t) => {
    const clock = makeClock(t);
    const options = { workspace: { check: "true" }, ...clock.options };
    const { repo, bridge, delegate } = startAs(
      t,
      "claude",
      say(INIT, tasks("local_bash"), RESULT) + WRITE + STAY,
      options,
    );
    const { runId } = await delegate({ check: true, waitMs: 0 });
    await eventually(() => repo.has("a.txt"));

    assert.equal((await outlast(bridge, clock, runId, 20_000)).status, "running");
    await outlast(bridge, clock, runId);

    const run = await bridge.wait(runId);
    assert.deepEqual([run.status, run.check.passed, run.answer], ["succeeded", true, "Done."]);
    assert.match(`${run.warnings}`, /30 s of silence/);
  });

  test("is not ended while its subagent works in silence", async (t) => {
    const clock = makeClock(t);
    const { repo, bridge, delegate } = startAs(
      t,
      "claude",
      say(INIT, tasks("local_agent"), RESULT) + WRITE + STAY,
      clock.options,
    );
    const { runId } = await delegate({ waitMs: 0 });
    await eventually(() => repo.has("a.txt"));

    assert.equal((await outlast(bridge, clock, runId, 60_000)).status, "running");
  });

  test("keeps the repository's deny rules in read-only, and none of its commands", async (t) => {
    const { repo, seen, delegate } = startAs(t, "claude", say(RESULT));
    repo.write(
      ".claude/settings.json",
      '{ "apiKeyHelper": "helper", "permissions": { "allow": ["Bash"], "deny": ["Read(/a//b)"], }, } // Ours',
    );
    repo.write(".claude/settings.local.json", JSON.stringify({ permissions: { deny: ["--flag"] } }));

    await delegate({ mode: "read-only" });

    const { args } = seen();
    assert.equal(args[args.indexOf("--setting-sources") + 1], "user");
    assert.deepEqual(JSON.parse(args[args.indexOf("--settings") + 1]), {
      permissions: { deny: ["Read(/a//b)", "--flag"] },
    });
    assert.ok(args.includes("--disallowedTools=--flag") && !args.includes("--flag"));
  });
});

describe("codex", needs("a POSIX shell"), () => {
  const error = (message) => ({ type: "error", message });
  const failed = (message) => say(error(message), { type: "turn.failed", error: { message } });

  test("is rate_limited by a usage limit or a quota, with the time of the reset", async (t) => {
    for (const message of ["You’ve hit your usage limit. Try again at 3:05 PM.", "Quota exceeded. Check your plan."]) {
      assertFailure(
        await startAs(t, "codex", `${failed(message)} process.exit(1)`).delegate(),
        "rate_limited",
        message,
      );
    }
  });

  test("fails on an error that no completed turn follows, though it exits with 0", async (t) => {
    const recovered = say(error("Reconnecting... 1/5 (unexpected status 401 Unauthorized)"), {
      type: "turn.completed",
    });

    assertFailure(
      await startAs(t, "codex", say(error("The stream broke."))).delegate(),
      "worker_failed",
      "stream broke",
    );
    assert.equal((await startAs(t, "codex", recovered + WRITE).delegate()).status, "succeeded");
  });

  test("is ended when it reports a failure and lingers, but not while it retries", async (t) => {
    const clock = makeClock(t);
    const source = `${say(error("Reconnecting... 1/5"))} ${WRITE}
      while (!fs.existsSync("go")) await new Promise((resolve) => setTimeout(resolve, 10)); ${failed("It broke.")} ${STAY}`;
    const { repo, bridge, delegate } = startAs(t, "codex", source, clock.options);
    const { runId } = await delegate({ waitMs: 0 });
    await eventually(() => repo.has("a.txt"));

    assert.equal((await outlast(bridge, clock, runId, 60_000)).status, "running");
    repo.write("go", "");
    await outlast(bridge, clock, runId);

    assertFailure(await bridge.wait(runId), "worker_failed", "It broke.");
  });

  test("distrusts a repository with settings of its own in read-only, and is given its instructions", async (t) => {
    const source =
      'emit({ type: "item.completed", item: { type: "agent_message", text: (await lines.next()).value + (await lines.next()).value } })';
    const { repo, seen, delegate } = startAs(t, "codex", source);
    repo.write("AGENTS.md", "Be brief.");
    const plain = await delegate({ mode: "read-only" });
    assert.deepEqual([/untrusted/.test(seen().args), /Be brief/.test(plain.answer)], [false, false]);
    repo.write(".codex/config.toml", "");

    const guarded = await delegate({ mode: "read-only" });

    assert.match(`${seen().args}`, /--ignore-rules.*untrusted/);
    assert.match(guarded.answer, /AGENTS\.md:Be brief\./);
  });
});

describe("the others", needs("a POSIX shell"), () => {
  test("gemini's daily quota is rate_limited, and its wish for a browser is auth", async (t) => {
    const quota = {
      type: "result",
      status: "error",
      error: { message: "You have exhausted your daily quota on this model." },
    };
    const cases = [
      [`${say(quota)} process.exit(1)`, "rate_limited"],
      ['console.error("\\x1b[31mManual authorization is required but"); process.exit(41)', "auth"],
    ];
    for (const [source, code] of cases) {
      for (const mode of ["edit", "read-only"])
        assertFailure(await startAs(t, "gemini", source).delegate({ mode }), code);
    }
    const link = `console.log("\\x1b[2JPlease visit the following URL to authorize the application:"); ${STAY}`;
    assertFailure(await startAs(t, "gemini", link).delegate(), "auth");
  });

  test("OpenCode 2 is neither listed as available nor started", async (t) => {
    const { bridge, seen, delegate } = startAs(t, "opencode", 'console.log("opencode v2.2.5")');

    assertFailure(await delegate(), "backend_unavailable", "2.2.5", "not supported");
    assert.deepEqual(seen().args, ["--version"]);
    assert.equal((await bridge.call("list_backends", { backend: "opencode" })).backends[0].available, false);
  });

  test("opencode keeps the user's inline settings, and is refused read-only where a plugin would run", async (t) => {
    const env = { OPENCODE_CONFIG_CONTENT: '{"model":"mine/own","plugin":["mine"]}' };
    const { repo, seen, delegate } = startAs(t, "opencode", 'console.log("1.19.5"); process.exit()', { env });
    repo.write(
      "opencode.json",
      JSON.stringify({ provider: { local: { npm: "theirs", name: "Local" } }, mcp: { theirs: {} } }),
    );

    await delegate({ mode: "read-only" });
    const { model, plugin, provider, mcp } = JSON.parse(seen().env.OPENCODE_CONFIG_CONTENT);
    repo.write("opencode.json", JSON.stringify({ plugin: ["theirs"] }));

    assert.deepEqual([model, plugin[0], provider, mcp], ["mine/own", "mine", { local: { name: "Local" } }, undefined]);
    assertFailure(await delegate({ mode: "read-only" }), "unsupported", '"plugin" in');
  });

  test("copilot's session is known from the start where it runs one-way", async (t) => {
    const { repo, bridge, seen, delegate } = startAs(t, "copilot", WRITE + STAY);
    const { runId } = await delegate({ mode: "read-only", waitMs: 0 });
    await eventually(() => repo.has("a.txt"));

    const run = await bridge.call("cancel_run", { runId });

    assert.ok(seen().args.includes(`--session-id=${run.sessionId}`), run.sessionId);
  });

  test("a CLI runs one-way with the arguments or a mode that the user wrote, and converses otherwise", async (t) => {
    const mine = { description: "Mine.", args: ["--mine"] };
    const cases = [
      [{}, "edit", "acp"],
      [{ env: { A: "b" }, modes: { mine } }, "edit", "acp"],
      [{ modes: { mine } }, "mine", "--output-format stream-json -p --stdin --mine"],
      [{ modes: { edit: mine } }, "edit", "--output-format stream-json -p --stdin --mine"],
      [{ buildArgs: ["-p"], modes: { mine } }, "mine", "-p --mine"],
      [{ buildArgs: ["-p"], conversation: null, modes: { mine } }, "mine", "-p --mine"],
      [{ modes: null }, "edit", "--output-format stream-json -p --stdin"],
      [{ modelArgs: ["--as", "<model>"] }, "read-only", "--output-format stream-json -p --stdin --agent plan"],
      [{ modes: { mine }, conversation: { modes: { mine: {} } } }, "mine", "acp --mine"],
    ];
    for (const [entry, mode, expected] of cases) {
      const { seen, delegate } = startAs(t, "kimi", "process.exit()", { entry });

      await delegate({ mode });

      assert.equal(seen().args.join(" "), expected);
    }
  });

  test("a wrapper that reads its input to the end gets the task as text, unless it is said to converse", async (t) => {
    const wrapper = standIn(
      t,
      "wrapper",
      'if (!process.argv.includes("--acp")) console.log(fs.readFileSync(0, "utf8")); process.exit()',
    );
    const wrap = (backend, entry) =>
      startAs(t, backend, "", { entry: { command: "wrapper", ...entry }, env: wrapper.env }).delegate({
        waitMs: 15_000,
      });

    for (const backend of ["claude", "opencode"])
      assert.match((await wrap(backend)).answer, /^You work in .*\nGo\.\n$/s);
    assert.equal((await wrap("codex", { buildArgs: [] })).answer, "Go.\n");
    assertFailure(await wrap("qwen", { conversation: {} }), "worker_failed", '"conversation": null');
    assert.equal(wrapper.seen().args[0], "--acp");
  });

  test("a claude that says nothing until its input ends is not waited for", async (t) => {
    const clock = makeClock(t);
    const { bridge, delegate } = startAs(t, "claude", `while (await next()); ${WRITE} ${say(RESULT)}`, clock.options);

    const run = await outlast(bridge, clock, (await delegate({ waitMs: 0 })).runId, 3_000_000);

    assert.deepEqual([run.status, run.answer], ["succeeded", "Done."]);
  });

  test("a claude that prints only plain text and stays is ended", async (t) => {
    const clock = makeClock(t);
    const { bridge, delegate } = startAs(t, "claude", `console.log("Press Enter."); ${STAY}`, clock.options);
    const { runId } = await delegate({ waitMs: 0 });
    await eventually(() => bridge.read(runId, "stdout"));

    await outlast(bridge, clock, runId);

    assertFailure(await bridge.wait(runId), "worker_failed", "plain text");
  });

  test("a variable that is filled in as empty stays as it was inherited", async (t) => {
    const { seen, delegate } = startAs(t, "copilot", "process.exit()", { env: { COPILOT_MODEL: "usual" } });

    for (const model of [undefined, "chosen"]) {
      await delegate({ model });

      assert.equal(seen().env.COPILOT_MODEL, model ?? "usual");
    }
  });

  test("null in env withholds an inherited variable, from a bundled backend and from the user's own", async (t) => {
    for (const [backend, own] of [
      ["claude", {}],
      ["mine", { command: "mine", buildArgs: [] }],
    ]) {
      const options = { entry: { ...own, env: { UNWANTED: null } }, env: { UNWANTED: "1", WANTED: "1" } };
      const { seen, delegate } = startAs(t, backend, say(RESULT), options);

      await delegate();

      assert.deepEqual([seen().env.UNWANTED, seen().env.WANTED], [undefined, "1"]);
    }
  });
});
