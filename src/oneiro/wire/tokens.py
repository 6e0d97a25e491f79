"""The secret that a server on a public address asks for. It is no flag, as `ps` shows those."""

from __future__ import annotations

import os

from oneiro.core.errors import OneiroError

TOKEN_VARIABLE = "ONEIRO_TOKEN"


def require_sendable(token: str) -> str:
    if not all("!" <= character <= "~" for character in token):
        raise OneiroError(f"{TOKEN_VARIABLE} must be printable ASCII without spaces.")
    return token


def authorization(scheme: str = "Bearer") -> dict[str, str]:
    """The header that carries this process's token, if it has one."""
    token = os.environ.get(TOKEN_VARIABLE)
    return {"Authorization": f"{scheme} {require_sendable(token)}"} if token else {}
