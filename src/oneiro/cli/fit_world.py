"""`oneiro fit world`"""

from __future__ import annotations

from typing import Any

from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.algorithms.residual.settings import LatentFitSettings
from oneiro.api.fit_world import FitWorldOptions, fit_world

Args, FUNCTION = FitWorldOptions, fit_world
SETTINGS = {"for a video world model": WorldFitSettings, "with --kind latent": LatentFitSettings}
ESSENTIAL = "kind", "recipe", "init", "minutes", "policy", "resume", "overwrite", "device"


def summarise(result: dict[str, Any]) -> str:
    if result.get("kind") == "latent":
        return (
            "Fitted the latent world model {world} to {episodes} episodes, in steps of {chunk} "
            "actions. `oneiro audit {world}` cross-validates it.".format(**result)
        )
    lines = ["Fitted {world} to {episodes} episodes.".format(**result)]
    if "kept_step" in (dynamics := result["dynamics"]):
        outlook = (
            "It was still falling, so a longer fit should help."
            if dynamics["still_improving"]
            else "It had stopped falling, so more episodes should help more than more steps."
        )
        lines.append(
            "Its dynamics are those of step {kept_step} of {steps}, where the held-out loss was "
            "lowest. ".format(**dynamics)
            + outlook
        )
    if "held_out" in result:
        lines.append(
            "Replaying held-out actions, it imagined success in {false_successes} of {failures} "
            "real failures and missed {missed_successes} of {successes} real successes. "
            "Its codec reaches {codec_psnr:.1f} dB.".format(**result["held_out"])
        )
    lines += [
        "Violations of {channel}: it imagined one in {false} of {clean} clean episodes, and missed "
        "{missed} of {unsafe} unsafe ones.".format(**errors).replace("of any:", "of any channel:")
        for errors in result["violations"]
    ]
    return "\n".join(lines)
