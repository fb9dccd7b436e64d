"""Saves pictures in many ways, and prints what Pillow, numpy and nibabel read from each."""

import json
import sys
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image, ImageOps

folder = Path(sys.argv[1])
rng = np.random.default_rng(0)
cases = []


def expect(name, own_shape, values, tolerance):
    case = {"file": name, "own_shape": own_shape, "tolerance": tolerance}
    cases.append(case | {"shape": values.shape, "values": values.ravel().tolist()})


def refuse(name, shape, words, content=None):
    if content is not None:
        (folder / name).write_bytes(content)
    cases.append({"file": name, "shape": shape, "error": words})


def photo(name, image, levels=1.6, **options):
    image.save(folder / name, **options)
    image = ImageOps.exif_transpose(Image.open(folder / name))
    is_grey = image.mode in ("1", "L", "LA", "I;16")
    own_shape = [image.height, image.width, 1 if is_grey else 3]
    if image.mode == "I;16":
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    for size, mode in ((9, 7), "RGB"), ((50, 11), "L"):
        values = np.asarray(image.resize(size, Image.Resampling.BILINEAR).convert(mode))
        expect(name, own_shape, np.atleast_3d(values) / 255, levels / 255)


def trilinear(array, sides):
    for axis, side in enumerate(sides):
        length = array.shape[axis]
        places = (np.arange(side) + 0.5) * length / side - 0.5
        weights = [np.interp(places, np.arange(length), row) for row in np.eye(length)]
        array = np.moveaxis(np.tensordot(array, weights, (axis, 0)), -1, axis)
    return array


def volume(name, array):
    array = np.nan_to_num(array.astype(np.float64)).reshape(*array.shape[:3], -1)
    expect(name, array.shape, trilinear(array, (3, 9, 4)), 1e-4)


noise = Image.fromarray(rng.integers(0, 256, (24, 40, 4), np.uint8))
smooth = noise.convert("RGB").resize((4, 3)).resize((40, 24), Image.Resampling.BICUBIC)
smooth = ImageOps.autocontrast(smooth)
for mode in "RGB", "RGBA", "L", "LA", "P", "1":
    photo(f"{mode}.png", noise.convert(mode))
photo("deep.png", Image.fromarray(rng.integers(0, 65536, (24, 40), np.uint16)))
photo("png.jpg", noise, format="PNG")
for mode in "RGB", "L", "CMYK":
    photo(f"{mode}.jpg", smooth.convert(mode), 4)
photo("progressive.jpg", smooth, 4, progressive=True)
for orientation in range(1, 9):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo(f"turned{orientation}.jpg", smooth, 4, exif=exif)
photo("turned.png", noise, exif=exif)

numbers = rng.uniform(-100, 100, (5, 6, 7))
for number, dtype in enumerate(
    ["?", "u1", "i1", "<u2", ">i2", "<i4", ">u4", "<i8", ">u8", "<f2", ">f4", "<f8"]
):
    array = (abs(numbers) if "u" in dtype else numbers).astype(dtype)
    for order in "CF":
        np.save(folder / f"{number}{order}.npy", np.asarray(array, order=order))
        volume(f"{number}{order}.npy", array)
channels = rng.normal(size=(5, 6, 7, 2))
np.save(folder / "channels.npy", channels)
volume("channels.npy", channels)
np.save(folder / "flat.npy", numbers[0])
expect("flat.npy", [6, 7, 1], numbers[0, ..., None], 1e-5)

masked = np.where(numbers > 80, np.nan, numbers)
for name, array, dtype, order in [
    ("scaled.nii", numbers + 40, "i2", "<"),
    ("bytes.nii.gz", numbers, "u1", "<"),
    ("big.nii.gz", numbers, "i4", ">"),
    ("masked.nii", masked, "f4", "<"),
    ("channels.nii", channels, "f8", ">"),
]:
    header = nibabel.Nifti1Header(endianness=order)
    header.set_data_dtype(dtype)
    if order == ">":
        header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a scan"))
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4), header), folder / name)
    volume(name, nibabel.load(folder / name).get_fdata())

FLAT, DEEP = [4, 4, 3], [4, 4, 4, 1]
for name, shape in (
    ("RGB.jpg", FLAT),
    ("RGB.png", FLAT),
    ("1C.npy", DEEP),
    ("big.nii.gz", DEEP),
):
    words = "cannot be decoded" if name.endswith("png") else "cut off"
    refuse(f"cut-{name}", shape, words, (folder / name).read_bytes()[:-60])
for name in "huge.jpg", "huge.png":
    Image.new("L", (1001, 1000)).save(folder / name)
    refuse(name, FLAT, "more than 1000000 pixels")
with open(folder / "huge.npy", "wb") as file:
    header = {"descr": "<f4", "fortran_order": False, "shape": (9000, 9000, 9000)}
    np.lib.format.write_array_header_1_0(file, header)
refuse("huge.npy", DEEP, "more than 1000000 pixels")
smooth.save(folder / "gif.jpg", format="GIF")
refuse("gif.jpg", FLAT, "it is GIF")
refuse("page.jpg", FLAT, "not JPEG", b"<html>Not found</html>")
refuse("RGB.png", DEEP, "it is a photo")
refuse("channels.npy", DEEP, "1 channel")
refuse("flat.npy", DEEP, "3 axes")
np.save(folder / "complex.npy", numbers.astype(complex))
refuse("complex.npy", DEEP, "Complex")
np.save(folder / "infinite.npy", numbers * np.inf)
refuse("infinite.npy", DEEP, "infinite")
json.dump(cases, sys.stdout)
