// SVG charts: spending over time, tokens per call, and prompt size.

import { h, svg } from "./dom.js";
import {
  formatCompact,
  formatCount,
  formatDate,
  formatPercent,
  formatQuantity,
  formatTimestamp,
  formatTotalCost,
  formatUsd,
} from "./format.js";
import { buildLink } from "./router.js";

const MARGIN = { left: 48, right: 8, top: 18, bottom: 24 };
const LABEL_WIDTH = 96;
const DAY_SECONDS = 86_400;

export const SEGMENT_LABELS = { prefix: "Prefix", archive: "Archive", recent: "Recent" };

/** Return round axis values, zero included, from `minValue` to the first that is at least `maxValue`. */
function computeTicks(minValue, maxValue) {
  const rawStep = (maxValue - minValue || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rawStep));
  const step = [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rawStep) * power;
  const [first, last] = [Math.ceil(minValue / step), Math.ceil(maxValue / step) || 1];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

/**
 * Render axes for `items` and a tooltip that follows the pointer or arrow keys. `renderSeries` receives the scales.
 * `selection` outlives the chart, and holds the time of the selected item, so that a live update keeps the cursor.
 */
function renderChart({
  name,
  selection,
  width,
  height,
  items,
  minValue,
  maxValue,
  formatYLabel,
  formatXLabel,
  labelStep = 1,
  renderTooltip,
  renderSeries,
}) {
  const ticks = computeTicks(minValue, maxValue);
  const [bottom, bandWidth] = [height - MARGIN.bottom, (width - MARGIN.left - MARGIN.right) / items.length];
  const x = (index) => MARGIN.left + index * bandWidth;
  const y = (value) => bottom - ((value - minValue) / (ticks.at(-1) - minValue)) * (bottom - MARGIN.top);
  const labelInterval = labelStep * Math.ceil(LABEL_WIDTH / bandWidth / labelStep);
  const axes = [
    ticks.map((value) => [
      svg(value ? "line.grid" : "line.grid.zero", { x1: MARGIN.left, x2: x(items.length), y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, formatYLabel(value)),
    ]),
    items.map(
      (item, index) =>
        index % labelInterval === 0 &&
        x(index) < width - LABEL_WIDTH / 2 &&
        svg("text", { x: x(index), y: height - 6 }, formatXLabel(item, index)),
    ),
  ];
  const cursor = svg("rect.cursor", { y: MARGIN.top, height: bottom - MARGIN.top, width: 0 });
  const tooltip = h("div.tooltip", { hidden: "" });
  let selectedIndex = items.length - 1;
  const selectItem = (index) => {
    selectedIndex = Math.max(0, Math.min(items.length - 1, index));
    selection.at = items[selectedIndex].at;
    cursor.setAttribute("x", x(selectedIndex));
    cursor.setAttribute("width", Math.max(bandWidth, 1.5));
    tooltip.replaceChildren(...renderTooltip(items[selectedIndex], selectedIndex).filter(Boolean));
    tooltip.hidden = false;
    const left = x(selectedIndex) > width / 2 ? x(selectedIndex) - tooltip.offsetWidth - 10 : x(selectedIndex + 1) + 10;
    tooltip.style.left = `${Math.max(0, Math.min(width - tooltip.offsetWidth, left))}px`;
  };
  const hideTooltip = () => {
    if (!svgElement.isConnected) return;
    selection.at = null;
    tooltip.hidden = true;
    cursor.setAttribute("width", 0);
  };
  const svgElement = svg(
    "svg",
    {
      width,
      height,
      role: "group",
      "aria-label": name,
      "data-key": name,
      tabindex: 0,
      onpointerleave: hideTooltip,
      onblur: () => queueMicrotask(hideTooltip), // a live update also blurs the chart, just before removing it
      onpointermove: (event) =>
        selectItem(Math.floor((event.clientX - svgElement.getBoundingClientRect().left - MARGIN.left) / bandWidth)),
      onkeydown: ({ key }) =>
        (key === "ArrowLeft" || key === "ArrowRight") && selectItem(selectedIndex + (key === "ArrowLeft" ? -1 : 1)),
    },
    axes,
    renderSeries({ x, y, bandWidth }),
    cursor,
  );
  const previousIndex = items.findIndex((item) => item.at === selection.at);
  if (previousIndex >= 0) queueMicrotask(() => selectItem(previousIndex)); // the tooltip is measured once it is attached
  return [svgElement, tooltip];
}

const renderTooltipRow = (label, value) => h("div", {}, h("span", {}, label), h("b", {}, value));

export function renderSpendingChart({ buckets, bucketSeconds }, width, selection) {
  const isMultiDay = bucketSeconds >= DAY_SECONDS;
  const formatBucketDay = (index) => formatDate(buckets[index].at, { month: "short", day: "numeric" });
  const formatBucketTime = (index) => formatDate(buckets[index].at, { timeStyle: "short" });
  return renderChart({
    name: "Spending and net savings over time",
    selection,
    width,
    height: 250,
    items: buckets,
    minValue: Math.min(0, ...buckets.map((bucket) => bucket.savedUsd)),
    maxValue: Math.max(...buckets.map((bucket) => bucket.costUsd + Math.max(0, bucket.savedUsd))),
    formatYLabel: (value) => `${value < 0 ? "−" : ""}$${formatCompact(Math.abs(value))}`,
    formatXLabel: (_, index) => (isMultiDay ? formatBucketDay(index) : formatBucketTime(index)),
    renderTooltip: (bucket, index) => [
      h(
        "strong",
        {},
        bucketSeconds < DAY_SECONDS ? `${formatBucketDay(index)}, ${formatBucketTime(index)}` : formatBucketDay(index),
      ),
      renderTooltipRow("Calls", formatCount(bucket.calls)),
      renderTooltipRow("Spent", formatTotalCost(bucket)),
      renderTooltipRow("Net saving", formatUsd(bucket.savedUsd)),
      bucket.wouldSaveUsd && renderTooltipRow("Would save", formatUsd(bucket.wouldSaveUsd)),
    ],
    renderSeries: ({ x, y, bandWidth }) =>
      buckets.map(({ costUsd, savedUsd }, index) => {
        const renderBar = (kind, from, to) =>
          from !== to &&
          svg(`rect.${kind}`, {
            x: x(index) + bandWidth * 0.14,
            width: bandWidth * 0.72,
            y: y(to),
            height: Math.max(1, y(from) - y(to)),
            rx: 1.5,
          });
        return [
          renderBar("spent", 0, costUsd),
          savedUsd < 0 ? renderBar("loss", savedUsd, 0) : renderBar("saved", costUsd, costUsd + savedUsd),
        ];
      }),
  });
}

export function renderCallsChart({ calls, misses }, width, selection) {
  const missByCallId = new Map(misses.map((miss) => [miss.call, miss]));
  return renderChart({
    name: "Cached and fresh tokens for each call",
    selection,
    width,
    height: 300,
    items: calls,
    minValue: 0,
    maxValue: Math.max(...calls.map((call) => Math.max(call.inputTokens, call.otherTokens))),
    formatYLabel: formatCompact,
    formatXLabel: (call, index) => (index ? formatCount(call.number) : `Call ${formatCount(call.number)}`),
    labelStep: calls.length > 50 ? 10 : 1,
    renderTooltip: (call) => [
      h("strong", {}, `Call ${formatCount(call.number)}, ${formatTimestamp(call.at)}`),
      renderTooltipRow(call.estimated ? "Sent (estimated)" : "Sent", formatCount(call.inputTokens)),
      renderTooltipRow("Cached", formatPercent(call.cacheReadTokens, call.inputTokens)),
      renderTooltipRow(call.observed ? "With acsd" : "Without acsd", formatCount(call.otherTokens)),
      renderTooltipRow("Cost", formatUsd(call.costUsd)),
      missByCallId.has(call.id) && renderTooltipRow("Cost of the miss", formatUsd(missByCallId.get(call.id).costUsd)),
      missByCallId.has(call.id)
        ? h("p", {}, missByCallId.get(call.id).detail)
        : call.trim && h("p", {}, `acsd ${call.observed ? "would have " : ""}${call.trim}.`),
    ],
    renderSeries: ({ x, y }) => {
      const buildStepPath = (getValue) =>
        calls.map((call, index) => `V${y(getValue(call)).toFixed(1)}H${x(index + 1).toFixed(1)}`).join("");
      const renderArea = (kind, getValue) =>
        svg(`path.${kind}`, { d: `M${x(0)} ${y(0)}${buildStepPath(getValue)}V${y(0)}Z` });
      const line = calls.map(
        (call, index) => `${index ? "L" : "M"}${x(index + 0.5).toFixed(1)} ${y(call.otherTokens).toFixed(1)}`,
      );
      const markers = calls.map((call, index) => {
        const [middle, top] = [x(index + 0.5), y(Math.max(call.inputTokens, calls[index - 1]?.inputTokens ?? 0))];
        const miss = missByCallId.get(call.id);
        return [
          call.trim &&
            svg(
              "a",
              { href: buildLink({ trim: call.trimSteps.at(-1) }), "aria-label": `Trim at call ${call.number}` },
              svg("rect.target", { x: middle - 9, y: top - 17, width: 18, height: 18 }),
              svg("path.trim", { d: `M${middle} ${top - 3}l-5.5 -10h11Z` }),
            ),
          miss && miss.cause !== "trim" && svg("circle.miss", { cx: middle, cy: top - (call.trim ? 21 : 8), r: 3.5 }),
        ];
      });
      return [
        renderArea("unsent", (call) => call.otherTokens),
        renderArea("fresh", (call) => call.inputTokens),
        renderArea("cached", (call) => call.cacheReadTokens ?? 0),
        svg("path.other", { d: line.join("") }),
        markers,
      ];
    },
  });
}

/** Render the stacked prompt segments. The scale ends just above the next threshold, so a small prompt is legible. */
export function renderPromptSizeChart(promptSize, width) {
  const [height, left, right, top] = [214, 2, width - 122, 2];
  const thresholds = [
    [promptSize.floorTokens, "May trim"],
    [promptSize.triggerTokens, "Must trim"],
  ].filter(([level]) => level);
  const maxValue =
    1.15 *
    Math.max(
      promptSize.totalTokens,
      Math.min(promptSize.triggerTokens, 2.2 * Math.max(promptSize.totalTokens, promptSize.floorTokens ?? Infinity)),
    );
  const y = (value) => height - 2 - (value / maxValue) * (height - 4);
  const waveWidth = (right - left) / 6;
  const segments = [
    ["recent", promptSize.totalTokens],
    ["archive", promptSize.prefixTokens + promptSize.archiveTokens],
    ["prefix", promptSize.prefixTokens],
  ];
  const shape = { x: left, y: top, width: right - left, height: height - 4, rx: 14 };
  let lastLabelY = Infinity;
  return svg(
    "svg.tank",
    { width, height, role: "img", "aria-label": `The prompt holds ${formatQuantity(promptSize.totalTokens, "token")}` },
    svg("clipPath", { id: "tank" }, svg("rect", shape)),
    svg("rect.frame", shape),
    svg(
      "g",
      { "clip-path": "url(#tank)" },
      segments.map(
        ([kind, level]) =>
          level > 0 &&
          svg(`path.${kind}`, {
            d: `M${left} ${y(level)}${kind === "recent" ? `q${waveWidth / 2} -6 ${waveWidth} 0${` t${waveWidth} 0`.repeat(5)}` : `H${right}`}V${height}H${left}Z`,
          }),
      ),
    ),
    thresholds
      .filter(([level]) => level < maxValue)
      .map(([level, label]) => {
        lastLabelY = Math.min(y(level) + 4, lastLabelY - 15);
        return [
          svg("line.waterline", { x1: left, x2: right + 6, y1: y(level), y2: y(level) }),
          svg("text", { x: right + 11, y: lastLabelY }, `${label} ${formatCompact(level)}`),
        ];
      }),
    promptSize.triggerTokens >= maxValue &&
      svg("text", { x: right + 11, y: 14 }, `↑ Must trim ${formatCompact(promptSize.triggerTokens)}`),
  );
}

export function renderPromptSizeBar(promptSize) {
  const maxTokens = Math.max(promptSize.triggerTokens, promptSize.totalTokens);
  const title = Object.entries(SEGMENT_LABELS)
    .map(([kind, label]) => `${label} ${formatCompact(promptSize[`${kind}Tokens`])}`)
    .join(", ");
  return h(
    "span.level",
    { title: `${title}; a trim must come at ${formatCompact(promptSize.triggerTokens)}` },
    h(
      "span.meter",
      {},
      Object.keys(SEGMENT_LABELS).map((kind) =>
        h(`i.${kind}`, { style: { width: `${(100 * promptSize[`${kind}Tokens`]) / maxTokens}%` } }),
      ),
    ),
    formatCompact(promptSize.totalTokens),
  );
}
