//! `data.holdout`.

use super::*;
use crate::data::dataset::Budget;

/// Sorted by label. `x` is the row's number, and every row has a city of its own.
fn numbered(sets: &[&str]) -> Fixture {
    let rows = (0..1000).map(|row| format!("{row},city{row},{}\n", row / 500));
    let text = String::from("x,city,y\n") + &rows.collect::<String>();
    Fixture::new(&[&["data.holdout=0.2"], sets].concat()).file("train", text)
}

fn splits(fixture: &Fixture, cache: u64) -> [Batch; 2] {
    let survey = fixture.survey().unwrap();
    let budget = Budget {
        cache,
        scratch: 0,
        hash: 0,
    };
    let dataset = Dataset::open_within(&fixture.job, &survey, fixture.root(), budget).unwrap();
    Split::ALL.map(|split| read_all(&dataset, &survey, split).unwrap())
}

#[test]
fn every_row_is_in_one_split_and_a_sorted_file_is_cut_evenly() {
    let [train, eval] = splits(&numbered(&[]), u64::MAX);
    assert_eq!((train.rows, eval.rows), (800, 200));
    assert_eq!(eval.labels.iter().sum::<f32>(), 100.0);
    let mut rows = [dense(&train, 0), dense(&eval, 0)].concat();
    rows.sort_by(f32::total_cmp);
    assert!(rows.iter().enumerate().all(|(row, &x)| x == row as f32));
}

#[test]
fn the_seed_chooses_the_rows_and_the_cache_does_not() {
    let cached = splits(&numbered(&[]), u64::MAX);
    assert_eq!(cached, splits(&numbered(&[]), 0));
    assert_ne!(cached, splits(&numbered(&["seed=1"]), 0));
}

#[test]
fn held_out_rows_feed_no_mean_and_no_vocabulary() {
    let [train, eval] = splits(&numbered(&["features.x.standardize=true"]), u64::MAX);
    assert!(dense(&train, 0).iter().sum::<f32>().abs() < 1e-3);
    assert!(ids(&eval, 1).iter().all(|&id| id == Some(0)));
}

#[test]
fn evaluation_files_are_read_without_the_training_files() {
    let text = "x,city,y\n1,a,0\n2,b,1\n";
    let fixture = Fixture::new(&[]).paths(&["train"], &["eval"]);
    let fixture = fixture.file("train", text).file("eval", text);
    let survey = fixture.survey().unwrap();
    fs::remove_file(fixture.root().join("train")).unwrap();
    let dataset = Dataset::open_for_eval(&fixture.job, &survey, fixture.root()).unwrap();
    assert_eq!(read_all(&dataset, &survey, Split::Eval).unwrap().rows, 2);
}
