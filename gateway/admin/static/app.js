// Signing in and out, the theme, and the beat that keeps the page current.

import { call, events, token } from "./api.js";
import { BEAT } from "./chart.js";
import { byId, say } from "./dom.js";
import { showOffline, showOverview } from "./overview.js";
import { offerRoutes, refreshList, showState } from "./records.js";

let session = 0; // a beat that belongs to an earlier sign-in stops

async function signIn(value) {
  const mine = ++session;
  token.set(value);
  try {
    await look();
  } catch (error) {
    if (mine === session) askForToken(error.message);
    return;
  }
  if (mine !== session) return;
  byId("token").value = "";
  byId("sign-in").hidden = true;
  byId("app").hidden = false;
  showState("unknown");
  while (mine === session) {
    await new Promise((resolve) => setTimeout(resolve, BEAT));
    if (mine === session && !document.hidden) await look().then(refreshList, showOffline);
  }
}

async function look() {
  const overview = await call("overview");
  showOverview(overview);
  offerRoutes(overview.routes);
}

function askForToken(message) {
  session += 1;
  token.forget();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  byId("app").hidden = true;
  byId("sign-in").hidden = false;
  say(byId("sign-in-error"), message);
  byId("token").select();
  byId("token").focus();
}

/** A fragment is never sent to a server. It is taken out of the address at once, so that it is not copied on. */
function takeTokenFromAddress() {
  if (!location.hash.startsWith("#token=")) return null;
  const given = location.hash.slice("#token=".length);
  history.replaceState(null, "", location.pathname);
  try {
    return decodeURIComponent(given);
  } catch {
    return given;
  }
}

function start() {
  const given = takeTokenFromAddress() || token.get();
  if (given) signIn(given);
  else askForToken("");
}

events.addEventListener("locked", ({ detail }) => {
  askForToken(detail.code === "api_off" ? detail.message : "The gateway does not accept that token.");
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byId("token").value.trim());
});
byId("sign-out").addEventListener("click", () => {
  token.forget();
  location.reload(); // nothing that was shown stays in the page
});

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("idemgw.theme") ?? "";
byId("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  localStorage.setItem("idemgw.theme", root.dataset.theme);
});

addEventListener("hashchange", start);
start();
