"""Mesa's OpenCL driver, on its software device."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.test_process import run

GELU = """
import math
import numpy as np
import tilegrad as tg

x, whole = np.linspace(-4, 4, 64, dtype=np.float32), np.arange(1, 200, dtype=np.float32)
expected = [each * (1 + math.erf(each / 2**0.5)) / 2 for each in x.tolist()]
gelu = tg.nn.functional.gelu(tg.tensor(x, device="opencl"))
np.testing.assert_allclose(gelu.numpy(), expected, atol=1e-6)
on_device = tg.tensor(whole, device="opencl")
assert (on_device * 41 // on_device).tolist() == [41] * 199
sine = (on_device * 5000).sin()
np.testing.assert_allclose(sine.numpy(), np.sin(np.float64(whole) * 5000), atol=3e-7)
"""


@pytest.mark.slow
def test_every_family_passes_on_rusticl(tmp_path):
    """Mesa's driver emulates `fma`, with which one `gelu` would take minutes to compile."""
    if not (driver := Path("/etc/OpenCL/vendors/rusticl.icd")).exists():
        pytest.skip("needs mesa-opencl-icd")
    shutil.copy(driver, tmp_path)
    only_rusticl = {"OCL_ICD_VENDORS": str(tmp_path), "RUSTICL_ENABLE": "llvmpipe"}
    run(GELU, **only_rusticl)
    command = sys.executable, "-m", "tilegrad", "check", "--device", "opencl", "--json"
    done = subprocess.run(command, env=os.environ | only_rusticl, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert "rusticl" in report["description"] and report["passed"]
