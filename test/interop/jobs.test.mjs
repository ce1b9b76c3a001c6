// Eight jobs, done as the skill teaches them: on minimist with its own tests, by real CLIs, with no configuration file.
// No call may fail. The calls and result bytes of each job are printed at the end, for docs/performance.md.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { fileURLToPath } from "node:url";
import { eventually } from "../support/bridge.mjs";
import { accept, startAskingHost } from "../support/person.mjs";
import { defer, makeRepo } from "../support/repo.mjs";
import { ANSWER, CONTENT } from "./model.mjs";
import { offline } from "./offline.mjs";

const INSTALLED = fileURLToPath(new URL("project/node_modules", import.meta.url));
const CHECKED_COPY = { isolate: true, checkCommand: "npm test", waitMs: 0 };
const rows = [];
after(() => console.log(["| Job | Calls | Bytes | Questions |", "| --- | --- | --- | --- |", ...rows].join("\n")));

function makeMinimist(t) {
  const repo = makeRepo(t, { ".gitignore": "node_modules/\n.env\n" });
  fs.cpSync(join(INSTALLED, "minimist"), repo.path, { recursive: true });
  fs.cpSync(INSTALLED, join(repo.path, "node_modules"), { recursive: true, verbatimSymlinks: true });
  const scripts = { test: '. ./.env && tape "$TESTS"' };
  repo.write("package.json", JSON.stringify({ ...JSON.parse(repo.read("package.json")), scripts }));
  repo.write(".env", "TESTS='test/*.js'\n");
  repo.commit("Import minimist");
  return repo;
}

/** A server whose person answers `always`. */
function startHost(t, setting) {
  const bridge = startAskingHost(t, setting);
  let answered = 0;
  const answering = setInterval(() => {
    for (const { id } of bridge.questions().slice(answered)) bridge.send({ id, result: accept("always") });
    answered = bridge.questions().length;
  }, 20);
  defer(t, () => clearInterval(answering));
  return bridge;
}

/** `scripts` are the workers' models. `work` plays the calling model. */
function job(title, scripts, work) {
  test(title, async (t) => {
    const [repo, setting] = [makeMinimist(t), await offline(t, scripts)];
    fs.rmSync(setting.home.state, { recursive: true });
    const hosts = [startHost(t, setting)];
    const sizes = [];
    /** Only a run can fail, and only with the code that the job expects. */
    async function call(name, args, code) {
      const result = await hosts.at(-1).call(name, args);
      sizes.push(Buffer.byteLength(JSON.stringify(result)));
      assert.ok(result.ok || (code && result.code === code), JSON.stringify(result));
      return result;
    }
    async function wait(...runs) {
      const runIds = runs.map(({ runId }) => runId);
      while (runs.some(({ status }) => /queued|running/.test(status))) ({ runs } = await call("wait_runs", { runIds }));
      return runs;
    }
    async function restart() {
      await hosts.at(-1).stop();
      hosts.push(startHost(t, setting));
    }
    const delegate = (backend, task, args, code) =>
      call("delegate_task", { backend, task, workspacePath: repo.path, ...args }, code);

    await work({ repo, models: setting.models, call, delegate, wait, restart });

    const [bytes, questions] = [sizes.reduce((sum, size) => sum + size), hosts.flatMap((host) => host.questions())];
    rows.push(`| ${title} | ${sizes.length} | ${bytes.toLocaleString("en")} | ${questions.length} |`);
  });
}

const playing = (...turns) => ({ turns });
const FIX = { shell: "sed -i 's/0x.0-9./0x[0-9a-f]/' index.js" };
const addLine = (line) => ({ shell: `sed -i '7a - ${line}' CHANGELOG.md`, after: `Add ${line}` });

job("Fix a failing test", { codex: playing([{ shell: "npm test" }], [FIX]) }, async ({ repo, delegate, wait }) => {
  const good = repo.read("index.js");
  repo.write("index.js", good.replace("0x[0-9a-f]", "0x[0-9]"));
  repo.commit("Break hexadecimal numbers");

  const [run] = await wait(await delegate("codex", "Fix test/num.js", { checkCommand: "npm test", repairs: 1 }));

  assert.deepEqual([run.check.passed, run.check.rounds, repo.read("index.js")], [true, 2, good]);
  assert.doesNotMatch(run.next, /read_run/);
});

job("Review a branch with two CLIs", { claude: {}, codex: {} }, async ({ repo, models, delegate, wait }) => {
  repo.git("switch", "-c", "octal");
  repo.write("index.js", `${repo.read("index.js")}// Octal is still to do.\n`);
  repo.commit("Begin octal numbers");
  const review = (backend) => delegate(backend, "Review", { mode: "read-only", diffBase: "main", waitMs: 0 });

  const runs = await wait(await review("claude"), await review("codex"));

  for (const { backend, answer } of runs) {
    assert.equal(answer, ANSWER);
    assert.match(JSON.stringify(models[backend].requests), /\+\/\/ Octal is still to do/);
  }
});

const RIVALS = { claude: playing([{ write: "notes.md" }]), codex: playing([{ shell: "echo 'throw 1' >> index.js" }]) };
job("Best of three, checked", RIVALS, async ({ repo, call, delegate, wait }) => {
  const started = [];
  for (const backend of ["codex", "claude", "claude"]) started.push(await delegate(backend, "Improve", CHECKED_COPY));

  const runs = await wait(...started);
  const best = runs.find(({ check }) => check.passed);
  for (const { runId } of runs) await call(runId === best.runId ? "apply_run" : "discard_run", { runId });

  assert.equal(runs[0].code, "check_failed");
  assert.equal(repo.git("status", "--short"), "?? notes.md\n");
});

const LINES = ["one", "two", "three", "four"];
job(
  "Four clashing subtasks, merged",
  { codex: playing(LINES.map(addLine)) },
  async ({ repo, call, delegate, wait }) => {
    const started = [];
    for (const line of LINES) started.push(await delegate("codex", `Add ${line}`, CHECKED_COPY));

    for (const { runId, check, truncated } of await wait(...started)) {
      assert.ok(check.passed && !truncated.includes("changes.patch"));
      const { conflicts } = await call("apply_run", { runId, markers: true });
      for (const path of conflicts) repo.write(path, repo.read(path).replace(/^[<=>]{7}.*\n/gm, ""));
    }

    assert.match(repo.read("CHANGELOG.md"), /\n\n- one\n- two\n- three\n- four\n## /);
    execFileSync("npm", ["test"], { cwd: repo.path });
  },
);

const CORRECTED = { write: "right.md", after: "Call it right.md" };
const SLOW = playing([{ shell: "sleep 5" }, CORRECTED], [CORRECTED]);
job("Correct a run midway", { claude: SLOW }, async ({ repo, models, call, delegate, wait }) => {
  const { runId } = await delegate("claude", "Write a guide", { waitMs: 0 });
  await eventually(() => models.claude.requests.some(({ tools }) => tools.length > 0));

  const steered = await call("steer_run", { runId, message: CORRECTED.after });
  await wait(steered);

  assert.match(steered.next, /will be given the message.*wait_runs/);
  assert.equal(repo.read("right.md"), CONTENT);
});

const LIMIT = { status: 429, error: { type: "usage_limit_reached", message: "The usage limit has been reached" } };
const WRITER = { claude: playing([{ write: "guide.md" }]) };
job("Hand off after a usage limit", { ...WRITER, codex: { refusals: Array(20).fill(LIMIT) } }, async (caller) => {
  const { repo, call, delegate, wait } = caller;
  const [{ runId, next }] = await wait(await delegate("codex", "Write a guide", {}, "rate_limited"));

  await wait(await call("delegate_task", { continueRunId: runId, backend: "claude", task: "Write a guide" }));

  assert.match(next, /continueRunId.*another backend/);
  assert.equal(repo.read("guide.md"), CONTENT);
});

job("Collect a detached run from a new server", WRITER, async ({ repo, call, delegate, restart }) => {
  await delegate("claude", "Write a guide", { isolate: true, detach: true, waitMs: 0 });
  await restart();

  const [{ runId }] = (await call("workspace_status", { workspacePath: repo.path })).runs;
  await call("wait_runs", { runIds: [runId] });
  await call("apply_run", { runId });

  assert.equal(repo.read("guide.md"), CONTENT);
});

job("Make a branch for a pull request", WRITER, async ({ repo, call, delegate, wait }) => {
  const [{ runId }] = await wait(await delegate("claude", "Write a guide\n\nKeep it short.", { isolate: true }));

  await call("apply_run", { runId, branch: "guide" });
  await call("discard_run", { runId });

  assert.equal(repo.git("log", "--format=%s", "--name-only", "main..guide"), "Write a guide\n\nguide.md\n");
  assert.equal(repo.git("status", "--short"), "");
});
