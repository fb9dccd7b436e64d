//! `metrics.jsonl`: one object a line, holding only steps that still count.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::report::history::{History, Kind, Line};

pub const NAME: &str = "metrics.jsonl";

pub struct LineFile {
    folder: PathBuf,
    file: Option<File>,
    /// The last write failed, perhaps in the middle of a line.
    is_torn: bool,
    evaluated: Option<u64>,
}

impl LineFile {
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
    pub fn repeats(&self, line: &Line) -> bool {
        line.kind == Kind::Eval && self.evaluated == Some(line.step)
    }

    /// Replaces the file by a copy without the numbers of later steps, and without torn lines. An
    /// earlier leader that still has it open thus writes to a file that nobody reads.
    pub fn rewind(&mut self, step: u64) -> Result<History> {
        (self.file, self.is_torn, self.evaluated) = (None, false, None);
        self.copy_up_to(step).with_context(|| self.failure())
    }

    fn copy_up_to(&mut self, step: u64) -> io::Result<History> {
        let path = self.folder.join(NAME);
        let old = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            opened => Some(BufReader::new(opened?)),
        };
        let copy = tempfile::Builder::new()
            .prefix(".partial-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(&self.folder)?;
        let (mut copy, mut history) = (BufWriter::new(copy), History::default());
        for text in old.into_iter().flat_map(|old| old.split(b'\n')) {
            let text = text?;
            let line = serde_json::from_slice::<Line>(&text).ok();
            if let Some(line) = line.filter(|line| line.kind == Kind::Event || line.step <= step) {
                copy.write_all(&text)?;
                copy.write_all(b"\n")?;
                history.add(&line);
                self.note(&line);
            }
        }
        let copy = copy.into_inner()?;
        copy.as_file().sync_all()?;
        self.file = Some(copy.persist(path)?);
        Ok(history)
    }

    fn note(&mut self, line: &Line) {
        if line.kind == Kind::Eval {
            self.evaluated = Some(line.step);
        }
    }

    pub fn append(&mut self, line: &Line) -> Result<()> {
        self.note(line);
        let Some(file) = &mut self.file else {
            return Ok(());
        };
        let start = if self.is_torn { "\n" } else { "" };
        let text = format!("{start}{}\n", serde_json::to_string(line)?);
        let written = file.write_all(text.as_bytes());
        self.is_torn = written.is_err();
        written.with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.folder.join(NAME).display())
    }
}
