// A training run's curves.

import { ask } from "./api.js";
import { chart } from "./chart.js";
import { brief, byId, count, duration, html, offer, percent, quiet, update } from "./dom.js";

const SMALL = { width: 260, height: 110 };
const BY_CHANNEL = /^(unsafe|multiplier)\/(.*)$/s;
const share = (rate) => `${brief(100 * rate)} %`;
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

function draw(curves, key) {
  const { iteration, planned, seconds, success, others, worrying_gap: gap } = curves;
  const last = Math.max(1, iteration);
  const looked = Object.entries(success).filter(([, looks]) => looks.length);
  const width = byId("success-chart").clientWidth;
  const spent = seconds ? `, after ${duration(seconds)}` : "";
  update(byId("progress"), key, () => `Iteration ${iteration}${planned ? ` of ${planned}` : ""}${spent}`);
  update(byId("legend"), key, () => [
    ...looked.map(([source, looks]) => headline(source, "success", looks.at(-1))),
    success.measured.length ? "" : quiet("No real episode has been measured. train --eval.env ENV adds them."),
  ]);
  byId("gap").hidden = !gap;
  update(byId("gap"), gap, () =>
    `Imagined success is ${Math.round(100 * gap)} points above measured success. The policy may be exploiting the world.`);
  update(byId("success-chart"), [key, width], () => chart(looked.map(looksSeries("success")), {
    title: "Imagined and measured success against the iteration",
    width, height: 230, last, range: [0, 1], label: share,
  }));
  const drawn = Object.entries(others).filter(([name, points]) => points.length && !BY_CHANNEL.test(name));
  const tone = (group) => (group in success ? group : "plain");
  byId("more-curves").hidden = !drawn.length;
  update(byId("small-charts"), key, () => drawn.map(([name, points]) =>
    small(name, [{ tone: tone(name.split("/")[0]), points }], last)));
  byId("safety").hidden = !curves.unsafe;
  if (curves.unsafe) drawSafety(curves, key, width, last);
}

function drawSafety({ unsafe, budgets, others }, key, width, last) {
  const budgetOf = (channel) => Object.entries(budgets).find(([name]) => name.toLowerCase() === channel.toLowerCase())?.[1];
  const limit = (budget) => (budget === undefined ? [] : [{ tone: "bad budget", points: [[0, budget], [last, budget]] }]);
  const looked = Object.entries(unsafe).filter(([, looks]) => looks.length);
  const exploring = others["imagined/rollouts_unsafe"] ?? [];
  const series = [{ tone: "imagined exploring", points: exploring }, ...looked.map(looksSeries("unsafe")), ...limit(budgetOf("any"))];
  const highest = Math.max(0.05, ...series.flatMap(({ points, band = [] }) => [...points, ...band].map((point) => point.at(-1))));
  const figure = (tone, rate, text) => html("p", { class: tone }, html("b", {}, percent(rate)), text);
  update(byId("unsafe-legend"), key, () => [
    ...exploring.slice(-1).map(([, rate]) => figure("imagined", rate, " imagined unsafe while exploring")),
    ...looked.map(([source, looks]) => headline(source, "unsafe", looks.at(-1))),
    ...limit(budgetOf("any")).map(() => figure("bad", budgetOf("any"), " budget")),
  ]);
  update(byId("unsafe-chart"), [key, width], () => chart(series, {
    title: "Unsafe episodes against the iteration", width, height: 180, last, range: [0, 1.05 * highest], label: share,
  }));
  update(byId("safety-charts"), key, () => Object.entries(others).flatMap(([name, points]) => {
    const [, group, channel] = name.match(BY_CHANNEL) ?? [];
    if (!group || !points.length) return [];
    if (group === "multiplier") return small(`Multiplier for ${channel}`, [{ tone: "plain", points }], last);
    return small(`Imagined ${channel}`, [{ tone: "imagined", points }, ...limit(budgetOf(channel))], last, share);
  }));
}

function small(title, series, last, label = brief) {
  return html("figure", {},
    html("figcaption", {}, title, html("b", {}, label(series[0].points.at(-1)[1]))),
    chart(series, { title, ...SMALL, last, label }));
}

function headline(source, name, { [name]: rate, episodes, iteration }) {
  return html("p", { class: source },
    html("b", {}, percent(rate)), ` ${source} ${name} `,
    quiet(`in ${count(episodes, "episode")}, at iteration ${iteration}`));
}

function looksSeries(name) {
  return ([source, looks]) => ({
    tone: source,
    points: looks.map((look) => [look.iteration, look[name]]),
    band: source === "measured" ? looks.map((look) => [look.iteration, ...look.interval]) : [],
    notes: looks.map((look) =>
      `Iteration ${look.iteration}: ${percent(look[name])} ${source} ${name} in ${count(look.episodes, "episode")}`),
  });
}
