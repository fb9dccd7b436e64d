"""PyTorch DistributedDataParallel over gloo: synchronous workers that all-reduce gradients."""

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from bench.peers import torch_models, torch_train
from bench.peers.task import Task


def main(task: Task) -> None:
    torch_train.configure(task.threads)
    distributed.init_process_group(
        "gloo", f"tcp://{task.cluster['worker'][0]}", world_size=task.workers, rank=task.index
    )
    model = torch_models.build(task.workload, task.tables)
    replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
    torch_train.train(task, replica, torch_train.optimizers(task.workload, model))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Task.from_argv())
