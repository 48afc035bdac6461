// A browser may refuse storage; a setting then lasts until the page is closed.

const remembered = new Map();

export function load(name, where = "localStorage") {
  try {
    return remembered.get(name) ?? window[where].getItem(`callboard.${name}`);
  } catch {
    return null;
  }
}

export function save(name, value, where = "localStorage") {
  remembered.set(name, value);
  try {
    window[where].setItem(`callboard.${name}`, value);
  } catch {
    // Kept in memory above.
  }
}
