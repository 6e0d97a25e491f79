"""The one rule for resuming or replacing an output."""

import pytest

from oneiro.core.errors import OneiroError
from oneiro.core.files import staged_folder, write_document
from oneiro.runs.folder import RunFolder, RunRecord
from oneiro.runs.resume import OtherRunError, changes, check_output_folder, require_same


@pytest.fixture
def out(tmp_path):
    with staged_folder(tmp_path / "out") as folder:
        write_document(folder / "demo.json", "demo", {})
    return tmp_path / "out"


@pytest.mark.parametrize("resume", [None, False])
def test_an_earlier_output_needs_a_flag_that_the_command_has(out, resume):
    with pytest.raises(OneiroError, match="--overwrite to replace it") as refusal:
        check_output_folder(out, "demo.json", overwrite=False, resume=resume)
    assert ("--resume" in str(refusal.value)) == (resume is not None)


@pytest.mark.parametrize("flags", [(True, False), (False, True)])
def test_no_flag_gives_up_an_input_or_the_output_of_another(out, flags):
    check_output_folder(out, "demo.json", *flags, inputs=[out / "kept"], entries=[out / "policy"])
    with pytest.raises(OneiroError, match="policy would be overwritten"):
        check_output_folder(out, "demo.json", *flags, inputs=[out / "policy"])
    with pytest.raises(OneiroError, match="not this command's output"):
        check_output_folder(out, "world.json", *flags)


def test_only_the_declared_settings_may_change():
    stored = {"seed": 0, "hours": 1, "vla": {"tokenizer": "a", "chunk": 8}}
    current = {"seed": 0, "hours": 2, "vla": {"tokenizer": "b", "chunk": 4}}
    assert changes(stored, current, ["hours", "vla.tokenizer"]) == ["vla.chunk: 8 against 4"]
    assert changes(stored, current, ["hours", "vla"]) == []
    assert stored["vla"] == {"tokenizer": "a", "chunk": 8}


def test_a_simulator_may_change_only_where_its_version_was_not_stored():
    now = {"versions": {"libero": "2"}}
    assert changes({"versions": {}}, now) == changes({}, now) == []
    assert changes({"versions": {"libero": "1"}}, now) == ["versions.libero: 1 against 2"]


def test_a_refusal_counts_the_changes_that_it_does_not_show(tmp_path):
    with pytest.raises(OtherRunError, match=r"f: 0 against 1; and 2 more\)"):
        require_same(tmp_path, dict.fromkeys("abcdefgh", 0), dict.fromkeys("abcdefgh", 1))


def test_an_input_may_move_but_not_change(tmp_path):
    def record(path, fingerprint):
        return RunRecord({"policy": path}, {"policy": fingerprint}, "cpu", {})

    (run := RunFolder(tmp_path)).write(record("here", "abc"))
    run.check(record("there", "abc"), (), (), resume=True, overwrite=False)
    with pytest.raises(OtherRunError, match="policy: abc against def"):
        run.check(record("here", "def"), (), (), resume=True, overwrite=False)
