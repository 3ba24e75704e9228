"""examples/gpt2.py as a module, on tilegrad or, with its imports changed, on PyTorch."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

EXAMPLE = Path(__file__).parents[1] / "examples" / "gpt2.py"
HUB_MODEL = "openai-community/gpt2"


def example(library: str) -> Any:
    source = EXAMPLE.read_text("utf-8")
    source = re.sub(r"^(import|from) tilegrad", rf"\1 {library}", source, flags=re.MULTILINE)
    module = ModuleType(f"gpt2_on_{library}")
    exec(compile(source, EXAMPLE, "exec"), vars(module))
    return module
