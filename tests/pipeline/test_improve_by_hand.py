"""`improve` with no simulator: what it asks of a person, and what it accepts."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from people import Person, TabletopPerson, flags_of
from places import ROOT
from scenes import make_policy, spoil

from oneiro.core.files import copy_folder, fingerprint
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.label_file import Label
from oneiro.data.labelling import Labelling
from oneiro.pipeline.finetune import stages
from oneiro.pipeline.robot.commands import rollout_command
from oneiro.pipeline.robot.settings import RecordingSettings
from oneiro.report import clips

pytestmark = pytest.mark.slow

TASKS = "push the dot", """stack: it's <b>"#1"</b> $(touch x) \\n"""
RECIPE = """
policy = "policy"
datasets = ["demos"]
budget = 26
rounds = 1
eval = { episodes = 8 }
fit = {}
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("oneiro.data.writer.dataset_statistics", lambda *_: {})  # Unread.
    for chart in ("rounds_chart", "success_chart"):
        monkeypatch.setattr(f"oneiro.report.rounds.{chart}", lambda _: "chart")


@pytest.fixture
def person(monkeypatch):
    """In the dot scene, where learning is a copy of the policy."""

    def learn(state):
        copy_folder(state.plan.policy, state.folder.train.policy)
        state.update(candidate="train")

    monkeypatch.setattr(stages, "STAGES", [stages.record_episodes, learn])
    found = Person()
    found.hand_over(Path("demos"), [found.episodes("", task, 1, None)[0] for task in TASKS])
    found.played = 2
    make_policy().save(Path("policy"))
    Path("recipe.toml").write_text(RECIPE)
    return found


LINE = "improve", "recipe.toml", "--out", "run", "--workers", 1, "--resume"


def test_each_thing_that_is_missing_is_named_until_the_verdict(oneiro, person, monkeypatch):
    def waiting():
        found = oneiro(*LINE)
        assert (found["status"], found["promoted"]) == ("waiting", False)
        return found["waiting"], " ".join(found["waiting"]["causes"])

    demos = contents(Path("demos"))
    asked, why = waiting()
    assert "Nothing is recorded" in why
    assert "demos has no outcome for 2 of its 2" in why
    assert [(t["task"], t["episodes"]) for t in asked["record"]] == [(task, 5) for task in TASKS]
    assert {flags_of(t["command"])["policy.path"] for t in asked["record"]} == {
        str(Path("policy").absolute())
    }
    assert "chance of" in oneiro.err
    assert oneiro.call(*LINE) == 0
    assert all(text in oneiro.out for text in ("lerobot-rollout", "--all-success", "--robot.port"))

    person.record(asked["record"][:1])
    asked, why = waiting()
    assert "holds too few: 0 of 5 episodes of" in why
    assert "<b>" not in Path("run/report.html").read_text().split("0 of 5")[1].split("</p>")[0]
    person.record(asked["record"])
    oneiro("label", "demos", "--all-success")
    Labelling(Path("run/recordings/1/rollouts")).save(Label(0, True))
    asked, why = waiting()
    assert why.endswith("has no outcome for 9 of its 10 episodes, from episode 1 on.")
    assert (asked["record"], Path("run/record.sh").exists()) == ([], False)
    person.label(asked["label"])

    asked, why = waiting()
    trials = asked["record"]
    assert [(t["scene"], t["role"]) for t in trials[:4]] == [
        (0, "baseline"), (0, "new"), (1, "new"), (1, "baseline"),
    ]  # fmt: skip
    person.record(trials[:5])
    asked, why = waiting()
    assert "Only 5 of 16 trials are recorded" in why
    assert asked["record"] == trials[5:]
    person.record(trials[5:])
    asked, why = waiting()
    assert why.count("has no outcome for 8 of its 8") == 2
    person.label(asked["label"])

    recorded = contents(Path("run/recordings"))
    found = oneiro(*LINE)
    assert (found["status"], found["waiting"], found["promoted"]) == ("finished", None, True)
    assert found["real_episodes"] == found["budget"] == 26
    assert "recorded" in oneiro.refuses(*LINE[:-1], "--overwrite")
    assert contents(Path("run/recordings")) == recorded
    assert contents(Path("demos")).items() >= demos.items()
    page = Path("run/report.html").read_text()
    assert ("&lt;b&gt;&#34;#1" in page, page.count("<figure>"), "waiting" in page) == (
        True, 3, False,
    )  # fmt: skip
    assert "Unsafe" not in page  # Nobody watched for violations.
    monkeypatch.setattr(clips, "encode_clip", None)
    assert Path(oneiro("report", "run")["report"]).read_text() == page


def test_a_scouts_policy_records_the_next_round_and_is_never_tried(oneiro, person):
    Path("recipe.toml").write_text(RECIPE.replace("26\nrounds = 1", "36\nrounds = 2"))
    line, asked = (*LINE, "--scouting-rounds", 1), []
    assert "scouting_rounds holds 0" in oneiro.refuses(*line, 0)
    assert oneiro(*line, "--dry-run")["promotion_level"] == 0.05
    while waiting := (found := oneiro(*line))["waiting"]:
        players = {Path(take["policy"]).relative_to(Path.cwd()) for take in waiting["record"]}
        warned = "Nothing has measured" in " ".join(waiting["causes"])
        asked.append((waiting["round"], waiting["stage"], sorted(map(str, players)), warned))
        person.obey(oneiro, waiting)
    assert asked == [
        (1, "rollouts", ["policy"], False),
        (2, "rollouts", ["run/rounds/1/exported"], True),
        (2, "trials", ["policy", "run/rounds/2/exported"], False),
    ]
    outcomes = [(r["real_episodes"], r["verdict"], r["promoted"]) for r in found["rounds"]]
    assert outcomes == [(10, None, False), (26, "better", True)]
    assert "data-collection round" in Path("run/report.html").read_text()


@pytest.mark.parametrize(("flags", "expected"), [((), []), (("--clone-all",), ["demos"])])
def test_cloning_takes_the_demonstrations_only_if_asked(
    oneiro, person, monkeypatch, flags, expected
):
    cloned = []
    monkeypatch.setattr(stages, "clone_policy", lambda given, *_, **__: cloned.extend(given))
    monkeypatch.setattr(stages, "STAGES", [stages.record_episodes, stages.clone_successes])
    line = *LINE, "--clone-rounds", 1, *flags
    person.obey(oneiro, oneiro(*line)["waiting"])
    oneiro(*line)
    assert [path.name for path in cloned] == [*expected, "rollouts"]


def edit_info(root, change):
    info = json.loads((root / layout.INFO).read_text())
    change(info)
    (root / layout.INFO).write_text(json.dumps(info))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda info: info.update(fps=30), "30 fps"),
        (lambda info: info.update(robot_type="koch_follower"), "recorded on a 'koch_follower'"),
        (lambda info: info["features"].pop("observation.images.left"), "camera left"),
        (lambda info: info["features"]["action"]["names"].reverse(), "names its actions"),
        (lambda info: info.update(robot_type="so_follower"), None),
    ],
)
def test_rollouts_of_another_robot_are_refused_and_kept(oneiro, person, change, expected):
    person.obey(oneiro, oneiro(*LINE)["waiting"])
    edit_info(Path("demos"), lambda info: info.update(robot_type="so101_follower"))
    root = Path("run/recordings/1/rollouts")
    edit_info(root, lambda info: info.update(robot_type="so101"))
    edit_info(root, change)
    before = contents(root)
    if expected:
        assert expected in oneiro.refuses(*LINE)
    else:
        assert oneiro(*LINE)["waiting"]["stage"] == "trials"
    assert contents(root) == before


def test_trials_that_left_the_schedule_or_were_not_watched_give_no_verdict(oneiro, person):
    Path("recipe.toml").write_text(f"{RECIPE}robot = {{ channels = ['spill'] }}")
    person.obey(oneiro, oneiro(*LINE)["waiting"])
    new = Path("run/recordings/1/new").absolute()
    new.mkdir()
    assert "before this round's policy" in oneiro.refuses(*LINE)
    new.rmdir()
    person.obey(oneiro, oneiro(*LINE)["waiting"])
    assert "was checked for spill" in oneiro(*LINE)["waiting"]["causes"][0]
    person.hand_over(new, person.held[new][1:])
    assert "episode 0 has the task" in oneiro.refuses(*LINE)
    person.hand_over(new, person.held[new] * 2)
    assert "holds 16 episodes" in oneiro.refuses(*LINE)


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("collect = { noise = [0.1] }", "'collect.noise' has nothing to act on"),
        ("robot = { flags = ['--robot.type', 'so101_follower'] }", "--NAME=VALUE"),
        ("robot = { flags = ['--dataset.root=x'] }", "each command sets itself"),
        ("robot = { tasks = ['Push it', 'push it.'] }", "twice"),
        (f"robot = {{ tasks = {list('abcdefghi')} }}", "too few for 9 tasks"),
        ("safety_budget = 0.1", "`channels` under [robot]"),
        ("env = 'tabletop'\nrobot = {}", "with no `env`"),
        ("robot = { stride = 3 }", "Move it to [fit.robot]"),
        ("distill = {}", "too few initial states"),
        ("distill = { policy = 'x' }", "'distill.policy'"),
    ],
)
def test_a_faulty_recipe_is_refused_before_anyone_records(oneiro, person, extra, expected):
    Path("recipe.toml").write_text(RECIPE + extra)
    assert expected in oneiro.refuses(*LINE)
    assert not Path("run").exists()


def test_stopped_before_any_write_it_goes_on_to_the_same_verdict(oneiro, person, monkeypatch):
    rename, done, stops = os.replace, set(), 0

    def stopping(source, target):
        parts = Path(target).parts
        if "run" in parts and "recordings" not in parts and (parts[-1], stops) not in done:
            done.add((parts[-1], stops))
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(os, "replace", stopping)
    while True:
        while oneiro.call(*LINE, "--json"):
            assert "Interrupted" in oneiro.err
        if (found := json.loads(oneiro.out))["status"] == "finished":
            break
        person.obey(oneiro, found["waiting"])
        stops += 1
    assert (stops, found["promoted"], found["real_episodes"]) == (2, True, 26)
    assert len(done) > 15


FAKE_LEROBOT = """#!/bin/sh
printf '%s\\n' "$@" >> log
for word; do case $word in --dataset.num_episodes=*) n=${word#*=};; esac; done
info=run/recordings/1/rollouts/meta/info.json
mkdir -p "${info%/*}"
held=$(tr -cd 0-9 < $info || :)
echo "{ \\"total_episodes\\": $((${held:-0} + ${ONLY:-$n})) }" > $info
"""


def test_the_script_goes_on_where_recording_stopped(oneiro, person, tmp_path):
    asked = oneiro(*LINE)["waiting"]
    Path("lerobot-rollout").write_text(FAKE_LEROBOT)
    Path("lerobot-rollout").chmod(0o755)

    def run(**more):
        variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | more
        script = ["sh", asked["script"], "--robot.port=a b"]
        return subprocess.run(script, input=b"\n" * 9, env=variables, capture_output=True)

    assert b"should now hold 5 episodes" in run(ONLY="2").stderr
    assert run().returncode == run().returncode == 0
    calls = [
        flags_of(["", *call.splitlines()])
        for call in Path("log").read_text().split("--strategy.type=episodic\n")[1:]
    ]
    assert [c["dataset.single_task"] for c in calls] == [TASKS[0], *TASKS]
    counts = [(c["dataset.num_episodes"], "resume" in c) for c in calls]
    assert counts == [("5", False), ("3", True), ("5", True)]
    assert (calls[0]["robot.port"], Path("x").exists()) == ("a b", False)


# Importing lerobot's own parser would take longer than all else here.
READ_LEROBOT = """
import ast, importlib.metadata, importlib.util, json, pathlib, sys
from draccus.cfgparsing import parse_string

root = pathlib.Path(importlib.util.find_spec("lerobot").origin).parent

def fields(file, name, prefix=""):
    nodes = ast.parse((root / file).read_text()).body
    (found,) = (node for node in nodes if getattr(node, "name", "") == name)
    return [prefix + line.target.id for line in found.body if isinstance(line, ast.AnnAssign)]

known = fields("rollout/configs.py", "RolloutConfig")
known += fields("configs/dataset.py", "DatasetRecordConfig", "dataset.")
assert 'register_subclass("episodic")' in (root / "rollout/configs.py").read_text()
for program, *flags in json.loads(sys.argv[1]):
    assert importlib.metadata.entry_points(name=program)
    pairs = dict(flag[2:].split("=", 1) for flag in flags)
    assert pairs.keys() - known == {"strategy.type", "policy.path"}
    print(json.dumps({name: parse_string(value) for name, value in pairs.items()}))
"""


def test_lerobot_knows_each_flag_and_reads_its_value_as_it_was_meant(lerobot_python, tmp_path):
    renamed = {"observation.images.front": "observation.images.camera1"}
    step = {"registry_name": "rename_observations_processor", "config": {"rename_map": renamed}}
    (tmp_path / "policy_preprocessor.json").write_text(json.dumps({"steps": [step]}))
    robot, root = RecordingSettings(episode_seconds=7.5), tmp_path / "a: #b/new"
    tasks = *TASKS, "no", "1.0", "Pick it up, don't drop it.", "积木 😀", " a  b "
    commands = json.dumps([rollout_command(robot, 15, tmp_path, root, t, 3, True) for t in tasks])
    printed = subprocess.check_output([lerobot_python, "-c", READ_LEROBOT, commands], text=True)
    names = "dataset.single_task", "dataset.root", "rename_map", "dataset.push_to_hub"
    found = [[json.loads(line)[name] for name in names] for line in printed.splitlines()]
    assert found == [[task, str(root), renamed, False] for task in tasks]


ON_TABLETOP = """
policy = "weak"
datasets = ["demos"]
budget = 100
rounds = 2
eval = {{ episodes = 19 }}
audit = {{ videos = 0 }}
keyframes = {{ keyframes = 0 }}

[fit]
init = {world}
videos = 0
state = false
dynamics_fit = {{ steps = 2, batch = 16, rate = 1e-6 }}
head_fit = {{ steps = 2, batch = 16, rate = 1e-6 }}

[distill]
rollouts = 16
fidelity_groups = 1
dynamics_fit = {{ steps = 2, batch = 16, rate = 1e-6 }}
head_fit = {{ steps = 2, batch = 16, rate = 1e-6 }}

[train]
ignore_audit = true
iterations = 1
eval = {{ episodes = 2 }}
grpo = {{ groups = 2, group_size = 2 }}
"""


def test_a_person_at_tabletop_gets_a_proven_policy(oneiro, starter, monkeypatch):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    person, train = TabletopPerson(), stages.train
    person.hand_over(Path("demos"), person.episodes("expert", "", 4, None))
    spoil(shutil.copytree(starter / "baseline", Path("weak")) / "model.safetensors", halved)
    Path("recipe.toml").write_text(ON_TABLETOP.format(world=json.dumps(str(starter / "world"))))

    def teach(plan, run, *rest, **named):
        """One iteration teaches nothing measurable, so a stronger policy takes its place."""
        assert plan.world.name == "student"
        train(plan, run, *rest, **named)
        copy_folder(starter / "baseline", run.policy)

    monkeypatch.setattr(stages, "train", teach)
    monkeypatch.setattr("oneiro.report.round_clips.SCENES_PER_ROUND", 0)
    person.obey(oneiro, oneiro(*LINE)["waiting"])
    assert "raise robot.largest_change above 2." in oneiro.refuses(*LINE)
    assert not Path("run/record.sh").exists()
    with Path("recipe.toml").open("a") as recipe:
        recipe.write("[robot]\nlargest_change = 3")
    asked = oneiro(*LINE)["waiting"]
    assert (asked["round"], asked["stage"]) == (1, "trials")
    person.obey(oneiro, asked)
    found = oneiro(*LINE)
    (first,), (take,) = found["rounds"], found["waiting"]["record"]
    assert (first["promoted"], first["real_episodes"], found["waiting"]["round"]) == (True, 50, 2)
    assert fingerprint(Path(take["policy"])) == fingerprint(starter / "baseline")


def halved(_name, tensor):
    return 0.5 * tensor


def test_a_resumed_student_keeps_the_earlier_defaults_and_nothing_else(oneiro, person):
    def resumed_with(table, *flags):
        Path("recipe.toml").write_text(RECIPE.replace("budget = 26", "budget = 100") + table)
        oneiro(*LINE, *flags)
        return json.loads(Path("run/improve.json").read_text())["settings"].get("distill")

    resumed_with("[distill]\nrollouts = 16\nmemory_noise = 0.15\n", "--distill.huber", "None")
    student = resumed_with("[distill]\nsampler = { steps = 2 }\n")
    assert (student["rollouts"], student["memory_noise"]) == (8000, 0.15)
    assert (student["huber"], student["pure_noise_share"]) == (None, 0.9)
    assert resumed_with("") is None


def test_the_worlds_pace_reaches_the_robot_and_a_stage_to_come_may_change(oneiro, person):
    def resumed_with(fit, more=""):
        Path("recipe.toml").write_text(RECIPE.replace("{}", f"{{ {fit} }}") + more)
        return LINE

    make_policy(chunk=30).save(Path("policy"))
    assert "n_action_steps" not in str(oneiro(*LINE)["waiting"]["record"])
    scratch = Path("run/rounds/1/.world.fitting")
    scratch.mkdir(parents=True)
    paced = "robot = { stride = 2, chunk = 20, actions = ['delta', 'absolute'] }"
    asked = oneiro(*resumed_with(paced))["waiting"]
    assert flags_of(asked["record"][0]["command"])["policy.n_action_steps"] == "16"
    clone = json.loads(Path("run/improve.json").read_text())["settings"]["clone"]
    assert (clone["every"], clone["actions"], scratch.exists()) == (
        16,
        ["delta", "absolute"],
        False,
    )
    assert "seed: 0 against 1" in oneiro.refuses(*LINE, "--seed", 1)

    person.obey(oneiro, asked)
    oneiro(*resumed_with(paced, "robot = { flags = ['--robot.port=COM3'] }"))
    assert "train.iterations" in oneiro.refuses(*resumed_with(paced, "train = { iterations = 1 }"))


def test_a_round_that_gave_no_policy_is_played_again_on_the_same_rollouts(
    oneiro, person, monkeypatch
):
    def fruitless(state):
        for output in (state.folder.world, state.folder.audit):
            output.mkdir(exist_ok=True)

    def resumed_with(more):
        Path("recipe.toml").write_text(RECIPE + more)
        return oneiro(*LINE)

    person.obey(oneiro, oneiro(*LINE)["waiting"])
    with monkeypatch.context() as patch:
        patch.setattr(stages, "STAGES", [stages.record_episodes, fruitless])
        assert "same rollouts" in oneiro(*LINE)["rounds"][0]["reason"]
        assert resumed_with("audit.same_task = ['a|b']")["status"] == "finished"
    aside = {path.name for path in Path("run/rounds/1/earlier-1").iterdir()}
    assert aside == {"audit", "candidate.json", "round.json"}
    assert resumed_with("audit.same_task = ['a|b']")["status"] == "finished"
    assert resumed_with("clone_rounds = [1]")["waiting"]["stage"] == "trials"
    assert resumed_with("clone_rounds = [1]\naudit.same_task = ['a|c']")["status"] == "waiting"
    Path("recipe.toml").write_text(RECIPE)
    assert "clone_rounds" in oneiro.refuses(*LINE)


def test_a_lerobot_checkpoint_is_checked_and_paced_before_anyone_records(oneiro, person):
    pytest.importorskip("sentencepiece", reason="needs the extra `vla`")
    shutil.rmtree("policy")
    size = "--vla-size.side", 16, "--vla-size.width", 16, "--vla-size.vision-width", 16
    briefly = "--steps", 1, "--batch", 1, "--workers", 1
    oneiro("fit", "policy", "demos", "--out", "policy", "--architecture", "pi05", *size, *briefly)
    (take, _) = oneiro(*LINE)["waiting"]["record"]
    assert flags_of(take["command"])["policy.n_action_steps"] == "8"
    Path("recipe.toml").write_text(RECIPE.replace("{}", "{ robot = { chunk = 4 } }"))
    (take, _) = oneiro(*LINE)["waiting"]["record"]
    assert flags_of(take["command"])["policy.n_action_steps"] == "4"
    for path in Path("policy").glob("*tokenizer*"):
        path.unlink()
    assert "has no tokenizer" in oneiro.refuses(*LINE)


def test_the_guides_recipe_asks_for_what_the_guide_says(oneiro, person):
    """Less the 5 B world to start from."""
    guide = (ROOT / "docs/real-arm.md").read_text()
    first, second = (part.partition("```")[0] for part in guide.split("```toml\n")[1:])
    recipe = second + first[first.index("[robot]") :]
    Path("recipe.toml").write_text(recipe.replace('init = "', '# "'))
    make_policy(chunk=50, action=Dataset(Path("demos")).spec.action).save(Path("policy"))
    takes = oneiro(*LINE)["waiting"]["record"]
    flags = flags_of(takes[0]["command"])
    assert "cannot record for this run: it has no camera left" in oneiro.err
    assert sum(take["episodes"] for take in takes) == 170
    assert (flags["policy.n_action_steps"], flags["robot.type"]) == ("48", "so101_follower")
    assert json.loads(Path("run/improve.json").read_text())["settings"]["distill"]["adapter_rank"]
