//! Progress, checkpoints, stopping and resuming, in one process.

use std::fs;

use serde_json::Value;

use crate::harness::*;

#[test]
fn a_plain_run_gets_a_folder_and_prints_its_summary() {
    let folder = Folder::new();
    folder.learning_job(400);
    let mut run = folder.gradwell("--config job.json");
    let run = run.set("data.eval=rows.csv train.epochs=20").exits(0);
    let runs: Vec<_> = fs::read_dir(folder.path("runs")).unwrap().collect();
    let name = runs[0].as_ref().unwrap().file_name();
    let dir = format!("runs/{}", name.display());
    run.said(&dir).said("mode: sync");
    let summary = folder.read_json(&format!("{dir}/summary.json"));
    assert_eq!(run.json(), summary);
    assert_eq!(summary["status"], "finished");
    assert_eq!(summary["global_step"], 2000);
    assert_eq!(summary["rows_trained"], 8000);
    assert_eq!(summary["rows_per_epoch"], 400);
    assert!(summary["eval"]["accuracy"].as_f64() > Some(0.95));

    let read = |command| {
        folder
            .gradwell(&format!("{command} --model_dir {dir}"))
            .exits(0)
    };
    let eval = read("eval").json();
    for key in ["rows", "loss", "accuracy", "auc"] {
        let gap = eval[key].as_f64().unwrap() - summary["eval"][key].as_f64().unwrap();
        assert!(gap.abs() < 1e-6, "{eval}");
    }
    assert_eq!(read("predict rows.csv").stdout().lines().count(), 401);
    assert!(read("inspect").json().to_string().contains("2000"));
}

#[test]
fn json_logs_are_one_object_a_line() {
    let folder = Folder::new();
    let flags = folder.counting_job(100);
    let mut launch = folder.gradwell(&format!("launch {flags} --log_format json"));
    let log = launch.set("train.step_delay_ms=5").exits(0).log();
    let parse = |line| serde_json::from_str::<Value>(line).expect(line);
    let lines: Vec<_> = log.lines().map(parse).collect();
    let progress = lines.iter().find(|line| line["steps"] == 300).unwrap();
    assert!(progress["step"].is_u64() && progress["examples_per_second"].is_f64());
}

#[test]
#[ignore = "needs script, from Debian's bsdutils"]
fn a_terminal_gets_a_bar() {
    let folder = Folder::new();
    let line = format!(
        "{BINARY} {} --set train.step_delay_ms=5",
        folder.counting_job(100)
    );
    let mut script = folder.command("script", "--quiet --return /dev/null --command");
    let screen = script.arg(line).env("TERM", "xterm").exits(0).stdout();
    assert!(
        screen.contains("/300, ") && !screen.contains(" of 300"),
        "{screen}"
    );
}

#[test]
fn max_steps_is_exact_and_the_last_checkpoints_are_kept() {
    for mode in ["async", "sync"] {
        let folder = Folder::new();
        let mut launch = folder.gradwell(&format!("launch --ps 2 {}", folder.learning_job(400)));
        launch.set("train.max_steps=37 checkpoint.every_steps=10 checkpoint.keep=2");
        let log = launch.set(&format!("train.mode={mode}")).exits(0).log();
        let saves = log.lines().filter(|line| line.contains("saved checkpoint"));
        let steps: Vec<_> = saves
            .filter_map(|line| number_after(line, "step "))
            .collect();
        assert_eq!(steps, [10, 20, 30, 37]);
        assert_eq!(folder.checkpoints().len(), 2);
        assert_eq!(folder.summary()["global_step"], 37);
        assert_eq!(folder.summary()["stop_reason"], "max_steps");
    }
}

#[test]
fn a_diverging_job_fails_and_saves_no_nan() {
    let folder = Folder::new();
    let mut launch = folder.gradwell("launch --config configs/toy.json --model_dir model");
    launch.set("optimizer.learning_rate=1000 checkpoint.every_steps=2");
    launch.exits(1).said("learning_rate");
    assert_eq!(folder.summary()["status"], "failed");
    let saved = folder
        .gradwell("inspect --model_dir model --tensor a")
        .exits(0)
        .stdout();
    assert!(!saved.contains("null") && !saved.contains("NaN"), "{saved}");
}

#[test]
fn a_finished_job_says_so_and_goes_on_with_more_epochs() {
    let folder = Folder::new();
    let flags = folder.counting_job(50);
    for (epochs, command) in [(4, ""), (5, "launch")] {
        let mut run = folder.gradwell(&format!("{command} {flags} --set train.epochs={epochs}"));
        run.exits(0);
        let before = folder.files("model");
        run.exits(0).said("already finished");
        assert_eq!(folder.files("model"), before);
        folder.assert_each_row_counted(epochs);
    }
}

#[test]
fn a_model_dir_of_another_model_or_other_data_is_left_untouched() {
    let folder = Folder::new();
    let flags = folder.learning_job(50);
    folder.gradwell(&flags).exits(0);
    let before = folder.files("model");
    let refused = |sets, reason| {
        for command in ["", "launch"] {
            let mut run = folder.gradwell(&format!("{command} {flags}"));
            run.set(sets).exits(2).said(reason);
            assert_eq!(folder.files("model"), before);
        }
    };
    refused("model.hidden=[9]", "model.hidden");
    let rows = fs::read_to_string(folder.path("rows.csv")).unwrap();
    folder.write("rows.csv", rows.replace("u7,", "u8,"));
    refused("train.epochs=2", "rows.csv");
}

#[test]
fn a_bad_row_is_named_or_counted() {
    let folder = Folder::new();
    let flags = format!("launch {}", folder.counting_job(0));
    folder.write(
        "rows.csv",
        "id,target\n1,1000000\nseven,1000000\n2,1000000\n",
    );
    let refused = folder.gradwell(&flags).exits(2);
    for detail in ["rows.csv", "line 3", "id", "seven"] {
        refused.said(detail);
    }
    folder.gradwell(&flags).set("data.max_bad_rows=1").exits(0);
    assert_eq!(folder.summary()["bad_rows"], 1);
    assert_eq!(folder.summary()["rows_trained"], 6);
}

#[test]
fn damaged_checkpoints_are_passed_over_with_a_warning() {
    let folder = Folder::new();
    let flags = format!("launch --ps 2 {}", folder.counting_job(50));
    folder
        .gradwell(&flags)
        .set("checkpoint.every_steps=50")
        .exits(0);
    let saved = folder.checkpoints();
    fs::write(saved[2].join("manifest.json"), "{\"format\":").unwrap();
    let (part, mut bytes) = folder.files(saved[1].to_str().unwrap()).pop_last().unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(part, bytes).unwrap();
    let run = folder.gradwell(&flags).set("train.epochs=4").exits(0);
    run.said("damaged").said("at step 50\n");
    folder.assert_each_row_counted(4);
}

#[test]
#[ignore = "needs user namespaces and unshare"]
fn a_full_or_read_only_disk_is_named_and_harms_no_checkpoint() {
    for (fault, reason) in [
        ("cat /dev/zero > disk/filler", "full"),
        ("mount -o remount,ro,bind disk", "read-only"),
    ] {
        let folder = Folder::new();
        let run = format!(
            "{BINARY} {} --model_dir disk/model",
            folder.counting_job(50)
        );
        let script = format!(
            "mkdir disk && mount -t tmpfs -o size=1m none disk && {run} || exit 99
             {fault}
             {run} --set train.epochs=4
             code=$?; cp -r disk/model model; exit $code"
        );
        let mut shell = folder.command("unshare", "--map-root-user --mount sh -c");
        shell.arg(script).exits(2).said(reason).said("disk/model");
        assert_eq!(folder.visits("rows.csv"), [3.0; 50]);
    }
}

#[test]
#[ignore = "needs user namespaces and unshare"]
fn a_disk_that_fills_during_training_fails_the_job_and_it_resumes() {
    let folder = Folder::new();
    let flags = folder.counting_job(50) + " --set train.epochs=100";
    let script = format!(
        "mkdir disk && mount -t tmpfs -o size=200k none disk || exit 99
         {BINARY} launch {flags} --model_dir disk/model \
             --set checkpoint.every_steps=10 --set checkpoint.keep=1000
         code=$?; cp -r disk/model model; exit $code"
    );
    let mut shell = folder.command("unshare", "--map-root-user --mount sh -c");
    shell.arg(script).exits(1).said("full").said("disk/model");
    folder
        .gradwell(&flags)
        .exits(0)
        .said("resuming from")
        .never_said("damaged");
    folder.assert_each_row_counted(100);
}

#[test]
#[cfg(target_os = "linux")]
fn memory_does_not_grow_with_the_data() {
    let peak_kilobytes = |rows| {
        let folder = Folder::new();
        let mut run = folder.gradwell(&folder.learning_job(rows));
        run.set("train.epochs=100000 train.batch_size=256");
        let mut run = run.env("GRADWELL_CACHE_MB", "1").start();
        run.wait_for_step(2000);
        let status = fs::read_to_string(format!("/proc/{}/status", run.pid())).unwrap();
        let words = status.split_whitespace().collect::<Vec<_>>().join(" ");
        number_after(&words, "VmHWM: ").unwrap()
    };
    // The three million added rows would take 48 MB.
    let (small, large) = (peak_kilobytes(1_000_000), peak_kilobytes(4_000_000));
    assert!(large < small + 24_000, "{small} kB, then {large} kB");
}
