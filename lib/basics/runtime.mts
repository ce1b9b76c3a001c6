// Node's own modules and where this package is. Nothing else is ever loaded.

// Hosts give a server little time to start: `require` skips the cost of `import`, and the rest loads on first use.
export const require = (process.getBuiltinModule ??
  (await import("node:module")).createRequire(import.meta.url)) as NodeJS.Require;
export const fs: typeof import("node:fs") = require("node:fs");
export const paths: typeof import("node:path") = require("node:path");
export const crypto = (): typeof import("node:crypto") => require("node:crypto");
export const zlib = (): typeof import("node:zlib") => require("node:zlib");
export const os = (): typeof import("node:os") => require("node:os");
export const { basename, dirname, isAbsolute, join } = paths;

export const NAME = "cli-agent-bridge";
export const VERSION = "0.2.0";
const THIS_FILE: string = require("node:url").fileURLToPath(import.meta.url);
export const PACKAGE = join(THIS_FILE, THIS_FILE.endsWith(".mjs") ? "../.." : "../../..");
export const ENTRY = THIS_FILE.endsWith(".mjs") ? THIS_FILE : join(PACKAGE, "server.mts");
export const WINDOWS = process.platform === "win32";
export const MIB = 1024 * 1024;
export const DAY_MS = 86_400_000;
