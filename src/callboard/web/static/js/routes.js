// Where the reader is lives in the address's fragment, such as #/run?id=...&step=...

import { withQuery } from "./net/api.js";

export const href = (screen, params) => withQuery(`#/${screen}`, params);

export const go = (screen, params) => (location.hash = href(screen, params));

/** Changes the address without drawing anything, or adding to the history. */
export const mark = (screen, params) => history.replaceState(null, "", href(screen, params));

export function current() {
  const [screen, query] = location.hash.slice(2).split(/\?(.*)/);
  return { screen, params: Object.fromEntries(new URLSearchParams(query)) };
}

export const isPhone = () => matchMedia("(max-width: 800px)").matches;
