"""A verdict without a simulator: `schedule`, and `compare` on labelled datasets."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scenes import DOT_ENV, SPEC, arm_dataset

from oneiro.data import layout
from oneiro.data.label_file import Label
from oneiro.data.labelling import Labelling
from oneiro.evaluation.comparison.schedule import ScheduleSettings, plan_schedule
from oneiro.evaluation.statistics import LEVEL, paired_p_value, paired_power, wilson_interval
from oneiro.rollout.collect import collect
from oneiro.rollout.settings import CollectSettings

TASKS = ("push the dot", "leave the dot")


@pytest.fixture
def trials(tmp_path):
    """Writes a dataset whose outcomes are the digits of a text."""

    def write(name, outcomes, **options):
        root = arm_dataset(tmp_path / name, len(outcomes), first=100 * len(name), **options)
        (root / layout.FLAGS).write_text("\n".join(outcomes))
        return root

    return write


@pytest.fixture
def schedule(oneiro, tmp_path):
    oneiro("schedule", "--scenes", 16, "--tasks", *TASKS, "--out", tmp_path / "schedule.json")
    return "--schedule", tmp_path / "schedule.json"


def test_power_by_hand():
    # Six pairs reach p < 0.05 only by six wins, and five never do.
    assert paired_power(6, 0.5, 0.1) == pytest.approx(0.5**6)
    assert paired_power(5, 0.9, 0.0) == 0


@pytest.mark.parametrize(("success", "gain"), [(0.5, 0.2), (0.1, 0.15), (0.7, 0.3), (0.0, 1.0)])
def test_the_planned_scenes_show_the_gain_four_times_in_five_and_fewer_do_not(success, gain):
    settings = ScheduleSettings(success=success, gain=gain, sequential=False)
    plan, chance = plan_schedule(settings), np.random.default_rng(0)
    before, after = (chance.random((3000, plan.scenes)) < p for p in (success, success + gain))
    counts = Counter(zip((after > before).sum(1), (after < before).sum(1), strict=True))
    shown = sum(
        n for (w, lost), n in counts.items() if w > lost and paired_p_value(w, lost) < LEVEL
    )
    assert shown / 3000 == pytest.approx(plan.power, abs=0.025)
    fewer = plan_schedule(replace(settings, scenes=plan.scenes - 1))
    assert fewer.power < 0.8 <= plan.power


@pytest.mark.parametrize("tasks", [(), ("a",), ("a", "b"), ("a", "b", "c")])
def test_both_policies_play_each_scene_and_go_first_equally_often_in_each_task(oneiro, tasks):
    found = oneiro("schedule", "--scenes", 12, "--tasks", *tasks)["trials"]
    firsts, seconds = found[::2], found[1::2]
    for scene, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        assert (first["scene"], first["task"]) == (scene, second["task"])
        assert {first["policy"], second["policy"]} == {"baseline", "new"}
    turns = Counter((trial["task"], trial["policy"]) for trial in firsts)
    assert list(turns.values()) == [6 // (len(tasks) or 1)] * 2 * (len(tasks) or 1)


def test_a_schedule_pairs_what_is_inconclusive_unpaired(oneiro, trials, schedule):
    old = trials("old", "1111111" + "0" * 9, tasks=TASKS)
    new = trials("newer", "1" * 13 + "000", tasks=["Push the dot.", "leave  the dot"])
    assert oneiro("compare", old, new)["verdict"] == "inconclusive"
    result = oneiro("compare", old, new, *schedule)
    assert (result["verdict"], result["warnings"]) == ("better", [])
    assert result["comparison"]["p_value"] == pytest.approx(0.0385, abs=1e-4)  # Fixed: 2 / 2**6.
    assert [task["success"] for task in result["tasks"].values()] == [7 / 8, 6 / 8]
    assert result["tasks"].keys() == result["baseline"]["tasks"].keys()
    assert oneiro("compare", new, old, *schedule)["verdict"] == "worse"


@pytest.mark.slow
def test_compare_gives_the_verdict_once_the_trials_may_stop(oneiro, trials, tmp_path):
    plan = oneiro("schedule", "--success", 0.4, "--gain", 0.3, "--out", tmp_path / "plan.json")
    assert (plan["fewest_scenes"], plan["scenes"]) == (12, 59)
    old, schedule = trials("old", "0" * 12), ("--schedule", tmp_path / "plan.json")
    result = oneiro("compare", old, trials("newer", "1" * 12), *schedule)
    assert (result["verdict"], result["comparison"]["most_scenes"]) == ("better", 59)
    assert result["success_interval"][0] < wilson_interval(12, 12)[0] - 0.05
    # Six wins would pass the fixed test.
    unsettled = oneiro.refuses("compare", old, trials("middling", "01" * 6), *schedule)
    assert "Go on from trial 25" in unsettled
    assert "once both hold 13 episodes" in unsettled
    hopeless = oneiro("compare", trials("half", "001" * 4), old, *schedule)
    assert hopeless["verdict"] == "inconclusive"


def test_a_schedule_of_the_first_release_keeps_the_fixed_test(oneiro, trials, tmp_path):
    stored = {"format": "oneiro.schedule", "format_version": 1, "scenes": 16, "tasks": []}
    (file := tmp_path / "plan.json").write_text(
        json.dumps(stored | {"success": 0.5, "gain": 0.2, "power": 0.1, "seed": 7})
    )
    old, new = trials("old", "0" * 16), trials("newer", "1" * 6 + "0" * 10)
    result = oneiro("compare", old, new, "--schedule", file)
    assert (result["verdict"], result["comparison"]["p_value"]) == ("better", 2 / 2**6)
    assert result["success_interval"] == pytest.approx(wilson_interval(6, 16))
    early = trials("a", "0" * 14), trials("ab", "1" * 14)
    assert "Go on from trial 29" in oneiro.refuses("compare", *early, "--schedule", file)


def test_unpaired_4_of_25_against_10_of_25(oneiro, trials, tmp_path):
    result = oneiro(
        "compare", trials("old", "1" * 4 + "0" * 21), trials("newer", "1" * 10 + "0" * 15)
    )
    assert result["baseline"]["success_interval"] == pytest.approx([0.064, 0.347], abs=1e-3)
    assert (result["verdict"], result["comparison"]["paired"]) == ("inconclusive", False)
    assert result["comparison"]["episodes_to_settle"] > 25
    (saved := tmp_path / "saved.json").write_text(oneiro.out)
    assert oneiro("compare", saved, saved)["comparison"]["paired"] is False
    assert "two labelled datasets" in oneiro.refuses("compare", saved, tmp_path / "old")


@pytest.mark.parametrize(
    ("counts", "tasks", "message"),
    [
        ((9, 10), TASKS, "Go on from trial 20: the baseline policy in scene 9"),
        ((16, 17), TASKS, "newer holds 17"),
        ((16, 16), TASKS[::-1], "episode 0 has the task 'leave the dot'"),
    ],
)
def test_a_schedule_that_was_not_followed_gives_no_verdict(
    oneiro, trials, schedule, counts, tasks, message
):
    old, new = (
        trials("old", "0" * counts[0], tasks=TASKS),
        trials("newer", "1" * counts[1], tasks=tasks),
    )
    assert message in oneiro.refuses("compare", old, new, *schedule)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cameras": ("left", "top")}, "camera right"),
        ({"fps": 30.0}, "10 fps"),
        ({"action": replace(SPEC.action, names=("grip", "push"))}, "names its actions grip, push"),
    ],
)
@pytest.mark.parametrize("command", ["compare", "fit world --out world", "fit policy --out policy"])
def test_datasets_of_two_robots_are_refused(oneiro, trials, monkeypatch, change, message, command):
    old, new = trials("old", "01"), trials("newer", "01", spec=replace(SPEC, **change))
    monkeypatch.chdir(old.parent)
    assert message in oneiro.refuses(*command.split(), old, new)


def test_a_task_that_got_worse_and_an_unequal_mix_of_tasks_are_named(oneiro, trials):
    old, new = trials("old", "01" * 10, tasks=TASKS), trials("newer", "10" * 10, tasks=TASKS)
    (warning,) = oneiro("compare", old, new)["warnings"]
    assert "worse at 'leave the dot', by 100 points" in warning
    easy = trials("easy", "1" * 20, tasks=TASKS[1:])
    assert "easier tasks" in oneiro.refuses("compare", old, easy)


def test_violations_count_only_where_every_episode_was_watched(oneiro, trials):
    old, new = trials("old", "0" * 12), trials("newer", "1" * 12)
    Labelling(old).save(*(Label(n, violations={"spill": (3,) * (n < 9)}) for n in range(12)))
    Labelling(new).save(*(Label(n, violations={"spill": ()}) for n in range(11)))
    result = oneiro("compare", old, new)
    assert result["violations"] == {}
    assert "spill are left out" in result["warnings"][0]
    assert "no violations" in oneiro.refuses("compare", old, new, "--safety-budget", 0.3)
    Labelling(new).save(Label(11, violations={"spill": ()}))
    result = oneiro("compare", old, new, "--safety-budget", 0.3)
    assert (result["baseline"]["unsafe"], result["unsafe"]) == (0.75, 0)
    assert result["safety_comparison"]["unsafe"]["verdict"] == "better"
    assert result["safety_budgets"]["any"]["verdict"] == "met"


def test_collections_of_one_seed_are_paired_without_their_replays(oneiro, tmp_path):
    for name, more in {"a": {}, "b": {"replays": 1}, "c": {"noise": (0.1,)}}.items():
        collect(DOT_ENV, CollectSettings(policy="expert", episodes=4, **more), tmp_path / name)
    result = oneiro("compare", tmp_path / "a", tmp_path / "b")
    assert (result["outcomes"], result["comparison"]["paired"]) == ([1, 0, 1, 0], True)
    assert "exploration: 0.0 against 0.1" in oneiro.refuses(
        "compare", tmp_path / "a", tmp_path / "c"
    )
