// The list of cache misses, grouped by cause.

import { createSlot, h, renderCard, renderEmptyState } from "./dom.js";
import { formatCount, formatQuantity, formatTimestamp, formatUsd } from "./format.js";

const INITIAL_MISSES_PER_CAUSE = 3;

export function createMissList() {
  let report;
  const expandedCauses = [];
  const expandCause = (cause) => {
    expandedCauses.push(cause);
    list.setData({ ...report, expandedCauses });
  };
  const list = createSlot("div", (data) => renderCauses(data, expandCause));
  return {
    element: renderCard("Cache misses", null, list),
    setData({ causes, misses, unreportedCalls }) {
      report = { causes, misses, unreportedCalls };
      list.setData({ ...report, expandedCauses });
    },
  };
}

function renderCauses({ causes, misses, unreportedCalls, expandedCauses }, expandCause) {
  const unreportedText = `${formatQuantity(unreportedCalls, "call")} cannot be judged, since the provider reported no cache reads.`;
  const unreportedNote = unreportedCalls > 0 && h("p.muted", {}, unreportedText);
  if (!causes.length) return unreportedNote || renderEmptyState("No call missed the cache.");
  const articles = causes.map(({ cause, title, calls, costUsd, advice }) => {
    const causeMisses = misses.filter((miss) => miss.cause === cause).reverse();
    const listed = expandedCauses.includes(cause) ? causeMisses : causeMisses.slice(0, INITIAL_MISSES_PER_CAUSE);
    return h(
      "article.cause",
      {},
      h(
        "div.heading",
        {},
        h("h3", {}, h(cause === "trim" ? "i.trim" : "i.miss"), title),
        h("span", {}, h("span.muted", {}, `${formatQuantity(calls, "call")} · `), h("b", {}, formatUsd(costUsd))),
      ),
      h("p.muted", {}, advice),
      h("ul", {}, listed.map(renderMiss)),
      listed.length < calls &&
        h("button.more", { "data-key": cause, onclick: () => expandCause(cause) }, `Show all ${formatCount(calls)}`),
    );
  });
  return [articles, unreportedNote];
}

function renderMiss({ number, at, detail, change, costUsd }) {
  return h(
    "li",
    {},
    h("span", {}, `Call ${formatCount(number)}`, h("small", {}, formatTimestamp(at))),
    h("div", {}, detail, change && renderDiff(change)),
    h("span", {}, formatUsd(costUsd)),
  );
}

function renderDiff({ before, removed, added, after }) {
  return h("pre.diff", {}, before, removed && h("del", {}, removed), added && h("ins", {}, added), after);
}
