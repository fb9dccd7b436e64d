//! The log and a running job's results. Threads of their own write them, so that a pipe or a
//! terminal that takes nothing holds nobody else up.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{mem, thread};

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::{Condvar, Mutex};

use super::escape;

/// Beyond this the oldest lines are dropped, since the last ones say how the job ended.
const MAX_QUEUED_BYTES: usize = 16 << 20;
/// How long [`flush`] waits for a reader to take one line, and to take all.
const LINE_LIMIT: Duration = Duration::from_secs(2);
const FLUSH_LIMIT: Duration = Duration::from_secs(20);

static STDERR: LazyLock<Arc<Stream>> = LazyLock::new(|| Stream::start("stderr", io::stderr()));
/// Two that lead to one place share a queue, which keeps their lines in order.
static STDOUT: LazyLock<Arc<Stream>> = LazyLock::new(|| {
    let place = |stream: BorrowedFd| {
        let file = File::from(stream.try_clone_to_owned().ok()?);
        file.metadata().ok().map(|found| (found.dev(), found.ino()))
    };
    match place(io::stdout().as_fd()) == place(io::stderr().as_fd()) {
        true => STDERR.clone(),
        false => Stream::start("stdout", io::stdout()),
    }
});

/// Starts the threads now, while there is memory for them.
pub(super) fn start() {
    LazyLock::force(&STDERR);
    LazyLock::force(&STDOUT);
}

/// One line for stderr.
pub fn log(line: &str) {
    STDERR.push(Item::line(line));
}

/// One line for stdout.
pub(super) fn result(line: &str) {
    STDOUT.push(Item::line(line));
}

/// Draws the progress bar below the lines, or removes it.
pub(super) fn bar(bar: Option<Bar>) {
    STDERR.push(Item::Bar(bar));
}

/// Waits until everything is written, or its reader is given up on.
pub fn flush() {
    let deadline = Instant::now() + FLUSH_LIMIT;
    if !STDOUT.flush(deadline) {
        tracing::warn!("nobody reads stdout, so its last lines are lost");
    }
    STDERR.flush(deadline);
}

pub(super) struct Bar {
    pub step: u64,
    pub steps: u64,
    pub text: String,
}

enum Item {
    Line(String),
    Bar(Option<Bar>),
}

impl Item {
    fn line(text: &str) -> Self {
        Self::Line(format!("{}\n", escape(text)))
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Line(line) => size_of::<Self>() + line.len(),
            Self::Bar(_) => size_of::<Self>(),
        }
    }
}

#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    bytes: usize,
    dropped: usize,
    is_writing: bool,
    /// A flush has waited in vain for the write that is under way.
    is_stuck: bool,
}

impl Queue {
    fn pop(&mut self) -> Option<Item> {
        let item = self.items.pop_front()?;
        self.bytes -= item.bytes();
        Some(item)
    }
}

#[derive(Default)]
struct Stream {
    queue: Mutex<Queue>,
    pushed: Condvar,
    written: Condvar,
}

impl Stream {
    fn start(name: &'static str, out: impl Write + Send + 'static) -> Arc<Self> {
        let stream = Arc::<Self>::default();
        let own = stream.clone();
        thread::spawn(move || own.write_for_ever(name, out));
        stream
    }

    fn push(&self, item: Item) {
        let mut queue = self.queue.lock();
        if let (Item::Bar(_), Some(last @ Item::Bar(_))) = (&item, queue.items.back_mut()) {
            *last = item;
            return;
        }
        queue.bytes += item.bytes();
        while queue.bytes > MAX_QUEUED_BYTES
            && let Some(oldest) = queue.pop()
        {
            queue.dropped += usize::from(matches!(oldest, Item::Line(_)));
        }
        queue.items.push_back(item);
        self.pushed.notify_one();
    }

    fn write_for_ever(&self, name: &str, mut out: impl Write) {
        let mut shown: Option<ProgressBar> = None;
        loop {
            match self.next(name) {
                Item::Line(line) => {
                    // Losing the reader is no reason to stop training.
                    let mut write = || drop(out.write_all(line.as_bytes()));
                    match &shown {
                        Some(bar) => bar.suspend(write),
                        None => write(),
                    }
                }
                Item::Bar(Some(Bar { step, steps, text })) => {
                    let bar = shown.get_or_insert_with(new_bar);
                    bar.set_length(steps);
                    bar.set_position(step);
                    bar.set_message(text);
                }
                Item::Bar(None) => shown.take().iter().for_each(ProgressBar::finish_and_clear),
            }
        }
    }

    fn next(&self, name: &str) -> Item {
        let mut queue = self.queue.lock();
        queue.is_stuck = false;
        self.written.notify_all();
        // Said once the reader has caught up, or the warning would itself push lines out.
        if queue.items.is_empty() && queue.dropped > 0 {
            let dropped = mem::take(&mut queue.dropped);
            drop(queue);
            tracing::warn!("{name} was not read in time, so {dropped} of its lines were dropped");
            queue = self.queue.lock();
        }
        loop {
            let item = queue.pop();
            queue.is_writing = item.is_some();
            if let Some(item) = item {
                return item;
            }
            self.written.notify_all();
            self.pushed.wait(&mut queue);
        }
    }

    /// Whether everything was written.
    fn flush(&self, deadline: Instant) -> bool {
        let mut queue = self.queue.lock();
        while !queue.is_stuck && (queue.is_writing || !queue.items.is_empty()) {
            let until = deadline.min(Instant::now() + LINE_LIMIT);
            queue.is_stuck = self.written.wait_until(&mut queue, until).timed_out();
        }
        !queue.is_stuck
    }
}

fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:20} {pos}/{len}, {eta} left, {wide_msg}");
    ProgressBar::no_length().with_style(style.expect("the template is valid"))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_reader_that_comes_back_gets_the_newest_lines_whole_and_in_order() {
        let (reader, writer) = io::pipe().unwrap();
        let stream = Stream::start("a pipe", writer);
        let padding = "x".repeat(MAX_QUEUED_BYTES / 100);
        for number in 0..150 {
            stream.push(Item::Line(format!("{number} {padding}\n")));
            assert!(stream.queue.lock().bytes <= MAX_QUEUED_BYTES);
        }
        assert!(!stream.flush(Instant::now()));

        let mut numbers = Vec::new();
        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        while numbers.last() != Some(&149) {
            let line = lines.next().unwrap();
            let (number, rest) = line.split_once(' ').unwrap();
            assert_eq!(rest.len(), padding.len());
            numbers.push(number.parse().unwrap());
        }
        assert!(numbers.len() <= 100 && numbers.ends_with(&Vec::from_iter(51..150)));
        assert!(stream.flush(Instant::now() + FLUSH_LIMIT));
    }
}
