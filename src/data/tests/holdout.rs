//! `data.holdout`.

use super::*;

/// Sorted by label. `x` is the row's number, and every row has a city of its own.
fn numbered(sets: &[&str]) -> Fixture {
    let rows = (0..1000).map(|row| format!("{row},city{row},{}\n", row / 500));
    let text = String::from("x,city,y\n") + &rows.collect::<String>();
    Fixture::new(&[&["data.holdout=0.2"], sets].concat()).file("train", text)
}

fn splits(fixture: &Fixture, budget: ReadBudget) -> [Batch; 2] {
    let survey = fixture.survey().unwrap();
    let dataset = fixture.open(&survey, budget).unwrap();
    Split::ALL.map(|split| read_all(&dataset, &survey, split).unwrap())
}

/// The `x` of each held-out row, sorted.
fn held_out(fixture: &Fixture) -> Vec<f32> {
    let mut rows = dense(&splits(fixture, PLENTY)[1], 0).to_vec();
    rows.sort_by(f32::total_cmp);
    rows
}

#[test]
fn every_row_is_in_one_split_and_each_part_of_a_sorted_file_gives_its_share() {
    let [train, eval] = splits(&numbered(&[]), PLENTY);
    for class in [0.0, 1.0] {
        let rows = eval.labels.iter().filter(|&&label| label == class).count();
        assert!(
            (73..=127).contains(&rows),
            "{rows} is three deviations from 100"
        );
    }
    let mut rows = [dense(&train, 0), dense(&eval, 0)].concat();
    rows.sort_by(f32::total_cmp);
    assert!(rows.into_iter().eq((0..1000u16).map(f32::from)));
}

#[test]
fn a_row_keeps_its_side_in_other_files_orders_and_formats() {
    let expected = held_out(&numbered(&[]));
    let lines = |rows: &mut dyn Iterator<Item = u32>, line: fn(u32, u32) -> String| {
        String::from_iter(rows.map(|row| line(row, row / 500)))
    };
    let csv = lines(&mut (0..600).rev(), |x, y| {
        format!("{y};{x},00;{};city{x}\n", 599 - x)
    });
    let json = lines(&mut (600..1000), |x, y| {
        format!("{{\"city\": \"city{x}\", \"x\": {x}.0000000000001, \"y\": {y}}}\n")
    });
    let fixture = Fixture::new(&["data.holdout=0.2"])
        .file("train/a", gzip(json))
        .file("train/b", format!("y;x;index;city\n{csv}"));
    assert_eq!(held_out(&fixture), expected);
    fs::remove_file(fixture.root().join("train/a")).unwrap();
    assert!(
        held_out(&fixture)
            .iter()
            .eq(expected.iter().filter(|&&x| x < 600.0))
    );
    assert_eq!(
        held_out(&numbered(&["data.label.classes=[1.0,0]"])),
        expected
    );
    let fewer = held_out(&numbered(&["data.holdout=0.1"]));
    assert!(fewer.len() < expected.len() && fewer.iter().all(|x| expected.contains(x)));
}

#[test]
fn an_image_keeps_its_side_under_another_name_and_in_another_format() {
    let images = |name: fn(u8) -> String, ending: &str| {
        let feature = r#"features=[{"name": "photo", "type": "image", "shape": [1, 1, 1]}]"#;
        let fixture = Fixture::new(&[feature, "data.holdout=0.3"]);
        for level in 0..40 {
            let path = format!("train/{}/{}.{ending}", level % 2, name(level));
            fixture.write(&path, crate::data::images::testing::photo(&[level], ending));
        }
        held_out(&fixture)
    };
    let renumbered = images(|level| (99 - level).to_string(), "bmp");
    assert_eq!(images(|level| level.to_string(), "png"), renumbered);
}

#[test]
fn identical_rows_are_split_in_proportion_also_for_a_reader_that_seeks() {
    let rows = (0..10_000).map(|row| format!("{},a,{}\n", row % 4, row % 2));
    let text = format!("x,city,y\n{}", String::from_iter(rows));
    let fixture = Fixture::new(&["data.holdout=0.2"]).file("train", text);
    let rows = held_out(&fixture);
    let counts = Vec::from_iter(rows.chunk_by(|a, b| a == b).map(<[f32]>::len));
    assert!(
        counts.len() == 4 && counts.iter().all(|count| count.abs_diff(500) <= 4),
        "{counts:?}"
    );
    assert_eq!(splits(&fixture, NO_CACHE), splits(&fixture, PLENTY));
}

#[test]
fn the_seed_chooses_the_rows_and_the_cache_does_not() {
    let cached = splits(&numbered(&[]), PLENTY);
    assert_eq!(cached, splits(&numbered(&[]), IN_PLACE));
    assert_ne!(cached, splits(&numbered(&["seed=1"]), IN_PLACE));
}

#[test]
fn held_out_rows_feed_no_mean_and_no_vocabulary() {
    let [train, eval] = splits(&numbered(&["features.x.standardize=true"]), PLENTY);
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
