// A conversation in the order of time. Its runs overlap: an approval may come back after later messages.

import { h, oncePerFrame } from "../ui/dom.js";

/** Later than any time: for text that is being written, a question to the user, and what else is awaited. */
export const [WRITING, ASKED, AWAITED] = [1e15, 2e15, 3e15];

export function timeline(log) {
  const places = new WeakMap();

  /** What follows another run's part says what it is about. */
  const explain = oncePerFrame(() => {
    let before = null;
    for (const element of log.children) {
      const place = places.get(element);
      if (!place) continue;
      const about = before && before !== place.turn && place.about?.();
      const shown = element.querySelector(":scope > .about");
      if (about && !shown) element.prepend(h("div.about.clip", about));
      else if (!about) shown?.remove();
      if (place.about || element.matches(".user")) before = place.turn;
    }
  });

  return function put(element, at, turn, about = null) {
    places.set(element, { at, turn, about });
    let after = null;
    for (let other = log.lastElementChild; other; other = other.previousElementSibling) {
      if (other === element) continue;
      // On a coarse clock, a receipt still follows the user's yes, and precedes the reply that tells of it.
      const yields = element.matches(".made") && other.matches(".assistant, .outcome");
      if (!(places.get(other)?.at > at || (places.get(other)?.at === at && yields))) break;
      after = other;
    }
    if (element.parentNode !== log || element.nextElementSibling !== after) log.insertBefore(element, after);
    explain();
  };
}
