// The checkouts that the benchmark runs on. Each has the files a.txt and b.txt, which the workers edit.
import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { makeRepo } from "../support/repo.mjs";

export const EDIT = "echo more >> a.txt; echo more >> b.txt";

const nameOf = (number) => `src/${number % 50}/${Math.floor(number / 50) % 40}/file-${number}.txt`;
const contentOf = (number) => `file ${number}\n${"some line of ordinary source text\n".repeat(30)}`;

/** `tree` names a folder to copy in. Refs are packed, as after a clone. */
export async function makeCheckout(scope, { files = 0, refs = 0, dirty = 0, tree }) {
  const repo = makeRepo(scope, null);
  if (tree)
    execFileSync("sh", ["-c", 'tar -C "$1" --exclude=.git -cf - . | tar -C "$2" -xf -', "copy", tree, repo.path]);
  for (let number = 0; number < files; number++) repo.write(nameOf(number), contentOf(number));
  for (const name of ["a.txt", "b.txt"]) repo.write(name, contentOf(0));
  repo.git("add", "-A", "--force");
  repo.commit("base");
  const input = Array.from({ length: refs }, (_, number) => `create refs/tags/v${number} HEAD\n`).join("");
  execFileSync("git", ["update-ref", "--stdin"], { cwd: repo.path, input });
  repo.git("gc", "-q");
  for (let number = 0; number < dirty; number++) repo.write(nameOf(number), `${contentOf(number)}an edit\n`);
  // Git rereads files that are as new as its index, which a checkout in daily use does not have.
  await sleep(1100);
  repo.git("update-index", "-q", "--refresh", "--force-write-index");
  execFileSync("sync");
  return repo;
}
