// Stacked bars of this gateway's decisions, made from the growth of its counters while the page is open.

import { byId, element, update, withAttributes } from "./dom.js";
import { number } from "./text.js";
import { BEAT } from "./watch.js";

const WINDOW = 120_000;
const [WIDTH, HEIGHT, GAP] = [600, 100, 2.5];
const STACKED = ["executed", "replayed", "refused", "unknown"]; // passed requests could dwarf these
const LABELS = {
  executed: "Executed",
  replayed: "Replayed",
  refused: "Refused",
  unknown: "Unknown",
  passed: "Passed through",
};
const SERIES_OF = { executed: "executed", replayed: "replayed", passed: "passed", outcome_unknown: "unknown" };

let previous = null;
let samples = [];

/** A long pause, as in a hidden tab, gives one wide sample: the average over that time. */
export function addSample(gateway, totals) {
  const at = Date.now();
  if (previous && at - previous.at < BEAT / 2 && at >= previous.at) return; // too short to give a rate
  const growth = (decision) => (totals[decision] ?? 0) - (previous.totals[decision] ?? 0);
  // Counters cannot be compared across a restart, or across gateways behind one address.
  if (
    previous?.gateway === gateway &&
    at > previous.at &&
    Object.keys(previous.totals).every((name) => growth(name) >= 0)
  ) {
    const counts = Object.fromEntries(Object.keys(LABELS).map((series) => [series, 0]));
    for (const decision of Object.keys(totals)) counts[SERIES_OF[decision] ?? "refused"] += growth(decision);
    samples.push({ from: previous.at, to: at, counts });
  }
  previous = { gateway, totals, at };
  drawChart();
}

const rate = (sample, series) => (sample.counts[series] * 1000) / (sample.to - sample.from);
const totalRate = (sample) => STACKED.reduce((sum, series) => sum + rate(sample, series), 0);

export function drawChart() {
  const now = Date.now();
  const start = now - WINDOW;
  const x = (at) => (WIDTH * Math.max(0, at - start)) / WINDOW;
  samples = samples.filter((sample) => sample.to > start);
  const top = roundUp(Math.max(2, ...samples.map(totalRate)));
  update(
    byId("chart"),
    unwatched(start, now).map(([from, to]) =>
      shape("rect", { class: "series-none", x: x(from), width: x(to) - x(from), height: HEIGHT }),
    ),
    [0, HEIGHT / 2, HEIGHT].map((y) => shape("line", { x1: 0, x2: WIDTH, y1: y, y2: y })),
    samples.map((sample) => bar(sample, x(sample.from), x(sample.to), top)),
  );
  update(byId("scale-top"), number(top));
  update(byId("scale-middle"), number(top / 2));
  const latest = samples.findLast((sample) => now - sample.to < BEAT);
  update(byId("rate"), latest ? `${totalRate(latest).toFixed(1)} a second on this gateway` : "");
  const total = (series) =>
    samples.reduce((sum, each) => sum + rate(each, series) * (each.to - Math.max(each.from, start)), 0) / 1000;
  const entry = ([series, label]) =>
    element(`li.series-${series}`, label, element("b", number(Math.round(total(series)))));
  update(byId("legend"), Object.entries(LABELS).map(entry), element("li.series-none", "No data"));
}

/** The periods that no sample covers. They must not look like times with no traffic. */
function unwatched(start, now) {
  const ends = [start, ...samples.map((sample) => sample.to)];
  return ends.map((end, place) => [end, samples[place]?.from ?? now]).filter(([from, to]) => to - from > BEAT / 2);
}

function bar(sample, left, right, top) {
  const style = sample.to - sample.from > 3 * BEAT ? " average" : "";
  let y = HEIGHT;
  return STACKED.filter((series) => sample.counts[series]).map((series) => {
    const height = Math.max(1, (HEIGHT * rate(sample, series)) / top);
    y -= height;
    return shape("rect", {
      class: `series-${series}${style}`,
      x: left,
      y,
      width: Math.max(1, right - left - GAP),
      height,
    });
  });
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

const shape = (tag, attributes) =>
  withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
