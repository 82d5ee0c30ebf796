// Client for the daemon's report routes. The dashboard link has a single-use ticket, exchanged for a read-only token.

const TOKEN_STORAGE_KEY = "acsd-token";
const TIMEOUT_MS = 10_000;

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function redeemTicket(ticket) {
  const response = await fetch("/dashboard/enter", {
    method: "POST",
    headers: { "x-acs-ticket": ticket },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  // On failure, keep the stored token: a redeemed link then still works in the browser that redeemed it.
  if (response.ok) localStorage.setItem(TOKEN_STORAGE_KEY, (await response.json()).token);
}

/** Fetch a report. Reject after TIMEOUT_MS, or when the optional `signal` aborts. */
export async function fetchJson(path, signal) {
  const response = await fetch(`/dashboard/data/${path}`, {
    headers: { "x-acs-token": localStorage.getItem(TOKEN_STORAGE_KEY) ?? "" },
    cache: "no-store", // otherwise a retry waits for the cache entry that a stalled request has locked
    signal: AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), signal].filter(Boolean)),
  });
  const body = await response.json();
  if (!response.ok) throw new HttpError(response.status, body.error.message);
  return body;
}
