//! The columns and cells of a table of predictions.

use std::fmt;

use serde::{Serialize, Serializer};

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    /// Else it holds numbers.
    pub is_text: bool,
}

impl Column {
    pub fn text(name: String) -> Self {
        Self {
            name,
            is_text: true,
        }
    }

    /// For a prediction of so many numbers.
    pub fn of_values(width: usize) -> Vec<Self> {
        let name = |at| match at {
            0 => "prediction".into(),
            _ => format!("prediction_{at}"),
        };
        (0..width).map(name).map(Self::number).collect()
    }

    pub fn number(name: String) -> Self {
        Self {
            name,
            is_text: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Cell<'a> {
    Text(&'a str),
    Number(f32),
}

/// Appends a row as one JSON object.
pub fn write_json_row(
    out: &mut Vec<u8>,
    columns: &[Column],
    cells: &[impl Serialize],
) -> serde_json::Result<()> {
    let names = columns.iter().map(|column| &column.name);
    serde_json::Serializer::new(out).collect_map(names.zip(cells))
}

/// A number is the shortest text that reads back as it, with an exponent only to save a run of zeros.
impl fmt::Display for Cell<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Text(text) => f.write_str(text),
            Self::Number(number) => match number.abs() {
                0.0 => f.write_str("0"),
                ..1e-6 => write!(f, "{number:e}"),
                _ => write!(f, "{number}"),
            },
        }
    }
}
