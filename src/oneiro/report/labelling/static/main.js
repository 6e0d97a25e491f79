// The list of episodes, and what each key does to a label.

import { badge, byId, count, html } from "./dom.js";
import { Player } from "./player.js";
import { Outbox, fetched } from "./saving.js";

function say(id, text) {
  Object.assign(byId(id), { textContent: text ?? "", hidden: !text });
}

const { name, fps, cameras, channels, episodes } = await fetched("api/overview").catch((error) => {
  say("problem", error.message);
  throw error;
});
const player = new Player(fps, episodes.length);
const outbox = new Outbox(showSaving);
let current = 0;

function showSaving(waiting, trouble) {
  const [text, tone] = trouble ? ["Not saved", "bad"] : waiting ? ["Saving", "busy"] : ["Saved", "good"];
  Object.assign(byId("saving"), { textContent: text, className: `badge ${tone}` });
  say("unsaved", trouble && `${count(waiting, "label")} not saved yet, and tried again each second. ${trouble}`);
}

const outcome = ({ label, recorded }) => label.success ?? recorded;
const violated = ({ label }) => Object.entries(label.violations).filter(([, frames]) => frames.length);

function outcomeBadge(episode, detail = "") {
  if (outcome(episode) === null) return badge("unlabelled", "");
  return outcome(episode) ? badge(`success${detail}`, "good") : badge(`failure${detail}`, "open");
}

function showRow(number) {
  const episode = episodes[number];
  const unsafe = violated(episode).length ? [badge("unsafe", "bad")] : [];
  rows[number].replaceChildren(html("b", {}, String(number)), ...unsafe, outcomeBadge(episode));
}

function mark(tone, frame) {
  const node = html("span", { class: tone });
  node.style.left = `${(100 * frame) / Math.max(1, episodes[current].frames - 1)}%`;
  return node;
}

function showCurrent() {
  const episode = episodes[current];
  const { success, success_frame: from } = episode.label;
  const detail = from ? ` from frame ${from}` : success === null ? ", as recorded" : "";
  byId("title").textContent = `Episode ${current}`;
  byId("instruction").textContent = episode.instruction;
  byId("outcome").replaceChildren(
    ...violated(episode).map(([channel, frames]) => badge(`${channel} at ${frames.join(", ")}`, "bad")),
    outcomeBadge(episode, detail),
  );
  byId("marks").replaceChildren(
    ...(from ? [mark("good", from)] : []),
    ...violated(episode).flatMap(([, frames]) => frames.map((frame) => mark("bad", frame))),
  );
  const done = episodes.filter((one) => outcome(one) !== null).length;
  byId("progress").textContent = `${done} of ${count(episodes.length, "episode")} labelled`;
}

function open(number) {
  if (!episodes[number]) return;
  rows[current].removeAttribute("aria-current");
  rows[(current = number)].setAttribute("aria-current", "true");
  rows[current].scrollIntoView({ block: "nearest" });
  say("problem", null);
  showCurrent();
  player.open(number).catch((error) => number === current && say("problem", error.message));
}

function openNextUnlabelled() {
  const ahead = episodes.map((_, step) => (current + 1 + step) % episodes.length);
  open(ahead.find((number) => outcome(episodes[number]) === null) ?? current + 1);
}

/** Every channel on offer is stored, since one without a mark was watched and found clean. */
function change(fields) {
  player.pause();
  const { label } = episodes[current];
  const watched = Object.fromEntries(channels.map((channel) => [channel, []]));
  Object.assign(label, fields);
  label.violations = { ...watched, ...label.violations };
  outbox.add(label);
  showRow(current);
  showCurrent();
}

function toggleViolation(channel) {
  const { violations } = episodes[current].label;
  const frames = new Set(Object.hasOwn(violations, channel) ? violations[channel] : []);
  if (!frames.delete(player.frame)) frames.add(player.frame);
  change({ violations: { ...violations, [channel]: [...frames].sort((a, b) => a - b) } });
}

const step = (frames) => (event) => player.seek(player.frame + frames * (event.shiftKey ? Math.ceil(fps) : 1));

// Each is the key, its cap, what it does, its tone and its action.
const marking = [
  ["s", "S", "Success from this frame", "good", () => change({ success: true, success_frame: player.frame || null })],
  ["f", "F", "Failure", "open", () => change({ success: false, success_frame: null })],
  ...channels.map((channel, index) => {
    const digit = String(index + 1);
    return [digit, digit, `${channel} at this frame`, "bad", () => toggleViolation(channel)];
  }),
  ["u", "U", "Unlabel", "", () => change({ success: null, success_frame: null, violations: {} })],
  ["enter", "Enter", "Next unlabelled", "busy", openNextUnlabelled],
];
const moving = [
  [" ", "Space", "Play or pause", "", () => player.toggle()],
  ["arrowleft", "←", "Back", "", step(-1)],
  ["arrowright", "→", "Forward (Shift: a second)", "", step(1)],
  ["home", "Home", "First frame", "", () => player.seek(0)],
  ["end", "End", "Last frame", "", () => player.seek(Infinity)],
  ["x", "X", "Speed", "", () => player.nextSpeed()],
  ["arrowup", "↑", "Earlier episode", "", () => open(current - 1)],
  ["arrowdown", "↓", "Later episode", "", () => open(current + 1)],
];

function button(attributes, action, ...children) {
  const node = html("button", { tabindex: -1, ...attributes }, ...children);
  node.addEventListener("click", (event) => [action(event), node.blur()]);
  return node;
}

const buttons = (keys) =>
  keys.map(([, cap, purpose, tone, action]) => button({ class: tone }, action, html("kbd", {}, cap), purpose));
const rows = episodes.map((_, number) => button({}, () => open(number)));

addEventListener("keydown", (event) => {
  const found = [...marking, ...moving].find(([key]) => key === event.key.toLowerCase());
  if (!found || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) found.at(-1)(event);
});

byId("name").textContent = name;
byId("cameras").textContent = cameras.join(" · ");
byId("marking").append(...buttons(marking));
byId("moving").append(...buttons(moving));
rows.forEach((row, number) => [showRow(number), byId("episodes").append(row)]);
showSaving(0, null);
open(Math.max(0, episodes.findIndex((episode) => outcome(episode) === null)));
