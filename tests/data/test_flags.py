"""Success from a spreadsheet's CSV, or from a reward."""

import csv
import io
import json
import random

import numpy as np
import pytest
from scenes import TINY_WORLD, dot_episode, relabel, successes, write_dataset

from oneiro import OneiroError
from oneiro.data import layout
from oneiro.data.flags import read_flags
from oneiro.data.starts import Starts

SPELLINGS = [("0", "1"), ("false", "true"), ("no", "yes"), ("failure", "success")]


@pytest.fixture
def three(tmp_path):
    episodes = [dot_episode(n, 12, success_at=at) for n, at in enumerate((10, 10, None))]
    return write_dataset(tmp_path / "data", episodes)


def test_any_spreadsheets_form_gives_the_same_flags(tmp_path):
    chance, path = random.Random(0), tmp_path / layout.FLAGS
    for _ in range(300):
        flags = [chance.random() < 0.5 for _ in range(chance.randint(1, 12))]
        words, case = chance.choice(SPELLINGS), chance.choice([str.lower, str.upper, str.title])
        columns = chance.choice(["f", "ef", "ef", "fe", "nef", "efn"])
        cells = [
            {"e": n, "f": case(words[flag]), "n": 'slow, "late"\nand; odd'}
            for n, flag in enumerate(flags)
        ]
        if "e" in columns:
            chance.shuffle(cells)
        if columns not in ("f", "ef") or chance.random() < 0.5:
            episode = case(chance.choice(["episode", "episode_index", "episode id"]))
            cells.insert(0, {"e": episode, "f": case("success"), "n": "Notes"})
        rows = [[cell[column] for column in columns] for cell in cells]
        for blank in chance.choices([[], [""] * len(columns)], k=chance.randint(0, 2)):
            rows.insert(chance.randint(0, len(rows)), blank)
        text = io.StringIO()
        csv.writer(
            text,
            delimiter=chance.choice(",;\t"),
            lineterminator=chance.choice(["\n", "\r\n"]),
            quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        ).writerows(rows)
        path.write_bytes(text.getvalue().encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert read_flags(path, len(flags)) == flags, text.getvalue()


def test_any_other_text_is_read_or_refused_by_name(tmp_path):
    chance, path = random.Random(1), tmp_path / layout.FLAGS
    pieces = ["0", "1", "yes", "success", "episode", ",", ";", "\t", "\n", "\r", '"', "\0", "²"]
    refusals = []
    for _ in range(500):
        path.write_bytes("".join(chance.choices(pieces, k=chance.randint(0, 12))).encode())
        try:
            assert len(read_flags(path, 2)) == 2
        except OneiroError as error:
            refusals.append(str(error))
    assert refusals
    assert all(message.startswith(str(path)) for message in refusals)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1\n2,0\n", "no line for episode 1 (1 of 3 are missing). Add one after line 1"),
        ("success\n1\n0\n", "no line for episode 2"),
        ("0,1\n\n0,0\n", "line 3: episode 0 is already on line 1. Keep only one"),
        ("1,1\n2,0\n3,0\n", "line 3: the dataset has no episode 3. Number its episodes from 0"),
        ("episode;success\n0;1\n1;maybe\n", "line 3: 'maybe' is not a flag. Write 1 or 0"),
        ("0,1\n1,\n2,0\n", "line 2: '' is not a flag"),
        ("episode,failed\n0,1\n1,0\n2,0\n", "line 1: 'episode' is not an episode's number"),
        ("0,0,1\n1,1,0\n2,2,0\n", "line 1: it is unclear which columns"),
        ("0,\n1,\n", "numbers its episodes, but gives them no flags"),
        (";0;\n;1;\n;2;\n", "numbers its episodes, but gives them no flags"),
        ("episode,success\n", "has only a header"),
        ("\n", "is empty"),
    ],
)
def test_a_faulty_csv_is_named_with_its_line(tmp_path, text, expected):
    (path := tmp_path / layout.FLAGS).write_text(text)
    with pytest.raises(OneiroError) as refusal:
        read_flags(path, 3)
    assert str(refusal.value).startswith(str(path))
    assert expected in str(refusal.value)


def test_flags_overrule_a_column_but_keep_its_moments(oneiro, three):
    (three / "meta/Success.CSV").write_text(",success\n0,True\n1,False\n2,True\n")
    assert successes(three) == [[10, 11], [], [8, 9, 10, 11]]
    assert oneiro("inspect", three)["success_from"] == "success.csv"
    (three / layout.FLAGS).write_text("1\n1\n1\n")
    assert "Keep only one" in oneiro.refuses("inspect", three)


def test_a_flagged_dataset_can_be_appended_to(oneiro, three):
    (three / "meta" / layout.FLAGS).write_text("1\n0\n0\n")
    write_dataset(three, [dot_episode(3, 12)])
    assert json.loads((three / layout.STATS).read_text())["action"]["count"] == [48]
    assert "no line for episode 3" in oneiro.refuses("inspect", three)


def test_a_reward_of_0_or_1_marks_success(three):
    relabel(three, "next.reward", lambda flags: flags.astype(np.float32))
    assert successes(three) == [[10, 11], [10, 11], []]


def test_a_shaped_reward_is_not_taken_for_success(oneiro, three, tmp_path):
    relabel(three, "reward", lambda flags: flags + 0.25)
    assert oneiro("inspect", three)["success"] is None
    message = oneiro.refuses("keyframes", three, "--out", tmp_path / "starts")
    assert all(way in message for way in ("next.success", "reward", "success.csv"))


@pytest.mark.slow
def test_flags_alone_fit_a_world_and_mine_keyframes(oneiro, tmp_path):
    data = relabel(write_dataset(tmp_path / "data", [dot_episode(n, 24) for n in range(20)]))
    (data / layout.FLAGS).write_text("".join(f"{n},{int(n < 10)}\n" for n in range(20)))
    oneiro("fit", "world", data, "--out", tmp_path / "w", *TINY_WORLD)
    fit = json.loads((tmp_path / "w/world.json").read_text())["fit"]
    assert (fit["episodes"], fit["head"]["steps"]) == (16, 3)
    assert (fit["held_out"]["successes"], fit["held_out"]["failures"]) == (1, 1)

    oneiro("keyframes", data, "--out", tmp_path / "starts", "--align", 1)
    moments = Starts(tmp_path / "starts").moments
    assert {(m.episode, m.step) for m in moments if m.kind == "success"} == {
        (n, 12) for n in range(9)
    }
    assert {m.episode for m in moments if m.kind == "failure"} == set(range(10, 19))

    (data / layout.FLAGS).write_text("yes\n" * 20)
    assert "Failures are missing" in oneiro.refuses("fit", "world", data, "--out", tmp_path / "x")
