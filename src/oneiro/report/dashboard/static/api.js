// Asking the server.

const PATIENCE_MS = 30_000;

/** The server answered, with a reason that the user should read. */
export class Refusal extends Error {}

export const address = (path, query) => `${path}?${new URLSearchParams(query)}`;

/** Gives null for something that has just been moved or deleted. */
export async function ask(question, query = {}) {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(address(`api/${question}`, query), { signal });
  if (response.status === 404) return null;
  const answer = await response.json();
  if (!response.ok) throw new Refusal(answer.error);
  return answer;
}
