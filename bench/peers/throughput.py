"""Measures one peer on one workload, and prints one JSON line."""

import argparse
import json
import time

from harness.namespaces import enter_own_network
from harness.programs import Failure

from bench.peers import spec
from bench.peers.job import OTHER_ROLES, running

WARM_UP_SECONDS = 1.0
STEPS_PER_CALL = {"toy": 100, "mlp": 10, "cnn": 10, "ctr": 10}


def parse_args(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("peer", choices=OTHER_ROLES)
    parser.add_argument("workload", choices=spec.BATCH)
    parser.add_argument("--workers", type=int, help="default 2; torch_single has 1")
    parser.add_argument("--seconds", type=float, default=10.0, help="timed window, default 10")
    parser.add_argument("--tables", choices=["fused", "split"], default="fused", help="for ctr")
    parser.add_argument("--compiled", action="store_true", help="torch.compile, or XLA")
    parser.add_argument("--no-onednn", action="store_true", help="TensorFlow's own kernels")
    parser.add_argument("--bf16", action="store_true", help="PyTorch's autocast")
    parser.add_argument("--steps-per-call", type=int, help="steps in one tf.function call")
    args = parser.parse_args()
    single = args.peer == "torch_single"
    if args.workers is None:
        args.workers = 1 if single else 2
    if args.steps_per_call is None:
        args.steps_per_call = STEPS_PER_CALL.get(args.workload, 1)
    if args.workers < 1 or args.steps_per_call < 1 or not 0 < args.seconds <= 3600:
        parser.error("--workers and --steps-per-call must be positive, --seconds in (0, 3600]")
    if single and args.workers != 1:
        parser.error("torch_single has one worker")
    if args.workload == "mobilenet" and not single:
        parser.error("mobilenet is only for torch_single")
    return args


def main(parser: argparse.ArgumentParser) -> bool:
    args = parse_args(parser)
    # TensorFlow's servers listen on every interface, whatever address they are given, and run any
    # graph that is sent to them.
    enter_own_network()
    options = {"tables": args.tables, "steps_per_call": args.steps_per_call}
    options |= {"compiled": args.compiled, "onednn": not args.no_onednn, "bf16": args.bf16}
    with running(args.peer, args.workload, args.workers, **options) as job:
        job.wait_until_training()
        first_step = min(worker.progress()[0][0] for worker in job.workers())
        window_start = time.time() + WARM_UP_SECONDS
        time.sleep(WARM_UP_SECONDS + args.seconds)
        job.require_alive()
        rates = [worker.steps_per_second(window_start) for worker in job.workers()]
        rss = sum(process.peak_rss_mb() for process in job.processes.values())
    if not all(rates):
        raise Failure("a worker reported too few steps to time: raise --seconds")
    result = {
        "peer": args.peer,
        "workload": args.workload,
        "workers": args.workers,
        "examples_per_second": round(sum(rates) * spec.BATCH[args.workload], 1),
        "steps_per_second": round(sum(rates), 2),
        "seconds_to_first_step": round(first_step - job.started_at, 2),
        "peak_rss_mb": round(rss),
    }
    print(json.dumps(result))
    return True
