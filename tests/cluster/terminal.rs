//! What a shell does to a job: signals, a closed terminal, pipes that nobody reads, and `ulimit`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use libc::{SIGHUP, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
use serde_json::json;

use crate::harness::*;

const ENDLESS: &str = "train.epochs=100000 train.step_delay_ms=5";

/// Runs `test` on one process and on `launch` at once, each with the flags of a counting job.
fn alone_and_launched(test: impl Fn(&Folder, &str) + Sync) {
    thread::scope(|scope| {
        for command in ["", "launch"] {
            let test = &test;
            scope.spawn(move || {
                let folder = Folder::new();
                test(&folder, &format!("{command} {}", folder.counting_job(100)));
            });
        }
    });
}

/// Whatever the tests themselves were started with.
fn on_hangup(command: &mut Command, action: libc::sighandler_t) -> &mut Command {
    // SAFETY: one async-signal-safe call.
    unsafe {
        command.pre_exec(move || {
            libc::signal(SIGHUP, action);
            Ok(())
        })
    }
}

/// For a process whose output the harness does not read.
#[track_caller]
fn exit_code(mut child: Child) -> Option<i32> {
    let (pid, (sender, ended)) = (child.id() as i32, mpsc::channel());
    thread::spawn(move || sender.send(child.wait().unwrap().code()));
    let code = ended.recv_timeout(Duration::from_secs(120));
    code.inspect_err(|_| assert!(send_signal(pid, SIGKILL)))
        .expect("it exits in time")
}

/// The end that a person sees, and the one that a program gets.
fn terminal() -> (File, File) {
    let open = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    // SAFETY: system calls on plain numbers, and nothing else owns the new descriptors.
    unsafe {
        let screen = libc::posix_openpt(open);
        assert!(screen >= 0 && libc::unlockpt(screen) == 0);
        let device = libc::ioctl(screen, libc::TIOCGPTPEER, open);
        assert!(device >= 0);
        (File::from_raw_fd(screen), File::from_raw_fd(device))
    }
}

fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    // SAFETY: a system call on a descriptor that we own.
    let size = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) };
    writer.write_all(&vec![b'x'; size as usize]).unwrap();
    (reader, writer)
}

#[track_caller]
fn assert_saved(folder: &Folder) {
    let summary = folder.summary();
    assert!(summary["global_step"].as_u64() > Some(0), "{summary}");
    assert!(summary["weights_sha256"].is_string(), "{summary}");
}

#[test]
fn every_signal_that_ends_a_job_saves_it() {
    alone_and_launched(|folder, flags| {
        let mut saved = 0;
        for signal in [SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU] {
            let mut command = folder.gradwell(flags);
            let mut job = on_hangup(&mut command, libc::SIG_DFL).set(ENDLESS).start();
            let seen = job.wait_for_step(saved + 1);
            job.signal(signal);
            job.exits(143);
            assert_saved(folder);
            saved = folder.summary()["global_step"].as_u64().unwrap();
            assert!(saved >= seen, "signal {signal}");
        }
    });
}

#[test]
fn a_closed_terminal_saves_the_job() {
    alone_and_launched(|folder, flags| {
        let (screen, device) = terminal();
        let mut command = folder.gradwell(flags);
        command.set(ENDLESS).set("checkpoint.every_steps=20");
        command.stdin(device.try_clone().unwrap());
        command.stdout(device.try_clone().unwrap()).stderr(device);
        // SAFETY: two async-signal-safe calls.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        let job = on_hangup(&mut command, libc::SIG_DFL).spawn().unwrap();
        drop(command);
        let mut lines = BufReader::new(screen).lines();
        assert!(lines.any(|line| line.unwrap().contains("saved checkpoint")));
        drop(lines);
        assert_eq!(exit_code(job), Some(143));
        assert_saved(folder);
    });
}

#[test]
fn under_nohup_the_job_outlives_its_terminal() {
    alone_and_launched(|folder, flags| {
        let mut command = folder.gradwell(flags);
        let mut job = on_hangup(&mut command, libc::SIG_IGN).set(ENDLESS).start();
        job.wait_for_step(1);
        job.signal(SIGHUP);
        job.skip_log();
        let step = job.wait_for_step(1);
        job.wait_for_step(step + 50);
        job.never_said("stop");
    });
}

#[test]
fn a_job_finishes_although_nobody_reads_its_output() {
    alone_and_launched(|folder, flags| {
        let (stdout, stderr) = (full_pipe(), full_pipe());
        let mut command = folder.gradwell(flags);
        let job = command.stdout(stdout.1).stderr(stderr.1).spawn().unwrap();
        assert_eq!(exit_code(job), Some(0));
        folder.assert_each_row_counted(3);
    });
}

#[test]
fn an_unread_stdout_keeps_back_neither_the_log_nor_a_stop() {
    alone_and_launched(|folder, flags| {
        let (_unread, stdout) = full_pipe();
        let mut command = folder.gradwell(flags);
        command.set(r#"model.watch=["output"] log.watch_every_steps=1"#);
        command.set(ENDLESS).stdout(stdout).stderr(Stdio::piped());
        let mut job = command.spawn().unwrap();
        let log = BufReader::new(job.stderr.take().unwrap());
        let mut log = log.lines().map(Result::unwrap);
        assert!(
            log.any(|line| line.contains("examples/s") && number_after(&line, "step ") > Some(9))
        );
        assert!(send_signal(job.id() as i32, SIGTERM));
        assert_eq!(exit_code(job), Some(143));
        assert!(log.any(|line| line.contains("nobody reads stdout")));
        assert_saved(folder);
    });
}

fn limited(folder: &Folder, ulimit: &str, flags: &str) -> Command {
    let mut shell = folder.command("bash", "-c");
    shell.arg(format!(r#"ulimit {ulimit} && exec "$0" "$@""#));
    shell.arg(BINARY).args(flags.split_whitespace());
    shell
}

/// Each id takes 16 kB.
fn write_wide_job(folder: &Folder, rows: usize) -> &'static str {
    let rows: String = (0..rows).map(|id| format!("{id},{}\n", id % 2)).collect();
    folder.write("rows.csv", format!("id,label\n{rows}"));
    let job = json!({
        "data": {"train": "rows.csv", "label": {"type": "class"}},
        "features": [{"name": "id", "type": "identity"}],
        "model": {"preset": "mlp", "hidden": [1], "embedding_dim": 2048},
        "optimizer": {"type": "adagrad"},
        "train": {"epochs": 1, "batch_size": 50},
    });
    folder.write("job.json", job.to_string());
    "--config job.json --model_dir model --threads 1"
}

#[test]
fn a_table_that_outgrows_ulimit_stops_with_a_checkpoint() {
    for (command, ulimit) in [("launch", "-v 400000"), ("", "-d 300000")] {
        let folder = Folder::new();
        let flags = format!("{command} {}", write_wide_job(&folder, 40_000));
        limited(&folder, ulimit, &flags)
            .exits(1)
            .said(&format!("all that ulimit {ulimit} leaves it"))
            .said("The job is saved at step");
        assert_saved(&folder);
    }
}

#[test]
fn any_other_refused_allocation_stops_with_a_checkpoint_too() {
    let folder = Folder::new();
    // A row takes 2 MB. Training has two, and a batch of the evaluation hundreds.
    let flags = write_wide_job(&folder, 1000);
    folder.write("few.csv", "id,label\n1,0\n2,1\n");
    let sets = "data.train=few.csv data.eval=rows.csv model.hidden=[1,500000] train.epochs=9 \
                train.batch_size=1000 evaluate.every_steps=2";
    limited(&folder, "-v 500000", flags)
        .set(sets)
        .exits(1)
        .said("saved checkpoint")
        .said("error: out of memory under ulimit -v 500000");
    assert_saved(&folder);
    assert_eq!(folder.summary()["status"], "failed");
    assert_eq!(folder.summary()["exit_code"], 1);
}

#[test]
fn a_file_beyond_ulimit_is_an_error_that_names_it() {
    let folder = Folder::new();
    let flags = write_wide_job(&folder, 100);
    limited(&folder, "-f 500", flags)
        .exits(1)
        .said(".safetensors (File too large");
}

/// It would clear the screen, retitle the window, and pass for an error of ours.
const HOSTILE: &str = "\x1b[2J\u{9b}0;x\x07\r\nerror: forged";

#[track_caller]
fn assert_harmless(text: &str) {
    let is_raw = |c: char| c.is_control() && c != '\n';
    assert!(!text.contains(is_raw), "{text:?}");
    assert!(!text.contains("\nerror: forged"), "{text:?}");
    assert!(!text.contains("] error: forged"), "{text:?}");
}

#[test]
fn names_never_reach_the_terminal_raw() {
    let folder = Folder::new();
    let file = format!("rows{HOSTILE}.csv");
    let row = |row: usize| format!("\"c{}{HOSTILE}\",\"k{}{HOSTILE}\"\n", row % 6, row % 3);
    let rows = String::from_iter((0..30).map(row));
    folder.write(&file, format!("\"x{HOSTILE}\",\"y{HOSTILE}\"\n{rows}"));
    let run = |words: &str, last: &[&str], code| {
        let process = folder.gradwell(words).args(last).exits(code);
        let shown = format!("\n{}\n{}", process.log(), process.stdout());
        assert_harmless(&shown);
        assert!(shown.contains(r"\nerror: forged"), "{words}: {shown}");
        process
    };
    let mut job = run("init --label -1", &[&file], 0).json();
    assert_eq!(job["data"]["label"]["column"], format!("y{HOSTILE}"));
    job["train"] = json!({"epochs": 1});
    folder.write("job.json", job.to_string());
    let model = format!("model{HOSTILE}");
    run("check --config job.json", &[], 0);
    run("launch --config job.json --model_dir", &[&model], 0);
    run("--log_format json --model_dir", &[&model], 0);
    run("inspect --model_dir", &[&model], 0);
    run("eval --model_dir", &[&model, &file], 0);
    run("eval --model_dir", &[&model, &file, &file], 2);
    run("status --model_dir", &[&model], 0);
    for format in ["csv", "jsonl"] {
        let mut predict = folder.gradwell(&format!("predict --format {format} --model_dir"));
        predict.args([&model, &file]);
        assert!(
            predict.exits(0).stdout().contains('\u{9b}'),
            "a pipe gets the data"
        );
        let (screen, device) = terminal();
        let child = predict.stdout(device).spawn().unwrap();
        drop(predict);
        let lines = Vec::from_iter(BufReader::new(screen).lines().map_while(Result::ok));
        assert_eq!(exit_code(child), Some(0));
        assert_eq!(lines.len(), 30 + usize::from(format == "csv"));
        assert_harmless(&lines.join("\n"));
    }
    folder.write(&file, "a,b\n1,2\n");
    run("check --config job.json", &[], 2);
    run("--config job.json", &[], 2);
}
