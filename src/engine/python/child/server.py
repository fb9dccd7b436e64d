"""Loads the user's file, starts the loaders, and answers the worker."""

from __future__ import annotations

import base64
import copy
import hashlib
import json
import linecache
import os
import sys
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset, default_collate

from .channel import Channel, Json, Mistake, Reply, blaming, is_users
from .loader import Loader
from .model import Inputs, Model, function_of, kind_of
from .tensors import dump_batch, seed_generators, to_bytes
from .variables import map_floats, write
from .window import Trainer


def import_source(path: Path, source: bytes) -> ModuleType:
    """The worker sends the text that it first read, so an edit does not reach a running job."""
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_file"
    user = sys.modules[name] = ModuleType(name)
    user.__file__ = sys.argv[0] = str(path)
    sys.path.insert(0, str(path.parent))
    with blaming(f"importing {path.name}"):
        linecache.cache[str(path)] = (len(source), None, decode_source(source).splitlines(True), str(path))
        exec(compile(source, path, "exec", dont_inherit=True), user.__dict__)  # noqa: S102
    return user


def code_hash(path: Path, source: bytes) -> str:
    """Of the file, and of the modules that it has imported from its folder."""
    sources = [source]
    for _, module in sorted(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(f"{path.parent}/") and is_users(file) and file != str(path):
            sources.append(Path(file).read_bytes())
    return hashlib.sha256(b"\0".join(sources).replace(b"\r\n", b"\n")).hexdigest()[:16]


def length_of(dataset: Any, split: str) -> int:
    if dataset is None:
        return 0
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise Mistake(f'dataset("{split}") gave {kind_of(dataset)}; return something with a length and items by index')
    with blaming(f'the length of dataset("{split}")'):
        return len(dataset)


def choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    device = torch.device(("cuda" if count else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        if (device.index or 0) >= count:
            raise Mistake(f'model.device is "{name}", but PyTorch {torch.__version__} sees {count} GPUs; use "auto"')
        torch.cuda.set_device(device.index or 0)
    return device


def make_deterministic() -> None:
    torch.set_deterministic_debug_mode("error")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    if "torch._dynamo" in sys.modules:
        # Else the kernel for a batch would depend on the shapes that this process met before.
        torch._dynamo.config.automatic_dynamic_shapes = False


def with_bytes(value: Any) -> Any:
    """Decodes each {"b64": ...} in it."""
    if isinstance(value, list):
        return [with_bytes(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"b64"}:
        return base64.urlsafe_b64decode(value["b64"] + "==")
    return {key: with_bytes(item) for key, item in value.items()}


class Server:
    args: Json
    model: Model
    trainer: Trainer

    def __init__(self, memory: int, channels: list[Channel]) -> None:
        self.memory, self.channel, self.loader_channels = memory, channels[0], channels[1:]

    def run(self) -> NoReturn:
        self.channel.serve(lambda request, payload: getattr(self, request["op"])(request, payload))

    def start(self, request: Json, payload: bytearray) -> Reply:
        path, seed, lengths = Path(request["file"]), request["seed"], {}
        seed_generators(seed)
        user = import_source(path, bytes(payload))
        code = code_hash(path, bytes(payload))
        needed = ["model(args)", "loss(model, batch)"] + ["dataset(split, args)"] * bool(request["splits"])
        for function in needed:
            if not function_of(user, function.partition("(")[0]):
                raise Mistake(f"{path.name} has no function {function}; define it")
        torch.set_num_threads(request["threads"])
        if request["splits"]:
            lengths = self.start_loaders(user, request)
        device = choose_device(request["device"])
        seed_generators(seed, device.type == "cuda")
        self.args = request["args"]
        self.model = Model(user, copy.deepcopy(request["args"]), device)
        self.trainer = Trainer(self.model)
        torch.set_num_threads(request["threads"])
        if request["deterministic"]:
            make_deterministic()
        return {
            "code": code,
            "torch": str(torch.__version__),
            "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
            "lengths": lengths,
            "has_predict": function_of(user, "predict") is not None,
            "has_from_instance": function_of(user, "from_instance") is not None,
            "tensors": [variable.describe() for variable in self.model.variables],
        }, []

    def start_loaders(self, user: ModuleType, request: Json) -> Json:
        """They are forks, which share the datasets' memory, made before there is a model or CUDA."""
        datasets = {}
        if "train" not in request["splits"]:
            # As in training, it comes first, since it may fit a scaling. But its files need not be here.
            seed_generators(request["seed"])
            try:
                user.dataset("train", copy.deepcopy(request["args"]))
            except Exception as error:  # noqa: BLE001
                print(f'going on without dataset("train"), which raised {error!r}')
        for split in request["splits"]:
            seed_generators(request["seed"])
            with blaming(f'dataset("{split}")'):
                datasets[split] = user.dataset(split, copy.deepcopy(request["args"]))
        lengths = {split: length_of(dataset, split) for split, dataset in datasets.items()}
        for own in self.loader_channels:
            if os.fork() == 0:
                for other in {self.channel, *self.loader_channels} - {own}:
                    other.socket.close()
                torch.set_num_threads(1)
                own.serve(Loader(datasets, lengths, function_of(user, "collate") or default_collate).handle)
            own.socket.close()
        return lengths

    def bind(self, request: Json, payload: bytearray) -> Reply:
        """From here on the variables are in the worker's order."""
        floats = map_floats(self.memory, self.model.device)
        by_name = {variable.name: variable for variable in self.model.variables}
        self.model.variables = [by_name[place["name"]] for place in request["places"]]
        for variable, place in zip(self.model.variables, request["places"]):
            weight, output = place["weight"], place["output"]
            variable.bind(floats[weight["start"] : weight["end"]], output and floats[output["start"] : output["end"]])
        self.synchronize()
        return {}, []

    def synchronize(self) -> None:
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()

    def receive(self, request: Json, payload: bytearray) -> Inputs:
        copied = request["copied"]
        for variable in self.model.variables:
            if variable.is_buffer or copied == "all" or (copied == "trained" and not variable.is_frozen):
                variable.load()
        return Inputs(request, payload, self.model.device)

    def train(self, request: Json, payload: bytearray) -> Reply:
        inputs, variables, skipped = self.receive(request, payload), self.model.variables, []
        loss, results = self.trainer.run(request, inputs)
        for number, (variable, result) in enumerate(zip(variables, results)):
            if not variable.is_frozen:
                result = variable.current() if variable.is_buffer else result
                if result is None:
                    skipped.append(number)
                else:
                    write(result, variable.output)
            elif result is not None:
                raise Mistake(
                    f"loss() unfroze {variable.name}, but what model() or freeze has frozen stays so; "
                    "to train it later, warm-start a second job"
                )
        rows = [
            torch.zeros_like(table) if result is None else result
            for table, result in zip(inputs.tables, results[len(variables) :])
            if table.requires_grad
        ]
        self.synchronize()
        # JSON has no NaN.
        return {"loss": repr(loss), "skipped": skipped}, [to_bytes(tensor) for tensor in rows]

    def collate(self, request: Json, payload: bytearray) -> Reply:
        """A batch of the instances of a request to `serve`."""
        user, args, rows = self.model.user, copy.deepcopy(self.args), []
        for index, instance in enumerate(json.loads(payload), request["first"]):
            seed_generators(request["seed"])
            try:
                with blaming("from_instance()"):
                    rows.append(user.from_instance(with_bytes(instance), args))
            except Mistake as mistake:
                return {"refused": [index, str(mistake)]}, []
        with blaming("collate"):
            return {}, [dump_batch((function_of(user, "collate") or default_collate)(rows))]

    def evaluate(self, request: Json, payload: bytearray) -> Reply:
        inputs, spec = self.receive(request, payload), request["batches"][0]
        self.model.set_mode(False)
        with torch.no_grad():
            means = self.model.metrics(inputs, spec) if request["scores"] else {}
            outputs = [to_bytes(self.model.predict(inputs, spec))] if request["predicts"] else []
        self.synchronize()
        return {"means": means}, outputs
