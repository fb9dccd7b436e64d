//! From a workbook's file to the values that its sheets show.

use std::collections::BTreeSet;
use std::io::{Cursor, Read};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use calamine::{CellErrorType, Data, Reader, SheetType, SheetVisible, Style, Xlsx};

use crate::data::format::record::MAX_COLUMNS;
use crate::data::source::open_archive;
use crate::storage::Input;

const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_UNPACKED_BYTES: u64 = 2 << 30;
const MAX_CELLS: usize = 20_000_000;
const ADVICE: &str = "save the table as CSV or Parquet";
const DAMAGED: &str = "it is a damaged workbook; copy or save it again";
/// Stands for a formula that was written by a library, which computes nothing.
pub const UNSAVED: Data = Data::Error(CellErrorType::GettingData);

/// A row that has any value.
pub struct Row {
    /// As the sheet shows it.
    pub number: u64,
    /// Each with its column, from the left.
    pub cells: Vec<(usize, Data)>,
}

/// A sheet's name and rows.
type NamedRows = (String, Vec<Row>);
/// A row and a column, both from 0.
type Place = (u32, u32);

struct Workbook {
    file: Xlsx<Cursor<Bytes>>,
    /// It asks to be computed when it is opened, as those of libraries do.
    is_uncomputed: bool,
    size: Size,
}

/// Of all cells so far. A file holds a text once, however many cells have it.
#[derive(Default)]
struct Size {
    cells: usize,
    text_bytes: u64,
}

impl Size {
    fn add(&mut self, value: &Data) -> Result<()> {
        self.cells += 1;
        ensure!(
            self.cells <= MAX_CELLS,
            "it is a workbook of more than {MAX_CELLS} cells; {ADVICE}"
        );
        if let Data::String(text) = value {
            self.text_bytes += text.len() as u64;
        }
        check_unpacked(self.text_bytes.into())
    }
}

fn check_unpacked(bytes: u128) -> Result<()> {
    ensure!(
        bytes <= MAX_UNPACKED_BYTES.into(),
        "it is a workbook of more than {} GiB when unpacked; {ADVICE}",
        MAX_UNPACKED_BYTES >> 30
    );
    Ok(())
}

/// The visible sheets that have any value. `None` for a file of another format. With `in_percent`,
/// a cell that shows 84% gives 84, and not 0.84.
pub fn read_sheets(input: &Input, in_percent: bool) -> Result<Option<Vec<NamedRows>>> {
    let Some(mut workbook) = Workbook::open(input)? else {
        return Ok(None);
    };
    let mut sheets = Vec::new();
    for sheet in workbook.file.sheets_metadata().to_vec() {
        if sheet.typ != SheetType::WorkSheet || sheet.visible != SheetVisible::Visible {
            continue;
        }
        let percentages = match in_percent {
            true => workbook.percentages(&sheet.name)?,
            false => BTreeSet::new(),
        };
        let mut rows = workbook.rows(&sheet.name, &percentages)?;
        workbook.fill_merged_cells(&sheet.name, &mut rows)?;
        if !rows.is_empty() {
            sheets.push((sheet.name, rows));
        }
    }
    Ok(Some(sheets))
}

impl Workbook {
    fn open(input: &Input) -> Result<Option<Self>> {
        let size = input.size();
        if size < 4 || input.read(0..4)? != b"PK\x03\x04"[..] {
            return Ok(None);
        }
        let mut archive = open_archive(input)?;
        let Some(index) = archive.index_for_name("xl/workbook.xml") else {
            return Ok(None);
        };
        ensure!(
            size <= MAX_FILE_BYTES,
            "it is a workbook of more than {} MiB; {ADVICE}",
            MAX_FILE_BYTES >> 20
        );
        check_unpacked(archive.decompressed_size().unwrap_or(0))?;
        let mut settings = Vec::new();
        let part = archive.by_index(index).context(DAMAGED)?;
        (part.take(MAX_FILE_BYTES).read_to_end(&mut settings)).context(DAMAGED)?;
        Ok(Some(Self {
            file: Xlsx::new(Cursor::new(input.read(0..size)?)).context(DAMAGED)?,
            is_uncomputed: memchr::memmem::find(&settings, br#"fullCalcOnLoad="1""#).is_some(),
            size: Size::default(),
        }))
    }

    fn percentages(&mut self, sheet: &str) -> Result<BTreeSet<Place>> {
        let mut cells = self.file.worksheet_cells_reader(sheet).context(DAMAGED)?;
        let (styles, mut places) = (
            Vec::from_iter(cells.styles().iter().map(is_percent)),
            BTreeSet::new(),
        );
        while let Some((cell, style)) = cells.next_cell_with_style_id().context(DAMAGED)? {
            if styles.get(style) == Some(&true)
                && matches!(cell.get_value(), calamine::DataRef::Float(_))
            {
                ensure!(
                    places.len() < MAX_CELLS,
                    "it is a workbook of more than {MAX_CELLS} cells; {ADVICE}"
                );
                places.insert(cell.get_position());
            }
        }
        Ok(places)
    }

    fn rows(&mut self, sheet: &str, percentages: &BTreeSet<Place>) -> Result<Vec<Row>> {
        let mut cells = self.file.worksheet_cells_reader(sheet).context(DAMAGED)?;
        let mut rows: Vec<Row> = Vec::new();
        // XlsxWriter gives every formula the result 0. These are their places in `rows`.
        let mut placeholders = self.is_uncomputed.then(Vec::new);
        while let Some(cell) = cells.next_cell_with_formula_metadata().context(DAMAGED)? {
            let ((row, column), is_formula) = (cell.pos, cell.formula.is_some());
            let value = match Data::from(cell.value) {
                Data::Empty if is_formula => UNSAVED,
                Data::Empty => continue,
                Data::String(text) if text.is_empty() => continue,
                // A product would make 7.000000000000001 of 7%.
                Data::Float(share) if percentages.contains(&cell.pos) => {
                    Data::Float(format!("{share}e2").parse().unwrap_or(share))
                }
                value => value,
            };
            self.size.add(&value)?;
            ensure!(
                (column as usize) < MAX_COLUMNS,
                "it is a workbook of more than {MAX_COLUMNS} columns; {ADVICE}"
            );
            let number = u64::from(row) + 1;
            if rows.last().is_none_or(|row| row.number != number) {
                let cells = Vec::new();
                rows.push(Row { number, cells });
            }
            let at = rows.len() - 1;
            match &mut placeholders {
                Some(places) if is_formula && is_zero(&value) => {
                    places.push((at, rows[at].cells.len()))
                }
                _ if is_formula && value != UNSAVED => placeholders = None,
                _ => {}
            }
            rows[at].cells.push((column as usize, value));
        }
        for (row, cell) in placeholders.into_iter().flatten() {
            rows[row].cells[cell].1 = UNSAVED;
        }
        Ok(rows)
    }

    /// Cells of one column that are merged, as pandas does with an index, show the top one's value.
    fn fill_merged_cells(&mut self, sheet: &str, rows: &mut [Row]) -> Result<()> {
        let merged = self
            .file
            .merge_cells_by_sheet_name(sheet)
            .context(DAMAGED)?;
        for area in merged.iter().filter(|area| area.start.1 == area.end.1) {
            let (column, [top, bottom]) = (
                area.start.1 as usize,
                [area.start.0, area.end.0].map(|row| u64::from(row) + 1),
            );
            let place = |row: &Row| row.cells.binary_search_by_key(&column, |cell| cell.0);
            let Ok(first) = rows.binary_search_by_key(&top, |row| row.number) else {
                continue;
            };
            let Ok(value) = place(&rows[first]).map(|at| rows[first].cells[at].1.clone()) else {
                continue;
            };
            for row in rows[first + 1..]
                .iter_mut()
                .take_while(|row| row.number <= bottom)
            {
                self.size.add(&value)?;
                match place(row) {
                    Ok(at) => row.cells[at].1 = value.clone(),
                    Err(at) => row.cells.insert(at, (column, value.clone())),
                }
            }
        }
        Ok(())
    }
}

/// In a column of dates, a 0 is a time.
fn is_zero(value: &Data) -> bool {
    match value {
        Data::DateTime(time) => time.as_f64() == 0.0,
        _ => *value == Data::Float(0.0),
    }
}

/// In a format's code, a `%` in quotes or after a backslash is only text.
fn is_percent(style: &Style) -> bool {
    let code = style
        .number_format
        .as_ref()
        .map_or("", |format| &format.format_code);
    (code.split('"').step_by(2)).any(|part| part.replace("\\%", "").contains('%'))
}
