// The page's state is in its URL, so that links, Back and reload work.

export const FILTERS = ["route", "cause", "since", "until"];

const NAMES = ["list", ...FILTERS, "record"];
const listeners = [];

/** The current state. A search may hold a key or a caller, so it is kept in the history entry and not in the URL. */
export function here() {
  const given = new URLSearchParams(location.hash.slice(1));
  const place = Object.fromEntries(NAMES.map((name) => [name, given.get(name) ?? ""]));
  const list = ["in_progress", "failed"].includes(place.list) ? place.list : "";
  return { ...place, list, search: history.state?.search ?? null };
}

export function link(place) {
  const fragment = String(new URLSearchParams(NAMES.filter((name) => place[name]).map((name) => [name, place[name]])));
  return `${location.origin}${location.pathname}${fragment && `#${fragment}`}`;
}

export function go(changes, { replace = false } = {}) {
  const place = { ...here(), ...changes };
  const isSame = JSON.stringify(place) === JSON.stringify(here());
  history[replace || isSame ? "replaceState" : "pushState"]({ search: place.search }, "", link(place));
  follow();
}

export const onMove = (listener) => listeners.push(listener);

export function follow() {
  for (const listener of listeners) listener(here());
}

/** Reads a token from the URL fragment, which no server sees. Removes it at once, so that a copied link lacks it. */
export function takeToken() {
  if (!location.hash.startsWith("#token=")) return null;
  const given = location.hash.slice("#token=".length);
  history.replaceState(null, "", location.pathname);
  try {
    return decodeURIComponent(given);
  } catch {
    return given;
  }
}
