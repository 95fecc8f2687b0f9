// The conversation. It lives in this page alone, and each request carries all of it.

import { Answer } from "./answer.js";
import { offerStop, onMessage } from "./composer.js";
import { byId, html } from "./dom.js";
import { chosenModel, requestFor, settingsAreValid } from "./settings.js";

const [turns, welcome] = ["turns", "welcome"].map(byId);
let history = [];
let latest = null; // The last answer.
let running = null; // Aborts the one request that may be open.

onMessage(send);
for (const example of welcome.querySelectorAll("button")) {
  example.onclick = () => send(example.textContent, []) && turns.parentElement.focus();
}
byId("new-chat").onclick = () => {
  running?.abort();
  history = [];
  turns.replaceChildren();
  welcome.hidden = false;
};

export const markAnswer = (words) => latest?.mark(words);

function send(text, images) {
  if (running || !chosenModel() || !settingsAreValid()) return false;
  const message = { role: "user", content: images.length ? partsOf(text, images) : text };
  const [conversation, answer] = [history, new Answer(requestFor([...history, message]))];
  latest = answer;
  welcome.hidden = true;
  turns.append(question(text, images), answer.element);
  turns.parentElement.scrollTop = 0; // The end, since the scroller is upside down.
  run(async (signal) => {
    await answer.receive(signal, () => run((signal) => answer.compare(signal)));
    // A message that got no answer is left out, or one that was refused would spoil every later turn.
    if (answer.said.content) conversation.push(message, { role: "assistant", content: answer.said.content });
  });
  return true;
}

async function run(work) {
  if (running) return;
  running = new AbortController();
  offerStop(() => running.abort());
  try {
    await work(running.signal);
  } finally {
    running = null;
    offerStop(null);
  }
}

function partsOf(text, images) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

function question(text, images) {
  const pictures = images.map(({ url, name }) => html("img", { src: url, alt: name }));
  const words = html("div", { class: "prose", dir: "auto" }, text);
  return html("article", { class: "question" }, html("h3", { class: "unseen" }, "You"), ...pictures, words);
}
