// A worker gets the MCP servers that the caller names and the user configured. Their secrets travel only in the
// conversation or in the environment, never in an argument or a file.

import { invalid, messageOf, refuse } from "../basics/errors.mts";
import { join, require } from "../basics/runtime.mts";
import { type Dictionary, type Env, unique } from "../basics/values.mts";
import { backendCommand } from "../process-tree/spawning.mts";
import { type Backend, type Config, learnServerSecrets, type McpServer } from "./configuration.mts";
import type { Turn } from "./invocation.mts";

const RELAY_FILE = "mcp-relay.cjs";
/**
 * For a CLI that takes servers only in its arguments: it starts this as a stdio server, and passes it one variable.
 * That describes the real server, which this starts, or reaches by Streamable HTTP.
 */
const RELAY = String.raw`
const { command, args, env, url, headers } = JSON.parse(process.env[process.argv[2]]);
const linesOf = (input) => require("node:readline").createInterface({ input, crlfDelay: Infinity });
function pass(json) {
  if (!json.trim()) return;
  const message = JSON.parse(json);
  if (message.result?.protocolVersion) headers["mcp-protocol-version"] = message.result.protocolVersion;
  console.log(JSON.stringify(message));
}
async function post(body) {
  const types = { "content-type": "application/json", accept: "application/json, text/event-stream" };
  const response = await fetch(url, { method: "POST", body, headers: { ...headers, ...types } });
  if (!response.ok) throw new Error("HTTP status " + response.status);
  if (response.headers.has("mcp-session-id")) headers["mcp-session-id"] = response.headers.get("mcp-session-id");
  if (!response.headers.get("content-type")?.includes("event-stream")) return pass(await response.text());
  const data = [];
  for await (const line of linesOf(require("node:stream").Readable.fromWeb(response.body))) {
    if (line.startsWith("data:")) data.push(line.slice(5));
    if (line === "") pass(data.splice(0).join("\n"));
  }
}
function fail(line, { message }) {
  const { id, method } = JSON.parse(line);
  if (method && id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, error: { code: -32603, message } }));
}
if (url) linesOf(process.stdin).on("line", (line) => post(line).catch((error) => fail(line, error)));
else require("node:child_process").spawn(command, args, { env: { ...process.env, ...env }, stdio: "inherit" })
  .on("exit", (status) => process.exit(status ?? 1));`;

export type NamedServer = McpServer & { name: string };
/** `told` are the servers that the conversation carries. */
type Delivery = { told: NamedServer[]; args: string[]; env: Env; files: Dictionary };

/** Refuses a name, a backend or a program that would leave the worker without a server. */
export function findServers(
  config: Config,
  backend: Backend,
  turn: Turn,
  names: string[] = [],
): Promise<NamedServer[]> {
  const { protocol, mcp = {} } = backend;
  const servers = unique(names).map((name) => {
    const known = Object.keys(config.mcpServers);
    if (!known.includes(name))
      invalid(`There is no MCP server "${name}" in ${config.file}. Configured: ${known.join(", ") || "none"}.`);
    if (!protocol && !mcp.relayArgs)
      refuse("unsupported", `${turn.backend} cannot be given MCP servers in mode ${turn.mode}.`);
    if (mcp.reserved?.includes(name))
      refuse("unsupported", `${turn.backend} keeps the name ${name} for its own tools. Rename that server.`);
    return { name, ...config.mcpServers[name] };
  });
  return Promise.all(
    servers.map((server) => (server.url ? moveCredentials(server, server.url) : locateServer(server, turn.cwd))),
  );
}

/** HTTP clients refuse a URL with a user and password, which mean this header. */
function moveCredentials({ name, headers }: NamedServer, address: string): NamedServer {
  const url = new URL(address);
  if (!url.username && !url.password) return { name, url: address, headers: { ...headers } };
  const credentials = Buffer.from(require("node:querystring").unescape(`${url.username}:${url.password}`)).toString(
    "base64",
  );
  url.username = url.password = "";
  return { name, url: url.href, headers: { Authorization: `Basic ${credentials}`, ...headers } };
}

/** The program is found here, so that the repository cannot supply it. */
async function locateServer(
  { name, command = "", args = [], env = {} }: NamedServer,
  cwd: string,
): Promise<NamedServer> {
  const found = await backendCommand(command, args, cwd, env).catch((error) =>
    refuse("config", `The MCP server ${name}: ${messageOf(error)}`),
  );
  return found.verbatim ? { name, command, args, env } : { name, command: found.file, args: found.args, env };
}

export function deliverServers({ mcp = {} }: Backend, servers: NamedServer[], folder: string): Delivery {
  const delivery: Delivery = { told: mcp.relayArgs ? [] : servers, args: [], env: {}, files: {} };
  for (const [index, server] of servers.entries()) {
    learnServerSecrets(server);
    const variable = `CLI_AGENT_BRIDGE_SERVER_${index}`;
    const relay = {
      command: JSON.stringify(process.execPath),
      args: JSON.stringify([join(folder, RELAY_FILE), variable]),
    };
    const values: Dictionary = { name: server.name, variable, ...relay };
    const fill = (text: string): string => text.replace(/<(name|variable|command|args)>/g, (_all, key) => values[key]);
    delivery.args.push(...[...(mcp.relayArgs ?? []), ...(mcp.args ?? [])].map(fill));
    if (!mcp.relayArgs) continue;
    delivery.env[variable] = JSON.stringify(server);
    delivery.files[RELAY_FILE] = RELAY;
  }
  return delivery;
}
