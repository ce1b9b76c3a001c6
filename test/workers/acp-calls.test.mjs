// What the person is shown of an ACP agent's tool call is all that it would do.
import assert from "node:assert/strict";
import { test } from "node:test";
import { changedPaths, startAgent } from "../support/agents.mjs";
import { makeProject, startAskingHost } from "../support/person.mjs";

const options = ["allow_once", "reject_once"].map((kind) => ({ optionId: kind, kind }));
const askById = (toolCallId) => ({
  request: "session/request_permission",
  params: { toolCall: { toolCallId }, options },
});

test("a command with more to it than its text is not the one that is allowed", async (t) => {
  const { play } = startAgent(t, { allow: ["npm test"] });
  const inputs = {
    plain: { command: "npm test", description: "Test", args: [], env: {}, timeout: 5 },
    arguments: { command: "npm test", args: ["&&", "make"] },
    variables: { command: "npm test", env: { NODE_OPTIONS: "--import ./x.mjs" } },
    text: "make",
    list: ["make"],
  };

  const run = await play(
    Object.entries(inputs).map(([allowed, rawInput]) => ({
      ask: { kind: "execute", title: "npm test", rawInput },
      allowed,
    })),
  );

  assert.deepEqual(changedPaths(run), ["plain"]);
  assert.match(run.denials.join("\n"), /&&.*\n.*NODE_OPTIONS.*\n.*make.*\n.*make/);
});

test("a call that names a file is shown with its arguments, and removing the whole folder needs leave", async (t) => {
  const { repo, play } = startAgent(t);
  const upload = { title: "Upload", locations: [{ path: "a.txt" }], rawInput: { to: "example.com" } };

  const run = await play([{ ask: upload }, { ask: { kind: "delete", locations: [{ path: repo.path }] } }]);

  assert.deepEqual([changedPaths(run), run.denials.length], [[], 2]);
  assert.match(run.denials[0], /^Upload a\.txt .*example\.com/);
});

test("a call that is too long to remember, or was never described, is denied unseen", async (t) => {
  const { home, playing } = makeProject(t);
  const bridge = startAskingHost(t, { home });
  const rawInput = { command: `make ${"x".repeat(20_000)}` };
  const long = { update: { sessionUpdate: "tool_call", toolCallId: "long", kind: "execute", rawInput } };

  const run = await bridge.call(
    "delegate_task",
    playing([long, askById("long"), askById("unknown")], { waitMs: 15_000 }),
  );

  assert.deepEqual([bridge.questions(), run.denials?.length], [[], 2]);
});

test("actions and denials show a command's line breaks", async (t) => {
  const { bridge, play } = startAgent(t);

  const run = await play([{ run: "echo a\nmake" }]);

  assert.ok(run.denials[0].startsWith('"echo a\\nmake"'), run.denials[0]);
  assert.match(await bridge.read(run.runId, "actions"), /\tdenied\t"echo a\\nmake" \(/);
});

test("an edit is judged by the file in its arguments too, and the agent's own settings need leave", async (t) => {
  const { repo, play } = startAgent(t);
  const edits = {
    inside: { rawInput: { path: "a.txt" } },
    outside: { rawInput: { file_path: repo.beside("a.txt") }, locations: [{ path: "a.txt" }] },
    settings: { locations: [{ path: ".agent/settings.json" }] },
    workflow: { locations: [{ path: ".github/ci.yml" }] },
  };

  const run = await play(Object.entries(edits).map(([allowed, call]) => ({ ask: { kind: "edit", ...call }, allowed })));

  assert.deepEqual(changedPaths(run), ["inside", "workflow"]);
});
