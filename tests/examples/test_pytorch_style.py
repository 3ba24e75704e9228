"""The examples in PyTorch's style learn, and with only their imports changed run on PyTorch."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = "mnist", "resnet", "unet", "autoencoder", "gan", "transformer"
LONG = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("wgan_gp", "diffusion")]
TINY = "--samples", "40", "--batch-size", "8", "--width", "4", "--device", "cpu"


@pytest.fixture
def losses(tmp_path, monkeypatch, capsys):
    """Runs a copy of an example on a library, and gives the loss of each epoch by its number."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(name, library, *options):
        for each in {name, "mnist"}:
            source = (EXAMPLES / f"{each}.py").read_text()
            source = re.sub(
                r"^(import|from) tilegrad", rf"\1 {library}", source, flags=re.MULTILINE
            )
            Path(f"{each}.py").write_text(source)
        data = EXAMPLES.parent / "src" / "tilegrad" / "data" / "fashion_sample"
        monkeypatch.setattr(sys, "argv", [name, "--data", str(data), *TINY, *options])
        try:
            runpy.run_path(str(tmp_path / f"{name}.py"), run_name="__main__")
        finally:
            sys.modules.pop("mnist", None)
        found = re.findall(r"epoch (\d+): loss (-?[\d.]+)", capsys.readouterr().out)
        return {int(epoch): float(loss) for epoch, loss in found}

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, *LONG])
@pytest.mark.parametrize(
    "library", ["tilegrad", pytest.param("torch", marks=pytest.mark.exhaustive)]
)
def test_the_loss_falls(name, library, losses):
    compiled = (
        ["--compile"] if library == "tilegrad" and name not in ("mnist", "autoencoder") else []
    )
    found = losses(name, library, "--epochs", "3", *compiled)
    assert found[3] < found[1]
    if name == "resnet":
        resumed = losses(name, library, "--epochs", "4", *compiled)
        assert list(resumed) == [4] and resumed[4] < found[1]
