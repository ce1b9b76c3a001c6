// Linux's process table, printed as macOS would print it: node macos-tools.mjs ps|lsof ADOPTER ARGUMENTS...
// ADOPTER is the process that inherits orphans on this machine. It is shown as launchd, process 1.
import * as fs from "node:fs";

const [tool, adopter, ...args] = process.argv.slice(2);
const read = (pid, name) => fs.readFileSync(`/proc/${pid}/${name}`, "latin1");

/** The kernel withholds the environment of the system's own programs, and a shortened title hides it too. */
function commandOf(pid, titleRoom) {
  const words = read(pid, "cmdline");
  const program = fs.readlinkSync(`/proc/${pid}/exe`);
  const ofTheSystem = /^(\/usr)?\/s?bin\//.test(program) && program !== process.execPath;
  const retitled = words.length < titleRoom || words.endsWith("\0\0\0\0");
  const environment = args[0].includes("e") && !ofTheSystem && !retitled ? read(pid, "environ") : "";
  return (words + environment).replaceAll("\0", " ").replaceAll("\n", "\\012").trim();
}

/** As `lstart`: to the second, with the day padded. */
function showStart(ticks) {
  const [weekday, day, month, year, time] = new Date(1e12 + ticks * 10).toUTCString().split(/,? /);
  return `${weekday} ${month} ${day.replace(/^0/, " ")} ${time} ${year}`;
}

function describeProcess(pid) {
  const stat = read(pid, "stat");
  const fields = stat.slice(stat.lastIndexOf(")") + 2).split(" ");
  const { 0: state, 1: parent, 2: group, 19: ticks, 45: titleStart, 46: titleEnd } = fields;
  const ids = [pid, parent === adopter ? "1" : parent, group].map((id) => id.padStart(5)).join(" ");
  const command = state === "Z" ? "<defunct>" : commandOf(pid, titleEnd - titleStart);
  return `${ids} ${state.replace("D", "U").padEnd(4)} ${showStart(ticks).padEnd(28)} ${command}\n`;
}

/** In the C locale, lsof spells out each byte that is not printable. */
function describeFolder(pid) {
  const spell = (byte) => (byte === "\\" ? "\\\\" : `\\x${byte.charCodeAt(0).toString(16)}`);
  return `p${pid}\nfcwd\nn${fs.readlinkSync(`/proc/${pid}/cwd`, "latin1").replace(/[\\\x80-\xff]/g, spell)}\n`;
}

if (args.some((arg) => arg.startsWith("--"))) throw new Error(`${tool}: illegal option -- -`);
const everyProcess = () => fs.readdirSync("/proc").filter((name) => /^\d+$/.test(name));
let text = "";
for (const pid of args.includes("-p") ? args[args.indexOf("-p") + 1].split(",") : everyProcess()) {
  try {
    text += tool === "ps" ? describeProcess(pid) : describeFolder(pid);
  } catch {
    if (args.includes("-p")) process.exitCode = 1; // It has ended, or is another user's.
  }
}
process.stdout.write(text, "latin1");
