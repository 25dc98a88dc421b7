import sys

from baton.support.imports import _imported_on_first_call


def test_a_deferred_function_imports_its_module_only_when_called(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("OTHER = 5\ndef double(x): return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    with _imported_on_first_call("slow_library", "double"):
        from slow_library import double
    assert "slow_library" not in sys.modules
    assert double(4) == 8
    del sys.modules["slow_library"]
    with _imported_on_first_call("slow_library", "double"):
        from slow_library import OTHER
    assert OTHER == sys.modules.pop("slow_library").OTHER == 5
