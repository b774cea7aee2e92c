// The confirmation that every action on a record goes through.

import { ApiError, call } from "./api.js";
import { byId, fill, say } from "./dom.js";

const ACTIONS = {
  resolve: {
    title: "Resolve: the backend acted",
    text: "Every retry with this key will get the answer below. Once one has, it cannot be taken back.",
    button: "Resolve",
    style: "primary",
  },
  release: {
    title: "Release: the backend did not act",
    text: "The next retry with this key will run as new. If the backend did act, it will act twice.",
    button: "Release key",
    style: "danger",
  },
  redact: {
    title: "Redact this record",
    text: "The stored answer and the noted fields are erased for good. The key stays used, and retries get an error.",
    button: "Redact",
    style: "danger",
  },
  view: {
    title: "Show the stored answer",
    text: "It may hold personal data. Your name and reason go in the record’s history and the log.",
    button: "Show answer",
    style: "primary",
  },
};
const FORCE_RUNNING = "This attempt may still be running. I know that it is over.";
const FORCE_COMPLETED = "This request has completed. I want a retry to act a second time.";
const MENDABLE = ["invalid", "too_large"]; // in the form; after any other refusal the record needs another look
const UNSURE = "The gateway did not answer, so the change may or may not have been made.";

const dialog = byId("confirm");
const form = dialog.querySelector("form");

/** Gives `{answer}` or `{failure}`, or `{}` if it was cancelled. */
export function confirmAction(action, record) {
  const { title, text, button, style } = ACTIONS[action];
  const submit = byId("confirm-submit");
  const force = record.actions[action] === "needs_force";
  form.reset();
  fill(byId("confirm-title"), title);
  fill(byId("confirm-target"), `${record.method} ${record.path}\n${record.key}`);
  fill(byId("confirm-text"), text);
  fill(byId("force-text"), record.state === "completed" ? FORCE_COMPLETED : FORCE_RUNNING);
  fill(submit, button).className = style;
  byId("who").value = localStorage.getItem("idemgw.who") ?? "";
  offer(byId("answer-fields"), action === "resolve");
  offer(byId("force-field"), force);
  say(byId("confirm-error"), "");
  dialog.showModal();

  return new Promise((resolve) => {
    let outcome = Promise.resolve({});
    dialog.onclose = () => dialog.open || resolve(outcome); // a call that is under way is still reported
    form.onsubmit = async (event) => {
      event.preventDefault();
      submit.disabled = true;
      outcome = send(action, record, force);
      const { failure } = await outcome;
      submit.disabled = false;
      if (!MENDABLE.includes(failure?.code)) return dialog.close();
      outcome = Promise.resolve({});
      return say(byId("confirm-error"), failure.message);
    };
  });
}

async function send(action, { id, attempt, state }, force) {
  const change = { reason: byId("reason").value, who: byId("who").value, attempt, state, ...(force && { force }) };
  localStorage.setItem("idemgw.who", change.who);
  if (action === "resolve") {
    change.status = byId("answer-status").valueAsNumber;
    change.body = byId("answer-body").value || null; // a forgotten body is refused, not stored as an empty one
    change.headers = change.body ? [["Content-Type", byId("answer-type").value]] : [];
  }
  try {
    return { answer: await call(`records/${id}/${action}`, change) };
  } catch (failure) {
    return { failure: failure.code === "offline" ? new ApiError("offline", UNSURE) : failure };
  }
}

function offer(fields, wanted) {
  fields.hidden = fields.disabled = !wanted;
}

byId("confirm-cancel").addEventListener("click", () => dialog.close());
