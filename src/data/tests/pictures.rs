//! Picture files, in class folders or named by a table.

use image::{GrayImage, ImageFormat};

use super::copies::NO_CACHE;
use super::*;

/// Two pixels wide: this level, and then white.
fn png(level: u8) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    GrayImage::from_raw(2, 1, vec![level, 255])
        .unwrap()
        .write_to(&mut bytes, ImageFormat::Png)
        .unwrap();
    bytes.into_inner()
}

fn pets(sets: &[&str]) -> Fixture {
    let feature = r#"features=[{"name": "photo", "type": "image", "shape": [1, 2, 1]}]"#;
    Fixture::new(&[&[feature], sets].concat())
        .file("train/cat/a.PNG", png(0))
        .file("train/cat/more/b.jpg", png(51))
        .file("train/cat/notes.txt", "stray")
        .file("train/cat/._a.PNG", "left by macOS")
        .file("train/dog/c.png", png(102))
        .file("train/README", "stray")
}

#[test]
fn class_folders_globs_and_tables_give_the_same_rows() {
    let rows = pets(&[]).rows();
    assert_eq!(dense(&rows, 0), [0.0, 1.0, 0.2, 1.0, 0.4, 1.0]);
    assert_eq!(rows.labels, [0.0, 0.0, 1.0]);
    assert_eq!(
        pets(&[])
            .file("train/cow/d.png", png(9))
            .paths(&["train/[cd][ao][tg]"], &[])
            .rows(),
        rows
    );
    let table = "y,photo\ncat,cat/a.PNG\ncat,cat\\more\\b.jpg\ndog,../train/dog/c.png\n";
    assert_eq!(
        pets(&[])
            .file("train/all.csv", table)
            .paths(&["train/all.csv"], &[])
            .rows(),
        rows
    );
    let scaled = pets(&["features.photo.mean=[1]", "features.photo.deviation=[0.5]"]).rows();
    assert_eq!(dense(&scaled, 0)[..2], [-2.0, 0.0]);
    assert_fails(
        pets(&[]).paths(&["train/dog"], &[]).survey(),
        "has no class folders",
    );
}

#[test]
fn a_broken_or_huge_file_is_named_and_counts_as_a_bad_row() {
    let broken = |sets| pets(sets).file("train/cat/b.png", &png(0)[..40]);
    assert_fails(broken(&[]).survey(), "train/cat/b.png: ");
    let fixture = broken(&["data.max_bad_rows=1"]);
    let survey = fixture.survey().unwrap();
    assert_eq!((survey.bad_rows(), fixture.rows()), (1, pets(&[]).rows()));
    let read = |labels| {
        stream(
            &fixture.job,
            &survey,
            &fixture.root().join("train"),
            labels,
            9,
        )?
        .collect::<Result<Vec<_>>>()
    };
    assert_eq!(read(true).unwrap(), [fixture.rows()]);
    assert_fails(read(false), "train/cat/b.png: ");
    assert_fails(
        pets(&["data.max_pixels=1"]).survey(),
        "raise data.max_pixels",
    );
}

#[test]
fn a_cameras_underscore_hides_no_photo_and_a_dead_link_is_a_bad_row() {
    let fixture = pets(&["data.max_bad_rows=1"]).file("train/dog/_DSC0001.JPG", png(7));
    std::os::unix::fs::symlink("gone", fixture.root().join("train/dog/link.jpg")).unwrap();
    assert_eq!(
        (fixture.rows().rows, fixture.survey().unwrap().bad_rows()),
        (4, 1)
    );
}

#[test]
fn a_changed_picture_is_refused_by_name() {
    let fixture = pets(&[]);
    let survey = fixture.survey().unwrap();
    fixture.write("train/dog/c.png", png(103));
    let dataset = Dataset::open_within(&fixture.job, &survey, fixture.root(), NO_CACHE).unwrap();
    assert_fails(
        read_all(&dataset, &survey, Split::Train),
        "dog/c.png: it has changed",
    );
    fs::rename(
        fixture.root().join("train/dog/c.png"),
        fixture.root().join("train/dog/d.png"),
    )
    .unwrap();
    assert_fails(
        Dataset::open(&fixture.job, &survey, fixture.root()),
        "train/dog differs",
    );
}

#[test]
fn augmentation_follows_the_seed_the_batch_and_the_row_in_training_only() {
    let draw = |seed: &str, number: u64| {
        let fixture = pets(&[seed, r#"features.photo.augment={"brightness": 0.5}"#]);
        assert_eq!(fixture.rows(), pets(&[]).rows());
        let dataset =
            Dataset::open(&fixture.job, &fixture.survey().unwrap(), fixture.root()).unwrap();
        let batches = dataset
            .training_batches(
                &[Span {
                    block: 1,
                    rows: 0..1,
                }],
                &[0; 4],
                2,
                |at| number + at,
            )
            .unwrap();
        Vec::from_iter(batches.iter().map(|batch| dense(batch, 0).to_vec()))
    };
    let first = draw("seed=1", 7);
    assert_eq!(first[1], draw("seed=1", 8)[0]);
    assert!(first[0] != first[1] && first[0][..2] != first[0][2..] && first != draw("seed=2", 7));
}

#[test]
fn predicting_takes_every_picture_at_any_depth_and_names_it() {
    let fixture = pets(&[]).file("train/loose.png", png(204));
    let folder = fixture.root().join("train");
    let mut rows = stream(&fixture.job, &fixture.survey().unwrap(), &folder, false, 9).unwrap();
    rows.keep(&[PATH_COLUMN.into()]).unwrap();
    assert_eq!(
        dense(&rows.next().unwrap().unwrap(), 0)[4..],
        [0.4, 1.0, 0.8, 1.0]
    );
    assert_eq!(
        rows.take_kept()[1],
        [folder.join("cat/more/b.jpg").display().to_string()]
    );
}
