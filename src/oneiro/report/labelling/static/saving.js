// Sending labels to the server, in order, until each is on its disk.

const RETRY_MS = 1000;

export async function fetched(path, options = {}) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Run `oneiro label` again with " +
                    `--port ${location.port}, and leave this page open.`);
  });
  const answer = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export class Outbox {
  #waiting = new Map();

  /** `report` hears how many labels wait, and what keeps them waiting. */
  constructor(report) {
    this.report = report;
    addEventListener("beforeunload", (event) => this.#waiting.size && event.preventDefault());
  }

  add(label) {
    const idle = !this.#waiting.size;
    this.#waiting.set(label.episode, JSON.stringify(label));
    if (idle) this.#drain();
  }

  async #drain() {
    let trouble = null;
    while (this.#waiting.size) {
      this.report(this.#waiting.size, trouble);
      const [[episode, body]] = this.#waiting;
      try {
        await fetched("api/label", { method: "POST", body });
        if (this.#waiting.get(episode) === body) this.#waiting.delete(episode);
        trouble = null;
      } catch (error) {
        this.report(this.#waiting.size, (trouble = error.message));
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      }
    }
    this.report(0, null);
  }
}
