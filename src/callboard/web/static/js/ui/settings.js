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

export function forgetAll(prefix, where) {
  for (const name of remembered.keys()) if (name.startsWith(prefix)) remembered.delete(name);
  try {
    for (const key of Object.keys(window[where]))
      if (key.startsWith(`callboard.${prefix}`)) window[where].removeItem(key);
  } catch {
    // Nothing was stored.
  }
}
