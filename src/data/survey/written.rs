//! How the training files write a column, where its values no longer show that. An exported graph
//! must follow those spellings, or be refused.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::data::format::{MAX_EXACT_FLOAT, NameIndex, Note, RowReader, Value, keys_of, show};
use crate::job::{DataSpec, FeatureSpec, FeatureType};

/// Of one column. They travel with the survey.
const MAX_SPELLINGS: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Written {
    /// Other ways in which a vocabulary's values are written.
    pub spellings: BTreeSet<String>,
    /// The first cell that a graph would read otherwise, and why.
    pub unexportable: Option<String>,
    /// Whether some of its times have a zone, and whether some have none.
    pub has_zones: bool,
    pub lacks_zones: bool,
}

impl Written {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }

    pub fn merge(&mut self, other: &Self) {
        self.spellings.extend(other.spellings.iter().cloned());
        self.unexportable = self.unexportable.take().or(other.unexportable.clone());
        self.has_zones |= other.has_zones;
        self.lacks_zones |= other.lacks_zones;
    }

    /// Drops the values themselves, and unknown ones, which no spelling makes known.
    pub fn keep_spellings_of(&mut self, data: &DataSpec, values: &[String]) {
        if !self.spellings.is_empty() {
            let (own, known) = (
                BTreeSet::from_iter(values),
                NameIndex::new(&keys_of(data, values)),
            );
            let is_known = |text| known.has(&keys_of(data, std::slice::from_ref(text))[0]);
            let others = self
                .spellings
                .iter()
                .filter(|text| !own.contains(text) && is_known(text));
            self.spellings = others.cloned().collect();
        }
    }

    fn add_spelling(&mut self, text: &str) {
        if self.spellings.len() < MAX_SPELLINGS && !self.spellings.contains(text) {
            self.spellings.insert(text.into());
        }
    }
}

/// Looks at each good row of a training file.
pub struct WrittenAccumulator<'a> {
    file: &'a str,
    /// One for each of the parser's values.
    pub columns: Vec<(&'a FeatureSpec, Written)>,
    /// By field, the columns that read it.
    readers: BTreeMap<usize, Vec<usize>>,
    /// Pairs of columns that read one field, which a graph takes as the first does.
    shared: Vec<(usize, usize)>,
    vocabularies: Vec<usize>,
}

impl<'a> WrittenAccumulator<'a> {
    pub fn new(
        file: &'a str,
        features: impl Iterator<Item = &'a FeatureSpec>,
        reader: &RowReader,
    ) -> Self {
        let columns = Vec::from_iter(features.map(|feature| (feature, Written::default())));
        let mut readers: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (column, field) in (0..columns.len()).zip(reader.field_of_each_value()) {
            readers.entry(field).or_default().push(column);
        }
        let rank = |&column: &usize| match columns[column].0.kind {
            FeatureType::Identity => 0,
            FeatureType::Vocabulary | FeatureType::Hashed => 2,
            _ => 1,
        };
        let mut shared = Vec::new();
        for same in readers.values() {
            let widest = same.iter().copied().max_by_key(rank).unwrap_or_default();
            let narrower = same.iter().filter(|column| rank(column) < rank(&widest));
            let narrower = narrower.filter(|&&column| columns[column].0.date.is_none());
            shared.extend(narrower.map(|&column| (widest, column)));
        }
        let is_vocabulary = |&at: &usize| columns[at].0.kind == FeatureType::Vocabulary;
        Self {
            file,
            vocabularies: (0..columns.len()).filter(is_vocabulary).collect(),
            columns,
            readers,
            shared,
        }
    }

    /// `is_trained_on` says that the row's values enter the vocabularies that the job leaves open.
    pub fn add(&mut self, reader: &RowReader, is_trained_on: bool) {
        let (record, row) = (&reader.record, &reader.parsed);
        let refuse = |written: &mut Written, text: &[u8], why: &str| {
            written.unexportable.get_or_insert_with(|| {
                let (file, line) = (self.file, record.position.line);
                format!("{} ({file}, line {line}), {why}", show(text))
            });
        };
        for (field, note) in &record.notes {
            for &column in self.readers.get(field).into_iter().flatten() {
                let (feature, written) = &mut self.columns[column];
                match (note, feature.kind) {
                    (Note::Time { has_zone: true }, _) => written.has_zones = true,
                    (Note::Time { has_zone: false }, _) => written.lacks_zones = true,
                    (Note::Respelled(text), FeatureType::Vocabulary) => written.add_spelling(text),
                    (Note::Respelled(text), FeatureType::Hashed | FeatureType::Text) => refuse(
                        written,
                        text.as_bytes(),
                        "whose accents or time are respelled before hashing; use a vocabulary, or save the text composed (NFC) and times as 2031-01-25 13:45:00",
                    ),
                    (
                        Note::Unspelled(text),
                        FeatureType::Vocabulary | FeatureType::Hashed | FeatureType::Text,
                    ) => refuse(
                        written,
                        text.as_bytes(),
                        "which is not text; save the column as text",
                    ),
                    _ => {}
                }
            }
        }
        for &column in &self.vocabularies {
            let (feature, written) = &mut self.columns[column];
            if !is_trained_on || feature.values.is_some() {
                // A graph finds a plain word in any letter case.
                let keys = row.texts(&row.values[column], &record.bytes);
                for key in keys.filter(|key| !key.iter().all(u8::is_ascii_alphanumeric)) {
                    written.add_spelling(&String::from_utf8_lossy(key));
                }
            }
        }
        for &(widest, column) in &self.shared {
            let (feature, written) = &mut self.columns[column];
            match (&row.values[widest], &row.values[column]) {
                (Value::Number(_), &Value::Id(id))
                    if id.cast_signed().unsigned_abs() as f64 >= MAX_EXACT_FLOAT =>
                {
                    refuse(
                        written,
                        id.to_string().as_bytes(),
                        "which a double would round, and another feature reads the column as a number; remove one of them",
                    )
                }
                (Value::Bytes(key), value @ (Value::Number(_) | Value::Id(_))) => {
                    let key = &record.bytes[key.clone()];
                    let plain = match value {
                        Value::Id(_) => (str::from_utf8(key).ok())
                            .and_then(|key| key.parse().ok())
                            .map(|id: i64| Value::Id(id.cast_unsigned())),
                        _ => (fast_float2::parse(key).ok())
                            .map(|number| Value::Number(feature.transformed(number))),
                    };
                    if plain.as_ref() != Some(value) {
                        let why = "which is no plain number, and another feature reads the column as text; remove one of them";
                        refuse(written, key, why);
                    }
                }
                _ => {}
            }
        }
    }
}
