//! Strict JSON, and errors that name the key at fault.

use std::fmt;

use anyhow::{Result, anyhow, ensure};
use serde::de::{DeserializeOwned, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::{CheckpointSpec, LogSpec, TimeoutSpec, TrainSpec};

/// How many choices an error lists.
const MAX_LISTED: usize = 24;
/// The Jaro-Winkler similarity from which a name counts as a misspelling.
const NEAR: f64 = 0.8;
/// A wrong name may be of any length, and is compared with every known one.
const MAX_COMPARED_CHARS: usize = 200;

/// Decodes UTF-8, or UTF-16 with a byte order mark, which is what Windows editors and shells write.
pub(super) fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _, damaged) = encoding_rs::UTF_8.decode(bytes);
    ensure!(
        !damaged && !text.contains('\0'),
        "it is not UTF-8 text; save it as UTF-8"
    );
    Ok(text.into_owned())
}

/// Parses JSON, refusing a key that appears twice in one object.
pub(super) fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text).map(|Strict(value)| value)
}

/// Names the habits that JSON does not allow, which the parser only locates.
pub(super) fn explain_syntax(text: &str, error: &serde_json::Error) -> anyhow::Error {
    let line = text
        .lines()
        .nth(error.line().saturating_sub(1))
        .unwrap_or_default();
    let rest = line
        .get(error.column().saturating_sub(1)..)
        .unwrap_or_default();
    let cause = match rest.chars().next() {
        _ if text.trim().is_empty() => "; the file is empty",
        Some('/' | '#') => "; JSON has no comments",
        Some('`') => "; remove the code fence",
        Some('\'' | '“' | '”' | '‘') => "; use straight double quotes",
        Some('\u{a0}') => "; that is a no-break space",
        _ => "",
    };
    anyhow!("not valid JSON: {error}{cause}")
}

struct Strict(Value);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StrictVisitor).map(Strict)
    }
}

struct StrictVisitor;

impl<'de> Visitor<'de> for StrictVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    /// `1e6` is a fine way to write a count.
    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        let is_count = value.fract() == 0.0 && (1e3..9e15).contains(&value);
        Ok(if is_count {
            (value as u64).into()
        } else {
            value.into()
        })
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Strict(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            if map.contains_key(&key) {
                return Err(A::Error::custom(format!(
                    "the key {key:?} appears twice; remove the duplicate"
                )));
            }
            map.insert(key, entries.next_value::<Strict>()?.0);
        }
        Ok(map.into())
    }
}

/// Turns JSON into a checked type.
pub(super) fn typed<T: DeserializeOwned>(value: &Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        anyhow!(explain(
            &error.path().to_string(),
            &error.inner().to_string()
        ))
    })
}

/// Rewords serde's message, which quotes the culprit and then the choices in backticks.
fn explain(path: &str, message: &str) -> String {
    let path = if path == "." { "" } else { path };
    let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    let inside = |key: &str| match path {
        "" => key.to_owned(),
        _ => format!("{path}.{key}"),
    };
    match quoted.split_first() {
        Some((key, known)) if message.starts_with("unknown field") => {
            // Inside a tagged enum the path stops short of the key.
            let is_whole = path == *key || path.ends_with(&format!(".{key}"));
            let path = if is_whole { path.into() } else { inside(key) };
            let advice = match section_of(key).filter(|_| nearest(key, known).is_none()) {
                Some(section) => format!("did you mean \"{section}.{key}\"?"),
                None => suggest(key, known),
            };
            format!("unknown key {path}; {advice}")
        }
        Some((word, known)) if message.starts_with("unknown variant") => {
            format!("{path} cannot be {word:?}; {}", suggest(word, known))
        }
        Some((key, _)) if message.starts_with("missing field") => {
            format!("{} is missing; add it", inside(key))
        }
        _ if path.is_empty() => message.to_owned(),
        _ => {
            let plain = [
                ("expected u64", "expected a whole number from 0"),
                ("expected usize", "expected a whole number from 0"),
                (
                    "expected u32",
                    "expected a whole number from 0 to 4294967295",
                ),
                ("expected f64", "expected a number"),
                ("expected f32", "expected a number"),
                ("expected a sequence", "expected a list"),
                ("expected string or map", "expected the name of a choice"),
            ];
            let reword = |text: String, (from, to): (&str, &str)| text.replace(from, to);
            format!("{path}: {}", plain.into_iter().fold(message.into(), reword))
        }
    }
}

/// Where a key belongs that was written in the wrong place.
fn section_of(key: &str) -> Option<&'static str> {
    let sections = [
        ("train", json!(TrainSpec::default())),
        ("checkpoint", json!(CheckpointSpec::default())),
        ("log", json!(LogSpec::default())),
        ("timeouts", json!(TimeoutSpec::default())),
        ("optimizer", json!({"learning_rate": null})),
    ];
    let found = sections.iter().find(|(_, keys)| keys.get(key).is_some());
    found.map(|(section, _)| *section)
}

fn nearest<'a>(word: &str, known: &'a [impl AsRef<str>]) -> Option<&'a str> {
    let word = String::from_iter(word.chars().take(MAX_COMPARED_CHARS)).to_lowercase();
    known
        .iter()
        .map(AsRef::as_ref)
        .map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name))
        .filter(|(similarity, _)| *similarity >= NEAR)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// The end of an error about a wrong name: the nearest of `known`, else a list of them.
pub fn suggest(word: &str, known: &[impl AsRef<str>]) -> String {
    if let Some(name) = nearest(word, known) {
        return format!("did you mean {name:?}?");
    }
    let listed: Vec<&str> = known.iter().map(AsRef::as_ref).take(MAX_LISTED).collect();
    match known.len() - listed.len() {
        _ if listed.is_empty() => "there is nothing to choose from".into(),
        0 => format!("the choices are {}", listed.join(", ")),
        more => format!("the choices are {} and {more} more", listed.join(", ")),
    }
}
