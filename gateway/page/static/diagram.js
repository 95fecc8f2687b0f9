// A card for each actor of one cast, with a row for each of its processes.

import { drawArrows } from "./arrows.js";
import { byId, html, mirror, say } from "./dom.js";
import { actorName, counted, processName } from "./words.js";

const JOBS = {
  tokenizer: "text to tokens",
  gateway: "serves HTTP",
  detokenizer: "tokens to text",
  kv_manager: "owns pages",
  scheduler: "plans steps",
  executor: "runs the model",
};
const cards = byId("cards");
let doomed = new Set(); // The pids that this page has asked to have killed, and has yet to see gone.

/** There are kill buttons only if there is an `onKill`. It gets the figure, and says whether it died. */
export function drawCast(lineup, gateway, traffic, onKill) {
  const figures = lineup?.figures.length ? lineup.figures : [gateway];
  doomed = new Set(figures.map(({ pid }) => pid).filter((pid) => doomed.has(pid)));
  mirror(cards, actorsOf(lineup), String, makeCard, (card, actor) => {
    const [, note, rows] = card.children;
    const own = figures.filter((figure) => figure.actor === actor).sort((a, b) => a.rank - b.rank);
    const restarts = own[0]?.restarts && counted(own[0].restarts, "restart");
    const facts = actor === "replica" ? [lineup.node, restarts] : [restarts || JOBS[actor]];
    say(note, own.length ? facts.filter(Boolean).join(" · ") : "starting");
    note.classList.toggle("eventful", Boolean(restarts));
    // A row outlasts its process, so that its button keeps the focus while the actor is replaced.
    if (own.length) mirror(rows, own, ({ rank }) => rank, makeRow, (row, figure) => showProcess(row, figure, onKill));
    else for (const row of rows.children) showAsDead(row, true);
  });
  drawArrows(traffic);
}

function actorsOf(lineup) {
  if (!lineup?.figures.length) return ["gateway"];
  return "node" in lineup ? ["gateway", "replica"] : Object.keys(JOBS);
}

function makeCard(actor) {
  const parts = [html("h3", {}, actorName(actor)), html("p", { class: "note" }), html("ul")];
  return html("div", { class: `card ${actor}`, role: "group", "aria-label": actorName(actor) }, ...parts);
}

function makeRow() {
  return html("li", {}, html("span"), html("button", { type: "button", class: "kill" }, "Kill"));
}

function showProcess(row, figure, onKill) {
  const [label, button] = row.children;
  const { pid, rank } = figure;
  say(label, rank !== undefined ? `rank ${rank}` : pid ? `pid ${pid}` : "not running");
  showAsDead(row, doomed.has(pid));
  button.hidden = !onKill;
  button.setAttribute("aria-label", `Kill ${processName(figure)}`);
  button.onclick = async () => {
    if (row.classList.contains("dead")) return;
    doomed.add(pid);
    showAsDead(row, true);
    if (!(await onKill(figure))) doomed.delete(pid);
  };
}

function showAsDead(row, dead) {
  row.classList.toggle("dead", dead);
  row.lastChild.setAttribute("aria-disabled", dead);
}
