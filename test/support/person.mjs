// A person behind a host that can ask, and the scripted agent that gives them cause.
import * as fs from "node:fs";
import { join } from "node:path";
import { AGENT, eventually, makeHome, startBridge } from "./bridge.mjs";
import { makeRepo } from "./repo.mjs";

export const FORMS = { elicitation: { form: {}, url: {} } };
export const accept = (decision) => ({ action: "accept", content: { decision } });

/** A repository with the entry `workspace`, and a home that has the backend `agent`. */
export function makeProject(t, workspace) {
  const repo = makeRepo(t);
  const home = makeHome(t, { backends: { agent: AGENT }, workspaces: workspace ? { [repo.path]: workspace } : {} });
  /** The arguments of a `delegate_task` in which the agent plays `steps`. A text is a command that it asks to run. */
  const playing = (steps, args) => {
    const task = JSON.stringify(steps.map((step) => (typeof step === "string" ? { run: step } : step)));
    return { backend: "agent", task, workspacePath: repo.path, allowDirty: true, ...args };
  };
  return { repo, home, playing, alwaysFile: join(home.state, "always.jsonl") };
}

/** A server whose legacy host shows forms. `question()` gives the next one, with `reply` and `answer`. */
export function startAskingHost(t, options, capabilities = FORMS) {
  const bridge = startBridge(t, { ...options, initialize: false });
  bridge.request("initialize", { protocolVersion: "2025-11-25", capabilities }, "init");
  let taken = 0;
  bridge.questions = () => bridge.messages.filter(({ method }) => method === "elicitation/create");
  bridge.question = async () => {
    const at = taken++;
    const { id, params } = await eventually(() => bridge.questions()[at]);
    const reply = (result) => bridge.send({ id, result });
    return { id, ...params, reply, answer: (decision) => reply(accept(decision)) };
  };
  return bridge;
}

/** Whether each of the agent's requests for leave was allowed, in order. */
export function rulings(home) {
  const heard = fs.readFileSync(join(home.path, "agent-heard.ndjson"), "utf8").trim().split("\n");
  const outcomes = heard.flatMap((line) => JSON.parse(line).result?.outcome ?? []);
  return outcomes.map(({ optionId }) => optionId === "allow_once");
}
