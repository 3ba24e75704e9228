"""Records operations on tensors, and writes to them, on the calling thread's tape.

`kind` is always the class of the tensors to make.
"""

from tilegrad._tensor.recording.links import link_of, tap_of, view
from tilegrad._tensor.recording.recorder import (
    cloned,
    fitted,
    from_host,
    is_tracked,
    moved,
    narrowed,
    number,
    on_host,
    record,
    record_on,
    result,
    stored,
)
from tilegrad._tensor.recording.slots import ATTACHING, copied_out, host_view, slot_of, tape_for
from tilegrad._tensor.recording.writes import assign, check_writable, update

__all__ = [
    "ATTACHING",
    "assign",
    "check_writable",
    "cloned",
    "copied_out",
    "fitted",
    "from_host",
    "host_view",
    "is_tracked",
    "link_of",
    "moved",
    "narrowed",
    "number",
    "on_host",
    "record",
    "record_on",
    "result",
    "slot_of",
    "stored",
    "tap_of",
    "tape_for",
    "update",
    "view",
]
