"""The model card of an export."""

import re
from dataclasses import fields, replace

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from pages import MARKUP
from reaching import write_base

import oneiro as api
from oneiro.core.errors import OneiroError
from oneiro.core.files import copy_folder, fingerprint, write_document, write_json
from oneiro.core.protocol import Protocol
from oneiro.evaluation.comparison.verdict import explain, with_verdict
from oneiro.evaluation.results import Rates, Score, read_evaluation
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord, Round
from oneiro.evaluation.tally import tally
from oneiro.runs.folder import RunFolder, RunRecord
from oneiro.training.logs import MetricLog

BASE_CARD = "---\nlicense: other\nlicense_name: mine\nlicense_link: LICENSE\n---\n# 99 % success\n"
UNMEASURED = "This policy has not been measured."


@pytest.fixture
def base(tmp_path):
    folder = write_base(tmp_path / "hub/models--someone--arm/snapshots/0a1b")
    (folder / "README.md").write_text(BASE_CARD)
    (folder / "LICENSE").write_text("The base's terms.")
    return folder


@pytest.fixture
def run(base, tmp_path):
    return trained(tmp_path / "run", base)


def trained(folder, base, drift=0.5):
    run = RunFolder(folder)
    run.write(RunRecord({"policy": str(base)}, {"policy": fingerprint(base)}, "cpu", {}))
    log = MetricLog(run, 0)
    for iteration, success in ((1, 0.5), (2, 0.9)):
        log.add(iteration, {"imagined/success": success, "imagined/episodes": 200})
    write_base(run.checkpoints / "000001", drift / 2)
    write_base(run.policy, drift)
    return run


def measure(folder, policy, baseline, successes=30, episodes=40, env="reach", **changes):
    def score(policy, successes):
        return Score(
            policy=str(policy),
            fingerprint=fingerprint(policy),
            protocol=Protocol(env, 0, 8, 2, 0.0, (), {}),
            **tally(np.arange(episodes) < successes, np.zeros((episodes, 0), bool), [], None),
        )

    result = with_verdict(score(policy, successes), score(baseline, 10))
    write_json(folder / "result.json", replace(result, **changes).to_json())
    return result


def card_of(source, out, **options):
    api.export(source, out=out, overwrite=True, **options)
    return (out / "README.md").read_text()


def test_it_gives_every_measurement_of_these_weights_and_no_other(run, base, tmp_path):
    measure(run.evaluations / "001", run.policy, base)
    measure(run.evaluations / "002", run.policy, run.checkpoints / "000001", 11, episodes=80)
    measure(run.evaluations / "003", base, base, episodes=33)
    card = card_of(run.path, tmp_path / "out")
    assert re.findall(r"### Measured on reach, over (\d+) episodes", card) == ["80", "40"]
    assert "against another policy: inconclusive" in card
    assert "against the policy that the run began with: better" in card
    assert "| This one | All | 40 | 75.0 % [59.8, 85.8] |\n| Baseline | All | 40 | 25.0 %" in card
    assert re.search(r"imagined success was 90.0 % .* over 200 episodes", card)
    assert UNMEASURED not in card
    card = card_of(run.checkpoints / "000001", tmp_path / "out")
    assert UNMEASURED in card
    assert "imagined success was 50.0 %" in card
    assert "75.0" not in card


def test_held_out_scenes_come_before_those_that_promoted_it(base, tmp_path):
    run = ImproveFolder(tmp_path / "run")
    write_document(run.record, "improve", ImproveRecord({"policy": str(base)}, {}, "cpu"))
    for number, promoted in ((1, True), (2, True), (3, False)):
        folder = run.round(number)
        policy = trained(folder.train.path, base, number / 10).policy
        measure(folder.evaluation, policy, base, episodes=40 + number)
        record = Round(
            number=number, recorded_episodes=1, real_episodes=1, candidate="train",
            promoted=promoted, reason="It could be luck.",
        )  # fmt: skip
        write_document(folder.record, "round", record)
    copy_folder(run.promoted(), run.policy)
    measure(run.final, run.policy, base, episodes=35)
    _, final, selecting = card_of(run.path, tmp_path / "out").split("### Measured on reach, over ")
    assert re.match(r"35 episodes.*were held out", final, re.S)
    assert re.match(r"42 episodes.*round 1 promoted: better.*may flatter", selecting, re.S)
    assert "not promoted. It could be luck." in card_of(policy, tmp_path / "out")

    evidence = explain(read_evaluation(folder.evaluation).comparison)
    write_document(folder.record, "round", replace(record, reason=evidence))
    assert card_of(policy, tmp_path / "out").count("alone succeeded in") == 1


def test_a_result_from_elsewhere_must_be_of_these_weights(run, base, tmp_path):
    out, result = tmp_path / "out", tmp_path / "result"
    measure(result, base, base)
    with pytest.raises(OneiroError, match="measured other weights"):
        card_of(run.path, out, evaluation=result)
    assert not out.exists()
    measure(result, run.policy, base)
    assert "over 40 episodes" in card_of(run.path, out, evaluation=result)
    measure(result, base, base, fingerprint="")
    assert "do not say which weights played" in card_of(run.path, out, evaluation=result)


def test_it_says_when_only_part_of_each_chunk_was_run(run, base, tmp_path):
    whole = measure(run.evaluations / "001", run.policy, base).protocol
    assert "of each chunk" not in card_of(run.path, tmp_path / "out")
    measure(run.evaluations / "001", run.policy, base, protocol=replace(whole, whole_chunk=False))
    assert "first 2 actions of each chunk" in card_of(run.path, tmp_path / "out")


def test_users_text_stays_text_and_no_path_or_server_is_named(run, base, tmp_path):
    task = f"{MARKUP} | *a* [b](c) `d` $e$ \\"
    whole = measure(run.evaluations / "001", run.policy, base)
    rates = Rates(**{field.name: getattr(whole, field.name) for field in fields(Rates)})
    measure(
        run.evaluations / "001", run.policy, base, env="http://robot.invalid:8000/secret",
        tasks={task: rates, "two\n# lines": rates},
        warnings=(f"{run.policy} saw these scenes.",),
    )  # fmt: skip
    card = card_of(run.path, tmp_path / "out")
    tokens = MarkdownIt().enable("table").parse(card)
    plain = [t.children[0].content for t in tokens if t.children and len(t.children) == 1]
    assert {task, "two # lines"} <= set(plain)
    assert "policy saw these scenes." in card
    assert not re.search(rf"invalid|secret|{tmp_path.name}|{tmp_path.parts[1]}/", card)


def test_the_bases_card_and_licence_are_kept_through_two_exports(run, tmp_path):
    first = card_of(run.path, tmp_path / "first")
    assert ModelCard(first).data.to_dict() == {
        "base_model": "someone/arm",
        "library_name": "oneiro",
        "license": "other",
        "license_name": "mine",
        "license_link": "LICENSE",
        "pipeline_tag": "robotics",
        "tags": ["robotics", "oneiro", "mini"],
    }
    second = card_of(tmp_path / "first", out := tmp_path / "second")
    assert ModelCard(second).data.license_name == "mine"
    linked = [(out / name).read_text() for name in re.findall(r"\]\((.+?)\)", second)]
    assert linked == [first, BASE_CARD, "The base's terms."]


@pytest.mark.parametrize("text", [b"No front matter", b"---\n[: {\n---\n", b"---\n- a\n---\n\xff"])
def test_no_licence_is_made_up_for_a_base_that_states_none(base, tmp_path, text):
    (base / "README.md").write_bytes(text)
    assert ModelCard(card_of(base, tmp_path / "out")).data.license is None
    assert (tmp_path / "out/BASE_MODEL_CARD.md").read_bytes() == text


def test_exporting_again_renews_the_result_and_keeps_what_the_user_wrote(
    run, base, tmp_path, capsys
):
    out, card = tmp_path / "out", tmp_path / "out/README.md"
    card.write_text(card_of(run.path, out).replace("# A robot policy", "# Mine") + "Thanks.\n")
    measure(run.evaluations / "001", run.policy, base)
    renewed = card_of(run.path, out)
    assert re.search(r"# Mine.*over 40 episodes.*Thanks", renewed, re.S)
    assert UNMEASURED not in renewed
    assert "warning" not in capsys.readouterr().err
    (base / "README.md").write_text("---\nlicense: gemma\n---\n")
    card_of(run.path, out)
    assert "does not give the base's licence" in capsys.readouterr().err
    card.write_text("All mine")
    assert card_of(run.path, out) == "All mine"
    assert "does not give the result" in capsys.readouterr().err
