//! Tensors between processes on one machine: the stream carries a message, and its blobs
//! lie in memory that both have mapped. That is one copy, where a socket takes four.
//!
//! Each direction of a link has its own arena. The sender offers it beside its first large message,
//! and uses it once the receiver has marked it as accepted. Whatever goes wrong, or does not fit,
//! messages simply stay on the stream.
//!
//! An arena is a flag, then regions. A region is a flag, which the receiver clears when it has
//! dropped the message's last tensor, then the tensors.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use memmap2::MmapRaw;

use crate::cluster::mappable_bytes;
use crate::distributed::protocol::MemoryOffer;

/// Address space. Only the pages that have been used take memory, and the lowest are used first.
const ARENA_BYTES: usize = 128 << 20;
/// Smaller tensors are as cheap on the stream.
pub(super) const MIN_SHARED_BYTES: usize = 32 << 10;
/// Flags and tensors each start a cache line.
const LINE: usize = 64;

struct Arena(MmapRaw);

impl Arena {
    fn map(file: &File) -> Result<Self> {
        ensure!(
            mappable_bytes().is_none_or(|left| left > 16 * ARENA_BYTES as u64),
            "ulimit leaves too little address space"
        );
        Ok(Self(MmapRaw::map_raw(file)?))
    }

    fn flag(&self, at: usize) -> &AtomicU32 {
        assert!(at.is_multiple_of(LINE) && at < ARENA_BYTES);
        // SAFETY: the place is aligned and inside the mapping, which lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.0.as_mut_ptr().add(at).cast()) }
    }
}

fn label(name: u64) -> String {
    format!("gradwell-{name:016x}")
}

pub(super) struct Sender {
    arena: Arena,
    /// Open until the receiver has opened it too.
    offered: Option<File>,
    /// Ascending.
    regions: Vec<Range<usize>>,
}

impl Sender {
    pub fn new() -> Result<(Self, MemoryOffer)> {
        let name = getrandom::u64()?;
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: a system call that only reads the name.
        let fd =
            checked(unsafe { libc::memfd_create(CString::new(label(name))?.as_ptr(), flags) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(ARENA_BYTES as u64)?;
        // SAFETY: a system call on a descriptor that we own.
        checked(unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) })?;
        let sender = Self {
            arena: Arena::map(&file)?,
            offered: Some(file),
            regions: Vec::new(),
        };
        let (pid, fd) = (std::process::id(), fd as u32);
        Ok((sender, MemoryOffer { pid, fd, name }))
    }

    /// Copies the tensors into a free region and gives its start, if the receiver can read it there.
    pub fn place(&mut self, blobs: &[&[u8]]) -> Option<u64> {
        if self.arena.flag(0).load(Ordering::Acquire) == 0 {
            return None;
        }
        self.offered = None;
        let lengths = blobs.iter().map(|blob| blob.len());
        let start = self.reserve(region_bytes(lengths.clone())?)?;
        for (blob, place) in blobs.iter().zip(places(lengths)) {
            // SAFETY: the region lies inside the mapping, and the receiver has let go of it.
            unsafe {
                let out = self.arena.0.as_mut_ptr().add(start + place.start);
                out.copy_from_nonoverlapping(blob.as_ptr(), place.len());
            }
        }
        self.arena.flag(start).store(1, Ordering::Release);
        Some(start as u64)
    }

    fn reserve(&mut self, bytes: usize) -> Option<usize> {
        let arena = &self.arena;
        (self.regions).retain(|region| arena.flag(region.start).load(Ordering::Acquire) != 0);
        let (mut start, mut index) = (LINE, 0);
        while let Some(next) = self.regions.get(index)
            && next.start - start < bytes
        {
            (start, index) = (next.end, index + 1);
        }
        (bytes <= ARENA_BYTES - start).then(|| {
            self.regions.insert(index, start..start + bytes);
            start
        })
    }
}

pub(super) struct Receiver(Arc<Arena>);

impl Receiver {
    /// Works only for a process of the same user that this one can see.
    pub fn accept(offer: &MemoryOffer) -> Result<Self> {
        let path = format!("/proc/{}/fd/{}", offer.pid, offer.fd);
        // The random name proves that this is the sender's, and no other file is ever opened.
        let expected = format!("/memfd:{} (deleted)", label(offer.name));
        ensure!(
            fs::read_link(&path)?.as_os_str() == &*expected,
            "{path} is another file"
        );
        let mut options = File::options();
        options.read(true).write(true);
        let file = (options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)).open(&path)?;
        // SAFETY: a system call on a descriptor that we own.
        let seals = checked(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) })?;
        // Reading beyond the end of a mapped file would kill the process.
        ensure!(seals & libc::F_SEAL_SHRINK != 0, "{path} could shrink");
        let arena = Arena::map(&file)?;
        ensure!(arena.0.len() == ARENA_BYTES, "{path} has another size");
        arena.flag(0).store(1, Ordering::Release);
        Ok(Self(Arc::new(arena)))
    }

    /// The tensors of these sizes in the region at `start`, without a copy.
    pub fn take(&self, start: u64, sizes: &[u64]) -> Result<Vec<Bytes>> {
        let lengths = sizes.iter().map(|&size| size as usize);
        let start = start as usize;
        let len = region_bytes(lengths.clone())
            .filter(|&len| start.is_multiple_of(LINE) && start <= ARENA_BYTES - len)
            .context("a message lies outside the shared memory")?;
        // Orders our reads after the sender's writes.
        self.0.flag(start).load(Ordering::Acquire);
        let arena = self.0.clone();
        let region = Bytes::from_owner(Region { arena, start, len });
        let blob = |place: Range<usize>| region.slice(place.start - LINE..place.end - LINE);
        Ok(places(lengths).map(blob).collect())
    }
}

struct Region {
    arena: Arc<Arena>,
    start: usize,
    len: usize,
}

impl AsRef<[u8]> for Region {
    /// All but the flag.
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the region was checked to lie inside the mapping, and its sender, a process of
        // our own user, does not write to it until its flag is cleared.
        unsafe {
            let tensors = self.arena.0.as_ptr().add(self.start + LINE);
            std::slice::from_raw_parts(tensors, self.len - LINE)
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.arena.flag(self.start).store(0, Ordering::Release);
    }
}

/// `None` if no arena could hold it.
fn region_bytes(mut lengths: impl Iterator<Item = usize>) -> Option<usize> {
    lengths.try_fold(LINE, |bytes, len| {
        let bytes = bytes.checked_add(len.checked_next_multiple_of(LINE)?)?;
        (bytes <= ARENA_BYTES).then_some(bytes)
    })
}

/// Where each tensor lies in its region.
fn places(lengths: impl Iterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    lengths.scan(LINE, |next, len| {
        let start = *next;
        *next += len.next_multiple_of(LINE);
        Some(start..start + len)
    })
}

fn checked(result: i32) -> io::Result<i32> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Sender, Receiver) {
        let (mut sender, offer) = Sender::new().unwrap();
        assert_eq!(
            sender.place(&[]),
            None,
            "nothing is placed before it is accepted"
        );
        (sender, Receiver::accept(&offer).unwrap())
    }

    #[test]
    fn a_region_is_used_again_only_when_its_last_tensor_is_dropped() {
        let (mut sender, receiver) = pair();
        let blobs = |value: &'static [u8; 100]| [&value[..], &[], &[7; 3]];
        let first = sender.place(&blobs(&[1; 100])).unwrap();
        let mut received = receiver.take(first, &[100, 0, 3]).unwrap();
        assert_eq!(received, blobs(&[1; 100]));
        received.truncate(1);
        assert!(sender.place(&blobs(&[2; 100])).unwrap() > first);
        assert_eq!(received[0], blobs(&[1; 100])[0]);
        drop(received);
        assert_eq!(sender.place(&blobs(&[3; 100])), Some(first));
    }

    #[test]
    fn a_full_arena_takes_no_more() {
        let (mut sender, _receiver) = pair();
        let start = sender.reserve(ARENA_BYTES - 2 * LINE).unwrap();
        sender.arena.flag(start).store(1, Ordering::Release);
        assert_eq!(sender.place(&[&[0]]), None);
    }

    #[test]
    fn other_files_and_places_outside_are_refused() {
        let (_sender, offer) = Sender::new().unwrap();
        let name = offer.name ^ 1;
        assert!(Receiver::accept(&MemoryOffer { name, ..offer }).is_err());
        let receiver = Receiver::accept(&offer).unwrap();
        let end = ARENA_BYTES as u64;
        for (start, size) in [(end - 64, 1), (64, end), (64, u64::MAX), (65, 1), (!63, 1)] {
            assert!(receiver.take(start, &[size]).is_err(), "{size} at {start}");
        }
    }
}
