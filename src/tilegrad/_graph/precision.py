"""How exactly matrix products and convolutions are computed."""

from dataclasses import dataclass

from tilegrad._graph.dtypes import DType


@dataclass(frozen=True, repr=False)
class Precision:
    """Operands are held as `operands`, with `digits` binary digits, and summed in `accumulator`."""

    name: str
    operands: DType
    digits: int
    accumulator: DType = DType.float32

    def __repr__(self) -> str:
        return self.name

    @property
    def is_mixed(self) -> bool:
        """Whether operands are held in a narrower type than their sums."""
        return self.operands is not self.accumulator


FLOAT32 = Precision("float32", DType.float32, 24)
BFLOAT16 = Precision("bfloat16", DType.bfloat16, 8)
FLOAT16 = Precision("float16", DType.float16, 11)
TF32 = Precision("tf32", DType.float32, 11)
"""Tensor cores round its operands as they load them. Everything else keeps all their digits."""
FLOAT64 = Precision("float64", DType.float64, 53, DType.float64)
PRECISIONS = {each.name: each for each in (FLOAT32, BFLOAT16, FLOAT16, TF32, FLOAT64)}


def for_operands(asked: Precision, what: str, *types: DType) -> Precision:
    """The precision of a product. Operands that all have one type other than float32 keep it."""
    if not all(each.is_floating_point for each in types):
        listed = " and ".join(map(str, types))
        raise TypeError(f"{what} needs floats, not {listed}; convert with .float()")
    if len(set(types)) == 1 and types[0] is not DType.float32:
        return PRECISIONS[types[0].value]
    return asked
