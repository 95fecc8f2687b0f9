// The last minute of the server's load.

import { byId, html, say, svg } from "./dom.js";
import { amount, duration, percent } from "./words.js";

const WINDOW_S = 60;
const LONGEST_STEP_S = 5; // Samples further apart, as when the tab was hidden, aren't joined.

// `least` is the lowest top of the scale, so that an idle server's noise isn't drawn large.
const PLOTS = [
  { title: "Output tokens", lines: { output: "a second" }, spell: amount, least: 10 },
  { title: "Between tokens", lines: { betweenTokens: "mean" }, spell: duration, least: 0.01 },
  { title: "Queue", lines: { running: "running", waiting: "waiting" }, spell: amount, least: 2 },
  { title: "Prompt tokens", lines: { prompt: "a second", cached: "cached" }, spell: amount, least: 10 },
  { title: "To the first token", lines: { firstToken: "mean" }, spell: duration, least: 0.1 },
  { title: "KV cache", lines: { cache: "in use" }, spell: percent, least: 0.01 },
];

const painters = PLOTS.map(addPlot);
let samples = [];

export function plot(sample) {
  samples = [...samples.filter(({ timeS }) => timeS < sample.timeS && timeS >= sample.timeS - WINDOW_S), sample];
  for (const paint of painters) paint();
}

function addPlot({ title, lines, spell, least }) {
  const series = Object.entries(lines).map(([name, words], at) => {
    const [value, area, line] = [html("b", {}, "–"), svg("path", { class: "area" }), svg("path", { class: "line" })];
    const dots = svg("path", { class: "line dots" });
    const colour = { class: `series-${at}`, "data-series": name };
    const [legend, marks] = [html("span", colour, value, ` ${words}`), svg("g", colour, area, line, dots)];
    return { name, value, area, line, dots, legend, marks };
  });
  const scale = html("span", { class: "scale", "aria-hidden": true });
  const frame = { viewBox: `0 0 ${WINDOW_S} 1`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  const canvas = svg("svg", frame, ...series.map(({ marks }) => marks).reverse());
  const caption = html("figcaption", {}, html("h3", {}, title), html("p", {}, ...series.map(({ legend }) => legend)));
  byId("plots").append(html("figure", {}, caption, html("div", { class: "canvas" }, canvas, scale)));

  return () => {
    const peak = Math.max(...series.flatMap(({ name }) => samples.map((sample) => sample[name])));
    const top = roundUp(Math.max(least, peak));
    say(scale, spell(top));
    canvas.setAttribute("aria-label", `${title} in the last minute: at most ${spell(peak)}`);
    for (const { name, value, area, line, dots } of series) {
      const latest = samples.findLast((sample) => sample[name] !== null);
      say(value, latest ? spell(latest[name]) : "–");
      const runs = runsOf(name, top);
      line.setAttribute("d", runs.map((run) => `M${run[0]}L${run.join("L")}`).join(""));
      dots.setAttribute("d", runs.map((run) => (run.length === 1 ? `M${run[0]}h0` : "")).join(""));
      area.setAttribute("d", runs.map((run) => `M${run[0][0]},1L${run.join("L")}V1Z`).join(""));
    }
  };
}

/** The stretches of a series with no gap in them, as points. */
function runsOf(name, top) {
  const runs = [];
  samples.forEach((sample, at) => {
    if (sample[name] === null) return;
    const before = samples[at - 1];
    if (!before || before[name] === null || sample.timeS - before.timeS > LONGEST_STEP_S) runs.push([]);
    runs.at(-1).push([WINDOW_S + sample.timeS - samples.at(-1).timeS, 1 - sample[name] / top]);
  });
  return runs;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((digit) => digit * power >= value) ?? 10);
}
