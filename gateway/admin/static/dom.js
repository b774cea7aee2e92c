// Building the page. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

/** Control characters and bidirectional overrides could disguise a value, so they are spelled out. */
export function visible(text) {
  return String(text).replace(/[^\P{C}\n\t]/gu, (letter) => `\\u{${letter.codePointAt(0).toString(16)}}`);
}

/** `element("p.muted", "text", child)`. Children that are empty, null or false are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  return fill(made, ...children);
}

export function fill(parent, ...children) {
  const kept = children.flat().filter((child) => child || child === 0);
  parent.replaceChildren(...kept.map((child) => (child instanceof Node ? child : visible(child))));
  return parent;
}

/** Like `fill`, for content with no listeners. What is unchanged stays, and with it a selection or a click under way. */
export function update(parent, ...children) {
  const wanted = fill(parent.cloneNode(false), ...children);
  if (!wanted.isEqualNode(parent)) parent.replaceChildren(...wanted.childNodes);
}

/** Shows a message in its place, or hides the place. */
export function say(place, message) {
  place.hidden = !message;
  update(place, message);
}

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
export const number = (value) => value.toLocaleString("en-US");
export const time = (when) => `${new Date(when).toISOString().slice(0, 19).replace("T", " ")} UTC`;
export const badge = (state) => element(`span.badge.${state}`, state.replace("_", " "));

export function age(since, now) {
  const seconds = Math.max(0, Math.floor((new Date(now) - new Date(since)) / 1000));
  const [minutes, hours, days] = [60, 3600, 86400].map((size) => Math.floor(seconds / size));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${seconds % 60}s` : `${seconds}s`;
}
