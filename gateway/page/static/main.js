// Hands each scene to the parts of the page.

import { chooseCast } from "./casts.js";
import { explainChaos, kill } from "./chaos.js";
import "./chat.js";
import { suitComposerTo } from "./composer.js";
import { drawCast } from "./diagram.js";
import { byId, say } from "./dom.js";
import { plot } from "./plots.js";
import { sampleOf, trafficOf } from "./rates.js";
import { scenes } from "./scenes.js";
import { chosenModel, offerModels } from "./settings.js";

let scene, before;

function show() {
  const model = chosenModel();
  const cast = chooseCast(scene.casts, model, show);
  suitComposerTo(model);
  drawCast(cast?.lineup, scene.gateway, cast ? trafficOf(cast, scene, before) : [], scene.allows_chaos && kill);
  say(byId("cast-problem"), cast?.lineup.problem ?? "");
}

async function watch() {
  for await (const next of scenes()) {
    [before, scene] = [scene, next];
    byId("house").hidden = false;
    offerModels(scene.models);
    explainChaos(scene);
    show();
    if (before) plot(sampleOf(scene, before));
  }
}

byId("model").onchange = show;
watch();
