// The list of episodes, and what each key does to a label.

import { byId, count, html, quiet, update } from "./dom.js";
import { badges, outcome, strip, suggestion, summary } from "./marks.js";
import { Player } from "./player.js";
import { Silence, Sync, applied } from "./saving.js";

const sync = new Sync({ onOverview, onSaved, onStatus });
const conflicts = new Set();
let dataset = null; // As the server has it, without the changes that wait.
let player = null;
let rows = [];
let current = 0;
let heldKeys = []; // Pressed before the episode's first frame was shown.
let loadFailure = null;
let trouble = null;

function say(id, text) {
  update(byId(id), text, () => text || []);
  byId(id).hidden = !text;
}

/** With the changes that are not saved yet. */
function episodeAt(number) {
  const episode = dataset.episodes[number];
  return { ...episode, label: sync.waiting.filter((change) => change.episode === number).reduce(applied, episode.label) };
}

function onOverview(overview) {
  const hashes = ({ episodes }) => episodes.map(({ hash }) => hash);
  if (dataset && String(hashes(dataset)) !== String(hashes(overview))) {
    if (!sync.waiting.length) location.reload();
    throw new Error("The server now has other episodes.");
  }
  dataset = overview;
  update(byId("marking"), [dataset.channels, !dataset.model], () => buttons(marking()));
  if (player) return showAll();
  player = new Player(dataset.fps, hashes(dataset));
  rows = dataset.episodes.map((_, number) => button({}, () => { heldKeys = []; open(number); }));
  rows.forEach((row) => byId("episodes").append(row));
  byId("name").textContent = dataset.name;
  byId("cameras").textContent = dataset.cameras.join(" · ");
  byId("moving").append(...buttons([...moving, ...leaving]));
  open(Math.max(0, dataset.episodes.findIndex((episode) => outcome(episode) === null)));
  showAll();
}

function onSaved(number, { label, conflict }) {
  dataset.episodes[number].label = label;
  if (conflict) conflicts.add(number);
  showRow(number);
  showCurrent();
}

function onStatus(latest) {
  const recovered = !latest && (trouble || loadFailure instanceof Silence);
  trouble = latest;
  if (recovered && loadFailure) open(current);
  showStatus();
}

function showStatus() {
  const waiting = new Set(sync.waiting.map(({ episode }) => episode)).size;
  let [text, tone] = ["Saved", "good"];
  if (trouble) [text, tone] = [waiting ? "Not saved" : "Not connected", "bad"];
  else if (conflicts.size) [text, tone] = ["Conflict", "bad"];
  else if (waiting || heldKeys.length) [text, tone] = [waiting ? "Saving" : "Waiting for the frame", "busy"];
  say("saving", text);
  byId("saving").className = `badge ${tone}`;
  say("unsaved", trouble && waiting && `${count(waiting, "label")} not saved yet, and tried again each second. ${trouble}`);
  say("problem", trouble ? !waiting && trouble : loadFailure?.message ?? dataset?.model?.failure);
  say("conflict", conflicts.size &&
    `Another tab had just given episode ${[...conflicts].join(", ")} another outcome, so yours was not saved. ` +
    "The page now shows the saved one. Press S, F or U there to settle it.");
}

function showRow(number) {
  const episode = episodeAt(number);
  update(rows[number], [episode.label, episode.recorded, episode.suggested], () => [html("b", {}, String(number)), ...summary(episode)]);
}

function showCurrent() {
  const episode = episodeAt(current);
  byId("title").textContent = `Episode ${current}`;
  update(byId("instruction"), episode.instruction, () => episode.instruction);
  for (const [source, text, marks] of [["label", "outcome", "marks"], ["recorded", "recorded", "recorded-marks"]]) {
    update(byId(text), episode, () => badges(episode, source));
    update(byId(marks), episode, () => strip(episode, source));
  }
  showSuggestion(episode);
  const { success, violations } = episode.recorded;
  byId("recorded-lane").hidden = success === null && !Object.keys(violations).length;
  const done = rows.filter((_, number) => outcome(episodeAt(number)) !== null).length;
  byId("progress").textContent = `${done} of ${count(rows.length, "episode")} labelled`;
}

function showSuggestion(episode) {
  const absent = dataset.model?.waiting ? "Waiting for the model" : "None";
  byId("suggested-lane").hidden = !dataset.model || outcome(episode) !== null;
  update(byId("suggested"), [episode, absent], () => (episode.suggested ? badges(episode, "suggested") : quiet(absent)));
  update(byId("suggested-marks"), episode, () => (episode.suggested ? strip(episode, "suggested") : []));
}

function showAll() {
  rows.forEach((_, number) => showRow(number));
  showCurrent();
}

async function open(number) {
  if (!rows[number]) return;
  rows[current].removeAttribute("aria-current");
  rows[(current = number)].setAttribute("aria-current", "true");
  rows[current].scrollIntoView({ block: "nearest" });
  loadFailure = null;
  showCurrent();
  showStatus();
  try {
    if (!await player.open(number)) return;
  } catch (error) {
    [loadFailure, heldKeys] = [error, []];
  }
  while (player.ready && heldKeys.length) heldKeys.shift()();
  showStatus();
}

function openNextUnlabelled() {
  const ahead = rows.map((_, step) => (current + 1 + step) % rows.length);
  open(ahead.find((number) => outcome(episodeAt(number)) === null) ?? current + 1);
}

/** Every channel on offer is stored, since one without a mark was watched and found clean. */
function change({ outcome = null, marked = {}, unmarked = {} }) {
  const { hash, label: { success, success_frame } } = episodeAt(current);
  const watched = Object.fromEntries(dataset.channels.map((channel) => [channel, []]));
  player.pause();
  if (outcome) conflicts.delete(current);
  sync.add({ episode: current, hash, outcome, seen: { success, success_frame }, marked: { ...watched, ...marked }, unmarked });
  showRow(current);
  showCurrent();
}

function markSuccess() {
  change({ outcome: { success: true, success_frame: player.frame || episodeAt(current).label.success_frame } });
}

/** Nobody confirms what they have not been shown, so until then the key goes to the deciding frame. */
function confirmSuggestion() {
  const episode = episodeAt(current);
  const suggested = suggestion(episode);
  if (!suggested) return;
  const deciding = suggested.success_frame ?? episode.frames - 1;
  if (player.furthest < deciding) return player.seek(deciding);
  change({ outcome: suggested });
  openNextUnlabelled();
}

function toggleViolation(channel) {
  const { violations } = episodeAt(current).label;
  const isMarked = Object.hasOwn(violations, channel) && violations[channel].includes(player.frame);
  change({ [isMarked ? "unmarked" : "marked"]: { [channel]: [player.frame] } });
}

function unlabel() {
  change({ outcome: { success: null, success_frame: null }, unmarked: episodeAt(current).label.violations });
}

const step = (frames) => (event) => player.seek(player.frame + frames * (event.shiftKey ? Math.ceil(dataset.fps) : 1));

// Each is the key, its cap, what it does, its tone and its action.
const marking = () => [
  ...(dataset.model ? [["c", "C", "Confirm the suggestion", "imagined", confirmSuggestion]] : []),
  ["s", "S", "Success from this frame", "good", markSuccess],
  ["f", "F", "Failure", "open", () => change({ outcome: { success: false, success_frame: null } })],
  ...dataset.channels.map((channel, index) => {
    const digit = String(index + 1);
    return [digit, digit, `${channel} at this frame`, "bad", () => toggleViolation(channel)];
  }),
  ["u", "U", "Unlabel", "", unlabel],
];
const moving = [
  [" ", "Space", "Play or pause", "", () => player.toggle()],
  ["arrowleft", "←", "Back", "", step(-1)],
  ["arrowright", "→", "Forward (Shift: a second)", "", step(1)],
  ["home", "Home", "First frame", "", () => player.seek(0)],
  ["end", "End", "Last frame", "", () => player.seek(Infinity)],
  ["x", "X", "Speed", "", () => player.nextSpeed()],
];
const leaving = [
  ["arrowup", "↑", "Earlier episode", "", () => open(current - 1)],
  ["arrowdown", "↓", "Later episode", "", () => open(current + 1)],
  ["enter", "Enter", "Next unlabelled", "busy", openNextUnlabelled],
];

/** Keys wait for the frame, in order. Only leaving an episode needs none, and a confirmation never waits. */
function press(entry, event) {
  const act = () => entry.at(-1)(event);
  if (player.ready || (leaving.includes(entry) && !heldKeys.length)) act();
  else if (!loadFailure && entry.at(-1) !== confirmSuggestion) heldKeys.push(act);
  showStatus();
}

function button(attributes, action, ...children) {
  const node = html("button", { tabindex: -1, ...attributes }, ...children);
  node.addEventListener("click", (event) => [action(event), node.blur()]);
  return node;
}

const buttons = (entries) => entries.map((entry) => {
  const [, cap, purpose, tone] = entry;
  return button({ class: tone }, (event) => press(entry, event), html("kbd", {}, cap), purpose);
});

addEventListener("keydown", (event) => {
  const entry = player && [...marking(), ...moving, ...leaving].find(([key]) => key === event.key.toLowerCase());
  if (!entry || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) press(entry, event);
});

sync.run();
