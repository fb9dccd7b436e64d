//! Parquet files.

use std::sync::Arc;

use ::parquet::data_type::Int64Type;
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;

use super::copies::NO_CACHE;
use super::*;
use crate::data::dataset::Budget;

/// Three row groups of 50, in which `x`, `unused` and `y` are the row's number. An odd row has no `x`.
fn numbered() -> Vec<u8> {
    let schema = parse_message_type(
        "message m { optional int64 x; required int64 unused; required int64 y; }",
    );
    let mut file =
        SerializedFileWriter::new(Vec::new(), Arc::new(schema.unwrap()), Arc::default()).unwrap();
    for start in [0, 50, 100] {
        let (mut group, all) = (
            file.next_row_group().unwrap(),
            Vec::from_iter(start..start + 50),
        );
        let (even, levels) = (
            Vec::from_iter(all.iter().copied().step_by(2)),
            [1, 0].repeat(25),
        );
        for (values, levels) in [(&even, Some(&levels[..])), (&all, None), (&all, None)] {
            let mut column = group.next_column().unwrap().unwrap();
            column
                .typed::<Int64Type>()
                .write_batch(values, levels, None)
                .unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}

const FILE: &str = "train/day=3/city=New%20York/part-0";

fn fixture() -> Fixture {
    Fixture::new(&[
        "data.label.type=number",
        r#"features.city.values=["New York"]"#,
    ])
    .file(FILE, numbered())
}

#[test]
fn the_cache_the_scratch_and_the_row_groups_give_the_same_rows() {
    let fixture = fixture();
    let (rows, survey) = (fixture.rows(), fixture.survey().unwrap());
    assert!(rows.labels.iter().copied().eq((0..150u8).map(f32::from)));
    assert_eq!(dense(&rows, 0)[98..102], [98.0, 0.0, 100.0, 0.0]);
    assert_eq!(ids(&rows, 1), [Some(1); 150]);
    for budget in [
        NO_CACHE,
        Budget {
            scratch: 0,
            ..NO_CACHE
        },
    ] {
        let dataset = Dataset::open_within(&fixture.job, &survey, fixture.root(), budget).unwrap();
        assert_eq!(read_all(&dataset, &survey, Split::Train).unwrap(), rows);
    }
}

#[test]
fn a_row_of_nulls_gets_a_prediction_and_any_column_can_be_kept() {
    let fixture = with_features(r#"[{"name": "x", "type": "numeric"}]"#).file(FILE, numbered());
    let mut rows = stream(
        &fixture.job,
        &fixture.survey().unwrap(),
        &fixture.root().join("train"),
        false,
        200,
    )
    .unwrap();
    rows.keep(&["unused".into(), "day".into()]).unwrap();
    assert_eq!(rows.next().unwrap().unwrap().rows, 150);
    assert_eq!(rows.take_kept()[149], ["149", "3"]);
}

#[test]
fn damage_is_an_error_that_names_the_file_unless_it_is_in_an_unused_column() {
    let (fixture, bytes) = (fixture(), numbered());
    let (survey, rows) = (fixture.survey().unwrap(), fixture.rows());
    let mut unnoticed = 0;
    for at in (4..bytes.len()).step_by(7) {
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x81;
        fixture.write(FILE, damaged);
        match Dataset::open(&fixture.job, &survey, fixture.root()) {
            Ok(dataset) => {
                assert_eq!(read_all(&dataset, &survey, Split::Train).unwrap(), rows);
                unnoticed += 1;
            }
            failed => assert_fails(failed, "part-0"),
        }
    }
    assert!(unnoticed * 7 > 150 * 8);
    fixture.write(FILE, &bytes[..bytes.len() / 2]);
    assert_fails(fixture.survey(), "a Parquet file that is cut short");
}

#[test]
#[ignore = "needs pyarrow and ../shared/data"]
fn cells_are_what_pyarrow_reads() {
    let (folder, repository) = (
        tempfile::tempdir().unwrap(),
        Path::new(env!("CARGO_MANIFEST_DIR")),
    );
    let python = |arguments: &[&Path]| {
        let mut command = std::process::Command::new(
            std::env::var("GRADWELL_PYTHON").unwrap_or("python3".into()),
        );
        let script = repository.join("tests/python/check_parquet.py");
        assert!(
            command
                .arg(script)
                .args(arguments)
                .current_dir(folder.path())
                .status()
                .unwrap()
                .success()
        );
    };
    python(&[Path::new("write")]);
    let mut read = serde_json::Map::new();
    let places = [
        folder.path().to_owned(),
        repository.join("../shared/data/parquet"),
    ];
    for entry in places.iter().flat_map(|place| fs::read_dir(place).unwrap()) {
        let path = entry.unwrap().path();
        if !path.to_string_lossy().ends_with(".csv") {
            let sample = Sample::take(&path, &Hints::default()).unwrap();
            let rows = Vec::from_iter(sample.rows.iter().map(|row| &row.cells));
            read.insert(
                path.display().to_string(),
                serde_json::json!({"names": sample.names, "rows": rows}),
            );
        }
    }
    assert!(read.len() > 16);
    fs::write(
        folder.path().join("read.json"),
        serde_json::to_vec(&read).unwrap(),
    )
    .unwrap();
    python(&[Path::new("compare")]);
}
