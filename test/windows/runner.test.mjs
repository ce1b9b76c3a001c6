// ps1-runner.ps1 on its own, driven as the server drives it.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { eventually, isAlive, ROOT } from "../support/bridge.mjs";
import { defer } from "../support/repo.mjs";

const POWERSHELL = join(process.env.SystemRoot, "System32", "WindowsPowerShell", "v1.0", "powershell.exe");
const RUNNER = join(ROOT, "ps1-runner.ps1");

// On its first input, starts a detached child and prints the child's id.
const LAUNCHER = `process.stdin.once("data", () => {
  const options = { detached: true, stdio: "ignore" };
  console.log(child_process.spawn(process.execPath, ["-e", "setTimeout(() => {}, 120000)"], options).pid);
})`;

function start(t, command, args) {
  const child = spawn(command, args, { windowsHide: true });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  defer(t, () => {
    child.kill();
    for (const pipe of child.stdio) pipe.destroy(); // Under Wine, a service that PowerShell starts inherits them.
  });
  return { child, exited: once(child, "exit"), nextLine: async () => (await lines.next()).value };
}

const startPowerShell = (t, ...args) =>
  start(t, POWERSHELL, ["-NoProfile", "-NonInteractive", "-ExecutionPolicy", "Bypass", ...args]);

async function startJob(t) {
  const launcher = start(t, process.execPath, ["-e", LAUNCHER]);
  const runner = startPowerShell(t, "-File", RUNNER, String(launcher.child.pid));
  assert.equal(await runner.nextLine(), "ready");
  const startStray = async () => {
    launcher.child.stdin.write("go");
    return Number(await launcher.nextLine());
  };
  return { launcher, runner, startStray };
}

test("the launcher and its console host are ended but not counted", async (t) => {
  const { launcher, runner } = await startJob(t);

  runner.child.stdin.end();

  assert.equal(await runner.nextLine(), "empty 0");
  assert.equal(isAlive(launcher.child.pid), false);
  assert.deepEqual(await runner.exited, [0, null]);
});

test("a detached stray is ended and counted", async (t) => {
  const { runner, startStray } = await startJob(t);
  const stray = await startStray();

  runner.child.stdin.end();

  assert.equal(await runner.nextLine(), "empty 1");
  assert.equal(isAlive(stray), false);
});

test("the job dies with a killed runner", async (t) => {
  const { runner, startStray } = await startJob(t);
  const stray = await startStray();
  assert.ok(isAlive(stray));

  runner.child.kill();

  await eventually(() => !isAlive(stray));
});

test("a launcher that is gone is an error", async (t) => {
  const runner = startPowerShell(t, "-File", RUNNER, "99999996");

  assert.match(await runner.nextLine(), /^error .*99999996/);
  assert.deepEqual(await runner.exited, [125, null]);
});

test("a process younger than the runner is not taken for the launcher", async (t) => {
  const runner = startPowerShell(t, "-Command", `'started'; & '${RUNNER}' ([Console]::In.ReadLine())`);
  assert.equal(await runner.nextLine(), "started");
  const bystander = start(t, process.execPath, ["-e", LAUNCHER]);

  runner.child.stdin.end(`${bystander.child.pid}\n`);

  assert.match(await runner.nextLine(), /^error .*the launcher is gone/);
  await runner.exited;
  assert.ok(isAlive(bystander.child.pid));
});

test("Constrained Language Mode is a readable error", async (t) => {
  const constrain = "$ExecutionContext.SessionState.LanguageMode = 'ConstrainedLanguage'";
  const runner = startPowerShell(t, "-Command", `${constrain}; & '${RUNNER}' 99999996`);

  assert.match(await runner.nextLine(), /^error .*language mode/i);
});
