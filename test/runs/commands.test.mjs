// Which commands run with nobody to ask, and how the others are reported.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { AGENT, startBridge, terminal } from "../support/bridge.mjs";
import { assertFailure, needs, storedRuns } from "../support/checks.mjs";
import { makeProject, rulings, startAskingHost } from "../support/person.mjs";
import { seeded } from "../support/random.mjs";

const SH = needs("a POSIX shell");
const asking = (command) => ({ ask: { kind: "execute", title: "Shell", rawInput: { command } } });

/** Has the agent ask for each command, without running any, and gives those that were allowed. */
async function allowedOf(t, workspace, commands, args) {
  const { home, playing } = makeProject(t, workspace);
  await startBridge(t, { home }).call("delegate_task", playing(commands.map(asking), { waitMs: 120_000, ...args }));
  const allowed = rulings(home);
  assert.equal(allowed.length, commands.length);
  return commands.filter((_command, at) => allowed[at]);
}

test("a worker that is to fix a failing test runs it before and after, once that is allowed", SH, async (t) => {
  const { repo, home, playing } = makeProject(t, { allow: ["sh test.sh"] });
  repo.write("test.sh", `grep -c fixed base.txt >> ${repo.beside("results")}`);
  const steps = ["sh test.sh", { write: "base.txt", content: "fixed\n" }, "sh test.sh"];

  const run = await startBridge(t, { home }).call("delegate_task", playing(steps));

  assert.deepEqual([run.status, run.denials], ["succeeded", undefined]);
  assert.equal(fs.readFileSync(repo.beside("results"), "utf8"), "0\n1\n");
});

test("an entry matches exactly, and one that ends in a star also matches further plain words", async (t) => {
  const allowed = ["npm test", "npx vitest", "npx vitest run src/ü.test.ts --retry=2 @app/web", "make a && make b"];
  const denied = ["npm test x", "npm test $(touch x)", "npm test; touch x", "npx vitestx", "npx vitest $(touch x)"];
  const more = ["npx vitest run; touch x", "npx vitest > x", "npx vitest\ntouch x", "X=1 npm test", "make a", "ls"];

  const allow = ["npm test", "npx vitest *", "make a && make b", "*"];
  assert.deepEqual(await allowedOf(t, { allow }, [...denied, ...allowed, ...more]), allowed);
});

const SYNTAX = {
  sh: "; & && || | |& < > >> << <( >( 2>&1 $( ` $x \x24{x} $(( \n \r \\\n ( ) { } ~ * ? [a] ! # ' \" \\ \t \0",
  cmd: "& && || | < > >> %x% %1 !x! ^ ( ) \r\n \x1a , \xa0",
  PowerShell: "; | && $x $( @( @{ @x ` & *> > --% ( { \u2018 \u201c \u2013 \x85 \u2028 \uff1b \uff06",
};

for (const [shell, list] of Object.entries(SYNTAX)) {
  test(`no command with an operator, redirection or substitution of ${shell} matches an entry that lacks it`, async (t) => {
    const { below, pick } = seeded(Object.keys(SYNTAX).indexOf(shell));
    const [stems, syntax] = [["echo a", "echo b && echo c"], list.split(" ")];
    const words = () => Array.from({ length: below(4) }, () => pick(["x", "-v", "--n=1", "a/b.js", "c:d", "@s/p"]));
    const plain = Array.from({ length: 60 }, () => [pick(stems), ...words()].join(" "));
    const spoilt = Array.from({ length: 10 * syntax.length }, (_none, count) => {
      const [command, operator] = [pick(plain), syntax[count % syntax.length]];
      // Within a word, PowerShell reads an @ as any other character.
      const inserted =
        (operator[0] === "@" ? " " : pick(["", " "])) + operator + (operator[0] === "@" ? " " : pick(["", " "]));
      const at = pick([command.length, below(command.length)]);
      return command.slice(0, at) + inserted + command.slice(at);
    });

    const allow = [...stems.map((stem) => `${stem} *`), "echo"];
    assert.deepEqual(await allowedOf(t, { allow }, [...spoilt, ...plain]), plain);
  });
}

test("whatever a star admits, sh passes on as those very words", SH, async (t) => {
  const { below, pick } = seeded(7);
  const characters = [...Array.from({ length: 127 }, (_none, code) => String.fromCharCode(code + 1)), ..."aé語  "];
  const tail = () => Array.from({ length: 1 + below(3) }, () => pick(characters)).join("");
  const commands = Array.from({ length: 500 }, () => `show ${tail()}`);

  const allowed = await allowedOf(t, { allow: ["show *"] }, commands);

  const script = ['show() { echo "$#:$*"; }', ...allowed].join("\n");
  const expected = allowed.map((command) => command.split(" ").slice(1).filter(Boolean));
  assert.ok(allowed.length > 100);
  assert.equal(
    execFileSync("sh", ["-c", script], { encoding: "utf8" }),
    expected.map((words) => `${words.length}:${words.join(" ")}\n`).join(""),
  );
});

test("the run's check is allowed exactly, and only when the run has it", async (t) => {
  const commands = ["echo *", "echo x"];

  assert.deepEqual(await allowedOf(t, { check: "echo *" }, commands, { check: true }), ["echo *"]);
  assert.deepEqual(await allowedOf(t, { check: "echo *" }, commands), []);
});

test("with nobody to ask the worker is denied and goes on, and the line that is given allows it", SH, async (t) => {
  const { repo, home, playing } = makeProject(t);
  const bridge = startBridge(t, { home });

  const run = await bridge.call("delegate_task", playing(["touch ran", "touch ran", { write: "new.txt" }]));

  assert.deepEqual([run.status, repo.has("ran"), run.denials.length], ["succeeded", false, 1]);
  assert.match(run.denials[0], /^touch ran \(there is nobody to ask\)/);
  assert.ok(run.denials[0].includes(join(home.state, "backends.json")));
  assert.match(await bridge.read(run.runId, "actions"), /denied\s+touch ran/);
  home.configure({ backends: { agent: AGENT }, ...JSON.parse(/\{.*\}$/.exec(run.denials[0])[0]) });
  assert.equal((await bridge.call("delegate_task", playing(["touch ran"]))).status, "succeeded");
});

test("the line that is given for a command that ends in a star allows that command alone", async (t) => {
  const { home, playing, alwaysFile } = makeProject(t);
  const bridge = startBridge(t, { home });

  const run = await bridge.call("delegate_task", playing([asking("ls *")]));
  fs.writeFileSync(alwaysFile, /\{.*\}$/.exec(run.denials[0])[0]);
  await bridge.call("delegate_task", playing([asking("ls *"), asking("ls x")]));

  assertFailure(run, "denied", alwaysFile);
  assert.deepEqual(rulings(home), [false, true, false]);
});

test("a read-only run never asks, and runs not even what is allowed", async (t) => {
  const { home, playing } = makeProject(t, { allow: ["npm test"] });
  const bridge = startAskingHost(t, { home });

  const run = await bridge.call("delegate_task", playing([asking("npm test"), asking("ls")], { mode: "read-only" }));
  const checked = playing([], { mode: "read-only", isolate: true, checkCommand: "ls" });

  assert.deepEqual([run.status, run.denials.length, rulings(home)], ["succeeded", 2, [false, false]]);
  assertFailure(await bridge.call("delegate_task", checked), "denied", "read-only");
  assert.deepEqual(bridge.questions(), []);
});

test("a proposed check that nobody can allow is refused before anything starts", async (t) => {
  const { repo, home } = makeProject(t, { allow: ["npm test *"] });
  const bridge = startBridge(t, { home });

  const result = await bridge.delegate(repo, [{ write: "new.txt" }], { checkCommand: "npm test; ls", waitMs: 0 });

  assertFailure(result, "denied", '"allow":["npm test; ls"]');
  assert.deepEqual([repo.has("new.txt"), storedRuns(home)], [false, []]);
  assertFailure(await bridge.delegate(repo, [], { checkCommand: "npm test", check: false }), "invalid_argument");
});

test("a proposed check that is allowed, or is the configured one, runs and takes repairs", SH, async (t) => {
  const { repo, home } = makeProject(t, { allow: ["test -f *"], check: "true" });
  const bridge = startBridge(t, { home });

  const run = await bridge.delegate(repo, [{ onRepair: [{ write: "a" }] }], { checkCommand: "test -f a", repairs: 1 });
  const configured = await bridge.delegate(repo, [], { checkCommand: "true", allowDirty: true });

  assert.deepEqual([run.status, run.check.command, run.check.rounds], ["succeeded", "test -f a", 2]);
  assert.equal(configured.check.passed, true);
});

test("a check that the person allowed once may be run by the worker, and a follow-up keeps it", SH, async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startAskingHost(t, { home });

  const call = bridge.call("delegate_task", playing(["touch a"], { checkCommand: "touch a" }));
  (await bridge.question()).answer("once");
  const next = await bridge.call("delegate_task", { continueRunId: (await call).runId, task: "Go on." });

  assert.deepEqual([rulings(home), next.check.command, next.check.passed], [[true], "touch a", true]);
  assert.equal(bridge.questions().length, 1);
});

test("a check that the person denies starts no worker, and a follow-up does not smuggle it in", SH, async (t) => {
  const { repo, home } = makeProject(t);
  const bridge = startAskingHost(t, { home });
  const first = await bridge.delegate(repo, [], { check: false });
  const task = JSON.stringify([{ write: "new.txt" }]);

  const call = bridge.call("delegate_task", { continueRunId: first.runId, task, checkCommand: "touch ran" });
  (await bridge.question()).answer("deny");
  const denied = await call;
  const again = await startBridge(t, { home }).call("delegate_task", { continueRunId: denied.runId, task });

  assertFailure(denied, "denied", "the user said no");
  assertFailure(again, "denied", "touch ran");
  assert.deepEqual([repo.has("new.txt"), repo.has("ran")], [false, false]);
});

test("a check that is typed on the terminal needs no leave, detached or not", SH, async (t) => {
  const { repo, home } = makeProject(t);
  const run = (...flags) =>
    terminal(t, ["run", "sh", "touch a", "--check-command", "test -f a", "--json", ...flags], { home, cwd: repo.path });

  const detached = JSON.parse((await run("--isolate", "--detach")).stdout);

  assert.equal((await startBridge(t, { home }).wait(detached.runId)).check.passed, true);
  assert.equal(JSON.parse((await run()).stdout).check.passed, true);
});

test("a proposed check runs in the folder that its question names", SH, async (t) => {
  const { repo, home, playing } = makeProject(t);
  repo.write("app/here.txt", "");
  const [bridge, workspacePath] = [startAskingHost(t, { home }), join(repo.path, "app")];
  const args = { workspacePath, checkCommand: "test -f here.txt", isolate: true };
  const running = bridge.call("delegate_task", playing([{ write: "a.txt" }], args));

  const question = await bridge.question();
  question.answer("once");

  assert.ok(question.message.includes(`a copy of ${workspacePath}.`), question.message);
  assert.equal((await running).check.passed, true);
});

test("in a copy, the check and the allowed commands are those that name the copy", SH, async (t) => {
  const { repo, home, playing } = makeProject(t);
  const [check, listed, other] = ["check", "listed", "other"].map((name) => `touch ${repo.path}/${name}`);
  home.configure({ backends: { agent: AGENT }, workspaces: { [repo.path]: { check, allow: [listed] } } });

  const run = await startBridge(t, { home }).call(
    "delegate_task",
    playing([check, listed, other], { isolate: true, check: true }),
  );

  assert.deepEqual([rulings(home), repo.git("status", "--short")], [[true, true, false], ""]);
  assert.ok(run.denials[0].includes(`"allow":["${other}"]`), run.denials[0]);
});
