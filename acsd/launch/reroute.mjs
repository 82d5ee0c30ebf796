// Sends a JavaScript agent's model calls through acsd. `acsd run` prepends its settings as the constant `run`.
//
// The agent still selects providers, authenticates and formats requests as it does without acsd. Each provider is
// registered with the daemon on its first call.

import { readFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";

// In each pattern, group 1 is the provider's base path, and group 2 is the path below it.
const V1_CALL = /^(.*?)(\/chat\/completions|\/responses(?:\/compact)?|\/messages(?:\/count_tokens)?|\/embeddings)$/;
const GOOGLE_CALL = /^(.*?)(\/v1(?:alpha|beta1?)?\/.*:(?:(?:stream)?generateContent|countTokens|(?:stream)?rawPredict))$/i;
const UNVERSIONED_GOOGLE_CALL = /^(.*?)(\/models\/[^/]+:(?:(?:stream)?generateContent|countTokens))$/i;
const BEDROCK_CALL = /^(.*?)(\/model\/[^/]*claude[^/]*\/invoke(?:-with-response-stream)?)$/;
const UNSUPPORTED_CALL = /\/model\/.+\/(?:converse|invoke)[\w-]*$|:(?:stream)?generateContent$|\/v1\w*\/interactions$/i;
const MCP_POLL_MS = 250;
const MAX_MCP_POLLS = 60;
const INSTALLED = Symbol.for("acsd.reroute");

const originalFetch = globalThis.fetch;
const proxyPaths = new Map();

async function getProxyPath(upstream) {
  if (!proxyPaths.has(upstream)) {
    const response = await originalFetch(`${run.registrationUrl}&${new URLSearchParams({ upstream })}`, {
      method: "POST",
      headers: { "x-acs-token": await readFile(run.tokenFile, "utf8") },
    });
    const body = await response.json();
    if (!response.ok) throw new Error(body.error.message);
    proxyPaths.set(upstream, body.path);
  }
  return proxyPaths.get(upstream);
}

// Returns the provider's base path and the path to call at acsd, or null if `path` is no supported model call.
function splitCallPath(path, headers) {
  let match = V1_CALL.exec(path);
  if (match) return match[2] === "/messages" && !headers.has("anthropic-version") ? null : [match[1], `/v1${match[2]}`];
  match = GOOGLE_CALL.exec(path) ?? BEDROCK_CALL.exec(path);
  if (match) return match.slice(1);
  match = UNVERSIONED_GOOGLE_CALL.exec(path);
  return match && [match[1], `/v1beta${match[2]}`];
}

// Returns the acsd URL for a POST to `url` and adds the access token to `headers`, or returns null to send it directly.
async function rerouteCall(url, headers) {
  const parts = splitCallPath(url.pathname, headers);
  const hasHostSignature = headers.get("authorization")?.startsWith("AWS4-");
  if (!parts || hasHostSignature) {
    if (run.hasBlockingBudget && (parts || UNSUPPORTED_CALL.test(url.pathname))) {
      throw new Error(`acsd cannot meter calls to ${url.host}, so they are rejected while a blocking budget is set`);
    }
    return null;
  }
  if (run.accessToken) headers.set("x-acs-token", run.accessToken);
  const proxyPath = await getProxyPath(run.upstream ?? url.origin + parts[0]);
  return new URL(proxyPath + parts[1] + url.search, run.registrationUrl).href;
}

async function fetchThroughProxy(input, init) {
  const url = parseUrl(input?.url ?? input);
  if (!url || (init?.method ?? input.method)?.toUpperCase() !== "POST") return originalFetch(input, init);
  const headers = new Headers(init?.headers ?? input.headers);
  const target = await rerouteCall(url, headers);
  if (!target) return originalFetch(input, init);
  return originalFetch(input.url ? new Request(target, input) : target, { ...init, headers });
}

// For opencode 1 and pi.
function installRerouting() {
  if (globalThis[INSTALLED]) return;
  globalThis[INSTALLED] = true;
  globalThis.fetch = Object.assign(fetchThroughProxy, originalFetch);
  if (globalThis.WebSocket) {
    // Reject WebSocket model calls, so that the agent falls back to HTTP.
    globalThis.WebSocket = new Proxy(WebSocket, {
      construct(target, parameters, newTarget) {
        if (parseUrl(parameters[0])?.pathname.endsWith("/responses")) {
          throw new Error("acsd accepts model calls over HTTP only");
        }
        return Reflect.construct(target, parameters, newTarget);
      },
    });
  }
}

// For opencode 2, which keeps its own reference to `fetch`.
async function installSessionHooks({ session, mcp, tool }) {
  // MCP tools that appeared after the first call would invalidate the provider's cache.
  await session.hook("prompt", async () => {
    const isActive = (server) => server.name === "acsd" && ["pending", "connected"].includes(server.status.status);
    const isLoading = async () =>
      (await mcp.list()).data.some(isActive) && !(await tool.list()).some(({ name }) => name.endsWith("recall"));
    for (let count = 0; count < MAX_MCP_POLLS && (await isLoading()); count++) await sleep(MCP_POLL_MS);
  });
  await session.hook("http.request", async (event) => {
    const { url, method } = event.request;
    const headers = new Headers(event.request.headers);
    const target = method === "POST" && (await rerouteCall(new URL(url), headers));
    if (target) event.request = new Request(target, { method, headers, body: await event.request.arrayBuffer() });
  });
  // acsd rejects the handshake, so that the agent falls back to HTTP.
  await session.hook("experimental.ws.handshake", (event) => {
    event.url = new URL("/v1/responses", run.registrationUrl.replace("http", "ws")).href;
  });
}

function parseUrl(url) {
  return URL.canParse(url) ? new URL(url) : null;
}
