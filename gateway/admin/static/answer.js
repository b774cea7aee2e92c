// The response that an operator types to resolve a record.

import { ApiError } from "./api.js";
import { byId } from "./dom.js";

const [type, body, isEmpty] = ["answer-type", "answer-body", "answer-empty"].map(byId);

export function typedAnswer() {
  const headers = byId("answer-headers")
    .value.split("\n")
    .filter((line) => line.trim())
    .map(parseHeader);
  const text = isEmpty.checked ? "" : body.value || null; // a forgotten body is refused, not stored as an empty one
  const hasType = headers.some(([name]) => name.toLowerCase() === "content-type");
  if (text && !hasType) headers.unshift(["Content-Type", type.value]);
  return { status: byId("answer-status").valueAsNumber, headers, body: text };
}

function parseHeader(line) {
  const colon = line.indexOf(":");
  if (colon < 0) throw new ApiError("invalid", `The header line “${line}” has no colon. Write each as Name: value.`);
  return [line.slice(0, colon).trim(), line.slice(colon + 1).trim()];
}

export function prepareAnswer() {
  body.disabled = type.disabled = isEmpty.checked;
}

isEmpty.addEventListener("change", prepareAnswer);
