//! JSON Lines: an object on each line, whose keys are the columns.

use std::collections::{BTreeMap, BTreeSet};

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value};

use super::lines::Lines;
use super::list::ITEM_MARK;
use super::record::Record;
use super::spelling::{compose, decode};

/// The field that each key fills. Other keys are passed over.
pub(super) type Keys = Arc<BTreeMap<String, usize>>;

/// False at the end. An absent key and `null` give an empty field.
pub(super) fn read(lines: &mut Lines, keys: &Keys, record: &mut Record) -> Result<bool> {
    let Some((place, line)) = lines.next()? else {
        return Ok(false);
    };
    let mut texts = vec![String::new(); keys.len()];
    let outcome = each_cell(line, &mut |key, text| {
        if let Some(&field) = keys.get(key) {
            texts[field] = text;
        }
    });
    record.set_fields(texts.iter().map(|text| text.trim_ascii()));
    (record.place, record.has_lists) = (place, true);
    record.fault = outcome.err().map(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        format!("it is not one JSON object ({cause})")
    });
    Ok(true)
}

/// Every key in these lines, in the order of first appearance.
pub(super) fn keys_in(lines: &[u8]) -> Vec<String> {
    let (mut keys, mut seen) = (Vec::new(), BTreeSet::new());
    for line in lines.split(|&byte| byte == b'\n') {
        // A damaged line is reported when its row is read.
        let _ = each_cell(line, &mut |key, _| {
            if !seen.contains(key) {
                seen.insert(key.to_owned());
                keys.push(key.to_owned());
            }
        });
    }
    keys
}

fn each_cell(line: &[u8], take: &mut dyn FnMut(&str, String)) -> serde_json::Result<()> {
    let line = compose(decode(line.trim_ascii()));
    let object = serde_json::from_str(&line)
        .or_else(|error| serde_json::from_str(&without_nan(&line)).map_err(|_| error))?;
    flatten("", object, take);
    Ok(())
}

/// Python writes a missing number as a bare `NaN`, which JSON does not have.
fn without_nan(line: &str) -> String {
    let (mut in_string, mut result) = (false, String::new());
    for piece in line.split_inclusive('"') {
        result += &if in_string {
            piece.to_owned()
        } else {
            piece.replace("NaN", "null")
        };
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
fn flatten(prefix: &str, object: Map<String, Value>, take: &mut dyn FnMut(&str, String)) {
    for (key, value) in object {
        let key = if prefix.is_empty() {
            key
        } else {
            format!("{prefix}.{key}")
        };
        match value {
            Value::Object(inner) => flatten(&key, inner, take),
            Value::Array(items) if items.iter().any(Value::is_object) => {
                flatten(&key, by_key(items), take)
            }
            other => take(&key, text_of(other)),
        }
    }
}

/// Turns a list of objects into an object of lists, all of the same length.
fn by_key(items: Vec<Value>) -> Map<String, Value> {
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
    BTreeSet::from_iter(keys).into_iter().map(list).collect()
}

fn text_of(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => compose(text.into()).into_owned(),
        Value::Array(items) => Vec::from_iter(items.into_iter().map(text_of))
            .join(char::from(ITEM_MARK).encode_utf8(&mut [0])),
        other => other.to_string(),
    }
}
