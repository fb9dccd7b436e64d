//! One column of one row group, decoded to text a run of rows at a time.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::pieces::Pieces;
use super::render::{Meaning, Render};
use crate::data::list::ITEM_MARK;
use crate::storage::Input;

/// The cells of a run of rows.
#[derive(Default)]
struct Cells {
    text: Vec<u8>,
    /// Where each starts, and then where the last ends.
    bounds: Vec<usize>,
}

type Decode = Box<dyn FnMut(usize, &mut Cells) -> Result<()> + Send>;

pub struct Column {
    pub is_list: bool,
    decode: Decode,
    cells: Cells,
}

impl Column {
    pub fn open(
        input: &Input,
        group: &RowGroupMetaData,
        index: usize,
        skipped: usize,
    ) -> Result<Self> {
        let chunk = group.columns().get(index).context("a row group lacks it")?;
        let ((start, length), about) = (chunk.byte_range(), chunk.column_descr_ptr());
        let pieces = Arc::new(Pieces::new(input, start..start + length));
        let pages = SerializedPageReader::new(pieces, chunk, group.num_rows() as usize, None)?;
        let is_list = about.max_rep_level() > 0;
        let decode = match get_column_reader(about.clone(), Box::new(pages)) {
            ColumnReader::BoolColumnReader(reader) => decoder(reader, about, skipped),
            ColumnReader::Int32ColumnReader(reader) => decoder(reader, about, skipped),
            ColumnReader::Int64ColumnReader(reader) => decoder(reader, about, skipped),
            ColumnReader::Int96ColumnReader(reader) => decoder(reader, about, skipped),
            ColumnReader::FloatColumnReader(reader) => decoder(reader, about, skipped),
            ColumnReader::DoubleColumnReader(reader) => decoder(reader, about, skipped),
            ColumnReader::ByteArrayColumnReader(reader) => decoder(reader, about, skipped),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => decoder(reader, about, skipped),
        }?;
        Ok(Self {
            is_list,
            decode,
            cells: Cells::default(),
        })
    }

    pub fn decode(&mut self, rows: usize) -> Result<()> {
        self.cells.text.clear();
        self.cells.bounds.clear();
        (self.decode)(rows, &mut self.cells)?;
        self.cells.bounds.push(self.cells.text.len());
        ensure!(
            self.cells.bounds.len() == rows + 1,
            "it has other rows than its row group"
        );
        Ok(())
    }

    #[inline]
    pub fn cell(&self, row: usize) -> &[u8] {
        &self.cells.text[self.cells.bounds[row]..self.cells.bounds[row + 1]]
    }
}

fn decoder<T: DataType<T: Render>>(
    mut reader: ColumnReaderImpl<T>,
    about: ColumnDescPtr,
    skipped: usize,
) -> Result<Decode> {
    ensure!(
        reader.skip_records(skipped)? == skipped,
        "it has fewer rows than its row group"
    );
    let meaning = Meaning::of(&about);
    // A value is defined up to the first level. Up to the second, it is a null item of a list.
    let (value_level, item_level) = (about.max_def_level(), about.repeated_ancestor_def_level());
    let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
    Ok(Box::new(move |rows, cells| {
        definitions.clear();
        repetitions.clear();
        let (.., levels) = reader.read_records(
            rows,
            Some(&mut definitions),
            Some(&mut repetitions),
            &mut values,
        )?;
        let (mut values, mut has_item) = (values.drain(..), false);
        for level in 0..levels {
            if repetitions.get(level).is_none_or(|&depth| depth == 0) {
                cells.bounds.push(cells.text.len());
                has_item = false;
            }
            let defined = definitions.get(level).copied().unwrap_or(value_level);
            if defined >= item_level && std::mem::replace(&mut has_item, true) {
                cells.text.push(ITEM_MARK);
            }
            if defined == value_level {
                values
                    .next()
                    .context("a page lacks values")?
                    .render(meaning, &mut cells.text);
            }
        }
        Ok(())
    }))
}
