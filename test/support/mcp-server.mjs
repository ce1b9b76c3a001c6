// An MCP server with one tool, `ping`, whose reply holds the secret that the server was given.
// Run as a program it serves stdio, takes its secret from PING_TOKEN, and adds a line for each call to the file it is given.
import { once } from "node:events";
import * as fs from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { defer } from "./repo.mjs";

export const MCP_SERVER = fileURLToPath(import.meta.url);

/** The response to a message, if it needs one. `onCall` gives the text of the tool's reply. */
function respond({ id, method, params }, onCall) {
  const results = {
    initialize: () => ({
      protocolVersion: params.protocolVersion,
      capabilities: { tools: {} },
      serverInfo: { name: "ping", version: "1" },
    }),
    "tools/list": () => ({
      tools: [{ name: "ping", description: "Replies.", inputSchema: { type: "object", properties: {} } }],
    }),
    "tools/call": () => ({ content: [{ type: "text", text: onCall() }] }),
  };
  const outcome = results[method] ? { result: results[method]() } : { error: { code: -32601, message: "Unknown" } };
  return id === undefined ? undefined : { jsonrpc: "2.0", id, ...outcome };
}

/** Serves Streamable HTTP on loopback. `calls` gains the request of each call of the tool, which is answered as events. */
export async function serveHttp(t) {
  const calls = [];
  const server = createServer(async (request, response) => {
    if (request.method !== "POST") return response.writeHead(405).end();
    const message = JSON.parse(await text(request));
    if (message.method === "tools/call") calls.push(request);
    const reply = JSON.stringify(respond(message, () => "pong"));
    if (!reply) return response.writeHead(202).end();
    const [type, body] = calls.includes(request)
      ? ["text/event-stream", `data: ${reply}\n\n`]
      : ["application/json", reply];
    response.writeHead(200, { "content-type": type, "mcp-session-id": "one" }).end(body);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  defer(t, () => {
    server.close();
    server.closeAllConnections();
  });
  return { url: `http://127.0.0.1:${server.address().port}/mcp`, calls };
}

/** The files under a folder that hold a secret. */
export const findInFiles = (folder, secret) =>
  fs
    .readdirSync(folder, { recursive: true })
    .filter((name) => fs.statSync(join(folder, name)).isFile() && fs.readFileSync(join(folder, name)).includes(secret));

if (process.argv[1] === MCP_SERVER) {
  const onCall = () => {
    fs.appendFileSync(process.argv[2], `${process.env.PING_TOKEN}\n`);
    return `pong ${process.env.PING_TOKEN}`;
  };
  for await (const line of createInterface({ input: process.stdin })) {
    const response = respond(JSON.parse(line), onCall);
    if (response) console.log(JSON.stringify(response));
  }
}
