"""The import contract sees cycles between packages. This test sees those between modules."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


# A video world model's config names its parts' classes in annotations, and they read the config.
@pytest.mark.parametrize(
    ("package", "annotations"), [("oneiro.", False), ("oneiro.policies", True)]
)
def test_no_modules_import_each_other_in_a_cycle(package, annotations):
    graph = grimp.build_graph(
        "oneiro", exclude_type_checking_imports=not annotations, cache_dir=None
    )
    modules = [module for module in graph.modules if module.startswith(package)]
    imports = {module: graph.find_modules_directly_imported_by(module) for module in modules}
    try:
        order = list(TopologicalSorter(imports).static_order())
    except CycleError as error:
        pytest.fail(f"Each of these is imported by the next: {', '.join(error.args[1])}")
    assert order.index("oneiro.policies.base") < order.index("oneiro.policies.mini")
