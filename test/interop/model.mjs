// A scripted model API on loopback: no real model is involved.
// A script is a list of turns, and a turn a list of steps, one tool call each, followed by the final answer:
//   { write: path }          through the CLI's own file tool
//   { shell: command }       through its own shell tool
//   { tool: RegExp, args }   the first tool offered whose name matches
// A step is skipped if its tool is not offered, or if it has `after: text` and the model was not told that text.
// The position comes from the request's own history, so only a session that really resumed reaches its second turn.
// A subagent whose prompt is SUBTASK plays the steps in `subagent`.
import { once } from "node:events";
import { createServer } from "node:http";
import { resolve } from "node:path";
import { text } from "node:stream/consumers";
import { defer } from "../support/repo.mjs";
import { FORMATS, sendJson } from "./wire-formats.mjs";

export const ANSWER = "The script has ended.";
export const SUBTASK = "Play the subagent's part.";
export const CONTENT = "from the scripted model\n";

/** Keeps the arguments that the tool's schema knows. */
function fit(tool, candidates) {
  const args = Object.entries(candidates).filter(([name]) => name in (tool.schema?.properties ?? {}));
  return { tool, args: Object.fromEntries(args) };
}

/** Codex offers one freeform `exec` tool, and its real tools are called from JavaScript inside that. */
function throughExec(tools, pattern, args) {
  const tool = tools.find(({ name, freeform }) => name === "exec" && freeform);
  const name = `ALL_TOOLS.find(({ name }) => ${pattern}.test(name)).name`;
  return tool && { tool, args: `text(await tools[${name}](${JSON.stringify(args)}))` };
}

function callFor(step, tools, folder) {
  const find = (pattern) => tools.find(({ name }) => pattern.test(name));
  if (step.tool) {
    const tool = find(step.tool);
    return tool ? { tool, args: step.args ?? {} } : throughExec(tools, step.tool, step.args ?? {});
  }
  if (step.shell) {
    const tool = find(/^(bash|exec_command|run_shell_command)$/i);
    if (!tool) return throughExec(tools, /^exec_command$/, { cmd: step.shell });
    return fit(tool, { command: step.shell, cmd: step.shell, description: "A scripted command" });
  }
  const tool = find(/^(write|write_file|create)$/i);
  const path = folder ? resolve(folder, step.write) : step.write;
  if (tool) return fit(tool, { path, file_path: path, filePath: path, content: CONTENT, file_text: CONTENT });
  return throughExec(
    tools,
    /^apply_patch$/,
    `*** Begin Patch\n*** Add File: ${step.write}\n+${CONTENT}*** End Patch\n`,
  );
}

/** Gives `{ text }` or `{ tool, args }`. */
function nextMove(model, { history, tools }, isToolResult) {
  if (tools.length === 0) return { text: "A side request, such as for a title." };
  const isAnswer = (message) => /^(assistant|model)$/.test(message.role) && JSON.stringify(message).includes(ANSWER);
  const heard = (words, messages = history) => JSON.stringify(messages).includes(words);
  const isSubagent = heard(SUBTASK, history.filter(({ role }) => role === "user").slice(0, 1));
  const script = isSubagent ? model.subagent : model.turns[history.filter(isAnswer).length];
  const steps = (script ?? []).filter(({ after = "" }) => heard(after));
  const done = history.slice(history.findLastIndex(isAnswer) + 1).filter(isToolResult).length;
  const calls = steps.map((step) => callFor(step, tools, model.folder)).filter(Boolean);
  return calls[done] ?? { text: ANSWER };
}

async function answer(model, request, response) {
  const path = request.url.split("?")[0];
  const sent = await text(request);
  const format = request.method === "POST" && FORMATS.find((candidate) => candidate.path.test(path));
  if (!format) return sendJson(response, 404, { error: { message: "no such route" } });
  const body = JSON.parse(sent);
  const conversation = format.read(body);
  model.requests.push({ path, body, ...conversation });
  if (model.unauthorized) {
    const error = { type: "authentication_error", status: "UNAUTHENTICATED", code: 401, message: "the key is wrong" };
    return sendJson(response, 401, { type: "error", error });
  }
  if (conversation.tools.length > 0 && model.refusals?.length > 0) {
    const { status, error } = model.refusals.shift();
    return sendJson(response, status, { type: "error", error });
  }
  format.reply(response, nextMove(model, conversation, format.isToolResult), body, path);
}

/**
 * `script` is `{ turns?, subagent?, folder?, unauthorized?, refusals? }`. Paths to write are made absolute when `folder`
 * is given. `refusals` is a list of `{ status, error }`, with which the first requests are answered.
 */
export async function startModel(t, script) {
  const model = { turns: [], ...script, requests: [] };
  const server = createServer((request, response) => answer(model, request, response).catch(() => response.destroy()));
  await once(server.listen(0, "127.0.0.1"), "listening");
  defer(t, () => server.close().closeAllConnections());
  model.url = `http://127.0.0.1:${server.address().port}`;
  return model;
}
