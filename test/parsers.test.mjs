// Seeded properties of the server's own parsers. A failure names its seed.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { eventually, SCRIPTED, startBridge } from "./support/bridge.mjs";
import { assertFailure, onlyBackends } from "./support/checks.mjs";
import { seeded } from "./support/random.mjs";
import { makeRepo } from "./support/repo.mjs";

const LETTERS = [...'ab {}[]\\":,\n\r\t\u2028\uFEFFé日🙂'];
const many = (count, make) => Array.from({ length: count }, (_, index) => make(index));
const words = (random, limit) => many(random.below(limit), () => random.pick(LETTERS)).join("");

/** The bytes of `text`, cut anywhere, inside characters too. */
function chop(random, text, limit) {
  const chunks = [];
  for (let rest = Buffer.from(text); rest.length > 0; rest = rest.subarray(chunks.at(-1).length)) {
    chunks.push(rest.subarray(0, 1 + random.below(limit)));
  }
  return chunks;
}

/** A step that writes each chunk on its own. The pause only keeps the pipe from joining them. */
const dribble = (descriptor, chunks) => ({
  js: `import fs from "node:fs";
    for (const chunk of ${JSON.stringify(chunks.map((chunk) => chunk.toString("hex")))}) {
      fs.writeSync(${descriptor}, Buffer.from(chunk, "hex"));
      await new Promise((resolve) => setTimeout(resolve, 1));
    }`,
});

test("requests are framed the same however their bytes are chunked", async (t) => {
  const bridge = startBridge(t);
  await bridge.ready;

  for (let seed = 0; seed < 10; seed++) {
    const random = seeded(seed);
    const ids = many(8, (index) => `${index}${words(random, 30)}`);
    const lines = ids.map(
      (id) => JSON.stringify({ jsonrpc: "2.0", id, method: "ping" }) + random.pick(["\n", "\r\n", "\n\n"]),
    );
    bridge.messages.length = 0;

    for (const chunk of chop(random, lines.join(""), random.pick([8, 40, 400]))) {
      bridge.child.stdin.write(chunk);
      await sleep(1);
    }

    await eventually(() => bridge.messages.length >= ids.length);
    assert.deepEqual(bridge.messages.map((message) => message.id).sort(), ids, `seed ${seed}`);
  }
});

test("a worker's events and log read the same however its output is chunked", async (t) => {
  const events = [{ when: { type: "part" }, answerPart: "{text}" }];
  const bridge = startBridge(t, { config: { backends: { scripted: { ...SCRIPTED, events } } } });
  const repo = makeRepo(t);

  const check = async (seed) => {
    const random = seeded(seed);
    const parts = many(15, () => `<${words(random, 20)}>`);
    const noise = () => random.pick(["", "", "not json\n", '{"type":"part","te\n', "\n"]);
    const output = parts
      .map((text) => noise() + JSON.stringify({ type: "part", text }) + random.pick(["\n", "\r\n"]))
      .join("");

    const run = await bridge.delegate(repo, [dribble(1, chop(random, output, 12))], { mode: "read-only" });

    assert.equal(run.answer, parts.join(""), `seed ${seed}`);
    assert.ok((await bridge.read(run.runId, "stdout")).endsWith(output), `seed ${seed}`);
  };
  await Promise.all(many(4, check));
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

const VALID = {
  command: "absent-cli",
  buildArgs: ["<options>"],
  resumeArgs: ["<session>"],
  modelArgs: ["<model>"],
  effortArgs: ["<effort>"],
  versionArgs: ["-V"],
  modes: { edit: { description: "Edits.", args: ["--edit"], env: { LEVEL: "1" } } },
  env: { NAME: "value" },
  files: { policy: "text" },
  events: [{ match: { type: "^a" }, each: "items", answer: "{text}", problem: "auth", costUsd: "{cost}" }],
  cumulative: ["costUsd"],
  taskPrefix: "Task:",
  sessionPattern: "^a$",
  signIn: "Sign in.",
  label: "Label",
  notes: "Notes.",
  experimental: true,
};
const kindOf = (value) => (Array.isArray(value) ? "array" : typeof value);
/** Each `{ parent, key, name }` below `parent`; an array's elements go by the array's name. */
const places = (parent, above) =>
  Object.entries(parent).flatMap(([key, value]) => {
    const name = Array.isArray(parent) ? above : key;
    return [{ parent, key, name }, ...(typeof value === "object" ? places(value, name) : [])];
  });

test("a setting of the wrong type or with a misspelt name is always refused, by file and key", async (t) => {
  const options = onlyBackends(t, { entry: VALID });
  const file = options.env.CLI_AGENT_BRIDGE_BACKENDS;
  const bridge = startBridge(t, options);
  assert.equal((await bridge.call("list_backends")).ok, true);

  for (let seed = 0; seed < 300; seed++) {
    const random = seeded(seed);
    const config = { backends: { entry: structuredClone(VALID) } };
    const { parent, key, name } = random.pick(places(config));
    const chosenByUser = Array.isArray(parent) || ["entry", "edit", "LEVEL", "NAME", "policy", "type"].includes(key);
    if (!chosenByUser && random.chance(0.4)) {
      parent[`${key}${random.pick(["s", " ", "_"])}`] = parent[key];
    } else {
      parent[key] = random.pick(
        [0, 1.5, false, "text", [], {}].filter((value) => kindOf(value) !== kindOf(parent[key])),
      );
    }
    fs.writeFileSync(file, JSON.stringify(config));

    assertFailure({ ...(await bridge.call("list_backends")), seed }, "config", file, name);
  }
});
