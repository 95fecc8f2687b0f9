// Which cast the diagram shows, where there are several models or replicas.

import { byId, html, mirror, say } from "./dom.js";
import { castKey } from "./rates.js";

const list = byId("casts");
let pinned = null; // The key of the one that the reader has picked.
let shown = null;

/** Until the reader picks one, it is a replica of the chat's model, and a busy one if there is any. */
export function chooseCast(casts, model, onPick) {
  const own = casts.filter(({ lineup }) => lineup.model === model?.name);
  const busy = own.filter(({ running }) => running);
  const suited = [busy, own, casts].find((some) => some.length) ?? [];
  const withKey = (some, key) => some.find((cast) => castKey(cast) === key);
  const cast = withKey(casts, pinned) ?? withKey(suited, shown) ?? suited[0];
  shown = cast && castKey(cast);

  const replicated = new Set(casts.filter(({ lineup }) => lineup.replica).map(({ lineup }) => lineup.model));
  list.hidden = casts.length < 2 && cast?.lineup.state === "serving";
  mirror(list, casts, castKey, (one) => chip(castKey(one), onPick), (button, { lineup, running }) => {
    const [name, details] = button.children;
    const activity = lineup.state === "serving" ? `${running} running` : lineup.state;
    const replica = replicated.has(lineup.model) && `replica ${lineup.replica}`;
    say(name, lineup.model);
    say(details, [replica, lineup.role, activity].filter(Boolean).join(" · "));
    details.dataset.state = lineup.state;
    button.setAttribute("aria-pressed", button.dataset.key === shown);
  });
  return cast;
}

function chip(key, onPick) {
  const button = html("button", { type: "button" }, html("b"), html("span", { class: "state" }));
  button.onclick = () => {
    pinned = pinned === key ? null : key;
    onPick();
  };
  return button;
}
