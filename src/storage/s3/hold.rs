//! Locks on S3, which has none: a held object is rewritten every second.
//!
//! No clocks are compared. A holder is dead once its object has been watched not to change.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::S3;
use crate::storage::{Hold, Storage};

const BEAT: Duration = Duration::from_secs(1);
const DEAD_AFTER: Duration = Duration::from_secs(4);
const LOOK_PAUSE: Duration = Duration::from_millis(200);
/// A longer gap between looks may hide an outage, in which a live holder could not write.
const MAX_GAP: Duration = Duration::from_secs(2);
/// How long dropping a hold waits for its object to be deleted.
const RELEASE_LIMIT: Duration = Duration::from_secs(2);

/// What this process knows of each lock, by URL.
static KNOWN: Mutex<BTreeMap<String, Known>> = Mutex::new(BTreeMap::new());

enum Known {
    Ours,
    Theirs(Watch),
}

struct Watch {
    content: Bytes,
    looked: Instant,
    unchanged_since: Instant,
    verdict: Option<bool>,
}

impl Watch {
    fn new(content: Bytes, now: Instant) -> Self {
        Self {
            content,
            looked: now,
            unchanged_since: now,
            verdict: None,
        }
    }

    /// Whether the holder lives, if that can be told yet.
    fn look(&mut self, content: Bytes, now: Instant) -> Option<bool> {
        let is_unbroken = now - std::mem::replace(&mut self.looked, now) <= MAX_GAP;
        if content != self.content {
            *self = Self {
                verdict: is_unbroken.then_some(true),
                ..Self::new(content, now)
            };
        } else if !is_unbroken && self.verdict != Some(false) {
            *self = Self::new(content, now);
        } else if now - self.unchanged_since >= DEAD_AFTER {
            self.verdict = Some(false);
        }
        self.verdict
    }
}

pub fn is_held(folder: &S3, name: &str) -> io::Result<bool> {
    let (url, began) = (folder.url(name), Instant::now());
    if matches!(KNOWN.lock().get(&url), Some(Known::Ours)) {
        return Ok(true);
    }
    // A server too slow to tell by leaves the holder the benefit of the doubt.
    while began.elapsed() < 5 * DEAD_AFTER {
        let content = match folder.read(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            read => read?,
        };
        let first = Known::Theirs(Watch::new(content.clone(), Instant::now()));
        let verdict = match KNOWN.lock().entry(url.clone()).or_insert(first) {
            Known::Ours => Some(true),
            Known::Theirs(watch) => watch.look(content, Instant::now()),
        };
        match verdict {
            Some(is_alive) => return Ok(is_alive),
            None => std::thread::sleep(LOOK_PAUSE),
        }
    }
    Ok(true)
}

pub fn hold(folder: &S3, name: &str) -> io::Result<Hold> {
    let holder = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    let content = move |beat: u64| format!("{holder:016x} {beat}\n").into_bytes();
    if !folder.create(name, &content(0))? {
        if is_held(folder, name)? {
            return Err(ErrorKind::WouldBlock.into());
        }
        folder.put(name, &content(0))?;
    }
    let ((stop, stopped), (releasing, released)) = (mpsc::channel(), mpsc::channel());
    let url = folder.url(name);
    KNOWN.lock().insert(url.clone(), Known::Ours);
    let held = Held {
        url,
        stop,
        released: Mutex::new(released),
    };
    let (folder, name) = (folder.clone(), name.to_owned());
    std::thread::Builder::new()
        .name("s3-hold".into())
        .spawn(move || {
            let _releasing = releasing;
            for beat in
                (1..).take_while(|_| stopped.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout))
            {
                // The holder's own next write reports a server that stays away.
                let _ = folder.put(&name, &content(beat));
            }
            let _ = folder.delete(&name);
        })?;
    Ok(Box::new(held))
}

struct Held {
    url: String,
    stop: mpsc::Sender<()>,
    released: Mutex<mpsc::Receiver<()>>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.released.get_mut().recv_timeout(RELEASE_LIMIT);
        KNOWN.lock().remove(&self.url);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unbroken_watching_tells_life_or_death() {
        let start = Instant::now();
        let mut watch = Watch::new("a".into(), start);
        for (second, content, verdict) in [
            (1, "a", None),
            (2, "b", Some(true)),
            (4, "b", Some(true)),
            (60, "b", None),
            (62, "b", None),
            (64, "b", Some(false)),
            (99, "b", Some(false)),
            (200, "c", None),
            (201, "d", Some(true)),
        ] {
            assert_eq!(
                watch.look(content.into(), start + Duration::from_secs(second)),
                verdict,
                "at {second} s"
            );
        }
    }
}
