//! From a user's table to predictions: `init`, `check`, `predict` and the tutorial.

use std::path::Path;
use std::time::Duration;

use crate::harness::*;

const TRAINING: Duration = Duration::from_secs(300);

/// Trains on what `init` prints, from another folder than the one it was printed in.
fn init_and_train(folder: &Folder, words: &str) {
    let job = folder.gradwell(&format!("init {words}")).exits(0).stdout();
    folder.write("elsewhere/job.json", job);
    let mut train = folder.gradwell("--config elsewhere/job.json --model_dir model");
    train.start().patient(TRAINING).exits(0);
}

#[test]
fn init_learns_the_raw_census_files() {
    let folder = Folder::new();
    init_and_train(&folder, "data/adult.data.gz --label 15");
    let metrics = folder
        .gradwell("eval --model_dir model data/adult.test.gz")
        .exits(0)
        .json();
    assert_eq!(metrics["rows"], 16_281);
    assert!(metrics["accuracy"].as_f64().unwrap() >= 0.855, "{metrics}");
}

#[test]
fn init_learns_digits() {
    let folder = Folder::new();
    init_and_train(&folder, "data/digits.csv.gz --label -1");
    let metrics = &folder.summary()["eval"];
    assert!(metrics["accuracy"].as_f64().unwrap() >= 0.96, "{metrics}");
}

#[test]
fn predict_keeps_ids_and_order_and_answers_in_the_labels_units() {
    let folder = Folder::new();
    let price = |row: u32| f64::from(2_000_000 + 30_000 * (row % 97));
    let rows = |count| (0..count).map(|row| format!("\"n,{row}\",{},{}\n", row % 97, price(row)));
    folder.write(
        "few.csv",
        format!("name,size,price\n{}", String::from_iter(rows(300))),
    );
    folder.write(
        "many.csv",
        format!("name,size,price\n{}", String::from_iter(rows(20_000))),
    );
    init_and_train(&folder, "few.csv --label price");
    let output = folder
        .gradwell("predict --model_dir model --keep name many.csv")
        .exits(0)
        .stdout();
    let mut lines = output.lines();
    assert_eq!(
        (lines.next(), lines.clone().count()),
        (Some("name,prediction"), 20_000)
    );
    for (line, row) in lines.zip(0..) {
        let prediction = line.strip_prefix(&format!("\"n,{row}\",")).expect(line);
        assert!(
            (prediction.parse::<f64>().unwrap() / price(row) - 1.0).abs() < 0.05,
            "{line}"
        );
    }
}

#[test]
fn check_lists_every_problem_at_once() {
    let folder = Folder::new();
    let flags = folder.learning_job(50);
    let sound = folder.gradwell(&format!("check {flags}")).exits(0).stdout();
    // Five inputs to eight units to one, with their biases.
    assert!(
        sound.contains("parameters: 57 dense, and at most 200 in tables"),
        "{sound}"
    );
    let mut check = folder.gradwell(&format!("check {flags} --worker_hosts nonsense"));
    let mistakes = "train.epoch=1 train.batch_size=0 checkpoint.keep=0 features.x.column=z \
                    features.user.column=usr optimizer.type=adan";
    let failed = check.set(mistakes).exits(2);
    for cause in [
        "nonsense",
        "train.epoch;",
        "batch_size is 0",
        "keep is 0",
        "\"z\"",
        "\"usr\"",
        "\"adan\"",
    ] {
        failed.said(cause);
    }
}

#[test]
fn check_says_which_peers_answer() {
    let folder = Folder::new();
    let (ps, worker) = (free_address(), free_address());
    let hosts = format!("--ps_hosts {ps} --worker_hosts {worker}");
    let mut server = folder
        .gradwell(&format!("--job_name ps {hosts}"))
        .env("GRADWELL_TOKEN", "a-long-enough-secret")
        .start();
    server.wait_for("listening");
    let check = |token: &str, code| {
        folder
            .gradwell(&format!("check {hosts}"))
            .env("GRADWELL_TOKEN", token)
            .exits(code)
    };
    let report = check("a-long-enough-secret", 0).stdout();
    assert!(report.contains(&format!("{ps} answers")), "{report}");
    assert!(
        report.contains(&format!("{worker} does not answer")),
        "{report}"
    );
    check("another-long-secret", 2).said("refuses our secret");
}

#[test]
fn the_tutorials_commands_work() {
    let page = std::fs::read_to_string(repository("docs/tutorial.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1);
    let script: String = blocks
        .map(|block| block.split("```").next().unwrap())
        .collect();
    let folder = Folder::new();
    folder.write("empty/tutorial.sh", script);
    let programs = Path::new(BINARY).parent().unwrap().display();
    let mut bash = folder.command("bash", "-eux tutorial.sh");
    bash.env(
        "PATH",
        format!("{programs}:{}", std::env::var("PATH").unwrap()),
    );
    bash.env("PORT", free_address().rsplit(':').next().unwrap());
    let script = bash.current_dir(folder.path("empty")).start();
    let answers = script.patient(TRAINING).exits(0).stdout();
    let steps = (answers.lines()).filter_map(|line| number_after(line, "gradwell-step: "));
    assert!(
        matches!(Vec::from_iter(steps)[..], [first, last] if first < last),
        "{answers}"
    );
    let summary = folder.read_json("empty/run/summary.json");
    assert!(
        summary["eval"]["accuracy"].as_f64().unwrap() > 0.84,
        "{summary}"
    );
    assert!(folder.path("empty/model.onnx").exists());
}
