// Calls to the records API. The token lives as long as the tab.

export const token = {
  get: () => sessionStorage.getItem("idemgw.token"),
  set: (value) => sessionStorage.setItem("idemgw.token", value),
  forget: () => sessionStorage.removeItem("idemgw.token"),
};

/** Dispatches `locked` when the token is refused. */
export const events = new EventTarget();

export class ApiError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }

  get isLocked() {
    return ["unauthorized", "api_off"].includes(this.code);
  }

  /** After these, a change may or may not have been made. */
  get isOutage() {
    return ["offline", "store_unavailable"].includes(this.code);
  }
}

/** A POST if there is a body, else a GET. `patience` is in milliseconds. */
export async function call(path, { body, patience = 30_000 } = {}) {
  const sent = token.get();
  const bytes = String.fromCharCode(...new TextEncoder().encode(sent ?? "")); // a header holds bytes, not text
  let response, answer;
  try {
    response = await fetch(`api/${path}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${bytes}`, ...(body && { "Content-Type": "application/json" }) },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(patience),
    });
    answer = await response.json();
  } catch {
    throw new ApiError("offline", "The gateway is not responding.");
  }
  if (response.ok) return answer;
  // An error with no code comes from a proxy in front.
  const error = new ApiError(answer.code ?? "offline", answer.detail ?? `The response had status ${response.status}.`);
  if (error.isLocked && sent === token.get()) events.dispatchEvent(new CustomEvent("locked", { detail: error }));
  throw error;
}
