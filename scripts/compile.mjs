// Writes dist/ from the two sources: types become spaces, so comments and line numbers stay. With --check, only compares.
import { readFileSync, writeFileSync } from "node:fs";
import { stripTypeScriptTypes } from "node:module";

for (const name of ["server", "workspace-lock"]) {
  const source = readFileSync(new URL(`../${name}.mts`, import.meta.url), "utf8");
  const target = new URL(`../dist/${name}.mjs`, import.meta.url);
  const compiled = stripTypeScriptTypes(source)
    .replace('"./workspace-lock.mts"', '"./workspace-lock.mjs"')
    .replace(/ +$/gm, "");
  if (!process.argv.includes("--check")) {
    writeFileSync(target, compiled, { mode: name === "server" ? 0o755 : 0o644 });
  } else if (readFileSync(target, "utf8") !== compiled) {
    console.error(`dist/${name}.mjs is stale: run "npm run compile".`);
    process.exitCode = 1;
  }
}
