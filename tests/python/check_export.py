"""Checks exported files against `gradwell predict`, with readers that gradwell did not write.

Usage: check_export.py JOB DATA, in a folder that holds model.onnx, model.safetensors and
predictions.csv. The cells of DATA reach onnxruntime as the file has them, blanks included.
"""

import csv
import gzip
import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from safetensors import safe_open

TOLERANCE = 1e-5
PARTS = ("kernel", "scale", "bias", "mean", "variance")
Arrays = dict[str, np.ndarray]


def read_bytes(path: Path) -> bytes:
    content = path.read_bytes()
    return gzip.decompress(content) if path.suffix == ".gz" else content


def read_columns(path: Path, data: dict[str, Any]) -> dict[str, list[str]]:
    lines = read_bytes(path).decode().split("\n")
    rows = list(csv.reader(line for line in lines if line and line[0] != data.get("comment")))
    names = data.get("columns") or rows.pop(0)
    return {name: [row[at] for row in rows] for at, name in enumerate(names)}


def seconds(cell: str) -> str:
    time = datetime.fromisoformat(cell)
    return str(time.replace(tzinfo=time.tzinfo or UTC).timestamp())


def as_input(cells: list[str], kind: str) -> np.ndarray:
    if kind == "tensor(string)":
        return np.array(cells, dtype=object)
    blank = ("", "?")
    if kind == "tensor(int64)":
        return np.array([-1 if cell.strip() in blank else int(cell) for cell in cells])
    assert kind == "tensor(double)", kind
    return np.array([np.nan if cell.strip() in blank else float(cell) for cell in cells])


def padded(cells: list[Any], kind: str) -> np.ndarray:
    """Lists are filled up with missing values, to one length."""
    if not isinstance(cells[0], list):
        return as_input(["" if cell is None else str(cell) for cell in cells], kind)
    width = max(map(len, cells))
    items = [item for cell in cells for item in cell + [None] * (width - len(cell))]
    return padded(items, kind).reshape(len(cells), width)


def read_inputs(session: onnxruntime.InferenceSession, path: Path, data: dict[str, Any]) -> Arrays:
    inputs = session.get_inputs()
    if inputs[0].type == "tensor(uint8)":
        pixels = np.frombuffer(read_bytes(path), np.uint8, offset=16)
        return {inputs[0].name: pixels.reshape(-1, *inputs[0].shape[1:])}
    if path.suffix == ".jsonl":
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        return {each.name: padded([row[each.name] for row in rows], each.type) for each in inputs}
    columns = read_columns(path, data)
    for name in json.loads(session.get_modelmeta().custom_metadata_map["dates"]):
        columns[name] = [cell and seconds(cell) for cell in columns[name]]
    return {each.name: as_input(columns[each.name], each.type) for each in inputs}


def run(session: onnxruntime.InferenceSession, inputs: Arrays) -> Arrays:
    """The outputs, split into the columns of `predict`."""
    classes = json.loads(session.get_modelmeta().custom_metadata_map.get("classes", "[]"))
    columns = {}
    for output, values in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        if values.ndim == 1:
            columns[output.name] = values
            continue
        stem = output.name.removesuffix("probabilities")
        for name, column in zip(classes, values.T, strict=True):
            columns[f"{stem}probability_{name}"] = column
    return columns


def compare(columns: Arrays, expected: list[dict[str, str]]) -> None:
    for name, values in columns.items():
        cells = [row[name] for row in expected]
        if values.dtype == object:
            assert values.tolist() == cells, name
        else:
            numbers = np.array(cells, dtype=float)
            np.testing.assert_allclose(values, numbers, rtol=0, atol=TOLERANCE, err_msg=name)


def check_onnx(path: Path, data: dict[str, Any]) -> None:
    onnx.checker.check_model("model.onnx", full_check=True)
    session = onnxruntime.InferenceSession("model.onnx")
    inputs = read_inputs(session, path, data)
    with open("predictions.csv", encoding="utf-8", newline="") as file:
        expected = list(csv.DictReader(file))
    columns = run(session, inputs)
    assert list(columns) == list(expected[0])
    compare(columns, expected)
    # A server gets rows one at a time, so a whole column may be blank.
    for rows in [slice(0, 0)] + [slice(row, row + 1) for row in range(50)]:
        some = {name: values[rows] for name, values in inputs.items()}
        compare(run(session, some), expected[rows])


def check_safetensors(features: list[dict[str, Any]]) -> None:
    """The weights must be those of the graph, which is known by now to predict well."""
    graph = onnx.load("model.onnx").graph
    in_graph = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    with safe_open("model.safetensors", "numpy") as file:
        description = json.loads(file.metadata()["gradwell"])
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    listed = [(each["name"], each["type"]) for each in description["features"]]
    assert listed == [(each["name"], each["type"]) for each in features]
    described = set()
    for layer in description["layers"]:
        name = layer["name"]
        if layer["type"] == "embedding":
            table = layer["table"]
            rows, ids = tensors[table], tensors.get(f"{table}:ids")
            described |= {table, f"{table}:ids"}
            np.testing.assert_array_equal(rows, in_graph[table][:-1])
            if ids is not None:
                assert len(ids) == len(rows) and (ids[1:] > ids[:-1]).all()
        own = [name] if layer["type"] == "variable" else [layer.get(part) for part in PARTS]
        for variable in filter(None, own):
            described.add(variable)
            expected = in_graph[variable]
            if description["layout"] == "torch" and (rank := expected.ndim) > 1:
                expected = expected.transpose(rank - 1, rank - 2, *range(rank - 2))
            np.testing.assert_array_equal(tensors[variable], expected)
    assert described >= set(tensors), f"no layer describes {set(tensors) - described}"


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    check_onnx(Path(sys.argv[2]), job["data"])
    check_safetensors(job["features"])


if __name__ == "__main__":
    main()
