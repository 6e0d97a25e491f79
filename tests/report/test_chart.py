"""The report's charts."""

import pytest
from matplotlib.figure import Figure

from oneiro.report.chart import safety_charts


@pytest.mark.parametrize("channels", [("robot_hazard", "object_hazard"), ("W" * 40, "M" * 40)])
def test_the_legend_fits_in_the_picture(channels, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    row = {"iteration": 1, "imagined/rollouts_unsafe": 0.3}
    row |= {f"unsafe/{channel}": 0.2 for channel in channels}
    for source in ("imagined", "measured"):
        row |= {f"{source}/unsafe": 0.1, f"{source}/episodes": 200}
    safety_charts([row], {"any": 0.15})
    [figure] = figures
    [legend] = figure.legends
    assert len(legend.texts) == 6
    assert legend.get_window_extent().x1 <= figure.bbox.x1
