// Values of secret-looking variables and settings, and credentials in URLs, are masked however a stream is split into
// chunks.

import { fs, isAbsolute } from "./runtime.mts";
import { type Env, unique } from "./values.mts";

const MASK = "[masked]";
const SECRET_WORDS = /(KEY|TOKEN|SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|AUTHORIZATION|SSHPASS|_PWD)S?(_|\d|$)/i;
const SHORT_SECRET_WORDS = /(^|_)(AUTH|PASS|PAT|COOKIE)(_|$)/i;
/** These leave out the punctuation that ends an address in prose, code or a table. */
const URL_USER = /[^\0- /@:"?#,|[\]]{0,256}/.source;
const URL_TOKEN = /[^\0- /@:"?#,|[\]'`<>(){}]{1,2048}/.source;
/** Neither a port nor a `${placeholder}` is a password. */
const URL_PASSWORD = /(?!\d{1,5}[?#'`\]]|\$\{[^}@]{1,256}\}@)[^\0- /"]{1,2048}/.source;
const URL_CREDENTIALS = RegExp(`://(?:${URL_USER}:${URL_PASSWORD}|(?<=https?://)${URL_TOKEN})@`, "g");
/** A name and its value as .env, JSON, YAML, TOML, INI and most source code have them: quoted, or bare up to a comment. */
const ASSIGNED_NAME = /(?<![\w-])([\w-]+)["']?[ \t]{0,99}(?:=>|[=:])[ \t]*/g;
const ASSIGNED_VALUE = /^(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s"'{[].*?)(?:\s#|[\r\n]|$))/;
const PRIVATE_KEY = /-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]+)/g;
const STREAMED_TEXT = /(?<="(?:text|content|deltaContent)": ?")(?:[^"\\\n]|\\.){1,500}(?=")/g;
export const LONGEST_SECRET = 8192;
let knownSecrets: string[] | undefined;

type Setting = [name: string, value: string | undefined];

const looksSecret = (name: string): boolean => SECRET_WORDS.test(name) || SHORT_SECRET_WORDS.test(name);

/** Each line of 8 characters or more (shorter ones are words like "true"): as text, as JSON, and as bytes. */
function secretsIn(settings: Setting[]): string[] {
  return settings
    .filter(([name]) => looksSecret(name))
    .flatMap(([, value = ""]) => (isAbsolute(value) && fs.existsSync(value) ? [] : value.split("\n")))
    .map((line) => line.trim())
    .filter((line) => line.length >= 8)
    .flatMap((line) => [line, JSON.stringify(line).slice(1, -1), Buffer.from(line).toString("latin1")]);
}

/** Longest first, so that a secret that contains another is masked whole. */
export function learnSettings(settings: Setting[]): string[] {
  const all = [...(knownSecrets ?? secretsIn(Object.entries(process.env))), ...secretsIn(settings)];
  knownSecrets = unique(all).sort((a, b) => b.length - a.length);
  return knownSecrets;
}

export const learnSecrets = (env: Env = {}): string[] => learnSettings(Object.entries(env));

/** The secrets that a settings file assigns. A file of one word, such as master.key, assigns that to its own name. */
export function settingsIn(fileName: string, text: string): Setting[] {
  const plain = (name: string): string => name.replace(/\W/g, "_");
  const assigned = [...text.matchAll(ASSIGNED_NAME)].flatMap(({ 0: lead, 1: name, index }): Setting[] => {
    if (name === "key" || !looksSecret(plain(name))) return []; // In data, a plain "key" is a label.
    const [, ...values] = ASSIGNED_VALUE.exec(text.slice(index + lead.length).slice(0, LONGEST_SECRET)) ?? [];
    return [[plain(name), values.find(Boolean)?.replaceAll("\\n", "\n")]];
  });
  const keys = Array.from(text.matchAll(PRIVATE_KEY), ([, body]): Setting => ["KEY", body.replaceAll("\\n", "\n")]);
  const isOneWord = !/\s|^[\w-]+=[^=]|^[{[]/.test(text.trim());
  return [...assigned, ...keys, [plain(fileName), isOneWord ? text : ""]];
}

const secrets = (): string[] => knownSecrets ?? learnSecrets();
export const mask = (text: string): string =>
  secrets()
    .reduce((rest, secret) => rest.replaceAll(secret, MASK), text)
    .replace(URL_CREDENTIALS, `://${MASK}@`);

export function maskBytes(bytes: Buffer): Buffer {
  const suspect = bytes.includes("://") || secrets().some((secret) => bytes.includes(secret, 0, "latin1"));
  return suspect ? Buffer.from(mask(bytes.toString("latin1")), "latin1") : bytes;
}

/**
 * A model's text comes a few characters to an event, so no line need hold a whole secret. Returns a function that also
 * masks each such text which begins or ends inside one. At most the first seven characters show.
 */
export function maskPieces(): (bytes: Buffer) => Buffer {
  const eighths = (text: string): string[] =>
    Array.from({ length: text.length - 7 }, (_, at) => text.slice(at, at + 8));
  const known = new Set(secrets().flatMap(eighths));
  let tail = "";
  const hide = (text: string): string => {
    const seam = tail.slice(-7) + text.slice(0, 7);
    tail = (tail + text.slice(-8)).slice(-8);
    return [...eighths(seam), tail].some((part) => known.has(part)) ? MASK : text;
  };
  return (bytes) => Buffer.from(maskBytes(bytes).toString("latin1").replace(STREAMED_TEXT, hide), "latin1");
}

export type Sink = { write(chunk: Buffer): void; flush(): void };

/** Passes on whole lines. Of an endless one it holds back enough for the start of any secret. */
export function maskStream(pass: (masked: Buffer) => void, hide = maskBytes): Sink {
  let held: Buffer = Buffer.alloc(0);
  const write = (chunk: Buffer): void => {
    const bytes = held.length > 0 ? Buffer.concat([held, chunk]) : chunk;
    const whole = bytes.lastIndexOf("\n") + 1;
    if (whole > 0) pass(hide(bytes.subarray(0, whole)));
    held = bytes.subarray(whole);
    if (held.length <= 4 * LONGEST_SECRET) return;
    const masked = hide(held);
    pass(masked.subarray(0, -LONGEST_SECRET));
    held = masked.subarray(-LONGEST_SECRET);
  };
  const flush = (): void => {
    if (held.length > 0) pass(hide(held));
    held = Buffer.alloc(0);
  };
  return { write, flush };
}
