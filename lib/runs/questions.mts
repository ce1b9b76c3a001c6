// What a worker or a caller proposes runs only if it is the run's check, is allowed already, or the person says so.
// Whatever is not allowed is denied in bounded time, and listed with the way to allow it.

import { messageOf, refuse } from "../basics/errors.mts";
import { mask } from "../basics/secrets.mts";
import { relocator } from "../git/relocation.mts";
import { READ_ONLY } from "../workers/configuration.mts";
import { howToAllow, isAllowed, type Leave, LONGEST_SHOWN, plainLine, showPlainly } from "../workers/permissions.mts";
import { listPlaces, putQuestion } from "./answers.mts";
import { intoCopy } from "./copy-paths.mts";
import { type Job, logAction, setActivity } from "./job.mts";
import type { Order } from "./order.mts";

const QUESTION_MS = 600_000;
const MOST_DENIALS = 500;

/** `reason` finishes the sentence "It is allowed, because" or "It is denied, because". */
type Ruling = { allowed: boolean; reason: string };

const allowedBecause = (reason: string): Ruling => ({ allowed: true, reason });
const deniedBecause = (reason: string): Ruling => ({ allowed: false, reason });
const RULINGS = {
  once: allowedBecause("the user allowed it once"),
  always: allowedBecause("the user allowed it for this repository"),
  deny: deniedBecause("the user said no"),
  declined: deniedBecause("the question was declined, or the host had nobody to ask"),
  listed: allowedBecause("the user's settings allow it"),
  readOnly: deniedBecause("the run is read-only"),
  withdrawn: deniedBecause("the worker stopped waiting for an answer"),
};
/** Each run's latest question. The next one waits for it, so that a person has one at a time. */
const lastQuestions = new WeakMap<Job, Promise<unknown>>();

/** Answers a worker's request. It never rejects, and its `reason` is a sentence for the model. */
export async function askLeave(job: Job, leave: Leave, signal: AbortSignal): Promise<Ruling> {
  const { allowed, reason } = noteRuling(job, leave, await ruleOnWorker(job, leave, signal));
  const advice =
    "Do not work around this. Use only what is allowed, exactly as written, or go on without it and say so.";
  return { allowed, reason: allowed ? `Allowed, because ${reason}.` : `Denied, because ${reason}. ${advice}` };
}

function ruleOnWorker(job: Job, leave: Leave, signal: AbortSignal): Ruling | Promise<Ruling> {
  const { turn, check, workspace } = job.order;
  if (turn.mode === READ_ONLY) return RULINGS.readOnly;
  if (leave.kind === "command" && check && leave.text === intoCopy(job, check))
    return allowedBecause("it is the run's check");
  if (isAllowed(workspace, asInCheckout(job, leave))) return RULINGS.listed;
  return rule(job, `${turn.backend} asks to ${leave.kind === "command" ? "run" : "do"} this`, leave, signal);
}

/** The user's settings name the checkout, where a worker in a copy names that. */
const asInCheckout = ({ record: { copy, checkout } }: Job, leave: Leave): Leave =>
  copy ? { ...leave, text: relocator({ [copy.root]: checkout.root })(leave.text) } : leave;

/** A caller's check is ruled on before the run queues, so that a question holds up no other run. */
export async function approveCheck(job: Job): Promise<void> {
  const leave = proposedCheck(job.order);
  if (!leave) return;
  const ruling = await rule(job, "Your assistant asks to run this as a check", leave, job.stop.signal);
  job.stop.signal.throwIfAborted();
  if (!noteRuling(job, leave, ruling).allowed) refuseCheck(job.order, leave, ruling);
}

/** Spares a run whose check could only be denied. */
export function refuseHopelessCheck(order: Order): void {
  const leave = proposedCheck(order);
  const ruling = leave && ruleUnasked(order, leave, () => order.asker !== undefined);
  if (ruling && !ruling.allowed) refuseCheck(order, leave, ruling);
}

const proposedCheck = ({ check, checkNeedsLeave }: Order): Leave | undefined =>
  check && checkNeedsLeave ? { kind: "command", text: check } : undefined;

function refuseCheck(order: Order, leave: Leave, ruling: Ruling): never {
  refuse("denied", `The proposed check was denied: ${describeDenial(order, leave, ruling)}`);
}

/** Undefined if it is for the person to say. */
function ruleUnasked({ workspace, turn }: Order, leave: Leave, canAsk: () => boolean): Ruling | undefined {
  if (isAllowed(workspace, leave)) return RULINGS.listed;
  if (turn.mode === READ_ONLY) return deniedBecause("a read-only run never asks");
  if (leave.text.trim() === "") return deniedBecause("the request does not say what would be done");
  if (leave.text.length > LONGEST_SHOWN || showPlainly(leave.text).length > LONGEST_SHOWN) {
    return deniedBecause(`it is over ${LONGEST_SHOWN} characters, too long to show to the user`);
  }
  return canAsk() ? undefined : deniedBecause("there is nobody to ask");
}

async function rule(job: Job, request: string, leave: Leave, signal: AbortSignal): Promise<Ruling> {
  const canAsk = (): boolean => listPlaces(job.record.run.runId, job.order.asker).length > 0;
  const unasked = (): Ruling | undefined => ruleUnasked(job.order, leave, canAsk);
  const known = unasked();
  if (known) return known;
  const asking = Promise.resolve(lastQuestions.get(job))
    .then(() => unasked() ?? askPerson(job, request, leave, signal))
    .catch((error) => deniedBecause(`the question could not be stored (${messageOf(error)})`));
  lastQuestions.set(job, asking);
  return asking;
}

async function askPerson(job: Job, request: string, leave: Leave, signal: AbortSignal): Promise<Ruling> {
  const { record, order, stop } = job;
  const end = Date.now() + QUESTION_MS;
  const unanswered = (): Ruling | undefined => {
    if (signal.aborted || stop.signal.aborted) return RULINGS.withdrawn;
    if (Date.now() >= end) return deniedBecause("the user did not answer within ten minutes");
    return isAllowed(order.workspace, leave) ? RULINGS.listed : undefined; // By an "always" to another run.
  };
  const known = unanswered();
  if (known) return known;
  const heading = `${request} in ${record.copy ? "a copy of " : ""}${showPlainly(record.workspacePath)}`;
  const question = { heading, leave, masked: mask(leave.text), repository: order.workspace.repository };
  logAction(job, "asked", leave.text);
  setActivity(job, `Waiting for the user to allow: ${leave.text}`);
  const answer = await putQuestion(record.run.runId, question, () => unanswered() !== undefined);
  const ruling = answer ? RULINGS[answer] : (unanswered() ?? RULINGS.declined);
  setActivity(job, `${ruling.allowed ? "Allowed" : "Denied"}: ${leave.text}`);
  return ruling;
}

function noteRuling(job: Job, leave: Leave, ruling: Ruling): Ruling {
  const { run } = job.record;
  logAction(job, ruling.allowed ? "allowed" : "denied", `${plainLine(leave.text, LONGEST_SHOWN)} (${ruling.reason})`);
  if (ruling.allowed || ruling === RULINGS.withdrawn) return ruling;
  const denial = describeDenial(job.order, asInCheckout(job, leave), ruling);
  run.denials ??= [];
  if (run.denials.length < MOST_DENIALS && !run.denials.includes(denial)) run.denials.push(denial);
  job.ahead = true;
  return ruling;
}

function describeDenial({ config, workspace }: Order, leave: Leave, ruling: Ruling): string {
  const denial = `${plainLine(leave.text)} (${ruling.reason}).`;
  return ruling === RULINGS.readOnly || leave.text.length > LONGEST_SHOWN
    ? denial
    : `${denial} ${howToAllow(config, workspace, leave)}`;
}
