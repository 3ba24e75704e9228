"""The older spelling of `tg.amp`, which names no device."""

from typing import Any

from tilegrad import amp
from tilegrad._graph.dtypes import DType

__all__ = ["GradScaler", "autocast"]


class GradScaler(amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)


def autocast(
    enabled: bool = True, dtype: DType = DType.float16, cache_enabled: bool = True
) -> amp.autocast:
    return amp.autocast("cuda", dtype, enabled)
