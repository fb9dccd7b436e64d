"""Trains on Fashion-MNIST in one process, and prints the examples needed for a test accuracy."""

import argparse
import json

import torch

from bench.figures import CORES
from bench.peers import spec, torch_models, torch_train

MAX_EPOCHS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["mlp", "cnn"])
    parser.add_argument("accuracy", type=float)
    parser.add_argument("every_steps", type=int)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    args = parser.parse_args()

    torch_train.configure(CORES)
    torch.manual_seed(args.seed)
    images, labels = torch_train.load(spec.FASHION_TRAIN)
    test_images, test_labels = torch_train.load(spec.FASHION_TEST)
    model = torch_models.build(args.workload)
    updates = torch_train.optimizers(args.workload, model)
    size = spec.BATCH[args.workload]
    epochs = (torch.randperm(len(images)).split(size) for _ in range(MAX_EPOCHS))
    for step, rows in enumerate((rows for epoch in epochs for rows in epoch), 1):
        torch_train.step(model, updates, (images[rows], labels[rows]))
        if step % args.every_steps:
            continue
        with torch.no_grad():
            guesses = torch.cat([model.logits(part).argmax(1) for part in test_images.split(250)])
        if int((guesses == test_labels).sum()) / len(test_labels) >= args.accuracy:
            print(json.dumps({"examples": step * size}))
            return
    raise SystemExit(f"{MAX_EPOCHS} epochs did not reach {args.accuracy}")


if __name__ == "__main__":
    main()
