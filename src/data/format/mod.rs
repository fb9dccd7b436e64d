//! The second stage: from a file's bytes to records, with a module for each format, and from a
//! record's cells to values. It alone decides which rows are bad. Start with `reader`.

mod columns;
mod criteo;
mod csv;
mod folder;
mod header;
mod idx;
mod instance;
mod jsonl;
mod layout;
mod libsvm;
mod lines;
mod parquet;
mod parser;
mod reader;
mod record;
mod sequential;
mod tfrecord;
mod value;
mod workbook;

pub use columns::ColumnFinder;
pub use csv::DELIMITERS;
pub use folder::PATH_COLUMN;
pub use instance::{InstanceParser, Picture};
pub use jsonl::Room;
pub use layout::{Hints, Layout};
pub use parquet::{ParquetFile, ParquetReader};
pub use parser::{Labels, ParsedRow};
pub use reader::{BadRows, RowReader, RowStatus, SeekPoint};
pub use record::{MAX_COLUMNS, Position, RawRecord, is_total};
pub use sequential::SequentialFile;
pub use value::{
    BOOLEANS, CROSS_HALVES, Cross, DATE_FORMATS, ITEM_MARK, MAX_EXACT_FLOAT, NO_ID, NameIndex,
    Note, NumberError, NumberFormat, TIMESTAMP_FORMATS, TextMap, Value, compose, date_part,
    is_infinity, is_number_or_truth, keys_of, loose, missing_numbers, missing_times, missing_words,
    printable, read_clock, read_id, read_offset, read_other_form, show, split_list, text_key,
    unambiguous_mark, widen, words,
};
pub use workbook::Sheet;
