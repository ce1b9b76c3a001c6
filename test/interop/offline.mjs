// Points a real coding CLI at a scripted model, with a dummy key.
import * as fs from "node:fs";
import { networkInterfaces } from "node:os";
import { dirname, join } from "node:path";
import { makeHome } from "../support/bridge.mjs";
import { makeFolder } from "../support/repo.mjs";
import { startModel } from "./model.mjs";

if (Object.keys(networkInterfaces()).some((name) => name !== "lo")) {
  throw new Error("Real CLIs run only where loopback is the whole network. Use `npm run test:interop`.");
}

const KEY = "dummy-key";

const SETTINGS = {
  claude: (url) => ({ env: { ANTHROPIC_BASE_URL: url, ANTHROPIC_API_KEY: KEY } }),
  codex: (url) => ({
    env: { OPENAI_API_KEY: KEY },
    file: ".codex/config.toml",
    text: `model_provider = "scripted"
[model_providers.scripted]
name = "scripted"
base_url = "${url}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
`,
  }),
  kimi: (url) => ({
    file: ".kimi-code/config.toml",
    text: `default_model = "usual"
[providers.scripted]
type = "openai"
base_url = "${url}/v1"
api_key = "${KEY}"
[models]
usual = { provider = "scripted", model = "usual", max_context_size = 200000 }
chosen = { provider = "scripted", model = "chosen", max_context_size = 200000 }
`,
  }),
  gemini: (url) => ({
    // Without a model, Gemini first asks a router that the script cannot answer.
    env: { GOOGLE_GEMINI_BASE_URL: url, GEMINI_API_KEY: KEY, GEMINI_MODEL: "gemini-2.5-pro" },
    file: ".gemini/settings.json",
    text: JSON.stringify({ security: { auth: { selectedType: "gemini-api-key" } } }),
  }),
  opencode: (url) => ({
    file: ".config/opencode/opencode.json",
    text: JSON.stringify({
      model: "scripted/usual",
      provider: {
        scripted: {
          npm: "@ai-sdk/openai-compatible",
          options: { baseURL: `${url}/v1`, apiKey: KEY },
          models: { usual: {}, chosen: { variants: { low: { reasoningEffort: "low" } } } },
        },
      },
    }),
  }),
  qwen: (url) => ({ env: { OPENAI_BASE_URL: `${url}/v1`, OPENAI_API_KEY: KEY, OPENAI_MODEL: "usual" } }),
  copilot: (url) => ({
    env: {
      COPILOT_OFFLINE: "true",
      COPILOT_PROVIDER_BASE_URL: `${url}/v1`,
      COPILOT_PROVIDER_API_KEY: KEY,
      COPILOT_MODEL: "usual",
    },
  }),
  dsh: (url) => ({ env: { DEEPSEEK_BASE_URL: url, DEEPSEEK_API_KEY: KEY } }),
};

export function writeInHome(home, file, text) {
  fs.mkdirSync(dirname(join(home.path, file)), { recursive: true });
  fs.writeFileSync(join(home.path, file), text);
}

/** Adds keys to one of a CLI's JSON settings files. */
export function addSettings(home, file, keys) {
  const path = join(home.path, file);
  const earlier = fs.existsSync(path) ? JSON.parse(fs.readFileSync(path, "utf8")) : {};
  writeInHome(home, file, JSON.stringify({ ...earlier, ...keys }));
}

/**
 * A scratch home in which each CLI named in `scripts` talks to a model of its own.
 * The result serves as the options of `startBridge`.
 */
export async function offline(t, scripts, config) {
  const home = makeHome(t, config);
  // Codex does not create its helper programs when its home is inside the temporary folder.
  const setting = { home, env: { TMPDIR: makeFolder(t) }, models: {} };
  for (const [cli, script] of Object.entries(scripts)) {
    setting.models[cli] = await startModel(t, script);
    const { env, file, text } = SETTINGS[cli](setting.models[cli].url);
    Object.assign(setting.env, env);
    if (file) writeInHome(home, file, text);
  }
  return setting;
}
