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
fn try_init(text: impl AsRef<[u8]>, label: &str, corrections: Corrections) -> Result<Value> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.csv");
    std::fs::write(&path, text).unwrap();
    let printed = pretty(&infer_job(&path, Some(label), None, &corrections)?);
    let (job, root) = (Job::from_json(&printed).unwrap(), Path::new("/nowhere"));
    let file = &data::list_files(&job, root).unwrap()[0];
    let survey = data::Survey::merge(&job, vec![data::survey_file(&job, root, file).unwrap()]);
    let engine = crate::engine::build(&job, &survey.unwrap(), None, &Default::default()).unwrap();
    let model = engine.description();
    model.layout(&job, 1.into()).unwrap();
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
fn timestamps_are_dates_and_counts_and_ratings_are_quantities() {
    let text = table(
        "seen,created_ms,order_id,number_of_views,residents,stars",
        900,
        |row| {
            let (time, town) = (1_600_000_000 + noise(row, 90_000_000), noise(row, 60));
            let residents = (10_001.0 * 1.002f64.powi((town * town) as i32)) as u64;
            format!(
                "{time},{time}123,{},{},{residents},{}",
                1_600_000_000 + 99_991 * noise(row, 50),
                7 * row + 3,
                1 + row % 5
            )
        },
    );
    let job = init(&text, "stars");
    assert_eq!(job["data"]["label"]["type"], "number");
    assert_eq!(job["data"]["holdout"], 0.1);
    let formats = job["features"].as_array().unwrap().iter();
    assert!(
        formats
            .filter_map(|it| it["date"].as_str())
            .eq([["%s"; 4], ["%s%3f"; 4]].concat())
    );
    assert_eq!(
        features(&job)[8..],
        [
            "order_id vocabulary",
            "number_of_views numeric",
            "residents numeric"
        ]
    );
}

#[test]
fn amounts_in_the_range_of_timestamps_stay_numbers_and_coded_causes_stay_classes() {
    let text = table("turnover,revenue,at_risk,total,cause_of_death", 90, |row| {
        let more = 100 + noise(row, 800);
        format!(
            "\"1,{more},701,610\",1{more}001234,7{more}01234,1{more}001234,{}",
            row % 4
        )
    });
    let job = init(&text, "cause_of_death");
    assert_eq!(
        features(&job),
        [
            "turnover numeric",
            "revenue numeric",
            "at_risk numeric",
            "total numeric"
        ]
    );
    assert_eq!(job["data"]["label"]["type"], "class");
}

#[test]
fn the_cut_of_timestamps_is_written_in_the_jobs_zone() {
    let text = table("ts,born,y", 90, |row| {
        format!(
            "{},19{}-05-05T09:00:00+09:00,{}",
            1_704_067_200 + 60 * row,
            10 + noise(row, 80),
            row % 2
        )
    });
    assert_eq!(
        init(&text, "y")["data"]["holdout_from"]["value"],
        "2024-01-01 10:20:00"
    );
}

#[test]
fn the_latest_rows_are_held_out_by_the_column_that_orders_them_or_is_named() {
    let text = table("born,day,week,shop,y", 280, |row| {
        let day = 279 - row;
        format!(
            "19{}-05-05,2024-{:02}-{:02},{},s{},{}",
            10 + noise(row, 80),
            1 + day / 28,
            1 + day % 28,
            noise(row, 10),
            row % 3,
            row % 2
        )
    });
    let held_out = |time: Option<&str>| {
        let flags = Corrections {
            time: time.map(String::from),
            ..Corrections::default()
        };
        try_init(&text, "y", flags).map(|job| job["data"]["holdout_from"].clone())
    };
    assert_eq!(
        held_out(None).unwrap(),
        json!({"feature": "day", "value": "2024-09-28"})
    );
    assert_eq!(held_out(Some("week")).unwrap()["feature"], "week");
    assert_eq!(held_out(Some("none")).unwrap(), Value::Null);
    assert!(
        held_out(Some("shop"))
            .unwrap_err()
            .to_string()
            .contains("neither dates nor numbers")
    );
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
    assert_eq!(data["missing_in"], json!({"x": ["unknown"]}));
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
fn a_workbook_with_percentages_as_text_and_as_numbers_gives_the_job_of_its_csv() {
    use crate::data::tests::typed_files::{Cell, csv, edited_xlsx};
    let with = |share: fn(u64) -> Cell| {
        let column = |cell: &dyn Fn(u64) -> Cell| Vec::from_iter((0..60).map(cell));
        [
            ("share", column(&|row| share(1 + noise(row, 97)))),
            (
                "rate",
                column(&|row| Cell::Text(format!("{}%", noise(row, 89)))),
            ),
            ("y", column(&|row| Cell::Int(row as i64 % 2))),
        ]
    };
    let text = csv(&with(|share| Cell::Text(format!("{share}%"))));
    let numbers = with(|share| Cell::Double(share as f64 / 100.0));
    let workbook = edited_xlsx(&numbers, |xml| xml.replace("><v>0.", r#"s="2"><v>0."#));
    let [text, workbook] = [text, workbook].map(|file| try_init(file, "y", Corrections::default()));
    assert_eq!(text.unwrap()["features"], workbook.unwrap()["features"]);
}

#[test]
fn a_common_far_value_gets_a_boundary_and_a_rare_one_does_not() {
    let last = |one_in| {
        let days = |row| {
            if row % one_in == 7 % one_in {
                999
            } else {
                noise(row, 22)
            }
        };
        let job = init(
            &table("days,y", 90, |row| format!("{},{}", days(row), row % 2)),
            "y",
        );
        job["features"][0]["boundaries"]
            .as_array()
            .unwrap()
            .last()
            .unwrap()
            .as_f64()
    };
    assert_eq!([last(3), last(50)], [Some(999.0), Some(21.0)]);
}

#[test]
fn a_databases_null_is_no_class_and_the_index_of_pandas_no_feature() {
    let line = |row| {
        format!(
            "{}\t{}\t{}",
            row % 30,
            noise(row, 50),
            ["0", "1", "\\N"][row as usize % 3]
        )
    };
    let job = init(&table("__index_level_0__\tx\ty", 90, line), "y");
    assert_eq!(job["data"]["missing_in"], json!({"y": ["\\N"]}));
    assert_eq!(features(&job), ["x numeric"]);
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
fn what_is_ambiguous_is_refused_with_advice() {
    let rows = |header, line: fn(u64) -> String| {
        table(header, 40, |row| line(row) + ["a", "b"][row as usize % 2])
    };
    let cases = [
        (
            rows("day,y", |row| format!("{}/3/2024,", 1 + row % 12)),
            "--date_format %d/%m/%Y",
        ),
        (rows("x;y", |row| format!("1,{};", 101 + row)), "--decimal"),
        (rows("x;y", |row| format!("4.{};", 101 + row)), "--decimal"),
        (
            rows("x,y", |row| format!("{row},{},", row % 7)),
            "row.names=FALSE",
        ),
        (
            rows("born,y", |row| format!("15-MAR-{},", 50 + row)),
            "either century",
        ),
        (
            rows("x,z,y\nkg,m,text", |row| format!("{row}.5,{},", row % 3)),
            "line 2 has words",
        ),
        (
            rows("n,x,y", |row| format!("a,{row}.5,")) + "Total,9,a\n",
            "line 42 holds totals",
        ),
    ];
    for (text, advice) in cases {
        let message = refusal(&text, "y");
        assert!(message.contains(advice), "{message}");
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
fn a_stray_word_stays_in_its_column_and_na_is_missing_only_among_numbers() {
    let text = table("size,shop_id,region,y", 300, |row| {
        let size = if row == 70 {
            "red".into()
        } else {
            noise(row, 90).to_string()
        };
        let [shop, region, class] = [["NA", "3", "4"], ["NA", "EU", "AS"], ["NA", "red", "blue"]]
            .map(|values| values[row as usize % 3]);
        format!("{size},{shop},{region},{class}")
    });
    let data = &init(&text, "y")["data"];
    assert_eq!(
        data["missing_in"],
        json!({"shop_id": ["NA"], "size": ["red"]})
    );
    assert_eq!(
        (&data["missing"], &data["max_bad_rows"]),
        (&Value::Null, &Value::Null)
    );

    let text = table("x,y", 90, |row| {
        format!("{}.5,{}", noise(row, 9), ["0", "1", "NA"][row as usize % 3])
    });
    let data = &init(&text, "y")["data"];
    assert_eq!(
        (&data["missing_in"], &data["max_bad_rows"]),
        (&json!({"y": ["NA"]}), &json!(30))
    );
}

#[test]
fn dates_with_a_few_strays_are_dates_in_the_zone_that_their_offsets_fit() {
    let text = table("at,share,y", 96, |row| {
        let (month, share) = (
            1 + row % 12,
            ["1.0", "0.9999999999999999"][row as usize % 2],
        );
        let offset = if (4..=10).contains(&month) {
            "+02:00"
        } else {
            "+01:00"
        };
        match row {
            0..7 => format!("2024-02-3{row},{share},a"),
            7 => format!("25 Jan 2024,{share},a"),
            _ => format!(
                "2024-{month:02}-{:02}T09:30:00{offset},{share},b",
                1 + row % 23
            ),
        }
    });
    let job = init(&text, "y");
    assert_eq!(
        features(&job),
        [
            "at numeric",
            "at_month identity",
            "at_weekday identity",
            "at_hour identity"
        ]
    );
    assert_eq!(job["data"]["missing_in"]["at"].as_array().unwrap().len(), 7);
    assert_eq!(job["data"]["timezone"], "Europe/Berlin");
}

#[test]
fn a_job_that_would_not_train_is_mended_or_not_printed() {
    let ids = |rounded: u64| {
        table("user_id,y", 90, |row| match row < rounded {
            true => format!("1.2345678901234568e+18,{}", row % 2),
            false => format!("{},{}", row % 5, row % 2),
        })
    };
    assert_eq!(init(&ids(1), "y")["data"]["max_bad_rows"], 1);
    assert!(refusal(&ids(30), "y").contains("an id that a float has rounded"));
}

#[test]
fn the_smallest_tables_with_a_holdout_have_rows_in_it() {
    let job = |salt: u64| {
        let line = |row| format!("{}.5,{}", noise(row, 50 + salt), row % 2);
        init(&table("x,y", 20, line), "y")
    };
    let jobs = Vec::from_iter((0..40).map(job));
    assert!(jobs.iter().all(|job| job["data"]["holdout"] == 0.1));
    assert!(jobs.iter().any(|job| job["seed"].is_u64()));
}

#[test]
fn every_example_is_a_job() {
    for name in example::names() {
        let folder = tempfile::tempdir().unwrap();
        Job::from_json(&example::job(name, Some(folder.path())).unwrap()).unwrap();
    }
}

#[test]
fn days_in_digits_are_dates_and_a_trend_runs_on_as_far_as_it_was_scored() {
    let first = chrono::NaiveDate::from_ymd_opt(2021, 1, 1).unwrap();
    let text = table("day,sales", 400, |row| {
        let day = (first + chrono::Days::new(row)).format("%Y%m%d");
        format!("{day},{}.5", row + noise(row, 3))
    });
    let job = init(&text, "sales");
    let day = &job["features"][0];
    assert_eq!(day["date"], "%Y%m%d");
    assert_eq!(job["data"]["holdout_from"]["feature"], "day");
    let end = day["boundaries"]
        .as_array()
        .unwrap()
        .last()
        .unwrap()
        .as_f64();
    let beyond = end.unwrap() - f64::from(first.to_epoch_days() + 399);
    assert!((35.0..45.0).contains(&beyond), "{day}");
}

#[test]
fn a_table_of_only_free_text_gets_a_linear_model() {
    let text = table("review,good", 200, |row| {
        let word = |at| ["fine", "dull", "long", "odd", "warm"][noise(row * 9 + at, 5) as usize];
        format!("{},{}", [0, 1, 2, 3].map(word).join(" "), row % 2)
    });
    assert_eq!(init(&text, "good")["model"]["preset"], "linear");
}
