// Preloaded into a server, as copy-faults.mjs?code=CODE: copying a file whose name holds "trouble" fails with that
// code, or with "never" does not end.
import fs from "node:fs";

const code = new URL(import.meta.url).searchParams.get("code");
const real = fs.promises.copyFile;

fs.promises.copyFile = async (from, ...rest) => {
  if (!`${from}`.includes("trouble")) return real(from, ...rest);
  if (code === "never") return new Promise(() => {});
  throw Object.assign(new Error(`${code}: copyfile '${from}'`), { code });
};
