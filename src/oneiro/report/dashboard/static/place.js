// What the user has chosen to look at. It is kept in the URL, so that a reload or a link finds it.

export const place = new URLSearchParams(location.hash.slice(1));

export function wholeNumber(name) {
  return /^\d{1,9}$/.test(place.get(name)) ? Number(place.get(name)) : null;
}

/** A value of null takes that name out. */
export function remember(changes) {
  const before = String(place);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) place.delete(name);
    else place.set(name, value);
  }
  if (String(place) !== before) history.replaceState(null, "", place.size ? `#${place}` : location.pathname);
}

addEventListener("hashchange", () => location.reload());
