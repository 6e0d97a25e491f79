// One episode: its timeline, and the frames, video, actions and state of the chosen command.

import { address, ask } from "./api.js";
import { badge, byId, count, duration, html, quiet, row, update } from "./dom.js";
import { remember, wholeNumber } from "./place.js";

const TONES = { success: "good", failure: "bad", lost: "open" };
const SILENCE_SECONDS = 60;
const TIMELINE_ROWS = 200;
const MAX_MARKS = 200;

const slider = byId("slider");
let shown = {};

export const isRunning = (episode) => !episode.outcome && !episode.stopped && episode.idle < SILENCE_SECONDS;

export function outcomeBadge(episode) {
  if (episode.outcome) return badge(episode.outcome, TONES[episode.outcome] ?? "");
  if (episode.stopped) return badge("unfinished", "open");
  return isRunning(episode) ? badge("running", "busy") : badge("idle", "");
}

/** Gives whether the episode is there. `stopped` says that its writer has ended. */
export async function showEpisode(records, number, stopped) {
  if (shown.records !== records || shown.number !== number) {
    shown = { records, number, steps: [], offset: 0 };
  }
  let answer;
  do {
    const began = shown.episode?.began ?? "";
    answer = number !== null && await ask("steps", { records, episode: number, offset: shown.offset, began });
    if (!answer) break;
    if (answer.episode.began !== began) shown.steps = [];
    Object.assign(shown, { episode: { ...answer.episode, stopped }, offset: answer.offset, steps: shown.steps.concat(answer.steps) });
  } while (answer.steps.length > 1);
  byId("viewer").hidden = !answer;
  if (answer) draw();
  return Boolean(answer);
}

function choose(position) {
  byId("follow").checked = false;
  remember({ records: shown.records, episode: shown.number, command: position });
  if (shown.episode) draw();
}

slider.addEventListener("input", () => choose(slider.valueAsNumber));

function draw() {
  const { records, episode, steps } = shown;
  const latest = steps.length - 1;
  const position = Math.min(wholeNumber("command") ?? latest, latest);
  const step = steps[position];
  const identity = [records, episode.number, episode.began];
  const source = (name) => address(`media/${encodeURIComponent(name)}`, { records, episode: episode.number, began: episode.began });

  update(byId("instruction"), identity, () => episode.instruction || "No instruction");
  update(byId("outcome"), [episode.outcome, isRunning(episode), episode.stopped], () => outcomeBadge(episode));
  const about = [
    episode.env, episode.label, count(episode.steps || (steps.at(-1)?.step ?? 0), "step"),
    `began ${new Date(1000 * episode.began).toLocaleString()}`,
  ].join(" · ");
  update(byId("about"), about, () => about);
  update(byId("reason"), episode.reason, () => episode.reason);
  byId("reason").hidden = !episode.reason;

  Object.assign(slider, { max: Math.max(0, latest), value: position });
  showCameras(episode.cameras, steps.findLast((found, n) => n <= position && found.frames.length), identity, source);
  update(byId("action-video"), [identity, position], () =>
    (step?.video
      ? clip(source(step.video), `Video of command ${step.index}, ${step.command}`, true)
      : html("p", { class: "absent quiet" }, "A command has a video only if it rendered several frames.")));
  update(byId("episode-video"), [identity, episode.video], () =>
    (episode.video ? [html("h4", {}, "The whole episode"), clip(source(episode.video), "The whole episode", false)[0]] : []));
  update(byId("marks"), [identity, latest], () => marks(steps));
  showTimeline(steps, position, identity);
  update(byId("actions"), [identity, position], () => actions(step, steps[position - 1], episode.action_names));
  update(byId("state"), [identity, position], () => (step?.state ?? []).map((value, n) =>
    html("div", {}, html("dt", {}, episode.state_names[n] ?? n), html("dd", {}, fixed(value)))));
}

/** The pictures are kept and only their sources change, so that they do not flicker. */
function showCameras(names, step, identity, source) {
  const cameras = byId("cameras");
  update(cameras, [names, step?.frames.length], () => (step
    ? step.frames.map((_, view) => html("figure", {}, html("img", { alt: `Camera ${names[view]}` }), html("figcaption")))
    : quiet("No frame has been rendered.")));
  step?.frames.forEach((name, view) => {
    const [picture, caption] = cameras.children[view].children;
    update(caption, [identity, name], () => {
      picture.src = source(name);
      return [html("b", {}, names[view] ?? view), ` at step ${step.step}`];
    });
  });
}

function clip(source, title, plays) {
  const caption = html("figcaption", {}, title);
  if (source.includes(".webp?")) return [html("img", { src: source, alt: title }), caption];
  const autoplay = plays && !matchMedia("(prefers-reduced-motion: reduce)").matches;
  const video = html("video", { src: source, "aria-label": title, playsinline: "", preload: "auto" });
  // The browser's controls would cover a small picture, so a clip that loops has none until clicked.
  video.addEventListener("click", () => { if (!video.controls) video.controls = true; });
  return [Object.assign(video, { muted: true, loop: plays, autoplay, controls: !autoplay }), caption];
}

/** One for each command, or in a long episode for several. A violation is never hidden. */
function marks(steps) {
  const size = Math.ceil(steps.length / MAX_MARKS) || 1;
  return Array.from({ length: Math.ceil(steps.length / size) }, (_, n) => {
    const part = steps.slice(n * size, (n + 1) * size);
    const unsafe = part.some((step) => step.violations.length);
    const mark = html("span", { class: unsafe ? "bad" : part.some((step) => step.success) ? "good" : "" });
    mark.addEventListener("click", () => choose(n * size));
    return mark;
  });
}

function showTimeline(steps, position, identity) {
  const [box, body] = [byId("timeline-box"), byId("timeline").tBodies[0]];
  const first = Math.max(0, position - (position % TIMELINE_ROWS));
  const part = steps.slice(first, first + TIMELINE_ROWS);
  update(body, [identity, first, part.length], () => part.map((step, n) => {
    const events = step.violations.map((name) => badge(name, "bad"));
    if (step.success) events.push(badge("success", "good"));
    if (step.truncated) events.push(badge("step limit", ""));
    const took = step.seconds === null ? "" : duration(step.seconds);
    const line = row([step.index, step.command, step.step, duration(step.time), took, events]);
    line.addEventListener("click", () => choose(first + n));
    return line;
  }));
  const line = body.rows[position - first];
  if (!line || line.classList.contains("chosen")) return;
  body.querySelector(".chosen")?.classList.remove("chosen");
  line.classList.add("chosen");
  const [top, bottom] = [line.offsetTop - line.offsetHeight, line.offsetTop + line.offsetHeight];
  box.scrollTop = Math.min(top, Math.max(box.scrollTop, bottom - box.clientHeight));
}

/** Action t is taken at step t, and leads to step t + 1. */
function actions(step, previous, names) {
  const chunk = step?.actions ?? [];
  if (!chunk.length) return quiet("This command ran none.");
  // A record may lack the command before, or the end of a very long chunk.
  const first = previous?.index === step.index - 1 ? previous.step : step.step - chunk.length;
  return html("table", {},
    html("thead", {}, row(["Step", ...chunk[0].map((_, n) => names[n] ?? n)], "th")),
    html("tbody", {}, chunk.map((action, n) => row([first + n, ...action.map(fixed)]))));
}

const fixed = (value) => (value === null ? "not finite" : value.toFixed(3));
