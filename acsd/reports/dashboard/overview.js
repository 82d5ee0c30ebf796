// Overview view: spending over time, budgets, sessions with their sub-agents, and the latest calls.

import { fetchJson } from "./api.js";
import { SEGMENT_LABELS, renderSpendingChart } from "./charts.js";
import { createSlot, h, renderCard, renderEmptyState, renderLegend } from "./dom.js";
import { formatCount } from "./format.js";
import { renderLeversCard, renderLimitsCard, renderModelsCard, renderReplyCacheCard } from "./gauges.js";
import { buildLink, getParameters, replaceParameters } from "./router.js";
import { renderCallsTable, renderFailuresTable, renderSessionsTable } from "./tables.js";
import { renderTiles } from "./tiles.js";

const PERIODS = { "1h": "Hour", "1d": "Today", "7d": "7 days", "30d": "30 days", all: "All" };
const SORT_ORDERS = { last: "Latest", cost: "Cost", saving: "Saving", calls: "Calls" };
const PAGE_SESSION_COUNT = 25;
const MAX_LATEST_CALLS = 10;
const MAX_FAILURES = 5;
const SEARCH_DELAY_MS = 200;

export function createOverviewView() {
  document.title = "acsd";
  const chartSelection = {};
  let rejectedCalls = [];
  let overview, searchTimer;

  const periods = createSlot("div", (period) => renderChoices("Period", "period", PERIODS, period));
  const totals = createSlot("div.tiles", renderTiles);
  const spending = createSlot("div.chart", (data, width) =>
    data.buckets.some((bucket) => bucket.costUsd || bucket.savedUsd)
      ? renderSpendingChart(data, width, chartSelection)
      : renderEmptyState("Nothing with a known price was spent in this period."),
  );
  const limits = createSlot("div.stack", renderLimitsCard);
  const breakdowns = createSlot("div.gauges", ({ models, savedByLever, replyCacheStats }) => [
    renderModelsCard(models),
    renderLeversCard(savedByLever),
    renderReplyCacheCard(replyCacheStats),
  ]);
  const failures = createSlot(
    "div.failures",
    (calls) => calls.length > 0 && renderCard("Refused and failed calls", null, renderFailuresTable(calls)),
  );
  const searchInput = h("input", {
    type: "search",
    placeholder: "Find a title, name, project or agent",
    "aria-label": "Search the sessions",
    oninput: () => {
      clearTimeout(searchTimer);
      searchTimer = setTimeout(applySearch, SEARCH_DELAY_MS);
    },
  });
  const controls = createSlot("div", ({ sort, group }) => [
    renderChoices("Sort by", "sort", SORT_ORDERS, sort),
    renderChoices("Group", "group", { "": "List", project: "By project" }, group),
  ]);
  const sessions = createSlot("div", renderSessions);
  const calls = createSlot("div", (rows) =>
    rows.length ? renderCallsTable(rows) : renderEmptyState("No call has passed through acsd yet."),
  );

  const applySearch = () => {
    searchTimer = null;
    if (searchInput.isConnected) replaceParameters({ search: searchInput.value, page: null });
  };
  const showFailures = () => {
    const refusals = rejectedCalls.filter((call) => call.at >= overview.since);
    failures.setData([...refusals, ...overview.latestFailures].sort((a, b) => b.at - a.at).slice(0, MAX_FAILURES));
  };

  return {
    element: h(
      "div.stack",
      {},
      h("div.heading", {}, h("h1", {}, "Overview"), periods),
      totals,
      h(
        "div.split",
        {},
        renderCard("Spending", renderLegend({ spent: "Spent", saved: "Saved", loss: "Lost" }), spending),
        limits,
      ),
      breakdowns,
      failures,
      renderCard(
        "Sessions",
        h("div.wide", {}, renderLegend(SEGMENT_LABELS)),
        h("div.toolbar", {}, searchInput, controls),
        sessions,
      ),
      renderCard("Latest calls", null, calls),
    ),

    showPulse(pulse) {
      limits.setData({ budgets: pulse.budgets, quotas: pulse.quotas });
      rejectedCalls = pulse.rejectedCalls;
      if (overview) showFailures();
    },

    async refresh(parameters, signal) {
      const period = Object.hasOwn(PERIODS, parameters.period) ? parameters.period : "1d";
      const sort = Object.hasOwn(SORT_ORDERS, parameters.sort) ? parameters.sort : "last";
      const page = /^[1-9]\d{0,5}$/.test(parameters.page) ? Number(parameters.page) : 1;
      const { search = "", group = "" } = parameters;
      periods.setData(period);
      controls.setData({ sort, group });
      if (!searchTimer && searchInput.value !== search) searchInput.value = search;

      const query = new URLSearchParams({ period, sort, search, group, offset: (page - 1) * PAGE_SESSION_COUNT });
      const [response, replyCacheStats] = await Promise.all([
        fetchJson(`overview?${query}`, signal),
        fetchJson("cache", signal),
      ]);
      overview = response;
      totals.setData(overview.totals);
      spending.setData({ buckets: overview.buckets, bucketSeconds: overview.bucketSeconds });
      breakdowns.setData({ models: overview.models, savedByLever: overview.totals.savedByLever, replyCacheStats });
      sessions.setData({ rows: overview.sessions, projects: overview.projects, count: overview.sessionCount, page });
      calls.setData(overview.latestCalls.slice(0, MAX_LATEST_CALLS));
      showFailures();
    },
  };
}

/** Render links that set the fragment's `parameter` to each key of `labels`. */
function renderChoices(name, parameter, labels, selected) {
  const links = Object.entries(labels).map(([value, label]) => {
    const href = buildLink({ [parameter]: value, page: null });
    return h("a", { href, "data-key": label, "aria-current": value === selected && "true" }, label);
  });
  return h("nav.choices", { "aria-label": name }, links);
}

function renderSessions({ rows, projects, count, page }) {
  if (!count && getParameters().search) return renderEmptyState("No session in this period matches.");
  if (!count)
    return renderEmptyState(
      "No call in this period. Start an agent with ",
      h("code", {}, "acsd run -- claude"),
      ", or point one at ",
      h("code", {}, `${location.origin}/v1`),
      ".",
    );
  const pageCount = Math.ceil(count / PAGE_SESSION_COUNT);
  const renderPageLink = (label, target) =>
    target >= 1 && target <= pageCount
      ? h("a", { href: buildLink({ page: target }), "data-key": label }, label)
      : h("span.muted", {}, label);
  return [
    renderSessionsTable(rows, projects),
    (pageCount > 1 || page > 1) &&
      h(
        "nav.pages",
        { "aria-label": "Pages" },
        renderPageLink("Previous", Math.min(page - 1, pageCount)),
        `Page ${formatCount(page)} of ${formatCount(pageCount)}`,
        renderPageLink("Next", page + 1),
      ),
  ];
}
