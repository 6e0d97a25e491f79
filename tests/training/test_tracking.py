"""`--wandb`, with the real package in its offline mode."""

import json
import struct
import sys
from pathlib import Path

import pytest
from reaching import write_base, write_recipe

from oneiro.runs.folder import RunFolder

pytestmark = pytest.mark.slow

BLOCK, HEADER = 2**15, 7  # W&B's file is a LevelDB log.


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("DIR", "CONFIG_DIR", "DATA_DIR", "CACHE_DIR"):
            patch.setenv(f"WANDB_{name}", str(folder))
        wandb = pytest.importorskip("wandb", reason="needs the extra `wandb`")
        yield folder
        wandb.teardown()


@pytest.fixture
def sent(home):
    """The records of each W&B run that has begun since it was last called."""
    seen = set(home.rglob("*.wandb"))

    def new_runs():
        paths = set(home.rglob("*.wandb")) - seen
        seen.update(paths)
        return [list(records_of(path.read_bytes())) for path in paths]

    return new_runs


def records_of(data):
    from wandb.proto.wandb_internal_pb2 import Record

    place, whole = HEADER, b""
    while place + HEADER <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, place)
        place += HEADER + size
        whole += data[place - size : place]
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(whole)
            whole = b""
        if -place % BLOCK < HEADER:
            place += -place % BLOCK


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def curve(records, name):
    """Against the axis that W&B was told to plot it on."""
    (axis,) = {r.metric.step_metric for r in records if r.metric.name == name}
    rows = [values(record.history.item) for record in records]
    return [(row[axis], row[name]) for row in rows if name in row]


def logged(run, name):
    return [(row["iteration"], row[name]) for row in RunFolder(run).read_metrics() if name in row]


def test_fine_tuning_sends_its_log_and_again_whole_when_resumed(oneiro, train, sent, tmp_path):
    line = *train, "--out", tmp_path / "run", "--resume"
    oneiro(*line, "--iterations", 1)
    oneiro(*line, "--iterations", 2, "--wandb", "arms", "--dry-run")
    assert sent() == []
    oneiro(*line, "--iterations", 2, "--wandb", "lab/arms")
    (records,) = sent()
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.entity, run.project, run.run_group) == ("lab", "arms", "run")
    assert not run.host
    assert values(run.config.update)["iterations"] == 2
    assert curve(records, "imagined/return") == logged(tmp_path / "run", "imagined/return")
    assert [step for step, _ in curve(records, "imagined/return")] == [1, 2]
    kinds = {record.WhichOneof("record_type") for record in records}
    assert not kinds & {"output", "output_raw", "stats", "files", "artifact"}


def test_improve_sends_each_rounds_training_and_result(
    oneiro, reach, tiny_encoder, sent, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    given = "--env", "reach/open", "--policy", write_base(Path("base")), "--encoder", tiny_encoder
    line = "improve", write_recipe(Path("recipe.toml")), *given, "--out", "run", "--workers", 1
    last = oneiro(*line, "--wandb", "arms")["rounds"][-1]
    (records,) = sent()
    train = Path(f"rounds/{last['number']}/train")
    assert (rows := logged("run" / train, "imagined/success"))
    assert curve(records, f"{train}/imagined/success") == rows
    measured = [(last["number"], last["measured"]["success"])]
    assert curve(records, "measured/success") == measured
    oneiro(*line, "--wandb", "arms", "--resume")
    assert curve(*sent(), "measured/success") == measured


def test_its_failure_costs_no_training(oneiro, train, home, tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.Run.log", lambda *_: 1 / 0)
    line = *train, "--out", tmp_path / "run", "--iterations", 1
    assert "could not start" in oneiro.refuses(*line, "--wandb", "a?b")
    assert "names no project" in oneiro.refuses(*line, "--wandb", "lab/")
    assert oneiro(*line, "--wandb", "arms")["iterations"] == 1
    assert oneiro.err.count("is missing metrics") == 1


def test_only_the_caller_can_ask_for_it_and_it_needs_its_extra(
    oneiro, train, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    line = *train, "--out", tmp_path / "run"
    assert "oneiro[wandb]" in oneiro.refuses(*line, "--wandb", "arms")
    (tmp_path / "recipe.toml").write_text('wandb = "arms"')
    assert "unknown key 'wandb'" in oneiro.refuses(*line, "--recipe", tmp_path / "recipe.toml")
    assert not (tmp_path / "run").exists()
