//! Predictions as Parquet, a row group at a time.

use std::mem::take;
use std::sync::Arc;

use anyhow::Result;
use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical};
use parquet::data_type::{ByteArray, ByteArrayType, FloatType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;

use super::{Row, Writer};
use crate::model::{Cell, Column};

/// The memory that the cells of one row group take, roughly.
const ROW_GROUP_BYTES: usize = 32 << 20;

pub struct Parquet {
    columns: Vec<Column>,
    file: SerializedFileWriter<Vec<u8>>,
    pending: Vec<Cells>,
    pending_bytes: usize,
}

/// Some rows of one column, which has either texts or numbers.
#[derive(Clone, Default)]
pub struct Cells {
    /// For each row: 1 if it has a value, else 0.
    levels: Vec<i16>,
    texts: Vec<ByteArray>,
    numbers: Vec<f32>,
}

impl Cells {
    fn bytes(&self) -> usize {
        let texts: usize = self.texts.iter().map(ByteArray::len).sum();
        size_of_val(&*self.levels) + size_of_val(&*self.numbers) + size_of_val(&*self.texts) + texts
    }
}

impl Parquet {
    pub fn new(columns: Vec<Column>) -> Result<Self> {
        let field = |column: &Column| {
            let (physical, logical) = match column.is_text {
                true => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
                false => (Physical::FLOAT, None),
            };
            Type::primitive_type_builder(&column.name, physical)
                .with_logical_type(logical)
                .with_repetition(Repetition::OPTIONAL)
                .build()
                .map(Arc::new)
        };
        let schema = Type::group_type_builder("schema")
            .with_fields(columns.iter().map(field).collect::<Result<_, _>>()?)
            .build()?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
        Ok(Self {
            file: SerializedFileWriter::new(Vec::new(), schema.into(), properties.build().into())?,
            pending: vec![Cells::default(); columns.len()],
            pending_bytes: 0,
            columns,
        })
    }

    fn write_row_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for (column, cells) in self.columns.iter().zip(self.pending.iter_mut().map(take)) {
            let mut writer = group.next_column()?.expect("the schema has each column");
            let levels = Some(&*cells.levels);
            match column.is_text {
                true => (writer.typed::<ByteArrayType>()).write_batch(&cells.texts, levels, None),
                false => (writer.typed::<FloatType>()).write_batch(&cells.numbers, levels, None),
            }?;
            writer.close()?;
        }
        group.close()?;
        self.pending_bytes = 0;
        Ok(())
    }
}

impl Writer for Parquet {
    type Piece = Vec<Cells>;

    fn prepare(&self, rows: &[Row]) -> Result<Vec<Cells>> {
        let mut columns = vec![Cells::default(); self.columns.len()];
        for row in rows {
            for (cells, cell) in columns.iter_mut().zip(row) {
                cells.levels.push(cell.is_some().into());
                match *cell {
                    Some(Cell::Text(text)) => cells.texts.push(text.into()),
                    Some(Cell::Number(number)) => cells.numbers.push(number),
                    None => {}
                }
            }
        }
        Ok(columns)
    }

    fn append(&mut self, piece: Vec<Cells>) -> Result<Vec<u8>> {
        for (pending, cells) in self.pending.iter_mut().zip(piece) {
            self.pending_bytes += cells.bytes();
            pending.levels.extend(cells.levels);
            pending.texts.extend(cells.texts);
            pending.numbers.extend(cells.numbers);
        }
        if self.pending_bytes >= ROW_GROUP_BYTES {
            self.write_row_group()?;
        }
        // The writer counts its own offsets, so what it has written can be taken away.
        Ok(take(self.file.inner_mut()))
    }

    fn finish(mut self) -> Result<Vec<u8>> {
        if self.pending_bytes > 0 {
            self.write_row_group()?;
        }
        Ok(self.file.into_inner()?)
    }
}
