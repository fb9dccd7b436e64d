//! Keeps one Python child running, and makes a call again on a new one if it dies or hangs.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::describe::Module;
use super::memory::{self, Memory};
use super::process::{Lost, Process};
use crate::job::{FreezeSpec, TimeoutSpec};

/// At one call.
const MAX_DEATHS: u32 = 5;
const MAX_HANGS: u32 = 3;
/// Times `timeouts.read_secs`: the least limit for a call, and for the first of its kind in a
/// process, which may compile the model.
const LIMIT: u32 = 2;
const FIRST_LIMIT: u32 = 8;
/// A call may also take this many times as long as the slowest of late.
const SLOWDOWN: u32 = 4;

/// All that makes one child differ from another.
#[derive(PartialEq)]
pub struct Setup {
    pub interpreter: PathBuf,
    pub folder: PathBuf,
    pub source: Arc<Vec<u8>>,
    pub start: Value,
    pub threads: usize,
    pub loaders: usize,
    /// Others wait behind each call, so one that kills the child is made only twice, and one that hangs once.
    pub is_serving: bool,
    pub freeze: FreezeSpec,
    pub timeouts: TimeoutSpec,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Load,
    Train,
    Evaluate,
}

/// The child's main process, which takes one call at a time.
pub struct Compute {
    pub socket: UnixStream,
    pub memory: Memory,
    /// The steps that its local optimizer has made.
    pub local_updates: u64,
}

pub struct Child {
    process: Process,
    pub compute: Mutex<Compute>,
    pub loaders: Vec<Mutex<UnixStream>>,
    has_answered: [AtomicBool; 3],
    /// Why it must be replaced.
    end: OnceLock<String>,
}

pub struct Supervisor {
    pub setup: Setup,
    pub module: Module,
    child: Mutex<Arc<Child>>,
    /// Of each kind of call. It fades, so that one slow step does not excuse a later hang for long.
    slowest: Mutex<[Duration; 3]>,
    is_stopped: AtomicBool,
}

impl Supervisor {
    pub fn start(setup: Setup) -> Result<Self> {
        let (child, module) = setup.with_retries(|| setup.start_child())?;
        Ok(Self {
            setup,
            module,
            child: Mutex::new(child),
            slowest: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        })
    }

    /// Does not wait for a child that is just starting, which dies with this process all the same.
    pub fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        if let Some(child) = self.child.try_lock() {
            child.process.kill();
        }
    }

    pub fn with_child<T>(&self, mut call: impl FnMut(&Child) -> Result<T>) -> Result<T> {
        self.setup.with_retries(|| {
            let outcome = self.living_child().and_then(|child| call(&child));
            ensure!(!self.is_stopped.load(Relaxed), "the process is exiting");
            outcome
        })
    }

    fn living_child(&self) -> Result<Arc<Child>> {
        let mut child = self.child.lock();
        let has_ended = child.end.get().is_some() || child.process.has_ended();
        if has_ended && !self.is_stopped.load(Relaxed) {
            // Its loaders may still run.
            let status = child.process.kill();
            let cause = child.end.get_or_init(|| Lost::Ended(status).to_string());
            warn!("{cause}; starting it again");
            let (new, module) = self.setup.start_child()?;
            ensure!(
                module == self.module,
                "Python was started again, and found other code, data or variables than before; start the job again"
            );
            *child = new;
        }
        Ok(child.clone())
    }

    /// The flat vector as `model()` fills it.
    pub fn first_values(&self) -> Result<Vec<f32>> {
        loop {
            let child = self.with_child(|_| self.living_child())?;
            match child.compute.lock().memory.first_values() {
                Some(values) => return Ok(values),
                None => child
                    .end
                    .get_or_init(|| "Python no longer has the first values".into()),
            };
        }
    }

    pub fn call<T: DeserializeOwned>(
        &self,
        child: &Child,
        socket: &UnixStream,
        kind: Kind,
        request: &Value,
        payload: &[u8],
    ) -> Result<(T, Vec<u8>)> {
        let (has_answered, start) = (&child.has_answered[kind as usize], Instant::now());
        let factor = if has_answered.load(Relaxed) {
            LIMIT
        } else {
            FIRST_LIMIT
        };
        let least = Duration::from_secs_f64(self.setup.timeouts.read_secs) * factor;
        let limit = least.max(self.slowest.lock()[kind as usize] * SLOWDOWN);
        let reply = child.process.call(socket, request, payload, limit);
        let slowest = &mut self.slowest.lock()[kind as usize];
        match reply.as_ref().map_err(|error| error.downcast_ref()) {
            Ok(_) => {
                has_answered.store(true, Relaxed);
                *slowest = start.elapsed().max(*slowest * 7 / 8);
            }
            Err(Some(lost @ Lost::Ended(_))) => drop(child.end.set(lost.to_string())),
            Err(Some(lost @ Lost::Hung(_))) => {
                child.end.get_or_init(|| lost.to_string());
                // It may only have been slow, so the next try gets twice as long.
                if !self.setup.is_serving {
                    *slowest = limit * 2 / SLOWDOWN;
                }
            }
            Err(None) => {}
        }
        reply
    }
}

impl Setup {
    fn with_retries<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        let (mut deaths, mut hangs) = (0, 0);
        loop {
            let lost = match call().map_err(anyhow::Error::downcast::<Lost>) {
                Ok(value) => return Ok(value),
                Err(error) => error?,
            };
            match lost {
                Lost::Ended(_) => deaths += 1,
                Lost::Hung(_) => hangs += 1,
            }
            ensure!(
                !self.is_serving || (hangs == 0 && deaths == 1),
                "{lost}; it is started again for the next request"
            );
            ensure!(
                deaths < MAX_DEATHS,
                "{lost}, {deaths} times at one call; see its output above, and whether the model and train.batch_size fit the memory"
            );
            ensure!(
                hangs < MAX_HANGS,
                "{lost}, after {hangs} tries of one call; if the code is only slow, raise timeouts.read_secs"
            );
        }
    }

    fn start_child(&self) -> Result<(Arc<Child>, Module)> {
        let file = memory::empty_file()?;
        let (process, mut sockets) = Process::start(
            &self.interpreter,
            &self.folder,
            self.threads,
            file.as_raw_fd(),
            1 + self.loaders,
        )?;
        // The user's file may download a model or prepare its data.
        let (socket, limit) = (
            sockets.remove(0),
            Duration::from_secs_f64(self.timeouts.stall_secs),
        );
        let module: Module = match process.call(&socket, &self.start, &self.source, limit) {
            Ok((module, _)) => module,
            Err(error) => match error.downcast_ref() {
                Some(Lost::Ended(Some(status))) if status.code().is_some() => bail!(
                    "{} ended with {status} before it had built the model; --python must name Python 3.9 or later",
                    self.interpreter.display()
                ),
                Some(lost @ Lost::Hung(_)) => {
                    bail!("{lost} (timeouts.stall_secs) while it built the datasets and the model")
                }
                _ => return Err(error),
            },
        };
        let memory = Memory::new(&file, &module.variables(&self.freeze))?;
        let bind = json!({"op": "bind", "places": memory.places});
        process.call::<IgnoredAny>(&socket, &bind, &[], limit)?;
        let (pid, Module { torch, device, .. }) = (process.id(), &module);
        info!(
            python_pid = pid,
            "started Python, pid {pid}: PyTorch {torch} on {device}, model.threads {}",
            self.threads
        );
        let compute = Compute {
            socket,
            memory,
            local_updates: 0,
        };
        let child = Child {
            process,
            compute: Mutex::new(compute),
            loaders: sockets.into_iter().map(Mutex::new).collect(),
            has_answered: Default::default(),
            end: OnceLock::new(),
        };
        Ok((Arc::new(child), module))
    }
}
