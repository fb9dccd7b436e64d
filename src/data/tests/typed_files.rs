//! Writes one table in each format, as the usual tools would.

use std::io::{Cursor, Write};
use std::sync::Arc;

use ::parquet::column::writer::ColumnWriter;
use ::parquet::file::writer::SerializedFileWriter;
use ::parquet::schema::parser::parse_message_type;
use chrono::{DateTime, FixedOffset, NaiveDate};
use serde_json::json;
use zip::write::{SimpleFileOptions, ZipWriter};

#[derive(Clone, Debug)]
pub enum Cell {
    Null,
    Bool(bool),
    Int(i64),
    /// Beyond 64 bits.
    Long(i128),
    Double(f64),
    Single(f32),
    Text(String),
    Bytes(Vec<u8>),
    Day(NaiveDate),
    Instant(DateTime<FixedOffset>),
}

/// Its columns, each with its name.
pub type Table = [(&'static str, Vec<Cell>)];

fn rows(table: &Table) -> impl Iterator<Item = impl Iterator<Item = (&str, &Cell)>> {
    (0..table[0].1.len()).map(|row| table.iter().map(move |(name, cells)| (*name, &cells[row])))
}

impl Cell {
    fn text(&self) -> String {
        match self {
            Self::Null => String::new(),
            Self::Bool(truth) => if *truth { "True" } else { "False" }.into(),
            Self::Int(number) => number.to_string(),
            Self::Long(number) => number.to_string(),
            Self::Double(number) => format!("{number:?}"),
            Self::Single(number) => format!("{number:?}"),
            Self::Text(text) => text.clone(),
            Self::Bytes(bytes) => String::from_utf8(bytes.clone()).unwrap(),
            Self::Day(day) => day.to_string(),
            Self::Instant(time) => time.to_rfc3339(),
        }
    }
}

pub fn csv(table: &Table) -> Vec<u8> {
    let mut file = csv::Writer::from_writer(Vec::new());
    file.write_record(table.iter().map(|(name, _)| name))
        .unwrap();
    for row in rows(table) {
        file.write_record(row.map(|(_, cell)| cell.text())).unwrap();
    }
    file.into_inner().unwrap()
}

pub fn jsonl(table: &Table) -> Vec<u8> {
    let entry = |(name, cell): (&str, &Cell)| {
        let value = match cell {
            Cell::Null => "null".into(),
            Cell::Bool(truth) => truth.to_string(),
            Cell::Int(_) | Cell::Long(_) | Cell::Double(_) | Cell::Single(_) => {
                cell.text().replace("inf", "Infinity")
            }
            _ => json!(cell.text()).to_string(),
        };
        format!("{name:?}: {value}")
    };
    let lines =
        rows(table).map(|row| format!("{{{}}}\n", Vec::from_iter(row.map(entry)).join(", ")));
    lines.collect::<String>().into()
}

pub fn parquet(table: &Table) -> Vec<u8> {
    let field = |(name, cells): &(&str, Vec<Cell>)| {
        let (physical, logical) = match cells.iter().find(|cell| !matches!(cell, Cell::Null)) {
            Some(Cell::Bool(_)) => ("boolean", ""),
            Some(Cell::Long(_)) => ("binary", "(DECIMAL(38,0))"),
            Some(Cell::Double(_)) => ("double", ""),
            Some(Cell::Single(_)) => ("float", ""),
            Some(Cell::Text(_)) => ("binary", "(STRING)"),
            Some(Cell::Bytes(_)) => ("binary", ""),
            Some(Cell::Day(_)) => ("int32", "(DATE)"),
            Some(Cell::Instant(_)) => ("int64", "(TIMESTAMP(MILLIS,true))"),
            _ => ("int64", ""),
        };
        format!("optional {physical} {name} {logical};")
    };
    let fields: String = table.iter().map(field).collect();
    let schema = Arc::new(parse_message_type(&format!("message m {{ {fields} }}")).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    for (_, cells) in table {
        let mut column = group.next_column().unwrap().unwrap();
        for cell in cells {
            use ColumnWriter::*;
            let (set, unset) = (Some(&[1][..]), Some(&[0][..]));
            match (column.untyped(), cell) {
                (BoolColumnWriter(to), Cell::Bool(truth)) => to.write_batch(&[*truth], set, None),
                (Int32ColumnWriter(to), Cell::Day(day)) => {
                    to.write_batch(&[day.to_epoch_days()], set, None)
                }
                (Int64ColumnWriter(to), Cell::Int(number)) => to.write_batch(&[*number], set, None),
                (Int64ColumnWriter(to), Cell::Instant(time)) => {
                    to.write_batch(&[time.timestamp_millis()], set, None)
                }
                (FloatColumnWriter(to), Cell::Single(number)) => {
                    to.write_batch(&[*number], set, None)
                }
                (DoubleColumnWriter(to), Cell::Double(number)) => {
                    to.write_batch(&[*number], set, None)
                }
                (ByteArrayColumnWriter(to), Cell::Long(number)) => {
                    to.write_batch(&[number.to_be_bytes().to_vec().into()], set, None)
                }
                (ByteArrayColumnWriter(to), Cell::Bytes(bytes)) => {
                    to.write_batch(&[bytes.clone().into()], set, None)
                }
                (ByteArrayColumnWriter(to), Cell::Text(text)) => {
                    to.write_batch(&[text.as_str().into()], set, None)
                }
                (BoolColumnWriter(to), _) => to.write_batch(&[], unset, None),
                (Int32ColumnWriter(to), _) => to.write_batch(&[], unset, None),
                (Int64ColumnWriter(to), _) => to.write_batch(&[], unset, None),
                (FloatColumnWriter(to), _) => to.write_batch(&[], unset, None),
                (DoubleColumnWriter(to), _) => to.write_batch(&[], unset, None),
                (ByteArrayColumnWriter(to), _) => to.write_batch(&[], unset, None),
                _ => unreachable!("no cell has another type"),
            }
            .unwrap();
        }
        column.close().unwrap();
    }
    group.close().unwrap();
    file.into_inner().unwrap()
}

/// The table starts at B3, below a title, on the second of two sheets.
pub fn xlsx(table: &Table) -> Vec<u8> {
    edited_xlsx(table, |xml| xml)
}

/// Its style 2 is that of percentages.
pub fn edited_xlsx(table: &Table, edit: impl Fn(String) -> String) -> Vec<u8> {
    /// A sheet's number for 1970-01-01.
    const EPOCH: i32 = 25_569;
    let text = |text: &str| format!(r#"t="inlineStr"><is><t xml:space="preserve">{text}</t></is>"#);
    let value = |cell: &Cell| match cell {
        Cell::Null => ">".into(),
        Cell::Bool(truth) => format!(r#"t="b"><v>{}</v>"#, u8::from(*truth)),
        Cell::Double(number) if !number.is_finite() => text(&cell.text()),
        Cell::Int(_) | Cell::Double(_) | Cell::Single(_) => format!("><v>{}</v>", cell.text()),
        Cell::Day(day) => format!(r#"s="1"><v>{}</v>"#, day.to_epoch_days() + EPOCH),
        _ => text(&cell.text()),
    };
    let sheet = |rows: Vec<Vec<String>>| {
        let row = |(cells, row): (Vec<String>, u32)| {
            let cells = cells.iter().zip('B'..);
            let cells = cells.map(|(cell, column)| format!(r#"<c r="{column}{row}" {cell}</c>"#));
            format!(r#"<row r="{row}">{}</row>"#, cells.collect::<String>())
        };
        let rows: String = rows.into_iter().zip(1..).map(row).collect();
        format!("<worksheet><sheetData>{rows}</sheetData></worksheet>")
    };
    let header = table.iter().map(|(name, _)| text(name)).collect();
    let mut cells = vec![vec![text("Sales")], Vec::new(), header];
    cells.extend(rows(table).map(|row| row.map(|(_, cell)| value(cell)).collect()));
    let kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let link = |id: u32, kind: &str, to: &str| {
        format!(r#"<Relationship Id="r{id}" Type="{kinds}/{kind}" Target="{to}"/>"#)
    };
    let links = |links: &[String]| format!("<Relationships>{}</Relationships>", links.concat());
    let sheets =
        r#"<sheet name="Notes" sheetId="1" r:id="r1"/><sheet name="Data" sheetId="2" r:id="r2"/>"#;
    let styles = r#"<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="14"/><xf numFmtId="9"/></cellXfs></styleSheet>"#;
    let mut file = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, xml) in [
        (
            "_rels/.rels",
            links(&[link(1, "officeDocument", "xl/workbook.xml")]),
        ),
        (
            "xl/workbook.xml",
            format!(r#"<workbook xmlns:r="{kinds}"><sheets>{sheets}</sheets></workbook>"#),
        ),
        (
            "xl/_rels/workbook.xml.rels",
            links(&[1, 2].map(|id| link(id, "worksheet", &format!("worksheets/{id}.xml")))),
        ),
        ("xl/styles.xml", styles.into()),
        ("xl/worksheets/1.xml", sheet(vec![vec![text("Read me")]])),
        ("xl/worksheets/2.xml", sheet(cells)),
    ] {
        file.start_file(name, SimpleFileOptions::default()).unwrap();
        file.write_all(edit(xml).as_bytes()).unwrap();
    }
    file.finish().unwrap().into_inner()
}
