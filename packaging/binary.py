"""The entry point of the one-file binary, which unpacks to a temporary directory that is deleted on exit."""

import os
import ssl
import sys
from pathlib import Path

from acsd.cli.entry import run_cli

SYSTEM_CERTIFICATES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")


def reset_child_environment() -> None:
    """Make a detached daemon unpack its own bundle, and keep agents from loading this bundle's libraries."""
    os.environ["PYINSTALLER_RESET_ENVIRONMENT"] = "1"
    os.environ.pop("LD_LIBRARY_PATH", None)
    if original := os.environ.pop("LD_LIBRARY_PATH_ORIG", None):
        os.environ["LD_LIBRARY_PATH"] = original


def lock_bundle_directory() -> None:
    """Lock the unpacked bundle, because systemd-tmpfiles deletes old files in /tmp except in locked directories."""
    if sys.platform == "linux":
        import fcntl

        fcntl.flock(os.open(sys._MEIPASS, os.O_RDONLY), fcntl.LOCK_SH)


def configure_ca_certificates() -> None:
    """Use a system or certifi CA bundle if OpenSSL's default path, fixed on the build system, does not exist."""
    if ssl.get_default_verify_paths().cafile or os.environ.get("SSL_CERT_DIR"):
        return
    import certifi

    bundle = next((path for path in SYSTEM_CERTIFICATES if Path(path).is_file()), None) or certifi.where()
    ssl.SSLContext.set_default_verify_paths = lambda context: context.load_verify_locations(bundle)


reset_child_environment()
lock_bundle_directory()
configure_ca_certificates()
run_cli()
