// The URL fragment holds all view state, so that Back, a reload and a bookmark restore it.

const DIALOG_PARAMETERS = ["trim", "stub"];
const NO_DIALOG = { trim: null, stub: null };

const scrollPositions = new Map(); // by history entry id
let currentEntry;

export const getParameters = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const hasDialog = (parameters) => DIALOG_PARAMETERS.some((name) => name in parameters);

/** Return the current fragment with `changes`. A null or empty value removes its parameter. */
export function buildLink(changes) {
  // The fragment is never empty, since the browser would scroll to the top before its position is saved.
  const entries = Object.entries({ period: "1d", ...getParameters(), ...NO_DIALOG, ...changes });
  return `#${new URLSearchParams(entries.filter(([, value]) => value !== null && value !== ""))}`;
}

export const buildOverviewLink = () => buildLink({ session: null, album: null });
export const buildSessionLink = (session, album = null) => buildLink({ session, album });

/** Apply `changes` without adding a history entry. */
export function replaceParameters(changes) {
  history.replaceState(history.state, "", buildLink(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** Remove the dialog from the URL, and from the history if it was opened from this page. */
export function leaveDialog() {
  if (!hasDialog(getParameters())) return;
  if (currentEntry.dialogDepth) history.go(-currentEntry.dialogDepth);
  else replaceParameters({});
}

/** Record that the browser moved to another history entry. Return its scroll position, or undefined if it is new. */
export function enterHistoryEntry() {
  if (currentEntry) scrollPositions.set(currentEntry.id, scrollY);
  if (!history.state) {
    const dialogDepth = currentEntry && hasDialog(getParameters()) ? currentEntry.dialogDepth + 1 : 0;
    history.replaceState({ id: Math.random(), dialogDepth }, "");
  }
  currentEntry = history.state;
  return scrollPositions.get(currentEntry.id) ?? currentEntry.scrollY;
}

history.scrollRestoration = "manual"; // the browser would restore the position before the view has its data
addEventListener("beforeunload", () => history.replaceState({ ...history.state, scrollY }, ""));
