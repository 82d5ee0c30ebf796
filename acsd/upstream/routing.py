"""Resolution of a model name to a configured upstream. There is no implicit default."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from yarl import URL

from acsd.config.schema import Config, ProviderSettings, UpstreamSettings
from acsd.errors import NO_RETRY_HEADERS, ProxyError
from acsd.upstream.providers import Host, get_host_traits
from acsd.wire.addressing import join_api_path
from acsd.wire.dialect import Dialect
from acsd.wire.endpoints import find_dialect, replace_path_model


@dataclass(frozen=True)
class Route:
    """The resolved upstream of a call, with its model name and credentials."""

    name: str  # for logs
    base_url: URL
    model: str
    api_key: str | None
    forwards_client_key: bool
    headers: Mapping[str, str]
    traits: Host

    @property
    def host(self) -> str:
        return self.base_url.host or ""

    def build_url(
        self, path: str, query: str = "", dialect: Dialect | None = None, replaces_model: bool = False
    ) -> URL:
        """Return the upstream URL for a client's percent-encoded API `path` and `query`.

        `dialect` is the client's API, in case `path` does not tell. With `replaces_model`, a model in `path` is
        replaced with this route's.
        """
        path = replace_path_model(path, self.model) if replaces_model else path
        return _build_url(self.base_url, path, query, dialect or find_dialect(path, {}))


def resolve_route(model: str, config: Config, environ: Mapping[str, str]) -> Route:
    """Return the route for `model`: an exact route, else the longest provider name prefix, else the default upstream.

    Raise ProxyError if no upstream is configured, or if its required key is missing from `environ`.
    """
    providers = config.models.providers
    route = config.models.routes.get(model)
    sent_model = (route and route.model) or model
    if route and route.base_url:
        return _build_route(f'route "{model}"', [route], sent_model, environ)
    overrides = [route] if route else []
    name = (route and route.provider) or max(
        (name for name in providers if model == name or model.startswith((f"{name}/", f"{name}:", f"{name}-"))),
        key=len,
        default=None,
    )
    if name is not None:
        return _build_route(f'provider "{name}"', [*overrides, providers[name]], sent_model, environ)
    if not config.upstream.base_url:
        raise ProxyError(
            400,
            "no_upstream",
            f"acsd has no upstream for the model {model!r}. Run `acsd restart --upstream openai` (or another preset,"
            " or a URL), or set base_url under [upstream] in its configuration (`acsd config init` writes one).",
            NO_RETRY_HEADERS,
        )
    return _build_route("the default upstream", [*overrides, config.upstream], sent_model, environ)


def _build_route(name: str, layers: list[UpstreamSettings], model: str, environ: Mapping[str, str]) -> Route:
    """Merge `layers` into a route. The last layer supplies the URL; earlier ones override its key and headers."""
    keys = (
        layer.api_key.get_secret_value() if layer.api_key else environ.get(layer.api_key_env or "") for layer in layers
    )
    key = next(filter(None, keys), None)
    forwards_client_key = any(not isinstance(layer, ProviderSettings) or layer.forward_client_key for layer in layers)
    key_variable = next((layer.api_key_env for layer in layers if layer.api_key_env), None)
    if key_variable and not key and not forwards_client_key:
        message = f"acsd has no key for {name}: set {key_variable}, then run `acsd restart`."
        raise ProxyError(401, "no_upstream_key", message, NO_RETRY_HEADERS)
    headers = {key: value.get_secret_value() for layer in reversed(layers) for key, value in layer.headers.items()}
    base_url = _parse_url(layers[-1].base_url)
    traits = get_host_traits(layers[-1].behaves_like or base_url.host or "")
    return Route(name, base_url, model, key and key.strip(), forwards_client_key, headers, traits)


@lru_cache(maxsize=256)
def _build_url(base_url: URL, path: str, query: str, dialect: Dialect) -> URL:
    """A parameter in the query of `base_url`, such as Azure's `api-version`, replaces the client's."""
    parameters = [parameter for parameter in query.split("&") if parameter.partition("=")[0] not in base_url.query]
    return URL.build(
        scheme=base_url.scheme,
        authority=base_url.raw_authority,
        path=join_api_path(base_url.raw_path, path, dialect, get_host_traits(base_url.host or "").messages_base_path),
        query_string="&".join(filter(None, [base_url.raw_query_string, *parameters])),
        encoded=True,
    )


@lru_cache(maxsize=64)
def _parse_url(base_url: str) -> URL:
    return URL(base_url)
