//! The signals by which a terminal or a scheduler ends a job.

use std::future::poll_fn;
use std::task::Poll;
use std::{io, mem, ptr};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ, c_int};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Schedulers warn with the last three that the time is nearly up.
const STOPPING: [c_int; 7] = [SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU];

pub struct Signals(Vec<(c_int, Signal)>);

impl Signals {
    pub fn new() -> io::Result<Self> {
        let listen = |number| signal(SignalKind::from_raw(number));
        // Beyond `ulimit -f` a write then fails like any other, and does not kill the process.
        drop(listen(SIGXFSZ)?);
        // `nohup` asks a job to outlive its terminal.
        let numbers = (STOPPING.into_iter()).filter(|&n| n != SIGHUP || !is_ignored(SIGHUP));
        let signals = numbers.map(|number| Ok((number, listen(number)?)));
        signals.collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> c_int {
        poll_fn(|context| {
            for (number, signal) in &mut self.0 {
                if signal.poll_recv(context).is_ready() {
                    return Poll::Ready(*number);
                }
            }
            Poll::Pending
        })
        .await
    }
}

fn is_ignored(number: c_int) -> bool {
    // SAFETY: all zeros are a valid sigaction, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(number, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
