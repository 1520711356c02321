"""Optional dependencies."""

import os
import sys

import pytest

import covary


@pytest.mark.parametrize(("chosen", "expected"), [(None, "1"), ("0", "0")])
def test_export_loads_onnx_runtime_without_telemetry_by_default(chosen, expected, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os\nraise LookupError(os.environ['ORT_DISABLE_TELEMETRY'])")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.setattr(os, "environ", {"ORT_DISABLE_TELEMETRY": chosen} if chosen else {})
    with pytest.raises(LookupError, match=f"^{expected}$"):
        covary.export(None, tmp_path / "gp.onnx")
