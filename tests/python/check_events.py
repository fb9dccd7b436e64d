"""check_events.py MODEL_DIR TENSOR: TensorBoard's readers must see what metrics.jsonl says.

TENSOR holds the output of `gradwell inspect --tensor` for one variable.
"""

import faulthandler
import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing import (
    event_accumulator,
    event_file_loader,
    plugin_event_accumulator,
)
from tensorboard.context import RequestContext
from tensorboard.data import server_ingester
from tensorboard.util.grpc_util import ChannelCredsType
from tensorboard.util.tensor_util import make_ndarray

PATIENCE_SECONDS = 20
Curve = list[tuple[int, float]]


def curves_in_lines(model_dir: Path) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(list)
    for text in (model_dir / "metrics.jsonl").read_text().splitlines():
        line = json.loads(text)
        kind, step, _ = line.pop("kind"), line.pop("step"), line.pop("time")
        if kind != "event":
            for name, value in line.items():
                curves[f"{kind}/{name}"].append((step, float(np.float32(value))))
    return curves


def check_data_server(model_dir: Path, expected: list[int]) -> None:
    """By default `tensorboard` reads with a program of its own, which has other rules.

    That program exits when this process does.
    """
    ingester = server_ingester.SubprocessServerDataIngester(
        server_ingester.get_server_binary(),
        str(model_dir),
        reload_interval=0,
        channel_creds_type=ChannelCredsType.LOCAL,
    )
    ingester.start()
    deadline = time.monotonic() + PATIENCE_SECONDS
    steps: list[int] = []
    while steps != expected:
        assert time.monotonic() < deadline, (steps, expected)
        time.sleep(0.1)
        runs = ingester.data_provider.read_scalars(
            RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000
        )
        # It has no run until it has loaded one.
        steps = [point.step for point in runs.get(".", {}).get("train/loss", [])]


def main(model_dir: Path, tensor: dict) -> None:
    expected = curves_in_lines(model_dir)
    assert {"train/loss", "train/learning_rate", "train/staleness", "eval/loss"} <= set(expected)

    library = event_accumulator.EventAccumulator(
        str(model_dir), size_guidance=event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    ).Reload()
    server = plugin_event_accumulator.EventAccumulator(str(model_dir)).Reload()
    assert set(library.Tags()["scalars"]) == set(expected)
    # A leader that is killed between its two writes leaves one point without its event.
    unwritten = dict(expected["train/learning_rate"]).keys()
    unwritten -= {point.step for point in library.Scalars("train/learning_rate")}
    assert len(unwritten) <= 1, unwritten
    for tag, curve in expected.items():
        curve[:] = [point for point in curve if point[0] not in unwritten]
        assert [(point.step, point.value) for point in library.Scalars(tag)] == curve, tag
        served = [(p.step, make_ndarray(p.tensor_proto).item()) for p in server.Tensors(tag)]
        assert served == curve, tag

    check_data_server(model_dir, [step for step, _ in expected["train/loss"]])

    files = sorted(model_dir.glob("events.out.tfevents.*"))
    events = [e for f in files for e in event_file_loader.LegacyEventFileLoader(str(f)).Load()]
    losses = sum(value.tag == "train/loss" for event in events for value in event.summary.value)
    assert len(files) == 2, "there should have been two leaders"
    assert losses > len(expected["train/loss"]), "the rollback should have voided some points"

    last = library.Histograms(f"weights/{tensor['name']}")[-1]
    histogram, weights = last.histogram_value, np.float32(tensor["values"])
    assert last.step == expected["train/loss"][-1][0]
    assert histogram.num == sum(histogram.bucket) == weights.size
    assert (histogram.min, histogram.max) == (weights.min(), weights.max())
    assert np.isclose(histogram.sum, weights.sum())


if __name__ == "__main__":
    faulthandler.dump_traceback_later(4 * PATIENCE_SECONDS, exit=True)
    main(Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text()))
