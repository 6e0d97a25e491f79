// Asks for news every second, and at once when the user chooses something.

import { Refusal, ask } from "./api.js";
import { byId, html, update } from "./dom.js";
import { showEpisodes } from "./episodes.js";
import { showResults, showRounds } from "./results.js";
import { showTraining } from "./training.js";

const PAUSE_MS = 1000;
let wake = () => {};
let hurried = false;

for (const name of ["chosen", "visibilitychange"]) {
  document.addEventListener(name, () => { hurried = true; wake(); });
}
addEventListener("resize", () => wake());

async function refresh() {
  const problems = [];
  const noting = (promise) => promise.catch((error) => {
    if (!(error instanceof Refusal)) throw error;
    problems.push(error.message);
  });
  const overview = await noting(ask("overview"));
  if (overview) {
    const { name, trainings, records, results, rounds, kept } = overview;
    document.title = `Oneiro: ${name}`;
    update(byId("name"), name, () => name);
    byId("waiting").hidden = [trainings, records, results, rounds].some((part) => part.length);
    problems.push(...overview.problems);
    showRounds(rounds, kept);
    showResults(results);
    await Promise.all([showTraining(trainings), showEpisodes(records, problems)].map(noting));
  }
  update(byId("problems"), problems, () => problems.map((text) => html("p", { class: "warning" }, text)));
}

function showConnection(text, tone) {
  update(byId("connection"), text, () => text);
  byId("connection").className = `badge ${tone}`;
}

for (;;) {
  hurried = false;
  if (!document.hidden) {
    try {
      await refresh();
      showConnection("Live", "good");
    } catch (error) {
      console.error(error);
      showConnection("Not connected. Trying again", "bad");
    }
  }
  if (!hurried) await new Promise((resolve) => { wake = resolve; setTimeout(resolve, PAUSE_MS); });
}
