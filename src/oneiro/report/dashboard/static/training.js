// A training run's curves.

import { ask } from "./api.js";
import { chart } from "./chart.js";
import { brief, byId, count, duration, html, offer, percent, quiet, update } from "./dom.js";

const SMALL = { width: 260, height: 110 };
const menu = byId("training-choice");
let chosen = null; // Until the user chooses, the latest.
let loaded = { key: null };

byId("more-curves").open = innerWidth > 3 * SMALL.width; // One below another, they fill many screens.
menu.addEventListener("change", () => {
  chosen = menu.value;
  document.dispatchEvent(new Event("chosen"));
});

export async function showTraining(trainings) {
  const training = trainings.find(({ name }) => name === chosen) ?? trainings.at(-1);
  byId("training").hidden = !training;
  if (!training) return;
  offer(menu, trainings.map(({ name }) => name), training.name);
  const key = JSON.stringify(training);
  if (key !== loaded.key) {
    const curves = await ask("curves", { training: training.name });
    if (!curves) return;
    loaded = { key, curves };
  }
  draw(loaded.curves, key);
}

function draw({ iteration, planned, seconds, success, others, worrying_gap: gap }, key) {
  const last = Math.max(1, iteration);
  const looked = Object.entries(success).filter(([, looks]) => looks.length);
  const width = byId("success-chart").clientWidth;
  const spent = seconds ? `, after ${duration(seconds)}` : "";
  update(byId("progress"), key, () => `Iteration ${iteration}${planned ? ` of ${planned}` : ""}${spent}`);
  update(byId("legend"), key, () => [
    ...looked.map(([source, looks]) => headline(source, looks.at(-1))),
    success.measured.length ? "" : quiet("No real episode has been measured. train --eval.env ENV adds them."),
  ]);
  byId("gap").hidden = !gap;
  update(byId("gap"), gap, () =>
    `Imagined success is ${Math.round(100 * gap)} points above measured success. The policy may be exploiting the world.`);
  update(byId("success-chart"), [key, width], () => chart(looked.map(successSeries), {
    title: "Imagined and measured success against the iteration",
    width, height: 230, last, range: [0, 1], label: (rate) => `${Math.round(100 * rate)} %`,
  }));
  const drawn = Object.entries(others).filter(([, points]) => points.length);
  const tone = (group) => (group in success ? group : "plain");
  byId("more-curves").hidden = !drawn.length;
  update(byId("small-charts"), key, () => drawn.map(([name, points]) => html("figure", {},
    html("figcaption", {}, name, html("b", {}, brief(points.at(-1)[1]))),
    chart([{ tone: tone(name.split("/")[0]), points }], { title: name, ...SMALL, last }))));
}

function headline(source, { success, episodes, iteration }) {
  return html("p", { class: source },
    html("b", {}, percent(success)), ` ${source} success `,
    quiet(`in ${count(episodes, "episode")}, at iteration ${iteration}`));
}

function successSeries([source, looks]) {
  return {
    tone: source,
    points: looks.map((look) => [look.iteration, look.success]),
    band: source === "measured" ? looks.map((look) => [look.iteration, ...look.interval]) : [],
    notes: looks.map((look) =>
      `Iteration ${look.iteration}: ${percent(look.success)} ${source} success in ${count(look.episodes, "episode")}`),
  };
}
