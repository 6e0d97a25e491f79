// Playing one episode's frames. `frame` is always the one on the screen.

import { byId } from "./dom.js";
import { fetched } from "./saving.js";

const asSource = (frame) => `data:image/jpeg;base64,${frame}`;

export class Player {
  frame = 0;
  furthest = 0; // The latest frame of this episode that has been on the screen.
  speed = 1;
  #frames = [];
  #loads = new Map();
  #opening = null;
  #timer = null;

  constructor(fps, hashes) {
    Object.assign(this, { fps, hashes });
    byId("slider").addEventListener("input", ({ target }) => this.seek(Number(target.value)));
  }

  get ready() {
    return this.#frames.length > 0;
  }

  /** Gives true once the first frame is on the screen, and false if another was opened meanwhile. */
  async open(episode) {
    const opening = Symbol();
    this.pause();
    [this.#opening, this.#frames, this.frame, this.furthest] = [opening, [], 0, 0];
    this.#show();
    for (const kept of this.#loads.keys()) if (Math.abs(kept - episode) > 1) this.#loads.delete(kept);
    let frames;
    try {
      frames = await this.#load(episode);
      await Object.assign(new Image(), { src: asSource(frames[0]) }).decode();
    } catch (error) {
      if (this.#opening === opening) throw error;
    }
    if (this.#opening !== opening) return false;
    this.#frames = frames;
    this.toggle();
    if (episode + 1 < this.hashes.length) this.#load(episode + 1).catch(() => {});
    return true;
  }

  #load(episode) {
    if (!this.#loads.has(episode)) {
      const load = fetched(`api/frames/${episode}`).then(({ frames, hash }) => {
        if (hash !== this.hashes[episode]) throw new Error("The server now has another dataset.");
        return frames;
      });
      load.catch(() => this.#loads.delete(episode));
      this.#loads.set(episode, load);
    }
    return this.#loads.get(episode);
  }

  pause() {
    clearInterval(this.#timer);
    this.#timer = null;
  }

  toggle() {
    if (this.#timer || !this.#frames.length) return this.pause();
    const last = this.#frames.length - 1;
    const first = this.frame === last ? 0 : this.frame;
    const began = performance.now();
    const advance = () => {
      const played = Math.floor(((performance.now() - began) / 1000) * this.fps * this.speed);
      this.frame = Math.min(first + played, last);
      this.#show();
      if (this.frame === last) this.pause();
    };
    this.#timer = setInterval(advance, 1000 / 60);
    advance();
  }

  seek(frame) {
    this.pause();
    this.frame = Math.max(0, Math.min(frame, this.#frames.length - 1));
    this.#show();
  }

  nextSpeed() {
    this.speed = this.speed >= 4 ? 0.5 : 2 * this.speed;
    if (this.#timer) [this.pause(), this.toggle()];
    this.#show();
  }

  #show() {
    const [picture, last] = [byId("picture"), this.#frames.length - 1];
    picture.hidden = last < 0;
    this.furthest = Math.max(this.furthest, this.frame);
    const source = asSource(this.#frames[this.frame]);
    if (last >= 0 && picture.src !== source) picture.src = source;
    Object.assign(byId("slider"), { max: Math.max(last, 0), value: this.frame });
    const seconds = (this.frame / this.fps).toFixed(1);
    byId("clock").textContent =
      last < 0 ? "Loading" : `Frame ${this.frame} of ${last} · ${seconds} s · speed ${this.speed}×`;
  }
}
