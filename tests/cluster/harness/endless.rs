//! A job that trains until the test ends it, so that no fault can come too late on any machine.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::process::Command;
use std::thread;

use super::*;

const ROWS: u64 = 200;
/// Async leases reach at most this many epochs beyond the count of finished steps.
const EPOCHS_AHEAD: u64 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// The counting job, audited by its predictions.
    Async,
    /// A small network, audited by the bits of an undisturbed process.
    Sync,
}

/// Its processes go by names like `ps 0`.
pub struct Endless<'a> {
    pub folder: &'a Folder,
    pub cluster: Cluster<'a>,
    /// Given to every process.
    pub flags: String,
    mode: Mode,
    processes: BTreeMap<String, Process>,
}

/// Runs `test` in both modes at once, on a cluster that is training. `sets` are keys of the job.
pub fn in_both_modes(shape: &[(&str, usize)], sets: &str, test: impl Fn(&mut Endless) + Sync) {
    thread::scope(|scope| {
        for (mode, name) in [(Mode::Async, "async"), (Mode::Sync, "sync")] {
            let test = &test;
            let run = move || {
                let folder = Folder::new();
                let mut job = Endless::new(&folder, mode, shape, sets);
                job.start_all();
                test(&mut job);
            };
            let thread = thread::Builder::new().name(name.into());
            thread.spawn_scoped(scope, run).unwrap();
        }
    });
}

impl<'a> Endless<'a> {
    /// Starts nothing yet.
    pub fn new(folder: &'a Folder, mode: Mode, shape: &[(&str, usize)], sets: &str) -> Self {
        let mut flags = match mode {
            Mode::Async => folder.counting_job(ROWS as usize),
            Mode::Sync => folder.learning_job(ROWS) + " --set train.batches_per_step=4",
        };
        let sets = format!("train.epochs=100000 train.step_delay_ms=5 {sets}");
        flags.extend(sets.split_whitespace().map(|set| format!(" --set {set}")));
        Self {
            folder,
            cluster: Cluster::new(folder, shape),
            flags,
            mode,
            processes: BTreeMap::new(),
        }
    }

    pub fn command(&self, name: &str) -> Command {
        let (role, index) = name.split_once(' ').unwrap();
        self.cluster.node(role, index.parse().unwrap(), &self.flags)
    }

    pub fn start(&mut self, name: &str) -> &mut Process {
        self.start_as(name, &mut self.command(name))
    }

    pub fn start_as(&mut self, name: &str, command: &mut Command) -> &mut Process {
        self.processes.insert(name.into(), command.start());
        &mut self[name]
    }

    /// Starts whatever is not running, and waits until every worker trains.
    pub fn start_all(&mut self) {
        let mut workers = 0;
        for (role, addresses) in self.cluster.hosts.clone() {
            for name in (0..addresses.len()).map(|index| format!("{role} {index}")) {
                workers += usize::from(role == "worker" || role == "chief");
                if !self.processes.contains_key(&name) {
                    self.start(&name);
                }
            }
        }
        let mut leaders = ["coordinator 0", "chief 0", "worker 0"].into_iter();
        let leader = leaders.find(|name| self.processes.contains_key(*name));
        self.trains(leader.unwrap(), workers);
    }

    /// Waits until this leader shows steps made by this many workers, and returns the last step.
    #[track_caller]
    pub fn trains(&mut self, leader: &str, workers: usize) -> u64 {
        let leader = &mut self[leader];
        leader.skip_log();
        let line = leader.wait_for(&format!("workers: {workers}"));
        leader.wait_for_step(number_after(&line, "step ").unwrap() + 10)
    }

    /// Takes a process out of the job's care.
    pub fn take(&mut self, name: &str) -> Process {
        self.processes.remove(name).expect(name)
    }

    #[track_caller]
    pub fn kill(&mut self, name: &str) {
        self.take(name).kill();
    }

    #[track_caller]
    pub fn signal_all(&mut self, signal: i32) {
        for process in self.processes.values_mut() {
            process.signal(signal);
        }
    }

    #[track_caller]
    pub fn all_exit(&mut self, code: i32) -> BTreeMap<String, Process> {
        all_exit(code, self.processes.values_mut());
        std::mem::take(&mut self.processes)
    }

    /// SIGTERM to the whole job. Returns the step at which it stopped.
    #[track_caller]
    pub fn stop(&mut self) -> u64 {
        self.signal_all(libc::SIGTERM);
        let _shown_on_failure = self.all_exit(143);
        let summary = self.folder.summary();
        assert_eq!(summary["status"], "stopped");
        assert!(summary["weights_sha256"].is_string(), "no last checkpoint");
        summary["global_step"].as_u64().unwrap()
    }

    /// Stops the job, has one process train it a little further, and checks the weights.
    #[track_caller]
    pub fn audit(&mut self, recoveries: u64) {
        let step = self.stop();
        let alone = |more: String| {
            let flags = format!("{} --set train.step_delay_ms=0 {more}", self.flags);
            self.folder.gradwell(&flags).exits(0)
        };
        let epochs = step / ROWS + EPOCHS_AHEAD;
        let end = match self.mode {
            Mode::Async => format!("--set train.epochs={epochs}"),
            Mode::Sync => format!("--set train.max_steps={}", step + 5),
        };
        let resumed = alone(end.clone());
        resumed.said(&format!("at step {step}\n"));
        assert_eq!(resumed.json()["recoveries"], recoveries);
        if self.mode == Mode::Async {
            return self.folder.assert_each_row_counted(epochs);
        }
        let undisturbed = alone(end + " --model_dir undisturbed").json();
        assert_eq!(
            resumed.json()["weights_sha256"],
            undisturbed["weights_sha256"]
        );
    }
}

impl Index<&str> for Endless<'_> {
    type Output = Process;

    fn index(&self, name: &str) -> &Process {
        &self.processes[name]
    }
}

impl IndexMut<&str> for Endless<'_> {
    fn index_mut(&mut self, name: &str) -> &mut Process {
        self.processes.get_mut(name).expect(name)
    }
}
