// The page header: the connection's health, and the budgets, quotas and loops that block calls or warn.

import { createSlot, h } from "./dom.js";
import { formatQuantity } from "./format.js";

const MAX_ALERTS = 3;

const health = document.querySelector("#health");
const alertList = createSlot("div", (alerts) => [
  alerts.slice(0, MAX_ALERTS).map(renderAlert),
  alerts.length > MAX_ALERTS && h("p.note", {}, `${alerts.length - MAX_ALERTS} more: see acsd status`),
]);
document.querySelector("#alerts").append(alertList);

export const showAlerts = alertList.setData;

export function showPulseHealth({ mode, callsInFlight, faults, configError, alerts }, isViewStale) {
  const faultCount = Object.values(faults).reduce((sum, number) => sum + number, 0);
  const isBlocking = alerts.some((alert) => alert.blocking);
  const parts = [
    isViewStale ? "Figures are out of date; retrying" : mode === "observe" ? "Observing only" : "Live",
    isBlocking && "blocking calls",
    callsInFlight && `${formatQuantity(callsInFlight, "call")} in flight`,
    faultCount && `${formatQuantity(faultCount, "fault")}: see acsd logs`,
    configError && "the configuration has an error: see acsd status",
  ];
  const hasWarning = isViewStale || faultCount || configError || alerts.length;
  setHealth(isBlocking ? "down" : hasWarning ? "warning" : "live", parts.filter(Boolean).join(" · "));
}

export function setHealth(state, text) {
  health.className = state;
  if (health.textContent !== text) health.textContent = text;
}

/** Render `text`, in which backticks enclose commands. */
export const renderInlineCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

function renderAlert({ blocking, sessionName, message, remedy }) {
  const label = `${blocking ? "Blocked" : "Warning"}${sessionName ? ` in ${sessionName}` : ""}: `;
  return h(blocking ? "p.alert.loss" : "p.alert.fresh", {}, h("b", {}, label), renderInlineCode(`${message}. ${remedy}`));
}
