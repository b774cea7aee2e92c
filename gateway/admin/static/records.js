// The list of records: one state's queue, or the result of a search.

import { call, events } from "./api.js";
import { age, badge, byId, element, fill, number, say, update } from "./dom.js";
import { openRecord } from "./record.js";

const EMPTY = {
  unknown: ["No unknown outcomes", "No key is being held for want of an answer."],
  in_progress: ["Nothing in progress", "No held request is waiting for the backend."],
  failed: ["No failed records", "No error from the backend is being replayed."],
  search: ["No record found", "It may have expired. Where routes tell callers apart, a settled record needs its caller too."],
  unfinished: ["None so far", "Only part of the store has been looked through."],
};

let view = null; // replaced as a whole, so that an answer meant for an earlier one can be told and dropped
let offeredRoutes = "";
const rows = new Map();

export function showState(state) {
  byId("search").reset();
  const query = (cursor) => new URLSearchParams({ state, route: byId("route").value, cursor });
  show(state, (cursor) => call(`records?${query(cursor)}`));
}

function show(kind, fetchPage) {
  view = { kind, fetchPage, records: [], next: null, pages: 0, turn: 0 };
  for (const button of byId("states").children) button.setAttribute("aria-pressed", button.value === kind);
  byId("route").disabled = kind === "search";
  load("");
}

/** Only the first page of an indexed list is cheap enough to keep current. */
export async function refreshList() {
  if (view && ["unknown", "in_progress"].includes(view.kind) && view.pages <= 1 && !view.busy) await load("");
}

export function offerRoutes(routes) {
  if (offeredRoutes === JSON.stringify(routes)) return;
  offeredRoutes = JSON.stringify(routes);
  const chosen = byId("route").value;
  const names = [...new Set([...routes, chosen])].filter(Boolean);
  fill(byId("route"), new Option("All routes", ""), names.map((name) => new Option(name, name, false, name === chosen)));
}

async function load(cursor) {
  const mine = view;
  const turn = ++mine.turn;
  const isCurrent = () => mine === view && turn === mine.turn;
  let failure = "";
  mine.busy = true;
  if (!mine.pages) draw();
  try {
    const page = await mine.fetchPage(cursor);
    if (!isCurrent()) return;
    const records = [...(cursor ? mine.records : []), ...page.records];
    mine.records = [...new Map(records.map((record) => [record.id, record])).values()];
    Object.assign(mine, { next: page.next, now: page.now, pages: cursor ? mine.pages + 1 : 1 });
  } catch (error) {
    if (!isCurrent()) return;
    failure = error.message;
  }
  mine.busy = false;
  say(byId("list-error"), failure);
  draw();
}

async function search(key, caller) {
  const page = await call("records/search", { key, caller });
  if (/^[0-9a-f]{32}$/i.test(key)) {
    try {
      page.records.unshift(await call(`records/${key}`));
    } catch (error) {
      if (error.code === "unreadable") page.records.unshift({ id: key, state: "unreadable", error: error.message });
      else if (error.code !== "not_found") throw error;
    }
  }
  return page;
}

/** A row keeps its element from one draw to the next, and so keeps the keyboard's focus. */
function draw() {
  const { kind, records, next, pages } = view;
  const ids = new Set(records.map((record) => record.id));
  for (const [id, row] of rows) {
    if (ids.has(id)) continue;
    row.remove();
    rows.delete(id);
  }
  const body = byId("rows");
  records.forEach((record, place) => {
    const row = drawRow(record);
    if (body.children[place] !== row) body.insertBefore(row, body.children[place] ?? null);
  });
  byId("table").hidden = !records.length;
  byId("empty").hidden = records.length > 0 || !pages;
  EMPTY[next ? "unfinished" : kind].forEach((text, place) => update(byId("empty").children[place], text));
  byId("more").hidden = !next;
  say(byId("list-note"), view.busy ? "Loading…" : describeList());
}

function describeList() {
  const { kind, records, next, pages } = view;
  if (!records.length && !next) return "";
  const count = `${number(records.length)} record${records.length === 1 ? "" : "s"}${next ? " so far" : ""}`;
  return `${count}${kind === "unknown" ? ", oldest first" : ""}${pages > 1 ? "; not updating while several pages are shown" : ""}`;
}

function drawRow(record) {
  if (!rows.has(record.id)) {
    const cells = ["td", "td", "td", "td", "td.number", "td.number"].map((cell) => element(cell));
    cells[0].append(element("button.mono"), element("div.muted"));
    const row = element("tr", cells);
    row.addEventListener("click", () => openRecord(record.id));
    rows.set(record.id, row);
  }
  const row = rows.get(record.id);
  const [key, request, caller, state, retries, since] = row.children;
  const notes = Object.entries(record.notes ?? {}).map(([name, value]) => `${name} ${value}`);
  const isReadable = record.state !== "unreadable";
  update(key.firstChild, record.key ?? record.id);
  update(key.lastChild, notes.join(" · "));
  update(request, element("div", isReadable ? `${record.method} ${record.path}` : record.error), element("div.muted", record.route));
  update(caller, record.caller || element("span.muted", "–"));
  update(state, badge(record.state), element("span.muted", record.cause));
  update(retries, record.retries);
  update(since, isReadable && age(record.changed_at, view.now));
  return row;
}

byId("states").addEventListener("click", ({ target }) => target.value && showState(target.value));
byId("route").addEventListener("change", () => showState(view.kind));
byId("more").addEventListener("click", () => load(view.next));
byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  const [key, caller] = ["search-key", "search-caller"].map((id) => byId(id).value.trim());
  show("search", () => search(key, caller));
});
byId("search-key").addEventListener("input", ({ target }) => {
  if (!target.value && view.kind === "search") showState("unknown");
});
byId("rows").addEventListener("keydown", (event) => {
  const row = event.target.closest("tr");
  const neighbour = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key];
  if (!neighbour) return;
  event.preventDefault();
  neighbour.querySelector("button").focus();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  byId("search-key").focus();
});
events.addEventListener("changed", () => load(""));
