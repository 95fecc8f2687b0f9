// Asks the server how it is doing, once a second, and only while the page can be seen.

import { call, pause, Refusal } from "./api.js";
import { byId, say } from "./dom.js";
import { askForKey } from "./key.js";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 10_000;

export async function* scenes() {
  for (;;) {
    while (document.hidden) await new Promise((resolve) => (document.onvisibilitychange = resolve));
    const next = pause(INTERVAL_MS);
    try {
      const scene = await (await call("scene", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
      report("serving", "Live");
      yield scene;
    } catch (error) {
      if (error.status === 401) {
        report("", "Locked");
        await askForKey();
        continue;
      }
      report("failed", error instanceof Refusal ? error.message : "The server doesn't answer");
    }
    await next;
  }
}

function report(state, words) {
  byId("connection").dataset.state = state;
  say(byId("connection"), words);
  document.body.classList.toggle("stale", state === "failed");
}
