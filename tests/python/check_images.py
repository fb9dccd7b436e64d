"""Writes small photos and scans (`write`), and checks model.onnx against predictions.csv."""

import csv
import sys
from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
from PIL import Image

SIDE = 8


def write() -> None:
    """A bright band lies along the first axis in one class, and along the second in the other."""
    random = np.random.default_rng(0)
    table = ["file,kind"]
    for axis, kind in enumerate(["rows", "columns"]):
        for folder in ["photos", "scans", "counts", "floats", "turned"]:
            Path(folder, kind).mkdir(parents=True)
        for number in range(30):
            values = random.uniform(0, 80, (SIDE, SIDE, SIDE))
            values.swapaxes(0, axis)[3:5] += 170
            np.save(f"scans/{kind}/{number}.npy", (values * 8 - 1000).astype(np.int16))
            photo = f"photos/{kind}/{number}." + ["PNG", "webp", "bmp", "tif", "gif"][number % 5]
            Image.fromarray(values[..., :3].astype(np.uint8)).save(photo, lossless=True)
            table.append(f"{photo},{kind}")
            counts = (7700 + values[..., 0] / 4).astype(np.uint16)
            Image.fromarray(counts).save(f"counts/{kind}/{number}." + ["png", "tif"][number % 2])
            Image.fromarray(counts.astype(np.float32)).save(f"floats/{kind}/{number}.tif")
            turn = np.stack([random.permutation(3), random.choice([-1, 1], 3)], axis=1)
            scan = nibabel.Nifti1Image(values, np.eye(4)).as_reoriented(turn)
            nibabel.save(scan, f"turned/{kind}/{number}.nii.gz")
    Path("photos.csv").write_text("\n".join(table))


def load(path: str) -> np.ndarray:
    if path.endswith(".npy"):
        return np.load(path).astype(np.float32)[..., None]
    if path.endswith(".nii.gz"):
        return nibabel.as_closest_canonical(nibabel.load(path)).get_fdata(dtype="f4")[..., None]
    image = Image.open(path)
    return np.atleast_3d(image.convert("RGB") if image.mode == "P" else image)


def compare() -> None:
    with open("predictions.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    session = onnxruntime.InferenceSession("model.onnx")
    images = np.stack([load(row["path"]) for row in rows])
    classes, chances = session.run(None, {session.get_inputs()[0].name: images})
    assert len(rows) == 60 and classes.tolist() == [row["prediction"] for row in rows]
    np.testing.assert_allclose(chances, [float(row["probability"]) for row in rows], atol=1e-5)


if __name__ == "__main__":
    {"write": write, "compare": compare}[sys.argv[1]]()
