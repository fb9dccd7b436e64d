//! Titles, headers and delimiters, which `init` and the readers must find alike.

use super::*;

fn rows(line: impl Fn(usize) -> String) -> String {
    String::from_iter((0..30).map(|row| line(row) + "\n"))
}

fn body() -> String {
    rows(|row| {
        format!(
            "{},{}.5,{}",
            ["Oslo", "Bern"][row % 2],
            row * 7 % 11,
            row % 2
        )
    })
}

/// The names, the delimiter and the number of rows that `init` finds.
fn sampled(text: &str, label: &str) -> (Option<String>, char, usize) {
    let fixture = Fixture::new(&[]);
    let hints = Hints {
        names: vec![label.into()],
        ..Hints::default()
    };
    let sample = Sample::take(&fixture.write("t", text), &hints).unwrap();
    assert_eq!(sample.broken_rows, 0, "{text}");
    let names = sample.names.map(|names| names.join(" "));
    (names, sample.delimiter.unwrap(), sample.rows.len())
}

fn headerless(text: &str) -> Fixture {
    Fixture::new(&[r#"data.columns=["city","x","y"]"#]).file("train", text)
}

#[test]
fn a_table_without_a_header_starts_below_its_titles() {
    let european = body().replace(',', ";").replace('.', ",");
    for (text, delimiter) in [
        (format!("Sales in May,,\n{}", body()), ','),
        (format!("Sales\n2024\n\n{}", body()), ','),
        (format!("Umsatz;;\n{european}"), ';'),
        (european, ';'),
        (body().replace(',', " "), ' '),
    ] {
        assert_eq!(sampled(&text, "-1"), (None, delimiter, 30), "{text}");
        assert_eq!(headerless(&text).rows(), headerless(&body()).rows());
    }
}

#[test]
fn a_first_row_with_gaps_is_no_title() {
    for first in ["Oslo,,", ",4.5,", "Rome,,"] {
        let new = headerless(&body()).stream(format!("{first}\n{}", body()), false);
        assert_eq!(new.unwrap()[0].rows, 31);
    }
}

#[test]
fn a_rare_class_in_a_first_row_with_gaps_is_no_title() {
    let columns = r#"data.columns=["city","x","a","b","y"]"#;
    let text = rows(|row| format!("Oslo,{row},1,2,{}", row % 2));
    let fixture = Fixture::new(&[columns]).file("train", format!("Rome,,,,emu\n{text}"));
    assert_eq!(fixture.rows().rows, 31);
}

#[test]
fn a_blank_or_a_lists_mark_is_no_delimiter_where_a_comma_fits() {
    let cities = with_features(r#"[{"name": "city", "type": "vocabulary"}]"#);
    let job = cities
        .job
        .with_sets(&[r#"data.columns=["city","y"]"#.into()]);
    let fixture = Fixture {
        job: job.unwrap(),
        ..cities
    };
    let fixture = fixture.file("train", "New Delhi,0\nNew York,1\n");
    let new = fixture.stream("New York\nNew Delhi\n", false).unwrap();
    assert_eq!(ids(&new[0], 0), [Some(2), Some(1)]);
    assert_eq!(
        fixture.file("train", "1|2,1\n3|4,0\n").rows().labels,
        [1.0, 0.0]
    );
}

#[test]
fn a_first_row_that_counts_upwards_or_has_gaps_may_be_data() {
    let text = rows(|row| format!("n{row},{},{},{}", row % 4, (row + 2) % 4, row % 5));
    for first in ["emu,1,2,3", "emu,NA,NA,3"] {
        assert_eq!(sampled(&format!("{first}\n{text}"), "-1"), (None, ',', 31));
    }
    let features = r#"[{"name": "0", "type": "numeric"}, {"name": "1", "type": "numeric"}]"#;
    let fixture = with_features(features).file("train", "0,1,y\n0,1,1\n1,1,0\n");
    assert_eq!(fixture.stream("0,1\n0,1\n", false).unwrap()[0].rows, 1);
}

#[test]
fn numbers_may_be_a_header_and_a_label_may_be_a_position() {
    let values = rows(|row| format!("{},{},{}", row % 3, (row + 1) % 3, row * 211));
    for (header, label) in [
        ("2021,2022,2023", "-1"),
        ("1990,2005,2010", "2005"),
        ("0,1,2", "2"),
    ] {
        let text = format!(
            "{header}\n{}",
            rows(|row| format!("{0}.5,{0}.25,{0}", row * 211))
        );
        assert_eq!(
            sampled(&text, label),
            (Some(header.replace(',', " ")), ',', 30)
        );
    }
    assert_eq!(sampled(&values, "1"), (None, ',', 30));
    let fixture = Fixture::new(&["features.x.column=\"2021\""]);
    let years = fixture.file("train", format!("Sales,,\ncity,2021,y\n{}", body()));
    assert_eq!(years.rows(), headerless(&body()).rows());
}

#[test]
fn a_repeated_name_is_numbered() {
    let text = "x,city,x,x.1,x,y\n1,a,2,3,4,no\n5,b,6,7,8,yes\n";
    assert_eq!(sampled(text, "y").0.unwrap(), "x city x.2 x.1 x.3 y");
    assert_eq!(dense(&one_file(text).rows(), 0), [1.0, 5.0]);
    let second = Fixture::new(&["features.x.column=x.2"]).file("train", text);
    assert_eq!(dense(&second.rows(), 0), [2.0, 6.0]);
}

#[test]
fn a_first_line_may_be_several_megabytes_long() {
    let note = "a".repeat(3 << 20);
    let json = format!(
        "{{\"note\": \"{note}\", \"x\": 1, \"city\": \"a\", \"y\": 0}}\n{{\"x\": 2, \"y\": 1}}\n"
    );
    for text in [json, format!("{note},x,city,y\n,1,a,0\n,2,,1\n")] {
        assert_eq!(dense(&one_file(text).rows(), 0), [1.0, 2.0]);
    }
}

#[test]
fn a_file_that_proves_its_decimal_mark_keeps_it() {
    let german =
        Fixture::new(&["data.decimal=,"]).file("train", "x;city;y\n1,125;a;0\n1.125;a;1\n");
    assert_eq!(dense(&german.rows(), 0), [1.125, 1125.0]);
    for text in ["x;city\n1.125;a\n0.5;a\n", "x,city\n1.125,a\n"] {
        assert_eq!(dense(&german.stream(text, false).unwrap()[0], 0)[0], 1.125);
    }
    let json = |text| german.stream(format!(r#"{{"x": "{text}", "city": "a"}}"#), false);
    assert_fails(json("1.125"), "may not have ',' as its decimal mark");
    assert_eq!(dense(&json("1.125,5").unwrap()[0], 0), [1125.5]);
    let stray = german.stream("x;city\n1.125;a\n2.250;a\n0.5;a\n", false);
    assert_fails(stray, "line 4: column 1 (x): \"0.5\" may not");
}

#[test]
fn a_new_file_in_the_dialect_of_the_training_files_is_read_as_they_were() {
    let fixture =
        Fixture::new(&["data.decimal=,"]).file("train", "x,city,y\n8.905,a,0\n1.125,a,1\n");
    assert_eq!(dense(&fixture.rows(), 0), [8905.0, 1125.0]);
    let new = fixture.stream("x,city\n1.125,a\n", false).unwrap();
    assert_eq!(dense(&new[0], 0), [1125.0]);
}
