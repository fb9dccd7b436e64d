//! Decides what each column of lists holds: ids, their weights, or a vector.

use std::collections::{BTreeMap, BTreeSet};

use tracing::info;

use super::column_types::{ColumnType, Decision, ForcedType, is_named_like_ids, name_words};
use super::sample_table::{MOSTLY, SampleTable};
use crate::data::{ITEM_MARK, read_id, split_list};

const WEIGHT_WORDS: [&str; 5] = ["weight", "value", "count", "score", "wt"];
/// Text is a list if this share of it has the separator.
const SEPARATED_SHARE: f64 = 0.1;
const SEPARATOR: char = '|';
/// A fixed number of whole numbers up to this are taken for pixels or counts, not for ids.
const MAX_LEVEL: f64 = 255.0;
/// More different items than this are not counted.
const MAX_COUNTED: usize = 100_000;

struct ListProfile {
    field: usize,
    separator: Option<char>,
    /// For each row, with the missing items.
    lengths: Vec<usize>,
    items: usize,
    distinct: usize,
    are_numbers: bool,
    are_ids: bool,
    largest: f64,
}

impl ListProfile {
    fn of(table: &SampleTable, field: usize, forced: Option<ForcedType>) -> Option<Self> {
        let count =
            |fits: fn(&str) -> bool| table.values(field).filter(|text| fits(text)).count() as f64;
        let rows = count(|_| true);
        let are_lists = count(|text| text.as_bytes().contains(&ITEM_MARK)) > 0.0
            || count(|text| text.starts_with('[') && text.ends_with(']')) > MOSTLY * rows;
        if !are_lists
            && (forced.is_some()
                || count(|text| text.contains(SEPARATOR)) <= SEPARATED_SHARE * rows)
        {
            return None;
        }
        let mut lists = Self {
            field,
            separator: (!are_lists).then_some(SEPARATOR),
            lengths: Vec::new(),
            items: 0,
            distinct: 0,
            are_numbers: true,
            are_ids: true,
            largest: 0.0,
        };
        let (mut pieces, mut distinct) = (Vec::new(), BTreeSet::new());
        for row in &table.sample.rows {
            let text = Some(&*row.cells[field])
                .filter(|text| !table.is_missing(field, text))
                .unwrap_or_default();
            let separator = lists.separator.map(|mark| mark as u8);
            split_list(text.as_bytes(), 0..text.len(), separator, &mut pieces).ok()?;
            lists.lengths.push(pieces.len());
            for item in pieces
                .drain(..)
                .map(|piece| &text[piece])
                .filter(|item| !table.is_missing(field, item))
            {
                let number = lists.are_numbers.then(|| table.number(item)).flatten();
                lists.items += 1;
                lists.are_numbers &= number.is_some();
                lists.are_ids = lists.are_ids && read_id(item.as_bytes()).is_some();
                lists.largest = lists.largest.max(number.unwrap_or(0.0).abs());
                if distinct.len() < MAX_COUNTED {
                    distinct.insert(item);
                }
            }
        }
        lists.distinct = distinct.len();
        Some(lists)
    }

    fn fixed_length(&self) -> Option<usize> {
        let mut lengths = self.lengths.iter().copied().filter(|&length| length > 0);
        lengths
            .next()
            .filter(|&first| lengths.all(|length| length == first))
    }

    fn are_weights_of(&self, other: &Self, table: &SampleTable) -> bool {
        let words = name_words(&table.names[self.field]);
        let is_named = words
            .iter()
            .any(|word| WEIGHT_WORDS.contains(&word.trim_end_matches('s')));
        self.are_numbers
            && (other.are_ids || !other.are_numbers)
            && (&self.lengths, self.items, self.separator)
                == (&other.lengths, other.items, other.separator)
            && (is_named || (!self.are_ids && self.fixed_length().is_none()))
    }

    fn decide(&self, name: &str, forced: Option<ForcedType>, weights: Option<String>) -> Decision {
        let are_quantities = self.are_numbers
            && weights.is_none()
            && match forced {
                Some(forced) => forced == ForcedType::Number,
                None => {
                    !self.are_ids
                        || (self.largest <= MAX_LEVEL
                            && self.fixed_length().is_some()
                            && !is_named_like_ids(name.trim_end_matches('s')))
                }
            };
        let separator = self.separator;
        match self.fixed_length() {
            _ if self.items == 0 => Decision::Skip("empty"),
            Some(length) if are_quantities => {
                info!("{name}: read as a vector of {length} numbers; see --category");
                Decision::Use(ColumnType::Vector {
                    length,
                    separator,
                    is_scaled: self.largest <= 1.0,
                })
            }
            None if are_quantities => {
                Decision::Skip("lists of numbers that differ in length; see --category")
            }
            _ => {
                let weighted = weights
                    .as_ref()
                    .map_or(String::new(), |column| format!(", weighted by {column}"));
                info!("{name}: read as lists of categories{weighted}");
                Decision::Use(ColumnType::List {
                    distinct: self.distinct,
                    are_ids: self.are_ids,
                    separator,
                    weights,
                })
            }
        }
    }
}

/// By field. A column of weights belongs to the list before it, and has no decision of its own.
pub fn infer_lists(
    table: &SampleTable,
    forced_types: &BTreeMap<usize, ForcedType>,
) -> BTreeMap<usize, Option<Decision>> {
    let forced = |field: usize| forced_types.get(&field).copied();
    let fields = (0..table.names.len()).filter(|&field| {
        field != table.label && !matches!(forced(field), Some(ForcedType::Skip | ForcedType::Text))
    });
    let mut all = fields
        .filter_map(|field| ListProfile::of(table, field, forced(field)))
        .peekable();
    let mut decisions = BTreeMap::new();
    while let Some(lists) = all.next() {
        let weights =
            all.next_if(|next| forced(next.field).is_none() && next.are_weights_of(&lists, table));
        decisions.extend(weights.as_ref().map(|weights| (weights.field, None)));
        let weights = weights.map(|weights| table.names[weights.field].clone());
        let decision = lists.decide(&table.names[lists.field], forced(lists.field), weights);
        decisions.insert(lists.field, Some(decision));
    }
    decisions
}
