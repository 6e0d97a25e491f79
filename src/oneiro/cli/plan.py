"""What a dry run of `improve` would do, as text."""

from __future__ import annotations

from typing import Any

from oneiro.cli.scores import columns


def describe_plan(result: dict[str, Any]) -> str:
    settings, recorded = result["settings"], result["recorded_episodes"]
    budget, measured = settings["budget"], result["measured_episodes"]
    for_baseline = budget - sum(recorded) - measured
    rounds = ", ".join(map(str, recorded))
    level = result["promotion_level"]
    pace = "which a simulator plays faster" if settings["env"] else "including setting scenes up"

    rows = [("Method", _describe_method(settings))]
    if for_baseline:
        rows.append(("Baseline", f"at most {for_baseline} episodes"))
    rows += [
        ("Learning", f"{sum(recorded)} episodes, in rounds of {rounds}"),
        ("Measuring", f"{measured} episodes; promotion takes p < {level:.2g}"),
        ("Robot time", f"at most {result['robot_minutes']:.0f} minutes, {pace}"),
    ]
    if minutes := result["computing_minutes"]:
        time = f"about {minutes:.0f} minutes on {result['device']}"
        rows.append(("Computing", f"{time}, not counting the policy and the simulator"))
    closing = f"The inputs fit together. The run would take at most {budget} real episodes."
    return "\n".join([*columns(rows), closing, "Add --json to see every setting."])


def _describe_method(settings: dict[str, Any]) -> str:
    place = f"in {settings['env']}" if settings["env"] else "on your robot"
    if settings["method"] == "residual":
        return f"a residual that reads {', '.join(settings['cameras'])}, {place}"
    return f"fine-tuning of the policy's weights, {place}"
