//! Predictions as CSV or JSON Lines.

use std::fmt::Write;

use anyhow::Result;

use super::{Row, Writer};
use crate::model::{Cell, Column, write_json_row};
use crate::report::escape;

/// A spreadsheet runs a cell that starts with one of these. The wide ones count in East Asian locales.
const FORMULA_SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub struct Csv {
    /// For a terminal, where a line break in a cell would pass for the start of a message.
    pub escapes: bool,
}

impl Csv {
    pub fn header(&self, columns: &[Column]) -> Result<Vec<u8>> {
        let names = columns.iter().map(|column| Some(Cell::Text(&column.name)));
        self.prepare(&[names.collect()])
    }
}

/// A sign alone, or before a number in any locale's spelling, runs nothing.
fn is_formula(text: &str) -> bool {
    let is_digits = |text: &str| {
        (text.bytes()).all(|byte| byte.is_ascii_digit() || matches!(byte, b'.' | b',' | b'%'))
    };
    let text = text.trim_start();
    match text.strip_prefix(['+', '-']) {
        Some(rest) => {
            let has_digit = rest.contains(|c: char| c.is_ascii_digit());
            !(is_digits(rest) || (has_digit && text.parse::<f64>().is_ok()))
        }
        None => text.starts_with(FORMULA_SIGNS),
    }
}

impl Writer for Csv {
    type Piece = Vec<u8>;

    fn prepare(&self, rows: &[Row]) -> Result<Vec<u8>> {
        let (mut csv, mut field) = (csv::Writer::from_writer(Vec::new()), String::new());
        for row in rows {
            for cell in row {
                field.clear();
                match cell {
                    Some(Cell::Text(text)) if is_formula(text) => write!(field, "'{text}")?,
                    Some(cell) => write!(field, "{cell}")?,
                    None => {}
                }
                match self.escapes {
                    true => csv.write_field(&*escape(&field))?,
                    false => csv.write_field(&field)?,
                }
            }
            csv.write_record(None::<&[u8]>)?;
        }
        Ok(csv.into_inner()?)
    }

    fn append(&mut self, piece: Vec<u8>) -> Result<Vec<u8>> {
        Ok(piece)
    }

    fn finish(self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

pub struct JsonLines(pub Vec<Column>);

impl Writer for JsonLines {
    type Piece = Vec<u8>;

    fn prepare(&self, rows: &[Row]) -> Result<Vec<u8>> {
        let mut lines = Vec::new();
        for row in rows {
            write_json_row(&mut lines, &self.0, row)?;
            lines.push(b'\n');
        }
        Ok(lines)
    }

    fn append(&mut self, piece: Vec<u8>) -> Result<Vec<u8>> {
        Ok(piece)
    }

    fn finish(self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_told_from_numbers_and_words() {
        for text in [
            "=1+2",
            "@SUM(A1)",
            "+A1",
            "-2+3",
            "-inf",
            "-e1",
            "\t=1",
            "\r@x",
            " -1-1",
            "＝1",
            "=",
            "-1+cmd|' /C calc'!A0",
        ] {
            assert!(is_formula(text), "{text:?}");
        }
        for text in [
            "-1", "+1", "-0.5", "-1.234,5", "-1e-9", "-5%", "-", "+", "a=b", "<=50K", "'a", "",
        ] {
            assert!(!is_formula(text), "{text:?}");
        }
    }
}
