"""The state of all random streams as a tensor of bytes, which a checkpoint can hold."""

import json

import numpy as np

from tilegrad._runtime.context import Context
from tilegrad._runtime.tape import flush, lock
from tilegrad._tensor import devices
from tilegrad._tensor.seeds import HostRandom
from tilegrad._tensor.tensor import Tensor, checked_tensor, from_host


def get_rng_state() -> Tensor:
    """The random state of the host and of every device."""
    host = HostRandom.generator().bit_generator.state
    with lock:
        flush(every_thread=True)
        key, draws = Context.state()
    text = json.dumps({"host": host, "key": key.hex(), "draws": draws})
    return from_host(np.frombuffer(text.encode(), np.uint8), devices.named("cpu"))


def set_rng_state(new_state: Tensor) -> None:
    stream = HostRandom.generator()
    try:
        state = json.loads(checked_tensor(new_state)._values().tobytes())
        key = np.frombuffer(bytes.fromhex(state["key"]), np.int32).reshape(1).tobytes()
        draws = {name: int(np.int32(count)) for name, count in dict(state["draws"]).items()}
        stream.bit_generator.state = state["host"]
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise ValueError(
            "this state is not from tg.get_rng_state. PyTorch's cannot be used, since it draws "
            "other numbers; call tg.manual_seed instead"
        ) from error
    with lock:
        flush(every_thread=True)
        Context.set_state(key, draws)
