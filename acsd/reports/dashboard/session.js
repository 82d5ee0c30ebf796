// Session view: the session's totals and agents, then one conversation's calls, prompt size, misses and stubs.

import { fetchJson } from "./api.js";
import { createArchive } from "./archive.js";
import { SEGMENT_LABELS, renderCallsChart, renderPromptSizeChart } from "./charts.js";
import { createSlot, h, renderCard, renderEmptyState, renderLegend } from "./dom.js";
import { formatCompact } from "./format.js";
import { createMissList } from "./misses.js";
import { buildOverviewLink } from "./router.js";
import { renderAgentsTable } from "./tables.js";
import { renderTiles } from "./tiles.js";

export function createSessionView() {
  const chartSelection = {};
  const heading = createSlot("div.title", renderTitle);
  const totals = createSlot("div.tiles", renderTiles);
  const agents = createSlot(
    "div",
    ({ session, albumId }) =>
      session.agents.length > 1 && renderCard("Conversations", null, renderAgentsTable(session, albumId)),
  );
  const chartLegend = createSlot("div", (isObserved) =>
    renderLegend({
      cached: "Cached",
      fresh: "Fresh",
      other: isObserved ? "With acsd" : "Without acsd",
      trim: "Trim",
      miss: "Miss",
    }),
  );
  const calls = createSlot("div.chart", (data, width) =>
    data.calls.length
      ? renderCallsChart(data, width, chartSelection)
      : renderEmptyState("No call has been answered yet."),
  );
  const promptSizeNote = createSlot("span.muted", (isObserved) => isObserved && "if acsd were active");
  const promptSize = createSlot(
    "div",
    (data, width) => data && [renderPromptSizeChart(data, width), renderSegments(data)],
  );
  const [misses, archive] = [createMissList(), createArchive()];
  const conversation = h(
    "div.stack",
    {},
    h(
      "div.split",
      {},
      renderCard("Tokens in each call", chartLegend, calls),
      renderCard("Water tank", promptSizeNote, promptSize),
    ),
    h("div.halves", {}, misses.element, archive.element),
  );
  const noTextNotice = h("section.card", { hidden: "" }, renderEmptyState("No text of this session is stored."));

  return {
    element: h("div.stack", {}, heading, totals, agents, conversation, noTextNotice),
    showPulse() {},
    async refresh(parameters, signal) {
      const session = await fetchJson(`sessions/${encodeURIComponent(parameters.session ?? parameters.album)}`, signal);
      const albumId = parameters.album ?? session.agents.find((agent) => agent.album)?.album;
      const path = `albums/${encodeURIComponent(albumId)}`;
      const album = albumId && (await fetchJson(path, signal));
      const subAgentName = album && album.lane !== "main" && (album.totals.taskName || album.title || album.taskId);
      const title = session.title || session.session;
      document.title = `${title} · acsd`;
      const details = [session.session, session.project, session.agent, album?.calls.at(-1)?.model, subAgentName];
      heading.setData({ title, details: [...details, album?.retired && "ended by a reset"].filter(Boolean) });
      totals.setData(session);
      agents.setData({ session, albumId });
      [conversation.hidden, noTextNotice.hidden] = [!album, Boolean(album)];
      if (!album) return;

      const isObserved = album.calls.at(-1)?.observed ?? false;
      chartLegend.setData(isObserved);
      calls.setData({ calls: album.calls, misses: album.explained.misses });
      promptSizeNote.setData(isObserved);
      promptSize.setData(album.tank);
      misses.setData(album.explained);
      await archive.refresh(path, [album.tank?.trims, album.tank?.archiveTokens, isObserved].join(), parameters, signal);
    },
  };
}

function renderTitle({ title, details }) {
  return [
    h("h1", { title }, title),
    h("p.muted", {}, h("a", { href: buildOverviewLink() }, "All sessions"), ` / ${details.join(" · ")}`),
  ];
}

function renderSegments(promptSize) {
  const notes = { prefix: "tools, system text", archive: "older turns, as stubs", recent: "whole" };
  return h(
    "ul.layers",
    {},
    Object.entries(SEGMENT_LABELS)
      .reverse()
      .map(([kind, label]) =>
        h(
          "li",
          {},
          h(`i.${kind}`),
          label,
          h("span.muted", {}, notes[kind]),
          h("b", {}, formatCompact(promptSize[`${kind}Tokens`])),
        ),
      ),
  );
}
