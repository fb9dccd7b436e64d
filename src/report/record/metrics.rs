//! `metrics.jsonl`: one object a line, holding only steps that still count.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::report::history::{History, Kind, MetricRecord};
use crate::storage::{self, Input, temporary_file, unless_missing};

pub const NAME: &str = "metrics.jsonl";
/// Many lines, even of a job with hundreds of curves.
const TAIL_BYTES: u64 = 64 << 10;

/// The last point of training, if it is near the file's end.
pub fn latest_training(model_dir: &Path) -> io::Result<Option<MetricRecord>> {
    let Some(file) = unless_missing(Input::open(&storage::join(model_dir, NAME)))? else {
        return Ok(None);
    };
    let tail = file.read(file.size().saturating_sub(TAIL_BYTES)..file.size())?;
    let lines = tail.rsplit(|&byte| byte == b'\n');
    let mut records = lines.filter_map(|line| serde_json::from_slice::<MetricRecord>(line).ok());
    Ok(records.find(|record| record.kind == Kind::Train))
}

pub struct MetricsFile {
    folder: PathBuf,
    file: Option<File>,
    /// The last write failed, perhaps in the middle of a line.
    is_torn: bool,
    evaluated: Option<u64>,
}

impl MetricsFile {
    /// Touches nothing until `rewind`.
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            file: None,
            is_torn: false,
            evaluated: None,
        }
    }

    pub fn is_rewound(&self) -> bool {
        self.file.is_some()
    }

    /// A new leader may evaluate the step that the old one just did.
    pub fn repeats(&self, record: &MetricRecord) -> bool {
        record.kind == Kind::Eval && self.evaluated == Some(record.step)
    }

    /// Replaces the file by a copy without the numbers of later steps, and without torn lines. An
    /// earlier leader that still has it open thus writes to a file that nobody reads.
    pub fn rewind(&mut self, step: u64) -> Result<History> {
        (self.file, self.is_torn, self.evaluated) = (None, false, None);
        self.copy_up_to(step).with_context(|| self.failure())
    }

    fn copy_up_to(&mut self, step: u64) -> io::Result<History> {
        let path = self.folder.join(NAME);
        let old = unless_missing(File::open(&path))?.map(BufReader::new);
        let copy = temporary_file(&self.folder)?;
        let (mut copy, mut history) = (BufWriter::new(copy), History::default());
        for text in old.into_iter().flat_map(|old| old.split(b'\n')) {
            let text = text?;
            let record = serde_json::from_slice::<MetricRecord>(&text).ok();
            if let Some(record) =
                record.filter(|record| record.kind == Kind::Event || record.step <= step)
            {
                copy.write_all(&text)?;
                copy.write_all(b"\n")?;
                history.add(&record);
                self.note(&record);
            }
        }
        let copy = copy.into_inner()?;
        copy.as_file().sync_all()?;
        self.file = Some(copy.persist(path)?);
        Ok(history)
    }

    fn note(&mut self, record: &MetricRecord) {
        if record.kind == Kind::Eval {
            self.evaluated = Some(record.step);
        }
    }

    pub fn append(&mut self, record: &MetricRecord) -> Result<()> {
        self.note(record);
        let Some(file) = &mut self.file else {
            return Ok(());
        };
        let start = if self.is_torn { "\n" } else { "" };
        let text = format!("{start}{}\n", serde_json::to_string(record)?);
        let written = file.write_all(text.as_bytes());
        self.is_torn = written.is_err();
        written.with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.folder.join(NAME).display())
    }
}
