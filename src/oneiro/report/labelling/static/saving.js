// Keeping the page and the server in step: our changes go out in order, and others' come in.

const PAUSE_MS = 1000;

/** The server did not answer at all. */
export class Silence extends Error {}

export async function fetched(path, options = {}) {
  const silence = () => {
    throw new Silence("The server does not answer. Leave this page open, and run `oneiro label` again. " +
                      `If that prints another address, give it --port ${location.port}.`);
  };
  const response = await fetch(path, options).catch(silence);
  const answer = await response.json().catch(response.ok ? silence : () => ({ error: response.statusText }));
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** What the server will make of `change`, so that a key shows its effect at once. */
export function applied(label, { outcome, marked, unmarked }) {
  const violations = new Map(Object.entries(label.violations));
  for (const [channel, frames] of Object.entries(unmarked)) {
    violations.set(channel, (violations.get(channel) ?? []).filter((frame) => !frames.includes(frame)));
  }
  for (const [channel, frames] of Object.entries(marked)) {
    violations.set(channel, [...new Set([...violations.get(channel) ?? [], ...frames])].sort((a, b) => a - b));
  }
  return { ...label, ...outcome, violations: Object.fromEntries(violations) };
}

export class Sync {
  waiting = [];
  #version = "";
  #wake = () => {};

  /** `onStatus` hears what is wrong, or null, after each request. */
  constructor({ onOverview, onSaved, onStatus }) {
    Object.assign(this, { onOverview, onSaved, onStatus });
    addEventListener("beforeunload", (event) => this.waiting.length && event.preventDefault());
  }

  add(change) {
    this.waiting.push(change);
    this.#wake();
  }

  /** One request at a time, so that an old answer never replaces a newer one. */
  async run() {
    for (;;) {
      let trouble = null;
      try {
        await (this.waiting.length ? this.#send() : this.#ask());
      } catch (error) {
        trouble = error.message;
      }
      this.onStatus(trouble);
      if (trouble || !this.waiting.length) {
        await new Promise((resolve) => { this.#wake = resolve; setTimeout(resolve, PAUSE_MS); });
      }
    }
  }

  async #send() {
    const [change] = this.waiting;
    const answer = await fetched("api/label", { method: "POST", body: JSON.stringify(change) });
    this.waiting.shift();
    this.onSaved(change.episode, answer);
  }

  async #ask() {
    const overview = await fetched(`api/overview?known=${this.#version}`);
    if (overview.version !== this.#version) this.onOverview(overview);
    this.#version = overview.version;
  }
}
