//! CSV and TSV as other programs write them.

use proptest::prelude::*;

use super::*;
use crate::data::format::text_key;

const CLEAN: &str = "x,city,y\n1,Oslo,no\n2.5,Zürich,yes\n-3,Oslo,yes\n";

#[test]
fn untidy_files_give_the_clean_rows() {
    let clean = one_file(CLEAN).rows();
    assert_eq!(dense(&clean, 0), [1.0, 2.5, -3.0]);
    assert_eq!(ids(&clean, 1), [Some(1), Some(2), Some(1)]);
    assert_eq!(clean.labels, [0.0, 1.0, 1.0]);
    let marked = format!("\u{feff}{CLEAN}");
    let variants: Vec<Vec<u8>> = vec![
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        gzip(
            marked
                .encode_utf16()
                .flat_map(u16::to_be_bytes)
                .collect::<Vec<_>>(),
        ),
        [gzip(&CLEAN[..12]), gzip(&CLEAN[12..])].concat(),
        CLEAN.replace('\n', "\r\n").into(),
        CLEAN.replace('\n', "\r").into(),
        CLEAN.replace('\n', "\n\n,,\n  \n").into(),
        CLEAN.replace(',', " , ").into(),
        CLEAN.replacen(",Oslo", ", \"Oslo\"", 1).into(),
        CLEAN.trim_end().into(),
        "y,note,city,x\nno,\"a,\n\"\"b\"\"\",Oslo,1\nyes,5\" nail,Zürich,2.5\nyes,,\"Oslo\",-3e0"
            .into(),
    ];
    for (index, bytes) in variants.iter().enumerate() {
        assert_eq!(one_file(bytes).rows(), clean, "variant {index}");
    }
}

#[test]
fn a_folder_may_mix_formats_and_column_orders() {
    let folder = Fixture::new(&[])
        .file("train/part-0.csv", "x,city,y\n1,Oslo,no\n")
        .file(
            "train/part-1.tsv.gz",
            gzip("y\tx\tcity\nyes\t2.5\tZürich\n"),
        )
        .file("train/part-2.csv", "")
        .file("train/part-3.csv", "x,city,y\n")
        .file("train/year=2/part-0.csv", "city,y,x\nOslo,yes,-3\n")
        .file("train/_SUCCESS", "done")
        .file("train/_temporary/part-9.csv", "junk")
        .file("train/.part-0.csv.crc", [0, 1, 2]);
    let clean = one_file(CLEAN).rows();
    assert_eq!(folder.rows(), clean);
    assert_eq!(folder.paths(&["train/**/*"], &[]).rows(), clean);
}

#[test]
fn named_columns_need_no_header_but_allow_one() {
    let named = || Fixture::new(&[r#"data.columns=["x","y","city"]"#, "data.comment=#"]);
    let bare = named().file(
        "train",
        "# note, \"open\n1,no,Oslo\n2.5,yes,Zürich\n-3,yes,Oslo\n# end",
    );
    assert_eq!(bare.rows(), named().file("train", CLEAN).rows());
    let with_label = bare.stream("7,whatever,Oslo\n", false).unwrap();
    assert_eq!(
        (dense(&with_label[0], 0), with_label[0].labels.len()),
        (&[7.0][..], 0)
    );
    assert_eq!(bare.stream("7,Oslo\n", false).unwrap(), with_label);
    assert_eq!(bare.stream("city,x\nOslo,7\n", false).unwrap(), with_label);
    assert_fails(bare.stream("7,Oslo\n", true), "2 fields where 3 belong");
}

#[test]
fn a_bad_row_gives_its_line_column_and_value() {
    for ending in ["\n", "\r\n"] {
        let text = "x,city,y\n\n1,\"two\nlines\",no\n\nabc,Oslo,yes\n".replace('\n', ending);
        let survey = one_file(text).survey();
        assert_fails(
            survey,
            "train, line 6: column 1 (x): \"abc\" is not a number",
        );
    }
}

#[test]
fn what_cannot_be_read_names_its_cause() {
    let cut = gzip(CLEAN);
    let cases: &[(&[u8], &str)] = &[
        (b"x,city,y\nmany,a,no\n", "data.missing"),
        (b"x,city,y\n1e39,a,no\n", "too large"),
        (b"x,city,y\n1,a,\n", "needs its label"),
        (b"x,city,y\n1,a,b,no\n", "4 fields where 3 belong"),
        (
            b"x,city,y\n1,a,no\nx,city,y\n",
            "line 3: the header line appears again",
        ),
        (
            b"x,city,y\n1,a,\"no\n2,b,yes\n",
            "line 2 opens a quote that never closes",
        ),
        (
            b"x,city,y\n1,\"a,no\n2,\"b,yes\n",
            "line 2 has a stray quote",
        ),
        (b"x:city:y\n1:a:no\n", "set data.delimiter"),
        (b"1,a,no\n", "name its columns in data.columns"),
        (b"x,cty,y\n", "did you mean \"cty\"?"),
        (b"x,city,y\n", "no rows"),
        (
            b"x,city,y\n1,a,no\n",
            "every training row has the label \"no\"",
        ),
        (b"x,city,y\n1,a,1\n1,a,01\n", "written in two ways"),
        (b"PK\x03\x04", "zip archive"),
        (b"\0\0\x08\x03", "not text"),
        (b"x\0,\0y\0", "utf-16le"),
        (&cut[..cut.len() - 6], "cut short"),
    ];
    for (bytes, expected) in cases {
        assert_fails(one_file(bytes).survey(), expected);
    }
}

#[test]
fn bad_rows_are_counted_over_all_files() {
    let allowing = |set| {
        Fixture::new(&[set])
            .file("train/a", "x,city,y\n1,a,no\n!,never,maybe\n")
            .file("train/b", "x,city,y\nshort\n2,b,yes\n")
    };
    assert_fails(allowing("data.max_bad_rows=1").survey(), "2 bad rows");
    let fixture = allowing("data.max_bad_rows=2");
    assert_eq!(fixture.survey().unwrap().bad_rows(), 2);
    assert_eq!(ids(&fixture.rows(), 1), [Some(1), Some(2)]);
    let new = "x,city,y\n!,a,no\n3,a,no\n";
    assert_eq!(fixture.stream(new, true).unwrap()[0].rows, 1);
    assert_fails(fixture.stream(new, false), "--max_bad_rows");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_the_csv_crate_writes_is_read_back(cities in prop::collection::vec("a[b,\"\r\n é]{0,300}z", 2..100)) {
        let mut writer = ::csv::Writer::from_writer(Vec::new());
        writer.write_record(["city", "x", "y"]).unwrap();
        for (row, city) in cities.iter().enumerate() {
            writer.write_record([city, &row.to_string(), &(row % 2).to_string()]).unwrap();
        }
        let fixture = Fixture::new(&["features.city.type=hashed"]).file("train", writer.into_inner().unwrap());
        let keys = cities.iter().map(|city| Some(text_key(city.as_bytes())));
        prop_assert_eq!(ids(&fixture.rows(), 1), keys.collect::<Vec<_>>());
    }

    #[test]
    fn any_text_gives_rows_or_an_error(text in "(1|,|,|\"|\r|\n|\n| |a|#|1,a,no\n|2,b,yes\n){0,40}") {
        let fixture = Fixture::new(&["data.max_bad_rows=99", "data.comment=#"]).file("train", format!("{CLEAN}{text}"));
        match fixture.survey() {
            Ok(survey) => prop_assert_eq!(fixture.rows().rows as u64, survey.rows(Split::Train)),
            Err(error) => prop_assert!(error.root_cause().to_string().contains("quote")),
        }
    }
}
