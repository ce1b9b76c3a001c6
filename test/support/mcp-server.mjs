// An MCP server with one tool, `ping`, whose reply holds the secret that the server was given.
// Run as a program it serves stdio, takes its secret from PHRASE, and adds a line for each call to the file it is given.
import * as fs from "node:fs";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

export const MCP_SERVER = fileURLToPath(import.meta.url);

/** The response to a message, if it needs one. `onCall` gives the text of the tool's reply. */
export function respond({ id, method, params }, onCall) {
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

if (process.argv[1] === MCP_SERVER) {
  const onCall = () => {
    fs.appendFileSync(process.argv[2], `${process.env.PHRASE}\n`);
    return `pong ${process.env.PHRASE}`;
  };
  for await (const line of createInterface({ input: process.stdin })) {
    const response = respond(JSON.parse(line), onCall);
    if (response) console.log(JSON.stringify(response));
  }
}
