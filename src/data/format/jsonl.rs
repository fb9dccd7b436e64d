//! JSON Lines: an object on each line, whose keys are the columns.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::lines::Lines;
use super::record::RawRecord;
use super::value::{Datum, NameIndex, append, compose, decode_cell};

/// Starts a string that stands for a number which serde_json would refuse or round.
const NUMBER_MARK: &str = "\0number ";
/// A whole number of fewer digits fits 64 bits.
const LONG_DIGITS: usize = 19;

/// The bytes of names and cells that flattening may still make. They can grow with the square of
/// the text, as in a list of objects that each have a key of their own.
pub struct Room(usize);

impl Room {
    const CELL_BYTES: usize = 16;

    pub fn for_text(bytes: usize) -> Self {
        Self((bytes + (1 << 20)) * Self::CELL_BYTES)
    }

    fn take(&mut self, bytes: usize) -> Option<()> {
        self.0.checked_sub(bytes).map(|rest| self.0 = rest)
    }
}

/// The keys that fill a record's fields.
pub struct JsonKeys {
    names: NameIndex,
    /// The columns that the job reads, and the field of each.
    read: (NameIndex, Vec<Option<usize>>),
    /// For each field, the one that is read and whose key it spells otherwise.
    respells: Vec<Option<usize>>,
}

impl JsonKeys {
    /// Another spelling stands in for those of the `columns` that are `read`.
    pub fn new(columns: &[String], read: &[String]) -> Self {
        let (names, read) = (NameIndex::new(columns), BTreeSet::from_iter(read));
        let read = Vec::from_iter(read.into_iter().cloned());
        let fields = read
            .iter()
            .map(|name| Some(names.find(name.as_bytes())? as usize));
        let mut keys = Self {
            read: (NameIndex::new(&read), fields.collect()),
            names,
            respells: Vec::new(),
        };
        let other =
            |(field, key): (usize, &String)| keys.field_read_as(key).filter(|&it| it != field);
        keys.respells = columns.iter().enumerate().map(other).collect();
        keys
    }

    fn field_read_as(&self, key: &str) -> Option<usize> {
        let (names, fields) = &self.read;
        fields[names.find(key.as_bytes())? as usize]
    }
}

/// False at the end. An absent key gives a null. As in a header, its exact spelling comes first.
pub fn read(lines: &mut Lines, keys: &JsonKeys, record: &mut RawRecord) -> Result<bool> {
    let Some((position, line)) = lines.next()? else {
        return Ok(false);
    };
    record.start_typed(position, keys.respells.len());
    record.is_never_blank = false;
    let outcome = decode_cell(line, record.as_text).and_then(|line| {
        let (mut respelled, mut nulls) = (Vec::new(), Vec::new());
        let outcome = each_cell(&line, record.as_text, &mut |key, value| {
            let field = keys.names.exact.get(key.as_bytes()).map(|&at| at as usize);
            let field = field.filter(|&field| field < keys.respells.len());
            let other = field.map_or_else(|| keys.field_read_as(key), |field| keys.respells[field]);
            respelled.extend(
                other
                    .filter(|_| !record.as_text)
                    .map(|other| (other, value.clone())),
            );
            match field {
                Some(_) if record.as_text && value.is_object() => {}
                Some(field) if value.is_null() => nulls.push(field),
                Some(field) => record.data[field] = datum_of(value, field, record),
                None => {}
            }
        });
        for (field, value) in respelled {
            if record.data[field] == Datum::Null && !nulls.contains(&field) {
                record.data[field] = datum_of(value, field, record);
            }
        }
        outcome.map_err(|error| {
            let cause = error.to_string().replace("at line 1 column", "at column");
            format!("it is not one JSON object ({cause})")
        })
    });
    record.error = outcome.err();
    Ok(true)
}

/// Every key in these lines, in the order of first appearance.
pub fn keys_in(lines: &[u8], as_text: bool) -> Vec<String> {
    let (mut keys, mut seen) = (Vec::new(), BTreeSet::new());
    for line in lines.split(|&byte| byte == b'\n') {
        // A damaged line is reported when its row is read.
        let line = decode_cell(line, as_text).unwrap_or_default();
        let _ = each_cell(&line, false, &mut |key, value| {
            if !value.is_object() && !seen.contains(key) {
                seen.insert(key.to_owned());
                keys.push(key.to_owned());
            }
        });
    }
    keys
}

fn each_cell(
    line: &str,
    as_text: bool,
    take: &mut dyn FnMut(&str, Value),
) -> serde_json::Result<()> {
    let object = parse(line.trim_ascii(), as_text)?;
    flatten("", object, &mut Room(usize::MAX), take);
    Ok(())
}

pub fn parse<T: DeserializeOwned>(text: &str, as_text: bool) -> serde_json::Result<T> {
    let mut runs = text.as_bytes().split(|byte| !byte.is_ascii_digit());
    let marked = || serde_json::from_str(&with_marked_numbers(text, as_text));
    match serde_json::from_str(text) {
        Ok(_) if runs.any(|digits| digits.len() >= LONG_DIGITS) => marked(),
        parsed => parsed.or_else(|error| marked().map_err(|_| error)),
    }
}

/// Python writes `NaN`, `Infinity` and whole numbers of any length, which serde_json does not read.
fn with_marked_numbers(line: &str, as_text: bool) -> String {
    let (mut in_string, mut result) = (false, String::new());
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c);
    for piece in line.split_inclusive('"') {
        for token in piece.split_inclusive(is_separator) {
            let word = token.trim_end_matches(is_separator);
            let digits = word.strip_prefix('-').unwrap_or(word);
            let is_long = digits.len() >= LONG_DIGITS && digits.bytes().all(|c| c.is_ascii_digit());
            match word {
                "NaN" if !in_string => result += "null",
                _ if !in_string && !as_text && (is_long || digits == "Infinity") => {
                    result += &Value::from(format!("{NUMBER_MARK}{word}")).to_string()
                }
                _ => result += word,
            }
            result += &token[word.len()..];
        }
        let backslashes = piece
            .bytes()
            .rev()
            .skip(1)
            .take_while(|&byte| byte == b'\\');
        in_string ^= backslashes.count() % 2 == 0;
    }
    result
}

/// A nested key is named by its path, as in `user.age`. The keys of the objects in a list are lists too.
/// `None` if the room runs out.
pub fn flatten(
    prefix: &str,
    object: Map<String, Value>,
    room: &mut Room,
    take: &mut dyn FnMut(&str, Value),
) -> Option<()> {
    for (key, value) in object {
        let key = compose(key.into()).into_owned();
        let key = if prefix.is_empty() {
            key
        } else {
            format!("{prefix}.{key}")
        };
        room.take(key.len())?;
        match value {
            Value::Object(inner) => {
                // A feature that reads this key must not take it for an absent one.
                take(&key, Map::new().into());
                flatten(&key, inner, room, take)?
            }
            Value::Array(items) if items.iter().any(Value::is_object) => {
                flatten(&key, by_key(items, room)?, room, take)?
            }
            other => take(&key, other),
        }
    }
    Some(())
}

/// Turns a list of objects into an object of lists, all of the same length.
fn by_key(items: Vec<Value>, room: &mut Room) -> Option<Map<String, Value>> {
    let keys = items
        .iter()
        .filter_map(Value::as_object)
        .flat_map(Map::keys);
    let list = |key: &String| {
        (
            key.clone(),
            items.iter().map(|item| item[key].clone()).collect(),
        )
    };
    let keys = BTreeSet::from_iter(keys);
    room.take(keys.len() * items.len() * Room::CELL_BYTES)?;
    Some(keys.into_iter().map(list).collect())
}

pub fn datum_of(value: Value, field: usize, record: &mut RawRecord) -> Datum {
    match value {
        Value::Null => Datum::Null,
        Value::Bool(truth) => Datum::Bool(truth),
        Value::Number(number) => match (number.as_i64(), number.as_u64(), number.as_f64()) {
            (Some(whole), ..) => Datum::Int(whole),
            (_, Some(whole), _) => Datum::Unsigned(whole),
            (.., Some(float)) if !record.as_text => Datum::Float(float),
            _ => Datum::Digits(append(&mut record.bytes, number.to_string())),
        },
        Value::String(text) => match text.strip_prefix(NUMBER_MARK) {
            Some("Infinity") => Datum::Float(f64::INFINITY),
            Some("-Infinity") => Datum::Float(f64::NEG_INFINITY),
            Some(digits) => Datum::Digits(append(&mut record.bytes, digits)),
            None => record.add_text(field, text.as_bytes()),
        },
        Value::Array(items) => {
            let first = record.items.len();
            for item in items {
                match datum_of(item, field, record) {
                    Datum::List(_) => {}
                    item => record.items.push(item),
                }
            }
            record.list_from(first)
        }
        Value::Object(_) => record.add_text(field, value.to_string().as_bytes()),
    }
}
