//! Files as spreadsheets, other systems and other formats have them.

use proptest::prelude::*;

use super::*;
use crate::data::format::text_key;
use crate::job::{DatePart, DecimalMark};

const CLEAN: &str = "x,city,y\n1234.5,Oslo,no\n-2.5,Zürich,yes\n,,yes\n";
const JSON: &str = r#"{"x": 1234.5, "city": "Oslo", "y": "no", "more": {"list": [1]}}

{"y": "yes", "city": "Z\u00fcrich", "x": "-2.5"}
{"x": null, "y": "yes"}"#;

fn zstd(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).unwrap()
}

#[test]
fn every_way_of_saving_gives_the_clean_rows() {
    let clean = one_file(CLEAN).rows();
    assert_eq!(dense(&clean, 0), [1234.5, -2.5, 0.0]);
    assert_eq!(ids(&clean, 1), [Some(1), Some(2), None]);
    let european = CLEAN.replace(',', ";").replace('.', ",");
    let variants: Vec<Vec<u8>> = vec![
        encoding_rs::WINDOWS_1252.encode(CLEAN).0.into(),
        CLEAN.replace('ü', "u\u{308}").into(),
        CLEAN.replace(',', "\t").into(),
        CLEAN.replace("-2.5", "(2.5)").into(),
        JSON.replace("null", "NaN").into(),
        format!("sep=;\n{european}").into(),
        european.replace("1234", "1.234").into(),
        european.replace("1234", "1\u{a0}234").into(),
        CLEAN
            .replace("1234.5", "\"1,234.5\"")
            .replace('-', "\u{2212}")
            .into(),
        format!("Sales by city,,\nExported 1 May, by Ann\n\n{CLEAN}").into(),
        CLEAN.replace("x,city,y", "X, City ,Y").into(),
        CLEAN.replace(",,", "NA,,").into(),
        [zstd(&CLEAN[..12]), zstd(&CLEAN[12..])].concat(),
        JSON.into(),
        zstd(JSON),
    ];
    for (index, bytes) in variants.iter().enumerate() {
        assert_eq!(one_file(bytes).rows(), clean, "variant {index}");
    }
}

#[test]
fn what_is_ambiguous_or_broken_names_its_cause() {
    let packed = zstd(CLEAN);
    let wide = ",".repeat(100_001);
    let deep = format!("{{\"x\": 1, \"y\": 0}}\n{{\"x\": {}", "[".repeat(100_000));
    let cases: &[(&[u8], &str)] = &[
        (b"x;city;y\n1,234;a;no\n", "set data.decimal"),
        (
            b"x;city;y\n2,5;a;no\n1.234;a;no\n",
            "line 3: column 1 (x): \"1.234\" may not",
        ),
        (
            b"x,city,y\n1,a,no\nTotal,,yes\n",
            "line 3: the last row holds totals",
        ),
        (b"y,other\nno,1\n", "no column is named \"x\""),
        (b"y,other\nno,1\n", "no column is named \"city\""),
        (
            b"{\"x\": 1, \"y\": 0}\n{\"x\": 1,\n",
            "line 2: it is not one JSON object",
        ),
        (
            b"{\"x\": 1, \"y\": 0}\n{\"x\": {\"value\": 1}, \"y\": 1}\n",
            "line 2: column 1 (x): \"{}\" is not a number",
        ),
        (b"[\n {\"x\": 1}]", "one JSON list"),
        (&packed[..packed.len() - 6], "cut short"),
        (deep.as_bytes(), "recursion limit"),
        (wide.as_bytes(), "more than 100000 fields"),
    ];
    for (bytes, expected) in cases {
        assert_fails(one_file(bytes).survey(), expected);
    }
}

#[test]
fn new_rows_may_spell_known_values_another_way() {
    let fixture = one_file("x,city,y\n1,Oslo,0\n2,7,1\n");
    let new = fixture
        .stream("x,city,y\n1,OSLO,1.0\n1,7.0,0.\n1,Bern,0\n", true)
        .unwrap();
    assert_eq!(ids(&new[0], 1), [Some(2), Some(1), Some(0)]);
    assert_eq!(new[0].labels, [1.0, 0.0, 0.0]);
}

#[test]
fn a_stated_decimal_mark_settles_thousands() {
    let read = |decimal, text: &str| {
        let number_format = NumberFormat {
            decimal,
            is_certain: true,
            units: vec!["$".into()],
        };
        number_format.read(text.as_bytes()).ok()
    };
    assert_eq!(read(DecimalMark::Point, "-$1,234"), Some(-1234.0));
    assert_eq!(read(DecimalMark::Comma, "1,234 $"), Some(1.234));
    assert_eq!(read(DecimalMark::Comma, "1.234"), Some(1234.0));
    for text in [
        "12,34",
        "0,123",
        "1 2",
        "--1",
        "inf",
        "(-5)",
        "$",
        "1,234.5,6",
    ] {
        assert_eq!(read(DecimalMark::Point, text), None, "{text}");
    }
}

#[test]
fn dates_give_the_parts_that_a_calendar_does() {
    let parts = |text, format| {
        let all = [
            DatePart::Days,
            DatePart::Month,
            DatePart::Weekday,
            DatePart::Hour,
        ];
        all.map(|part| Some(date_part(read_clock(text, format)?.0, part)))
    };
    // date -ud 2024-02-29 '+%s %A' prints 1709164800 Thursday.
    let expected = [1_709_164_800.0 / 86_400.0 + 0.75, 2.0, 3.0, 18.0].map(Some);
    assert_eq!(parts("2024-02-29T18:00:00Z", "%Y-%m-%d"), expected);
    assert_eq!(parts("2/29/2024 6:00 PM", "%m/%d/%Y"), expected);
    assert_eq!(parts("2023-02-29", "%Y-%m-%d"), [None; 4]);
    assert_eq!(parts("03/02/24", "%Y/%m/%d"), [None; 4]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: prop::test_runner::RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// A block may start after any mix of quoted line breaks, blank lines, comments and bad rows.
    #[test]
    fn a_block_read_in_place_has_the_rows_that_were_written(
        rows in prop::collection::vec(("a[b,\"\r\n#é]{0,9}z", "(|\n|\r\n|,,\n|#\"\n|bad\n)"), 40..200),
        ending in "\n|\r\n|\r",
        start in "(|\u{feff})(|title\n)",
    ) {
        let mut text = format!("{start}x,city,y{ending}");
        for (row, (city, litter)) in rows.iter().enumerate() {
            text += &format!("{row},\"{}\",{}{ending}{litter}", city.replace('"', "\"\""), row % 2);
        }
        let sets = ["features.city.type=hashed", "data.max_bad_rows=999", "data.comment=#"];
        let fixture = Fixture::new(&sets).file("train", text);
        let survey = fixture.survey().unwrap();
        let read = fixture.read(&survey, ReadBudget { hash: 0, ..IN_PLACE }).unwrap();
        let keys = rows.iter().map(|(city, _)| Some(text_key(city.as_bytes())));
        prop_assert_eq!(ids(&read, 1), keys.collect::<Vec<_>>());
    }
}
