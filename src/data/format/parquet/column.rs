//! One column of one row group, decoded a run of rows at a time.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::chunk::ChunkBytes;
use super::types::{ToDatum, ValueType};
use crate::data::format::record::RawRecord;
use crate::data::format::value::{Datum, Span, append};
use crate::storage::Input;

/// The cells of a run of rows.
#[derive(Default)]
struct Cells {
    rows: Vec<Datum>,
    /// What their spans point at.
    items: Vec<Datum>,
    bytes: Vec<u8>,
}

type Decode = Box<dyn FnMut(usize, &mut Cells) -> Result<()> + Send>;

pub struct ColumnDecoder {
    decode: Decode,
    cells: Cells,
}

impl ColumnDecoder {
    pub fn open(
        input: &Input,
        group: &RowGroupMetaData,
        index: usize,
        skipped: usize,
    ) -> Result<Self> {
        let chunk = group.columns().get(index).context("a row group lacks it")?;
        let ((start, length), descriptor) = (chunk.byte_range(), chunk.column_descr_ptr());
        let pieces = Arc::new(ChunkBytes::new(input, start..start + length));
        let pages = SerializedPageReader::new(pieces, chunk, group.num_rows() as usize, None)?;
        let decode = match get_column_reader(descriptor.clone(), Box::new(pages)) {
            ColumnReader::BoolColumnReader(reader) => decoder(reader, descriptor, skipped),
            ColumnReader::Int32ColumnReader(reader) => decoder(reader, descriptor, skipped),
            ColumnReader::Int64ColumnReader(reader) => decoder(reader, descriptor, skipped),
            ColumnReader::Int96ColumnReader(reader) => decoder(reader, descriptor, skipped),
            ColumnReader::FloatColumnReader(reader) => decoder(reader, descriptor, skipped),
            ColumnReader::DoubleColumnReader(reader) => decoder(reader, descriptor, skipped),
            ColumnReader::ByteArrayColumnReader(reader) => decoder(reader, descriptor, skipped),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                decoder(reader, descriptor, skipped)
            }
        }?;
        Ok(Self {
            decode,
            cells: Cells::default(),
        })
    }

    pub fn decode(&mut self, rows: usize) -> Result<()> {
        self.cells.rows.clear();
        self.cells.items.clear();
        self.cells.bytes.clear();
        (self.decode)(rows, &mut self.cells)?;
        ensure!(
            self.cells.rows.len() == rows,
            "it has other rows than its row group"
        );
        Ok(())
    }

    #[inline(always)]
    pub fn copy_to(&self, record: &mut RawRecord, field: usize, row: usize) {
        let datum = &self.cells.rows[row];
        match datum {
            Datum::Text(_) | Datum::Bytes(_) | Datum::Digits(_) | Datum::List(_) => {
                record.data[field] = self.moved_to(record, field, *datum)
            }
            _ => record.data[field] = *datum,
        }
    }

    fn moved_to(&self, record: &mut RawRecord, field: usize, datum: Datum) -> Datum {
        let bytes = |span: Span| &self.cells.bytes[span.range()];
        match datum {
            Datum::Text(span) => record.add_text(field, bytes(span)),
            Datum::Bytes(span) => Datum::Bytes(append(&mut record.bytes, bytes(span))),
            Datum::Digits(span) => Datum::Digits(append(&mut record.bytes, bytes(span))),
            Datum::List(span) => {
                let first = record.items.len();
                for &item in &self.cells.items[span.range()] {
                    let item = self.moved_to(record, field, item);
                    record.items.push(item);
                }
                record.list_from(first)
            }
            other => other,
        }
    }
}

fn decoder<T: DataType<T: ToDatum>>(
    mut reader: ColumnReaderImpl<T>,
    descriptor: ColumnDescPtr,
    skipped: usize,
) -> Result<Decode> {
    ensure!(
        reader.skip_records(skipped)? == skipped,
        "it has fewer rows than its row group"
    );
    let (value_type, is_list) = (ValueType::of(&descriptor), descriptor.max_rep_level() > 0);
    // A value is defined up to the first level. Up to the second, it is a null item of a list.
    let (value_level, item_level) = (
        descriptor.max_def_level(),
        descriptor.repeated_ancestor_def_level(),
    );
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
        let Cells { rows, items, bytes } = cells;
        let has_no_gap = values.len() == levels;
        let mut values = values
            .drain(..)
            .map(|value| value.to_datum(value_type, bytes));
        if has_no_gap && !is_list {
            rows.extend(values);
            return Ok(());
        }
        for level in 0..levels {
            let defined = definitions.get(level).copied().unwrap_or(value_level);
            let datum = match defined == value_level {
                true => values.next().context("a page lacks values")?,
                false => Datum::Null,
            };
            if !is_list {
                rows.push(datum);
                continue;
            }
            if repetitions.get(level).is_none_or(|&depth| depth == 0) {
                rows.push(Datum::List(Span(items.len(), items.len())));
            }
            if let Some(Datum::List(span)) = rows.last_mut().filter(|_| defined >= item_level) {
                items.push(datum);
                span.1 = items.len();
            }
        }
        Ok(())
    }))
}
