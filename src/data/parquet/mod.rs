//! Parquet files, of which only the columns in use are fetched and decoded.

mod column;
mod guard;
mod pieces;
mod render;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parquet::basic::{ConvertedType, Repetition};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::schema::types::Type;

use super::record::{MAX_COLUMNS, Place, Record};
use crate::storage::Input;
use column::Column;
use guard::guarded;
pub use guard::is_guarded;

const MAGIC: &[u8] = b"PAR1";
/// The footer's length and the magic.
const TRAILER_BYTES: u64 = 8;
const MAX_FOOTER_BYTES: u64 = 256 << 20;
/// How many rows of a column are decoded at once.
const RUN_ROWS: u64 = 256;
/// Hive's name for the partition of a missing value.
const NO_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// The footer, if the file is Parquet. It describes all the rest.
pub(super) fn footer(input: &Input) -> Result<Option<Bytes>> {
    let size = input.size();
    if size < 2 * TRAILER_BYTES {
        return Ok(None);
    }
    let trailer = input.read(size - TRAILER_BYTES..size)?;
    let Some((length, MAGIC)) = trailer.split_first_chunk() else {
        return Ok(None);
    };
    let length = u64::from(u32::from_le_bytes(*length));
    if length > MAX_FOOTER_BYTES.min(size - TRAILER_BYTES) {
        return Ok(None);
    }
    Ok(Some(input.read(
        size - TRAILER_BYTES - length..size - TRAILER_BYTES,
    )?))
}

pub(super) struct ParquetFile {
    input: Input,
    metadata: ParquetMetaData,
    /// Of the file's columns, and then of its partition keys.
    pub names: Vec<String>,
    partition: Vec<String>,
    /// The rows of each row group.
    pub groups: Vec<Range<u64>>,
}

impl ParquetFile {
    /// `None` for a file of another format.
    pub fn open(input: &Input, path: &Path) -> Result<Option<Arc<Self>>> {
        let Some(footer) = footer(input)? else {
            return Ok(None);
        };
        let metadata = guarded(|| Ok(ParquetMetaDataReader::decode_metadata(&footer)?))
            .context("its Parquet footer is damaged; copy the file again")?;
        let mut names = Vec::new();
        for field in metadata.file_metadata().schema().get_fields() {
            name_leaves(field, field.name().into(), &mut names);
        }
        ensure!(
            names.len() <= MAX_COLUMNS,
            "it has more than {MAX_COLUMNS} columns; drop some"
        );
        let mut partition = Vec::new();
        for (key, value) in partition_of(path) {
            if !names.contains(&key) {
                names.push(key);
                partition.push(value);
            }
        }
        let mut groups: Vec<Range<u64>> = Vec::new();
        for group in metadata.row_groups() {
            let start = groups.last().map_or(0, |rows| rows.end);
            groups.push(start..start.saturating_add(group.num_rows().max(0) as u64));
        }
        Ok(Some(Arc::new(Self {
            input: input.clone(),
            metadata,
            names,
            partition,
            groups,
        })))
    }

    pub fn rows(&self) -> u64 {
        self.groups.last().map_or(0, |rows| rows.end)
    }

    fn leaves(&self) -> usize {
        self.names.len() - self.partition.len()
    }
}

/// Names a nested column by its path, as in `user.age`, without the levels that only wrap a list.
fn name_leaves(node: &Type, name: String, names: &mut Vec<String>) {
    if node.is_primitive() {
        return names.push(name);
    }
    let kind = node.get_basic_info().converted_type();
    let is_repeated = |node: &Type| {
        node.get_basic_info().has_repetition()
            && node.get_basic_info().repetition() == Repetition::REPEATED
    };
    match (kind, node.get_fields()) {
        (ConvertedType::LIST, [list]) if is_repeated(list) => {
            // Old writers have no level for the element, and call a list of structs so.
            let is_element =
                list.is_primitive() || list.name() == "array" || list.name().ends_with("_tuple");
            match (!is_element).then(|| list.get_fields()) {
                Some([element]) => name_leaves(element, name, names),
                _ => name_leaves(list, name, names),
            }
        }
        (ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE, [pairs]) if is_repeated(pairs) => {
            name_leaves(pairs, name, names)
        }
        (_, fields) => fields
            .iter()
            .for_each(|field| name_leaves(field, format!("{name}.{}", field.name()), names)),
    }
}

/// The `key=value` folders right above the file, outermost first.
fn partition_of(path: &Path) -> Vec<(String, String)> {
    let pair = |folder: &Path| {
        let (key, value) = folder.file_name()?.to_str()?.split_once('=')?;
        Some((
            unescaped(key),
            if value == NO_PARTITION {
                String::new()
            } else {
                unescaped(value)
            },
        ))
    };
    let mut pairs: Vec<_> = path.ancestors().skip(1).map_while(pair).collect();
    pairs.reverse();
    pairs
}

/// Reads `%2F` as `/`.
fn unescaped(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.get(..2).and_then(|digits| hex::decode(digits).ok()) {
            Some(byte) => bytes.extend(byte.into_iter().chain(piece[2..].bytes())),
            None => bytes.extend([b'%'].into_iter().chain(piece.bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).trim_ascii().to_owned()
}

/// Yields records with a field for every name, which is empty unless it is in use.
pub(super) struct ParquetReader {
    pub file: Arc<ParquetFile>,
    /// Fixed once a row is read.
    pub used: BTreeSet<usize>,
    columns: Vec<(usize, Column)>,
    /// The next row, the rows that `columns` hold as text, and the end of their row group.
    row: u64,
    run: Range<u64>,
    group_end: u64,
}

impl ParquetReader {
    pub fn new(file: Arc<ParquetFile>, used: BTreeSet<usize>, first_row: u64) -> Self {
        Self {
            file,
            used,
            columns: Vec::new(),
            row: first_row,
            run: first_row..first_row,
            group_end: first_row,
        }
    }

    /// False at the end.
    pub fn read(&mut self, record: &mut Record) -> Result<bool> {
        if self.row >= self.file.rows() {
            return Ok(false);
        }
        if self.row == self.run.end {
            self.decode_run()?;
        }
        record.start_typed(
            Place {
                offset: self.row,
                line: self.row + 1,
            },
            self.file.names.len(),
        );
        let (row, leaves) = ((self.row - self.run.start) as usize, self.file.leaves());
        for (field, column) in &self.columns {
            record.has_lists |= column.is_list;
            record.set_field(*field, column.cell(row));
        }
        for &field in self.used.range(leaves..) {
            record.set_field(field, self.file.partition[field - leaves].as_bytes());
        }
        record.finish_typed();
        self.row += 1;
        Ok(true)
    }

    fn decode_run(&mut self) -> Result<()> {
        let (file, row) = (&self.file, self.row);
        let trouble = |field: usize| {
            format!(
                "cannot read the column {:?} from row {} on; if the file is damaged, copy it again",
                file.names[field],
                row + 1
            )
        };
        if row == self.group_end {
            let index = file.groups.partition_point(|rows| rows.end <= row);
            let (group, rows) = (file.metadata.row_group(index), &file.groups[index]);
            self.columns.clear();
            for &field in self.used.range(..file.leaves()) {
                let open = || Column::open(&file.input, group, field, (row - rows.start) as usize);
                self.columns
                    .push((field, guarded(open).with_context(|| trouble(field))?));
            }
            self.group_end = rows.end;
        }
        self.run = row..self.group_end.min(row + RUN_ROWS);
        for (field, column) in &mut self.columns {
            guarded(|| column.decode((self.run.end - row) as usize))
                .with_context(|| trouble(*field))?;
        }
        Ok(())
    }
}
