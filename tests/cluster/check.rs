//! `check` and training refuse the same mistakes, before the first step.

use serde_json::json;

use crate::harness::*;

/// The learning job, and rows to evaluate: of one class, and of one class for each user.
fn job(folder: &Folder) -> String {
    folder.write("negative.csv", "x,user,label\n1,u1,0\n2,u2,0\n");
    folder.write("apart.csv", "x,user,label\n1,u1,0\n9,u2,1\n");
    folder.learning_job(52) + " --set train.epochs=2"
}

#[track_caller]
fn both_refuse(folder: &Folder, flags: &str, cause: &str) {
    for command in ["check", ""] {
        let refused = folder.gradwell(&format!("{command} {flags}")).exits(2);
        refused.said(cause).never_said("starting from");
        assert!(folder.checkpoints().is_empty(), "{flags}");
    }
}

#[test]
fn a_metric_that_cannot_be_computed_is_refused_before_training() {
    let folder = Folder::new();
    let flags = job(&folder) + " --set evaluate.keep_best=true";
    both_refuse(&folder, &flags, "no rows to score");
    for (metric, rows, cause) in [
        ("acuracy", "rows.csv", "did you mean \"accuracy\""),
        ("rmse", "rows.csv", "choose one of loss, accuracy"),
        ("heads.head_1.loss", "rows.csv", "cannot give"),
        ("classes.2.recall", "rows.csv", "classes.1.recall"),
        ("auc", "negative.csv", "rows of both"),
        ("pr_auc", "negative.csv", "the positive one"),
        ("precision", "negative.csv", "the positive one"),
        ("group_auc", "rows.csv", "data.group"),
        ("group_auc", "apart.csv --set data.group=user", "data.group"),
    ] {
        let flags = format!("{flags} --set evaluate.metric={metric} --set data.eval={rows}");
        both_refuse(&folder, &flags, cause);
    }
}

#[test]
fn what_the_process_or_its_folder_would_refuse_is_found_too() {
    let folder = Folder::new();
    let flags = job(&folder);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap();
    for (more, cause) in [
        ("--token_file absent", "absent"),
        ("--tls_ca absent", "absent"),
        ("--http nonsense", "--http nonsense"),
        (&format!("--http {taken}"), "--http"),
        (
            &format!("--job_name worker --worker_hosts {taken}"),
            "already in use",
        ),
        ("--model_dir rows.csv/model", "rows.csv"),
        ("--model_dir /proc/model", "cannot write"),
    ] {
        both_refuse(&folder, &format!("{flags} {more}"), cause);
    }

    let mut running = folder.gradwell(&flags);
    let mut running = running
        .set("train.epochs=100000 train.step_delay_ms=5")
        .start();
    running.wait_for_step(1);
    let check = || folder.gradwell(&format!("check {flags}")).exits(2);
    check().said("is in use by another job");
    running.signal(libc::SIGTERM);
    running.exits(143);
    std::fs::remove_file(folder.path("model/job.json")).unwrap();
    check().said("checkpoints but no job.json");
}

#[test]
fn any_reported_metric_can_choose_the_best_checkpoint() {
    for (metric, place, sign) in [
        ("pr_auc", "/pr_auc", 1.0),
        ("calibration.error", "/calibration/error", -1.0),
        ("classes.0.precision", "/classes/0/precision", 1.0),
    ] {
        let folder = Folder::new();
        let noisy = |row| {
            format!(
                "{},u{},{}\n",
                row % 13,
                row % 37,
                u8::from(row % 13 + row % 7 > 8)
            )
        };
        let rows = String::from_iter((0..90).map(noisy));
        folder.write("noisy.csv", format!("x,user,label\n{rows}"));
        let flags = job(&folder) + " --set data.eval=noisy.csv --set optimizer.learning_rate=0.03";
        let score = |result: &serde_json::Value| {
            let value = result["eval"].pointer(place).unwrap().as_f64();
            value.map_or(f64::NEG_INFINITY, |value| sign * value)
        };
        let after = |steps: u64| {
            let mut train = folder.gradwell(&format!("{flags} --model_dir after-{steps}"));
            train.set(&format!("train.max_steps={steps}"));
            score(&train.exits(0).json())
        };
        let scores = [8, 16, 24].map(after);
        assert!(scores.iter().any(|&one| one != scores[0]), "{metric}");

        let evaluate = json!({"metric": metric, "keep_best": true, "every_steps": 8});
        let sets = format!("train.max_steps=24 evaluate={evaluate}");
        let mut check = folder.gradwell(&format!("check {flags}"));
        check.set(&sets).exits(0);
        let kept = folder.gradwell(&flags).set(&sets).exits(0).json();
        assert_eq!(score(&kept), scores.into_iter().fold(f64::MIN, f64::max));
    }
}
