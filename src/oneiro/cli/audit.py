"""`oneiro audit`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oneiro.api.audit import AuditOptions, audit
from oneiro.cli.scores import columns, describe_rate

Args, FUNCTION = AuditOptions, audit
ESSENTIAL = "out", "episodes", "overwrite", "device"


def summarise(result: dict[str, Any]) -> str:
    lines = _describe_latent(result) if "critic_auc" in result else _describe_video(result)
    verdict = (
        "Trusted" if result["trusted"] else "Failed" if result["failed"] else "Not trusted yet"
    )
    lines += ["", f"{verdict}. {' '.join(result['reasons'])}"]
    lines += [f"warning: {warning}" for warning in result["warnings"]]
    if result.get("videos"):
        lines.append(
            f"The worst cases, real beside imagined, are in {Path(result['videos'][0]).parent}."
        )
    return "\n".join(lines)


def _describe_latent(result: dict[str, Any]) -> list[str]:
    figures = [
        (result["prediction_error"], "error of short predictions; predicting no change has 1"),
        (result["follows_actions"], "share of episodes predicted better with their own residuals"),
        (result["reward_auc"], "AUC of the reward model; guessing has 0.5"),
        (result["critic_auc"], "AUC of the critic"),
    ]
    for name, channel in result["violations"].items():
        meaning = f"AUC of the cost model for {name}, seen in {channel['episodes']} episodes"
        figures.append((channel["auc"], meaning))
    return [
        "Tested {successes} real successes and {failures} failures, each by a model that never saw "
        "it.".format(**result),
        *(f"  {value:.2f}  {meaning}" for value, meaning in figures if value is not None),
    ]


def _describe_video(result: dict[str, Any]) -> list[str]:
    lines = [
        "Replayed the actions of {episodes} real episodes from their first frame.".format(**result)
    ]
    for name, of in (
        ("false_success", "of {failures} real failures were imagined as successes"),
        ("missed_success", "of {successes} real successes were imagined as failures"),
        ("wrong_task_success", "of real successes were rewarded under another task's instruction"),
        ("follows_actions", "were predicted better with their own actions than with another's"),
    ):
        if result[name] is not None:
            lines.append(f"  {describe_rate(result, name):<22}{of.format(**result)}")
    for error in result["picture_error"]:
        lines.append(
            "  Up to step {steps:<4} frames are {imagined:.1f} levels off, "
            "and a frozen one {frozen:.1f}".format(**error)
        )
    lines += _describe_tasks(result["tasks"])
    lines += [*_describe_violations(result["violations"]), *_describe_state(result["state_error"])]
    return lines


def _cell(figures: dict[str, Any], name: str, among: str) -> str:
    share = describe_rate(figures, name) if figures[among] else "none"
    return f"{share} of {figures[among]}"


def _describe_tasks(tasks: dict[str, dict[str, Any]]) -> list[str]:
    rows = [("task", "rewarded in failures", "missed in successes", "rewarded for another task")]
    for name, task in tasks.items():
        rewarded = _cell(task, "false_success", "failures")
        missed = _cell(task, "missed_success", "successes")
        rows.append((name, rewarded, missed, _cell(task, "wrong_task_success", "other_successes")))
    return _table(rows)


def _describe_violations(channels: dict[str, dict[str, Any]]) -> list[str]:
    rows = [("violations", "imagined in clean episodes", "missed in unsafe episodes")]
    for name, channel in channels.items():
        imagined = _cell(channel, "false_violation", "clean")
        rows.append((name, imagined, _cell(channel, "missed_violation", "unsafe")))
    return _table(rows)


def _describe_state(errors: list[dict[str, Any]]) -> list[str]:
    rows = [("state", "imagined error", "error of a frozen one")]
    for error in errors:
        rows.append((error["name"], f"{error['imagined']:.3g}", f"{error['frozen']:.3g}"))
    return _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Nothing, if it has only its header."""
    return ["", *(f"  {line}" for line in columns(rows))] if len(rows) > 1 else []
