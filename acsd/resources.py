"""Files that ship with acsd."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent


def get_resource_path(name: str) -> Path:
    """Return the path of resource `name`: inside the package in a build, or at the root of a source checkout."""
    packaged_path = PACKAGE_DIRECTORY / name
    return packaged_path if packaged_path.exists() else PACKAGE_DIRECTORY.parent / name
