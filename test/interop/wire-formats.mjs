// The four model APIs that the CLIs speak. Each format reads a request's history and tools, and replies with one move.
import { randomUUID } from "node:crypto";

/** Reported for every request. */
export const TOKENS = { input: 100, output: 20 };
const TOTAL = TOKENS.input + TOKENS.output;
const newId = (prefix) => `${prefix}_${randomUUID().slice(0, 8)}`;

export function sendJson(response, status, value) {
  response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(value));
}

function sendEvents(response, events, ending = "") {
  response.writeHead(200, { "content-type": "text/event-stream" });
  for (const event of events) {
    if (event.type) response.write(`event: ${event.type}\n`);
    response.write(`data: ${JSON.stringify(event)}\n\n`);
  }
  response.end(ending);
}

const anthropic = {
  path: /\/messages$/,
  read: ({ messages, tools = [] }) => ({
    history: messages,
    tools: tools.map((tool) => ({ name: tool.name, schema: tool.input_schema })),
  }),
  isToolResult: ({ content }) => Array.isArray(content) && content.some((block) => block.type === "tool_result"),
  reply(response, { tool, args, text }, { model, stream }) {
    const block = tool
      ? { type: "tool_use", id: newId("toolu"), name: tool.name, input: args }
      : { type: "text", text };
    const stop_reason = tool ? "tool_use" : "end_turn";
    const usage = { input_tokens: TOKENS.input, output_tokens: TOKENS.output };
    const message = { id: newId("msg"), type: "message", role: "assistant", model, stop_sequence: null, usage };
    if (!stream) return sendJson(response, 200, { ...message, content: [block], stop_reason });
    const delta = tool
      ? { type: "input_json_delta", partial_json: JSON.stringify(args) }
      : { type: "text_delta", text };
    sendEvents(response, [
      { type: "message_start", message: { ...message, content: [], stop_reason: null } },
      { type: "content_block_start", index: 0, content_block: { ...block, ...(tool ? { input: {} } : { text: "" }) } },
      { type: "content_block_delta", index: 0, delta },
      { type: "content_block_stop", index: 0 },
      { type: "message_delta", delta: { stop_reason, stop_sequence: null }, usage: { output_tokens: TOKENS.output } },
      { type: "message_stop" },
    ]);
  },
};

function flattenTools(tools, namespace) {
  return tools.flatMap((tool) =>
    tool.type === "namespace"
      ? flattenTools(tool.tools, tool.name)
      : { name: tool.name ?? tool.type, namespace, schema: tool.parameters, freeform: tool.type === "custom" },
  );
}

function responseItem({ tool, args, text }) {
  if (!tool) return { type: "message", role: "assistant", content: [{ type: "output_text", text, annotations: [] }] };
  const call = { call_id: newId("call"), name: tool.name, namespace: tool.namespace };
  if (tool.freeform) return { type: "custom_tool_call", ...call, input: args };
  return { type: "function_call", ...call, arguments: JSON.stringify(args) };
}

const openAiResponses = {
  path: /\/responses$/,
  read: ({ input, tools = [] }) => ({
    history: input,
    tools: flattenTools([...tools, ...input.flatMap((item) => item.tools ?? [])]),
  }),
  isToolResult: ({ type = "" }) => type.endsWith("_call_output"),
  reply(response, move, { model }) {
    const item = { id: newId("item"), status: "completed", ...responseItem(move) };
    const usage = { input_tokens: TOKENS.input, output_tokens: TOKENS.output, total_tokens: TOTAL };
    const head = { id: newId("resp"), object: "response", created_at: 0, model };
    sendEvents(response, [
      { type: "response.created", response: { ...head, status: "in_progress", output: [] } },
      { type: "response.output_item.done", output_index: 0, item },
      { type: "response.completed", response: { ...head, status: "completed", output: [item], usage } },
    ]);
  },
};

const openAiChat = {
  path: /\/chat\/completions$/,
  read: ({ messages, tools = [] }) => ({
    history: messages,
    tools: tools.map((tool) => ({ name: tool.function?.name ?? tool.type, schema: tool.function?.parameters })),
  }),
  isToolResult: ({ role }) => role === "tool",
  reply(response, { tool, args, text = null }, { model, stream }) {
    const message = { role: "assistant", content: text };
    if (tool) {
      const call = { name: tool.name, arguments: JSON.stringify(args) };
      message.tool_calls = [{ index: 0, id: newId("call"), type: "function", function: call }];
    }
    const finish_reason = tool ? "tool_calls" : "stop";
    const usage = { prompt_tokens: TOKENS.input, completion_tokens: TOKENS.output, total_tokens: TOTAL };
    const head = { id: newId("chat"), created: 0, model, object: `chat.completion${stream ? ".chunk" : ""}` };
    if (!stream) return sendJson(response, 200, { ...head, choices: [{ index: 0, message, finish_reason }], usage });
    const chunks = [
      { ...head, choices: [{ index: 0, delta: message, finish_reason: null }] },
      { ...head, choices: [{ index: 0, delta: {}, finish_reason }], usage },
    ];
    sendEvents(response, chunks, "data: [DONE]\n\n");
  },
};

const gemini = {
  path: /generateContent$/i,
  read: ({ contents, tools = [] }) => ({
    history: contents,
    tools: tools
      .flatMap((group) => group.functionDeclarations ?? [])
      .map((tool) => ({ name: tool.name, schema: tool.parametersJsonSchema ?? tool.parameters })),
  }),
  isToolResult: ({ parts = [] }) => parts.some((part) => part.functionResponse),
  reply(response, { tool, args, text }, _body, path) {
    const part = tool ? { functionCall: { name: tool.name, args } } : { text };
    const reply = {
      candidates: [{ index: 0, content: { role: "model", parts: [part] }, finishReason: "STOP" }],
      usageMetadata: { promptTokenCount: TOKENS.input, candidatesTokenCount: TOKENS.output, totalTokenCount: TOTAL },
    };
    return path.includes(":stream") ? sendEvents(response, [reply]) : sendJson(response, 200, reply);
  },
};

export const FORMATS = [anthropic, openAiResponses, openAiChat, gemini];
