//! Parquet files.

use std::sync::Arc;

use ::parquet::data_type::Int64Type;
use ::parquet::file::metadata::{ParquetMetaDataReader, ParquetMetaDataWriter};
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;

use super::*;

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
    for budget in [NO_CACHE, IN_PLACE] {
        assert_eq!(fixture.read(&survey, budget).unwrap(), rows);
    }
}

/// As some versions of parquet-mr write it, with the dictionary where the data should start.
#[test]
fn a_dictionary_may_be_said_to_lie_at_offset_zero() {
    let mut bytes = numbered();
    let footer = ParquetMetaDataReader::new().parse_and_finish(&bytes::Bytes::from(bytes.clone()));
    let mut metadata = footer.unwrap().into_builder();
    let mut groups = metadata.take_row_groups();
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        let start = chunk.dictionary_page_offset().unwrap();
        let moved = chunk.clone().into_builder().set_data_page_offset(start);
        *chunk = moved.set_dictionary_page_offset(Some(0)).build().unwrap();
    }
    let metadata = metadata.set_row_groups(groups).build();
    ParquetMetaDataWriter::new(&mut bytes, &metadata)
        .finish()
        .unwrap();
    assert_eq!(fixture().file(FILE, bytes).rows(), fixture().rows());
}

#[test]
fn a_row_of_nulls_gets_a_prediction_and_any_column_can_be_kept() {
    let fixture = with_features(r#"[{"name": "x", "type": "numeric"}]"#).file(FILE, numbered());
    let mut rows = fixture.stream_train(false).unwrap();
    rows.keep(&["unused".into(), "day".into()]).unwrap();
    assert_eq!(rows.next().unwrap().unwrap().rows, 150);
    assert_eq!(rows.take_rows()[149].kept, ["149", "3"]);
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
        match fixture.open(&survey, PLENTY) {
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
    let folder = tempfile::tempdir().unwrap();
    let repository = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = |action: &str| {
        let python = std::env::var("GRADWELL_PYTHON").unwrap_or("python3".into());
        let mut command = std::process::Command::new(python);
        command.arg(repository.join("tests/python/check_parquet.py"));
        command.arg(action).current_dir(folder.path());
        assert!(command.status().unwrap().success());
    };
    python("write");
    let damaged = folder.path().join("damaged");
    assert_fails(Sample::take(&damaged, &Hints::default()), "checksum");
    fs::remove_file(damaged).unwrap();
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
    let json = serde_json::to_vec(&read).unwrap();
    fs::write(folder.path().join("read.json"), json).unwrap();
    python("compare");
}
