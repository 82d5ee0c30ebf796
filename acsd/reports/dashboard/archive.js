// The list of stubs in the latest prompt, and the dialog that the fragment's `trim` and `stub` parameters select.

import { fetchJson } from "./api.js";
import { renderComparison } from "./comparison.js";
import { createSlot, h, renderCard, renderEmptyState, renderTable } from "./dom.js";
import { formatCompact, formatCount, formatQuantity, formatTimestamp } from "./format.js";
import { buildLink, hasDialog, leaveDialog } from "./router.js";

const INITIAL_STUB_LIMIT = 12;
const STUBS_TTL_MS = 20_000;
const REFETCH_TOOLTIP = "A recall, or a repeat of a read or search whose result was archived.";

const dialog = document.querySelector("dialog");
// The event is asynchronous, so another dialog may have opened since.
dialog.addEventListener("close", () => dialog.open || leaveDialog());

export function createArchive() {
  let [stubs, isObserved, rowLimit] = [[], false, INITIAL_STUB_LIMIT];
  let lastLoad, dialogKey;
  const summary = createSlot(
    "span.muted",
    ({ stubCount, refetchCount }) =>
      stubCount > 0 && [
        `${formatQuantity(stubCount, "stub")} · `,
        h("abbr", { title: REFETCH_TOOLTIP }, `${formatCount(refetchCount)} fetched again`),
      ],
  );
  const showOlderStubs = () => {
    rowLimit *= 4;
    showList();
  };
  const list = createSlot("div", ({ rows, hiddenCount, query }) => {
    if (!rows.length)
      return renderEmptyState(query ? "No stub matches." : "Nothing is archived. The model sees every message whole.");
    return [
      isObserved && h("p.note", {}, "acsd only observed: these stubs were never sent, and the model saw it all."),
      renderStubTable(rows, {}),
      hiddenCount > 0 &&
        h("button.more", { "data-key": "older", onclick: showOlderStubs }, `Show older (${formatCount(hiddenCount)})`),
    ];
  });
  const filter = h("input", {
    type: "search",
    placeholder: "Find a tool, a path or a name in the stubs",
    "aria-label": "Filter the stubs",
    hidden: "",
    oninput: () => showList(),
  });

  function showList() {
    const query = filter.value.toLowerCase();
    const matches = stubs.filter((stub) => `${stub.tool} ${stub.gist} ${stub.text}`.toLowerCase().includes(query));
    list.setData({ rows: matches.slice(0, rowLimit), hiddenCount: matches.length - rowLimit, query, isObserved });
  }

  /** Open, replace or close the dialog. A live update leaves an open one unchanged. */
  async function showDialog(path, parameters, signal) {
    const key = JSON.stringify([parameters.trim, parameters.stub]);
    if (!hasDialog(parameters)) return dialog.close();
    if (dialog.open && key === dialogKey) return;
    const trim = parameters.trim && (await fetchJson(`${path}/trims/${encodeURIComponent(parameters.trim)}`, signal));
    const stub = (trim ? trim.removed : stubs).find((candidate) => candidate.original === parameters.stub);
    if (!stub && !trim) return leaveDialog();
    const { title, content, onOpen } = stub
      ? await renderComparison(stub, trim ? trim.observed : isObserved, trim ? "" : filter.value)
      : renderTrim(trim);
    signal.throwIfAborted();
    const closeButton = h("button.more", { onclick: () => dialog.close() }, "Close");
    dialog.replaceChildren(h("div.heading", {}, h("h2", {}, title), closeButton), content);
    if (dialog.open) closeButton.focus();
    else dialog.showModal();
    dialogKey = key;
    onOpen?.();
  }

  return {
    element: renderCard("Archive", summary, filter, list),
    /** Reload if `version` changed (a trim) or STUBS_TTL_MS passed (any call may fetch archived text again). */
    async refresh(path, version, parameters, signal) {
      if (path + version !== lastLoad?.key || Date.now() - lastLoad.at >= STUBS_TTL_MS) {
        const response = await fetchJson(`${path}/stubs`, signal);
        [stubs, isObserved] = [response.stubs.reverse(), response.observed];
        lastLoad = { key: path + version, at: Date.now() };
        filter.hidden = !stubs.length && !filter.value;
        summary.setData({ stubCount: stubs.length, refetchCount: response.regrets });
        showList();
      }
      await showDialog(path, parameters, signal);
    },
  };
}

function renderStubTable(stubs, linkParameters) {
  return renderTable(
    [
      ["What", ".name"],
      ["Tokens", ".numeric"],
      ["Stub", ".numeric"],
    ],
    stubs.map((stub) => [
      h(
        "a.link",
        { href: buildLink({ ...linkParameters, stub: stub.original }), title: stub.gist },
        h("span.badge", {}, `${stub.tool} ${stub.kind}`.trim()),
        stub.gist || stub.kind,
      ),
      formatCompact(stub.originalTokens),
      h("span.muted", {}, stub.text === null ? "condensed" : formatCompact(stub.stubTokens)),
    ]),
  );
}

function renderTrim({ step, at, reason, observed, tokensBefore, tokensAfter, removed }) {
  const sizes = `from ${formatCount(tokensBefore)} to ${formatCount(tokensAfter)} tokens`;
  return {
    title: `Trim at ${formatTimestamp(at)}: ${formatQuantity(removed.length, "message")}`,
    content: h(
      "div",
      {},
      h("p.muted", {}, `acsd ${observed ? "would have " : ""}${reason}, ${sizes}.`),
      h("div.scroll", {}, renderStubTable(removed, { trim: step })),
    ),
  };
}
