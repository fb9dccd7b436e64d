//! A value has one meaning, whichever format holds it.

use chrono::{DateTime, FixedOffset, NaiveDate};
use proptest::prelude::*;

use super::typed_files::{Cell, Table, csv, edited_xlsx, jsonl, parquet, xlsx};
use super::*;
use crate::data::format::text_key;

const WRITERS: [fn(&Table) -> Vec<u8>; 4] = [csv, jsonl, parquet, xlsx];
const EVERY_READING: &str = r#"features=[
    {"name": "numbers", "type": "numeric", "columns": ["double", "single", "id"]},
    {"name": "band", "type": "bucketized", "column": "single", "boundaries": [0.1, 0.7]},
    {"name": "id", "type": "identity"},
    {"name": "id_hash", "type": "hashed", "column": "id"},
    {"name": "id_word", "type": "vocabulary", "column": "id"},
    {"name": "long", "type": "hashed"},
    {"name": "flag", "type": "hashed"},
    {"name": "word", "type": "vocabulary"},
    {"name": "word_hash", "type": "hashed", "column": "word"},
    {"name": "bytes", "type": "hashed"},
    {"name": "day", "type": "numeric", "date": "%d/%m/%Y"},
    {"name": "day_hash", "type": "hashed", "column": "day"},
    {"name": "at", "type": "identity", "date": "%Y-%m-%d", "part": "hour"},
    {"name": "at_hash", "type": "hashed", "column": "at"}]"#;
const ROWS: usize = 12;

fn column(cell: impl Strategy<Value = Cell>) -> impl Strategy<Value = Vec<Cell>> {
    let or_null = (cell, 0..6).prop_map(|(cell, gap)| if gap == 0 { Cell::Null } else { cell });
    prop::collection::vec(or_null, ROWS)
}

fn tables() -> impl Strategy<Value = Vec<(&'static str, Vec<Cell>)>> {
    let odd_doubles = prop::sample::select(vec![f64::INFINITY, f64::NAN, -0.0, -999.0, 1e-30]);
    let instant = |(seconds, quarters): (i64, i32)| {
        let zone = FixedOffset::east_opt(900 * quarters).unwrap();
        Cell::Instant(
            DateTime::from_timestamp(seconds, 0)
                .unwrap()
                .with_timezone(&zone),
        )
    };
    let columns = (
        column(prop_oneof![-1e9..1e9, odd_doubles].prop_map(Cell::Double)),
        column(prop_oneof![-9f32..9.0, Just(0.1), Just(0.7)].prop_map(Cell::Single)),
        column(prop_oneof![-3i64..20, Just(-999), 0..1i64 << 49].prop_map(Cell::Int)),
        column((1i128 << 64..1 << 100).prop_map(Cell::Long)),
        column(any::<bool>().prop_map(Cell::Bool)),
        column(" ?(NA|null|7|7\\.0|007|TRUE|é|e\u{301}|a, b) ?".prop_map(Cell::Text)),
        column("[a-f0-9]{1,6}".prop_map(|text| Cell::Bytes(text.into()))),
        column((-9000..40_000).prop_map(|day| Cell::Day(NaiveDate::from_epoch_days(day).unwrap()))),
        column((-(1i64 << 30)..1 << 31, -48..56).prop_map(instant)),
    );
    columns.prop_map(|(double, single, id, long, flag, word, bytes, day, at)| {
        let labels = (0..ROWS).map(|row| Cell::Bool(row % 2 == 0)).collect();
        let names = [
            "double", "single", "id", "long", "flag", "word", "bytes", "day", "at", "y",
        ];
        let columns = [double, single, id, long, flag, word, bytes, day, at, labels];
        names.into_iter().zip(columns).collect()
    })
}

/// As pandas does to a column with a gap.
fn with_float_ids(table: &Table) -> Vec<(&'static str, Vec<Cell>)> {
    let float = |cell: &Cell| match cell {
        Cell::Int(id) => Cell::Double(*id as f64),
        other => other.clone(),
    };
    let column = |(name, cells): &(_, Vec<Cell>)| (*name, cells.iter().map(float).collect());
    table.iter().map(column).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: prop::test_runner::RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_table_gives_the_same_batches_in_any_mixture_of_formats(table in tables()) {
        let sets = [EVERY_READING, r#"data.missing=["-999"]"#, "data.timezone=Europe/Oslo"];
        let both = |first: &[u8], second: &[u8]| {
            Fixture::new(&sets).file("train/a", first).file("train/b", second)
        };
        let plain = both(&csv(&table), &csv(&table));
        let (trained, asked) = (plain.rows(), plain.stream(csv(&table), true).unwrap());
        let files = [WRITERS.map(|write| write(&table)), WRITERS.map(|write| write(&with_float_ids(&table)))];
        let files = files.as_flattened();
        for (at, file) in files.iter().enumerate() {
            let mixed = both(file, &files[(at + 3) % files.len()]);
            prop_assert_eq!(&mixed.rows(), &trained, "file {}", at);
            let other = &files[(at + 6) % files.len()];
            prop_assert_eq!(&mixed.stream(other, true).unwrap(), &asked, "file {}", at);
        }
    }
}

/// The column `v` with a label.
fn labelled(cells: impl IntoIterator<Item = Cell>) -> [(&'static str, Vec<Cell>); 2] {
    let cells = Vec::from_iter(cells);
    [("y", vec![Cell::Int(1); cells.len()]), ("v", cells)]
}

fn reading(keys: &str, sets: &[&str]) -> Fixture {
    let feature = format!(r#"features=[{{"name": "v", {keys}}}]"#);
    Fixture::new(&[&[&feature, "data.label.type=number"], sets].concat())
}

const RAW: &str = r#""type": "numeric", "standardize": false"#;
const HASHED: &str = r#""type": "hashed""#;

#[test]
fn a_decimal_comma_leaves_typed_numbers_alone() {
    for rules in ["data.values=typed", "data.values=text"] {
        for write in &WRITERS[1..] {
            let file = write(&labelled([Cell::Double(1.125)]));
            let fixture = reading(RAW, &[r#"data.decimal=",""#, rules]).file("train", file);
            assert_eq!(dense(&fixture.rows(), 0), [1.125]);
        }
    }
}

#[test]
fn bytes_are_neither_trimmed_nor_decoded() {
    let bytes: [&[u8]; 7] = [
        b"a",
        b" a",
        b"a\n",
        b"\xe9",
        b"\xe8",
        "é".as_bytes(),
        b"a\x1fb",
    ];
    let file = parquet(&labelled(bytes.map(|bytes| Cell::Bytes(bytes.into()))));
    for kind in [HASHED, r#""type": "vocabulary""#] {
        let mut ids = ids(&reading(kind, &[]).file("train", &file).rows(), 0);
        ids.sort();
        ids.dedup();
        assert_eq!(ids.iter().flatten().filter(|&&id| id > 0).count(), 7);
    }
}

#[test]
fn an_id_that_a_float_has_rounded_is_named_as_such() {
    let table = labelled([Cell::Double(1_234_567_890_123_456_789.0)]);
    for write in WRITERS {
        for kind in [HASHED, r#""type": "identity""#, r#""type": "vocabulary""#] {
            let survey = reading(kind, &[]).file("train", write(&table)).survey();
            assert_fails(survey, "is an id that a float has rounded");
        }
    }
}

#[test]
fn an_hour_is_taken_in_the_jobs_zone_unless_the_time_has_none() {
    let times = "2024-07-01T16:00:00Z\n2024-07-01 12:00-04\n2024-07-02 01:00 GMT+0900 (JST)\n\
        2024-07-01 18:00 Europe/Oslo\n2024-01-01 17:00 UTC\n2024-01-01 12:00\n";
    let file = format!(
        "y,v\n{}",
        times
            .lines()
            .map(|time| format!("1,{time}\n"))
            .collect::<String>()
    );
    let hour = r#""type": "identity", "date": "%Y-%m-%d", "part": "hour""#;
    let hours = |set| ids(&reading(hour, &[set]).file("train", &file).rows(), 0);
    assert_eq!(hours("data.timezone=America/New_York"), [Some(12); 6]);
    assert_eq!(
        hours("data.timezone=null"),
        [16, 16, 16, 16, 17, 12].map(Some)
    );
    assert_eq!(hours("data.values=text"), [16, 12, 1, 18, 17, 12].map(Some));
    let unknown = reading(hour, &[])
        .job
        .with_sets(&["data.timezone=Mars".into()]);
    assert_fails(unknown, "is no time zone");
}

#[test]
fn a_date_in_another_form_is_taken_unless_day_and_month_could_swap() {
    let day = |format: &str, text: &str| {
        let fixture = reading(&format!(r#"{RAW}, "date": "{format}""#), &[]);
        let batches = fixture
            .file("train", "v,y\n,1\n")
            .stream(format!("v,z\n{text},\n"), false);
        batches.map(|batches| dense(&batches[0], 0)[0])
    };
    for text in [
        "1970-01-25",
        "25/01/1970",
        "01/25/1970",
        "25.1.1970",
        "25 Jan 1970",
    ] {
        assert_eq!(day("%Y/%m/%d", text).unwrap(), 24.0, "{text}");
    }
    assert_fails(day("%Y-%m-%d", "01/02/1970"), "in only one way");
    assert_fails(day("%d/%m/%Y", "01/25/1970"), "of the form %d/%m/%Y");
}

#[test]
fn missing_values_belong_to_a_column() {
    let text = "x,city,y\nNA,NA,NA\nred,red,red\n-inf,,EU\n2,n/a,EU\n";
    let sets = [
        r#"data.missing_in={"x": ["red"], "city": ["n/a"]}"#,
        "features.city.type=hashed",
    ];
    let fixture = Fixture::new(&sets).file("train", text);
    let (rows, key) = (fixture.rows(), |text: &str| Some(text_key(text.as_bytes())));
    assert_eq!(dense(&rows, 0), [0.0, 0.0, 0.0, 2.0]);
    assert_eq!(ids(&rows, 1), [key("NA"), key("red"), None, None]);
    assert_eq!(rows.labels, [1.0, 2.0, 0.0, 0.0]);

    assert_fails(
        one_file("x,city,y\n1,a,0\n1,a,1\n1,a,NA\n").survey(),
        "\"NA\" stands among numbers",
    );
    let typo = fixture
        .job
        .with_sets(&[r#"data.missing_in={"cty": []}"#.into()]);
    assert_fails(typo, "did you mean \"city\"");
}

#[test]
fn a_class_is_known_by_its_key_and_named_as_first_written() {
    let fixture = one_file("x,city,y\n1,a,True\n1,a,false\n1,a,TRUE\n");
    let classes = LabelSchema::Classes(vec!["false".into(), "True".into()]);
    assert_eq!(fixture.schema().label, Some(classes));
    assert_eq!(fixture.rows().labels, [1.0, 0.0, 1.0]);
    let twice = Fixture::new(&[r#"features.city.values=["7", "7.0"]"#])
        .file("train", "x,city,y\n1,7,a\n1,7,b\n");
    assert_fails(twice.survey(), "which are one value");
}

#[test]
fn a_column_that_only_rounding_moves_is_not_blown_up() {
    let scaled = |low: &str, high: &str, asked: &str| {
        let fixture =
            reading(r#""type": "numeric""#, &[]).file("train", format!("v,y\n{low},1\n{high},1\n"));
        dense(
            &fixture.stream(format!("v\n{asked}\n"), false).unwrap()[0],
            0,
        )[0]
    };
    assert!((scaled("0.9999999999999999", "1", "0.5") + 0.5).abs() < 1e-6);
    assert!((scaled("99.99999", "100", "99") + 1.0).abs() < 1e-4);
    assert_eq!(scaled("1e-20", "3e-20", "4e-20"), 2.0);
    assert_eq!(scaled("1700000000", "1700000002", "1700000003"), 2.0);
}

#[test]
fn a_single_reaches_its_boundary_however_it_was_widened() {
    let cells = [0.7, 0.7f32.into(), 0.699_999_99, 0.1, 0.1f32.into()].map(Cell::Double);
    let fixture = reading(r#""type": "bucketized", "boundaries": [0.1, 0.7]"#, &[]);
    let rows = fixture.file("train", parquet(&labelled(cells))).rows();
    assert_eq!(ids(&rows, 0), [2, 2, 1, 1, 1].map(Some));
}

#[test]
fn a_listed_date_or_number_is_missing_however_it_is_stored() {
    let day = |year| Cell::Day(chrono::NaiveDate::from_ymd_opt(year, 12, 31).unwrap());
    let dates = format!(r#"{RAW}, "date": "%Y-%m-%d""#);
    for write in WRITERS {
        let file = write(&labelled([day(9999), day(1970)]));
        let fixture = reading(&dates, &[r#"data.missing=["9999-12-31"]"#]).file("train", file);
        assert_eq!(dense(&fixture.rows(), 0), [0.0, 364.0]);
    }
    let sets = [r#"data.missing=["0", "-1"]"#, "data.timezone=Asia/Tokyo"];
    let counts = format!(r#"{RAW}, "date": "%s%3f", "default": 7"#);
    for write in WRITERS {
        let file = write(&labelled([0.0, -1.0, 864e5 * 200.625].map(Cell::Double)));
        let fixture = reading(&counts, &sets).file("train", file);
        assert_eq!(dense(&fixture.rows(), 0), [7.0, 7.0, 201.0]);
    }
    let sets = [r#"data.missing=["-99,9"]"#, r#"data.decimal=",""#];
    let fixture = reading(RAW, &sets).file("train", parquet(&labelled([Cell::Single(-99.9)])));
    assert_eq!(dense(&fixture.rows(), 0), [0.0]);
}

#[test]
fn a_row_without_any_value_is_skipped_in_training_and_keeps_its_place_in_predict() {
    let cells = vec![Cell::Int(1), Cell::Null, Cell::Null, Cell::Int(3)];
    for write in WRITERS {
        let file = write(&[("y", cells.clone()), ("v", cells.clone())]);
        let fixture = reading(RAW, &[]).file("train", &file);
        assert_eq!(dense(&fixture.rows(), 0), [1.0, 3.0]);
        let new = fixture.stream(file, false).unwrap();
        assert_eq!(dense(&new[0], 0), [1.0, 0.0, 0.0, 3.0]);
    }
}

#[test]
fn another_spelling_of_a_key_stands_in_only_where_a_row_lacks_the_key() {
    let fixture = reading(RAW, &[]).file("train", "v,y\n1,1\n");
    let rows = [
        r#"{"v": 1}"#,
        r#"{"V": 2}"#,
        r#"{"V": 9, "v": 3}"#,
        r#"{"v": null, "V": 9}"#,
    ];
    let new = fixture.stream(rows.join("\n"), false).unwrap();
    assert_eq!(dense(&new[0], 0), [1.0, 2.0, 3.0, 0.0]);
    let path = fixture.write("both", r#"{"V": "own", "v": 3}"#);
    let survey = fixture.survey().unwrap();
    let mut rows = stream(&fixture.job, &survey, &path, purpose(false), 9).unwrap();
    rows.keep(&["V".into()]).unwrap();
    rows.next().unwrap().unwrap();
    assert_eq!(rows.take_rows()[0].kept, ["own"]);
}

#[test]
fn followed_parquet_files_with_one_footer_are_told_apart() {
    let content = |middle| {
        let file = parquet(&labelled([1, middle, 9].map(Cell::Int)));
        let fixture = reading(RAW, &["data.follow=true"]).file("train", file);
        fixture.survey().unwrap().first_files(&fixture.job)[0]
            .2
            .content
    };
    assert_eq!(content(2), content(2));
    assert_ne!(content(2), content(5));
}

#[test]
fn a_duration_is_its_seconds() {
    let text = "v,y\n0 days 01:00:00.5,1\n-1 days +23:59:00,1\n2 days,1\n";
    let fixture = reading(RAW, &[]).file("train", text);
    assert_eq!(dense(&fixture.rows(), 0), [3600.5, -60.0, 172_800.0]);
}

#[test]
fn what_rounding_leaves_of_zero_is_not_blown_up_but_a_tiny_quantity_is_scaled() {
    let scaled = |numbers: [f64; 2]| {
        let file = csv(&labelled(numbers.map(Cell::Double)));
        dense(
            &reading(r#""type": "numeric""#, &[])
                .file("train", file)
                .rows(),
            0,
        )[1]
    };
    assert!(scaled([0.0, 0.1 + 0.2 - 0.3]).abs() < 1e-15);
    assert_eq!(scaled([1.6e-19, 3.3e-19]), 1.0);
}

#[test]
fn truth_values_in_two_spellings_are_not_four_classes() {
    let text = "x,city,y\n1,a,0\n1,a,1\n1,a,True\n1,a,False\n";
    assert_fails(one_file(text).survey(), "truth values written in two ways");
}

#[test]
fn a_workbook_gives_what_its_sheet_shows() {
    let read = |cells: [Cell; 3], sets: &[&str], edits: &[(&str, &str)]| {
        let edit = |xml: String| {
            edits
                .iter()
                .fold(xml, |xml, (old, new)| xml.replace(old, new))
        };
        reading(RAW, sets).file("train", edited_xlsx(&labelled(cells), edit))
    };
    let shares = || [0.07, 0.84, 2.5].map(Cell::Double);
    let percentages = [("><v>0.", r#"s="2"><v>0."#)];
    let with_sign = read(shares(), &[r#"data.units=["%"]"#], &percentages);
    assert_eq!(dense(&with_sign.rows(), 0), [7.0, 84.0, 2.5]);
    assert_eq!(
        dense(&read(shares(), &[], &percentages).rows(), 0),
        [0.07, 0.84, 2.5]
    );

    let merge = r#"</sheetData><mergeCells><mergeCell ref="C4:C5"/></mergeCells>"#;
    let merged = read(
        [Cell::Int(5), Cell::Null, Cell::Null],
        &[],
        &[("</sheetData>", merge)],
    );
    assert_eq!(dense(&merged.rows(), 0), [5.0, 5.0, 0.0]);

    let uncomputed = ("</sheets>", r#"</sheets><calcPr fullCalcOnLoad="1"/>"#);
    let (zero, nine) = (("<v>0<", "<f>B4-1</f><v>0<"), ("<v>9<", "<f>B4*9</f><v>9<"));
    let numbers = || [0, 9, 3].map(Cell::Int);
    assert_fails(
        read(numbers(), &[], &[uncomputed, zero]).survey(),
        "no saved result",
    );
    for edits in [&[zero][..], &[uncomputed, zero, nine]] {
        assert_eq!(
            dense(&read(numbers(), &[], edits).rows(), 0),
            [0.0, 9.0, 3.0]
        );
    }
    let unused = read(
        numbers(),
        &[],
        &[("</c></row>", "</c><c><f>1</f><v/></c></row>")],
    );
    assert_eq!(dense(&unused.rows(), 0), [0.0, 9.0, 3.0]);
}

#[test]
fn a_last_row_whose_label_is_the_sum_of_the_others_is_refused() {
    let ending_in = |last: i64| {
        let labels = Vec::from_iter((0..20).map(|row| row % 2).chain([last]).map(Cell::Int));
        [("y", labels.clone()), ("v", labels)]
    };
    for write in WRITERS {
        for kind in ["data.label.type=number", "data.label.type=class"] {
            let survey = |last| {
                reading(RAW, &[kind])
                    .file("train", write(&ending_in(last)))
                    .survey()
            };
            assert_fails(
                survey(10),
                "holds totals, not data: its label 10 is the sum",
            );
            assert!(survey(11).is_ok());
        }
    }
    let sparse = format!("v,y\n{}{}1,3\n", "1,0\n".repeat(99), "1,1\n".repeat(3));
    assert!(reading(RAW, &[]).file("train", sparse).survey().is_ok());
}

#[test]
fn a_workbook_that_cannot_be_read_names_its_cause() {
    let words = labelled([Cell::Int(1), Cell::Text("many".into())]);
    let survey = reading(RAW, &[]).file("train", xlsx(&words)).survey();
    assert_fails(
        survey,
        "train, row 5: column 2 (v): \"many\" is not a number",
    );
    let formula = Cell::Text(
        "</t></is></c><c r=\"C5\"><f>B5*2</f><v/></c><c r=\"D5\" t=\"inlineStr\"><is><t>".into(),
    );
    let unsaved = xlsx(&labelled([Cell::Int(1), formula]));
    assert_fails(
        reading(RAW, &[]).file("train", unsaved).survey(),
        "no saved result",
    );
    let mut damaged = xlsx(&words);
    let sheet = memchr::memmem::find(&damaged, b"worksheets/2.xml").unwrap();
    damaged[sheet + 16..][..20].fill(0xff);
    assert_fails(
        reading(RAW, &[]).file("train", damaged).survey(),
        "a damaged workbook",
    );
}
