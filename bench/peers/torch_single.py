"""PyTorch in one process on all cores: the same work with no network."""

from bench.peers import torch_models, torch_train
from bench.peers.task import Task


def main(task: Task) -> None:
    torch_train.configure(task.threads)
    model = torch_models.build(task.workload, task.tables)
    torch_train.train(task, model, torch_train.optimizers(task.workload, model))


if __name__ == "__main__":
    main(Task.from_argv())
