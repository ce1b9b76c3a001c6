// Starts a server with the scripted ACP agent, and stands a script in for a bundled CLI.
import * as fs from "node:fs";
import { join } from "node:path";
import { AGENT, startBridge } from "./bridge.mjs";
import { pathWith, writeScript } from "./checks.mjs";
import { makeFolder, makeRepo } from "./repo.mjs";

export const changedPaths = (run) => run.changes.files.map((file) => file.path);

/** `entry` is laid over the agent's, `allow` is the checkout's list, and the rest are options of `startBridge`. */
export function startAgent(t, { entry, allow = [], mcpServers = {}, ...options } = {}) {
  const repo = makeRepo(t);
  const config = { backends: { agent: { ...AGENT, ...entry } }, workspaces: { [repo.path]: { allow } }, mcpServers };
  const bridge = startBridge(t, { config, ...options });
  const play = (steps, args) => bridge.delegate(repo, steps, { backend: "agent", allowDirty: true, ...args });
  /** The messages that the agent received. */
  const heard = () =>
    fs
      .readFileSync(join(bridge.home.path, "agent-heard.ndjson"), "utf8")
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line));
  return {
    repo,
    bridge,
    play,
    heard,
    paramsOf: (method) =>
      heard()
        .filter((each) => each.method === method)
        .map((each) => each.params),
  };
}

/**
 * Puts a Node program on PATH as `name`. `source` has `emit(event)`, `next()` for the next line of input as JSON, and
 * `fs`. `seen()` gives the arguments and environment of its latest start.
 */
export function standIn(t, name, source) {
  const folder = makeFolder(t);
  const [program, seen] = [join(folder, "program.mjs"), join(folder, "seen.json")];
  fs.writeFileSync(
    program,
    `import fs from "node:fs";
    import { createInterface } from "node:readline";
    fs.writeFileSync(${JSON.stringify(seen)}, JSON.stringify({ args: process.argv.slice(2), env: process.env }));
    const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
    const next = async () => JSON.parse((await lines.next()).value ?? "null");
    const emit = (event) => console.log(JSON.stringify(event));
    ${source}`,
  );
  writeScript(join(folder, name), `exec "${process.execPath}" "${program}" "$@"`);
  return { env: pathWith(folder), seen: () => JSON.parse(fs.readFileSync(seen, "utf8")) };
}
