"""Telling a server's URL from a name or a folder."""

from __future__ import annotations

from urllib.parse import SplitResult, urlsplit

from oneiro.core.errors import OneiroError


def is_url(name: object) -> bool:
    return "://" in str(name)


def split_url(url: str, *schemes: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        sound = parts.hostname and parts.port != 0 and url.isascii() and url.split() == [url]
    except ValueError:
        sound = False
    if not sound or parts.scheme not in schemes:
        pickles = " RPent's socket transport is pickle, which would run the server's code here."
        raise OneiroError(
            f"'{url}' is not the URL of a server. Write {' or '.join(f'{s}://' for s in schemes)} "
            f"and then HOST:PORT.{pickles if url.startswith('socket:') else ''}"
        )
    if "@" in parts.netloc or parts.query:
        raise OneiroError(
            "A server's URL is kept in results, so it may hold no user name, password or query. "
            "Put a token in ONEIRO_TOKEN."
        )
    return parts
