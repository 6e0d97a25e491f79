// Finished evaluations, and the rounds of `improve`.

import { badge, byId, html, percent, points, quiet, row, update } from "./dom.js";

const TONES = { better: "good", worse: "bad", inconclusive: "open", met: "good", "not met": "bad", "cannot tell": "open" };

const rate = ([value, low, high]) =>
  [html("b", {}, percent(value)), quiet(` ${points(low)}–${points(high)}`)];

const budget = ({ verdict, text }) => html("p", { class: "budget" }, badge(verdict, TONES[verdict]), ` ${text}`);

export function showRounds(rounds, kept) {
  const unsafe = (found) => (found.unsafe === null ? [] : html("div", { class: "quiet" }, `${percent(found.unsafe)} unsafe`));
  const cell = (found) => (found ? [html("b", {}, percent(found.success)), quiet(` of ${found.episodes}`), unsafe(found)].flat() : "–");
  byId("rounds").hidden = !rounds.length;
  update(byId("rounds").querySelector("tbody"), rounds, () => rounds.map((round) => row([
    round.number,
    round.audit ?? "–",
    ...[round.measured_before, round.measured, round.imagined].map(cell),
    [round.promoted ? badge("yes", "good") : badge("no", "bad"), html("p", { class: "quiet" }, round.reason)],
  ])));
  update(byId("kept"), kept, () => (kept.length ? [html("h4", {}, "The policy that is kept"), ...kept.map(budget)] : []));
}

export function showResults(results) {
  update(byId("results"), results, () => results.toReversed().map(card));
}

/** `lines` are pairs of a label and its rates. */
function table(lines) {
  return html("div", { class: "scroll" }, html("table", {},
    html("thead", {}, row(["Measured", "Success", "Unsafe", "Safe success", "Episodes"], "th")),
    html("tbody", {}, lines.map(([label, { rates, episodes }]) =>
      row([label, ...rates.map((found) => (found ? rate(found) : quiet("Not measured"))), episodes.toLocaleString("en")])))));
}

function safetyTable(lines) {
  const compared = lines.some(({ before }) => before);
  const change = ({ change, comparison }) => (comparison
    ? [`${change < 0 ? "" : "+"}${points(change)} points `, badge(comparison.verdict, TONES[comparison.verdict]), quiet(comparison.p)]
    : "–");
  return html("div", { class: "scroll" }, html("table", { class: "channels" },
    html("thead", {}, row(compared ? ["Measured", "Baseline", "Policy", "Change"] : ["Measured", "Policy"], "th")),
    html("tbody", {}, lines.map((line) => row(compared
      ? [line.name, line.before ? rate(line.before) : "–", rate(line.after), change(line)]
      : [line.name, rate(line.after)])))));
}

function card({ name, env, verdict, evidence, warnings, scores, safety, note, budgets }) {
  const parts = scores
    .flatMap(({ role, parts }) => parts.map((part) => [[`${part.name} `, quiet(role)], part]))
    .sort(([, first], [, second]) => first.name.localeCompare(second.name, "en", { numeric: true }));
  return html("section", { class: "card result" },
    html("div", { class: "bar" },
      html("h2", {}, name), quiet(env), verdict ? badge(`Verdict: ${verdict}`, `${TONES[verdict]} last`) : []),
    table(scores.map((score) => [html("span", { title: score.policy }, score.role), score])),
    html("p", { class: "quiet" }, `Ranges are 95 % intervals. ${evidence}`),
    safety.length ? safetyTable(safety) : [],
    note ? html("p", { class: "quiet" }, note) : [],
    budgets.map(budget),
    warnings.map((text) => html("p", { class: "warning" }, text)),
    parts.length ? html("details", {}, html("summary", {}, "Each environment and task"), table(parts)) : []);
}
