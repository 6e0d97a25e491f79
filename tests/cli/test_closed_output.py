"""Output that nobody reads any more, as after `| head`, or that has no room."""

import os
import subprocess
import sys

import pytest


def complaints(words, stdout, unbuffered=""):
    done = subprocess.run(
        [sys.executable, "-m", "oneiro", *words.split()],
        stdout=stdout, stderr=subprocess.PIPE, text=True, check=False,
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
    )  # fmt: skip
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize(
    ("words", "unbuffered"),
    [
        ("--help", ""),
        ("--help", "1"),
        ("--version", ""),
        pytest.param("setup --help", "", marks=pytest.mark.slow),
        pytest.param("schedule --scenes 4 --json", "", marks=pytest.mark.slow),
    ],
)
def test_a_closed_pipe_ends_a_command_without_a_word(words, unbuffered):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert complaints(words, pipe, unbuffered) == ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_with_no_room_is_one_error():
    with open("/dev/full", "wb") as full:
        (line,) = complaints("--help", full).splitlines()
    assert "no room to write the output" in line
