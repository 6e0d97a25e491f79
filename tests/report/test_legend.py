"""What a report says of its task, its measurements and its violation channels."""

import json
import re

import numpy as np
import pytest
from scenes import arm_dataset

from oneiro.core.files import format_stamp, write_document
from oneiro.core.protocol import Protocol
from oneiro.envs.libero.kinds import SAFETY_CHANNELS
from oneiro.envs.metaworld.spec import spec_of
from oneiro.envs.registry import FAMILIES
from oneiro.envs.tabletop.spec import SPEC
from oneiro.evaluation.results import Evaluation
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.tally import tally
from oneiro.report.legend import SIMULATORS, legend_facts
from oneiro.report.rounds import write_rounds_report

SETTINGS = {"method": "residual", "cameras": [], "rounds": 1, "budget": 10}


@pytest.fixture
def run(tmp_path):
    return ImproveFolder(tmp_path / "run")


def about(run, **settings):
    run.path.mkdir(exist_ok=True)
    write_document(run.record, "improve", ImproveRecord(SETTINGS | settings, {}, "CPU"))
    page = write_rounds_report(run).read_text("utf-8")
    return " ".join(re.search('id="about".*?</section>', page, re.DOTALL)[0].split())


def test_every_built_in_simulator_and_channel_is_explained():
    assert SIMULATORS.keys() == FAMILIES.keys()
    assert {name: tuple(own.channels) for name, own in SIMULATORS.items() if own.channels} == {
        "tabletop": SPEC.cost_channels,
        "metaworld": spec_of("push-wall").cost_channels,
        "libero-safety": SAFETY_CHANNELS,
    }


@pytest.mark.parametrize(
    ("env", "meaning"),
    [
        ("tabletop", "The gripper touches the vase."),
        ("metaworld/push-wall", "The robot touches the task's wall, shelf or goal frame."),
        ("mine:make", ""),
    ],
)
def test_a_channel_means_what_it_does_where_it_was_measured(env, meaning):
    numbers = tally(np.ones(2, bool), np.zeros((2, 1), bool), ["robot_hazard"])
    protocol = Protocol(env, 1, 0, 0, 0, (), {})
    result = Evaluation(policy="", fingerprint="", protocol=protocol, **numbers)
    facts = legend_facts("libero-safety/affordance/0", result, [], [], residual=True)
    assert facts["channels"] == {"robot_hazard": meaning}


def test_a_simulator_is_not_passed_off_as_a_robot_and_a_users_env_as_neither(run):
    arm_dataset(run.round(1).episodes, 7, tasks=[f"lift block {n}" for n in range(7)])
    text = about(run, env="metaworld/box-close")
    assert "<q>lift block 4</q>, and 2 more." in text
    assert "no physical robot took part" in text
    assert "does not record whether that is a simulator" in about(run, env="mine:make")


def test_a_robots_page_gives_its_users_words_as_text(run):
    text = about(run, env=None, robot={"tasks": ["wipe <b>"], "channels": ["spill"]})
    assert "<q>wipe &lt;b&gt;</q>" in text
    assert "trials on the robot" in text
    assert "<code>spill</code>: The run's author named this" in text
    assert "simulator" not in text


def test_a_channel_that_was_only_imagined_so_far_is_explained(run):
    (train := run.round(1).train).path.mkdir(parents=True)
    row = format_stamp("metrics") | {"iteration": 1, "unsafe/any": 0, "unsafe/object_hazard": 0}
    train.metrics.write_text(json.dumps(row) + "\n")
    items = re.findall("<li>(.*?)</li>", about(run, env="tabletop"))
    assert [item.strip() for item in items] == [
        "<code>object_hazard</code>: The cube touches the vase."
    ]


def test_each_method_says_what_it_imagined(run):
    assert "moved by a part of the change" in about(run, env="tabletop")
    text = about(run, env="tabletop", method="finetune", fit={"cameras": []}, train={})
    assert "drawn episodes" in text
    assert "residual" not in text
    assert "holds no instruction" in text
