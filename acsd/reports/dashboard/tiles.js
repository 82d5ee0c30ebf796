// Summary tiles for the totals of a set of calls, shared by both views.

import { h } from "./dom.js";
import {
  formatCompact,
  formatCount,
  formatPercent,
  formatQuantity,
  formatTotalCost,
  formatUsd,
  getKnownCost,
} from "./format.js";

export function renderSaving(amount) {
  return h(amount > 0 ? "span.gain" : amount < 0 ? "span.lost" : "span", {}, formatUsd(amount));
}

export function renderTiles(totals) {
  const renderTile = (label, value, note) =>
    h("section.card.tile", {}, h("h2", {}, label), h("p.value", {}, value), h("p.muted", {}, note));
  const { savedUsd, wouldSaveUsd, observedCalls, failedCalls } = totals;
  const isPriced = getKnownCost(totals) !== null;
  const directUsd = totals.costUsd + savedUsd;
  const comparisonText = `${formatPercent(Math.abs(savedUsd), directUsd)} ${savedUsd < 0 ? "more" : "less"} than`;
  return [
    renderTile(
      "Spent",
      formatTotalCost(totals),
      totals.unpricedCalls
        ? `${formatQuantity(totals.unpricedCalls, "call")} with no known price`
        : `${formatUsd(directUsd)} without acsd`,
    ),
    renderTile(
      savedUsd < 0 ? "Net loss" : "Net saving",
      renderSaving(isPriced ? savedUsd : null),
      `${savedUsd ? comparisonText : "against"} direct, with caching`,
    ),
    observedCalls > 0 &&
      renderTile(
        "Would save",
        formatUsd(isPriced ? wouldSaveUsd : null),
        `on ${formatQuantity(observedCalls, "call")} that acsd only observed`,
      ),
    renderTile(
      "Cached",
      formatPercent(totals.cacheReadTokens, totals.reportedTokens),
      `of ${formatCompact(totals.inputTokens)} tokens sent`,
    ),
    renderTile(
      "Calls",
      formatCount(totals.calls),
      failedCalls
        ? h("span.lost", {}, `${formatCount(failedCalls)} failed`)
        : `${formatCompact(totals.outputTokens)} tokens of replies`,
    ),
  ];
}
