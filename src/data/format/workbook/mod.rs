//! Excel workbooks (`.xlsx`), whose cells are typed. A sheet is read whole.

mod cells;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use calamine::Data;
use tracing::warn;

use super::csv::HeadRow;
use super::layout::{Hints, Layout};
use super::record::{Position, RawRecord, is_total};
use super::sequential::HEAD_ROWS;
use super::value::{Datum, Moment, compose};
use crate::job::Format;
use crate::storage::Input;
use cells::{Row, UNSAVED, read_sheets};

/// The table on one sheet.
pub struct Sheet {
    /// A gap between two rows is then so many rows of nulls.
    pub keeps_empty_rows: bool,
    /// The fields in which a formula needs a result. At first, all.
    pub used: BTreeSet<usize>,
    /// The number of the latest row, or of the header.
    line: u64,
    width: usize,
    first_column: usize,
    rows: std::vec::IntoIter<Row>,
}

impl Sheet {
    /// The table of the first visible sheet that has the most of the hints' names. `None` for a file
    /// of another format.
    pub fn open(input: &Input, path: &Path, hints: &Hints) -> Result<Option<(Self, Layout)>> {
        let Some(sheets) = read_sheets(input, hints.drops_percent_signs)? else {
            return Ok(None);
        };
        let tables = sheets
            .into_iter()
            .map(|(name, rows)| (name, Self::of(rows, hints)));
        let mut tables = Vec::from_iter(tables);
        tables.sort_by_key(|(_, (_, layout))| std::cmp::Reverse(layout.found));
        if let [(first, (_, best)), (second, (_, next)), ..] = &tables[..]
            && best.found == next.found
        {
            let shown = path.display();
            warn!(
                "{shown}: only the sheet {first:?} is read; to use {second:?}, save it by itself"
            );
        }
        let first = tables.into_iter().next();
        Ok(Some(first.context("it is a workbook without any value")?.1))
    }

    fn of(mut rows: Vec<Row>, hints: &Hints) -> (Self, Layout) {
        let layout_in = |rows: &[Row], columns: Range<usize>| {
            let as_text = |row: &Row| {
                let mut cells = vec![String::new(); columns.len()];
                for (column, cell) in row.cells.iter().filter(|cell| columns.contains(&cell.0)) {
                    cells[column - columns.start] = text_of(cell);
                }
                HeadRow {
                    line: row.number,
                    cells,
                }
            };
            Layout::of_rows(rows.iter().take(HEAD_ROWS).map(as_text).collect(), hints)
        };
        // A title may stand to the left of its table.
        let titles = layout_in(&rows, used_columns(&rows)).titles;
        rows.drain(..titles.len());
        let columns = used_columns(&rows);
        let layout = Layout {
            format: Some(Format::Xlsx),
            titles,
            // As text, its typed numbers would seem to prove a decimal point.
            rows: Vec::new(),
            ..layout_in(&rows, columns.clone())
        };
        rows.retain(|row| row.number > layout.last_line);
        let sheet = Self {
            keeps_empty_rows: false,
            used: (0..columns.len()).collect(),
            line: match layout.names {
                Some(_) => layout.last_line,
                None => rows.first().map_or(0, |row| row.number - 1),
            },
            width: columns.len(),
            first_column: columns.start,
            rows: rows.into_iter(),
        };
        (sheet, layout)
    }

    /// False at the end.
    pub fn read(&mut self, record: &mut RawRecord) -> bool {
        let Some(next) = self.rows.as_slice().first() else {
            return false;
        };
        let is_gap = self.keeps_empty_rows && self.line + 1 < next.number;
        self.line = if is_gap { self.line + 1 } else { next.number };
        let row = if is_gap { None } else { self.rows.next() };
        let (cells, offset, line) = (
            row.map_or(Vec::new(), |row| row.cells),
            self.line,
            self.line,
        );
        record.start_typed(Position { offset, line }, self.width);
        record.is_never_blank = !is_gap;
        for (column, cell) in &cells {
            let field = column - self.first_column;
            record.data[field] = match *cell {
                Data::Int(number) => Datum::Int(number),
                Data::Float(number) => whole_or_float(number),
                Data::Bool(truth) => Datum::Bool(truth),
                Data::DateTime(time) if time.is_duration() => {
                    Datum::Float((time.as_f64() * 86_400_000.0).round() / 1000.0)
                }
                Data::DateTime(time)
                    if time.as_f64() >= 1.0
                        && let Some(clock) = clock_of(cell) =>
                {
                    match clock.time() == chrono::NaiveTime::MIN {
                        true => Datum::Date(clock.date()),
                        false => Datum::Time(Moment::as_written(clock)),
                    }
                }
                UNSAVED if !self.used.contains(&field) => Datum::Null,
                UNSAVED => {
                    record.error = Some(format!(
                        "the formula in column {} has no saved result; open the workbook in a spreadsheet program, and save it",
                        field + 1
                    ));
                    Datum::Null
                }
                _ => record.add_text(field, text_of(cell).as_bytes()),
            };
        }
        if self.rows.len() == 0 && cells.len() < self.width && is_total(record.text(0).as_bytes()) {
            record.error = Some("the last row holds totals, not data".into());
        }
        true
    }
}

fn used_columns(rows: &[Row]) -> Range<usize> {
    let columns = rows.iter().flat_map(|row| &row.cells).map(|cell| cell.0);
    columns.clone().min().unwrap_or(0)..columns.max().map_or(0, |last| last + 1)
}

/// A sheet stores every number as a float, and shows a whole one without a point.
fn whole_or_float(number: f64) -> Datum {
    match number.fract() == 0.0 && number.abs() < 1e15 {
        true => Datum::Int(number as i64),
        false => Datum::Float(number),
    }
}

fn clock_of(cell: &Data) -> Option<chrono::NaiveDateTime> {
    /// The day after 9999-12-31, which is the last that a sheet can show.
    const END: f64 = 2_958_466.0;
    match cell {
        Data::DateTime(time) if (0.0..END).contains(&time.as_f64()) => time.as_datetime(),
        _ => None,
    }
}

fn text_of(cell: &Data) -> String {
    match (cell, clock_of(cell)) {
        (Data::DateTime(time), Some(clock)) if time.as_f64() < 1.0 => clock.time().to_string(),
        (_, Some(clock)) => clock.to_string().replace(" 00:00:00", ""),
        _ => compose(cell.to_string().trim_ascii().into()).into_owned(),
    }
}
