// Replays what the real CLIs printed through the server and the bundled mappings.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { ROOT, startBridge } from "../support/bridge.mjs";
import { seeded } from "../support/random.mjs";
import { makeRepo } from "../support/repo.mjs";

const CAPTURES = join(ROOT, "test", "fixtures", "captures");
const BUNDLED = JSON.parse(fs.readFileSync(join(ROOT, "backends.json"), "utf8")).backends;
const SEED = Number(process.env.SEED ?? 1);
const ROUNDS = Number(process.env.ROUNDS ?? 4);
const ANSWER = "MOCK_FINAL: done.";
const TOKENS = { inputTokens: 200, outputTokens: 40 };

/** Per CLI: the session and usage of its `success` case, and the error of its `resume-unknown` case. */
const EXPECTED = {
  claude: {
    session: "2a5c0c86-8f83-4470-b83f-3c77e6994bd5",
    usage: { ...TOKENS, costUsd: 0.0016 },
    gone: /No conversation found/,
  },
  codex: { session: "01a2d6db-4125-7961-aa68-6c2e9a1e8487", usage: TOKENS, gone: /no rollout found/ },
  kimi: { session: "session_51e2e780-810a-430f-8a61-13844acca5b3", gone: /not found/ },
  gemini: { session: "1d0e857e-9009-4de3-843e-59a9c24e3cd3", usage: TOKENS },
  opencode: { session: "ses_d291fe548ffeyE5HEUfEFuQLjm", usage: { ...TOKENS, costUsd: 0 } },
  qwen: { session: "214b8794-1a9d-4804-a884-a3c39011a780", usage: TOKENS },
  copilot: { session: "4c2d1ea9-9e6c-436e-beaf-0ec458849264" },
  dsh: {},
};

/** Per CLI and case: the refusals that it reports. */
const REFUSALS = {
  claude: {
    "permission-denied": [/^Bash node -e/, /^Bash git add/],
    "worktree-under-dotgit": [/^Write .*hello/],
    "read-only": [],
  },
  codex: { "read-only": [/patch rejected/] },
  kimi: { "read-only": [] },
  gemini: { "read-only": [/^Access denied/], "read-only-default": [] },
  opencode: { "read-only": [/^write .*ro\.txt/], "read-only-env": [] },
  qwen: { "read-only": [] },
  copilot: { "read-only": [/`write`/, /`shell`/] },
  dsh: { "read-only": [] },
};

const casesOf = (cli) =>
  fs
    .readdirSync(join(CAPTURES, cli))
    .flatMap((name) => name.match(/^.*(?=\.json$)/) ?? [])
    .sort();

function capture(cli, name) {
  const read = (ending) => {
    const path = join(CAPTURES, cli, `${name}.${ending}`);
    return fs.existsSync(path) ? fs.readFileSync(path) : Buffer.alloc(0);
  };
  // A CLI that was still retrying when the capture ended has no exit code.
  return { stdout: read("stdout.txt"), stderr: read("stderr.txt"), exitCode: JSON.parse(read("json")).exitCode ?? 1 };
}

/** Gives a function that runs the bundled backend with only its command replaced. */
function startReplay(t, cli) {
  const args = [join(CAPTURES, "replay.mjs")];
  const backend = { command: process.execPath, buildArgs: args, brief: false };
  if (BUNDLED[cli].versionPattern) backend.versionPattern = null;
  if (BUNDLED[cli].taskPrefix) backend.taskPrefix = null;
  if (BUNDLED[cli].resumeArgs) backend.resumeArgs = [...args, "<session>"];
  const bridge = startBridge(t, { config: { backends: { [cli]: backend } } });
  const place = { backend: cli, workspacePath: makeRepo(t).path, allowDirty: true };
  return ({ stdout, stderr = "", exitCode = 0, write }, more) => {
    const encode = (output) => Buffer.from(output).toString("base64");
    const task = JSON.stringify({ stdout: encode(stdout), stderr: encode(stderr), exitCode, write });
    return bridge.call("delegate_task", { ...place, task, ...more });
  };
}

const jsonLines = (...events) => events.map((event) => `${JSON.stringify(event)}\n`).join("");

/** Replaces some values, at any depth, with values of other types. */
function retype(value, random) {
  if (random.chance(0.1)) return random.pick([null, -1, 1e308, "", "NaN", true, [], [null], {}, { toString: 1 }]);
  if (Array.isArray(value)) return value.map((item) => retype(item, random));
  if (typeof value !== "object" || value === null) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, retype(item, random)]));
}

const linesOf = (bytes) => bytes.toString().trimEnd().split("\n");
const DAMAGE = [
  (bytes, random) => bytes.subarray(0, random.below(bytes.length)),
  (bytes, random) => bytes.map((byte) => (random.chance(0.005) ? random.below(256) : byte)),
  (bytes, random) =>
    linesOf(bytes)
      .map((_line, _index, lines) => random.pick(lines))
      .join("\n"),
  (bytes, random) =>
    jsonLines(...linesOf(bytes).map((line) => retype(line[0] === "{" ? JSON.parse(line) : line, random))),
];

for (const [cli, { session, usage, gone }] of Object.entries(EXPECTED)) {
  describe(cli, () => {
    test("a run and its follow-up each give their answer, session and own usage", async (t) => {
      const replay = startReplay(t, cli);

      const runs = [await replay({ ...capture(cli, "success"), write: "first.txt" })];
      const followUp = { continueRunId: runs[0].runId };
      if (session) runs.push(await replay({ ...capture(cli, "resume"), write: "second.txt" }, followUp));

      for (const run of runs) {
        assert.deepEqual([run.status, run.answer.trim(), run.sessionId], ["succeeded", ANSWER, session], run.error);
        assert.deepEqual([run.usage, run.denials ?? []], [usage, []]);
      }
    });

    test("a 401, no sign-in, a 429 and a lost session are each named", async (t) => {
      const replay = startReplay(t, cli);
      const codes = {
        "auth-failure": "auth",
        "signed-out": "auth",
        "rate-limit": "rate_limited",
        "resume-unknown": "worker_failed",
      };
      for (const name of casesOf(cli).filter((candidate) => candidate in codes)) {
        const run = await replay(capture(cli, name));

        assert.deepEqual([run.status, run.code], ["failed", codes[name]], name);
        if (run.code === "auth") assert.ok(run.error.includes(BUNDLED[cli].signIn), run.error);
        if (run.code === "worker_failed") assert.match(run.error + run.stderrTail, gone);
      }
    });

    test("refusals fail a run that changed nothing, and nothing else counts as one", async (t) => {
      const replay = startReplay(t, cli);
      for (const [name, patterns] of Object.entries(REFUSALS[cli])) {
        const { status, code, denials = [] } = await replay(capture(cli, name));

        assert.deepEqual([status, code], patterns.length > 0 ? ["failed", "denied"] : ["no_changes", undefined], name);
        assert.equal(denials.length, patterns.length, name);
        for (const [index, pattern] of patterns.entries()) assert.match(denials[index], pattern);
      }
    });

    test(`truncated or corrupt output never fails a run or loses its patch (SEED=${SEED})`, async (t) => {
      const replay = startReplay(t, cli);
      const random = seeded(SEED);
      for (let round = 0; round < ROUNDS; round++) {
        const stdout = DAMAGE[round % DAMAGE.length](capture(cli, "success").stdout, random);

        const run = await replay({ stdout, write: `${round}.txt` });

        // Corruption can turn `is_error` into true, which is then the worker's own word.
        const status = /"is_error":true/.test(stdout) && run.code === "worker_failed" ? "failed" : "succeeded";
        assert.deepEqual(
          [run.status, run.changes.fileCount, typeof run.answer],
          [status, 1, "string"],
          `round ${round}`,
        );
        assert.ok(
          Object.values(run.usage ?? {}).every((count) => Number.isFinite(count) && count >= 0),
          `round ${round}`,
        );
      }
    });
  });
}

test("a worker that only talks about a 401 is not taken for one", async (t) => {
  const talk = "unexpected status 401 Unauthorized [API Error: 401] dsh: AUTH: authentication_failed";
  for (const cli of Object.keys(EXPECTED)) {
    const stdout = capture(cli, "success").stdout.toString().replaceAll(ANSWER, talk);

    const run = await startReplay(t, cli)({ stdout, stderr: `note: ${talk}\n` });

    assert.deepEqual([run.status, run.answer.trim()], ["no_changes", talk], cli);
  }
});

test("gemini's answer is the parts that follow its last tool call", async (t) => {
  const say = (content) => ({ type: "message", role: "assistant", content, delta: true });
  const stdout = jsonLines(say("Let me look."), { type: "tool_use", tool_name: "glob" }, say("All "), say("done."));

  assert.equal((await startReplay(t, "gemini")({ stdout })).answer, "All done.");
});

test("zcode's result line, as its source gives it, yields the answer and session", async (t) => {
  const stdout = jsonLines({ type: "result", sessionId: "s1", response: "Done." });

  const run = await startReplay(t, "zcode")({ stdout });

  assert.deepEqual([run.answer, run.sessionId], ["Done.", "s1"]);
});
