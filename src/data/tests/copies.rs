//! Finding files, telling copies apart, and reading them within any budget.

use super::*;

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
        let dataset = fixture.open(&survey, budget).unwrap();
        assert_eq!(fixture.read(&survey, budget).unwrap(), fixture.rows());
        let batches = dataset
            .batches(Split::Train, &spans, &[5, 0, 3, 2, 1], 3)
            .unwrap();
        let numbers: Vec<_> = batches.iter().map(|batch| dense(batch, 0)).collect();
        assert_eq!(numbers, [&[159.0, 133.0, 40.0][..], &[39.0, 134.0]]);
        assert_fails(dataset.batches(Split::Train, &spans, &[6], 1), "beyond");
        assert_fails(dataset.batches(Split::Eval, &spans, &[0], 1), "has no");
    }
    let tight = ReadBudget {
        scratch: 100,
        ..NO_CACHE
    };
    assert_fails(fixture.open(&survey, tight), "GRADWELL_SCRATCH_MB");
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
    let rows = fixture.read(&survey, NO_CACHE).unwrap();
    assert!(dense(&rows, 0) == Vec::from_iter((0..70_100).map(|row| row as f32)));
}

#[test]
fn a_copy_that_differs_is_refused_by_name() {
    let fixture = Fixture::new(&[])
        .file("train/a", numbered(0..9))
        .file("train/b", numbered(0..9));
    let survey = fixture.survey().unwrap();
    let open = || fixture.open(&survey, PLENTY);
    fixture.write("train/b", numbered(0..9).replace("town3", "town4"));
    assert_fails(open(), "train/b differs in content");
    fixture.write("train/b", numbered(0..8));
    assert_fails(open(), "b has 89 bytes, but had 99");
    fs::remove_file(fixture.root().join("train/b")).unwrap();
    assert_fails(open(), "b, which the job started with, is missing");
}

#[test]
fn a_file_that_appears_after_the_survey_is_left_out() {
    let fixture = Fixture::new(&[])
        .paths(&["first", "second"], &[])
        .file("first/a", numbered(0..2))
        .file("second/b", numbered(2..4));
    let survey = fixture.survey().unwrap();
    for new in ["first/0", "first/b", "second/a", "third/c"] {
        fixture.write(new, "half a r");
    }
    let dataset = Dataset::open(&fixture.job, &survey, fixture.root()).unwrap();
    let rows = read_all(&dataset, &survey, Split::Train).unwrap();
    assert_eq!(dense(&rows, 0), [0.0, 1.0, 2.0, 3.0]);

    let longer = fixture.paths(&["first", "second", "third"], &[]);
    assert_fails(
        Dataset::open(&longer.job, &survey, longer.root()),
        "c was not there when the job started",
    );
}

#[test]
fn a_folder_that_is_missing_is_not_replaced_by_other_files() {
    for pattern in ["days/2031/*.csv", "days/a.csv", "/no/such/a.csv"] {
        let fixture = Fixture::new(&[])
            .paths(&[pattern], &[])
            .file("a.csv", numbered(0..9));
        assert_fails(fixture.survey(), pattern);
    }
}

#[test]
fn a_url_that_is_not_served_is_no_local_folder() {
    for set in [
        "data.train=hdfs://cluster/a.csv",
        "data.eval=dbfs:/a.csv",
        "warm_start.from=gs://bucket/model",
        "warm_start.pretrained=https://localhost/a.safetensors",
    ] {
        assert_fails(Fixture::new(&[]).job.with_sets(&[set.into()]), "is a URL");
    }
    let in_file = JOB.replace(r#": "train""#, r#": "s3a://bucket/a.csv""#);
    assert_fails(Job::from_json(&in_file), "write s3://");
    let fixture = Fixture::new(&[]).paths(&["at/12:/a"], &[]);
    assert_eq!(fixture.file("at/12:/a", numbered(0..2)).rows().rows, 2);
}

#[test]
fn a_table_that_keeps_dead_files_is_refused_however_it_is_reached() {
    const PART: &str = "t/data/day=1/a.parquet";
    let with = |log: &str, pattern: &str| {
        let fixture = Fixture::new(&[]).paths(&[pattern], &[]);
        let fixture = fixture.file(PART, "").file(log, "{}");
        list_files(&fixture.job, fixture.root())
    };
    for (log, format) in [
        ("t/_delta_log/00000000000000000000.json", "a Delta table"),
        ("t/metadata/00001-9f3c.metadata.json", "an Iceberg table"),
        ("t/metadata/v2.gz.metadata.json", "an Iceberg table"),
        ("t/.hoodie/hoodie.properties", "a Hudi table"),
    ] {
        for pattern in ["t", ".", "t/data/day=1", "t/**/*.parquet", "*/data/*"] {
            assert_fails(with(log, pattern), format);
        }
        assert_eq!(with(log, PART).unwrap().len(), 1);
    }
    assert!(with("t/metadata/notes.metadata.json", "t/data").is_ok());
}

#[test]
fn a_partition_may_start_with_an_underscore() {
    let fixture = Fixture::new(&[])
        .file("train/_day=1/a", numbered(0..2))
        .file("train/_day=1/_SUCCESS", "done")
        .file("train/_temporary/_day=1/a", numbered(0..2));
    assert_eq!(fixture.rows().rows, 2);
    assert_eq!(fixture.paths(&["train/_day=*/*"], &[]).rows().rows, 2);
}

#[test]
fn a_change_between_the_samples_is_found_when_its_block_is_read() {
    let text = numbered(0..200_000);
    let fixture = one_file(&text);
    let survey = fixture.survey().unwrap();
    fixture.write("train", text.replacen("\n7000,", "\n7001,", 1));
    let open = |hash| fixture.open(&survey, ReadBudget { hash, ..NO_CACHE });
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
            survey_of(
                &fixture.job,
                DataRoot::explicit(fixture.root().join("root")),
            )
            .unwrap()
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

#[test]
fn of_a_large_data_set_only_the_files_that_are_drawn_on_are_read() {
    let fixture = Fixture::new(&[]);
    let name = |file: u32| format!("train/{file:02}.gz");
    let part = |file: u32| gzip(numbered(file * 1_600..(file + 1) * 1_600));
    (0..64).for_each(|file| drop(fixture.write(&name(file), part(file))));
    let survey = fixture.survey().unwrap();
    fixture.write(&name(1), vec![0; part(1).len()]);
    for budget in [PLENTY, NO_CACHE] {
        let dataset = fixture.open(&survey, budget).unwrap();
        let first_row = |block| {
            let batches = dataset.batches(Split::Train, &[Span { block, rows: 0..1 }], &[0], 1);
            batches.map(|batches| dense(&batches[0], 0)[0])
        };
        assert_eq!(
            [53, 50].map(|block| first_row(block).unwrap()),
            [3_392.0, 3_200.0]
        );
        assert_fails(first_row(25), "01.gz differs in content");
    }
}

#[test]
fn a_large_file_is_encoded_in_extents_in_any_order() {
    let fixture = one_file(numbered(0..200_000));
    let survey = fixture.survey().unwrap();
    for budget in [PLENTY, NO_CACHE] {
        let dataset = fixture.open(&survey, budget).unwrap();
        for block in [2_000, 3_124, 1_023, 1_024, 0] {
            let batches = dataset.batches(Split::Train, &[Span { block, rows: 0..9 }], &[8], 1);
            assert_eq!(dense(&batches.unwrap()[0], 0), [(block * 64 + 8) as f32]);
        }
    }
}

#[test]
fn small_files_are_taken_whole_unless_a_task_would_have_few_of_some_class() {
    let is_whole = |class: fn(u32, u32) -> u32| {
        let fixture = Fixture::new(&[]);
        for file in 0..128 {
            let lines = (0..800).map(|row| format!("1,a,{}\n", class(file, row)));
            fixture.write(
                &format!("train/{file:03}"),
                format!("x,city,y\n{}", String::from_iter(lines)),
            );
        }
        fixture
            .survey()
            .unwrap()
            .plan(&fixture.job)
            .has_whole_files(0)
    };
    assert!(is_whole(|_, row| row % 10) && is_whole(|file, _| file / 64));
    assert!(!is_whole(|file, _| file / 13) && !is_whole(|file, _| file / 120));
}
