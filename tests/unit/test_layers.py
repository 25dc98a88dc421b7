"""Imports run one way, with no cycles. Every import statement counts, also one inside a function."""

import ast
import graphlib
from pathlib import Path

import pytest
from harness import ROOT

# A part may import the parts on its own line and on those below. A new top-level part must be given a place.
LAYERS = [
    {"__main__", "cli", "commands"},
    {"controller"},
    {"actors", "report"},
    {"algorithms", "models", "rewards"},
    {"config", "types", "errors", "sandbox", "support", "user_code", "user_files"},
]
# These run wherever torch and transformers do.
STANDALONE = (
    "baton.actors.rollout.engines",
    "baton.actors.train.backends",
    "baton.actors.train.batching",
    "baton.algorithms",
)


def read_imports(root, package):
    """For each module, the modules that it imports. Those of other packages go by their top-level name."""
    files = {}
    for path in (root / package).rglob("*.py"):
        files[".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")] = path
    graph = {}
    for module, path in files.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    names.add(submodule if submodule in files else node.module)
        graph[module] = {name if name in files else name.partition(".")[0] for name in names}
    return graph


def upward_imports(graph):
    """The package's `__init__` is above everything, since it exports the public names on first use."""
    depths = {f"baton.{part}": depth for depth, parts in enumerate(LAYERS) for part in parts} | {"baton": -1}

    def depth(module):
        return depths[".".join(module.split(".")[:2])]

    return [
        f"{module} imports {name}"
        for module, names in graph.items()
        for name in names & graph.keys()
        if depth(name) < depth(module)
    ]


def reachable(graph, module):
    found, pending = set(), [module]
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += graph.get(name, ())
            if name.count(".") > 1:  # importing a module first runs its package's __init__
                pending.append(name.rpartition(".")[0])
    return found


@pytest.fixture(scope="module")
def graph():
    return read_imports(ROOT, "baton")


def test_imports_run_one_way(graph):
    assert upward_imports(graph) == []


def test_there_are_no_cycles(graph):
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


@pytest.mark.parametrize("package", STANDALONE)
def test_engines_backends_packing_and_the_maths_need_no_ray_mlflow_or_pydantic(graph, package):
    modules = [module for module in graph if module.startswith(f"{package}.")]
    assert modules
    heavy = {module: reachable(graph, module) & {"ray", "mlflow", "pydantic", "pydantic_core"} for module in modules}
    assert {module: names for module, names in heavy.items() if names} == {}


def test_the_product_imports_no_test_library(graph):
    assert [module for module, names in graph.items() if names & {"unittest", "pytest", "mock"}] == []


def test_a_late_import_that_points_upward_or_closes_a_cycle_is_seen(tmp_path):
    sources = {
        "baton/cli.py": "import ray.util\nfrom baton import types",
        "baton/types.py": "def late():\n    from baton.cli import main",
    }
    (tmp_path / "baton").mkdir()
    for name, source in sources.items():
        Path(tmp_path, name).write_text(source)
    graph = read_imports(tmp_path, "baton")
    assert upward_imports(graph) == ["baton.types imports baton.cli"]
    assert "ray" in reachable(graph, "baton.types")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()
