// Secrets in ignored files are masked like those of the environment. Paths never are.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { startBridge } from "../support/bridge.mjs";
import { finishedRun, listed, liveRun, POSIX } from "../support/checkout.mjs";
import { contents } from "../support/checks.mjs";
import { many, seeded } from "../support/random.mjs";
import { makeRepo } from "../support/repo.mjs";

const FILES = {
  ".env": [
    "STRIPE_SECRET_KEY=hidden-1-value",
    "export API_TOKEN='hidden-2 value' # a comment",
    'SESSION_SECRET="hidden-3-value"\r',
    "DB_PASSWORD=$hidden-4/value # another",
    'SIGNING_KEY="hidden-5-first\nhidden-5-second"',
    "APP_NAME=an-ordinary-value\n",
  ].join("\n"),
  ".npmrc": "//registry.invalid/:_authToken=hidden-6-value\n",
  "local/account.json":
    '{"version":1,"client_secret":"hidden-7-value","private_key":"hidden-8-first\\nhidden-8-second\\n"}',
  "local/app.yml": "database:\n  password: hidden-9-value\n  key: an-ordinary-label\n",
  "local/master.key": "hidden-10-value\n",
  "local/id_ed25519": "-----BEGIN OPENSSH PRIVATE KEY-----\nhidden/11/value\n-----END OPENSSH PRIVATE KEY-----\n",
  "local/bundle.js": 'const TOKEN_KEY = "an-ordinary-word";\n',
};

function withSecrets(t) {
  const repo = makeRepo(t, { ".gitignore": ".env\n.npmrc\nlocal/\n" });
  for (const [name, content] of Object.entries(FILES)) repo.write(name, content);
  return repo;
}

for (const [kind, args] of Object.entries({
  editing: {},
  "read-only": { mode: "read-only" },
  isolated: { isolate: true },
})) {
  test(`secrets in ignored files are masked in the results and logs of a run that is ${kind}`, async (t) => {
    const print = {
      js: `import fs from "node:fs"; for (const name of ${JSON.stringify(Object.keys(FILES))}) console.error(fs.readFileSync(name, "utf8"))`,
    };

    const { bridge, run } = await finishedRun(t, withSecrets(t), [print], args);

    const log = await bridge.read(run.runId, "stderr");
    assert.deepEqual(log.match(/an-ordinary-\w+/g), ["an-ordinary-value", "an-ordinary-label", "an-ordinary-word"]);
    assert.doesNotMatch(log + JSON.stringify(bridge.messages), /hidden/);
    for (const [name, bytes] of Object.entries(contents(bridge.home.state))) {
      if (/(stderr|record\.json)$/.test(name)) assert.ok(!bytes.includes("hidden"), name);
    }
  });
}

test("they are masked in a setup's output, and where the ignored file is a link", POSIX, async (t) => {
  const repo = makeRepo(t, { ".gitignore": ".env\n" });
  fs.writeFileSync(repo.beside("shared"), "API_KEY=hidden-value\n");
  fs.symlinkSync(repo.beside("shared"), join(repo.path, ".env"));
  const options = { config: { workspaces: { [repo.path]: { setup: "cat .env" } } } };

  const { bridge, run } = await finishedRun(t, repo, [], { bridge: options, isolate: true });

  assert.match(await bridge.read(run.runId, "check"), /^API_KEY=\[masked\]$/m);
});

test("another server masks them too, in the patch of a run that copied them", async (t) => {
  const bridge = startBridge(t);
  const copy = { js: 'import fs from "node:fs"; fs.copyFileSync(".env", "copy.txt")' };
  const { runId } = await liveRun(bridge, withSecrets(t), [copy]);

  const patch = await startBridge(t, { home: bridge.home }).read(runId, "patch");

  assert.match(patch, /^\+STRIPE_SECRET_KEY=\[masked\]$/m);
  assert.doesNotMatch(patch, /hidden/);
});

test("a path is never masked, even when a secret is part of it", async (t) => {
  const repo = makeRepo(t, { ".gitignore": "*.local\n", "postgres/old.yml": "old\n" });
  repo.write("postgres/my.local", "mine\n");
  const steps = [
    { write: "postgres/compose.yml", content: "password: postgres\n" },
    { rename: "postgres/old.yml", to: "postgres/new.yml" },
    { write: "postgres/my.local" },
  ];

  const { bridge, run, undo } = await finishedRun(t, repo, steps, {
    bridge: { env: { POSTGRES_PASSWORD: "postgres" } },
  });

  assert.deepEqual(listed(run), ["added postgres/compose.yml", "renamed postgres/old.yml -> postgres/new.yml"]);
  await bridge.read(run.runId, "files");
  await bridge.read(run.runId, "patch", { path: "postgres/compose.yml" });
  assert.equal((await bridge.delegate(repo, [])).code, "dirty_workspace");
  repo.write("postgres/compose.yml", "mine\n");
  assert.deepEqual((await undo()).conflicts, ["postgres/compose.yml"]);
  assert.match(run.changes.patch, /^\+password: \[masked\]$/m);
  assert.doesNotMatch(JSON.stringify(bridge.messages), /\[masked\]\//);
});

test("a secret is masked however it is assigned, and whatever stands around it", async (t) => {
  const random = seeded(1);
  const forms = [
    (name, value) => `${name}=${value}`,
    (name, value) => `export ${name} = '${value}' # it's "mine`,
    (name, value) => `  ${name}: ${value} # note: 'x`,
    (name, value) => `{"n":1,"${name}":"${value}","m":[]}`,
    (name, value) => `'${name}' => '${value}',`,
  ];
  const noise = ["", "# it's: 'open", 'NOTE="open', "URL=http://a/b?c=d", "=", "\t"];
  const values = many(300, (at) => `v${many(8, () => random.pick([..."aZ09-_+/=.$#:!é"])).join("")}${at}`);
  const lines = values.map((value) => random.pick(forms)(random.pick(["API_KEY", "authToken", "db-password"]), value));
  const repo = makeRepo(t, { ".gitignore": ".env\n" });
  repo.write(".env", lines.map((line) => `${line}${random.pick(["\n", "\r\n"])}${random.pick(noise)}\n`).join(""));

  const { bridge, run } = await finishedRun(t, repo, [{ stderr: values.join("\n") }]);

  assert.equal(await bridge.read(run.runId, "stderr"), values.map(() => "[masked]").join("\n"));
});

test("an untracked .env that nobody has ignored is masked too, but not an example of one", POSIX, async (t) => {
  const repo = makeRepo(t);
  repo.write("app/.env.local", "API_KEY=hidden-value\n");
  repo.write(".env.example", "API_KEY=your-key-here\n");

  const { run } = await finishedRun(t, repo, "cat app/.env.local .env.example");

  assert.equal(run.answer, "API_KEY=[masked]\nAPI_KEY=your-key-here\n");
});

test("another server shows none of them in a run's title, or in the subjects of its branch", async (t) => {
  const repo = withSecrets(t);
  const steps = [{ git: ["commit", "--allow-empty", "-m", "hidden-1-value"] }, { write: "new.txt" }];
  const { bridge, run } = await finishedRun(t, repo, steps, { isolate: true });
  const other = startBridge(t, { home: bridge.home });

  const { runs } = await other.call("workspace_status", { workspacePath: repo.path });
  const { commits } = await other.call("apply_run", { runId: run.runId, branch: "fix" });

  for (const text of [runs[0].task, commits[0].subject, commits[1].subject]) assert.match(text, /\[masked\]/);
});

for (const isolate of [false, true]) {
  test(`what a worker un-ignored ${isolate ? "in a copy" : "in place"} stays secret in each follow-up`, async (t) => {
    const { bridge, run } = await finishedRun(t, withSecrets(t), [{ write: ".gitignore", content: "" }], { isolate });
    const print = { js: 'import fs from "node:fs"; console.error(fs.readFileSync(".npmrc", "utf8"))' };
    const task = JSON.stringify([print, { append: ".npmrc" }]);

    let { runId } = run;
    for (let count = 0; count < 2; count++) {
      const next = await startBridge(t, { home: bridge.home }).call("delegate_task", { continueRunId: runId, task });
      assert.deepEqual([next.changes.ignored, JSON.stringify(next).includes("hidden")], [[".npmrc"], false]);
      runId = next.runId;
    }
  });
}
