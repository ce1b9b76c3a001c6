// What the tests of isolated copies share.
import { spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { makeRepo } from "./repo.mjs";

/** A copy whose run changed nothing is removed at once, so a test that looks into one has its worker do this. */
export const EDIT = [{ write: "new.txt" }];

export const has = (run) => (name) => fs.existsSync(join(run.isolatedPath, name));
export const readIn = (run, name) => fs.readFileSync(join(run.isolatedPath, name), "utf8");
export const copiesIn = ({ state }) => fs.readdirSync(join(state, "copies")).filter((name) => name !== ".gitignore");

/** Test options that skip, with the reason, unless a command succeeds on this machine. */
export const needsProgram = (file, ...args) => ({
  skip: (process.platform === "win32" || spawnSync(file, args).status !== 0) && `needs ${file}`,
});

/** Adds and commits a submodule that holds `files`. */
export function addSubmodule(t, repo, folder, files) {
  repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", makeRepo(t, files).path, folder);
  repo.git("-C", folder, "config", "user.name", "test");
  repo.git("-C", folder, "config", "user.email", "test@example.invalid");
  repo.commit("add a submodule");
}
