//! One Python process with its loaders: starting it, asking it, and noticing that it died or hangs.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;
use std::{fmt, fs, thread};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracing::{info, warn};

use crate::distributed::rpc::Secret;

const BOOT: &str = include_str!("child/boot.py");
/// Each comes after those that it imports.
const MODULES: [(&str, &str); 7] = [
    ("channel", include_str!("child/channel.py")),
    ("tensors", include_str!("child/tensors.py")),
    ("loader", include_str!("child/loader.py")),
    ("variables", include_str!("child/variables.py")),
    ("model", include_str!("child/model.py")),
    ("window", include_str!("child/window.py")),
    ("server", include_str!("child/server.py")),
];
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A process that keeps a core busy may be compiling, so it gets this many times its limit.
const BUSY_FACTOR: u32 = 10;
/// A twentieth of a core. Linux reports CPU time in hundredths of a second.
const BUSY_TICKS_PER_SEC: f64 = 5.0;
const MAX_LINE_BYTES: u64 = 16 << 10;

/// The process gave no answer, so a new one may.
#[derive(Debug)]
pub enum Lost {
    Ended(Option<ExitStatus>),
    Hung(Duration),
}

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ended(Some(status)) if status.signal() == Some(libc::SIGKILL) => {
                write!(f, "Python was killed, perhaps for lack of memory")
            }
            Self::Ended(Some(status)) => write!(f, "Python ended with {status}"),
            Self::Ended(None) => write!(f, "Python ended"),
            Self::Hung(time) => write!(f, "Python gave no answer for {} s", time.as_secs()),
        }
    }
}

impl std::error::Error for Lost {}

#[derive(Deserialize)]
struct Mistake {
    message: String,
    traceback: Vec<String>,
}

pub struct Process {
    child: Mutex<Child>,
    /// When this closes, the child kills its whole process group.
    lifeline: UnixStream,
    /// Hangs up after the last line of output.
    output_end: Mutex<mpsc::Receiver<()>>,
}

impl Process {
    /// Gives so many sockets: one to the process itself, and one to each of its loaders.
    pub fn start(
        interpreter: &Path,
        folder: &Path,
        threads: usize,
        memory: RawFd,
        sockets: usize,
    ) -> Result<(Self, Vec<UnixStream>)> {
        let pairs = (0..sockets).map(|_| socket_pair());
        let (ours, theirs): (Vec<_>, Vec<_>) = pairs.collect::<io::Result<_>>()?;
        let inherited = Vec::from_iter(
            [memory]
                .into_iter()
                .chain(theirs.iter().map(AsRawFd::as_raw_fd)),
        );
        let ((lifeline, input), (output, writer)) = (socket_pair()?, io::pipe()?);
        let mut command = Command::new(interpreter);
        command
            .arg("-uc")
            .arg(format!(
                "import sys; exec(sys.stdin.buffer.read({})) # gradwell",
                BOOT.len()
            ))
            .args(inherited.iter().map(RawFd::to_string))
            .current_dir(folder)
            .env("PYTHONHASHSEED", "0")
            .env("PYTHONIOENCODING", "utf-8:backslashreplace")
            .env("OMP_NUM_THREADS", threads.to_string())
            .env("MKL_NUM_THREADS", threads.to_string())
            // What cuBLAS needs to repeat its bits.
            .env("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            .env_remove(Secret::VARIABLE)
            .stdin(OwnedFd::from(input))
            .stdout(writer.try_clone()?)
            .stderr(writer)
            // Ctrl-C is for the worker, which may need the step that is under way.
            .process_group(0);
        // SAFETY: between fork and exec this makes only async-signal-safe calls, on open descriptors.
        unsafe {
            command.pre_exec(move || {
                match inherited
                    .iter()
                    .all(|&fd| libc::fcntl(fd, libc::F_SETFD, 0) == 0)
                {
                    true => Ok(()),
                    false => Err(io::Error::last_os_error()),
                }
            });
        }
        let child = command.spawn().with_context(|| {
            format!(
                "cannot run {}; name a Python that has PyTorch with --python",
                interpreter.display()
            )
        })?;
        drop((command, theirs));
        let (relaying, output_end) = mpsc::channel();
        thread::spawn(move || {
            relay(output);
            drop(relaying);
        });
        let process = Self {
            child: Mutex::new(child),
            lifeline,
            output_end: Mutex::new(output_end),
        };
        let sources = format!("{BOOT}{}\n", serde_json::to_string(&MODULES)?);
        // If it cannot take them, the first call says why.
        let _ = process
            .watch(&process.lifeline, Duration::from_secs(60))
            .write_all(sources.as_bytes());
        Ok((process, ours))
    }

    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// Fails with [`Lost`] if no answer comes within `limit`, or longer while the process is busy.
    pub fn call<T: DeserializeOwned>(
        &self,
        socket: &UnixStream,
        request: &Value,
        payload: &[u8],
        limit: Duration,
    ) -> Result<(T, Vec<u8>)> {
        let mut stream = self.watch(socket, limit);
        let Ok([header, payload]) = stream.exchange(&serde_json::to_vec(request)?, payload) else {
            let status = self.kill();
            bail!(stream.hung_for.map_or(Lost::Ended(status), Lost::Hung));
        };
        let reply: Result<T, Mistake> =
            serde_json::from_slice(&header).context("Python's answer cannot be read")?;
        reply.map(|header| (header, payload)).map_err(|mistake| {
            mistake
                .traceback
                .iter()
                .for_each(|line| warn!("python: {line}"));
            anyhow!(mistake.message)
        })
    }

    fn watch<'a>(&'a self, socket: &'a UnixStream, limit: Duration) -> Watched<'a> {
        Watched {
            process: self,
            socket,
            limit,
            waited: Duration::ZERO,
            samples: 0,
            ticks: 0,
            hung_for: None,
        }
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.child.lock().try_wait(), Ok(None))
    }

    /// Gives its own exit status, if it had ended already.
    pub fn kill(&self) -> Option<ExitStatus> {
        let mut child = self.child.lock();
        let _ = (
            child.kill(),
            self.lifeline.shutdown(std::net::Shutdown::Both),
        );
        // A process inside a driver or a network disk may take any time to go.
        let _ = self.output_end.lock().recv_timeout(10 * POLL_INTERVAL);
        (0..100).find_map(|_| {
            let status = child.try_wait().ok().flatten();
            status.or_else(|| {
                thread::sleep(POLL_INTERVAL / 10);
                None
            })
        })
    }

    /// The CPU time of its process group, which includes any compiler.
    fn cpu_ticks(&self) -> u64 {
        let group = self.id().to_string();
        let ticks = |entry: fs::DirEntry| {
            let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
            let fields = Vec::from_iter(stat.rsplit_once(") ")?.1.split(' '));
            let times = fields.get(11..15).filter(|_| fields[2] == group)?;
            times
                .iter()
                .map(|time| time.parse::<u64>().ok())
                .sum::<Option<u64>>()
        };
        fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(ticks)
            .sum()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The first end is ours, and does not block for long.
fn socket_pair() -> io::Result<(UnixStream, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(POLL_INTERVAL))?;
    ours.set_write_timeout(Some(POLL_INTERVAL))?;
    Ok((ours, theirs))
}

fn relay(output: impl Read) {
    let (mut output, mut line) = (BufReader::new(output), Vec::new());
    while let Ok(1..) = (&mut output)
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut line)
    {
        // Of a progress bar, its last state.
        let text = String::from_utf8_lossy(&line);
        info!(
            "python: {}",
            text.trim_end().rsplit('\r').next().unwrap_or_default()
        );
        line.clear();
    }
}

/// A socket whose reads and writes fail once the process has ended or hangs.
struct Watched<'a> {
    process: &'a Process,
    socket: &'a UnixStream,
    limit: Duration,
    /// Counted in polls, so that a pause of this process is not held against the other.
    waited: Duration,
    /// Of the CPU time, two for each `limit`.
    samples: u32,
    ticks: u64,
    hung_for: Option<Duration>,
}

impl Watched<'_> {
    fn exchange(&mut self, header: &[u8], payload: &[u8]) -> io::Result<[Vec<u8>; 2]> {
        let mut lengths = [header.len() as u64, payload.len() as u64];
        self.write_all(&[bytemuck::bytes_of(&lengths), header].concat())?;
        self.write_all(payload)?;
        self.read_exact(bytemuck::bytes_of_mut(&mut lengths))?;
        let mut parts = lengths.map(|length| vec![0; length as usize]);
        parts
            .iter_mut()
            .try_for_each(|part| self.read_exact(part))?;
        Ok(parts)
    }

    fn retry(
        &mut self,
        mut transfer: impl FnMut(&UnixStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match transfer(self.socket) {
                // A fork of the user's may keep the socket open.
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && !self.process.has_ended() => {}
                outcome => return outcome,
            }
            self.waited += POLL_INTERVAL;
            let period = self.limit / 2;
            if self.waited < period * (self.samples + 1) {
                continue;
            }
            let ticks = self.process.cpu_ticks();
            let used = ticks.abs_diff(std::mem::replace(&mut self.ticks, ticks));
            self.samples += 1;
            let is_idle =
                self.samples > 1 && used as f64 <= BUSY_TICKS_PER_SEC * period.as_secs_f64();
            if is_idle || self.samples >= 2 * BUSY_FACTOR {
                self.hung_for = Some(self.waited);
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Read for Watched<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.read(bytes))
    }
}

impl Write for Watched<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
