//! IDX files.

use super::*;

const IMAGES: &str = "train/a-images-idx3-ubyte.gz";
const LABELS: &str = "train/a-labels-idx1-ubyte";

fn idx(sides: &[u32], values: &[u8]) -> Vec<u8> {
    let header = [0, 0, 8, sides.len() as u8].into_iter();
    let sides = sides.iter().flat_map(|side| side.to_be_bytes());
    header.chain(sides).chain(values.iter().copied()).collect()
}

fn two_images() -> Fixture {
    Fixture::new(&[r#"features=[{"name": "image", "type": "image"}]"#])
        .file(IMAGES, gzip(idx(&[2, 1, 2], &[0, 0, 51, 255])))
        .file(LABELS, idx(&[2], &[10, 2]))
}

#[test]
fn images_pair_with_their_labels_and_scale_to_one() {
    let fixture = two_images();
    let rows = fixture.rows();
    assert_eq!(dense(&rows, 0), [0.0, 0.0, 0.2, 1.0]);
    assert_eq!(rows.labels, [1.0, 0.0]);
    let survey = fixture.survey().unwrap();
    assert_eq!(survey.row_bytes(&fixture.job), 2 + 4);
    let kind = &survey.schema(&fixture.job).unwrap().inputs[0].kind;
    assert_eq!(
        *kind,
        InputKind::Dense {
            shape: vec![1, 2, 1]
        }
    );
}

#[test]
fn predicting_needs_only_images_of_the_right_shape() {
    let fixture = two_images();
    let batches = fixture.stream(idx(&[1, 1, 2], &[255, 0]), false).unwrap();
    assert_eq!(dense(&batches[0], 0), [1.0, 0.0]);
    assert_fails(
        fixture.stream(idx(&[1, 2, 1], &[255, 0]), false),
        "shape [2, 1, 1]",
    );
}

#[test]
fn damaged_files_name_their_cause() {
    for (name, bytes, expected) in [
        (IMAGES, idx(&[2, 1, 2], &[1, 2, 3]), "cut short"),
        (
            IMAGES,
            idx(&[2, 1, 2], &[0; 5]),
            "goes on after the 2 items",
        ),
        (
            IMAGES,
            idx(&[2, u32::MAX, u32::MAX, u32::MAX], &[]),
            "an image may have",
        ),
        (IMAGES, idx(&[2], &[0, 1]), "it holds labels"),
        (IMAGES, b"x,y\n".into(), "not an IDX file"),
        (IMAGES, vec![0, 0, 0x0d, 3], "unsigned bytes"),
        (LABELS, idx(&[3], &[0, 1, 2]), "one label for each image"),
        (
            "train/b-images",
            idx(&[1, 1, 2], &[0, 0]),
            "b-labels is missing",
        ),
    ] {
        assert_fails(two_images().file(name, bytes).survey(), expected);
    }
}

#[test]
fn changed_labels_are_noticed() {
    let fixture = two_images();
    let survey = fixture.survey().unwrap();
    fixture.write(LABELS, idx(&[2], &[2, 10]));
    assert_fails(fixture.open(&survey, PLENTY), "its labels file has changed");
}

#[test]
fn images_can_be_resized_and_scaled() {
    let mut fixture = two_images();
    let sets = [
        "features.image.resize=[2, 2]",
        "features.image.deviation=[0.5]",
    ]
    .map(String::from);
    fixture.job = fixture.job.with_sets(&sets).unwrap();
    assert_eq!(dense(&fixture.rows(), 0)[4..], [0.4, 2.0, 0.4, 2.0]);
}
