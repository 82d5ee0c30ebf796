// Tables of sessions with their agents, and of calls.

import { renderPromptSizeBar } from "./charts.js";
import { h, renderTable } from "./dom.js";
import {
  formatCompact,
  formatCount,
  formatPercent,
  formatProject,
  formatQuantity,
  formatTimestamp,
  formatTotalCost,
  formatUsd,
  getKnownCost,
} from "./format.js";
import { renderInlineCode } from "./header.js";
import { buildSessionLink } from "./router.js";
import { renderSaving } from "./tiles.js";

const TOTALS_COLUMNS = [
  ["Waterline", ".wide"],
  ["Trims", ".numeric.wide"],
  ["Calls", ".numeric.wide"],
  ["Cached", ".numeric.wide"],
  ["Cost", ".numeric"],
  ["Saved", ".numeric"],
  ["Last call", ".numeric.wide"],
];

/** Render each session's totals with its agents beneath, and before each project's first session that project's. */
export function renderSessionsTable(sessions, projects) {
  const rows = sessions.flatMap((session, index) => {
    const project = session.project !== sessions[index - 1]?.project && projects.find(isOfProject(session));
    const childRows = session.agents.length > 1 ? buildAgentRows(session, ".child") : [];
    return [project && buildProjectRow(project), buildSessionRow(session), ...childRows].filter(Boolean);
  });
  return renderTable([["Session", ".name"], ...TOTALS_COLUMNS], rows);
}

export function renderAgentsTable(session, selectedAlbum) {
  return renderTable([["Conversation", ".name"], ...TOTALS_COLUMNS], buildAgentRows(session, "", selectedAlbum));
}

function getAgentName(agent) {
  const fallback = agent.replyCacheHits === agent.calls ? "Answered from the reply cache" : "No stored text";
  return agent.taskName || agent.title || agent.taskId || (agent.album ?? fallback);
}

const isOfProject = (session) => (project) => project.project === session.project;

function buildProjectRow(project) {
  const name = [project.project || "No known project", h("small", {}, formatQuantity(project.sessionCount, "session"))];
  const cells = [name, "", "", formatCount(project.calls), "", formatTotalCost(project), renderSavings(project), ""];
  return { classes: ".group", cells };
}

function buildSessionRow(session) {
  const name = session.title || session.session;
  const details = [session.title && session.session, formatProject(session.project), session.agent];
  const link = h("a", { href: buildSessionLink(session.session), title: name }, name);
  const label = [link, h("small", { title: session.project }, details.filter(Boolean).join(" · "))];
  return { classes: ".session", cells: [label, ...buildTotalsCells(session, session.agents[0].tank)] };
}

function buildAgentRows(session, classes, selectedAlbum) {
  const rows = session.agents.map((agent) => {
    const hasSessionTitle = agent.lane === "main" && agent.title && agent.title === session.title;
    const name = hasSessionTitle ? "Main agent" : getAgentName(agent);
    const link = agent.album ? h("a", { href: buildSessionLink(session.session, agent.album), title: name }, name) : name;
    return {
      classes: classes + (agent.album && agent.album === selectedAlbum ? ".selected" : ""),
      cells: [[h("span.badge", {}, agent.lane), link], ...buildTotalsCells(agent, agent.tank)],
    };
  });
  const remainder = h("span.muted", {}, `and ${formatCount(session.moreAgents)} more`);
  return session.moreAgents ? [...rows, { classes, cells: [remainder, ...TOTALS_COLUMNS.map(() => "")] }] : rows;
}

function buildTotalsCells(totals, promptSize) {
  return [
    promptSize && renderPromptSizeBar(promptSize),
    promptSize && formatCount(promptSize.trims),
    formatCount(totals.calls),
    formatPercent(totals.cacheReadTokens, totals.reportedTokens),
    formatTotalCost(totals),
    renderSavings(totals),
    h("span.muted", {}, formatTimestamp(totals.lastCallAt)),
  ];
}

function renderSavings(totals) {
  return [
    renderSaving(getKnownCost(totals) === null ? null : totals.savedUsd),
    totals.wouldSaveUsd !== 0 && h("small", {}, `would save ${formatUsd(totals.wouldSaveUsd)}`),
  ];
}

function renderSessionCell(call, table) {
  const properties = { href: buildSessionLink(call.session), "data-key": `${table} ${call.at}` };
  return call.session && h("a", properties, call.session);
}

export function renderCallsTable(calls) {
  const columns = [
    ["Time"],
    ["Session", ".name"],
    ["Model", ".name.wide"],
    ["Status", ".numeric.wide"],
    ["Input", ".numeric.wide"],
    ["Cached", ".numeric"],
    ["Output", ".numeric.wide"],
    ["Cost", ".numeric"],
    ["Took", ".numeric.wide"],
  ];
  return renderTable(
    columns,
    calls.map((call) => [
      h("span.muted", {}, formatTimestamp(call.at)),
      renderSessionCell(call, "calls"),
      call.model,
      h(call.status >= 400 ? "span.lost" : "span", {}, call.status),
      formatCompact(call.inputTokens),
      call.replyCache ? "reply" : formatPercent(call.cacheReadTokens, call.inputTokens),
      call.purpose || formatCompact(call.outputTokens),
      formatUsd(call.costUsd),
      `${call.seconds.toFixed(1)} s`,
    ]),
  );
}

/** Render calls that acsd refused, which have a message, and calls that failed upstream. */
export function renderFailuresTable(calls) {
  const columns = [["Time"], ["Session", ".wide"], ["Status", ".numeric"], ["Reason", ".text"]];
  return renderTable(
    columns,
    calls.map((call) => [
      h("span.muted", {}, formatTimestamp(call.at)),
      renderSessionCell(call, "failures"),
      h("span.lost", {}, call.status),
      call.message ? renderInlineCode(call.message) : `The call to ${call.model} failed upstream.`,
    ]),
  );
}
