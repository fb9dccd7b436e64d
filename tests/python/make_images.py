"""Saves images in many ways, and prints what Pillow, numpy and nibabel read from each."""

import itertools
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
    # These two formats have a palette where the others have grey.
    is_grey = image.mode in ("1", "L", "LA") and not name.endswith((".gif", ".bmp"))
    own_shape = [image.height, image.width, 1 if is_grey else 3]
    white = Image.new("RGBA", image.size, "white")
    image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    for size, mode in ((9, 7), "RGB"), ((50, 11), "L"):
        values = np.asarray(image.resize(size, Image.Resampling.BILINEAR).convert(mode))
        expect(name, own_shape, np.atleast_3d(values) / 255, levels / 255)


def deep(name, array, white, tolerance, **options):
    Image.fromarray(array).save(folder / name, **options)
    image = Image.fromarray(np.asarray(Image.open(folder / name)).astype(np.float32))
    for size in image.size, (9, 7):
        values = np.atleast_3d(image.resize(size, Image.Resampling.BILINEAR))
        expect(name, [*array.shape, 1], values / white, tolerance / white)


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
    photo(f"{mode}.tif", noise.convert(mode))
for mode in "RGB", "L", "P", "1":
    for ending in "bmp", "gif":
        photo(f"{mode}.{ending}", noise.convert(mode))
for mode in "RGB", "RGBA":
    photo(f"{mode}.webp", noise.convert(mode), lossless=True)
photo("lossy.webp", smooth, 4)
photo("clear.gif", noise.convert("RGB").quantize(8), transparency=3)
for compression in "tiff_lzw", "tiff_adobe_deflate", "packbits":
    photo(f"{compression}.tif", noise, compression=compression)
photo("fax.tif", noise.convert("1").crop((0, 0, 37, 24)), compression="group4")
photo("palette-lzw.tif", noise.convert("P"), compression="tiff_lzw")
photo("palette-big.tif", noise.convert("P"), big_tiff=True)
photo("CMYK.tif", Image.frombytes("CMYK", noise.size, noise.tobytes()))
for mode in "RGB", "YCbCr":
    photo(f"jpeg-{mode}.tif", smooth.convert(mode), 4, compression="jpeg")
counts = rng.integers(0, 65536, (24, 40), np.uint16)
deep("deep.png", counts, 65535, 0.6)
deep("deep.tif", counts, 65535, 0.6, compression="tiff_lzw")
deep("deep-big-endian.tif", counts.astype(">u2"), 65535, 0.6)
deep("signed.tif", counts.astype(np.int32) - 30000, 1, 0.02)
deep("float.tif", rng.normal(20, 5, (24, 40)).astype(np.float32), 1, 1e-4)
photo("png.jpg", noise, format="PNG")
for mode in "RGB", "L", "CMYK":
    photo(f"{mode}.jpg", smooth.convert(mode), 4)
photo("progressive.jpg", smooth, 4, progressive=True)
for orientation in range(1, 9):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo(f"turned{orientation}.jpg", smooth, 4, exif=exif)
    photo(f"turned{orientation}.webp", noise, lossless=True, exif=exif)
    # Pillow confuses the sides of a turned TIFF that is not compressed.
    photo(f"turned{orientation}.tif", noise, exif=exif, compression="tiff_lzw")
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


def oriented(name, sform=None, qform=None):
    scan = nibabel.Nifti1Image(numbers.astype("f4"), None)
    scan.header.set_sform(sform, code=int(sform is not None))
    scan.header.set_qform(qform, code=int(qform is not None))
    nibabel.save(scan, folder / name)
    canonical = nibabel.as_closest_canonical(nibabel.load(folder / name)).get_fdata()[..., None]
    expect(name, canonical.shape, canonical, 1e-4)


def affine(directions):
    return nibabel.affines.from_matvec(directions * [0.5, 1, 4], [10, -20, 30])


signs = itertools.product([1, -1], repeat=3)
for number, (order, sign) in enumerate(itertools.product(itertools.permutations(range(3)), signs)):
    straight = affine(np.eye(3)[:, order] * sign)
    oblique = np.linalg.qr(rng.normal(size=(3, 3))).Q * sign
    oriented(f"sform{number}.nii", sform=straight)
    oriented(f"qform{number}.nii", qform=straight)
    oriented(f"oblique{number}.nii", qform=affine(oblique))
    oriented(f"sheared{number}.nii", affine(oblique + rng.normal(0, 0.3, (3, 3))), straight)
oriented("neither.nii")
turned = nibabel.Nifti1Image(channels, affine(-np.eye(3)[:, [2, 0, 1]]))
nibabel.save(turned, folder / "turned-channels.nii")
volume("turned-channels.nii", nibabel.as_closest_canonical(turned).get_fdata())
sagittal = nibabel.Nifti1Image(numbers[0, ..., None], affine(-np.eye(3)[:, [2, 1, 0]]))
nibabel.save(sagittal, folder / "slice.nii")
expect("slice.nii", [7, 6, 1], nibabel.as_closest_canonical(sagittal).get_fdata()[0, ..., None], 1e-4)

FLAT, DEEP = [4, 4, 3], [4, 4, 4, 1]
for name, shape in (
    ("RGB.jpg", FLAT),
    ("RGB.png", FLAT),
    ("1C.npy", DEEP),
    ("big.nii.gz", DEEP),
):
    words = "cannot be decoded" if name.endswith("png") else "cut off"
    refuse(f"cut-{name}", shape, words, (folder / name).read_bytes()[:-60])
for ending in "webp", "bmp", "tif", "gif":
    content = (folder / f"RGB.{ending}").read_bytes()[:-60]
    refuse(f"cut.{ending}", FLAT, "cannot be decoded", content)
for ending in "jpg", "png", "webp", "bmp", "tif", "gif":
    Image.new("L", (1001, 1000)).save(folder / f"huge.{ending}")
    refuse(f"huge.{ending}", FLAT, "more than 1000000 pixels")
for ending in "png", "webp", "gif", "tif":
    smooth.save(folder / f"two.{ending}", save_all=True, append_images=[noise.convert("RGB")])
    refuse(f"two.{ending}", FLAT, "several pages" if ending == "tif" else "animation")
flat = bytearray((folder / "sform0.nii").read_bytes())
flat[280:296] = bytes(16)
refuse("no-direction.nii", DEEP, "no valid orientation", flat)
with open(folder / "huge.npy", "wb") as file:
    header = {"descr": "<f4", "fortran_order": False, "shape": (9000, 9000, 9000)}
    np.lib.format.write_array_header_1_0(file, header)
refuse("huge.npy", DEEP, "more than 1000000 pixels")
smooth.save(folder / "icon.jpg", format="ICO")
refuse("icon.jpg", FLAT, "it is ICO")
refuse("page.jpg", FLAT, "not JPEG", b"<html>Not found</html>")
refuse("RGB.png", DEEP, "it is a photo")
refuse("channels.npy", DEEP, "1 channel")
refuse("flat.npy", DEEP, "3 axes")
np.save(folder / "complex.npy", numbers.astype(complex))
refuse("complex.npy", DEEP, "Complex")
np.save(folder / "infinite.npy", numbers * np.inf)
refuse("infinite.npy", DEEP, "infinite")
json.dump(cases, sys.stdout)
