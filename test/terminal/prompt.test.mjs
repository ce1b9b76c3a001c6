// The question on a terminal, which tmux provides.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { ENTRY, terminal } from "../support/bridge.mjs";
import { makeProject, rulings, startAskingHost } from "../support/person.mjs";
import { cleanEnvironment } from "../support/repo.mjs";
import { NEEDS_TMUX, openTerminal } from "../support/tmux.mjs";

const promptFor = (command) => RegExp(`  ${command}\\s+"always"[^\\n]*\\n(.*\\? .*\\n)*.*\\[a\\]lways\\?$`);

function withTerminal(t) {
  const project = makeProject(t);
  const open = (...words) =>
    openTerminal(t, words, { cwd: project.repo.path, env: cleanEnvironment(project.home.path) });
  return { ...project, open, bridge: (...words) => open(process.execPath, ENTRY, ...words) };
}

test("run asks on the terminal: Enter denies, and what was typed too early answers nothing", NEEDS_TMUX, async (t) => {
  const { repo, home, playing, bridge } = withTerminal(t);
  const steps = [{ until: repo.beside("go") }, "touch a", "touch b", "touch b", "touch c"];
  const window = bridge("run", "agent", playing(steps).task);

  window.press("always", "Enter", "a");
  await window.shows(/^always\na/m);
  fs.writeFileSync(repo.beside("go"), "");
  for (const [command, ...keys] of [
    ["a", "Enter"],
    ["b", "what?", "Enter", "a", "Enter"],
    ["c", "once", "Enter"],
  ]) {
    await window.shows(promptFor(`touch ${command}`));
    window.press(...keys);
  }

  assert.match(await window.shows(/\[exit 0\]/), /Denied: touch a \(the user said no\)/);
  assert.deepEqual(rulings(home), [false, true, true, true]);
});

test("a task from a pipe leaves the keyboard to answer, and Ctrl-C cancels", NEEDS_TMUX, async (t) => {
  const { repo, playing, open } = withTerminal(t);
  const script = 'trap : INT; echo "$1" | "$2" "$3" run agent -';
  const window = open("sh", "-c", script, "sh", playing(["touch a", "touch b"]).task, process.execPath, ENTRY);

  await window.shows(promptFor("touch a"));
  window.press("y", "Enter");
  await window.shows(promptFor("touch b"));
  window.press("C-c");

  await window.shows(/cancelled/);
  assert.deepEqual([repo.has("a"), repo.has("b")], [true, false]);
});

test("watch answers for a host that has nobody, and yields to a host that answers first", NEEDS_TMUX, async (t) => {
  const { repo, home, playing, bridge } = withTerminal(t);
  const host = startAskingHost(t, { home });
  const call = host.call("delegate_task", playing(["touch a", "touch b"]));
  const first = await host.question();
  const window = bridge("watch");

  await window.shows(promptFor("touch a"));
  first.reply({ action: "cancel" });
  await host.request("ping");
  window.press("o", "Enter");
  await window.shows(promptFor("touch b"));
  (await host.question()).answer("deny");

  assert.match(await window.shows(/\[exit 0\]/), /no longer asked/);
  assert.deepEqual([(await call).status, repo.has("a"), repo.has("b")], ["succeeded", true, false]);
});

test("a question that a host left to watch is denied once that has gone", NEEDS_TMUX, async (t) => {
  const { home, playing, bridge } = withTerminal(t);
  const host = startAskingHost(t, { home });
  const call = host.call("delegate_task", playing(["touch a"]));
  const question = await host.question();
  const window = bridge("watch");
  await window.shows(promptFor("touch a"));
  question.reply({ action: "cancel" });
  await host.request("ping");

  window.press("C-c");

  assert.equal((await call).code, "denied");
});

test("a background job has nobody to ask, and is not stopped for reading the keyboard", NEEDS_TMUX, async (t) => {
  const { playing, open } = withTerminal(t);

  const window = open(
    "sh",
    "-mc",
    '"$@" & wait',
    "sh",
    process.execPath,
    ENTRY,
    "run",
    "agent",
    playing(["touch a"]).task,
  );

  assert.match(await window.shows(/\[exit \d+\]/), /nobody to ask/);
});

test("a pipe cannot answer", async (t) => {
  const { repo, home, playing } = makeProject(t);

  const args = ["run", "agent", playing(["touch a"]).task];
  const { status, stdout } = await terminal(t, args, { home, cwd: repo.path, input: "always\n" });

  assert.deepEqual([status, repo.has("a")], [1, false]);
  assert.match(stdout, /nobody to ask/);
});
