// Preloaded into a server, as faults.mjs?fail=NAMES: those `fs` functions then fail on paths in a Git directory.
import fs from "node:fs";
import { syncBuiltinESMExports } from "node:module";

function sabotage(module, name) {
  const real = module[name];
  module[name] = (...args) => {
    if (!args.some((path) => /[\\/]\.git[\\/]/.test(path))) return real(...args);
    throw Object.assign(new Error(`EPERM: operation not permitted, ${name}`), { code: "EPERM" });
  };
}

for (const name of new URL(import.meta.url).searchParams.get("fail").split(",")) {
  sabotage(fs, `${name}Sync`);
  sabotage(fs, name);
  sabotage(fs.promises, name);
}
syncBuiltinESMExports();
