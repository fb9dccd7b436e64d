use std::io::Cursor;
use std::path::Path;
use std::process::Command;

use ::tiff::encoder::colortype::{self, ColorType};
use ::tiff::encoder::{TiffEncoder, TiffValue};
use ::tiff::tags::Tag;
use serde_json::{Value, json};

use super::pixels::Pixels;
use super::testing::png_16;
use super::*;
use crate::data::source::has_image_extension;

fn transformed(image: &Image, shape: &[usize], augment: Value, seed: Option<u64>) -> Vec<f32> {
    let augment = serde_json::from_value(augment).unwrap();
    let mut out = vec![f32::NAN; shape.iter().product()];
    ImageTransform::new(shape, Some(&augment), &[], &[]).apply(image, seed, &mut out);
    out
}

/// Each position holds its own coordinates from the centre, so a rendering shows the map.
fn coordinates(sides: &[usize]) -> Image {
    let shape = [sides, &[sides.len()]].concat();
    let value =
        |at: ndarray::IxDyn| at[at[sides.len()]] as f32 - (sides[at[sides.len()]] - 1) as f32 / 2.0;
    let values = ndarray::ArrayD::from_shape_fn(&shape[..], value)
        .into_iter()
        .collect();
    Image {
        shape,
        depth: Depth::Numbers,
        values: Pixels::Numbers(values),
    }
}

/// Checks the least and the greatest, over many seeds, of a measure of where the centre, the
/// position below it and the one to its right come from.
#[track_caller]
fn assert_range(
    augment: Value,
    expected: [f32; 2],
    measure: fn([f32; 2], [f32; 2], [f32; 2]) -> f32,
) {
    let spec = serde_json::from_value(augment.clone()).unwrap();
    let transform = ImageTransform::new(&[9, 9, 2], Some(&spec), &[], &[]);
    let image = coordinates(&transform.stored_shape()[..2]);
    let found = (0..400).fold([f32::MAX, f32::MIN], |[low, high], seed| {
        let out = transformed(&image, &[9, 9, 2], augment.clone(), Some(seed));
        let at = |pixel: usize| [out[2 * pixel], out[2 * pixel + 1]];
        let value = measure(at(40), at(49), at(41));
        [low.min(value), high.max(value)]
    });
    let is_near = (0..2).all(|end| (found[end] - expected[end]).abs() < 0.03);
    assert!(is_near, "{found:?}, not {expected:?}");
}

#[test]
fn each_augmentation_covers_its_stated_range() {
    assert_range(json!({"rotation": 30}), [-1.0, 1.0], |_, _, right| {
        right[0].atan2(right[1]).to_degrees() / 30.0
    });
    assert_range(json!({"rotation": 30}), [1.0, 1.0], |_, down, right| {
        down[0] * right[1] - down[1] * right[0]
    });
    assert_range(json!({"zoom": 0.2}), [0.8, 1.2], |_, down, _| 1.0 / down[0]);
    assert_range(json!({"shift": 0.2}), [-0.2, 0.2], |centre, _, _| {
        centre[1] / 9.0
    });
    assert_range(json!({"shear": 0.3}), [-0.3, 0.3], |_, down, _| down[1]);
    let flip = json!({"flip": ["horizontal"]});
    assert_range(flip.clone(), [-1.0, 1.0], |_, _, right| right[1]);
    assert_range(flip, [1.0, 1.0], |_, down, _| down[0]);
    assert_range(json!({"crop": 0.7}), [-2.0, 2.0], |centre, _, _| centre[0]);
    assert_range(json!({"brightness": 0.4}), [0.6, 1.4], |_, down, _| down[0]);
    assert_range(json!({"contrast": 0.5}), [0.5, 1.5], |_, down, _| down[0]);
}

#[test]
fn a_volume_turns_rigidly_and_the_same_for_the_same_seed() {
    let image = coordinates(&[7, 7, 7]);
    let turned = |seed| {
        transformed(
            &image,
            &[7, 7, 7, 3],
            json!({"rotation": 90, "flip": ["depth"]}),
            Some(seed),
        )
    };
    assert_eq!(turned(1), turned(1));
    assert_ne!(turned(1), turned(2));
    let out = turned(1);
    let steps = [49, 7, 1].map(|stride| &out[3 * (171 + stride)..][..3]);
    for (a, b) in (0..3).flat_map(|a| (0..3).map(move |b| (a, b))) {
        let dot: f32 = steps[a].iter().zip(steps[b]).map(|(x, y)| x * y).sum();
        assert!((dot - f32::from(a == b)).abs() < 1e-5 && steps[a][b] != 0.0);
    }
}

#[test]
fn without_a_seed_the_centre_is_cut_out_and_scaled() {
    let augment = json!({"crop": 0.5, "rotation": 40, "shift": 0.3, "brightness": 0.5});
    assert_eq!(
        transformed(&coordinates(&[4, 4]), &[2, 2, 2], augment, None),
        [-0.5, -0.5, -0.5, 0.5, 0.5, -0.5, 0.5, 0.5]
    );
    let (shape, mut out) = ([1, 1, 3], [0.0; 3]);
    ImageTransform::new(&shape, None, &[0.5, 0.0, 1.0], &[0.5]).apply(
        &Image::from_pixels(&[255, 51, 0], &shape, &shape),
        None,
        &mut out,
    );
    assert_eq!(out, [1.0, 0.4, -2.0]);
}

#[test]
fn extensions_count_in_any_case() {
    assert!(
        ["a.JPG", "b.Png", "c.NII.gz", "d.npy", "e.TIF", "f.webp"]
            .into_iter()
            .all(has_image_extension)
    );
    assert!(
        !["Thumbs.db", "a.csv.gz", "png"]
            .into_iter()
            .any(has_image_extension)
    );
}

fn at_most(max_pixels: u64) -> DecodeOptions {
    DecodeOptions {
        max_pixels,
        ..DecodeOptions::DEFAULT
    }
}

fn values_of(bytes: &[u8], options: &DecodeOptions) -> Pixels {
    let image = Image::decode(bytes, &shape_of(bytes).unwrap(), options);
    image.unwrap().values
}

#[test]
fn sixteen_bits_are_kept_or_else_rounded_to_the_nearest_of_eight() {
    let every_level = Vec::from_iter(0..=u16::MAX);
    let png = png_16(&every_level);
    let rounding = DecodeOptions {
        rounds_to_8_bits: true,
        ..DecodeOptions::DEFAULT
    };
    let rounded = image::load_from_memory(&png).unwrap().into_luma8();
    assert!(values_of(&png, &rounding) == Pixels::Bytes(rounded.into_raw()));
    assert!(values_of(&png, &DecodeOptions::DEFAULT) == Pixels::Words(every_level));
}

#[test]
fn neighbouring_levels_stay_apart_through_resizing_and_augmentation() {
    for level in [7700, 7701] {
        let png = png_16(&[level - 9, level + 9].repeat(8));
        let image = Image::decode(&png, &[3, 1, 3], &DecodeOptions::DEFAULT).unwrap();
        let augment = json!({"rotation": 30, "zoom": 0.2, "contrast": 0.2});
        for value in transformed(&image, &[3, 1, 3], augment, Some(1)) {
            assert!((value * 65535.0 - f32::from(level)).abs() < 0.01, "{value}");
        }
    }
}

/// Two pixels in a row, as the pages of one file. Each page may have more tags.
fn tiff<C: ColorType>(values: &[C::Inner], pages: &[&[(Tag, &[u16])]]) -> Vec<u8>
where
    [C::Inner]: TiffValue,
{
    let mut file = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut file).unwrap();
    for tags in pages {
        let mut page = encoder.new_image::<C>(2, 1).unwrap();
        for &(tag, value) in *tags {
            page.encoder().write_tag(tag, value).unwrap();
        }
        page.write_data(values).unwrap();
    }
    file.into_inner()
}

#[test]
fn kinds_of_tiff_that_pillow_cannot_write() {
    use colortype::{Gray8, GrayI16, RGB16, RGB32Float, RGBA8};
    let read = |file: Vec<u8>| values_of(&file, &DecodeOptions::DEFAULT);
    assert_eq!(
        read(tiff::<GrayI16>(&[-1000, 40], &[&[]])),
        Pixels::Numbers(vec![-1000.0, 40.0])
    );
    assert_eq!(
        read(tiff::<RGB32Float>(
            &[0.5, f32::NAN, 9.0, 1.0, 2.0, 3.0],
            &[&[]]
        )),
        Pixels::Numbers(vec![0.5, 0.0, 9.0, 1.0, 2.0, 3.0])
    );
    let bands = [
        (Tag::PhotometricInterpretation, &[1][..]),
        (Tag::ExtraSamples, &[0, 0]),
    ];
    assert_eq!(
        read(tiff::<RGB16>(&[1, 2, 3, 4, 5, 6], &[&bands])),
        Pixels::Words(vec![1, 2, 3, 4, 5, 6])
    );
    let pixels = [10, 20, 30, 55, 1, 2, 3, 255];
    assert_eq!(
        read(tiff::<RGBA8>(&pixels, &[&[(Tag::ExtraSamples, &[1])]])),
        Pixels::Bytes(vec![210, 220, 230, 1, 2, 3])
    );
    let infrared = tiff::<RGBA8>(&pixels, &[&[(Tag::ExtraSamples, &[0])]]);
    assert!(
        shape_of(&infrared)
            .unwrap_err()
            .to_string()
            .contains("4 channel(s)")
    );
    let with_thumbnail = tiff::<Gray8>(&[0x1f, 2], &[&[], &[(Tag::NewSubfileType, &[1])]]);
    assert_eq!(read(with_thumbnail), Pixels::Bytes(vec![0x1f, 2]));
    // The encoder writes no fewer than 8 bits, so its entry for BitsPerSample is changed.
    let mut nibbles = tiff::<Gray8>(&[0x1f, 0], &[&[]]);
    let entry = [2, 1, 3, 0, 1, 0, 0, 0, 8];
    let at = memchr::memmem::find(&nibbles, &entry).unwrap();
    nibbles[at + 8] = 4;
    assert_eq!(read(nibbles), Pixels::Bytes(vec![17, 255]));
}

#[test]
fn planes_in_tiles_that_overhang_are_an_error_and_no_panic() {
    let mut file = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut file).unwrap();
    let mut page = encoder.image_directory().unwrap();
    let tile = page.write_data(&[7u8; 256][..]).unwrap() as u16;
    for (tag, values) in [
        (Tag::ImageWidth, &[16][..]),
        (Tag::ImageLength, &[20]),
        (Tag::BitsPerSample, &[8; 3]),
        (Tag::PhotometricInterpretation, &[2]),
        (Tag::SamplesPerPixel, &[3]),
        (Tag::PlanarConfiguration, &[2]),
        (Tag::TileWidth, &[16]),
        (Tag::TileLength, &[16]),
        (Tag::TileOffsets, &[tile; 6]),
        (Tag::TileByteCounts, &[256; 6]),
    ] {
        page.write_tag(tag, values).unwrap();
    }
    page.finish().unwrap();
    let decoded = Image::decode(&file.into_inner(), &[20, 16, 3], &DecodeOptions::DEFAULT);
    let error = decoded.err().unwrap().to_string();
    assert!(
        error.starts_with("it cannot be decoded; if it is not damaged"),
        "{error}"
    );
}

#[test]
#[ignore = "needs Python with Pillow, numpy and nibabel, as $GRADWELL_PYTHON"]
fn files_read_as_their_own_libraries_read_them() {
    let folder = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python/make_images.py");
    let python = std::env::var("GRADWELL_PYTHON").unwrap();
    let made = Command::new(python)
        .arg("-B")
        .arg(script)
        .arg(folder.path())
        .output()
        .unwrap();
    assert!(
        made.status.success(),
        "{}",
        String::from_utf8_lossy(&made.stderr)
    );
    let cases: Vec<Value> = serde_json::from_slice(&made.stdout).unwrap();
    assert!(cases.len() > 350);
    let mut faults = Vec::new();
    for case in cases {
        let name = case["file"].as_str().unwrap();
        let bytes = std::fs::read(folder.path().join(name)).unwrap();
        let shape: Vec<usize> = serde_json::from_value(case["shape"].clone()).unwrap();
        match (
            Image::decode(&bytes, &shape, &at_most(1_000_000)),
            case["error"].as_str(),
        ) {
            (Ok(image), None) => {
                let expected: Vec<f32> = serde_json::from_value(case["values"].clone()).unwrap();
                let found = transformed(&image, &shape, json!({}), None);
                let worst = found
                    .iter()
                    .zip(expected)
                    .map(|(a, b)| (a - b).abs())
                    .fold(0.0, f32::max);
                if f64::from(worst) > case["tolerance"].as_f64().unwrap() {
                    faults.push(format!("{name} as {shape:?} is off by {worst}"));
                }
                assert_eq!(
                    json!(shape_of(&bytes).unwrap()),
                    case["own_shape"],
                    "{name}"
                );
                // Whatever a damaged copy gives, it is no panic.
                for place in (0..bytes.len().min(400)).step_by(29) {
                    let mut damaged = bytes.clone();
                    damaged[place] ^= 0xa5;
                    drop(Image::decode(&damaged, &shape, &at_most(10_000)));
                    assert!(
                        Image::decode(&bytes[..place / 2], &shape, &at_most(10_000)).is_err(),
                        "{name}"
                    );
                }
            }
            (Err(error), Some(words)) if format!("{error:#}").contains(words) => {}
            (outcome, _) => faults.push(format!(
                "{name}: {:?}",
                outcome.map(drop).map_err(|error| format!("{error:#}"))
            )),
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
