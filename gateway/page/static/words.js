// How numbers and actors are written.

const rounded = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const amount = (value) => rounded.format(value < 10 ? Math.round(value * 10) / 10 : Math.round(value));
export const percent = (ratio) => `${amount(100 * ratio)}%`;
export const duration = (seconds) => (seconds < 1 ? `${amount(1000 * seconds)} ms` : `${amount(seconds)} s`);
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const actorName = (actor) => (actor === "kv_manager" ? "KV manager" : actor);

export function processName({ actor, rank }) {
  return rank === undefined ? `the ${actorName(actor)}` : `rank ${rank} of the ${actor}`;
}
