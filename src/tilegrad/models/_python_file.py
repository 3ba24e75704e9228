"""A model from the user's own Python file, given as `file.py:name`."""

import ast
import contextlib
import inspect
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

from tilegrad import nn
from tilegrad._errors import InputError, listed
from tilegrad._graph.ops import Shape

_MODULE_NAME = "tilegrad_model"


@contextlib.contextmanager
def _running_users_code(path: Path) -> Iterator[None]:
    """Sends what the code prints to standard error, and gives its errors a file and a line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else f"the model in {path} fails"
        raise InputError(f"{place}: {error} ({type(error).__name__})") from error


def _run(source: bytes, path: Path) -> types.ModuleType:
    try:
        code = compile(source, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}") from error
    module = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    with _running_users_code(path):
        exec(code, vars(module))
    return module


def is_same_code(first: bytes, second: bytes) -> bool:
    """Whether two sources differ at most in their comments and layout."""
    try:
        return first == second or ast.dump(ast.parse(first)) == ast.dump(ast.parse(second))
    except (SyntaxError, ValueError):
        return False


def local_imports(model: str) -> dict[str, bytes]:
    """The sources of the modules imported so far from the folder of `model`, a file.py:name."""
    home, found = Path(model.rpartition(":")[0]).parent, {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tilegrad" or not isinstance(module, types.ModuleType):
            continue
        stem = name.replace(".", "/")
        for relative in f"{stem}.py", f"{stem}/__init__.py":
            if vars(module).get("__file__") == str(home / relative):
                found[relative] = (home / relative).read_bytes()
    return found


def build(
    source: bytes, path: Path, home: Path, name: str, shape: Shape, classes: int
) -> nn.Module:
    """Run the source, and return its model `name`: a module, or a callable that makes one.

    The source can import the files in `home`, where it was written.
    """
    if str(home) not in sys.path:
        sys.path.append(str(home))
    names = vars(_run(source, path))
    if name not in names:
        own = (key for key, x in names.items() if getattr(x, "__module__", "") == _MODULE_NAME)
        raise InputError(f"{path} has no {name!r}; it defines {listed(own) or 'no model'}")
    if callable(model := names[name]) and not isinstance(model, nn.Module):
        offered = {"shape": shape, "classes": classes, "num_classes": classes}
        signature = inspect.signature(model)
        given = {key: x for key, x in offered.items() if key in signature.parameters}
        try:
            signature.bind(**given)
        except TypeError as error:
            raise InputError(
                f"cannot call {name} in {path} ({error}); give a default to each parameter but "
                + listed(offered)
            ) from error
        with _running_users_code(path):
            model = model(**given)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{name} in {path} gives a {type(model).__module__}.{type(model).__name__}; "
            "build the model from tilegrad.nn"
        )
    vars(model)["forward"] = _running_users_code(path)(model.forward)
    return model
