use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::*;

fn rendered(picture: &Picture, shape: &[usize], augment: Value, seed: Option<u64>) -> Vec<f32> {
    let augment = serde_json::from_value(augment).unwrap();
    let mut out = vec![f32::NAN; shape.iter().product()];
    Renderer::new(shape, Some(&augment), &[], &[]).render(picture, seed, &mut out);
    out
}

/// Each position holds its own coordinates from the centre, so a rendering shows the map.
fn coordinates(sides: &[usize]) -> Picture {
    let shape = [sides, &[sides.len()]].concat();
    let value =
        |at: ndarray::IxDyn| at[at[sides.len()]] as f32 - (sides[at[sides.len()]] - 1) as f32 / 2.0;
    let values = ndarray::ArrayD::from_shape_fn(&shape[..], value)
        .into_iter()
        .collect();
    Picture {
        shape,
        values: Values::Numbers(values),
    }
}

/// The least and the greatest, over many seeds, of a measure of where the centre, the position below
/// it and the one to its right come from.
fn span(augment: Value, measure: impl Fn([f32; 2], [f32; 2], [f32; 2]) -> f32) -> [f32; 2] {
    let stored = Renderer::new(
        &[9, 9, 2],
        Some(&serde_json::from_value(augment.clone()).unwrap()),
        &[],
        &[],
    )
    .stored_shape()
    .to_vec();
    let picture = coordinates(&stored[..2]);
    (0..400).fold([f32::MAX, f32::MIN], |[low, high], seed| {
        let out = rendered(&picture, &[9, 9, 2], augment.clone(), Some(seed));
        let at = |pixel: usize| [out[2 * pixel], out[2 * pixel + 1]];
        let value = measure(at(40), at(49), at(41));
        [low.min(value), high.max(value)]
    })
}

#[test]
fn each_augmentation_covers_its_stated_range() {
    for (found, expected) in [
        (
            span(json!({"rotation": 30}), |_, _, right| {
                right[0].atan2(right[1]).to_degrees() / 30.0
            }),
            [-1.0, 1.0],
        ),
        (
            span(json!({"rotation": 30}), |_, down, right| {
                down[0] * right[1] - down[1] * right[0]
            }),
            [1.0, 1.0],
        ),
        (
            span(json!({"zoom": 0.2}), |_, down, _| 1.0 / down[0]),
            [0.8, 1.2],
        ),
        (
            span(json!({"shift": 0.2}), |centre, _, _| centre[1] / 9.0),
            [-0.2, 0.2],
        ),
        (
            span(json!({"shear": 0.3}), |_, down, _| down[1]),
            [-0.3, 0.3],
        ),
        (
            span(json!({"flip": ["horizontal"]}), |_, _, right| right[1]),
            [-1.0, 1.0],
        ),
        (
            span(json!({"flip": ["horizontal"]}), |_, down, _| down[0]),
            [1.0, 1.0],
        ),
        (
            span(json!({"crop": 0.7}), |centre, _, _| centre[0]),
            [-2.0, 2.0],
        ),
        (
            span(json!({"brightness": 0.4}), |_, down, _| down[0]),
            [0.6, 1.4],
        ),
        (
            span(json!({"contrast": 0.5}), |_, down, _| down[0]),
            [0.5, 1.5],
        ),
    ] {
        assert!(
            (0..2).all(|end| (found[end] - expected[end]).abs() < 0.03),
            "{found:?}, not {expected:?}"
        );
    }
}

#[test]
fn a_volume_turns_rigidly_and_the_same_for_the_same_seed() {
    let picture = coordinates(&[7, 7, 7]);
    let turned = |seed| {
        rendered(
            &picture,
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
        rendered(&coordinates(&[4, 4]), &[2, 2, 2], augment, None),
        [-0.5, -0.5, -0.5, 0.5, 0.5, -0.5, 0.5, 0.5]
    );
    let (shape, mut out) = ([1, 1, 3], [0.0; 3]);
    Renderer::new(&shape, None, &[0.5, 0.0, 1.0], &[0.5]).render(
        &Picture::from_pixels(&[255, 51, 0], &shape, &shape),
        None,
        &mut out,
    );
    assert_eq!(out, [1.0, 0.4, -2.0]);
}

#[test]
fn extensions_count_in_any_case() {
    assert!(
        ["a.JPG", "b.Png", "c.NII.gz", "d.npy"]
            .into_iter()
            .all(has_picture_extension)
    );
    assert!(
        !["Thumbs.db", "a.csv.gz", "png"]
            .into_iter()
            .any(has_picture_extension)
    );
}

#[test]
#[ignore = "needs Python with Pillow, numpy and nibabel, as $GRADWELL_PYTHON"]
fn files_read_as_their_own_libraries_read_them() {
    let folder = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/python/make_pictures.py");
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
    assert!(cases.len() > 80);
    let mut faults = Vec::new();
    for case in cases {
        let name = case["file"].as_str().unwrap();
        let bytes = std::fs::read(folder.path().join(name)).unwrap();
        let shape: Vec<usize> = serde_json::from_value(case["shape"].clone()).unwrap();
        match (
            Picture::decode(&bytes, &shape, 1_000_000),
            case["error"].as_str(),
        ) {
            (Ok(picture), None) => {
                let expected: Vec<f32> = serde_json::from_value(case["values"].clone()).unwrap();
                let found = rendered(&picture, &shape, json!({}), None);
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
                    drop(Picture::decode(&damaged, &shape, 10_000));
                    assert!(
                        Picture::decode(&bytes[..place / 2], &shape, 10_000).is_err(),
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
