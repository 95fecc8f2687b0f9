// A chat's chunks, each once and in order, over as many connections as that takes.

import { call, pause, Refusal } from "./api.js";

const WAITS_MS = [0, 100, 250, 500, 1000, 2000, 4000, 8000, 8000, 8000]; // Before each try since the last event.
const COMING_BACK = [502, 503]; // What a proxy or a starting server says.

export async function* chunksOf(request, signal, onCut = () => {}) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const headers = {};
  for (let tries = 0; tries < WAITS_MS.length; tries++) {
    try {
      for await (const { id, data } of eventsOf(await call("v1/chat/completions", { body, headers, signal }))) {
        if (data === "[DONE]") return;
        const chunk = JSON.parse(data);
        if (chunk.error) throw new Refusal(chunk.error.message);
        headers["Last-Event-ID"] = id;
        tries = 0;
        yield chunk;
      }
    } catch (error) {
      signal.throwIfAborted();
      const resuming = "Last-Event-ID" in headers;
      if (error instanceof Refusal && !(resuming && COMING_BACK.includes(error.status))) throw error;
    }
    onCut();
    await Promise.race([pause(WAITS_MS[tries]), new Promise((resolve) => (signal.onabort = resolve))]);
  }
  throw new Error("The server can't be reached.");
}

/** An event that a cut leaves unfinished is dropped, and comes again after the resume. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  try {
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const blocks = (rest + piece.value).split("\n\n");
      rest = blocks.pop();
      yield* blocks.map(fieldsOf).filter((event) => event.data);
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

function fieldsOf(block) {
  return Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s, 2)));
}
