//! An instance of a request: a row of JSON Lines that comes without a file around it.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT};
use serde_json::{Map, Value};

use super::jsonl::{self, Room};
use super::parser::{ParsedRow, Parser};
use super::record::{Position, RawRecord};
use super::value::{Datum, NameIndex, append, shorten, show};
use crate::data::source::data_of;
use crate::job::{FeatureType, Job, suggest};

/// The one key of an object that stands for bytes, as in TensorFlow Serving.
const BASE64: &str = "b64";
/// How many unknown and absent columns are compared, to find the likeliest slip.
const MAX_COMPARED: usize = 100;

/// What an instance gives for the job's image.
pub enum Picture {
    File(Vec<u8>),
    Pixels(Vec<u8>),
}

/// Gives the pixels that the parser is to find in the image's cell, if it needs any.
pub type TakePicture<'a> = dyn FnMut(Picture) -> Result<Vec<u8>, String> + 'a;

/// Under which spelling an instance has a column. As in a header, the exact one comes first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Spelling {
    Absent,
    Loose,
    Exact,
}

#[derive(Clone)]
struct Given {
    spelling: Spelling,
    value: Value,
    is_base64: bool,
}

pub struct InstanceParser {
    parser: Arc<Parser>,
    /// Those that the features read.
    columns: Vec<String>,
    names: NameIndex,
    /// The job's other columns, such as the label.
    unread: NameIndex,
    image_field: Option<usize>,
}

impl InstanceParser {
    /// For `may_have_points`, see `DataFile`.
    pub fn new(job: &Job, may_have_points: bool) -> Result<Self> {
        let data = data_of(job)?;
        let read = job.features.iter().flat_map(|it| it.all_columns());
        let columns = Vec::from_iter(BTreeSet::from_iter(read.cloned()));
        let labels = data.labels().map(|label| &label.column);
        let unread = (labels.chain(&data.weight).chain(&data.group))
            .chain(data.columns.iter().flatten())
            .cloned();
        let image = job.features.iter().find(|it| it.kind == FeatureType::Image);
        Ok(Self {
            parser: Parser::of_instances(job, &columns, may_have_points)?,
            names: NameIndex::new(&columns),
            unread: NameIndex::new(&Vec::from_iter(unread)),
            image_field: image.and_then(|it| columns.binary_search(&it.sources()[0]).ok()),
            columns,
        })
    }

    /// A text that holds instances.
    pub fn read_json(&self, text: &str) -> serde_json::Result<Value> {
        jsonl::parse(text, self.parser.as_text)
    }

    /// Fills `record` and `row`, or says what is wrong with the instance.
    pub fn parse(
        &self,
        instance: Value,
        room: &mut Room,
        take_picture: &mut TakePicture,
        record: &mut RawRecord,
        row: &mut ParsedRow,
    ) -> Result<(), String> {
        record.start_typed(Position::default(), self.columns.len());
        record.notes.clear();
        record.as_text = self.parser.as_text;
        for (field, given) in self.cells(instance, room)?.into_iter().enumerate() {
            let datum = match given.value {
                value if Some(field) == self.image_field => picture(value, given.is_base64)
                    .and_then(&mut *take_picture)
                    .map(|cell| Datum::Text(append(&mut record.bytes, cell))),
                value if given.is_base64 => bytes_datum(&value, record),
                Value::Object(_) => Err("it holds an object; give a value, or a list".into()),
                value => Ok(jsonl::datum_of(value, field, record)),
            };
            record.data[field] =
                datum.map_err(|problem| format!("column {}: {problem}", self.columns[field]))?;
        }
        self.parser.parse(record, row)
    }

    /// One for each column.
    fn cells(&self, instance: Value, room: &mut Room) -> Result<Vec<Given>, String> {
        let absent = Given {
            spelling: Spelling::Absent,
            value: Value::Null,
            is_base64: false,
        };
        let (mut cells, mut unknown) = (vec![absent; self.columns.len()], Vec::new());
        let mut take = |key: &str, value: Value| {
            let (name, is_base64) = match key.rsplit_once('.') {
                Some((name, BASE64)) if !self.names.has(key) => (name, true),
                _ => (key, false),
            };
            let Some(field) = self.names.find(name.as_bytes()) else {
                if unknown.len() < MAX_COMPARED && !is_empty(&value) {
                    unknown.push((name.to_owned(), value));
                }
                return;
            };
            let spelling = match self.columns[field as usize] == name {
                true => Spelling::Exact,
                false => Spelling::Loose,
            };
            if spelling >= cells[field as usize].spelling {
                cells[field as usize] = Given {
                    spelling,
                    value,
                    is_base64,
                };
            }
        };
        jsonl::flatten("", self.object_of(instance)?, room, &mut take).ok_or(
            "its nested keys are too long, or its lists' objects have too many different keys; leave out those that the model does not read",
        )?;
        let named = self.columns.iter().zip(&cells);
        let absent = named.filter(|(_, given)| given.spelling == Spelling::Absent);
        let absent = Vec::from_iter(absent.map(|(name, _)| &**name).take(MAX_COMPARED));
        unknown.retain(|(name, _)| !absent.is_empty() && !self.unread.has(name));
        likeliest_slip(&unknown, &absent).map_or(Ok(cells), Err)
    }

    /// The value of a model's only column may stand alone.
    fn object_of(&self, instance: Value) -> Result<Map<String, Value>, String> {
        let is_bytes = |keys: &Map<_, _>| keys.keys().eq([BASE64]) && !self.names.has(BASE64);
        match (instance, &self.columns[..]) {
            (Value::Object(keys), columns) if columns.len() != 1 || !is_bytes(&keys) => Ok(keys),
            (value, [only]) => Ok(Map::from_iter([(only.clone(), value)])),
            (value, _) => Err(format!(
                "{} is not an object; give {{COLUMN: VALUE}}",
                show_json(&value)
            )),
        }
    }
}

/// Of an object, only the keys inside it count.
fn is_empty(value: &Value) -> bool {
    value.is_null() || value.is_object() || value.as_array().is_some_and(Vec::is_empty)
}

/// Where one column is unknown and another is absent, the first may have been meant for the second.
fn likeliest_slip(unknown: &[(String, Value)], absent: &[&str]) -> Option<String> {
    let likeness = |name: &str| {
        let name = shorten(name);
        let each = absent.iter().map(|it| strsim::jaro_winkler(&name, it));
        each.fold(0.0, f64::max)
    };
    let rated = unknown.iter().map(|it| (likeness(&it.0), it));
    let (_, (name, value)) = rated.max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(format!(
        "the model reads no column {}, which holds {}, and columns that it does read are absent ({}); correct the name or leave it out, or give the absent ones as null",
        show(name.as_bytes()),
        show_json(value),
        suggest(name, absent),
    ))
}

fn show_json(value: &Value) -> String {
    shorten(&value.to_string())
}

fn decode_base64(value: &Value) -> Result<Vec<u8>, String> {
    let decode = |text: &str| {
        // Many encoders break their lines.
        let text = String::from_iter(text.split_ascii_whitespace());
        let decoded = STANDARD_PAD_INDIFFERENT.decode(&text);
        (decoded.or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(&text))).ok()
    };
    (value.as_str().and_then(decode)).ok_or_else(|| format!("{} is not base64", show_json(value)))
}

fn bytes_datum(value: &Value, record: &mut RawRecord) -> Result<Datum, String> {
    let Value::Array(items) = value else {
        return Ok(Datum::Bytes(append(
            &mut record.bytes,
            decode_base64(value)?,
        )));
    };
    let first = record.items.len();
    for item in items {
        let item = Datum::Bytes(append(&mut record.bytes, decode_base64(item)?));
        record.items.push(item);
    }
    Ok(record.list_from(first))
}

fn picture(value: Value, is_base64: bool) -> Result<Picture, String> {
    match value {
        _ if is_base64 => decode_base64(&value).map(Picture::File),
        Value::Array(_) => {
            let mut pixels = Vec::new();
            add_pixels(&value, &mut pixels).map(|()| Picture::Pixels(pixels))
        }
        _ => Err(format!(
            r#"{} is not an image; send the file's bytes as {{"b64": "..."}}, since no path or URL is read"#,
            show_json(&value)
        )),
    }
}

fn add_pixels(value: &Value, pixels: &mut Vec<u8>) -> Result<(), String> {
    match (value, value.as_f64()) {
        (Value::Array(items), _) => items.iter().try_for_each(|it| add_pixels(it, pixels))?,
        (_, Some(number)) if f64::from(number as u8) == number => pixels.push(number as u8),
        _ => {
            let value = show_json(value);
            return Err(format!("{value} is not a whole number from 0 to 255"));
        }
    }
    Ok(())
}
