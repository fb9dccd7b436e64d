//! One running `gradwell`: its output, its signals and its exit.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde_json::Value;

/// The longest wait for any one event. Only a failing test meets it.
const PATIENCE: Duration = Duration::from_secs(120);
const LINES_SHOWN_ON_FAILURE: usize = 40;

#[derive(Default)]
struct Output {
    stdout: Vec<String>,
    stderr: Vec<String>,
    closed_pipes: usize,
}

/// Killed when dropped. If the test is failing by then, the end of its log is printed.
pub struct Process {
    child: Child,
    title: String,
    output: Arc<(Mutex<Output>, Condvar)>,
    /// Log lines that earlier waits have passed.
    seen: usize,
    patience: Duration,
}

pub trait Start {
    fn start(&mut self) -> Process;

    /// Runs to the end, which must have this exit code.
    #[track_caller]
    fn exits(&mut self, code: i32) -> Process {
        let mut process = self.start();
        process.exits(code);
        process
    }

    /// Adds `--set` for each space-separated `KEY=VALUE`.
    fn set(&mut self, pairs: &str) -> &mut Self;
}

impl Start for Command {
    fn start(&mut self) -> Process {
        self.stdin(Stdio::null()).process_group(0);
        self.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.spawn().expect("the command starts");
        let output = Arc::default();
        collect(child.stdout.take().unwrap(), &output, |o| &mut o.stdout);
        collect(child.stderr.take().unwrap(), &output, |o| &mut o.stderr);
        let words: Vec<_> = self.get_args().map(|word| word.to_string_lossy()).collect();
        Process {
            child,
            title: words.join(" "),
            output,
            seen: 0,
            patience: PATIENCE,
        }
    }

    fn set(&mut self, pairs: &str) -> &mut Self {
        self.args(pairs.split_whitespace().flat_map(|pair| ["--set", pair]))
    }
}

fn collect(
    pipe: impl Read + Send + 'static,
    output: &Arc<(Mutex<Output>, Condvar)>,
    lines: fn(&mut Output) -> &mut Vec<String>,
) {
    let output = Arc::clone(output);
    thread::spawn(move || {
        for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
            lines(&mut output.0.lock()).push(String::from_utf8_lossy(&line).into_owned());
            output.1.notify_all();
        }
        output.0.lock().closed_pipes += 1;
        output.1.notify_all();
    });
}

impl Process {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Allows each wait this long, for a job that trains for minutes.
    pub fn patient(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    #[track_caller]
    pub fn signal(&mut self, signal: i32) {
        let exited = self.child.try_wait().unwrap();
        assert_eq!(exited, None, "too late to signal `{}`", self.title);
        send_signal(self.pid(), signal);
    }

    /// SIGKILL, which must hit a running process.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(libc::SIGKILL);
        self.exits(128 + libc::SIGKILL);
    }

    /// The next log line that holds `text`. Each wait starts after the line the last one found.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        self.wait_until(text, |line| line.contains(text).then(|| line.to_owned()))
    }

    /// The step of the next progress line that has reached `step`, in either log format.
    #[track_caller]
    pub fn wait_for_step(&mut self, step: u64) -> u64 {
        self.wait_until(&format!("step {step}"), |line| {
            progress_step(line).filter(|&reached| reached >= step)
        })
    }

    #[track_caller]
    pub fn wait_until<T>(&mut self, what: &str, find: impl Fn(&str) -> Option<T>) -> T {
        let deadline = Instant::now() + self.patience;
        let mut output = self.output.0.lock();
        loop {
            while let Some(line) = output.stderr.get(self.seen) {
                self.seen += 1;
                if let Some(found) = find(line) {
                    return found;
                }
            }
            let title = &self.title;
            assert!(output.closed_pipes < 2, "`{title}` ended without {what:?}");
            let late = self.output.1.wait_until(&mut output, deadline).timed_out();
            assert!(!late, "`{title}` did not log {what:?} in time");
        }
    }

    /// Makes later waits ignore everything logged so far.
    pub fn skip_log(&mut self) {
        self.seen = self.output.0.lock().stderr.len();
    }

    /// The exit code as a shell gives it: 128 plus the signal, if one ended the process.
    #[track_caller]
    pub fn wait(&mut self) -> i32 {
        let mut output = self.output.0.lock();
        let open = |output: &mut Output| output.closed_pipes < 2;
        let wait = (self.output.1).wait_while_for(&mut output, open, self.patience);
        assert!(!wait.timed_out(), "`{}` did not exit in time", self.title);
        let status = self.child.wait().unwrap();
        (status.code()).unwrap_or_else(|| 128 + status.signal().unwrap())
    }

    #[track_caller]
    pub fn exits(&mut self, code: i32) -> &mut Self {
        assert_eq!(self.wait(), code, "the exit code of `{}`", self.title);
        self
    }

    /// Asserts that the log so far holds `text`.
    #[track_caller]
    pub fn said(&self, text: &str) -> &Self {
        let title = &self.title;
        assert!(self.log().contains(text), "`{title}` did not say {text:?}");
        self
    }

    #[track_caller]
    pub fn never_said(&self, text: &str) -> &Self {
        assert!(!self.log().contains(text), "`{}` said {text:?}", self.title);
        self
    }

    pub fn log(&self) -> String {
        self.output.0.lock().stderr.join("\n")
    }

    pub fn stdout(&self) -> String {
        self.output.0.lock().stdout.join("\n")
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout()).expect("stdout is one JSON value")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            send_signal(-self.pid(), libc::SIGKILL);
            let _ = self.child.wait();
        }
        if thread::panicking() {
            let output = self.output.0.lock();
            let mut lines = output.stderr.clone();
            lines.dedup_by(|a, b| progress_step(a).and(progress_step(b)).is_some());
            let tail = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_FAILURE)..];
            eprintln!("--- gradwell {}\n{}", self.title, tail.join("\n"));
        }
    }
}

/// Whether a process with this id was there to get the signal.
pub fn send_signal(pid: i32, signal: i32) -> bool {
    // SAFETY: kill takes two integers and touches no memory.
    unsafe { libc::kill(pid, signal) == 0 }
}

/// The number right after `text` in `line`.
pub fn number_after(line: &str, text: &str) -> Option<u64> {
    let rest = line.split_once(text)?.1;
    rest.split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

fn progress_step(line: &str) -> Option<u64> {
    number_after(line, "step ").filter(|_| line.contains("examples/s"))
}
