// The bar, the store's warnings and the tiles.

import { addSample } from "./chart.js";
import { age, byId, element, number, say, sentence, time, update } from "./dom.js";

export function showOverview(overview) {
  const { counts, store } = overview;
  say(byId("offline"), "");
  showStatus(overview.ready ? "Live" : "Not ready", overview.ready ? "good" : "warn");
  update(byId("namespace"), overview.namespace);
  update(byId("about"), `idemgw ${overview.version} on ${overview.gateway} · ${store.location}`);
  document.title = `${counts?.unknown ? `(${number(counts.unknown)}) ` : ""}idemgw console`;
  showCounts(counts);
  showStore(store);
  addSample(overview.gateway, overview.decisions);
}

export function showOffline(error) {
  say(byId("offline"), `${error.message} What is shown may be out of date.`);
  showStatus("Offline", "bad");
}

function showStatus(text, tone) {
  say(byId("live"), text);
  byId("live").className = `status ${tone}`;
}

function tile(name, value, note, tone = "") {
  const card = byId(`tile-${name}`);
  card.className = `card tile ${tone}`;
  update(card.querySelector("strong"), value);
  update(card.querySelector("p"), note);
}

function showCounts(counts) {
  if (!counts) {
    for (const name of ["unknown", "oldest", "running"]) tile(name, "–", "The store has not said");
    return;
  }
  const { unknown, oldest_unknown_since: since } = counts;
  tile("unknown", number(unknown), unknown ? "Held until they are settled" : "Nothing to settle", unknown ? "warn" : "");
  tile("oldest", since ? age(since, counts.at) : "–", since ? `Since ${time(since)}` : "None is waiting");
  tile("running", number(counts.in_progress), "Waiting for the backend");
}

function showStore(store) {
  const concerns = store.findings.filter((finding) => ["warning", "error"].includes(finding.level));
  const kind = store.location.startsWith("sqlite") ? "SQLite" : "Redis";
  const note = `${kind} · ${(store.seconds * 1000).toFixed(1)} ms`;
  if (!store.reachable) tile("store", "Unreachable", kind, "bad");
  else if (!store.accepts_claims) tile("store", "Refusing keys", note, "bad");
  else if (concerns.length) tile("store", "At risk", note, "warn");
  else tile("store", "Healthy", note, "good");

  const notice = ({ level, topic, text, fix }) =>
    element(`p.notice.${level === "error" ? "bad" : "warn"}`, element("strong", `Store ${topic}: `), `${sentence(text)} ${fix}`);
  update(byId("findings"), concerns.map(notice));
}
