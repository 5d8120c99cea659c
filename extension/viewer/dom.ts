/** Element building. Strings always become text nodes, so the user's text is never markup. */

export type Child = Node | string | null | undefined | false;
type Attributes = Record<string, string | number | boolean | undefined>;

function present(children: Child[]): (Node | string)[] {
  return children.filter((child): child is Node | string => Boolean(child));
}

/** `classes` are given without their "tl-" prefix. */
export function el<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  classes = "",
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  for (const name of classes.split(" ")) if (name) element.classList.add(`tl-${name}`);
  element.append(...present(children));
  return element;
}

export function attrs<E extends Element>(element: E, attributes: Attributes): E {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, String(value));
  }
  return element;
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren(...present(children));
}

export function button(
  classes: string,
  action: (event: MouseEvent) => void,
  ...children: Child[]
): HTMLButtonElement {
  const element = attrs(el("button", classes, ...children), { type: "button" });
  element.addEventListener("click", action);
  return element;
}

export function iconButton(symbol: string, label: string, action: () => void): HTMLButtonElement {
  return attrs(button("icon", action, symbol), { title: label, "aria-label": label });
}

export function copyButton(label: string, text: () => string): HTMLButtonElement {
  const say = (outcome: string) => {
    element.textContent = outcome;
    setTimeout(() => (element.textContent = label), 1500);
  };
  // Pages served over plain HTTP have no clipboard, which the async function turns into a refusal.
  const copy = async () => navigator.clipboard.writeText(text());
  const element = button(
    "button",
    () =>
      void copy().then(
        () => say("Copied"),
        () => say("The browser refused"),
      ),
    label,
  );
  return element;
}

export function section(title: string, ...children: Child[]): HTMLElement {
  return el("section", "section", el("div", "heading", title), ...children);
}

export function note(...children: Child[]): HTMLElement {
  return el("div", "note", ...children);
}

/** Labelled values, without the empty ones. */
export function facts(entries: Record<string, Child>): HTMLElement {
  const cells = Object.entries(entries).flatMap(([label, value]) =>
    value ? [el("span", "faint", label), el("span", "", value)] : [],
  );
  return el("div", "facts", ...cells);
}

/** It starts hidden. Its parent is the positioned element that it stays within. */
export function tooltip(): HTMLElement {
  return attrs(el("div", "tooltip"), { role: "tooltip", hidden: true });
}

/** Beside the pointer, on the side that has room. */
export function moveTooltip(tip: HTMLElement, { clientX, clientY }: MouseEvent): void {
  if (tip.hidden || !tip.parentElement) return;
  const { left, top, width, height } = tip.parentElement.getBoundingClientRect();
  const beside = (at: number, size: number, room: number) =>
    Math.max(2, at + 16 + size <= room ? at + 16 : at - 16 - size);
  tip.style.left = `${beside(clientX - left, tip.offsetWidth, width)}px`;
  tip.style.top = `${beside(clientY - top, tip.offsetHeight, height)}px`;
}

/** Keeps JupyterLab's notebook shortcuts from taking the keys that `element` handles. */
export function ownKeys<E extends HTMLElement>(element: E, handle: (key: string) => boolean): E {
  element.addEventListener("keydown", (event) => {
    if (!handle(event.key)) return;
    event.preventDefault();
    event.stopPropagation();
  });
  return attrs(element, { "data-lm-suppress-shortcuts": true });
}

export function tabs<Key extends string>(
  classes: string,
  labels: [Key, string][],
  current: Key,
  choose: (key: Key) => void,
): HTMLElement {
  const mark = (chosen: Key) => {
    current = chosen;
    buttons.forEach((tab, i) => {
      const selected = labels[i]?.[0] === chosen;
      attrs(tab, { "aria-selected": selected, tabindex: selected ? 0 : -1 });
    });
  };
  const buttons = labels.map(([key, label]) => {
    const pick = () => {
      mark(key);
      choose(key);
    };
    return attrs(button("tab", pick, label), { role: "tab", "data-focus": `${classes} ${key}` });
  });
  mark(current);
  return ownKeys(attrs(el("div", classes, ...buttons), { role: "tablist" }), (key) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return false;
    const next = buttons.at((labels.findIndex(([k]) => k === current) + step) % buttons.length);
    next?.focus();
    next?.click();
    return true;
  });
}

/** Adds rows to `container` a page at a time, so that long lists cost nothing until read. */
export function paged<Item>(
  container: HTMLElement,
  items: Item[],
  row: (item: Item) => HTMLElement,
  page = 40,
): HTMLElement {
  let shown = 0;
  const showMore = () => {
    const next = items.slice(shown, shown + (shown ? 200 : page));
    container.append(...next.map(row));
    shown += next.length;
    more.textContent = `Show more (${items.length - shown} left)`;
    more.hidden = shown >= items.length;
  };
  const more = button("more", showMore);
  showMore();
  return el("div", "", container, more);
}

export function list<Item>(items: Item[], row: (item: Item) => HTMLElement, page?: number) {
  return paged(el("div", "list"), items, row, page);
}

/** A heading that starts with ">" marks a column of numbers. */
export function table<Item>(
  headings: string[],
  items: Item[],
  cells: (item: Item) => Child[],
  page?: number,
): HTMLElement {
  const align = (column: number) => (headings[column]?.startsWith(">") ? "number" : "");
  const head = headings.map((heading, i) => el("th", align(i), heading.replace(/^>/, "")));
  const row = (item: Item) => el("tr", "", ...cells(item).map((c, i) => el("td", align(i), c)));
  return paged(el("table", "table", el("tr", "", ...head)), items, row, page);
}
