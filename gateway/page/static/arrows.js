// The messages between the cards. The style sheet places the cards, and the arrows follow.

import { byId, html, mirror, say, svg } from "./dom.js";
import { actorName, amount } from "./words.js";

const [cards, canvas] = ["cards", "arrows"].map(byId);
const [GAP_PX, LANE_PX, LABEL_PX, DETOUR_PX] = [4, 7, 12, 18];

// These are drawn even when nothing passes. Any other pair gets an arrow while it has messages.
const USUAL = [
  ["gateway", "tokenizer"], ["tokenizer", "gateway"], ["gateway", "scheduler"],
  ["scheduler", "kv_manager"], ["kv_manager", "scheduler"], ["scheduler", "executor"], ["executor", "scheduler"],
  ["scheduler", "detokenizer"], ["detokenizer", "gateway"], ["gateway", "replica"], ["replica", "gateway"],
].map(([from, to]) => ({ from, to, rate: 0 }));

const keyOf = ({ from, to }) => `${from} ${to}`;
let latest = [];

new ResizeObserver(() => drawArrows(latest)).observe(cards);

export function drawArrows(traffic) {
  latest = traffic;
  const boxes = new Map([...cards.children].map((card) => [card.dataset.key, boxOf(card)]));
  const all = new Map([...USUAL, ...traffic.filter(({ rate }) => rate)].map((flow) => [keyOf(flow), flow]));
  const flows = [...all.values()].filter(({ from, to }) => boxes.has(from) && boxes.has(to));
  mirror(canvas, flows, keyOf, makeArrow, (arrow, { from, to, rate }) => {
    const [line, head, label] = arrow.children;
    const shared = all.has(keyOf({ from: to, to: from }));
    const { path, tip, degrees, beside } = route(boxes.get(from), boxes.get(to), shared, [...boxes.values()]);
    arrow.classList.toggle("busy", rate > 0);
    line.setAttribute("d", path);
    line.setAttribute("stroke-width", 1.5 + Math.min(2, Math.log10(1 + rate)));
    head.setAttribute("transform", `translate(${tip}) rotate(${degrees})`);
    label.setAttribute("transform", `translate(${beside})`);
    say(label, rate ? amount(rate) : "");
  });
  mirror(byId("traffic"), flows, keyOf, () => html("li"), (item, { from, to, rate }) => {
    say(item, `${actorName(from)} to ${actorName(to)}: ${amount(rate)}`);
  });
}

function makeArrow() {
  return svg("g", {}, svg("path", { class: "line" }), svg("path", { class: "head", d: "M0,0L-8,-5V5Z" }), svg("text"));
}

function boxOf({ offsetLeft, offsetTop, offsetWidth, offsetHeight }) {
  const [reachX, reachY] = [offsetWidth / 2, offsetHeight / 2];
  return { x: offsetLeft + reachX, y: offsetTop + reachY, reachX, reachY };
}

/** Straight from edge to edge, keeping to the left if an arrow comes the other way. */
function route(from, to, shared, boxes) {
  const isBetween = ({ x, y }) => y === from.y && y === to.y && (x - from.x) * (x - to.x) < 0;
  if (boxes.some(isBetween)) return detour(from, to);
  const angle = Math.atan2(to.y - from.y, to.x - from.x);
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  const at = (along, left) => [from.x + along * cos + left * sin, from.y + along * sin - left * cos];
  const inside = ({ reachX, reachY }) => Math.min(reachX / Math.abs(cos), reachY / Math.abs(sin)) + GAP_PX;
  const [start, end] = [inside(from), Math.hypot(to.x - from.x, to.y - from.y) - inside(to)];
  const lane = shared ? LANE_PX : 0;
  return {
    path: `M${at(start, lane)}L${at(end - 7, lane)}`,
    tip: at(end, lane),
    degrees: (angle * 180) / Math.PI,
    beside: at((start + end) / 2, lane + LABEL_PX * (1 + 0.6 * Math.abs(sin))),
  };
}

/** Under the card that lies between the two. The one that goes right encloses the one that goes left. */
function detour(from, to) {
  const side = Math.sign(to.x - from.x);
  const [startX, endX] = [from.x - LANE_PX, to.x + LANE_PX];
  const edge = from.y + from.reachY + GAP_PX;
  const floor = edge + DETOUR_PX + side * LANE_PX;
  return {
    path: `M${startX},${edge}V${floor}H${endX}V${edge + 7}`,
    tip: [endX, edge],
    degrees: -90,
    beside: [endX - side * 5 * LABEL_PX, floor],
  };
}
