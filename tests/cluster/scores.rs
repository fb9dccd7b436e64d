//! What a score is about: which class, and which rows.

use serde_json::{Value, json};

use crate::harness::*;

/// `x` gives the label away. One row in ten is of the class `rare`.
fn two_classes(folder: &Folder, file: &str, common: &str, rare: &str) {
    let line = |row| match row % 10 {
        0 => format!("{}.5,{rare}\n", 20 + row % 7),
        _ => format!("{}.5,{common}\n", row % 7),
    };
    folder.write(
        file,
        format!("x,y\n{}", String::from_iter((0..80).map(line))),
    );
}

/// The class that goes with a high `probability`.
fn positive_class(folder: &Folder, model: &str) -> Value {
    folder.write("ends.csv", "x\n3\n23\n");
    let words = format!("predict --model_dir {model} --format jsonl ends.csv");
    let lines = folder.gradwell(&words).exits(0).stdout();
    let mut rows = lines.lines().map(|line| line.parse::<Value>().unwrap());
    let high = rows.find(|row| row["probability"].as_f64() > Some(0.5));
    high.expect(&lines)["prediction"].clone()
}

#[test]
fn init_names_the_positive_class_and_training_agrees() {
    for (common, rare, flags, positive) in [
        ("legit", "fraud", "", "fraud"),
        ("Yes", "no", "", "Yes"),
        ("legit", "fraud", "--positive LEGIT", "legit"),
        ("1", "-1", "--positive -1", "-1"),
    ] {
        let folder = Folder::new();
        two_classes(&folder, "rows.csv", common, rare);
        let init = folder
            .gradwell(&format!("init rows.csv --label y {flags}"))
            .exits(0);
        init.said(&format!("the positive class is {positive:?}"));
        folder.write("job.json", init.stdout());
        folder
            .gradwell("--config job.json --model_dir model")
            .exits(0);
        assert_eq!(positive_class(&folder, "model"), positive);
    }
}

#[test]
fn a_positive_class_that_cannot_be_is_refused() {
    let folder = Folder::new();
    two_classes(&folder, "rows.csv", "legit", "fraud");
    for (flags, words) in [
        ("--label y --positive spam", r#"are "fraud" and "legit""#),
        ("--label x --positive 1", "is a quantity"),
    ] {
        let mut init = folder.gradwell(&format!("init rows.csv {flags}"));
        init.exits(2).said(words);
    }
}

#[test]
fn a_warm_start_keeps_the_positive_class_when_the_other_becomes_the_rarer() {
    let folder = Folder::new();
    two_classes(&folder, "old.csv", "b", "a");
    two_classes(&folder, "new.csv", "a", "b");
    let job = json!({
        "data": {"train": "old.csv", "label": {"column": "y", "type": "class"}},
        "features": [{"name": "x", "type": "numeric"}],
        "model": {"preset": "linear"},
        "optimizer": {"type": "sgd", "learning_rate": 1},
        "train": {"epochs": 50},
    });
    folder.write("job.json", job.to_string());
    for (model, sets, positive) in [
        ("old", "", "a"),
        ("cold", "data.train=new.csv", "b"),
        ("warm", "data.train=new.csv warm_start.from=old", "a"),
    ] {
        let mut train = folder.gradwell(&format!("--config job.json --model_dir {model}"));
        train.set(sets).exits(0);
        assert_eq!(positive_class(&folder, model), positive, "{model}");
    }
}

/// Writes days of 300 rows, and a job in which each visit adds 1 to a row's own weight.
fn days(folder: &Folder) -> String {
    for day in 1..=3 {
        let line = |row| {
            format!(
                "{},{},{},1000000,1000000\n",
                300 * day + row,
                row % 7,
                row % 11
            )
        };
        let lines = String::from_iter((0..300).map(line));
        folder.write(
            &format!("{day}.csv"),
            format!("id,a,b,target,other\n{lines}"),
        );
    }
    let job = folder
        .counting_job(0)
        .replace("rows.csv", r#"["1.csv","2.csv"]"#);
    job + r#" --set data.holdout=0.2 --set train.epochs=1 --set model.inputs=["id"] --set features=[{"name":"id","type":"identity"},{"name":"a","type":"numeric"}]"#
}

#[test]
fn a_warm_start_holds_out_the_rows_that_its_source_did() {
    let folder = Folder::new();
    let job = days(&folder);
    folder.gradwell(&job).exits(0);
    let first = folder.visits("2.csv");
    assert!(first.contains(&0.0) && first.contains(&1.0));
    let id = r#"{"name":"id","type":"identity"}"#;
    for (day, sets) in (2..).zip([
        r#"data.train=["3.csv","2.csv"]"#.to_owned(),
        format!(r#"features=[{{"name":"b","type":"hashed"}},{id}]"#),
        "seed=5 data.train=2.csv".to_owned(),
    ]) {
        std::fs::rename(folder.path("model"), folder.path(&format!("day{day}"))).unwrap();
        let mut train = folder.gradwell(&job);
        let run = train
            .set(&format!("warm_start.from=day{day} {sets}"))
            .exits(0);
        assert!(!run.log().contains("overlap"), "{sets}");
        let expected = Vec::from_iter(first.iter().map(|visits| visits * f64::from(day)));
        assert_eq!(folder.visits("2.csv"), expected, "{sets}");
        train.exits(0).said("already finished");
    }
}

#[test]
fn a_warm_start_says_when_its_score_may_overlap() {
    let folder = Folder::new();
    let job = days(&folder);
    folder.write(
        "narrow.csv",
        format!(
            "id,target\n{}",
            String::from_iter((0..99).map(|id| format!("{id},1\n")))
        ),
    );
    for (model, sets, overlaps) in [
        ("first", "", false),
        ("smaller", "warm_start.from=first data.holdout=0.1", false),
        ("gaps", r#"warm_start.from=first data.missing=["7"]"#, true),
        ("larger", "warm_start.from=smaller", true),
        ("all", "warm_start.from=first data.holdout=null", false),
        ("after_all", "warm_start.from=all", true),
        ("later", "warm_start.from=after_all", true),
        (
            "narrow",
            r#"warm_start.from=first data.train=narrow.csv features=[{"name":"id","type":"identity"}]"#,
            true,
        ),
    ] {
        let mut train = folder.gradwell(&format!("{job} --model_dir {model}"));
        let said = train.set(sets).exits(0).log();
        assert_eq!(said.contains("may overlap"), overlaps, "{model}: {said}");
    }

    let job = r#"{"data": {"holdout": 0.3, "label": {"column": "y", "type": "class"}},
                  "features": [{"name": "town", "type": "vocabulary"}]}"#;
    folder.write("towns.json", job);
    for (model, rows, overlaps) in [
        ("towns", "Oslo,yes\nBern,no\n", false),
        ("same", "Oslo,yes\nRome,no\n", false),
        ("values", "OSLO,yes\nBern,no\n", true),
        ("classes", "Oslo,Yes\nBern,No\n", true),
    ] {
        folder.write("towns.csv", format!("town,y\n{}", rows.repeat(20)));
        let mut train = folder.gradwell(&format!("--config towns.json --model_dir {model}"));
        let source = if model == "towns" {
            ""
        } else {
            "warm_start.from=towns"
        };
        let said = train.set("data.train=towns.csv").set(source).exits(0).log();
        assert_eq!(said.contains("may overlap"), overlaps, "{model}: {said}");
    }

    let released = repository("tests/released/format-1/text");
    folder
        .gradwell("--model_dir next --set")
        .arg(format!(
            "warm_start.from={}",
            released.join("model").display()
        ))
        .arg("--config")
        .arg(released.join("job.json"))
        .exits(0)
        .said("may overlap");
}
