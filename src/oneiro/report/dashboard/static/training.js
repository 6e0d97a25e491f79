// A training run's curves.

import { ask } from "./api.js";
import { SMALL, chart, smallChart } from "./chart.js";
import { brief, byId, count, duration, html, offer, percent, quiet, update } from "./dom.js";
import { place, remember } from "./place.js";

const BY_CHANNEL = /^(unsafe|multiplier)\/(.*)$/s;
const share = (rate) => `${brief(100 * rate)} %`;
const menu = byId("training-choice");
let loaded = { key: null };

byId("more-curves").open = innerWidth > 3 * SMALL.width; // One below another, they fill many screens.
menu.addEventListener("change", () => {
  remember({ training: menu.value });
  document.dispatchEvent(new Event("chosen"));
});

export async function showTraining(trainings) {
  const training = trainings.find(({ name }) => name === place.get("training")) ?? trainings.at(-1);
  byId("training").hidden = !training;
  if (!training) return;
  offer(menu, trainings.map(({ name }) => name), training.name);
  update(byId("training-name"), [training.name, menu.hidden], () =>
    (menu.hidden && training.name !== "Training" ? `Training: ${training.name}` : "Training"));
  const key = JSON.stringify(training);
  if (key !== loaded.key) {
    const curves = await ask("curves", { training: training.name });
    if (!curves) return;
    loaded = { key, curves };
  }
  draw(loaded.curves, key);
}

function draw(curves, key) {
  const { iteration, planned, seconds, success, return: returns, others, worrying_gap: gap } = curves;
  const last = Math.max(1, iteration);
  const looked = Object.entries(success).filter(([, looks]) => looks.length);
  const width = byId("success-chart").clientWidth;
  const spent = seconds ? `, after ${duration(seconds)}` : "";
  update(byId("progress"), key, () => `Iteration ${iteration}${planned ? ` of ${planned}` : ""}${spent}`);
  update(byId("legend"), key, () => [
    ...looked.map(([source, looks]) => headline(source, "success", looks.at(-1))),
    ...returns.slice(-1).map(([at, value]) => html("p", { class: "return" },
      html("b", {}, brief(value)), " imagined return ", quiet(`at iteration ${at}`))),
    success.measured.length || !curves.can_measure ? "" : quiet("No real episode has been measured during training. train --eval.env ENV adds them."),
  ]);
  byId("gap").hidden = !gap;
  update(byId("gap"), gap, () =>
    `Imagined success is ${Math.round(100 * gap)} points above measured success. The policy may be exploiting the world model.`);
  // A return need not lie between 0 and 1, so it has an axis of its own.
  const values = returns.map(([, value]) => value);
  const [low, high] = [Math.floor(Math.min(0, ...values)), Math.ceil(Math.max(1, ...values))];
  const returned = { tone: "return", points: returns.map(([at, value]) => [at, (value - low) / (high - low)]) };
  update(byId("success-chart"), [key, width], () => chart([returned, ...looked.map(looksSeries("success"))], {
    title: "Imagined return, and imagined and measured success, against the iteration",
    width, height: 230, last, range: [0, 1], label: share,
    rightLabel: returns.length ? (level) => brief(low + level * (high - low)) : null,
  }));
  const drawn = Object.entries(others).filter(([name, points]) => points.length && !BY_CHANNEL.test(name));
  const tone = (group) => (group in success ? group : "plain");
  byId("more-curves").hidden = !drawn.length;
  update(byId("small-charts"), key, () => drawn.map(([name, points]) =>
    smallChart(name, [{ tone: tone(name.split("/")[0]), points }], { last })));
  byId("safety").hidden = !curves.unsafe;
  if (curves.unsafe) drawSafety(curves, key, width, last);
}

function drawSafety({ success, unsafe, budgets, others }, key, width, last) {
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
    success.measured.length && !unsafe.measured.length ? html("p", {}, "In real episodes: Not measured") : "",
    ...limit(budgetOf("any")).map(() => figure("bad", budgetOf("any"), " budget")),
  ]);
  update(byId("unsafe-chart"), [key, width], () => chart(series, {
    title: "Unsafe episodes against the iteration", width, height: 180, last, range: [0, 1.05 * highest], label: share,
  }));
  update(byId("safety-charts"), key, () => Object.entries(others).flatMap(([name, points]) => {
    const [, group, channel] = name.match(BY_CHANNEL) ?? [];
    if (!group || !points.length) return [];
    if (group === "multiplier") return smallChart(`Multiplier for ${channel}`, [{ tone: "plain", points }], { last });
    return smallChart(`Imagined ${channel}`, [{ tone: "imagined", points }, ...limit(budgetOf(channel))], { last, label: share });
  }));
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
