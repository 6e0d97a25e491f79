"""The `lerobot` commands that record a policy's episodes, and a script that runs them in turn."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from oneiro.core.factories import FACTORY_NAME
from oneiro.core.files import FORMAT_VERSION, read_json
from oneiro.core.residual import LEROBOT_TYPE, BaseRecord
from oneiro.evaluation.rounds import RecordingRequest
from oneiro.pipeline.robot.settings import RecordingSettings
from oneiro.policies.plugins.naming import flagged_plugin
from oneiro.wire.urls import is_url

PREPROCESSOR_FILE = "policy_preprocessor.json"
COUNT, RESUME = "--dataset.num_episodes=", "--resume=true"
# Text that YAML reads as it stands: it is no number, truth value, comment or table.
PLAIN_TEXT = re.compile(r"(/|[A-Za-z][A-Za-z,'-]* )[\w ,.'/-]*[\w.]", re.ASCII)

SESSION_STRATEGY = f"--strategy.type={LEROBOT_TYPE}"
SCRIPT_HEADER = f"""#!/bin/sh
# oneiro.recording-script, format version {FORMAT_VERSION}. `oneiro improve` writes it afresh.
# Its arguments are added to each command. It skips whatever has been recorded.
set -eu
"""
# The count is read before each take, so that the script can be stopped and started again.
SCRIPT_START = f"""{SCRIPT_HEADER}
held() {{
  count=$(sed -n 's/.*"total_episodes": *\\([0-9]*\\).*/\\1/p' "$1/meta/info.json" 2>/dev/null || :)
  echo "${{count:-0}}"
}}

# take DATASET TOTAL PROMPT COMMAND...: record until the dataset holds that many episodes.
take() {{
  dataset=$1 total=$2 prompt=$3
  shift 3
  missing=$((total - $(held "$dataset")))
  [ "$missing" -gt 0 ] || return 0
  printf '\\n%s\\nPress Enter to start the robot. ' "$prompt"
  read -r _
  [ ! -f "$dataset/meta/info.json" ] || set -- "$@" {RESUME}
  "$@" "{COUNT}$missing"
  if [ "$(held "$dataset")" -ne "$total" ]; then
    printf '%s should now hold %s episodes. Run this again to go on.\\n' "$dataset" "$total" >&2
    exit 1
  fi
}}

"""


def rollout_command(
    robot: RecordingSettings, fps: float, policy: Path, dataset: Path, task: str, episodes: int,
    resume: bool, steps: int | None = None,
) -> tuple[str, ...]:  # fmt: skip
    """For lerobot 0.7, in which `lerobot-record` runs no policy."""
    renamed = _rename_map(policy)
    policy_flags = [f"--policy.path={policy}"]
    if steps:
        policy_flags.append(f"--policy.n_action_steps={steps}")
    # Without this flag, lerobot drops the checkpoint's own renaming.
    if renamed and not any(flag.startswith("--rename_map") for flag in robot.flags):
        policy_flags.append(f"--rename_map={json.dumps(renamed)}")
    return (
        "lerobot-rollout",
        "--strategy.type=episodic",
        *policy_flags,
        f"--fps={fps:g}",
        f"--dataset.fps={fps:g}",
        f"--dataset.repo_id=local/rollout_{dataset.name}",
        f"--dataset.root={_as_yaml(str(dataset))}",
        f"--dataset.single_task={_as_yaml(task)}",
        f"--dataset.episode_time_s={robot.episode_seconds:g}",
        f"--dataset.reset_time_s={robot.reset_seconds:g}",
        "--dataset.push_to_hub=false",
        *robot.flags,
        f"{COUNT}{episodes}",
        *([RESUME] if resume else []),
    )


def recording_script(requests: Sequence[RecordingRequest]) -> str:
    lines = []
    for request in requests:
        fixed = [word for word in request.command if word != RESUME and not word.startswith(COUNT)]
        words = request.dataset, str(request.total), describe_request(request), *fixed
        lines.append(f'take {shlex.join(words)} "$@"\n')
    return f"{SCRIPT_START}{''.join(lines)}echo 'All are recorded. Label them, and resume.'\n"


def session_command(
    robot: RecordingSettings, fps: float, session: Path, base: BaseRecord
) -> tuple[str, ...]:
    """A stored file may name no code and no server, so the command names them again."""
    named = []
    if is_url(base.policy) or FACTORY_NAME.fullmatch(base.policy):
        named.append(f"--policy.base={base.policy}")
    if plugin := flagged_plugin():
        named.append(f"--policy.plugin={plugin}")
    return (
        "lerobot-rollout",
        "--strategy.discover_packages_path=oneiro.lerobot",
        SESSION_STRATEGY,
        f"--policy.path={session.absolute()}",
        f"--fps={fps:g}",
        *named,
        *robot.flags,
    )


def session_script(command: Sequence[str]) -> str:
    """It finds the session beside itself, wherever the run is copied."""
    words = (
        '"--policy.path=$(dirname "$0")/session"'
        if word.startswith("--policy.path=")
        else shlex.quote(word)
        for word in command
    )
    return f'{SCRIPT_HEADER}exec {" ".join(words)} "$@"\n'


def describe_request(request: RecordingRequest) -> str:
    if request.scene is None:
        return f"Rollouts of {request.task!r}. Lay the scene out afresh for each."
    layout = "Lay it out afresh" if request.first else "Lay it out as for the trial before"
    return f"Scene {request.scene}: {request.task!r}, by the {request.role} policy. {layout}."


def _as_yaml(text: str) -> str:
    """lerobot reads each flag's value as YAML."""
    return text if PLAIN_TEXT.fullmatch(text) else json.dumps(text, ensure_ascii=False)


def _rename_map(policy: Path) -> dict[str, str]:
    path = policy / PREPROCESSOR_FILE
    renamed: dict[str, str] = {}
    for step in read_json(path).get("steps", ()) if path.is_file() else ():
        if step.get("registry_name") == "rename_observations_processor":
            renamed |= step.get("config", {}).get("rename_map") or {}
    return renamed
