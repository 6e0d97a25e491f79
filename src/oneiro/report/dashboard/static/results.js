// Finished evaluations, and the rounds of `improve`.

import { badge, byId, count, html, percent, quiet, row, update } from "./dom.js";

const TONES = { better: "good", worse: "bad", inconclusive: "open" };

export function showRounds(rounds) {
  const rate = (found) => (found ? [html("b", {}, percent(found.success)), quiet(` of ${found.episodes}`)] : "–");
  byId("rounds").hidden = !rounds.length;
  update(byId("rounds").querySelector("tbody"), rounds, () => rounds.map((round) => row([
    round.number,
    round.audit ?? "–",
    ...[round.measured_before, round.measured, round.imagined].map(rate),
    [round.promoted ? badge("yes", "good") : badge("no", "bad"), html("p", { class: "quiet" }, round.reason)],
  ])));
}

export function showResults(results) {
  update(byId("results"), results, () => results.toReversed().map(card));
}

function card({ name, env, verdict, evidence, warnings, scores }) {
  const rate = ([value, low, high]) =>
    [html("b", {}, percent(value)), quiet(` ${(100 * low).toFixed(1)}–${(100 * high).toFixed(1)}`)];
  const table = html("table", {},
    html("thead", {}, row(["Measured", "Success", "Unsafe", "Safe success", "Episodes"], "th")),
    html("tbody", {}, scores.map((score) => row([
      html("span", { title: score.policy }, score.role), ...score.rates.map(rate), count(score.episodes, "episode"),
    ]))));
  return html("section", { class: "card result" },
    html("div", { class: "bar" },
      html("h2", {}, name), quiet(env), verdict ? badge(`Verdict: ${verdict}`, `${TONES[verdict]} last`) : []),
    html("div", { class: "scroll" }, table),
    html("p", { class: "quiet" }, `Ranges are 95 % intervals. ${evidence}`),
    warnings.map((text) => html("p", { class: "warning" }, text)));
}
