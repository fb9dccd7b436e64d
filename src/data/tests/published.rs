//! The shipped jobs on their real files, against the counts that the publishers give.

use super::*;
use crate::job::{LoadedJob, load};

fn shipped(name: &str) -> (LoadedJob, Survey, Dataset) {
    let configs = Path::new(env!("CARGO_MANIFEST_DIR")).join("configs");
    let loaded = load(&configs.join(name), &[]).unwrap();
    let survey = survey_of(&loaded.job, &loaded.data_root).unwrap();
    let dataset = Dataset::open(&loaded.job, &survey, &loaded.data_root).unwrap();
    (loaded, survey, dataset)
}

#[test]
fn the_census_is_read_as_published() {
    let (LoadedJob { job, data_root }, survey, dataset) = shipped("census.json");
    assert_eq!(survey.bad_rows(), 0);
    for (split, file, rows, rich) in [
        (Split::Train, "../data/adult.data.gz", 32_561, 7_841.0),
        (Split::Eval, "../data/adult.test.gz", 16_281, 3_846.0),
    ] {
        let batch = read_all(&dataset, &survey, split).unwrap();
        assert_eq!((batch.rows, batch.labels.iter().sum::<f32>()), (rows, rich));
        let mut streamed =
            stream(&job, &survey, &data_root.join(file), Purpose::Score, rows).unwrap();
        assert!(streamed.next().unwrap().unwrap() == batch && streamed.next().is_none());
    }
}

#[test]
#[ignore = "needs the Debian package dataset-fashion-mnist"]
fn fashion_mnist_is_read_as_published() {
    let (_, survey, dataset) = shipped("fashion_mlp.json");
    assert_eq!(survey.rows(Split::Train), 60_000);
    let batch = read_all(&dataset, &survey, Split::Eval).unwrap();
    assert_eq!(dense(&batch, 0).len(), 10_000 * 28 * 28);
    for class in 0..10 {
        let images = batch.labels.iter().filter(|&&label| label == class as f32);
        assert_eq!(images.count(), 1_000);
    }
}
