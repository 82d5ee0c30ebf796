// Entry point. Selects the view from the URL fragment, polls the daemon, and refreshes the view after each call.

import { HttpError, fetchJson, redeemTicket } from "./api.js";
import { h } from "./dom.js";
import { setHealth, showAlerts, showPulseHealth } from "./header.js";
import { createOverviewView } from "./overview.js";
import { buildLink, buildOverviewLink, enterHistoryEntry, getParameters } from "./router.js";
import { createSessionView } from "./session.js";

const POLL_INTERVAL_MS = 1000;
const PULSE_TIMEOUT_MS = 4000;
// A refresh is followed by a pause of this multiple of its duration, which bounds the load on the daemon.
const REFRESH_BACKOFF_FACTOR = 5;
const MAX_REFRESH_PAUSE_MS = 10_000;
const SLOW_REFRESH_MS = 3000;
const VIEW_TTL_MS = 30_000;

const main = document.querySelector("main");
let view, viewKey, pulse, pendingRefresh, lastRefresh, pendingScrollY;
let hasRefreshFailed = false;

async function handleNavigation() {
  const { ticket } = getParameters();
  if (ticket) {
    await redeemTicket(ticket).catch(() => {});
    history.replaceState(history.state, "", buildLink({ ticket: null }));
  }
  const parameters = getParameters();
  const savedScrollY = enterHistoryEntry();
  const key = JSON.stringify([parameters.session, parameters.album]);
  if (key !== viewKey) {
    document.querySelector("dialog").close();
    [view, viewKey] = [parameters.session || parameters.album ? createSessionView() : createOverviewView(), key];
    main.replaceChildren(view.element);
    pendingScrollY = savedScrollY ?? 0;
  }
  document.querySelector(".brand").href = buildOverviewLink();
  if (pulse) view.showPulse(pulse);
  refreshView();
}

/** Reload the view's data, aborting a refresh that is in progress. */
async function refreshView() {
  pendingRefresh?.controller.abort();
  const refresh = { controller: new AbortController(), startedAt: Date.now(), lastCall: pulse?.lastCall };
  [pendingRefresh, lastRefresh] = [refresh, null];
  try {
    await view.refresh(getParameters(), refresh.controller.signal);
    if (pendingRefresh !== refresh) return;
    if (!view.element.isConnected) main.replaceChildren(view.element); // replaces a notice
    if (pendingScrollY !== undefined) scrollTo(0, pendingScrollY);
    const pauseMs = Math.min(MAX_REFRESH_PAUSE_MS, REFRESH_BACKOFF_FACTOR * (Date.now() - refresh.startedAt));
    lastRefresh = { lastCall: refresh.lastCall, at: Date.now(), pauseMs };
    [pendingScrollY, hasRefreshFailed] = [undefined, false];
  } catch (error) {
    if (pendingRefresh !== refresh) return;
    hasRefreshFailed = !showNotice(error);
    if (!(error instanceof HttpError || error instanceof DOMException)) console.error(error);
  }
  pendingRefresh = null;
}

function isRefreshDue() {
  if (pendingRefresh) return false;
  if (!lastRefresh) return true;
  const ageMs = Date.now() - lastRefresh.at;
  return ageMs >= VIEW_TTL_MS || (lastRefresh.lastCall !== pulse.lastCall && ageMs >= lastRefresh.pauseMs);
}

/** Poll forever. The view is refreshed separately, so that a slow report cannot delay health and alerts. */
async function pollDaemon() {
  try {
    if (document.hidden && pulse) return;
    pulse = await fetchJson("pulse", AbortSignal.timeout(PULSE_TIMEOUT_MS));
    const isSlow = pendingRefresh && Date.now() - pendingRefresh.startedAt > SLOW_REFRESH_MS;
    showPulseHealth(pulse, hasRefreshFailed || isSlow);
    showAlerts(pulse.alerts);
    view.showPulse(pulse);
    if (isRefreshDue()) refreshView();
  } catch (error) {
    lastRefresh = null;
    setHealth("down", showNotice(error) ? "Locked" : "acsd is not answering; reconnecting");
  } finally {
    setTimeout(pollDaemon, POLL_INTERVAL_MS);
  }
}

/** Replace the view with a notice if `error` means that its data is unavailable. Return whether it does. */
function showNotice(error) {
  if (![400, 401, 404].includes(error.status)) return false;
  const content =
    error.status === 401
      ? ["Run ", h("code", {}, "acsd dashboard"), " for a link to this page. A link works once, and lasts a week."]
      : [error.message, " ", h("a", { href: buildOverviewLink() }, "All sessions")];
  const notice = h("section.card.notice", {}, h("p", {}, content));
  if (main.textContent !== notice.textContent) main.replaceChildren(notice);
  document.title = "acsd";
  return true;
}

addEventListener("hashchange", handleNavigation);
await handleNavigation();
pollDaemon();
