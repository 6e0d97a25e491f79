"""Only the command line can name code to run or a host to contact."""

import json
import socket
from pathlib import Path

import pytest
from reaching import write_base
from simulators import STAND_INS

from oneiro.core.errors import OneiroError
from oneiro.core.naming import naming, require_named

MARKING = "open('imported', 'w').close()\nfrom corridor import make\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A URL of this test's own, and a module that leaves a mark. Neither may have been used."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(STAND_INS)
    monkeypatch.setenv("ONEIRO_TOKEN", "secret")
    Path("theirs.py").write_text(MARKING)
    Path("python").write_text("#!/bin/sh\ntouch imported\n")
    Path("python").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield f"http://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not Path("imported").exists()


@pytest.mark.usefixtures("reach")
@pytest.mark.parametrize(
    "recipe",
    [
        'env = "theirs:make"',
        'env = "{host}"',
        'env = "theirs:make"\nmethod = "finetune"',
        'env = "metaworld/push"\nsimulator.python = "python"',
        'env = "reach"\npolicy = "{host}"',
        'env = "reach"\ndemonstrations = {{ policy = "{host}", episodes = 1 }}',
        'env = "reach"\nbudget = 2000\nfit.codec.kind = "points"\ntrain.eval.env = "theirs:make"',
    ],
)
def test_a_recipe_of_improve_names_nothing(oneiro, host, tiny_encoder, recipe):
    Path("recipe.toml").write_text(recipe.format(host=host))
    encoder = () if "fine" in recipe or "fit" in recipe else ("--encoder", tiny_encoder)
    line = "improve", "recipe.toml", "--policy", write_base(Path("base"), chunk=4), *encoder
    assert "only the command line" in oneiro.refuses(*line, "--out", "run", "--dry-run")


@pytest.mark.parametrize("name", ["theirs:make", "{host}"])
def test_nor_does_a_run_or_a_recipe_of_train_or_eval(oneiro, host, train, name):
    name = name.format(host=host)
    Path("recipe.toml").write_text(f'eval.env = "{name}"\nprotocol.env = "{name}"')
    oneiro(*train, "--out", "run", "--iterations", 1)
    record = json.loads(Path("run/run.json").read_text())
    record["settings"]["eval"]["env"] = name
    Path("run/run.json").write_text(json.dumps(record))
    for line in (
        (*train, "--recipe", "recipe.toml", "--out", "other", "--dry-run"),
        ("train", "--out", "run", "--resume", "--dry-run"),
        ("eval", "--recipe", "recipe.toml", "--policy", "expert"),
    ):
        assert "only the command line" in oneiro.refuses(*line)


def test_what_the_command_line_names_too_is_used(oneiro, host):
    Path("recipe.toml").write_text('protocol.env = "theirs:make"')
    line = "eval", "--recipe", "recipe.toml", "--policy", "expert", "--episodes", 1, "--workers", 1
    assert oneiro(*line, "theirs:make")["episodes"] == 1
    Path("imported").unlink()


def test_a_path_is_named_in_any_spelling_and_a_program_needs_no_command_line():
    require_named("theirs:make", "import", "--env")
    with naming(["other", "--python=./bin/python"]):
        require_named(Path("bin/python").absolute(), "run", "--python")
        with pytest.raises(OneiroError, match="run other"):
            require_named(Path("other"), "run", "--python")
