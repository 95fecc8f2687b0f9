// The model and the sampling fields. A field that is left empty is left to the model's defaults.

import { byId, html, mirror } from "./dom.js";

const [form, menu, toggle] = ["settings", "model", "show-settings"].map(byId);
let models = [];

toggle.onclick = () => unfold(form.hidden);

/** A model that has never been loaded has no task yet, and may turn out to chat. */
export function offerModels(all) {
  models = all.filter(({ task }) => task === "generate" || task === null);
  const names = models.flatMap(({ name, adapters }) => [name, ...adapters]);
  mirror(menu, names, String, (name) => html("option", { value: name }, name));
  menu.hidden = !names.length;
}

/** The one that is chosen, or whose adapter is. */
export function chosenModel() {
  return models.find(({ name, adapters }) => name === menu.value || adapters.includes(menu.value));
}

export function settingsAreValid() {
  if (!form.checkValidity()) unfold(true);
  return form.reportValidity();
}

export function requestFor(messages) {
  const numbers = [...new FormData(form)].filter(([, value]) => value !== "");
  const system = byId("system").value;
  return {
    model: menu.value,
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages],
    ...Object.fromEntries(numbers.map(([name, value]) => [name, Number(value)])),
  };
}

function unfold(open) {
  form.hidden = !open;
  toggle.setAttribute("aria-expanded", open);
}
