// Every element is made here, and a string only ever becomes a text node.

const PROPERTIES = new Set(["value", "checked", "selected"]);

/** h("a.button.primary", {href, onclick}, ...children). The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function build(element, classes, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  fill(element, rest);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "class")
      classes.push(
        ...String(value || "")
          .split(" ")
          .filter(Boolean),
      );
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (PROPERTIES.has(name)) element[name] = value;
    else if (name.startsWith("aria-")) element.setAttribute(name, value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  return element;
}

/** Replace an element's children. Lists are flattened; null, false and "" are left out. */
export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false && child !== "") fragment.append(child);
  }
  element.replaceChildren(fragment);
  return element;
}

/** Call it before redrawing `place`, and its result afterwards: the link or button that had the focus gets it back. */
export function keepFocus(place) {
  const nameOf = (element) => element.getAttribute("href") ?? element.textContent;
  const name = place.contains(document.activeElement) ? nameOf(document.activeElement) : null;
  return () => {
    if (name === null || document.activeElement !== document.body) return;
    [...place.querySelectorAll("a, button")].find((element) => nameOf(element) === name)?.focus();
  };
}

export function redraw(place, ...children) {
  const restoreFocus = keepFocus(place);
  fill(place, children);
  restoreFocus();
}

let count = 0;
export const newId = () => `id-${++count}`;

/** An Enter that only confirms an input method's candidate. Safari reports that as key code 229. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Collapses a burst of calls into one, at the next frame. */
export function oncePerFrame(action) {
  let scheduled = false;
  return () => {
    if (scheduled) return;
    scheduled = true;
    requestAnimationFrame(() => {
      scheduled = false;
      action();
    });
  };
}

/** Keeps `scroller` at its end as `content` grows, unless the reader has scrolled up. The result pins it again. */
export function stayAtEnd(scroller, content, signal) {
  let [pinned, lastTop] = [true, 0];
  scroller.addEventListener("scroll", () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    [pinned, lastTop] = [atEnd || (pinned && scroller.scrollTop >= lastTop), scroller.scrollTop];
  });
  const growth = new ResizeObserver(() => pinned && scroller.scrollTo(0, scroller.scrollHeight));
  growth.observe(content);
  growth.observe(scroller);
  signal.addEventListener("abort", () => growth.disconnect());
  return () => (pinned = true);
}
