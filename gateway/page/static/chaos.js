// What a kill button does, and the line under the diagram that tells of it.

import { call, Refusal } from "./api.js";
import { markAnswer } from "./chat.js";
import { byId, say } from "./dom.js";
import { actorName, processName } from "./words.js";

const note = byId("chaos-note");
let offer = "";

export function explainChaos({ allows_chaos, casts }) {
  const onRay = casts.some(({ lineup }) => "node" in lineup);
  const words = allows_chaos
    ? "Kill any actor in the middle of an answer. The answer goes on, unchanged."
    : onRay
      ? "These replicas are on Ray, so their actors can't be seen or killed from here."
      : "Start the server with --allow-chaos to get a kill button on each actor.";
  if (words !== offer) say(note, (offer = words));
}

export async function kill(figure) {
  try {
    await call("chaos", { body: { pid: figure.pid } });
  } catch (error) {
    say(note, error instanceof Refusal ? error.message : "The server doesn't answer.");
    return false;
  }
  say(note, `Sent SIGKILL to ${processName(figure)}, pid ${figure.pid}.`);
  markAnswer(`${actorName(figure.actor)} killed`);
  return true;
}
