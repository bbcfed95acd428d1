"""What import-linter's contracts cannot say."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("muster", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "muster.engine.batches" in imports["muster.engine.train"]
    TopologicalSorter(imports).prepare()  # It raises for a cycle, and names that.
