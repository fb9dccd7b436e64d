//! One child process: starting it, signalling it and learning how it ended.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Command;
use tokio::sync::mpsc;

use super::relay::relay;
use super::supervisor::{Signal, Termination};
use crate::cli::FAILED;
use crate::cluster::Identity;
use crate::distributed::rpc::Secret;
use crate::report::logging::Format;
use crate::report::output;

pub(super) struct Spawner {
    pub program: PathBuf,
    pub flags: Vec<OsString>,
    pub secret: Secret,
    pub gpus: BTreeMap<Identity, String>,
    /// The one process that gets `--http`, since they cannot share an address.
    pub http: Option<(Identity, String)>,
    pub log_format: Format,
}

pub(super) struct Child {
    pub pid: u32,
    signals: mpsc::Sender<Signal>,
}

impl Spawner {
    /// Reports to `exits` once the child has ended and its last log line is out.
    pub fn start(
        &self,
        who: Identity,
        exits: mpsc::Sender<(Identity, Termination)>,
    ) -> Result<Child> {
        let mut command = Command::new(&self.program);
        command
            .args(["--job_name", who.role.name()])
            .args(["--task_index", &who.index.to_string()])
            .args(&self.flags)
            .env(Secret::VARIABLE, self.secret.reveal())
            .envs(self.gpus.get(&who).map(|gpu| (super::gpus::VARIABLE, gpu)))
            .env_remove("TF_CONFIG")
            .env_remove("CLUSTER_SPEC")
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            // Out of the terminal's group, so that Ctrl-C reaches a child once, through us.
            .process_group(0)
            .kill_on_drop(true);
        if let Some((_, address)) = self.http.as_ref().filter(|(leader, _)| *leader == who) {
            command.arg(format!("--http={address}"));
        }
        #[cfg(target_os = "linux")]
        die_with_parent(&mut command);
        let mut process = (command.spawn())
            .with_context(|| format!("cannot start {who} from {}", self.program.display()))?;
        let pid = process.id().expect("it has not been waited for");
        let log = process.stderr.take().expect("stderr is piped");
        let relaying = relay(who, self.log_format, log, output::log);
        // A child is sent each of the two signals at most once.
        let (signals, requests) = mpsc::channel(2);
        tokio::spawn(async move {
            let (termination, ()) = tokio::join!(wait(process, requests), relaying);
            let _ = exits.send((who, termination)).await;
        });
        Ok(Child { pid, signals })
    }
}

impl Child {
    /// Does nothing if the child has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = self.signals.try_send(signal);
    }
}

/// Signals are sent from here, where the pid cannot yet have passed to another process.
async fn wait(
    mut process: tokio::process::Child,
    mut requests: mpsc::Receiver<Signal>,
) -> Termination {
    let status = loop {
        let signal = tokio::select! {
            status = process.wait() => break status.ok(),
            Some(signal) = requests.recv() => signal,
        };
        let numbers: &[i32] = match signal {
            // A suspended child has to run in order to exit.
            Signal::Terminate => &[libc::SIGTERM, libc::SIGCONT],
            Signal::Kill => &[libc::SIGKILL],
        };
        let Some(pid) = process.id() else { continue };
        for &number in numbers {
            // SAFETY: a system call on plain numbers; std can send only SIGKILL.
            unsafe { libc::kill(pid.cast_signed(), number) };
        }
    };
    match status.and_then(|status| status.signal()) {
        Some(number) => Termination::Killed(number),
        None => {
            let code = status.and_then(|status| u8::try_from(status.code()?).ok());
            Termination::Exited(code.unwrap_or(FAILED))
        }
    }
}

/// Has the kernel kill the child when the calling thread ends, even if we are killed outright.
#[cfg(target_os = "linux")]
fn die_with_parent(command: &mut Command) {
    let parent = std::process::id();
    // SAFETY: between fork and exec this makes two async-signal-safe calls and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) != 0 {
                return Err(io::Error::last_os_error());
            }
            if libc::getppid().cast_unsigned() != parent {
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            }
            Ok(())
        });
    }
}
