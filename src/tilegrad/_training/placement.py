"""Where a model runs, and in which precision."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilegrad._backends import registry
from tilegrad._backends.interface import Device, OutOfMemory
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._graph.precision import BFLOAT16
from tilegrad._trace.arguments import Arguments
from tilegrad._trace.compiled import Compiled, settings_for
from tilegrad.data._feed import Feed, feed_for
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._samples import Samples
from tilegrad.data._tables.encoding import Encoding
from tilegrad.distributed import get_device

PRECISIONS = "float32", "tf32", "bfloat16", "float16"


@dataclass(frozen=True)
class Placement:
    device: Device
    precision: str
    memory_limit: int | None = None

    @staticmethod
    def choose(device: str, precision: str | None, memory_limit: int | None = None) -> "Placement":
        """Open this rank's device. The default precision is bfloat16 where that is faster."""
        if precision not in (None, *PRECISIONS):
            raise InputError(f"no precision is called {precision!r}; use {', '.join(PRECISIONS)}")
        opened = registry.device(get_device(device))
        best = "bfloat16" if BFLOAT16 in opened.target.tensor_cores else "float32"
        return Placement(opened, precision or best, memory_limit)

    def feed(self, samples: Samples, how: Preprocessing | Encoding, **options: Any) -> Feed:
        return feed_for(samples, how, self.device, **options, memory_limit=self.memory_limit)

    def compile(self, function: Callable[..., Any]) -> Compiled:
        """Compile for this placement. Sizes are not padded, so a resumed run rounds alike."""
        settings = settings_for(
            precision=self.precision, memory_limit=self.memory_limit, dynamic=False
        )
        return Compiled(function, replace(settings, device=self.device))


@contextlib.contextmanager
def explaining_failures(batch_size: int) -> Iterator[None]:
    """Report a ValueError from recording a step as a model that does not suit its batches."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the model cannot run on batches of {batch_size}: {error}") from error


def compile_ahead(step: Compiled, feed: Feed, batches: Sequence[Array]) -> None:
    """Build the programs for these batches now, so that epochs are timed without it.

    If some do not fit in memory, the error is that of the largest, whose advice suits them all.
    """
    seen: set[Hashable] = set()
    refusals: list[OutOfMemory] = []
    for size, arguments in feed.examples(batches):
        if (signature := Arguments(arguments, {}).signature) not in seen:
            seen.add(signature)
            try:
                with explaining_failures(size):
                    _ = [job.program.executable.replay for job in step._jobs(*arguments)]
            except OutOfMemory as refusal:
                refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda each: each.least)
