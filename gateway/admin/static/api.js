// Calls to the records API. The token lives as long as the tab.

import { sentence } from "./dom.js";

const PATIENCE = 20_000;

export const token = {
  get: () => sessionStorage.getItem("idemgw.token"),
  set: (value) => sessionStorage.setItem("idemgw.token", value),
  forget: () => sessionStorage.removeItem("idemgw.token"),
};

/** Sends `locked` when the token is refused, and `changed` when a record has been acted on. */
export const events = new EventTarget();

export class ApiError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** A POST if there is a body, else a GET. */
export async function call(path, body) {
  const sent = token.get();
  const bytes = String.fromCharCode(...new TextEncoder().encode(sent ?? "")); // a header holds bytes, not text
  let response, answer;
  try {
    response = await fetch(`api/${path}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${bytes}`, ...(body && { "Content-Type": "application/json" }) },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(PATIENCE),
    });
    answer = await response.json();
  } catch {
    throw new ApiError("offline", "The gateway is not answering.");
  }
  if (response.ok) return answer;
  const error = new ApiError(answer.code, sentence(answer.detail ?? `the answer was ${response.status}`));
  if (["unauthorized", "api_off"].includes(error.code) && sent === token.get()) {
    events.dispatchEvent(new CustomEvent("locked", { detail: error }));
  }
  throw error;
}
