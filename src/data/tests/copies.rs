//! Finding files, telling copies apart, and reading them within any budget.

use super::*;
use crate::data::dataset::Budget;

pub const PLENTY: Budget = Budget {
    cache: 1 << 30,
    scratch: 1 << 30,
    hash: 1 << 30,
};
pub const NO_CACHE: Budget = Budget { cache: 0, ..PLENTY };

/// `x` is the row's number.
fn numbered(rows: std::ops::Range<u32>) -> String {
    let lines = rows.map(|row| format!("{row},town{},{}\n", row % 7, row % 2));
    format!("x,city,y\n{}", lines.collect::<String>())
}

#[test]
fn cache_scratch_and_files_give_the_same_rows() {
    let untidy = numbered(0..100)
        .replace("\n40,", "\nbad\n\n40,")
        .replace('\n', "\r\n");
    let fixture = Fixture::new(&["data.max_bad_rows=1"])
        .file("train/a", format!("\u{feff}{untidy}"))
        .file("train/b", "")
        .file("train/c", gzip(numbered(100..150)))
        .file("train/d", gzip(numbered(150..160)));
    let survey = fixture.survey().unwrap();
    assert_eq!(survey.blocks(Split::Train), [32, 32, 32, 4, 32, 18, 10]);
    assert_eq!(survey.describe_block(Split::Train, 5), "c, rows 33 to 50");
    let spans = [(5, 1..3), (1, 7..10), (6, 9..10)].map(|(block, rows)| Span { block, rows });
    for budget in [PLENTY, NO_CACHE] {
        let dataset = Dataset::open_within(&fixture.job, &survey, fixture.root(), budget).unwrap();
        assert_eq!(
            read_all(&dataset, &survey, Split::Train).unwrap(),
            fixture.rows()
        );
        let batches = dataset
            .batches(Split::Train, &spans, &[5, 0, 3, 2, 1], 3)
            .unwrap();
        let numbers: Vec<_> = batches.iter().map(|batch| dense(batch, 0)).collect();
        assert_eq!(numbers, [&[159.0, 133.0, 40.0][..], &[39.0, 134.0]]);
        assert_fails(dataset.batches(Split::Train, &spans, &[6], 1), "beyond");
        assert_fails(dataset.batches(Split::Eval, &spans, &[0], 1), "has no");
    }
    let tight = Budget {
        scratch: 100,
        ..NO_CACHE
    };
    assert_fails(
        Dataset::open_within(&fixture.job, &survey, fixture.root(), tight),
        "GRADWELL_SCRATCH_MB",
    );
}

#[test]
fn blocks_grow_with_the_data_and_still_find_their_rows() {
    let fixture = Fixture::new(&[])
        .file("train/a", numbered(0..70_001))
        .file("train/b", numbered(70_001..70_100));
    let survey = fixture.survey().unwrap();
    let stored = serde_json::to_string(&survey).unwrap();
    assert_eq!(serde_json::from_str::<Survey>(&stored).unwrap(), survey);
    assert_eq!(survey.blocks(Split::Train)[1092..], [64, 49, 64, 35]);
    let dataset = Dataset::open_within(&fixture.job, &survey, fixture.root(), NO_CACHE).unwrap();
    let rows = read_all(&dataset, &survey, Split::Train).unwrap();
    assert!(
        dense(&rows, 0)
            .iter()
            .copied()
            .eq((0..70_100).map(|row| row as f32))
    );
}

#[test]
fn a_copy_that_differs_is_refused_by_name() {
    let fixture = Fixture::new(&[])
        .file("train/a", numbered(0..9))
        .file("train/b", numbered(0..9));
    let survey = fixture.survey().unwrap();
    let open = || Dataset::open(&fixture.job, &survey, fixture.root());
    fixture.write("train/b", numbered(0..9).replace("town3", "town4"));
    assert_fails(open(), "train/b differs in content");
    fixture.write("train/b", numbered(0..8));
    assert_fails(open(), "b has 89 bytes, but had 99");
    fs::remove_file(fixture.root().join("train/b")).unwrap();
    assert_fails(open(), "b, which the job started with, is missing");
    fixture.write("train/b", numbered(0..9));
    fixture.write("train/ab", numbered(0..9));
    assert_fails(open(), "ab was not there");
}

#[test]
fn a_change_between_the_samples_is_found_when_its_block_is_read() {
    let text = numbered(0..200_000);
    let fixture = Fixture::new(&[]).file("train", &text);
    let survey = fixture.survey().unwrap();
    fixture.write("train", text.replacen("\n7000,", "\n7001,", 1));
    let open = |hash| {
        Dataset::open_within(
            &fixture.job,
            &survey,
            fixture.root(),
            Budget { hash, ..NO_CACHE },
        )
    };
    assert_fails(open(u64::MAX), "differs in content");
    assert_fails(
        read_all(&open(0).unwrap(), &survey, Split::Train),
        "in rows 6977 to 7040",
    );
}

#[test]
fn a_root_may_mirror_the_tree_or_hold_just_the_files() {
    for pattern in [
        "../data/set/a.csv",
        "/no/such/data/set/a.csv",
        "../data/set/*.csv",
    ] {
        let surveys = ["root/data/set/a.csv", "root/set/a.csv", "root/a.csv"].map(|copy| {
            let fixture = Fixture::new(&[])
                .paths(&[pattern], &[])
                .file(copy, numbered(0..9));
            survey_of(&fixture.job, &fixture.root().join("root")).unwrap()
        });
        assert!(surveys.iter().all(|survey| *survey == surveys[0]));
    }
}

#[test]
fn a_list_keeps_its_order_and_folder_names_are_not_globs() {
    let fixture = Fixture::new(&[])
        .paths(&["z[1]/*.csv", "a/part.csv"], &[])
        .file("z[1]/part.csv", numbered(0..2))
        .file("a/part.csv", numbered(2..3));
    assert_eq!(dense(&fixture.rows(), 0), [0.0, 1.0, 2.0]);
}

#[test]
fn paths_that_find_nothing_or_too_much_are_refused() {
    for (paths, expected) in [
        (&["b.csv"][..], "b.csv does not exist"),
        (&["*.tsv"], "no file matches"),
        (&["[a"], "not a valid glob"),
        (&["empty"], "has no data files"),
        (&["a.csv", "*.csv"], "twice"),
    ] {
        let fixture = Fixture::new(&[])
            .file("a.csv", numbered(0..2))
            .file("empty/_SUCCESS", "");
        assert_fails(fixture.paths(paths, &[]).survey(), expected);
    }
}
