// The overview's cards of gauges: budgets and quota windows, models, and the saving by lever.

import { h, renderCard } from "./dom.js";
import { formatCompact, formatQuantity, formatTimestamp, formatTotalCost, formatUsd } from "./format.js";

const MAX_MODELS = 4;
const MAX_SESSION_BUDGETS = 3;
const LEVER_LABELS = {
  prefix: "Stable prefix",
  markers: "Cache markers",
  lifetime: "Cache lifetime",
  refreshes: "Cache refreshes",
  trims: "Trims",
  carry: "Carrying past compactions",
  replyCache: "Reply cache",
};

function renderGauge(label, valueText, fraction, kind, note) {
  return h(
    "div.gauge",
    {},
    h("span.name", { title: label }, label),
    h("span", {}, valueText),
    h("span.meter", {}, h(`i.${kind}`, { style: { width: `${100 * Math.min(1, fraction)}%` } })),
    note && h("small", {}, note),
  );
}

const getLimitColor = (fraction, isTripped) => (isTripped ? "loss" : fraction >= 0.8 ? "fresh" : "spent");

function renderBudgetGauge(budget) {
  const units = [
    ["Usd", formatUsd],
    ["Tokens", (count) => `${formatCompact(count)} tokens`],
  ].filter(([unit]) => budget[`limit${unit}`] !== null);
  const describeUnits = (describe) => units.map(([unit, format]) => describe((name) => format(budget[name + unit])));
  return renderGauge(
    { daily: "Today", total: "In all" }[budget.scope] ?? budget.session,
    `${describeUnits((formatField) => formatField("left")).join(", ")} left`,
    budget.usedFraction,
    getLimitColor(budget.usedFraction, budget.tripped),
    (budget.tripped ? "Reached: " : "") +
      describeUnits((formatField) => `${formatField("spent")} of ${formatField("limit")}`).join(", "),
  );
}

function renderQuotaGauge({ plan, window, usedPercent, leftPercent, limitPercent, resetsAt, tripped }) {
  const notes = [
    `${Math.round(usedPercent)}% used`,
    limitPercent !== null && `limit ${limitPercent}%`,
    resetsAt && `resets ${formatTimestamp(resetsAt)}`,
  ];
  return renderGauge(
    `${{ claude: "Claude", chatgpt: "ChatGPT" }[plan] ?? plan} quota, ${window}`,
    `${Math.round(leftPercent)}% left`,
    usedPercent / 100,
    getLimitColor(usedPercent / (limitPercent || 100), tripped),
    notes.filter(Boolean).join(", "),
  );
}

/** The daily and total budgets and the quota windows are always listed, before the fullest session budgets. */
export function renderLimitsCard({ budgets, quotas }) {
  const sessionBudgets = budgets.filter(({ scope }) => scope === "session");
  sessionBudgets.sort((a, b) => b.usedFraction - a.usedFraction);
  const hiddenCount = sessionBudgets.length - MAX_SESSION_BUDGETS;
  const gauges = [
    ...budgets.filter(({ scope }) => scope !== "session").map(renderBudgetGauge),
    ...quotas.map(renderQuotaGauge),
    ...sessionBudgets.slice(0, MAX_SESSION_BUDGETS).map(renderBudgetGauge),
  ];
  return renderCard(
    quotas.length ? "Budgets and quota" : "Budgets",
    hiddenCount > 0 && h("span.muted", {}, `and ${hiddenCount} more`),
    gauges.length
      ? gauges
      : h("p.muted", {}, "None is in use. ", h("code", {}, "[budget.daily]"), " in the configuration sets one."),
  );
}

export function renderModelsCard(models) {
  const maxCostUsd = models[0]?.costUsd || 1;
  return (
    models.length > 0 &&
    renderCard(
      "Models",
      models.length > MAX_MODELS && h("span.muted", {}, `and ${models.length - MAX_MODELS} more`),
      models
        .slice(0, MAX_MODELS)
        .map((model) => renderGauge(model.model, formatTotalCost(model), model.costUsd / maxCostUsd, "spent")),
    )
  );
}

export function renderLeversCard(savedByLever) {
  const levers = Object.entries(savedByLever).filter(([, usd]) => usd);
  const maxUsd = Math.max(...levers.map(([, usd]) => Math.abs(usd)));
  return (
    levers.length > 0 &&
    renderCard(
      "Net saving by lever",
      null,
      levers.map(([name, usd]) =>
        renderGauge(LEVER_LABELS[name], formatUsd(usd), Math.abs(usd) / maxUsd, usd < 0 ? "loss" : "saved"),
      ),
    )
  );
}

export function renderReplyCacheCard({ enabled, hits, misses, savedUsd, hitRate }) {
  return (
    enabled &&
    hits + misses > 0 &&
    renderCard(
      "Reply cache",
      h("span.muted", {}, "since it was cleared"),
      renderGauge(formatQuantity(hits, "hit"), `saved ${formatUsd(savedUsd)}`, hitRate ?? 0, "saved"),
    )
  );
}
