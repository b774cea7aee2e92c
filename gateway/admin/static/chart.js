// Stacked bars of this gateway's decisions, made from the growth of its counters while the page is open.

import { byId, element, fill, number } from "./dom.js";

export const BEAT = 2000;

const WINDOW = 120_000;
const [WIDTH, HEIGHT] = [600, 100];
const STACKED = ["executed", "replayed", "refused", "unknown"]; // passed requests could dwarf these
const LABELS = { executed: "Executed", replayed: "Replayed", refused: "Refused", unknown: "Unknown", passed: "Passed through" };
const SERIES_OF = { executed: "executed", replayed: "replayed", passed: "passed", outcome_unknown: "unknown" };

let previous = null;
let samples = [];

export function addSample(gateway, totals) {
  const at = performance.now();
  const counts = Object.fromEntries(Object.keys(LABELS).map((series) => [series, 0]));
  // Counters cannot be compared across a restart, across gateways behind one address, or over a long pause.
  let comparable = previous?.gateway === gateway && at - previous.at < 5 * BEAT;
  for (const [decision, total] of Object.entries(comparable ? totals : {})) {
    const growth = total - (previous.totals[decision] ?? 0);
    comparable &&= growth >= 0;
    counts[SERIES_OF[decision] ?? "refused"] += growth;
  }
  if (comparable) samples.push({ from: previous.at, to: at, counts });
  samples = samples.filter((sample) => at - sample.from <= WINDOW);
  previous = { gateway, totals, at };
  draw(at);
}

const rate = (sample, series) => (sample.counts[series] * 1000) / (sample.to - sample.from);
const totalRate = (sample) => STACKED.reduce((sum, series) => sum + rate(sample, series), 0);

function draw(now) {
  const top = roundUp(Math.max(2, ...samples.map(totalRate)));
  const shapes = [0, HEIGHT / 2, HEIGHT].map((y) => shape("line", { x1: 0, x2: WIDTH, y1: y, y2: y }));
  for (const sample of samples) {
    const x = WIDTH * (1 - (now - sample.from) / WINDOW);
    const width = (0.75 * WIDTH * (sample.to - sample.from)) / WINDOW;
    let y = HEIGHT;
    for (const series of STACKED.filter((series) => sample.counts[series])) {
      const height = Math.max(1, (HEIGHT * rate(sample, series)) / top);
      y -= height;
      shapes.push(shape("rect", { class: `series-${series}`, x, y, width, height }));
    }
  }
  fill(byId("chart"), shapes);
  fill(byId("scale-top"), number(top));
  fill(byId("scale-middle"), number(top / 2));
  const latest = samples.length ? `${totalRate(samples.at(-1)).toFixed(1)} a second` : "Listening";
  fill(byId("rate"), `${latest} on this gateway`);
  const total = (series) => samples.reduce((sum, sample) => sum + sample.counts[series], 0);
  const entry = ([series, label]) => element(`li.series-${series}`, label, element("b", number(total(series))));
  fill(byId("legend"), Object.entries(LABELS).map(entry));
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}
