"""The watched program's environment may have nothing but Python in it."""

import subprocess
import sys
from pathlib import Path

import mpiscope

IMPORT_ALL = """
import importlib, sys
before = set(sys.modules)
for name in sys.argv[1:]:
    importlib.import_module(name)
print(*{name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)
"""


def test_code_in_a_rank_imports_only_the_standard_library():
    root = Path(mpiscope.__file__).parent
    modules = [
        f"mpiscope.{package}.{path.stem}".removesuffix(".__init__")
        for package in ("rank", "mpit")
        for path in (root / package).glob("*.py")
    ]
    assert {"mpiscope.rank.agent", "mpiscope.mpit"} < set(modules)
    loaded = subprocess.check_output([sys.executable, "-c", IMPORT_ALL, *modules], text=True)
    assert loaded.split() == ["mpiscope"]
