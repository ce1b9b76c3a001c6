// Fetches real projects from npm and from Debian's sources, and sets each up as its developer would.
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { makeFolder, makeRepo } from "../support/repo.mjs";

const TAPE = { tape: "5.9.0" };
const sh = (cwd, line) => execFileSync("/bin/sh", ["-ec", line], { cwd, encoding: "utf8", stdio: "pipe" });
const INSTALL = "npm install --ignore-scripts --no-audit --no-fund";

/** Unpacks a package with its tests. Of its development tools, only the test runner is kept. */
function unpack(t, spec, folder, more = {}) {
  fs.mkdirSync(folder, { recursive: true });
  sh(makeFolder(t), `npm pack --silent ${spec}; tar -xzf *.tgz --strip-components=1 -C "${folder}"`);
  const manifest = JSON.parse(fs.readFileSync(join(folder, "package.json"), "utf8"));
  const scripts = { test: "tape test/*.js" };
  fs.writeFileSync(
    join(folder, "package.json"),
    JSON.stringify({ ...manifest, devDependencies: TAPE, scripts, ...more }),
  );
}

function nodeProject(t, fill, install = INSTALL) {
  const repo = makeRepo(t, { ".gitignore": "node_modules/\n.env\n" });
  fill(repo);
  sh(repo.path, install);
  repo.commit("import");
  return repo;
}

export const npmPackage = (t) =>
  nodeProject(t, (repo) => {
    unpack(t, "minimist@1.2.8", repo.path, { scripts: { test: '. ./.env && tape "$TESTS"' } });
    repo.write(".env", "TESTS='test/*.js'\n");
  });

/** In both workspaces subarg imports minimist. */
export const npmWorkspace = (t) =>
  nodeProject(t, (repo) => {
    repo.write("package.json", JSON.stringify({ private: true, workspaces: ["packages/*"] }));
    unpack(t, "minimist@1.2.8", join(repo.path, "packages/minimist"));
    unpack(t, "subarg@1.0.0", join(repo.path, "packages/subarg"));
  });

export function pnpmWorkspace(t) {
  const tools = makeFolder(t);
  sh(tools, `${INSTALL} --prefix . pnpm@10.18.0`);
  const pnpm = join(tools, "node_modules/.bin/pnpm");
  const fill = (repo) => {
    repo.write("package.json", JSON.stringify({ private: true }));
    repo.write("pnpm-workspace.yaml", "packages:\n  - packages/*\n");
    unpack(t, "minimist@1.2.8", join(repo.path, "packages/minimist"));
    unpack(t, "subarg@1.0.0", join(repo.path, "packages/subarg"), { dependencies: { minimist: "workspace:*" } });
  };
  return { repo: nodeProject(t, fill, `"${pnpm}" install --ignore-scripts --store-dir "${tools}/store"`), pnpm };
}

export function withSubmodule(t) {
  const library = makeRepo(t, null);
  unpack(t, "minimist@1.2.8", library.path);
  library.commit("import");
  return nodeProject(t, (repo) => {
    unpack(t, "subarg@1.0.0", repo.path, { dependencies: { minimist: "file:vendor/minimist" } });
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library.path, "vendor/minimist");
  });
}

/** Uses the machine's own Debian archive, with package lists of its own. Returns the upstream tarball. */
export function debianSource(t, name) {
  const folder = makeFolder(t);
  const [archive] = sh(folder, "apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Label: Debian'").split("\n");
  fs.writeFileSync(join(folder, "sources.list"), `deb-src ${archive} main\n`);
  const places = {
    "Etc::SourceList": "sources.list",
    "Etc::SourceParts": "none",
    "State::Lists": "lists",
    Cache: "cache",
  };
  const apt = `apt-get ${Object.entries(places)
    .map(([key, path]) => `-o "Dir::${key}=${folder}/${path}"`)
    .join(" ")}`;
  sh(folder, `mkdir -p none cache lists/partial; ${apt} update; ${apt} source --download-only ${name}`);
  return join(
    folder,
    fs.readdirSync(folder).find((file) => /\.orig\.tar\.\w+$/.test(file)),
  );
}

/** `place` gives the venv's folder. It borrows pytest and setuptools from the system, so pip needs no index. */
export function pythonPackage(t, tarball, place) {
  const repo = makeRepo(t, null);
  const venv = place(repo);
  sh(repo.path, `tar -xf "${tarball}" --strip-components=1; /usr/bin/python3 -m venv --system-site-packages "${venv}"`);
  repo.write(".gitignore", ".venv/\n__pycache__/\n*.egg-info/\n*.so\nbuild/\n");
  repo.commit("import");
  sh(repo.path, `"${venv}/bin/pip" install --no-index --no-build-isolation --no-deps --use-pep517 -e .`);
  sh(repo.path, `"${venv}/bin/python" -m pytest -q`);
  return { repo, venv };
}
