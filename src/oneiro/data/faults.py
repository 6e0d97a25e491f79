"""Telling the user what is wrong with a dataset's files, and what can be done about it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from oneiro.core.errors import OneiroError
from oneiro.core.files import refuse_placeholder

MOST_NAMED = 40
RESTORE = (
    "If the dataset's source has this file whole, put that one in its place. If it has not, the "
    "recording or the tool that wrote it was cut short, and must be run again."
)
DELETE = "delete such episodes with `lerobot-edit-dataset --operation.type delete_episodes`"


@contextmanager
def reading(path: Path, what: str = "", remedy: str = RESTORE) -> Iterator[None]:
    """Report any fault in a file as the user's to fix, naming the file."""
    context = f" ({what})" if what else ""
    if not path.is_file():
        raise OneiroError(f"{path} is missing{context}. {remedy}")
    try:
        yield
    except KeyError as error:
        raise OneiroError(f"{path} lacks {error}{context}. {remedy}") from None
    except (pa.ArrowException, OSError, ValueError, TypeError, IndexError, OverflowError) as error:
        refuse_placeholder(path)
        raise OneiroError(f"{path} is damaged{context}: {error!s:.300}. {remedy}") from None


def name_episodes(numbers: Collection[int]) -> str:
    named = ", ".join(map(str, sorted(numbers)[:MOST_NAMED]))
    more = f" and {len(numbers) - MOST_NAMED} more" if len(numbers) > MOST_NAMED else ""
    return f"{'episodes' if len(numbers) > 1 else 'episode'} {named}{more}"


def refuse_episodes(root: Path, fault: str, details: Mapping[int, str], remedy: str) -> None:
    """If any has the `fault`, name them all, with the details of the first."""
    if details:
        first = min(details)
        raise OneiroError(
            f"{root}: {fault} in {name_episodes(details)}. Episode {first} {details[first]}. "
            f"{remedy}"
        )
