// Compares a stub with its original. A condensed message replaces many messages, and links to each by id.

import { fetchJson } from "./api.js";
import { h, renderEmptyState } from "./dom.js";
import { formatCount, formatQuantity } from "./format.js";

/** Return the dialog's title and content for `stub`. `onOpen` scrolls to the first line that contains `query`. */
export async function renderComparison(stub, isObserved, query) {
  const text = stub.text ?? "";
  const isCondensed = Object.keys(stub.members).length > 0;
  const originalPane = h("section");
  let requestedId;

  const linkMemberIds = (linkedText) =>
    linkedText
      .split(/\b([0-9a-f]{6,})\b/)
      .map((part) =>
        Object.hasOwn(stub.members, part)
          ? h("button.id", { onclick: () => showOriginal(stub.members[part]) }, part)
          : part,
      );

  async function showOriginal(id) {
    requestedId = id;
    const isIndex = isCondensed && id === stub.original;
    const message = await fetchJson(`messages/${id}`).catch((error) => ({ error }));
    if (requestedId !== id) return;
    if (message.error) return originalPane.replaceChildren(renderEmptyState(message.error.message));
    const aside =
      isCondensed && !isIndex
        ? h("button.id", { onclick: () => showOriginal(stub.original) }, "Back to the list")
        : formatQuantity(stub.originalTokens, "token");
    originalPane.replaceChildren(
      renderHeading(isIndex ? "The originals: choose one by its id" : `The original, ${message.recallId}`, aside),
      h("pre", { tabindex: 0 }, isIndex ? linkMemberIds(message.text) : message.text),
      h(
        "p.muted",
        {},
        (message.isCut || message.attachments > 0) && [
          h("code", {}, `acsd recall ${message.recallId} --json`),
          " prints all of it, attachments included.",
        ],
      ),
    );
  }

  const matchIndex = query ? text.toLowerCase().indexOf(query.toLowerCase()) : -1;
  const scrollAnchor = h("span");
  const lineStart = text.lastIndexOf("\n", matchIndex) + 1;
  const stubText = h(
    "pre",
    { tabindex: 0 },
    linkMemberIds(text.slice(0, lineStart)),
    scrollAnchor,
    linkMemberIds(text.slice(lineStart)),
  );
  await showOriginal(stub.original);
  const stubPane = h(
    "section",
    {},
    renderHeading(
      isObserved ? "What acsd would have sent" : "What the model sees",
      formatQuantity(stub.stubTokens, "token"),
    ),
    stub.text === null ? renderEmptyState("Only the condensed message that lists it.") : stubText,
  );
  return {
    title: `Message ${formatCount(stub.position)}: ${isCondensed ? `${stub.kind}, condensed` : `${stub.tool} ${stub.kind}`}`,
    content: h("div.panes", {}, stubPane, originalPane),
    onOpen: () => matchIndex > 0 && scrollAnchor.scrollIntoView(),
  };
}

function renderHeading(title, aside) {
  return h("div.heading", {}, h("h3", {}, title), h("span.muted", {}, aside));
}
