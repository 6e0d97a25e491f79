"""Reading `success.csv`: one flag for each episode, as a spreadsheet saves it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_text
from oneiro.data import layout
from oneiro.data.label_folder import label_folder

_WORDS = {"success": True, "failure": False, "fail": False, "failed": False}
_FLAGS = _WORDS | {
    **dict.fromkeys(("1", "true", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "no", "n"), False),
}
# An unknown heading is refused, since one such as "failed" would turn every flag round.
_FLAG_HEADING = re.compile(r"(is|next|episode)?(success|successful|succeeded)(flag)?|outcome|flag")
_EPISODE_HEADING = re.compile(r"(episode|ep)(index|id|number|no)?")
_EPISODE = re.compile(r"(?:episode[ _]?)?([0-9]{1,9})")
_DECIMAL = re.compile(r"[0-9]{1,9}(\.[0-9]+)?(e\+?0[0-9])?")
_FORM = "Give each episode a line such as `0,yes`, under the header `episode,success`."


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def find_flags(root: Path) -> Path | None:
    """The user's own file for a Hugging Face dataset comes before one that was downloaded."""
    own = label_folder(root)
    return (_find_among(own) if own != root else None) or _find_among(root, root / "meta")


def _find_among(*folders: Path) -> Path | None:
    paths = [
        path
        for folder in folders
        for path in sorted(folder.glob("*"))
        if path.name.casefold() == layout.FLAGS
    ]
    if len(paths) > 1:
        raise OneiroError(f"Both {paths[0]} and {paths[1]} exist. Keep only one.")
    return paths[0] if paths else None


def read_flags(path: Path, episodes: int, optional: Container[int] = ()) -> list[bool | None]:
    """Whether each of the dataset's episodes succeeded. Only the `optional` ones may be missing."""
    rows, episode_column, flag_column = _find_columns(path, _read_rows(path), episodes)
    if not rows:
        raise OneiroError(f"{path} has only a header. {_FORM}")
    flags: dict[int, bool] = {}
    lines: dict[int, int] = {}
    for number, row in enumerate(rows):
        place = f"{path}, line {row.line}"
        if episode_column is not None:
            if not (match := _EPISODE.fullmatch(cell := row.cell(episode_column))):
                raise OneiroError(f"{place}: {cell[:40]!r} is not an episode's number. {_FORM}")
            number = int(match[1])
        if number >= episodes:
            raise OneiroError(
                f"{place}: the dataset has no episode {number}. Number its episodes from 0 to "
                f"{episodes - 1}, or remove the line."
            )
        if number in lines:
            raise OneiroError(
                f"{place}: episode {number} is already on line {lines[number]}. Keep only one."
            )
        if (cell := row.cell(flag_column)) not in _FLAGS:
            raise OneiroError(
                f"{place}: {cell[:40]!r} is not a flag. Write 1 or 0, true or false, yes or no, "
                "or success or failure."
            )
        flags[number], lines[number] = _FLAGS[cell], row.line
    if missing := [n for n in range(episodes) if n not in flags and n not in optional]:
        raise OneiroError(
            f"{path} has no line for episode {missing[0]} ({len(missing)} of {episodes} are "
            f"missing). Add one after line {lines.get(missing[0] - 1, rows[-1].line)}."
        )
    return [flags.get(number) for number in range(episodes)]


def _read_rows(path: Path) -> list[_Row]:
    """Without blank lines or the blank columns on either side."""
    text = read_text(path)
    lines = text.splitlines()
    # Notes may hold the other marks, but only the separator is on every line.
    separator = max("\t;,", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, list(map(_tidied, cells))) for cells in reader]
    except csv.Error as error:
        raise OneiroError(f"{path}, line {reader.line_num}: {error}. Save it as CSV.") from None
    # A line such as `sep=;` is for Excel.
    rows = [row for row in rows if any(row.cells) and row.cells[0] != "sep="]
    used = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    if not used:
        raise OneiroError(f"{path} is empty. {_FORM}")
    first, last = min(used), max(used)
    if first == last and all(row.cells[first:][:2] == [str(n), ""] for n, row in enumerate(rows)):
        raise OneiroError(f"{path} numbers its episodes, but gives them no flags. {_FORM}")
    return [_Row(row.line, row.cells[first : last + 1]) for row in rows]


def _tidied(cell: str) -> str:
    """In lower case. pandas may write 1 as 1.0, and `numpy.savetxt` as 1.000e+00."""
    cell = cell.strip().casefold()
    is_whole = _DECIMAL.fullmatch(cell) and float(cell).is_integer()
    return str(int(float(cell))) if is_whole else cell


def _find_columns(
    path: Path, rows: list[_Row], episodes: int
) -> tuple[list[_Row], int | None, int]:
    """The rows below any header, the column of episodes if there is one, and that of flags."""
    if all(len(row.cells) == 1 for row in rows):
        # A first line that says "success" may be episode 0's flag.
        words = len(rows) == episodes and all(row.cells[0] in _WORDS for row in rows)
        has_header = not words and _headed(rows[0], _FLAG_HEADING)
        return rows[1:] if has_header else rows, None, 0
    for position, row in enumerate(rows):  # A title may stand above the header.
        flag, episode = _headed(row, _FLAG_HEADING), _headed(row, _EPISODE_HEADING)
        if not episode and position == 0 and not row.cells[0]:
            episode = [0]  # pandas leaves its index without a heading.
        if len(flag) == len(episode) == 1:
            return rows[position + 1 :], episode[0], flag[0]
    for row in rows:
        if any(row.cells[2:]):
            raise OneiroError(
                f"{path}, line {row.line}: it is unclear which columns to read. "
                "Head one 'episode' and one 'success'."
            )
    return rows, 0, 1


def _headed(row: _Row, heading: re.Pattern[str]) -> list[int]:
    names = (re.sub(r"[\W_]", "", cell) for cell in row.cells)
    return [column for column, name in enumerate(names) if heading.fullmatch(name)]
