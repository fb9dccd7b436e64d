use tempfile::TempDir;

use super::*;
use crate::data::images::testing::{animation, float_tiff, photo, png_16};
use crate::data::{Survey, list_files, survey_file};
use crate::init::{Corrections, infer_job};
use crate::job::Job;

fn folder(files: &[(&str, Vec<u8>)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    folder
}

/// Also proves that training can read the images with the job.
fn init(files: &[(&str, Vec<u8>)]) -> Result<Value> {
    let folder = folder(files);
    let printed = infer_job(folder.path(), None, None, &Corrections::default())?;
    let (job, root) = (Job::from_value(printed.clone()).unwrap(), folder.path());
    let files = list_files(&job, root).unwrap();
    let parts = files
        .iter()
        .map(|file| survey_file(&job, root, file).unwrap());
    Survey::merge(&job, parts.collect()).unwrap();
    Ok(printed)
}

#[track_caller]
fn assert_refused(files: &[(&str, Vec<u8>)], words: &str) {
    let message = format!("{:#}", init(files).unwrap_err());
    assert!(message.contains(words), "{message}");
}

fn png() -> Vec<u8> {
    photo(&[10, 200], "png")
}

#[test]
fn a_narrow_range_is_spread_out_and_keeps_its_brightness() {
    let counts = [png_16(&[7700, 7700]), png_16(&[7780, 7780])];
    let numbers = [float_tiff(&[7700.0; 2]), float_tiff(&[7780.0; 2])];
    for ([cold, warm], white) in [(counts, 65535.0), (numbers, 1.0)] {
        let job = init(&[("cold/a.png", cold), ("warm/a.png", warm)]).unwrap();
        let feature = &job["features"][0];
        let level = |key: &str| feature[key][0].as_f64().unwrap() * white;
        assert!((level("mean") - 7740.0).abs() < 0.5 && (level("deviation") - 40.0).abs() < 0.5);
        assert!(feature["augment"]["brightness"].is_null());
    }
}

#[test]
fn what_training_would_refuse_or_lose_is_refused_at_once() {
    let with = |name, file| [("a/1.png", png()), ("b/1.png", png()), (name, file)];
    assert_refused(&with("b/2.png", png_16(&[7700, 7780])), "not on one scale");
    let gif = animation(&[&[1, 2], &[3, 4]]);
    assert_refused(
        &with("c/1.gif", gif.clone()),
        r#"no image of the class "c""#,
    );
    assert_eq!(
        init(&with("b/2.gif", gif)).unwrap()["data"]["max_bad_rows"],
        1
    );
}

#[test]
fn a_folder_beside_train_is_evaluated_only_if_it_has_the_classes() {
    let data = |more: &[(&str, Vec<u8>)]| {
        let train = [("train/a/1.png", png()), ("train/b/1.png", png())];
        init(&[&train[..], more].concat()).unwrap()["data"].take()
    };
    assert!(data(&[("test/1.png", png())])["eval"].is_null());
    assert!(data(&[("test/unknown/1.png", png())])["eval"].is_null());
    let data = data(&[("val/a/1.png", png()), ("val/a/2.bmp", "broken".into())]);
    assert!(data["eval"].as_str().unwrap().ends_with("val"));
    assert_eq!(data["max_bad_rows"], 1);
}
