// The API key. It goes into a header, and never into a URL or a cookie.

import { byId, say } from "./dom.js";

const STORED = "greenroom-key";
const [door, house, field, forget] = ["door", "house", "key", "forget-key"].map(byId);

let key = "";
keep(withStorage((storage) => storage.getItem(STORED)) ?? "");

forget.onclick = () => {
  keep("");
  location.reload();
};

export const keyHeaders = () => (key ? { Authorization: `Bearer ${key}` } : {});

export function askForKey() {
  say(byId("key-problem"), key ? "The server refused that key." : "");
  keep("");
  house.hidden = true;
  door.hidden = false;
  field.focus();
  return new Promise((resolve) => {
    door.onsubmit = (event) => {
      event.preventDefault();
      keep(field.value.trim());
      door.reset();
      door.hidden = true;
      resolve();
    };
  });
}

function keep(value) {
  key = value;
  forget.hidden = !key;
  withStorage((storage) => (key ? storage.setItem(STORED, key) : storage.removeItem(STORED)));
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // The browser blocks storage, so the key lasts until a reload.
  }
}
