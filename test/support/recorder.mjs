// A worker that saves how it was started in the file that its first argument names.
import { writeFileSync } from "node:fs";
import { buffer } from "node:stream/consumers";

const [file, ...args] = process.argv.slice(2);
const stdin = (await buffer(process.stdin)).toString();
writeFileSync(file, JSON.stringify({ args, stdin, cwd: process.cwd(), env: process.env }));
console.log(JSON.stringify({ type: "session", id: "recorded-session" }));
