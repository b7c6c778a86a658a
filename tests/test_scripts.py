import importlib
import pkgutil

import scripts


def test_every_script_finds_what_it_imports():
    names = [module.name for module in pkgutil.walk_packages(scripts.__path__, "scripts.")]
    names = [name for name in names if not name.endswith(("_env", "tasks"))]  # Those register environments.
    assert "scripts.benchmark.race" in [importlib.import_module(name).__name__ for name in names]
