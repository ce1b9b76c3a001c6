// The folder as a plugin: its manifests, and the rules of the marketplaces.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join, resolve } from "node:path";
import { test } from "node:test";
import { ROOT, startBridge } from "../support/bridge.mjs";
import { makeRecorder } from "../support/checks.mjs";
import { makeRepo } from "../support/repo.mjs";

const read = (path) => fs.readFileSync(join(ROOT, path), "utf8");
const readJson = (path) => JSON.parse(read(path));
const { name, version, description, license } = readJson("package.json");
const SERVERS = ["mcp.json", ".claude-plugin/plugin.json", ".codex-plugin/mcp.json"];

/** Every file and link of the project, without asking Git: a plugin may be a plain copy. */
function projectFiles(folder = "") {
  return fs
    .readdirSync(join(ROOT, folder), { withFileTypes: true })
    .filter((entry) => ![".git", "node_modules"].includes(entry.name) && !entry.name.endsWith(".tgz"))
    .flatMap((entry) => (entry.isDirectory() ? projectFiles(join(folder, entry.name)) : join(folder, entry.name)));
}

test("every manifest agrees with package.json", () => {
  for (const path of ["plugin.json", ".claude-plugin/plugin.json", ".codex-plugin/plugin.json"]) {
    const manifest = readJson(path);
    assert.deepEqual(manifest, { ...manifest, name, version, description, license }, path);
  }
  assert.deepEqual(readJson(".claude-plugin/marketplace.json").plugins, [{ name, source: "./", description }]);
});

test("every manifest starts dist/server.mjs", () => {
  for (const path of SERVERS) {
    const { command, args } = readJson(path).mcpServers[name];
    const files = args.map((arg) => resolve(ROOT, arg.replace(/^\$\{(CLAUDE_)?PLUGIN_ROOT\}/, ".")));
    assert.deepEqual([command, ...files], ["node", join(ROOT, "dist", "server.mjs")], path);
  }
  assert.equal(readJson(".codex-plugin/plugin.json").mcpServers, "./.codex-plugin/mcp.json");
});

test("mcp.json has no key that would make an Agent Plugins host drop the server", () => {
  assert.deepEqual(Object.keys(readJson("mcp.json").mcpServers[name]), ["type", "command", "args"]);
});

test("Codex forwards the bridge's own variables and every one that a sign-in hint names", () => {
  const hints = Object.values(readJson("backends.json").backends).map((backend) => backend.signIn);
  const own = ["CLI_AGENT_BRIDGE_HOME", "CLI_AGENT_BRIDGE_BACKENDS", "CLI_AGENT_BRIDGE_MARK"];
  const needed = [...own, ...hints.join().match(/[A-Z]+(_[A-Z]+)+/g)];
  const forwarded = readJson(".codex-plugin/mcp.json").mcpServers[name].env_vars;
  for (const variable of needed) assert.ok(forwarded.includes(variable), variable);
});

test("a worker gets Bedrock, Vertex and proxy settings from a server that has only what Codex forwards", async (t) => {
  const names =
    `CLAUDE_CODE_USE_BEDROCK AWS_PROFILE AWS_REGION AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN
    AWS_BEARER_TOKEN_BEDROCK CLAUDE_CODE_USE_VERTEX CLOUD_ML_REGION ANTHROPIC_VERTEX_PROJECT_ID ALL_PROXY`.split(/\s+/);
  const forwarded = readJson(".codex-plugin/mcp.json").mcpServers[name].env_vars;
  const env = Object.fromEntries(names.map((each) => [each, forwarded.includes(each) ? "set" : undefined]));
  const { backend, seen } = makeRecorder(t);

  await startBridge(t, { config: { backends: { backend } }, env }).delegate(makeRepo(t), [], { backend: "backend" });

  for (const variable of names) assert.equal(seen().env[variable], "set", variable);
});

test("the skill has its front matter and names every tool", async (t) => {
  const skill = read(`skills/${name}/SKILL.md`);
  const { tools } = (await startBridge(t).request("tools/list")).result;

  assert.match(skill, new RegExp(`^---\nname: ${name}\ndescription: .{1,1024}\n---\n`));
  for (const tool of tools) assert.ok(skill.includes(`\`${tool.name}\``), tool.name);
});

test("the folder meets the marketplace's rules", () => {
  const files = projectFiles();
  const unfinished = ["TO", "DO"].join("");
  for (const required of ["README.md", "LICENSE"]) assert.ok(files.includes(required), required);
  for (const path of files) {
    assert.ok(fs.lstatSync(join(ROOT, path)).isFile(), `${path} is a link`);
    assert.ok(!read(path).startsWith("\uFEFF"), `${path} has a byte-order mark`);
    assert.ok(!read(path).includes(unfinished), `${path} holds the word ${unfinished}`);
  }
});
