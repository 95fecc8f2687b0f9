// Where a message is written, and its images are picked, pasted or dropped.

import { byId, html, say } from "./dom.js";

const [form, field, picker, attached] = ["composer", "message", "files", "attached"].map(byId);
const [attach, send, stop, problem] = ["attach", "send", "stop", "composer-problem"].map(byId);

attach.onclick = () => picker.click();
picker.onchange = () => addImages([...picker.files]).then(() => (picker.value = ""));
field.onpaste = (event) => addImages([...event.clipboardData.files]);
form.ondragover = (event) => event.preventDefault();
form.ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  addImages([...event.dataTransfer.files]);
};
field.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};

/** `take` gets the text and the images, and returns whether it has taken them. */
export function onMessage(take) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const images = [...attached.querySelectorAll("img")].map(({ src, alt }) => ({ url: src, name: alt }));
    if (!(field.value.trim() || images.length) || !take(field.value, images)) return;
    field.value = "";
    attached.replaceChildren();
    say(problem, "");
  };
}

/** Until it is called again with nothing, there is a stop button in place of the one that sends. */
export function offerStop(onStop) {
  if ([send, stop].includes(document.activeElement)) field.focus({ preventScroll: true });
  stop.onclick = onStop;
  stop.hidden = !onStop;
  send.hidden = Boolean(onStop);
}

export function suitComposerTo(model) {
  field.disabled = send.disabled = !model;
  field.placeholder = model ? "Write a message" : "None of this server's models can chat";
  attach.hidden = !model || model.takes_images === false;
}

async function addImages(files) {
  for (const file of files) {
    try {
      if (attach.hidden) throw new Error("this model doesn't read images");
      if (!picker.accept.split(",").includes(file.type)) throw new Error("it isn't a PNG, JPEG, WebP or GIF image");
      attached.append(thumbnail(file.name, await dataUrlOf(file)));
      say(problem, "");
    } catch (error) {
      say(problem, `${file.name} can't be added: ${error.message}.`);
    }
  }
}

function thumbnail(name, url) {
  const remove = html("button", { type: "button", "aria-label": `Remove ${name}` }, "×");
  const item = html("li", {}, html("img", { src: url, alt: name }), remove);
  remove.onclick = () => {
    item.remove();
    field.focus();
  };
  return item;
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("it can't be read"));
    reader.readAsDataURL(file);
  });
}
