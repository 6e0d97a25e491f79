// Asks for news every second, and at once when the user chooses something.

import { Refusal, ask } from "./api.js";
import { byId, html, update } from "./dom.js";
import { showEpisodes } from "./episodes.js";
import { showResults, showRounds } from "./results.js";
import { showState, showStatus } from "./status.js";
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
    const { name, status, trainings, records, results, rounds, kept } = overview;
    document.title = `Oneiro: ${name}`;
    update(byId("name"), name, () => name);
    showStatus(status);
    problems.push(...overview.problems);
    showRounds(rounds, kept);
    showResults(results);
    await Promise.all([showTraining(trainings), showEpisodes(records, status, problems)].map(noting));
  }
  update(byId("problems"), problems, () => problems.map((text) => html("p", { class: "warning" }, text)));
}

for (;;) {
  hurried = false;
  if (!document.hidden) {
    try {
      await refresh();
    } catch (error) {
      console.error(error);
      showState("Not connected. Trying again", "bad");
    }
  }
  if (!hurried) await new Promise((resolve) => { wake = resolve; setTimeout(resolve, PAUSE_MS); });
}
