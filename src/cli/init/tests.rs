//! The guesses, on tables that each test writes.

use std::fmt::Write;

use super::*;
use crate::data;

/// A header, and a line for each row's number.
fn table(header: &str, rows: u64, line: impl Fn(u64) -> String) -> String {
    (0..rows).fold(format!("{header}\n"), |mut text, row| {
        writeln!(text, "{}", line(row)).unwrap();
        text
    })
}

/// Numbers that follow no order.
fn noise(row: u64, below: u64) -> u64 {
    crate::kernels::mix(below, row) % below
}

/// Also proves that training can read the table with the job.
fn try_init(text: &str, label: &str, corrections: Corrections) -> Result<Value> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.csv");
    std::fs::write(&path, text).unwrap();
    let printed = print::pretty(&job_for(&Args {
        data: Some(path),
        label: Some(label.into()),
        corrections,
        ..Args::default()
    })?);
    let (job, root) = (Job::from_json(&printed).unwrap(), Path::new("/nowhere"));
    let file = &data::list_files(&job, root).unwrap()[0];
    let survey = data::Survey::merge(&job, vec![data::survey_file(&job, root, file).unwrap()]);
    crate::model::Model::build(&job, &survey.unwrap().schema(&job).unwrap()).unwrap();
    Ok(printed.parse().unwrap())
}

fn init(text: &str, label: &str) -> Value {
    try_init(text, label, Corrections::default()).unwrap()
}

fn refusal(text: &str, label: &str) -> String {
    format!(
        "{:#}",
        try_init(text, label, Corrections::default()).unwrap_err()
    )
}

fn features(job: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let features = job["features"].as_array().unwrap().iter();
    features
        .map(|f| format!("{} {}", text(&f["name"]), text(&f["type"])))
        .collect()
}

#[test]
fn ids_and_constants_are_left_out_and_numeric_ids_are_categories() {
    let text = table(",line,uuid,planet,shopID,zip,phone,age,y", 600, |row| {
        let (shop, zip, age) = (
            noise(row, 40),
            10_000 + noise(row, 30) * 1237,
            noise(row, 70),
        );
        let phone = 5_550_001 + noise(row, 50) * 10_007;
        format!(
            "{row},{},a{row}f,Earth,{shop},{zip},{phone},{age},{}",
            row + 7,
            row % 2
        )
    });
    let expected = [
        "shopID vocabulary",
        "zip vocabulary",
        "phone vocabulary",
        "age numeric",
    ];
    assert_eq!(features(&init(&text, "y")), expected);
    let corrections = Corrections {
        number: vec!["line".into(), "zip".into()],
        category: vec!["AGE".into()],
        skip: vec!["shopID".into(), "7".into()],
        ..Corrections::default()
    };
    let corrected = try_init(&text, "y", corrections).unwrap();
    assert_eq!(
        features(&corrected),
        ["line numeric", "zip numeric", "age vocabulary"]
    );
}

#[test]
fn the_label_decides_the_task() {
    let kind = |label: fn(u64) -> String| {
        let text = table("x,y", 900, |row| {
            format!("{}.5,{}", noise(row, 99), label(row))
        });
        init(&text, "y")["data"]["label"]["type"].clone()
    };
    assert_eq!(
        kind(|row| ["cat", "dog", "eel"][row as usize % 3].into()),
        "class"
    );
    assert_eq!(kind(|row| (row % 26).to_string()), "class");
    assert_eq!(
        kind(|row| (row % 30 * (row % 29) / 30).to_string()),
        "number"
    );
    assert_eq!(kind(|row| format!("{}.25", row % 5)), "number");
    assert_eq!(kind(|row| format!("\"${},500\"", 1 + row % 99)), "number");
}

#[test]
fn untidy_labels_and_numbers_still_train() {
    let text = table("x,y", 300, |row| match row {
        7 => "3,".into(),
        8 => "unknown,YES".into(),
        9 => "NA,maybe".into(),
        _ => format!("{},{}", noise(row, 90), ["no", "yes"][row as usize % 2]),
    });
    let data = &init(&text, "y")["data"];
    assert_eq!(data["max_bad_rows"], 1);
    assert_eq!(data["label"]["classes"], json!(["maybe", "no", "yes"]));
    assert!(
        data["missing"]
            .as_array()
            .unwrap()
            .contains(&json!("unknown"))
    );
}

#[test]
fn a_table_without_a_header_is_named_by_position() {
    let text = table("5,red,0", 50, |row| {
        format!("{},red,{}", noise(row, 9), row % 2)
    });
    for label in ["3", "-1", "column_3"] {
        let data = &init(&text, label)["data"];
        assert_eq!(data["columns"], json!(["column_1", "column_2", "column_3"]));
        assert_eq!(data["label"]["column"], "column_3");
    }
    assert!(refusal(&text, "y").contains("give a position from 1 to 3"));
}

#[test]
fn a_european_export_with_a_title_is_understood() {
    let text = table("Umsatz 2024;;\n\nPreis;Tag;y", 200, |row| {
        format!(
            "1.{:03},5;{}.{}.2024;{}",
            noise(row, 999),
            1 + row % 28,
            1 + row % 12,
            row % 2
        )
    });
    let job = init(&text, "y");
    assert_eq!(job["data"]["decimal"], ",");
    assert_eq!(job["features"][1]["date"], "%d.%m.%Y");
    assert_eq!(
        features(&job),
        [
            "Preis numeric",
            "Tag numeric",
            "Tag_month identity",
            "Tag_weekday identity"
        ]
    );
}

#[test]
fn what_is_ambiguous_is_refused_with_its_cure() {
    let rows = |header, line: fn(u64) -> String| {
        table(header, 40, |row| line(row) + ["a", "b"][row as usize % 2])
    };
    let cases = [
        (
            rows("day,y", |row| format!("{}/3/2024,", 1 + row % 12)),
            "--date_format %d/%m/%Y",
        ),
        (rows("x;y", |row| format!("1,{};", 101 + row)), "--decimal"),
        (
            rows("x,z,y\nkg,m,text", |row| format!("{row}.5,{},", row % 3)),
            "line 2 has words",
        ),
        (
            rows("n,x,y", |row| format!("a,{row}.5,")) + "Total,9,a\n",
            "line 42 holds totals",
        ),
    ];
    for (text, cure) in cases {
        let message = refusal(&text, "y");
        assert!(message.contains(cure), "{message}");
    }
}

#[test]
fn a_clean_table_gets_a_lighter_penalty_than_a_noisy_one() {
    let penalty = |label: fn(u64, u64, u64) -> u64| {
        let text = table("a,b,y", 300, |row| {
            let (a, b) = (noise(row, 40), noise(row, 41));
            format!("{a},{b},{}", label(row, a, b))
        });
        init(&text, "y")["optimizer"]["l2"].as_f64().unwrap()
    };
    let (clean, noisy) = (
        penalty(|_, a, b| a.abs_diff(b)),
        penalty(|row, _, _| noise(row, 1000)),
    );
    assert!(5.0 * clean <= noisy, "{clean} and {noisy}");
}

#[test]
fn a_label_that_grows_by_factors_is_learnt_as_its_logarithm() {
    let text = table("a,b,y", 300, |row| {
        let (a, b) = (noise(row, 40), noise(row, 41));
        format!("{a},{b},{}", 100.0 * 1.1f64.powi((a + b) as i32))
    });
    assert_eq!(init(&text, "y")["model"]["heads"][0]["log"], true);
}

#[test]
fn every_example_is_a_job() {
    for name in clap::builder::TypedValueParser::possible_values(&example::names()).unwrap() {
        Job::from_json(&example::job(name.get_name(), None).unwrap()).unwrap();
    }
}
