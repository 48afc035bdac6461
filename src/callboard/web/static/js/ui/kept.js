// What outlasts a screen: where each list stood, half-filled forms, and unsent messages.

import { href } from "../routes.js";
import { forgetAll } from "./settings.js";

const things = new Map();

/** The thing of this name, made the first time that it is asked for. */
export function kept(name, make) {
  if (!things.has(name)) things.set(name, make());
  return things.get(name);
}

export const drop = (name) => things.delete(name);

/** With `drafts`, for the next person: also what would outlast a reload. */
export function dropAll({ drafts = false } = {}) {
  things.clear();
  if (drafts) forgetAll("draft:", "sessionStorage");
}

/** How many pages of a screen's list were open, and how far it was scrolled. Other filters begin afresh. */
export function placeIn(screen, query) {
  const address = href(screen, query);
  if (things.get(screen)?.address !== address) things.set(screen, { address, pages: 1, scroll: 0 });
  return things.get(screen);
}

/** The screen's list, as it was last filtered. */
export const listHref = (screen) => things.get(screen)?.address ?? href(screen);
