//! Image files, in class folders or named by a table.

use super::*;
use crate::data::images::testing::{animation, float_tiff, photo, png_16};

/// Two pixels wide: this level, and then white.
fn png(level: u8) -> Vec<u8> {
    photo(&[level, 255], "png")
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
    let with_cow = pets(&[]).file("train/cow/d.png", png(9));
    assert_eq!(with_cow.paths(&["train/[cd][ao][tg]"], &[]).rows(), rows);
    let table = "y,photo\ncat,cat/a.PNG\ncat,cat\\more\\b.jpg\ndog,../train/dog/c.png\n";
    let with_table = pets(&[]).file("train/all.csv", table);
    assert_eq!(with_table.paths(&["train/all.csv"], &[]).rows(), rows);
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
    let read = |labels| fixture.stream_train(labels)?.collect::<Result<Vec<_>>>();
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
fn a_changed_image_is_refused_by_name() {
    let fixture = pets(&[]);
    let survey = fixture.survey().unwrap();
    fixture.write("train/dog/c.png", png(103));
    assert_fails(fixture.read(&survey, NO_CACHE), "dog/c.png: it has changed");
    let dogs = fixture.root().join("train/dog");
    fs::rename(dogs.join("c.png"), dogs.join("d.png")).unwrap();
    assert_fails(fixture.open(&survey, PLENTY), "train/dog differs");
}

#[test]
fn augmentation_follows_the_seed_the_batch_and_the_row_in_training_only() {
    let draw = |seed: &str, number: u64| {
        let fixture = pets(&[seed, r#"features.photo.augment={"brightness": 0.5}"#]);
        assert_eq!(fixture.rows(), pets(&[]).rows());
        let dataset = fixture.open(&fixture.survey().unwrap(), PLENTY).unwrap();
        let span = Span {
            block: 1,
            rows: 0..1,
        };
        let batches = dataset.training_batches(&[span], &[0; 4], 2, |at| number + at);
        Vec::from_iter(
            batches
                .unwrap()
                .iter()
                .map(|batch| dense(batch, 0).to_vec()),
        )
    };
    let first = draw("seed=1", 7);
    assert_eq!(first[1], draw("seed=1", 8)[0]);
    assert!(first[0] != first[1] && first[0][..2] != first[0][2..] && first != draw("seed=2", 7));
}

#[test]
fn predicting_takes_every_image_at_any_depth_and_names_it() {
    let fixture = pets(&[]).file("train/loose.png", png(204));
    let folder = fixture.root().join("train");
    let mut rows = fixture.stream_train(false).unwrap();
    rows.keep(&[PATH_COLUMN.into()]).unwrap();
    assert_eq!(
        dense(&rows.next().unwrap().unwrap(), 0)[4..],
        [0.4, 1.0, 0.8, 1.0]
    );
    assert_eq!(
        rows.take_rows()[1].kept,
        [folder.join("cat/more/b.jpg").display().to_string()]
    );
}

/// What `predict` makes of one file, for a model of the fixture's.
fn predicted(fixture: &Fixture, file: Vec<u8>) -> Result<Vec<f32>> {
    let path = fixture.write("new.png", file);
    let mut rows = stream(&fixture.job, &fixture.survey()?, &path, purpose(false), 9)?;
    Ok(dense(&rows.next().unwrap()?, 0).to_vec())
}

#[test]
fn every_format_gives_the_same_row_in_a_folder_and_in_a_table() {
    for ending in ["webp", "BMP", "tif", "tiff", "gif"] {
        let name = format!("train/fox/d.{ending}");
        let fixture = pets(&[]).file(&name, photo(&[204, 255], ending));
        assert_eq!(dense(&fixture.rows(), 0)[6..], [0.8, 1.0], "{ending}");
        let table = format!("y,photo\ncat,train/cat/a.PNG\nfox,{name}\n");
        let fixture = fixture.file("all.csv", table).paths(&["all.csv"], &[]);
        assert_eq!(dense(&fixture.rows(), 0)[2..], [0.8, 1.0], "{ending}");
    }
}

#[test]
fn formats_limit_the_jobs_own_rows_and_not_its_predictions() {
    let webp = photo(&[204, 255], "webp");
    let fixture = pets(&[
        r#"features.photo.formats=["png", "jpeg"]"#,
        "data.max_bad_rows=1",
    ])
    .file("train/cat/d.webp", &webp)
    .file("train/dog/misnamed.png", &webp)
    .file("train/fox/d.webp", &webp);
    assert_eq!(fixture.rows(), pets(&[]).rows());
    assert_eq!(predicted(&fixture, webp).unwrap(), [0.8, 1.0]);
}

#[test]
fn an_animation_is_a_bad_row_unless_its_first_frame_is_asked_for() {
    let with = |sets| pets(sets).file("train/dog/d.gif", animation(&[&[51, 0], &[9, 9]]));
    assert_fails(with(&[]).survey(), "d.gif: it is an animation");
    let rows = with(&["features.photo.animations=first_frame"]).rows();
    assert_eq!(dense(&rows, 0)[6..], [0.2, 0.0]);
}

#[test]
fn a_model_of_fractions_refuses_larger_numbers() {
    let trained_on = |largest| {
        let fixture = pets(&[]).file("train/cat/a.PNG", float_tiff(&[0.0, 0.5]));
        let fixture = fixture.file("train/cat/more/b.jpg", float_tiff(&[0.0, 0.0]));
        fixture.file("train/dog/c.png", float_tiff(&[0.0, largest]))
    };
    let levels = || float_tiff(&[51.0, 255.0]);
    assert_fails(
        predicted(&trained_on(1.0), levels()),
        "had plain numbers within 0 to 1",
    );
    assert_eq!(
        predicted(&trained_on(9.0), levels()).unwrap(),
        [51.0, 255.0]
    );
}

#[test]
fn a_followed_job_takes_new_scans_on_its_own_scale_and_no_others() {
    let feature = r#"features=[{"name": "photo", "type": "image", "shape": [1, 2, 1]}]"#;
    let fixture = Fixture::new(&[feature, "data.follow=true"])
        .file("train/a.csv", "y,photo\ncat,../a.tif\ndog,../a.tif\n")
        .file("a.tif", float_tiff(&[0.0, 0.5]));
    let (job, survey) = (&fixture.job, fixture.survey().unwrap());
    let root = DataRoot::from(fixture.root());
    let arrive = |largest| {
        fixture.write("b.tif", float_tiff(&[0.0, largest]));
        let path = fixture.write("train/b.csv", "y,photo\ncat,../b.tif\n");
        let file = crate::distributed::protocol::ListedFile {
            name: "b.csv".into(),
            size: fs::metadata(path).unwrap().len(),
            ..Default::default()
        };
        survey.survey_new_file(job, &root, &file)
    };
    assert_fails(arrive(255.0), "another scale");
    let first = Dataset::open_for_eval(job, &survey, root.clone()).unwrap();
    let new = first
        .of_new_file(job, &survey, &root, arrive(0.9).unwrap())
        .unwrap();
    let spans = [crate::distributed::plan::Span {
        block: 0,
        rows: 0..1,
    }];
    let batches = new.batches(Split::Train, &spans, &[0], 1).unwrap();
    assert_eq!(dense(&batches[0], 0), [0.0, 0.9]);
}

#[test]
fn depths_mix_only_where_they_share_a_scale() {
    let fifth = png_16(&[13107, 65535]);
    for file in [fifth, png_16(&[257, 514]), float_tiff(&[0.2, 1.0])] {
        let rows = pets(&[]).file("train/dog/d.png", &file).rows();
        assert_eq!(dense(&rows, 0)[6..], predicted(&pets(&[]), file).unwrap());
    }
    for (file, has, first) in [
        (png_16(&[0, 4095]), "a narrow range", 0.0),
        (png_16(&[30000, 30100]), "a narrow range", 30000.0 / 65535.0),
        (float_tiff(&[51.0, 255.0]), "plain numbers", 51.0),
    ] {
        let with = |sets| pets(sets).file("train/dog/d.png", &file);
        assert_fails(with(&[]).survey(), &format!("d.png of dog has {has}"));
        let rows = with(&["features.photo.bit_depth=16"]).rows();
        assert_eq!(dense(&rows, 0)[6], first);
        assert_fails(
            predicted(&pets(&[]), file),
            &format!("new.png: it has {has}"),
        );
    }
}

#[test]
fn a_model_of_a_sensors_counts_refuses_a_copy_in_8_bits() {
    let feature = r#"features=[{"name": "photo", "type": "image", "shape": [1, 2, 1]}]"#;
    let fixture = Fixture::new(&[feature])
        .file("train/cold/a.png", png_16(&[7700, 7701]))
        .file("train/warm/a.png", png_16(&[7702, 65535]));
    let levels = [7700.0, 7701.0, 7702.0, 65535.0];
    assert_eq!(
        dense(&fixture.rows(), 0),
        levels.map(|level| level / 65535.0)
    );
    assert_fails(predicted(&fixture, png(30)), "it has a depth of 8 bits");
}
