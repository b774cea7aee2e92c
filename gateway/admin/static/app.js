// Signing in and out. Each other part of the page starts itself when it is imported.

import { follow, takeToken } from "./address.js";
import { call, events, token } from "./api.js";
import { byId, say } from "./dom.js";
import { setWatching } from "./watch.js";
import "./bulk.js";
import "./drawer.js";
import "./list.js";
import "./overview.js";
import "./theme.js";

function enter() {
  byId("token").value = "";
  byId("sign-in").hidden = true;
  byId("app").hidden = false;
  follow();
  setWatching(true);
}

function askForToken(message) {
  token.forget();
  setWatching(false);
  byId("app").hidden = true;
  byId("sign-in").hidden = false;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  say(byId("sign-in-error"), message);
  byId("token").select();
  byId("token").focus();
}

/** The token is forgotten only if it is refused. While the gateway is down, the page says so and keeps trying. */
function start() {
  const given = takeToken();
  if (given) token.set(given);
  if (!token.get()) askForToken("");
  else if (byId("app").hidden) enter();
  else follow();
}

events.addEventListener("locked", ({ detail }) => {
  askForToken(detail.code === "api_off" ? detail.message : "The gateway does not accept that token.");
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  call("overview").then(enter, (error) => error.isLocked || say(byId("sign-in-error"), error.message));
});
byId("sign-out").addEventListener("click", () => {
  token.forget();
  history.replaceState(null, "", location.pathname);
  location.reload(); // nothing that was shown stays in the page
});
addEventListener("popstate", start);
start();
