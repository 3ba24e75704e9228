"""The layer of a model that gives its outputs."""

from tilegrad import nn


def head_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of the last layer that has a matrix or kernel, by name.

    A model whose parameters are not grouped in layers lists them as its `head_names`.
    """
    if (names := getattr(model, "head_names", None)) is not None:
        return {name: x for name, x in model.named_parameters() if name in names}
    layers = [dict(x.named_parameters(name, recurse=False)) for name, x in model.named_modules()]
    return next((x for x in reversed(layers) if any(each.ndim > 1 for each in x.values())), {})
