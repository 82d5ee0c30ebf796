"""The certificate authorities that acsd trusts: the system's, and those that its clients are told to trust."""

import logging
import ssl
from collections.abc import Mapping
from pathlib import Path

log = logging.getLogger(__name__)

# Each names a PEM file or a directory of hashed certificates, for OpenSSL or for one family of clients.
CA_VARIABLES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "CODEX_CA_CERTIFICATE",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)


def create_ssl_context(environ: Mapping[str, str]) -> ssl.SSLContext | None:
    """Return a context that also trusts the CA_VARIABLES in `environ`, or None if they add no path."""
    # Loading a bundle takes about 50 ms, and the variables often name the same file as the default.
    defaults = ssl.get_default_verify_paths()
    default_paths = {Path(path).resolve() for path in (defaults.cafile, defaults.capath) if path}
    paths = {Path(environ[name]).resolve(): name for name in CA_VARIABLES if environ.get(name)}
    paths = {path: name for path, name in paths.items() if path not in default_paths}
    if not paths:
        return None
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    # Python 3.13 sets this flag, which rejects many private CAs that other clients accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for path, name in paths.items():
        try:
            context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
        except OSError as error:
            log.warning("the certificates in %s (%s) are ignored: %s", name, path, error)
    return context
