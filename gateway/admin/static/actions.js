// The actions on one record. The record's `offers` say which are allowed, and what each would do.

import { describeAnswer, describeRequest } from "./details.js";
import { notice } from "./dom.js";

const AUDITED = "It may hold personal data. Your name and reason go in the record’s history and the log.";
const resolved = () => notice("good", "Resolved.", "Retries now get this response.");

/** `call` is the end of the API's path, and the name of the offer. `done` gives what the drawer shows afterwards. */
export const ACTIONS = {
  resolve: { call: "resolve", title: "Resolve: the backend acted", button: "Resolve", look: "primary", done: resolved },
  accept: { call: "resolve", title: "Resolve with this candidate", button: "Accept", look: "primary", done: resolved },
  release: {
    call: "release",
    title: "Release: the backend did not act",
    button: "Release key",
    look: "danger",
    done: () => notice("good", "Released.", "The gateway does not resend: ask the caller to retry with the same key."),
  },
  release_completed: {
    call: "release",
    title: "Release a completed record",
    button: "Release completed record",
    look: "danger",
    done: () => notice("good", "Released.", "The next retry with this key runs a second time."),
  },
  redact: {
    call: "redact",
    title: "Redact this record",
    button: "Redact",
    look: "danger",
    done: (record) => notice("good", "Redacted.", record.offers.redact.consequence),
  },
  acknowledge: {
    call: "acknowledge",
    title: "Acknowledge the contradiction",
    button: "Acknowledge",
    look: "primary",
    done: () => notice("good", "Acknowledged.", "The contradiction stays in the history."),
  },
  view: {
    call: "view",
    title: "Show the stored response",
    text: AUDITED,
    button: "Show response",
    look: "primary",
    done: (answer) => describeAnswer("Stored response", answer),
  },
  view_candidate: {
    call: "view",
    title: "Show the candidate",
    text: AUDITED,
    button: "Show candidate",
    look: "primary",
    done: (answer, candidateName) => describeAnswer(candidateName, answer),
  },
  request: {
    call: "request",
    title: "Show the kept request",
    text: AUDITED,
    button: "Show request",
    look: "primary",
    done: describeRequest,
  },
};

export function candidateName(record, id) {
  return id && `Candidate ${record.reconciliation.candidates.findIndex((candidate) => candidate.id === id) + 1}`;
}
