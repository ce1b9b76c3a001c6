// A scripted worker: no model is involved. Its task, on stdin, is a JSON array of steps (see steps.mjs).
// It prints the events that the `scripted` backend in bridge.mjs maps. With `--resume ID` it continues that session.
// A task that is not a JSON array, such as a repair request, plays the steps that `{ onRepair }` left for the session.
import { randomUUID } from "node:crypto";
import * as fs from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { emit, STEPS } from "./steps.mjs";

const resume = process.argv.indexOf("--resume");
const session = resume < 0 ? randomUUID() : process.argv[resume + 1];
const repairs = join(homedir(), `repairs-${session}.json`);

const steps = {
  ...STEPS,
  answer: ({ answer, times = 1 }) => emit({ type: "answer", text: answer.repeat(times) }),
  onRepair: ({ onRepair }) => fs.writeFileSync(repairs, JSON.stringify(onRepair)),
};

const chunks = [];
for await (const chunk of process.stdin) chunks.push(chunk);
const task = Buffer.concat(chunks).toString();
await emit({ type: "session", id: session });
const script = task.startsWith("[") ? task : fs.existsSync(repairs) ? fs.readFileSync(repairs, "utf8") : "[]";
for (const step of JSON.parse(script)) await steps[Object.keys(step)[0]](step);
