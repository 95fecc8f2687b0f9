// One answer as it arrives: its reasoning, its text, and a mark wherever an actor was killed.

import { html, say } from "./dom.js";
import { chunksOf } from "./stream.js";
import { amount, counted, duration } from "./words.js";

export class Answer {
  said = { reasoning: "", content: "" };
  #request;
  #seed;
  #finish;
  #parts = {
    reasoning: html("div", { class: "prose", dir: "auto" }),
    content: html("div", { class: "prose content", dir: "auto" }),
  };
  #latest = this.#parts.content;
  #thought = html("details", { open: "", hidden: "" }, html("summary", {}, "Reasoning"), this.#parts.reasoning);
  #facts = html("span");
  #verdict = html("span", { class: "verdict" });
  #problem = html("p", { class: "problem" });
  #footer = html("footer", { class: "note" }, this.#facts, this.#verdict);

  constructor(request) {
    this.#request = request;
    const speaker = html("h3", {}, request.model);
    const parts = [speaker, this.#thought, this.#parts.content, this.#problem, this.#footer];
    this.element = html("article", { class: "answer" }, ...parts);
  }

  /** `onCompare` is what the button under the finished answer does. */
  async receive(signal, onCompare) {
    const startedMs = performance.now();
    let firstMs, tokens;
    this.element.setAttribute("aria-busy", true);
    try {
      for await (const chunk of chunksOf(this.#request, signal, () => say(this.#facts, "Reconnecting…"))) {
        firstMs ??= performance.now();
        tokens = chunk.usage?.completion_tokens;
        this.#take(chunk);
      }
      const rate = tokens > 1 && `${amount((1000 * (tokens - 1)) / (performance.now() - firstMs))} a second`;
      const cutOff = this.#finish === "length" ? ", the limit" : "";
      this.#sumUp(counted(tokens, "token") + cutOff, rate, `first in ${duration((firstMs - startedMs) / 1000)}`);
    } catch (error) {
      this.#sumUp(signal.aborted && "Stopped");
      if (!signal.aborted) say(this.#problem, error.message);
    }
    this.element.setAttribute("aria-busy", false);
    if (this.said.content || this.said.reasoning) {
      const button = html("button", { type: "button" }, "Compare with a second run");
      button.onclick = onCompare;
      this.#verdict.before(button);
    }
  }

  /** The words come from the style sheet, so they are no part of the answer when it is copied. */
  mark(words) {
    if (this.element.getAttribute("aria-busy") !== "true") return;
    this.#latest.append(html("mark", { role: "img", "aria-label": words }));
  }

  /** Asks again with the same seed. An answer that was stopped is compared as far as it goes. */
  async compare(signal) {
    const again = { reasoning: "", content: "" };
    const parts = Object.keys(again);
    this.#judge("", "Running again…");
    try {
      for await (const { choices } of chunksOf({ ...this.#request, seed: this.#seed }, signal)) {
        for (const part of parts) again[part] += choices[0]?.delta[part] ?? "";
        if (!this.#finish && parts.every((part) => again[part].length >= this.said[part].length)) break;
      }
      const asFar = (part) => (this.#finish ? again[part] : again[part].slice(0, this.said[part].length));
      if (parts.every((part) => asFar(part) === this.said[part])) this.#judge("same", "The same, to the letter");
      else this.#judge("other", "The second run differs");
    } catch (error) {
      this.#judge("other", signal.aborted ? "" : error.message);
    }
  }

  #take({ seed, choices: [choice] }) {
    this.#seed = seed;
    this.#finish ??= choice?.finish_reason;
    say(this.#facts, "");
    for (const [part, element] of Object.entries(this.#parts)) {
      const text = choice?.delta[part];
      if (!text) continue;
      this.said[part] += text;
      this.#latest = element;
      if (element.lastChild instanceof Text) element.lastChild.appendData(text);
      else element.append(text);
    }
    this.#thought.hidden = !this.said.reasoning;
  }

  #sumUp(...facts) {
    say(this.#facts, [...facts, this.#seed !== undefined && `seed ${this.#seed}`].filter(Boolean).join(" · "));
  }

  #judge(outcome, words) {
    this.#verdict.dataset.outcome = outcome;
    say(this.#verdict, words);
  }
}
