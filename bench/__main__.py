"""Runs one measurement. Each has its own --help, and bench/README.md says what it needs.

Results go to stdout, and progress to stderr. The exit code is 1 if a target is missed, and 2 if a
run fails.
"""

import subprocess
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from importlib import import_module

from harness.programs import Failure, clean_up_on_sigterm

# Each module's `main` takes a parser, and says whether its targets were met.
MEASUREMENTS = {
    "speed": ("speed", "examples a second, beside TensorFlow and PyTorch"),
    "compare": ("compare", "the bits and the speed of two gradwell binaries"),
    "scale": ("scale", "many workers, a slow link, growth, and a long run"),
    "modes": ("modes", "accuracy and time of each mode, with a straggler"),
    "staleness": ("staleness", "the accuracy of async training beside sync, with default settings"),
    "precision": ("precision", "the accuracy and speed of bfloat16 beside f32"),
    "recovery": ("recovery", "how long each fault stops training"),
    "big-tables": ("big_tables", "embedding tables with 50 million ids"),
    "parse": ("parse", "parsing and encoding text and Parquet on one core"),
    "s3": ("s3", "the bytes that a job fetches from Parquet on S3"),
    "follow": ("follow", "what each arriving file costs, and how soon its ids are served"),
    "serve": ("serve", "requests a second on one core, beside onnxruntime behind a Python server"),
    "tls": ("tls", "the cost of encryption"),
    "monitoring": ("monitoring", "the cost of monitoring"),
    "fine-tune": ("fine_tune", "the accuracy of a fine-tuned network"),
    "init-quality": ("init_quality", "the models that init writes, beside boosted trees and a linear model"),
    "pytorch": ("pytorch", "Python models, beside a plain loop, DDP and torchrun"),
    "peer": ("peers.throughput", "one TensorFlow or PyTorch trainer on one workload"),
    "ctr-data": ("ctr_data", "only writes the rows that configs/ctr.json trains on"),
}


def main() -> int:
    table = "\n".join(f"  {name:14}{what}" for name, (_, what) in MEASUREMENTS.items())
    style = RawDescriptionHelpFormatter
    usage = "bench/run MEASUREMENT [flags]"
    parser = ArgumentParser("bench/run", usage, f"{__doc__}\n{table}", formatter_class=style)
    parser.add_argument("name", choices=MEASUREMENTS, metavar="MEASUREMENT", help="one of the above")
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).name
    del sys.argv[1]
    clean_up_on_sigterm()
    try:
        # Only now, so that no measurement needs the packages of another.
        module = import_module(f"bench.{MEASUREMENTS[name][0]}")
        own = ArgumentParser(f"bench/run {name}", description=module.__doc__, formatter_class=style)
        return 0 if module.main(own) else 1
    except ModuleNotFoundError as error:
        cure = "install it, or name another interpreter in GRADWELL_PYTHON"
        print(f"{name}: {sys.executable} has no {error.name}; {cure}", file=sys.stderr)
    except (Failure, OSError, subprocess.SubprocessError) as error:
        print(f"{name}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2


if __name__ == "__main__":
    sys.exit(main())
