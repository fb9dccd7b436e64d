//! Starts real `gradwell` processes, in a scratch folder and on free loopback ports.

// Each module of tests uses its own part of the harness.
#![allow(dead_code)]

pub mod caller;
mod endless;
mod process;
mod relay;
pub mod server;
pub mod store;

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;
use tempfile::TempDir;

pub use endless::*;
pub use process::*;
pub use relay::relay;

pub const BINARY: &str = env!("CARGO_BIN_EXE_gradwell");
/// The user's own secret, as the processes of every `Folder` find it.
static USER_SECRET: LazyLock<String> =
    LazyLock::new(|| format!("{:032x}", getrandom::u64().unwrap()));
/// Below the ports that the kernel hands out, so that a port stays free across a restart.
const PORTS: std::ops::Range<u32> = 10_000..32_000;

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn free_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let start = std::process::id().wrapping_mul(997);
    let candidates = PORTS.map(|_| {
        let offset = start.wrapping_add(TAKEN.fetch_add(1, Ordering::Relaxed));
        format!("127.0.0.1:{}", PORTS.start + offset % PORTS.len() as u32)
    });
    let mut free = candidates.filter(|address| TcpListener::bind(address).is_ok());
    free.next().expect("a free port")
}

/// The working directory of a test's processes, with `configs/` and `data/` linked into it.
/// The helpers here take the job's `model_dir` to be `model`.
/// The second folder is their `XDG_STATE_HOME`, so that none writes to the real home folder.
pub struct Folder(TempDir, TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(TempDir::new().unwrap(), TempDir::new().unwrap());
        let token = folder.1.path().join("gradwell/token");
        folder.write(token.to_str().unwrap(), &*USER_SECRET);
        fs::set_permissions(token, fs::Permissions::from_mode(0o600)).unwrap();
        for name in ["configs", "data"] {
            std::os::unix::fs::symlink(repository(name), folder.path(name)).unwrap();
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Any program, run here with a clean environment. `words` are split at spaces.
    pub fn command(&self, program: &str, words: &str) -> Command {
        let mut command = Command::new(program);
        command.args(words.split_whitespace());
        command.current_dir(self.0.path()).env_clear();
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("XDG_STATE_HOME", self.1.path());
        command
    }

    pub fn gradwell(&self, words: &str) -> Command {
        self.command(BINARY, words)
    }

    #[track_caller]
    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).expect(name)).unwrap()
    }

    #[track_caller]
    pub fn summary(&self) -> Value {
        self.read_json("model/summary.json")
    }

    /// Writes `rows.csv` and returns the job flags that run `configs/count_rows.json` on it.
    pub fn counting_job(&self, rows: usize) -> String {
        let lines: String = (0..rows).map(|id| format!("{id},1000000\n")).collect();
        self.write("rows.csv", format!("id,target\n{lines}"));
        "--config configs/count_rows.json --model_dir model --set data.train=rows.csv \
         --set log.every_secs=0.05"
            .to_owned()
    }

    /// Writes `rows.csv` and `job.json`, a small network whose bits show any change in the order
    /// or number of updates, and returns their job flags.
    pub fn learning_job(&self, rows: u64) -> String {
        let line = |row| format!("{},u{},{}\n", row % 13, row % 37, u8::from(row % 13 > 5));
        let lines: String = (0..rows).map(line).collect();
        self.write("rows.csv", format!("x,user,label\n{lines}"));
        let job = serde_json::json!({
            "data": {"train": "rows.csv", "label": {"type": "class"}},
            "features": [{"name": "x", "type": "numeric"}, {"name": "user", "type": "hashed"}],
            "model": {"preset": "mlp", "hidden": [8], "embeddings": {"user": 4}},
            "optimizer": {"type": "adam", "learning_rate": 0.001},
            "train": {"batch_size": 4},
            "log": {"every_secs": 0.05},
        });
        self.write("job.json", job.to_string());
        "--config job.json --model_dir model".to_owned()
    }

    /// Every file under a folder, with its content.
    pub fn files(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = glob::glob(self.path(name).join("**/*").to_str().unwrap()).unwrap();
        let read = |path: PathBuf| Some((path.clone(), fs::read(path).ok()?));
        paths.flatten().filter_map(read).collect()
    }

    /// The folders of the complete checkpoints, oldest first.
    pub fn checkpoints(&self) -> Vec<PathBuf> {
        let files = self.files("model/checkpoints").into_keys();
        let manifests = files.filter(|path| path.ends_with("manifest.json"));
        manifests
            .map(|path| path.parent().unwrap().into())
            .collect()
    }

    /// How often each row of this file was trained by the counting job, by `predict`.
    pub fn visits(&self, file: &str) -> Vec<f64> {
        let mut predict = self.gradwell(&format!("predict --model_dir model {file}"));
        let table = predict.exits(0).stdout();
        let rows = table.lines().skip(1);
        rows.map(|row| row.parse().unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_each_row_counted(&self, epochs: u64) {
        let visits = self.visits("rows.csv");
        let wrong = |&(_, &count): &(usize, &f64)| count != epochs as f64;
        let first_wrong = visits.iter().enumerate().find(wrong);
        assert_eq!(first_wrong, None, "(row, visits) after {epochs} epochs");
        let rows_trained = visits.len() as u64 * epochs;
        assert_eq!(self.summary()["rows_trained"], rows_trained);
    }
}

/// Addresses for a cluster. The test starts its processes one by one.
#[derive(Clone)]
pub struct Cluster<'a> {
    folder: &'a Folder,
    pub hosts: BTreeMap<String, Vec<String>>,
}

impl<'a> Cluster<'a> {
    /// `shape` is like `&[("ps", 1), ("worker", 2)]`.
    pub fn new(folder: &'a Folder, shape: &[(&str, usize)]) -> Self {
        let addresses = |count| (0..count).map(|_| free_address()).collect();
        let roles = shape.iter().map(|&(role, n)| (role.into(), addresses(n)));
        let hosts = roles.collect();
        Self { folder, hosts }
    }

    pub fn address(&self, role: &str, index: usize) -> &str {
        &self.hosts[role][index]
    }

    /// One process's command, with its identity in the host flags and then `words`.
    pub fn node(&self, role: &str, index: usize, words: &str) -> Command {
        let mut line = format!("--job_name {role} --task_index {index} {words}");
        for (role, addresses) in &self.hosts {
            line += &format!(" --{role}_hosts {}", addresses.join(","));
        }
        self.folder.gradwell(&line)
    }

    /// The same, with its identity in `TF_CONFIG`.
    pub fn tf_node(&self, role: &str, index: usize, words: &str) -> Command {
        let task = serde_json::json!({"type": role, "index": index});
        let config = serde_json::json!({"cluster": self.hosts, "task": task});
        let mut command = self.folder.gradwell(words);
        command.env("TF_CONFIG", config.to_string());
        command
    }

    /// Starts every process of a role with the same words.
    pub fn start(&self, role: &str, words: &str) -> Vec<Process> {
        let indices = 0..self.hosts[role].len();
        indices.map(|i| self.node(role, i, words).start()).collect()
    }
}

#[track_caller]
pub fn all_exit<'a>(code: i32, processes: impl IntoIterator<Item = &'a mut Process>) {
    for process in processes {
        process.exits(code);
    }
}
