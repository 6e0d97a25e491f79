"""The one rule for an output that is already there.

A command never writes over another's output, or over its own inputs. Its own earlier output needs
--overwrite to be replaced, or --resume to be continued. To be continued, it must have begun with
the same settings and inputs, apart from the settings that the command declares may change.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import is_vacant, read_json
from oneiro.core.migrations import require_resumable
from oneiro.core.ownership import require_own
from oneiro.core.protocol import version_differences
from oneiro.core.records import differences
from oneiro.core.unrecorded import document_of

MOST_CHANGES_SHOWN = 6


class OtherRunError(OneiroError):
    """What was to be resumed began with other settings or inputs."""


def check_output_folder(
    out: Path,
    document: str,
    overwrite: bool,
    resume: bool | None = None,
    *,
    inputs: Iterable[Path] = (),
    entries: Sequence[Path] = (),
) -> None:
    """`document` marks a folder as this command's. The rest is as for `check_own_output`."""
    if is_vacant(out):
        return
    marker = out / document
    is_ours = marker.is_file() and str(read_json(marker).get("format")).startswith("oneiro.")
    if not is_ours or document_of(out) not in (document, None):
        raise foreign_output(out)
    check_own_output(out, overwrite, resume, inputs=inputs, entries=entries)


def check_output_file(out: Path, overwrite: bool) -> None:
    if out.is_dir():
        raise OneiroError(f"{out} is a folder. Give --out a file name.")
    if out.exists():
        check_own_output(out, overwrite)


def check_own_output(
    out: Path,
    overwrite: bool,
    resume: bool | None = None,
    *,
    inputs: Iterable[Path] = (),
    entries: Sequence[Path] = (),
) -> None:
    """For an `out` that this command wrote earlier. `resume` is None if it cannot resume.

    `entries` are what the command removes or writes in place, unless it replaces `out` whole.
    """
    for path in inputs:
        if any(path.resolve().is_relative_to(entry.resolve()) for entry in entries or [out]):
            raise OneiroError(f"The input {path} would be overwritten. Choose another --out.")
    if overwrite:
        require_own(entries)
    elif not resume:
        continuing = "" if resume is None else "--resume to continue it, "
        raise OneiroError(
            f"{out} exists. Pass {continuing}--overwrite to replace it, or another --out."
        )


def foreign_output(path: Path) -> OneiroError:
    return OneiroError(f"{path} exists and is not this command's output. Choose another --out.")


def require_same(
    out: Path, stored: dict[str, Any], current: dict[str, Any], may_change: Sequence[str] = ()
) -> None:
    """Refuses to resume `out` unless `changes` finds none."""
    require_resumable(stored, out)
    if changed := changes(stored, current, may_change):
        if len(changed) > MOST_CHANGES_SHOWN:
            changed[MOST_CHANGES_SHOWN:] = [f"and {len(changed) - MOST_CHANGES_SHOWN} more"]
        raise OtherRunError(
            f"{out} began with other settings or inputs ({'; '.join(changed)}). Leave those as "
            "they were, or start again with another --out, or with --overwrite for --resume."
        )


def changes(
    stored: dict[str, Any], current: dict[str, Any], may_change: Sequence[str] = ()
) -> list[str]:
    """A phrase for each difference between two tables of settings and inputs' fingerprints.

    Inputs may move, so each is given by its fingerprint in place of its path. `may_change` names
    keys or tables, as `eval` or `vla.tokenizer`. A table `versions` holds the simulator's.
    """
    before, after = without(stored, may_change), without(current, may_change)
    began_on, now_on = before.pop("versions", None), after.pop("versions", {})
    return version_differences(began_on or now_on, now_on) + differences(before, after)


def without(table: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """A copy of `table` that lacks these keys, which may be dotted."""
    kept = {key: value for key, value in table.items() if key not in names}
    for name in names:
        outer, dot, inner = name.partition(".")
        if dot and isinstance(kept.get(outer), dict):
            kept[outer] = without(kept[outer], [inner])
    return kept
