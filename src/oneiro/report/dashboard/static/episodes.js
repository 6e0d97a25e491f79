// The list of recorded episodes, and which of them the viewer shows.

import { ask } from "./api.js";
import { badge, byId, count, html, offer, quiet, update } from "./dom.js";
import { place, remember, wholeNumber } from "./place.js";
import { isRunning, outcomeBadge, showEpisode } from "./viewer.js";

const menu = byId("records-choice");
const follow = byId("follow");
let records = place.get("records");
let number = wholeNumber("episode");
let before = wholeNumber("before") ?? 0; // Where this page of the list begins; 0 is the newest.
let older = null;

follow.checked = records === null;

function rememberPlace() {
  remember(follow.checked
    ? { records: null, episode: null, before: null, command: null }
    : { records, episode: number, before: before || null });
}

function choose(change) {
  const earlier = [records, number];
  change();
  if (records !== earlier[0] || number !== earlier[1]) remember({ command: null });
  rememberPlace();
  document.dispatchEvent(new Event("chosen"));
}

follow.addEventListener("change", () => choose(() => {}));
menu.addEventListener("change", () => choose(() => {
  [records, number, before, follow.checked] = [menu.value, null, 0, false];
}));
byId("older").addEventListener("click", () => choose(() => { [before, follow.checked] = [older, false]; }));
byId("newest").addEventListener("click", () => choose(() => { before = 0; }));

export async function showEpisodes(names, status, problems) {
  byId("episodes").hidden = !names.length;
  if (!names.length) return;
  if (follow.checked) before = 0;
  if (follow.checked ? records !== names.at(-1) : !names.includes(records)) {
    [records, number, before] = [names.at(-1), null, 0];
    remember({ command: null });
  }
  offer(menu, names, records);
  const asked = records;
  const page = await ask("episodes", { records, before });
  if (!page || asked !== records) return;
  problems.push(...page.problems);
  const stopped = status?.state === "stopped";
  const episodes = page.episodes.map((episode) => ({ ...episode, stopped }));
  // Among many that run at once, stay with one until it ends.
  const watching = episodes.some((episode) => episode.number === number && isRunning(episode));
  if (number === null || (follow.checked && !watching)) {
    number = (episodes.find(isRunning) ?? episodes[0])?.number ?? null;
  }
  older = page.older;
  byId("older").hidden = !older;
  byId("newest").hidden = !before;
  update(byId("episode-count"), page.total, () => `${count(page.total, "episode")} recorded`);
  showList(episodes);
  rememberPlace();
  const opened = number;
  if (!await showEpisode(records, number, stopped) && number === opened) number = null; // It is gone.
}

function showList(episodes) {
  const list = byId("episode-list");
  const focused = list.contains(document.activeElement) ? document.activeElement.value : null;
  const looks = episodes.map((episode) => [episode.began, episode.number, episode.outcome, isRunning(episode), episode.stopped]);
  update(list, looks, () => episodes.map(entry));
  for (const button of list.children) {
    button.setAttribute("aria-current", Number(button.value) === number);
    if (button.value === focused) button.focus({ preventScroll: true });
  }
}

function entry(episode) {
  const button = html("button", { value: episode.number },
    html("b", {}, episode.label), quiet(`${episode.number} · ${episode.env}`),
    html("span", {}, episode.unsafe ? badge("unsafe", "bad") : [], outcomeBadge(episode)));
  button.addEventListener("click", () => choose(() => { [number, follow.checked] = [episode.number, false]; }));
  return button;
}
