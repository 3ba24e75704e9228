"""Keeps chosen parameters from learning."""

from collections.abc import Sequence

from tilegrad import nn
from tilegrad._errors import InputError, listed
from tilegrad.models._head import head_of

BACKBONE = "backbone"


def freeze(model: nn.Module, prefixes: Sequence[str]) -> None:
    """Stop training the parameters whose names begin with one of the prefixes.

    `features.1` does not match `features.10`. `backbone` stands for all but the head.
    """
    parameters = dict(model.named_parameters())
    for prefix in (each.strip().rstrip(".") for given in prefixes for each in given.split(",")):
        names = [name for name in parameters if f"{name}.".startswith(f"{prefix}.")]
        if not names and prefix == BACKBONE:
            names = list(parameters.keys() - head_of(model).keys())
        names = names or [name for name in parameters if prefix and name.startswith(prefix)]
        if not names:
            parts = dict.fromkeys(name.partition(".")[0] for name in parameters)
            raise InputError(
                f"no parameter's name begins with {prefix!r}; freeze {BACKBONE}, or some of "
                + listed(parts, 20)
            )
        for name in names:
            parameters[name].requires_grad = False


def frozen_norms(model: nn.Module) -> list[nn.Module]:
    """The layers that have running statistics, and whose parameters are all frozen.

    An imported ONNX model has one module that stands in for all of its own.
    """
    found = []
    for module in model.modules():
        learns = [each.requires_grad for each in module.parameters(recurse=False)]
        if hasattr(module, "running_mean") and learns and not any(learns):
            found.append(module)
        if stand_in := vars(module).get("_frozen_norms"):
            found.append(stand_in)
    return found


def frozen_share(model: nn.Module) -> str:
    counts = [(each.numel(), each.requires_grad) for each in model.parameters()]
    learned = sum(count for count, learns in counts if learns)
    return f"all but {learned:,} of {sum(count for count, _ in counts):,} parameters"
