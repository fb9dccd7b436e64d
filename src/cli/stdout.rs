//! What the commands print.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use serde::Serialize;

use crate::report::{EscapeLines, escape, output};

/// For what a person may read.
pub fn print_lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    let mut lines = lines.into_iter();
    to_stdout(|out| Ok(lines.try_for_each(|line| writeln!(out, "{}", escape(line.as_ref())))?))
}

/// Escapes nothing. It waits for the reader, who wants every byte.
pub fn to_stdout(print: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    output::flush();
    let mut out = BufWriter::new(io::stdout().lock());
    print(&mut out)?;
    Ok(out.flush()?)
}

/// Fails with a plain I/O error, by which the caller can tell a closed pipe.
pub fn write_json(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(EscapeLines(&mut *out), value)?;
    writeln!(out)
}
