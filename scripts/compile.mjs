// Checks the layout, and writes dist/server.mjs: every module in order, with its comments. With --check, only compares.
import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { stripTypeScriptTypes } from "node:module";
import { basename, join } from "node:path";
import { fileURLToPath } from "node:url";
import { IMPORT, LAYERS, layerOf, readModules } from "./modules.mjs";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const TARGET = join(ROOT, "dist", "server.mjs");
const HEADER = /^#!.*\n+\/\*\*\n[\s\S]*?\n \*\/\n/;
/** A type's declaration, with its comment and the indented or closing lines that follow. */
const TYPE = /^(?:\/\*\*.*\*\/\n)?type .*\n(?:[ }>\])].*\n)*/gm;

/** Types stay as comments, since they tell a reader what the data is. */
function toSection({ path, text }) {
  const body = text
    .replace(HEADER, "")
    .replace(IMPORT, "")
    .replace(/^export /gm, "")
    .replace(TYPE, (declaration) => declaration.replace(/^(?=.)/gm, "// "));
  return `// ==== ${path} ====\n${stripTypeScriptTypes(body).trim()}\n\n`;
}

function listContents(modules) {
  const rows = LAYERS.map((layer, index) => {
    const names = modules.flatMap(({ path }) =>
      layerOf(path) === index && path !== layer ? basename(path, ".mts") : [],
    );
    const lines = names.join(", ").match(/\S.{0,92}(?= |$)/g) ?? [];
    return ` *   ${layer.padEnd(20)}${lines.join(`\n *${" ".repeat(23)}`)}`.trimEnd();
  });
  return [" * CONTENTS. Each module opens with its guarantee, and uses only earlier ones.", ...rows].join("\n");
}

function bundle(modules) {
  const [header] = HEADER.exec(modules.at(-1).text);
  const whole = header.replace(/^ \* CONTENTS.*/m, listContents(modules)) + modules.map(toSection).join("");
  const biome = join(ROOT, "node_modules", "@biomejs", "biome", "bin", "biome");
  const options = { cwd: ROOT, input: whole, encoding: "utf8" };
  return execFileSync(process.execPath, [biome, "format", "--stdin-file-path=server.mjs"], options);
}

const { modules, faults } = readModules(ROOT);
if (faults.length === 0) {
  const compiled = bundle(modules);
  if (!process.argv.includes("--check")) writeFileSync(TARGET, compiled, { mode: 0o755 });
  else if (readFileSync(TARGET, "utf8") !== compiled) faults.push('dist/server.mjs is stale: run "npm run compile".');
}
for (const fault of faults) console.error(fault);
process.exitCode = faults.length > 0 ? 1 : 0;
