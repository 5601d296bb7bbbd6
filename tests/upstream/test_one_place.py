"""Outside fastfeed/upstream/, the source reaches only private names that it defines itself."""

import ast

from tests.support.overrides import SFT_TRAINER_METHODS, TRAINER_METHODS
from tests.support.processes import ROOT

OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}
OF_NUMBA = {"_cache"}  # in backends/jit.py alone
OF_DATASETS = {"_indices", "_data_files", "_format_columns", "_output_all_columns"}  # in source/ alone


def test_no_other_module_reaches_a_private_name_of_another_library():
    paths = [path for path in (ROOT / "fastfeed").rglob("*.py") if "upstream" not in path.parts]
    paths.remove(ROOT / "fastfeed/migrations/pickles.py")  # it reads the private names of old pickles
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    own = {"_fusion", "_unmodified_class", "_unswapped", "_real_config", "_sizes_of_feeds"}
    own |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.id for _, node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [(name, node) for name, node in nodes if isinstance(node, ast.Attribute)]
    own |= {
        node.attr for _, node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    reached = {(name, node.attr) for name, node in attributes}
    lookups = [(name, node) for name, node in nodes if isinstance(node, ast.Call | ast.Subscript | ast.Compare)]
    reached |= {
        (name, part.value)
        for name, node in lookups
        for part in ast.iter_child_nodes(node)
        if isinstance(part, ast.Constant) and isinstance(part.value, str) and part.value.isidentifier()
    }
    allowed = own | OF_NAMED_TUPLES | OF_NUMBA | OF_DATASETS | {*TRAINER_METHODS, *SFT_TRAINER_METHODS, "_"}
    assert ("forward.py", "_fusion") in reached
    assert {
        (name, word) for name, word in reached if word[0] == "_" and word[:2] != "__" and word not in allowed
    } == set()
