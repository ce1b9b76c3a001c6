// What must not leak: into results, stored files, diagnostics, or the worker.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { SCRIPTED, startBridge, terminal } from "../support/bridge.mjs";
import { assertFailure, contents, makeRecorder, runWhen, startHanging } from "../support/checks.mjs";
import { chop, dribble, many, seeded, words } from "../support/random.mjs";
import { makeRepo } from "../support/repo.mjs";

const SECRET = "made-up-value-0123456789";
/** The worker reads the value from its environment, so that the task does not hold it. */
const script = (code) => ({
  js: `import fs from "node:fs"; const secret = process.env.SOME_API_KEY;
    const emit = (type, text) => console.log(JSON.stringify({ type, text })); ${code}`,
});

function assertNowhere(bridge, secret) {
  assert.ok(!JSON.stringify(bridge.messages).includes(secret), "in a message");
  assert.ok(!bridge.stderr.includes(secret), "in the diagnostics");
  const { "backends.json": _, ...stored } = contents(bridge.home.state);
  for (const [name, bytes] of Object.entries(stored)) assert.ok(!bytes.includes(secret), `in ${name}`);
}

test("a secret that the worker prints is masked in every field, in progress and in the stored logs", async (t) => {
  const bridge = startBridge(t, { env: { SOME_API_KEY: SECRET } });
  const leak = script(`for (const type of ["activity", "denial", "error", "answer"]) emit(type, "<" + secret + ">");
    console.error("<" + secret + ">"); emit("activity", "<" + secret + ">")`);
  const { runId } = await startHanging(bridge, makeRepo(t), [leak]);
  await runWhen(bridge, runId, (run) => /^<.+>$/.test(run.activity.text));
  assertNowhere(bridge, SECRET);

  const run = await bridge.call("cancel_run", { runId });

  for (const text of [run.answer, run.stderrTail, run.denials[0], await bridge.read(runId, "stdout")]) {
    assert.match(text, /<.+>/);
  }
  assertNowhere(bridge, SECRET);
});

test("secret-looking names are masked, from the host or the backend; plain and short values are not", async (t) => {
  const names = ["GH_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "npm_config__authToken", "MY_CREDENTIALS"];
  names.push("AUTHORIZATION", "MYSQL_PWD", "SSHPASS");
  const hidden = Object.fromEntries(names.map((name, index) => [name, `hidden-value-${index}`]));
  const shown = { PLAIN_SETTING: "ordinary-value", SHORT_TOKEN: "1234567" };
  const config = { backends: { scripted: { ...SCRIPTED, env: { BACKEND_KEY: "hidden-value-of-the-backend" } } } };
  const bridge = startBridge(t, { config, env: { ...hidden, ...shown } });
  const all = JSON.stringify([...names, "BACKEND_KEY", ...Object.keys(shown)]);

  const run = await bridge.delegate(makeRepo(t), [
    script(`emit("answer", ${all}.map((name) => process.env[name]).join())`),
  ]);

  assert.match(run.answer, /^([^,]+,){9}ordinary-value,1234567$/);
  assertNowhere(bridge, "hidden-value");
});

test("a secret with quotes, a newline or pattern characters is masked raw and inside JSON", async (t) => {
  const bridge = startBridge(t, { env: { SOME_API_KEY: 'first-half"(\\.+\né-second-half' } });

  const run = await bridge.delegate(makeRepo(t), [script('emit("answer", "<" + secret + ">"); console.error(secret)')]);

  assert.match(run.answer, /^<.+>$/s);
  for (const half of ["first-half", "second-half"]) assertNowhere(bridge, half);
});

test("a secret that the CLI streams as several answer parts is masked in the answer", async (t) => {
  const events = [{ when: { type: "part" }, answerPart: "{text}" }];
  const bridge = startBridge(t, {
    config: { backends: { scripted: { ...SCRIPTED, events } } },
    env: { SOME_API_KEY: SECRET },
  });

  const run = await bridge.delegate(makeRepo(t), [
    script('for (const letter of "<" + secret + ">") emit("part", letter)'),
  ]);

  assert.match(await bridge.read(run.runId, "answer"), /^<.+>$/);
  assertNowhere(bridge, SECRET);
});

test("credentials in a URL are masked, and the rest of it stays", async (t) => {
  const bridge = startBridge(t);
  const harmless = "https://example.invalid/@scope me@example.invalid http://localhost:3000?to=me@example.invalid";
  const urls = `const word = ["pass", "word", "42"].join("");
    const text = "https://user:" + word + "@example.invalid/a redis://:" + word + "@cache.invalid https://" + word + "@git.invalid";
    console.error(text); emit("answer", text + " ${harmless}")`;

  const run = await bridge.delegate(makeRepo(t), [script(urls)]);

  assert.match(run.answer, /@example.invalid\/a .*@cache.invalid .*@git.invalid /);
  assert.ok(run.answer.endsWith(harmless), run.answer);
  assertNowhere(bridge, "password42");
});

test("a secret that happens to be a backend's name does not damage the record", async (t) => {
  const bridge = startBridge(t, { env: { DATABASE_PASSWORD: "scripted" } });
  const { runId } = await bridge.delegate(makeRepo(t), []);

  const run = await bridge.call("delegate_task", { continueRunId: runId, task: "[]" });

  assert.equal(run.status, "no_changes", run.error);
});

test("a secret in the patch or a commit subject is masked in results, yet the stored patch applies exactly", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t, { env: { SOME_API_KEY: SECRET } });
  // Long enough that some copy of the secret lies across a page boundary.
  const write = script('fs.writeFileSync("keys.txt", (secret + "\\n").repeat(3000))');
  const run = await bridge.delegate(repo, [write, { git: ["commit", "--allow-empty", "-m", SECRET] }], {
    isolate: true,
  });

  const patch = await bridge.read(run.runId, "patch");
  assert.equal((await bridge.call("apply_run", { runId: run.runId })).ok, true);

  assert.equal(new Set(patch.match(/^\+(?!\+\+).*/gm)).size, 1);
  assert.equal(run.commits.createdCount, 1);
  assert.ok(!JSON.stringify(bridge.messages).includes(SECRET.slice(0, 10)));
  assert.equal(repo.read("keys.txt"), `${SECRET}\n`.repeat(3000));
});

test("a backend's credentials reach its worker in the environment only, and no listing echoes them", async (t) => {
  const env = { PROVIDER_KEY: SECRET, PROVIDER_URL: "not-secret-looking" };
  const recorder = makeRecorder(t, {
    env,
    versionArgs: ["-e", "console.error(process.env.PROVIDER_KEY); process.exit(1)"],
  });
  const bridge = startBridge(t, { config: { backends: { recorder: recorder.backend } } });

  await bridge.delegate(makeRepo(t), "x", { backend: "recorder" });
  assert.equal((await bridge.call("list_backends", { backend: "recorder" })).ok, true);

  assert.deepEqual([recorder.seen().env.PROVIDER_KEY, recorder.seen().args], [SECRET, []]);
  for (const value of Object.values(env)) assertNowhere(bridge, value);
});

test("errors about a protocol line or a configuration file never quote their payload", async (t) => {
  const bridge = startBridge(t);
  const repo = makeRepo(t);

  bridge.child.stdin.write(`{"task": payload}\n"payload"\n{"id":"x","method":["payload"]}\n`);
  assertFailure(await bridge.delegate(repo, [], { task: ["payload"] }), "invalid_argument");
  bridge.home.configure({ backends: { bad: { ...SCRIPTED, env: { KEY: ["payload"] } } } });
  assertFailure(await bridge.delegate(repo, []), "config");
  fs.writeFileSync(join(bridge.home.state, "backends.json"), '{"backends": {"bad": {"env": {"KEY": payload}}}}');
  assertFailure(await bridge.delegate(repo, []), "config");

  assertNowhere(bridge, "payload");
});

test("the host's session and messaging variables do not reach the worker, and the user's own do", async (t) => {
  const host = [
    "CLAUDECODE",
    "CLAUDE_PROJECT_DIR",
    "CLAUDE_CODE_SESSION_ID",
    "CLAUDE_CODE_MESSAGING_SOCKET",
    "CLAUDE_CODE_MESSAGING_TOKEN",
    "OPENCODE",
    "OPENCODE_PID",
  ];
  const own = ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "OPENCODE_CONFIG"];
  const recorder = makeRecorder(t);
  const env = Object.fromEntries([...host, ...own].map((name) => [name, "made-up"]));

  await startBridge(t, { config: { backends: { recorder: recorder.backend } }, env }).delegate(makeRepo(t), "x", {
    backend: "recorder",
  });

  assert.deepEqual(
    Object.keys(env).filter((name) => name in recorder.seen().env),
    own,
  );
});

test("a worker's text stays a JSON string in a result, and sends nothing to a terminal", async (t) => {
  const repo = makeRepo(t);
  const bridge = startBridge(t);
  const text = "start\n```\n\u001b]0;title\u0007\u001b[2J\u009b2J\rend";
  const events = ["activity", "denial", "answer", "error"].map((type) => ({ emit: { type, text } }));
  const steps = [...events, { stderr: text }, { write: "new.txt", content: text }];

  const run = await bridge.delegate(repo, steps, { isolate: true });
  const block = bridge.messages.at(-1).result.content[0].text;

  assert.equal(JSON.parse(block).answer, text);
  assert.doesNotMatch(block, /^\s*```/m);
  for (const args of [
    ["run", "scripted", JSON.stringify(steps)],
    ["watch", run.runId],
    ["watch", run.runId, "--json"],
  ]) {
    const { stdout, stderr } = await terminal(t, args, { home: bridge.home, cwd: repo.path });
    assert.match(stdout, /start.*end/s);
    assert.doesNotMatch(stdout + stderr, /[^\P{Cc}\n\t]/u, args.join(" "));
  }
});

test("a secret saved with white space around it, or a password that is not ASCII, is masked too", async (t) => {
  const bridge = startBridge(t, { env: { SOME_API_KEY: ` ${SECRET}\r` } });
  const url = '"db://$(whoami):12,voilà-" + "hunter" + 2 + "@db.invalid"';

  const run = await bridge.delegate(makeRepo(t), [script(`console.error(secret.trim(), ${url})`)]);

  assert.equal(run.stderrTail, "[masked] db://[masked]@db.invalid\n");
  for (const secret of [SECRET, "hunter2"]) assertNowhere(bridge, secret);
});

test("an address beside an email address, or with placeholders, is no credential", async (t) => {
  const content = `Acme,https://acme.invalid,me@acme.invalid |https://acme.invalid|me@acme.invalid|
    ['http://localhost:3000','me@acme.invalid'] [https://acme.invalid](mailto:me@acme.invalid)
    db://\${user}:\${password}@db.invalid https://bot:\${TOKEN}@git.invalid\n`;

  const run = await startBridge(t).delegate(makeRepo(t), [{ write: "new.txt", content }]);

  for (const line of content.split("\n")) assert.ok(run.changes.patch.includes(line), run.changes.patch);
});

test("masking hides every secret and nothing else, however the output is chunked", async (t) => {
  const env = {
    A_TOKEN: "hidden-one",
    B_TOKEN: "hidden-one-and-longer",
    C_TOKEN: "hidden-é日🙂.*",
    D_TOKEN: 'hidden "quoted"',
  };
  const bridge = startBridge(t, { env });
  const repo = makeRepo(t);
  const mask = (await bridge.delegate(repo, [{ stderr: env.A_TOKEN }])).stderrTail;
  assert.doesNotMatch(mask, /hidden/);
  const pieces = [
    ...Object.values(env).map((value) => [value, mask]),
    ["https://me:hid@den@host.invalid/ ", `https://${mask}@host.invalid/ `],
    ...["hidden-on ", "hidde", "https://host.invalid:80/a@b "].map((text) => [text, text]),
  ];

  const check = async (seed) => {
    const random = seeded(seed);
    const drawn = many(40, () => (random.chance(0.5) ? random.pick(pieces) : Array(2).fill(`${words(random, 6)} `)));
    const [output, expected] = [0, 1].map((side) => drawn.map((piece) => piece[side]).join(""));

    const run = await bridge.delegate(repo, [dribble(2, chop(random, output, 9))], { mode: "read-only" });

    assert.equal(await bridge.read(run.runId, "stderr"), expected, `seed ${seed}`);
  };
  await Promise.all(many(6, check));
});
