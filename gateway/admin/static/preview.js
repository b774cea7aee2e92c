// What a bulk release would take, in the shape that the API gives, and how that is shown.

import { call } from "./api.js";
import { element, isolated, mono, notice, terms, withAttributes } from "./dom.js";
import { filtersOf } from "./filters.js";
import { count, number, time } from "./text.js";

const SAMPLE = 20;

export function previewMatching(place, force) {
  const states = [place.list === "failed" ? "failed" : "unknown"];
  return call("records/preview", { body: { ...filtersOf(place), states, force } });
}

export async function previewSelected(records, force) {
  const chosen = records.filter((record) => force || record.actions.release === "allowed");
  const starts = chosen.map((record) => Date.parse(record.started_at)).sort((one, other) => one - other);
  const tally = (field) =>
    Object.fromEntries([...Map.groupBy(chosen, (record) => record[field])].map(([name, some]) => [name, some.length]));
  return {
    records: chosen.map(({ id, attempt, state }) => ({ id, attempt, state })),
    sample: chosen.slice(0, SAMPLE),
    causes: tally("cause"),
    routes: tally("route"),
    first_started_at: starts[0],
    last_started_at: starts.at(-1),
    left_out: { running: records.length - chosen.length, may_have_acted: 0, unreadable: 0 },
    is_complete: true,
  };
}

export function describePreview(preview) {
  const { records, sample, left_out: left } = preview;
  const leftOut = [
    left.running > 0 && `${number(left.running)} that may still be running`,
    left.may_have_acted > 0 && `${number(left.may_have_acted)} with evidence that the backend acted`,
    left.unreadable > 0 && `${number(left.unreadable)} that cannot be read`,
  ].filter(Boolean);
  const more = records.length - sample.length;
  return [
    terms([
      ["Causes", shares(preview.causes)],
      ["Routes", shares(preview.routes)],
      ["First started", records.length > 0 && time(preview.first_started_at)],
      ["Last started", records.length > 0 && time(preview.last_started_at)],
      ["Left out", leftOut.length > 0 && leftOut.map((line) => element("div", line))],
    ]),
    sample.length > 0 &&
      withAttributes(
        element("ul.sample", sample.map(line), more > 0 && element("li.muted", `and ${number(more)} more`)),
        { tabindex: 0 },
      ),
    records.some((record) => record.state === "failed") &&
      notice("warn", "A request can fail after it has acted.", "Check the backend before you release failed records."),
    !preview.is_complete &&
      notice("info", "More records match.", `Release these ${count(records.length, "record")}, and then do it again.`),
  ];
}

function shares(counts) {
  const largestFirst = Object.entries(counts).sort((one, other) => other[1] - one[1]);
  return (
    largestFirst.length > 0 &&
    largestFirst.map(([name, size]) => element("span.share", isolated(name || "none"), " ", element("b", number(size))))
  );
}

const line = (record) => element("li", mono(record.key), element("span.muted", isolated(record.caller)));
