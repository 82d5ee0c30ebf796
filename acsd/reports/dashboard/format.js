// Number and date formatting. An unknown value is displayed as a question mark, never as zero.

const compactFormat = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });

export const formatCount = (number) => number.toLocaleString("en-US");
export const formatCompact = (number) => compactFormat.format(number).replace("K", "k");
export const formatQuantity = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
export const getKnownCost = (totals) => (totals.unpricedCalls && !totals.costUsd ? null : totals.costUsd);
export const formatProject = (path) => path.split(/[/\\]/).findLast(Boolean) ?? path;

export function formatUsd(amount) {
  if (amount === null) return "?";
  const digits = amount === 0 || Math.abs(amount) >= 0.1 ? 2 : 4;
  // Round as the CLI does: by the exact binary value, and an exact tie to even. Only multiples of 1/32 can be ties.
  const rounded = Number.isInteger(amount * 32) ? amount : Number(amount.toFixed(digits));
  const text = Math.abs(rounded).toLocaleString("en-US", {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
    roundingMode: "halfEven",
  });
  return `${amount < 0 ? "−" : ""}$${text}`;
}

/** Format the cost in `totals`. It ends in "+" if some calls are unpriced. */
export function formatTotalCost(totals) {
  return formatUsd(getKnownCost(totals)) + (totals.unpricedCalls && totals.costUsd ? "+" : "");
}

export function formatPercent(part, total) {
  if (!total) return "–";
  return part === null ? "?" : `${Math.round((100 * part) / total)}%`;
}

export function formatDate(seconds, options = { timeStyle: "medium" }) {
  return new Date(seconds * 1000).toLocaleString(undefined, options);
}

/** Format a Unix timestamp as a time if it is today, and as a date and time otherwise. */
export function formatTimestamp(seconds) {
  const isToday = new Date(seconds * 1000).toDateString() === new Date().toDateString();
  return formatDate(
    seconds,
    isToday ? undefined : { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" },
  );
}
