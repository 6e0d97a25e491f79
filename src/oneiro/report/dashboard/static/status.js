// Whether the run goes on, and the stage that it is in.

import { smallChart } from "./chart.js";
import { badge, byId, html, quiet, update } from "./dom.js";

const STATES = {
  empty: ["Waiting for a run", ""],
  running: ["Running", "busy"],
  waiting: ["Waiting for you", "open"],
  finished: ["Finished", "good"],
  stopped: ["Stopped", "bad"],
};

function ago(seconds) {
  const [size, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

export function showState(text, tone, detail = "") {
  update(byId("state-badge"), text, () => badge(text, tone));
  update(byId("last-write"), detail, () => detail);
}

/** `status` is null where a damaged file hides it. */
export function showStatus(status) {
  const { state, idle, round, waiting = [], progress } = status ?? {};
  showState(...STATES[state] ?? ["Unknown", "open"], state && idle !== null ? `Last wrote ${ago(idle)}` : "");
  const { stage, task, share, note, error, curves = {} } = progress ?? {};
  const heading = stage || (round ? `Round ${round.number} of ${round.of}` : state === "running" ? "Now" : "Where it stopped");
  byId("waiting").hidden = !(state === "empty" || (state === "running" && idle === null));
  byId("stage").hidden = state === "finished" || !(stage || task || round || error);
  update(byId("stage-name"), heading, () => heading);
  update(byId("task"), [task, share, note], () => (task
    ? [html("b", {}, task), html("progress", { value: share, "aria-label": task }), `${Math.floor(100 * share)} %`, quiet(note)]
    : []));
  const messages = [...waiting, ...(error ? [error] : [])];
  update(byId("stage-messages"), messages, () => messages.map((text) => html("p", { class: "warning" }, text)));
  update(byId("stage-charts"), curves, () => Object.entries(curves).map(([name, points]) =>
    smallChart(name, [{ tone: "busy", points: points.map(([done, value]) => [100 * done, value]) }], { last: 100, unit: " %" })));
}
