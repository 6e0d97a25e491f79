"""The versions that go with every score, as the simulator's own interpreter sees them."""

from __future__ import annotations

import json
from contextlib import suppress
from importlib import metadata


def installed_versions(*distributions: str) -> dict[str, str]:
    """Of those that are installed. One that came from git also gives its commit."""
    versions = {}
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found = metadata.distribution(name)
            origin = json.loads(found.read_text("direct_url.json") or "{}")
            commit = origin.get("vcs_info", {}).get("commit_id")
            versions[name] = f"{found.version}+{commit:.12}" if commit else found.version
    return versions
