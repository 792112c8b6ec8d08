"""Fail if files import each other in a ring, also inside functions or for types alone."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("regent", cache_dir=None)
imports = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit("import cycle: " + " <- ".join(error.args[1]))
