"""The import contract passes over imports that serve only annotations. This test counts them."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("oneiro", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports["oneiro"] = set()  # It holds the version, and exports the API only when that is used.
    try:
        order = list(TopologicalSorter(imports).static_order())
    except CycleError as error:
        pytest.fail(f"Each of these is imported by the next: {', '.join(error.args[1])}")
    assert order.index("oneiro.policies.base") < order.index("oneiro.policies.mini")
