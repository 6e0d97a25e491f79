// Showing an episode's outcome and violations. What was recorded is outlined, a model's suggestion is dashed,
// and a person's marks are filled.

import { badge, html, quiet } from "./dom.js";

export const outcome = ({ label, recorded }) => label.success ?? recorded.success;

/** The model's outcome, while the episode has no other. */
export const suggestion = (episode) => (outcome(episode) === null ? episode.suggested : null);

const violated = ({ violations = {} }) => Object.entries(violations).filter(([, frames]) => frames.length);

/** Consecutive frames, as pairs of the first and the last. */
function runs(frames) {
  const found = [];
  for (const frame of frames) {
    if (found.at(-1)?.[1] === frame - 1) found.at(-1)[1] = frame;
    else found.push([frame, frame]);
  }
  return found;
}

function outcomeBadge({ success }, source, detail = "") {
  return success ? badge(`success${detail}`, `good ${source}`) : badge(`failure${detail}`, `open ${source}`);
}

/** For the list of episodes. */
export function summary(episode) {
  const deciding = episode.label.success === null ? "recorded" : "label";
  const unsafe = ["label", "recorded"].find((source) => violated(episode[source]).length);
  const unlabelled = suggestion(episode) ? badge("model-labelled", "suggested") : badge("unlabelled", "");
  return [
    ...(unsafe ? [badge("unsafe", `bad ${unsafe}`)] : []),
    outcome(episode) === null ? unlabelled : outcomeBadge(episode[deciding], deciding),
  ];
}

/** `source` is "label", "recorded" or "suggested". */
export function badges(episode, source) {
  const marks = episode[source];
  const span = ([first, last]) => (first === last ? first : `${first}–${last}`);
  const detail = marks.success_frame ? ` from frame ${marks.success_frame}` : "";
  const overruled = source === "recorded" && marks.success !== null && marks.success !== outcome(episode);
  const found = [
    ...(marks.success === null ? [] : [outcomeBadge(marks, source, detail)]),
    ...(overruled ? [quiet("overruled by your mark")] : []),
    ...(source === "suggested" ? [quiet("model-labelled: it counts for nothing until you confirm it")] : []),
    ...violated(marks).map(([channel, frames]) => badge(`${channel} at ${runs(frames).map(span).join(", ")}`, `bad ${source}`)),
  ];
  return found.length ? found : quiet("None");
}

/** The same marks, along the slider. */
export function strip(episode, source) {
  const marks = episode[source];
  const last = Math.max(1, episode.frames - 1);
  const piece = (tone, [from, to]) => {
    const node = html("span", { class: `${tone} ${source}` });
    Object.assign(node.style, { left: `${(100 * from) / last}%`, width: `${(100 * (to - from)) / last}%` });
    return node;
  };
  return [
    ...(marks.success_frame ? [piece("good", [marks.success_frame, last])] : []),
    ...violated(marks).flatMap(([, frames]) => runs(frames).map((run) => piece("bad", run))),
  ];
}
