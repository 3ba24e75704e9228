"""`tilegrad eval` for a detector."""

import time

from tilegrad._cli.output import messages, say, say_json
from tilegrad._cli.results import say_precisions
from tilegrad._training.inference.detector import Detector
from tilegrad._training.metrics import average_precision
from tilegrad._training.metrics.average_precision import LEAST_SCORE
from tilegrad._training.metrics.evaluation import DETECTOR_BATCH_SIZE
from tilegrad._training.placement import Placement
from tilegrad.darknet._detection import Frame
from tilegrad.darknet._network import Network
from tilegrad.data._boxes.annotations import Annotations


def described(data: Annotations) -> str:
    return (
        f"{data.box_count:,} boxes in {len(data.paths):,} pictures from {data.origin}, "
        f"of which {data.background_count:,} are background"
    )


def evaluate_detector(
    network: Network,
    data: Annotations,
    frame: Frame,
    placement: Placement,
    batch_size: int | None,
    *,
    json: bool,
) -> None:
    detector = Detector(network, placement, frame)
    with messages.status("Scoring"):
        size = min(batch_size or DETECTOR_BATCH_SIZE, len(data.paths))
        list(detector.find(data.paths[:size], 1, size))  # Compiles, so that it is not timed.
        start = time.perf_counter()
        score = average_precision.score(data, detector.find(data.paths, LEAST_SCORE, size))
    speed, where = len(data.paths) / (time.perf_counter() - start), placement.device.name
    if json:
        counts = {"samples": len(data.paths), "background": data.background_count}
        say_json({**score.figures, **counts, "samples_per_second": speed, "device": where})
        return
    say_precisions(score)
    fitting = "letterboxed" if frame.letterbox else "stretched"
    say(f"Scored {described(data)}")
    say(f"They were {fitting} to {frame.width}x{frame.height}; {speed:,.0f} pictures/s on {where}")
