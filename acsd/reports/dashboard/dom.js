// DOM builders. A string child always becomes a text node, so conversation text is never parsed as HTML.

function populateElement(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== false) element.setAttribute(name, value);
  }
  element.append(
    ...children.flat(Infinity).filter((child) => child !== null && child !== false && child !== undefined),
  );
  return element;
}

/** Create an HTML element, hyperscript style. `selector` is a tag name and classes, as in "td.numeric.muted". */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return populateElement(document.createElement(tag), { class: classes.join(" ") || null, ...properties }, children);
}

export function svg(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return populateElement(element, { class: classes.join(" ") || null, ...properties }, children);
}

/** Return what identifies a control across renders. Its position does not, since rows are reordered. */
const getFocusKey = (element) => element.dataset.key ?? element.getAttribute("href") ?? element.textContent;

/** Create an element that calls `render(data, width)` only when its inputs change, and keeps the focus. */
export function createSlot(selector, render) {
  const element = h(selector);
  let data, renderedKey;
  const renderIfChanged = () => {
    const key = JSON.stringify([data, element.clientWidth, location.hash]); // links depend on the fragment
    if (data === undefined || key === renderedKey || !element.isConnected) return;
    renderedKey = key;
    const focusKey = element.contains(document.activeElement) ? getFocusKey(document.activeElement) : null;
    element.replaceChildren(populateElement(new DocumentFragment(), {}, [render(data, element.clientWidth)]));
    if (focusKey === null) return;
    const focusable = [...element.querySelectorAll("a, button, [tabindex]")];
    const target = focusable.find((candidate) => getFocusKey(candidate) === focusKey) ?? element;
    if (target === element) element.tabIndex = -1; // the focused item is gone, so Tab continues from its container
    target.focus({ preventScroll: true });
  };
  new ResizeObserver(() => requestAnimationFrame(renderIfChanged)).observe(element);
  return Object.assign(element, {
    setData: (newData) => {
      data = newData;
      renderIfChanged();
    },
  });
}

export function renderCard(title, aside, ...children) {
  return h("section.card", {}, h("div.heading", {}, h("h2", {}, title), aside), children);
}

export function renderLegend(labels) {
  return h(
    "ul.legend",
    {},
    Object.entries(labels).map(([kind, label]) => h("li", {}, h(`i.${kind}`), label)),
  );
}

/** Each of `columns` is [heading, cell classes]. Each of `rows` is an array of cells or { cells, classes }. */
export function renderTable(columns, rows) {
  const renderCells = (tag, values) => values.map((value, index) => h(tag + (columns[index][1] ?? ""), {}, value));
  return h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        renderCells(
          "th",
          columns.map(([heading]) => heading),
        ),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map((row) => h(`tr${row.classes ?? ""}`, {}, renderCells("td", row.cells ?? row))),
    ),
  );
}

export function renderEmptyState(...children) {
  return h("p.empty", {}, children);
}
