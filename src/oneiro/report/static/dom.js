// Building the page. Text is only ever added as text, so nothing in a record can become markup.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat());
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const badge = (text, tone) => html("span", { class: `badge ${tone}` }, text);
export const quiet = (text) => html("span", { class: "quiet" }, text);
export const row = (cells, tag = "td") => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));

const shown = new WeakMap();

/** Rebuilds `node` only when `data` has changed, so that videos play on and selections stay. */
export function update(node, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(node) === key) return;
  shown.set(node, key);
  node.replaceChildren(...[build()].flat());
}

/** Offers `names` in a menu, which is hidden unless there is a choice. */
export function offer(menu, names, chosen) {
  update(menu, names, () => names.map((name) => html("option", { value: name }, name)));
  if (menu.value !== chosen) menu.value = chosen;
  menu.hidden = names.length < 2;
}

// Python rounds an exact tie such as 31.25 to the even digit, and the pages must agree with it.
export const points = (rate) => (100 * rate * (Math.abs(100 * rate) % 1 === 0.25 ? 0.9999 : 1)).toFixed(1);

export const percent = (rate) => `${points(rate)} %`;
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function brief(value) {
  if (value !== 0 && Math.abs(value) < 1e-3) return value.toExponential(1);
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
