"""Adds a stage to `improve`: it counts each round's successes by instruction.

Run this file in place of `oneiro`, or import it before you call Oneiro from Python:

    python stage.py improve --env tabletop --policy baseline --out run
"""

import sys
from collections import Counter

from oneiro.cli.main import main
from oneiro.core.files import read_json, write_json
from oneiro.data.dataset import Dataset
from oneiro.pipeline.residual.stages import STAGES, fit_world_model
from oneiro.pipeline.stage import RoundState


def count_successes(state: RoundState) -> None:
    out = state.folder.extras / "successes.json"
    if state.begin("counting successes", out):  # False if a resumed run has done it.
        dataset, successes = Dataset(state.recorded_datasets[-1]), Counter()
        for episode in dataset.stream(range(len(dataset)), cameras=()):
            successes[episode.instruction] += episode.succeeded
        write_json(out, successes)
    for instruction, count in read_json(out).items():
        if count < state.episodes / 2:
            state.warn(f"Only {count} of the round's episodes succeeded at '{instruction}'.")


STAGES.insert(STAGES.index(fit_world_model), count_successes)

if __name__ == "__main__":
    sys.exit(main())
