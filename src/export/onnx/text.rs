//! From text to a category's key and a vocabulary's id, as `data::format` finds them.

use std::collections::{BTreeMap, BTreeSet};

use unicode_normalization::UnicodeNormalization;

use super::builder::{Attribute, Builder, Value};
use super::proto::DataType;
use crate::data::{BOOLEANS, MAX_EXACT_FLOAT, NameIndex, compose, keys_of};
use crate::job::DataSpec;

/// From the first to the last character that is not ASCII white space.
const TRIMMED: &str = r"(?s)\S(.*\S)?";
/// `7.0`, `1e+05` and `1.2E7`.
const FLOAT: &str = r"^-?((0|[1-9]\d{0,19})\.0+|\d[eE]\+\d\d?|\d\.\d+[eE]\+?\d\d?)$";

/// Applies an operator that needs a flat list with some text in it.
fn on_each(onnx: &Builder, texts: Value, filler: &str, op: impl Fn(Value) -> Value) -> Value {
    let flat = [onnx.reshape_rows(texts, &[]), onnx.texts(&[filler.into()])];
    let results = onnx.reshape_rows(op(onnx.concat(&flat, 0)), &[]);
    let results = onnx.slice(results, 0, 0, -1);
    let shaped = [results, onnx.op("Shape", &[texts])];
    onnx.op_with("Reshape", &shaped, [("allowzero", Attribute::Int(1))])
}

/// The pattern's one match in each text, or the empty text. It must match `example`.
fn matches(onnx: &Builder, texts: Value, pattern: &'static str, example: &str) -> Value {
    on_each(onnx, texts, example, |flat| tokens(onnx, flat, pattern))
}

/// A row of each text's matches, padded with empty texts.
pub fn tokens(onnx: &Builder, texts: Value, pattern: &'static str) -> Value {
    let attributes = [
        ("tokenexp", Attribute::Text(pattern)),
        ("pad_value", Attribute::Text("")),
        ("mincharnum", Attribute::Int(1)),
        ("mark", Attribute::Int(0)),
    ];
    onnx.op_with("Tokenizer", &[texts], attributes)
}

pub fn trimmed(onnx: &Builder, texts: Value) -> Value {
    matches(onnx, texts, TRIMMED, "x")
}

/// Which of the texts are empty or among `words`.
pub fn is_among(onnx: &Builder, texts: Value, words: &[String]) -> Value {
    let words = BTreeSet::from_iter(words.iter().cloned().chain([String::new()]));
    let place = onnx.find(texts, Attribute::Texts(Vec::from_iter(words)), -1);
    onnx.op_scalar("GreaterOrEqual", place, 0i64)
}

/// A whole number loses its point, and a boolean its capitals.
pub fn keys(onnx: &Builder, texts: Value) -> Value {
    let floats = matches(onnx, texts, FLOAT, "1.0");
    let fraction = onnx.texts(&["0.5".into()]);
    let floats = onnx.op("Where", &[is_among(onnx, floats, &[]), fraction, floats]);
    let floats = onnx.cast(floats, DataType::Double);
    let is_exact = onnx.op_scalar("Less", onnx.op("Abs", &[floats]), MAX_EXACT_FLOAT);
    let floats = onnx.op("Where", &[is_exact, floats, onnx.scalar(0.5f64)]);
    let whole = onnx.cast(floats, DataType::Int64);
    let is_whole = onnx.op("Equal", &[onnx.cast(whole, DataType::Double), floats]);
    let texts = onnx.op(
        "Where",
        &[is_whole, onnx.cast(whole, DataType::String), texts],
    );

    let spellings = BOOLEANS.map(|(spelling, _)| spelling.to_owned());
    let place = onnx.find(texts, Attribute::Texts(spellings.into()), -1);
    let keys = onnx.texts(&BOOLEANS.map(|(_, key)| key.to_owned()));
    let is_boolean = onnx.op_scalar("GreaterOrEqual", place, 0i64);
    onnx.op(
        "Where",
        &[is_boolean, onnx.op("Gather", &[keys, place]), texts],
    )
}

/// The id of each key, from 1, or 0. The graph cannot respell text, so it holds the usual spellings
/// of each value, and `written`, with the ids that `predict` gives them.
pub fn vocabulary_ids(
    onnx: &Builder,
    keys: Value,
    data: &DataSpec,
    values: &[String],
    written: &BTreeSet<String>,
) -> Value {
    let own = keys_of(data, values);
    let known = NameIndex::new(&own);
    let id_of = |text: &str| {
        let key = keys_of(data, &[compose(text.into()).into()]).remove(0);
        known.find(key.as_bytes()).map_or(0, |at| at as i64 + 1)
    };
    let (mut exact, mut in_any_case) = (BTreeMap::new(), BTreeMap::new());
    for text in own.iter().chain(written) {
        for spelling in [text.clone(), text.nfd().collect()] {
            exact.insert(spelling, id_of(text));
        }
        // Unlike the value itself, another spelling of it may fit several values.
        let id = known.find_loosely(text).map_or(0, |at| at as i64 + 1);
        for spelling in respellings(text).filter(|_| id > 0) {
            if known.find_loosely(&spelling) == known.find_loosely(text) {
                in_any_case.insert(spelling.to_ascii_lowercase(), id);
            }
        }
    }
    let lowered = on_each(onnx, keys, "x", |flat| {
        let attributes = [
            ("case_change_action", Attribute::Text("LOWER")),
            ("is_case_sensitive", Attribute::Int(1)),
            // It changes only ASCII letters, and is installed everywhere.
            ("locale", Attribute::Text("C")),
        ];
        onnx.op_with("StringNormalizer", &[flat], attributes)
    });
    let ids = onnx.look_up(keys, exact, -1);
    let is_unknown = onnx.op_scalar("Less", ids, 0i64);
    onnx.op(
        "Where",
        &[is_unknown, onnx.look_up(lowered, in_any_case, 0), ids],
    )
}

fn respellings(text: &str) -> impl Iterator<Item = String> {
    let (lower, mut letters) = (text.to_lowercase(), text.chars());
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    let sentence = first.collect::<String>() + &letters.as_str().to_lowercase();
    let mut title = String::new();
    for letter in lower.chars() {
        match title.ends_with(char::is_alphabetic) {
            true => title.push(letter),
            false => title.extend(letter.to_uppercase()),
        }
    }
    let bare = crate::data::loose(text);
    let endings = [".", ".0"].map(|ending| format!("{bare}{ending}"));
    let signed = format!("+{bare}");
    let all = [
        text.into(),
        text.to_uppercase(),
        lower,
        sentence,
        title,
        bare,
        signed,
    ];
    let all = BTreeSet::from_iter(all.into_iter().chain(endings)).into_iter();
    all.flat_map(|text: String| [text.nfd().collect(), text])
}
