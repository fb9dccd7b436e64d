//! What a cell means. A format yields a `datum`, and `cell` makes a feature's value of it.

mod cell;
mod date;
mod datum;
mod hashing;
mod key;
mod list;
mod missing;
mod number;
mod single;
mod spelling;
pub mod words;

pub use cell::{Cell, CellReader, CellType, NO_ID, Value, read_id};
pub use date::{
    DATE_FORMATS, Moment, TIMESTAMP_FORMATS, date_part, read_clock, read_offset, read_other_form,
};
pub use datum::{Datum, Note, Notes, Span, append, is_text};
pub use hashing::{CROSS_HALVES, Cross, text_key};
pub use key::{BOOLEANS, MAX_EXACT_FLOAT, keys_of};
pub use list::{ITEM_MARK, split_list, trimmed};
pub use missing::{is_number_or_truth, missing_numbers, missing_times, missing_words};
pub use number::{NumberError, NumberFormat, is_infinity, unambiguous_mark};
pub use single::widen;
pub use spelling::{NameIndex, TextMap, compose, decode_cell, loose, printable, shorten, show};
