//! Locks for S3, and for mounts that have none: a held file is rewritten every second.
//!
//! No clocks are compared. A holder is dead once its file has been watched not to change.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{LockGuard, Storage};

const HEARTBEAT: Duration = Duration::from_secs(1);
const DEAD_AFTER: Duration = Duration::from_secs(4);
const POLL_PAUSE: Duration = Duration::from_millis(200);
/// A longer gap between polls may hide an outage, in which a live holder could not write.
const MAX_GAP: Duration = Duration::from_secs(2);
/// How long dropping a guard waits for its file to be deleted.
const RELEASE_LIMIT: Duration = Duration::from_secs(2);

/// What this process knows of each lock, by its place.
static LOCKS: Mutex<BTreeMap<String, LockState>> = Mutex::new(BTreeMap::new());

enum LockState {
    Ours,
    Theirs(Observer),
}

struct Observer {
    content: Bytes,
    observed: Instant,
    unchanged_since: Instant,
    /// One change shows no life: it may be the last write of a holder that was killed meanwhile.
    has_changed: bool,
    is_alive: Option<bool>,
}

impl Observer {
    fn new(content: Bytes, now: Instant) -> Self {
        Self {
            content,
            observed: now,
            unchanged_since: now,
            has_changed: false,
            is_alive: None,
        }
    }

    /// Whether the holder lives, if that can be told yet.
    fn observe(&mut self, content: Bytes, now: Instant) -> Option<bool> {
        let has_no_gap = now - std::mem::replace(&mut self.observed, now) <= MAX_GAP;
        if content != self.content {
            *self = Self {
                has_changed: has_no_gap,
                is_alive: (has_no_gap && self.has_changed).then_some(true),
                ..Self::new(content, now)
            };
        } else if !has_no_gap && self.is_alive != Some(false) {
            *self = Self::new(content, now);
        } else if now - self.unchanged_since >= DEAD_AFTER {
            self.is_alive = Some(false);
        }
        self.is_alive
    }
}

fn place(folder: &impl Storage, name: &str) -> String {
    format!("{}/{name}", folder.describe())
}

pub fn is_locked(folder: &impl Storage, name: &str) -> io::Result<bool> {
    let (place, began) = (place(folder, name), Instant::now());
    if matches!(LOCKS.lock().get(&place), Some(LockState::Ours)) {
        return Ok(true);
    }
    // A server too slow to tell by leaves the holder the benefit of the doubt.
    while began.elapsed() < 5 * DEAD_AFTER {
        let content = match folder.read(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            // A mount says this of a file that was replaced while it was being read.
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => return Ok(true),
            read => read?,
        };
        let first = LockState::Theirs(Observer::new(content.clone(), Instant::now()));
        let is_alive = match LOCKS.lock().entry(place.clone()).or_insert(first) {
            LockState::Ours => Some(true),
            LockState::Theirs(observer) => observer.observe(content, Instant::now()),
        };
        match is_alive {
            Some(is_alive) => return Ok(is_alive),
            None => std::thread::sleep(POLL_PAUSE),
        }
    }
    Ok(true)
}

pub fn lock(folder: &(impl Storage + Clone + 'static), name: &str) -> io::Result<LockGuard> {
    let holder = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    let content = move |beat: u64| format!("{holder:016x} {beat}\n").into_bytes();
    if !folder.create(name, &content(0))? {
        if is_locked(folder, name)? {
            return Err(ErrorKind::WouldBlock.into());
        }
        folder.put(name, &content(0))?;
    }
    let ((stop, stopped), (releasing, released)) = (mpsc::channel(), mpsc::channel());
    let place = place(folder, name);
    LOCKS.lock().insert(place.clone(), LockState::Ours);
    let guard = Guard {
        place,
        stop,
        released: Mutex::new(released),
    };
    let (folder, name) = (folder.clone(), name.to_owned());
    std::thread::Builder::new()
        .name("heartbeat".into())
        .spawn(move || {
            let _releasing = releasing;
            for beat in (1..)
                .take_while(|_| stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout))
            {
                // The holder's own next write reports a server that stays away.
                let _ = folder.put(&name, &content(beat));
            }
            let _ = folder.delete(&name);
        })?;
    Ok(Box::new(guard))
}

struct Guard {
    place: String,
    stop: mpsc::Sender<()>,
    released: Mutex<mpsc::Receiver<()>>,
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.released.get_mut().recv_timeout(RELEASE_LIMIT);
        LOCKS.lock().remove(&self.place);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_polling_without_gaps_tells_whether_the_holder_lives() {
        let start = Instant::now();
        let mut observer = Observer::new("a".into(), start);
        for (second, content, is_alive) in [
            (1, "a", None),
            (2, "last write", None),
            (3, "b", Some(true)),
            (4, "b", Some(true)),
            (60, "b", None),
            (62, "b", None),
            (64, "b", Some(false)),
            (99, "b", Some(false)),
            (200, "c", None),
            (201, "d", None),
            (202, "e", Some(true)),
        ] {
            assert_eq!(
                observer.observe(content.into(), start + Duration::from_secs(second)),
                is_alive,
                "at {second} s"
            );
        }
    }
}
