//! Parquet files, of which only the columns in use are fetched and decoded.

mod arrow;
mod chunk;
mod column;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use parquet::basic::{ConvertedType, Repetition};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::schema::types::Type;

use super::record::{MAX_COLUMNS, Position, RawRecord};
use super::value::Datum;
use crate::data::guard::unless_it_panics;
use crate::data::source::parquet_footer;
use crate::job::Zone;
use crate::storage::Input;
use arrow::Annotations;
use column::ColumnDecoder;

/// How many rows of a column are decoded at once.
const RUN_ROWS: u64 = 256;
/// Hive's name for the partition of a missing value.
const NO_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

pub struct ParquetFile {
    input: Input,
    metadata: ParquetMetaData,
    /// Of the file's columns, and then of its partition keys.
    pub names: Vec<String>,
    partition: Vec<String>,
    /// By field; see [`Annotations`].
    durations: BTreeMap<usize, f64>,
    zones: BTreeMap<usize, Zone>,
    /// The rows of each row group.
    pub groups: Vec<Range<u64>>,
}

impl ParquetFile {
    /// `None` for a file of another format.
    pub fn open(input: &Input, path: &Path) -> Result<Option<Arc<Self>>> {
        let Some(footer) = parquet_footer(input)? else {
            return Ok(None);
        };
        let metadata = guarded(|| decode_footer(&footer))
            .context("its Parquet footer is damaged; copy the file again")?;
        let mut names = Vec::new();
        for field in metadata.file_metadata().schema().get_fields() {
            name_leaves(field, field.name().into(), &mut names);
        }
        ensure!(
            names.len() <= MAX_COLUMNS,
            "it has more than {MAX_COLUMNS} columns; drop some"
        );
        let (mut names, mut partition) = (super::layout::distinct(names), Vec::new());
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
        let annotations = guarded(|| Annotations::of(metadata.file_metadata()))
            .context("the Arrow schema in its footer is damaged; copy the file again")?;
        Ok(Some(Arc::new(Self {
            input: input.clone(),
            durations: by_field(&names, &annotations.durations),
            zones: by_field(&names, &annotations.zones),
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

fn by_field<T: Copy>(names: &[String], by_name: &BTreeMap<String, T>) -> BTreeMap<usize, T> {
    let entry = |(field, name)| Some((field, *by_name.get::<String>(name)?));
    names.iter().enumerate().filter_map(entry).collect()
}

/// Some writers say that a column has no dictionary by putting it at offset 0, where no page can lie.
fn decode_footer(footer: &[u8]) -> Result<ParquetMetaData> {
    let mut metadata = ParquetMetaDataReader::decode_metadata(footer)?.into_builder();
    let mut groups = metadata.take_row_groups();
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        if chunk.dictionary_page_offset() == Some(0) {
            let builder = chunk.clone().into_builder();
            *chunk = builder.set_dictionary_page_offset(None).build()?;
        }
    }
    Ok(metadata.set_row_groups(groups).build())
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
        let value = if value == NO_PARTITION { "" } else { value };
        Some((unescaped(key), unescaped(value)))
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

/// Yields records with a field for every name, which is null unless it is in use.
pub struct ParquetReader {
    file: Arc<ParquetFile>,
    /// Fixed once a row is read.
    pub used: BTreeSet<usize>,
    columns: Vec<(usize, ColumnDecoder)>,
    /// The next row, the rows that `columns` hold, and the end of their row group.
    row: u64,
    run: Range<u64>,
    group_end: u64,
}

impl ParquetReader {
    pub fn new(file: Arc<ParquetFile>, used: impl Iterator<Item = usize>, first_row: u64) -> Self {
        Self {
            file,
            used: used.collect(),
            columns: Vec::new(),
            row: first_row,
            run: first_row..first_row,
            group_end: first_row,
        }
    }

    /// False at the end.
    pub fn read(&mut self, record: &mut RawRecord) -> Result<bool> {
        if self.row >= self.file.rows() {
            return Ok(false);
        }
        if self.row == self.run.end {
            self.decode_run()?;
            record.zones.clone_from(&self.file.zones);
        }
        let (offset, line) = (self.row, self.row + 1);
        record.restart_typed(Position { offset, line }, self.file.names.len());
        let (row, leaves) = ((self.row - self.run.start) as usize, self.file.leaves());
        for (field, column) in &self.columns {
            column.copy_to(record, *field, row);
        }
        for (&field, per_second) in &self.file.durations {
            if let (Datum::Int(units), false) = (record.data[field], record.as_text) {
                record.data[field] = Datum::Float(units as f64 / per_second);
            }
        }
        for (value, field) in self.file.partition.iter().zip(leaves..) {
            if self.used.contains(&field) {
                record.data[field] = record.add_text(field, value.as_bytes());
            }
        }
        self.row += 1;
        Ok(true)
    }

    fn decode_run(&mut self) -> Result<()> {
        let (file, row) = (&self.file, self.row);
        let error_context = |field: usize| {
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
                let open =
                    || ColumnDecoder::open(&file.input, group, field, (row - rows.start) as usize);
                self.columns
                    .push((field, guarded(open).with_context(|| error_context(field))?));
            }
            self.group_end = rows.end;
        }
        self.run = row..self.group_end.min(row + RUN_ROWS);
        for (field, column) in &mut self.columns {
            guarded(|| column.decode((self.run.end - row) as usize))
                .with_context(|| error_context(*field))?;
        }
        Ok(())
    }
}

fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    unless_it_panics(decode).unwrap_or_else(|| Err(anyhow!("its bytes are not valid Parquet")))
}
