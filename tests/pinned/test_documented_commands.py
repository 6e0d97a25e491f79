"""The command lines that the docs of the first release show still parse."""

import shlex

import first_release as stored
import huggingface_hub
import pytest
import tyro

KEPT, RETIRED = (
    [line for line in part.splitlines() if line.startswith("oneiro ")]
    for part in (stored.HERE / "documented-commands.txt").read_text().split("\n[retired]\n")
)
# Should parsing ever bypass `tyro.cli`, this flag is refused, and still no command runs.
UNKNOWN_FLAG = "--only-parse"


class Parsed(BaseException):
    pass


@pytest.fixture
def parses(oneiro, monkeypatch, tmp_path):
    """Some defaults come from a command's inputs, so stored files stand in for the Hub's."""
    parse = tyro.cli

    def parse_and_stop(*given, args, **options):
        parse(*given, args=[word for word in args if word != UNKNOWN_FLAG], **options)
        raise Parsed

    def download(name, **_):
        return tmp_path / ("openvla_oft" if "openvla" in name.casefold() else "world")

    def parses(line):
        try:
            oneiro.call(*shlex.split(line)[1:], UNKNOWN_FLAG)
        except Parsed:
            return True
        return False

    monkeypatch.chdir(stored.unpack(tmp_path))
    (tmp_path / "points").rename("pretrained")
    monkeypatch.setattr(tyro, "cli", parse_and_stop)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return parses


@pytest.mark.slow
def test_every_documented_command_parses(oneiro, parses):
    refused = {line: oneiro.err for line in KEPT if not parses(line)}
    assert len(KEPT) + len(RETIRED) > 100
    assert refused == {}


def test_a_retired_or_wrong_command_does_not(parses):
    wrong = "oneiro demo --no-such-flag", "oneiro demo --seed many", "oneiro export run"
    assert [line for line in (*wrong, *RETIRED) if parses(line)] == []
