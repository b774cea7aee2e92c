// One record, in the drawer. It never refreshes by itself: a change applies to the attempt that was read here.

import { call, events } from "./api.js";
import { confirmAction } from "./confirm.js";
import { badge, byId, element, fill, number, time } from "./dom.js";

const CAUSES = {
  timeout: "The backend did not answer in time",
  reset: "The connection was reset",
  closed: "The backend closed the connection",
  cut: "The answer was cut short",
  malformed: "The answer was not valid HTTP",
  lease_lapsed: "The gateway that held the request never recorded an outcome",
};
const HISTORY = {
  resolve: ["Resolved", "good"],
  release: ["Released", "info"],
  redact: ["Redacted", "released"],
  view: ["Answer viewed", "released"],
  late_answer: ["Late answer", "good"],
};
const DONE = {
  resolve: "Retries now get this answer.",
  release: "The gateway does not resend: ask the caller to retry with the same key.",
  redact: "The answer and the noted fields are gone. The key stays used.",
};
const LONGEST_SHOWN = 100_000;

const drawer = byId("record");
let turn = 0;

/** `lead` goes above the facts. */
export async function openRecord(id, lead) {
  const mine = ++turn;
  try {
    const record = await call(`records/${id}`);
    if (mine === turn) draw(record, lead);
  } catch (error) {
    if (mine !== turn || ["unauthorized", "api_off"].includes(error.code)) return;
    fill(byId("record-state"), error.code === "unreadable" && badge("unreadable"));
    fill(byId("record-key"), id);
    fill(byId("record-body"), lead, notice("bad", "", error.message));
    fill(byId("record-actions"));
  }
  if (mine === turn && !drawer.open) drawer.showModal();
  if (mine === turn) byId("record-body").focus();
}

async function act(action, record) {
  const { answer, failure } = await confirmAction(action, record);
  if (!answer && !failure) return;
  events.dispatchEvent(new Event("changed"));
  if (failure) {
    const isCertain = !["offline", "store_unavailable"].includes(failure.code);
    return openRecord(record.id, notice("bad", isCertain ? "Not done. " : "", failure.message));
  }
  const lead = action === "view" ? storedAnswer(answer) : notice("good", `${HISTORY[action][0]}. `, DONE[action]);
  return openRecord(record.id, lead);
}

function draw(record, lead) {
  fill(byId("record-state"), badge(record.state), element("span.muted", `since ${time(record.changed_at)}`));
  fill(byId("record-key"), record.key);
  const notes = Object.entries(record.notes).map(([name, value]) => [name, mono(value)]);
  fill(
    byId("record-body"),
    lead ?? advice(record),
    facts("Request", [
      ["Target", mono(`${record.method} ${record.path}`)],
      ["Route", record.route],
      ["Caller", record.caller],
      ["Record id", mono(record.id)],
    ]),
    facts("Noted fields", notes),
    facts("Attempt", attemptFacts(record)),
    element("section", element("h3", "History"), element("ol.history", history(record))),
  ).scrollTo(0, 0);

  const button = (action, label, style) => {
    const made = element(`button${style}`, label);
    made.addEventListener("click", () => act(action, record));
    return made;
  };
  const hasAnswer = record.stored_bytes !== null;
  fill(
    byId("record-actions"),
    hasAnswer && button("view", "Show answer…", ""),
    record.actions.redact && (hasAnswer || notes.length > 0) && button("redact", "Redact…", ""),
    record.actions.release && button("release", "Release…", ""),
    record.actions.resolve && button("resolve", "Resolve…", ".primary"),
  );
}

function advice({ state, actions, may_run_until: until, expires_at: expires }) {
  if (actions.resolve === "needs_force") {
    return notice("warn", "It may still be running ", `until ${time(until)}. Finding no effect proves nothing before then.`);
  }
  if (state !== "unknown") return null;
  if (expires) return notice("info", "The key is not held. ", "Its route lets the next retry run again.");
  return notice("info", "The key is held, so nothing is getting worse. ", "Find out whether the backend acted. Resolve if it did, release if it certainly did not, and otherwise leave it.");
}

function attemptFacts(record) {
  const { cause, reconciliation: asked, stored_bytes: size } = record;
  const explained = Object.hasOwn(CAUSES, cause) ? CAUSES[cause] : cause.startsWith("status_") && `The backend answered ${cause.slice(7)}`;
  const unsure = record.may_run_until && "Not known";
  return [
    ["Cause", explained ? [`${explained} `, element("code.muted", cause)] : cause],
    ["Fully sent", record.fully_sent === null ? unsure : record.fully_sent ? "Yes" : "No"],
    ["Retries since", (record.retries > 0 || unsure) && number(record.retries)],
    ["Reconciler", asked && `Asked ${asked.asks}× · ${asked.last_result || "no answer yet"}`],
    ["Answer", record.status && `${record.status}, ${size === null ? "not stored" : `${number(size)} bytes stored`}`],
    ["Gateway", record.gateway],
    ["Request id", mono(record.request_id)],
    ["Trace id", mono(record.trace_id)],
    ["Expires", record.expires_at ? time(record.expires_at) : "Never, until it is settled"],
  ];
}

function history(record) {
  const steps = record.history.map(({ at, action, who, why }) => {
    const [title, tone] = HISTORY[action] ?? [action, "released"];
    return { at, title, tone, who, why };
  });
  steps.push({ at: record.started_at, title: "Attempt started", tone: "info" });
  const isAudited = record.history.some(({ at, action }) => at >= record.started_at && !["view", "redact"].includes(action));
  if (record.state === "unknown" || (record.state !== "in_progress" && !isAudited)) {
    steps.push({ at: record.changed_at, title: `Became ${record.state}`, tone: record.state });
  }
  steps.sort((one, other) => new Date(one.at) - new Date(other.at));
  return steps.map(({ at, title, tone, who, why }) =>
    element(
      `li.${tone}`,
      element("div", element("strong", title), who && ` by ${who}`),
      why && element("div", why),
      element("div.muted", time(at)),
    ),
  );
}

function storedAnswer({ status, headers, body, body_base64: base64 }) {
  const head = [status, ...headers.map(([name, value]) => `${name}: ${value}`)].join("\n");
  const text = body?.replaceAll("\r\n", "\n") ?? `(not text; in base64) ${base64}`;
  const cut = text.length > LONGEST_SHOWN ? "\n(cut short; idemgw keys show --body gives all of it)" : "";
  return element("section", element("h3", "Stored answer"), element("pre", `${head}\n\n${text.slice(0, LONGEST_SHOWN)}${cut}`));
}

function facts(title, pairs) {
  const known = pairs.filter(([, value]) => value).flatMap(([name, value]) => [element("dt", name), element("dd", value)]);
  return known.length > 0 && element("section", element("h3", title), element("dl", known));
}

const mono = (text) => text && element("span.mono", text);

function notice(tone, opening, text) {
  const made = element(`p.notice.${tone}`, element("strong", opening), text);
  made.setAttribute("role", "status");
  return made;
}

byId("record-close").addEventListener("click", () => drawer.close());
drawer.addEventListener("mousedown", ({ target }) => target === drawer && drawer.close()); // the backdrop
drawer.addEventListener("close", () => fill(byId("record-body"))); // a stored answer does not linger
