// Calls to the server. Paths are relative, so that a proxy may put the page under a prefix.

import { keyHeaders } from "./key.js";

/** The server answered, with an error. Anything else that `call` throws means that it didn't answer. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A GET, or a POST of `body`. */
export async function call(path, { body, headers, signal } = {}) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { ...keyHeaders(), ...(body && { "Content-Type": "application/json" }), ...headers },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Refusal(reply?.error?.message ?? `The server answered with HTTP ${response.status}.`, response.status);
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
