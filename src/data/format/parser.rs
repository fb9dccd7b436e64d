//! Checks a record's cells. This alone decides which rows are bad, for the survey and for training.

use std::mem::discriminant;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::columns::ColumnFinder;
use super::record::RawRecord;
use super::value::{
    Cell, CellReader, CellType, Datum, ITEM_MARK, NameIndex, Span, Value, append, keys_of,
    split_list, words::text_ids,
};
use crate::data::source::data_of;
use crate::job::{DataSpec, DecimalMark, FeatureSpec, FeatureType, Job, LabelType};

/// What a reader does with the labels, the row's weight and its group.
#[derive(Clone, Copy)]
pub enum Labels<'a> {
    /// They may be absent.
    Ignored,
    /// Each label must be among its classes here, unless there are none yet.
    Read(&'a [Vec<String>]),
}

/// One row, understood.
#[derive(Default)]
pub struct ParsedRow {
    /// [`FeatureSpec::width`] of them for each feature, in the job's order.
    pub values: Vec<Value>,
    /// What each [`Value::List`] points at. None is missing.
    pub items: Vec<Value>,
    pub item_weights: Vec<f32>,
    /// Empty if they are ignored.
    pub labels: Vec<Value>,
    pub weight: f32,
    /// A key, or missing if it is ignored.
    pub group: Value,
    /// Where this machine has the row's image file, and its hash. The reader fills it in.
    pub image: (PathBuf, u32),
    /// Of its decoded pixels. Only a reader that checks the images knows it.
    pub pixel_hash: u64,
    /// Room to cut a list and its weights in.
    pieces: [Vec<Datum>; 2],
    ranges: Vec<Range<usize>>,
}

impl ParsedRow {
    /// The items of a list, or else the value itself.
    pub fn each<'a>(&'a self, value: &'a Value) -> &'a [Value] {
        match value {
            Value::List { items, .. } => &self.items[items.start as usize..items.end as usize],
            one => std::slice::from_ref(one),
        }
    }

    /// The text of each of them. `bytes` are the record's.
    pub fn texts<'a>(&'a self, of: &'a Value, bytes: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        self.each(of).iter().filter_map(|item| item.text(bytes))
    }
}

enum Arity {
    One,
    /// Always this many items, each a value of its own.
    Fixed(usize),
    List,
    /// One text, which gives a list of ids.
    Words,
}

struct FeatureColumn {
    cell: Cell,
    arity: Arity,
    separator: Option<u8>,
    /// Only a list has them.
    weights: Option<Box<Cell>>,
}

/// Takes a column, what is read from it, and who reads it.
type FindCell<'a> = dyn FnMut(&str, CellType, &str) -> Cell + 'a;

impl FeatureColumn {
    fn find(feature: &FeatureSpec, column: &str, find: &mut FindCell) -> Self {
        let user = format!("the feature {:?}", feature.name);
        let weights = feature.weights.as_ref().filter(|_| feature.is_list());
        Self {
            cell: find(column, CellType::of(feature), &user),
            arity: match feature.list_length() {
                Some(length) => Arity::Fixed(length),
                None if feature.kind == FeatureType::Text => Arity::Words,
                None if feature.is_list() => Arity::List,
                None => Arity::One,
            },
            separator: feature.separator.map(|mark| mark as u8),
            weights: weights.map(|column| Box::new(find(column, CellType::Number, &user))),
        }
    }
}

pub struct Parser {
    features: Vec<FeatureColumn>,
    /// Of neighbours among them that are read alike.
    runs: Vec<Range<usize>>,
    /// Each with the suffix to drop from it.
    labels: Vec<(Cell, String)>,
    weight: Option<Cell>,
    group: Option<Cell>,
    reader: CellReader,
    pub as_text: bool,
    width: usize,
}

impl Parser {
    /// `columns` are the names of one file's fields.
    pub fn new(
        job: &Job,
        columns: &[String],
        labels: Labels,
        decimal: DecimalMark,
    ) -> Result<Arc<Self>> {
        Self::build(job, columns, labels, Some(decimal), true)
    }

    /// For JSON that the job was not written for, where `"1.125"` may have a decimal point.
    pub fn of_new_json(job: &Job, columns: &[String], labels: Labels) -> Result<Arc<Self>> {
        Self::build(job, columns, labels, None, true)
    }

    /// Reads values as for a file of JSON Lines that is to be predicted.
    pub fn of_instances(job: &Job, columns: &[String], may_have_points: bool) -> Result<Arc<Self>> {
        let decimal = data_of(job)?.decimal.filter(|_| !may_have_points);
        Self::build(job, columns, Labels::Ignored, decimal, false)
    }

    fn build(
        job: &Job,
        columns: &[String],
        labels: Labels,
        decimal: Option<DecimalMark>,
        is_numbered: bool,
    ) -> Result<Arc<Self>> {
        let data = data_of(job)?;
        let mut finder = ColumnFinder::new(columns);
        let mut find = |column: &str, kind, user: &str| Cell {
            is_numbered,
            ..Cell::new(data, column, finder.field(column, user), kind)
        };
        let mut features = Vec::new();
        for feature in &job.features {
            for column in feature.sources() {
                features.push(FeatureColumn::find(feature, column, &mut find));
            }
        }
        let (mut label_cells, mut weight, mut group) = (Vec::new(), None, None);
        if let Labels::Read(classes) = labels {
            for (index, label) in data.labels().enumerate() {
                let kind = match (label.kind, classes.get(index)) {
                    (LabelType::Number, _) => CellType::Number,
                    (LabelType::Class, Some(names)) if !names.is_empty() => {
                        let known = NameIndex::new(&keys_of(data, names));
                        CellType::Class(Box::new((known, names.clone())))
                    }
                    (LabelType::Class, _) => CellType::Category,
                };
                let cell = find(&label.column, kind, &DataSpec::label_key(index));
                label_cells.push((cell, label.strip_suffix.clone().unwrap_or_default()));
            }
            let mut find =
                |column: &Option<String>, kind, user| Some(find(column.as_ref()?, kind, user));
            weight = find(&data.weight, CellType::Number, "data.weight");
            group = find(&data.group, CellType::Category, "data.group");
        }
        finder.finish()?;
        let is_alike = |a: &FeatureColumn, b: &FeatureColumn| {
            matches!((&a.arity, &b.arity), (Arity::One, Arity::One))
                && discriminant(&a.cell.kind) == discriminant(&b.cell.kind)
        };
        let mut end = 0;
        let runs = features.chunk_by(is_alike).map(|run| {
            end += run.len();
            end - run.len()..end
        });
        Ok(Arc::new(Self {
            runs: runs.collect(),
            features,
            labels: label_cells,
            weight,
            group,
            reader: CellReader::new(data, decimal, matches!(labels, Labels::Ignored)),
            as_text: data.reads_as_text(),
            width: columns.len(),
        }))
    }

    /// The field that holds the path of an image file.
    pub fn image_field(&self) -> Option<usize> {
        let mut cells = self.features.iter().map(|column| &column.cell);
        cells
            .find(|cell| matches!(cell.kind, CellType::Path))
            .map(|cell| cell.field)
    }

    /// The fields that it looks at.
    pub fn fields(&self) -> impl Iterator<Item = usize> {
        let features = self.features.iter();
        let cells = features.flat_map(|column| [Some(&column.cell), column.weights.as_deref()]);
        let cells = cells
            .flatten()
            .chain(self.labels.iter().map(|(cell, _)| cell));
        let cells = cells.chain(&self.weight).chain(&self.group);
        cells.map(|cell| cell.field)
    }

    /// The field behind each of a row's values.
    pub fn field_of_each_value(&self) -> impl Iterator<Item = usize> {
        self.features.iter().flat_map(|column| {
            let values = match column.arity {
                Arity::Fixed(length) => length,
                Arity::One | Arity::List | Arity::Words => 1,
            };
            std::iter::repeat_n(column.cell.field, values)
        })
    }

    /// A label as the record spells it, such as `True` where its key is `true`.
    pub fn label_text(&self, index: usize, record: &RawRecord) -> String {
        let (cell, suffix) = &self.labels[index];
        let text = record.text(cell.field);
        text.strip_suffix(suffix).unwrap_or(&text).to_owned()
    }

    /// Fills `row`, or says what is wrong with the record. Keys are added to the record's bytes.
    pub fn parse(&self, record: &mut RawRecord, row: &mut ParsedRow) -> Result<(), String> {
        record.check(self.width)?;
        let features = self.features.iter().map(|column| &column.cell);
        let mut named = features.chain(self.labels.iter().map(|(cell, _)| cell));
        let is_its_name = |cell: &Cell| match record.datum(cell.field) {
            Datum::Text(text) => record.bytes[text.range()] == *cell.column.as_bytes(),
            _ => false,
        };
        // One column alone may hold its own name by chance, and so may those that are named by numbers.
        let has_word = |cell: &Cell| self.as_text || cell.column.parse::<f64>().is_err();
        if self.features.len() + self.labels.len() > 1
            && named.clone().all(is_its_name)
            && named.any(has_word)
        {
            return Err("the header line appears again".into());
        }
        row.values.clear();
        row.items.clear();
        row.item_weights.clear();
        row.labels.clear();
        for run in &self.runs {
            let (run, values) = (&self.features[run.clone()], &mut row.values);
            match (&run[0].arity, &run[0].cell.kind) {
                (Arity::Fixed(length), _) => self.fixed(&run[0], *length, record, row)?,
                (Arity::List, _) => self.list(&run[0], record, row)?,
                (Arity::Words, _) => self.words(&run[0].cell, record, row)?,
                (_, CellType::Number) => {
                    self.singles(run, |_| &CellType::Number, record, values)?
                }
                (_, CellType::Logarithm) => {
                    self.singles(run, |_| &CellType::Logarithm, record, values)?
                }
                (_, CellType::Category) => {
                    self.singles(run, |_| &CellType::Category, record, values)?
                }
                _ => self.singles(run, |cell| &cell.kind, record, values)?,
            }
        }
        row.weight = match &self.weight {
            Some(cell) => self.weight(cell, record)?,
            None => 1.0,
        };
        row.group = match &self.group {
            Some(cell) => self.group(cell, record)?,
            None => Value::Missing,
        };
        for (cell, suffix) in &self.labels {
            let value = row.labels.push_mut(Value::Missing);
            let cells = std::iter::once((cell, &mut *value));
            let is_read = suffix.is_empty()
                && self
                    .next_unusual(cells, |cell| &cell.kind, record)
                    .is_none();
            if !is_read || matches!(value, Value::Missing) {
                *value = self.label(cell, suffix, record)?;
            }
        }
        Ok(())
    }

    /// Each kind gets a loop of its own; see [`CellReader::read_usual`].
    #[inline(never)]
    fn singles(
        &self,
        run: &[FeatureColumn],
        kind: impl Fn(&Cell) -> &CellType,
        record: &mut RawRecord,
        values: &mut Vec<Value>,
    ) -> Result<(), String> {
        let first = values.len();
        values.resize_with(first + run.len(), Value::default);
        let mut cells = run
            .iter()
            .map(|column| &column.cell)
            .zip(&mut values[first..]);
        while let Some((cell, value)) = self.next_unusual(&mut cells, &kind, record) {
            *value = self.single(cell, record)?;
        }
        Ok(())
    }

    /// Reads cells until one needs more than the short way.
    #[inline(always)]
    fn next_unusual<'a>(
        &self,
        mut cells: impl Iterator<Item = (&'a Cell, &'a mut Value)>,
        kind: impl Fn(&Cell) -> &CellType,
        record: &RawRecord,
    ) -> Option<(&'a Cell, &'a mut Value)> {
        let (reader, bytes) = (&self.reader, &record.bytes[..]);
        let (data, fields) = (&record.data[..], &record.fields[..]);
        if record.is_typed() {
            for (cell, value) in cells {
                if !reader.read_usual(cell, kind(cell), &data[cell.field], bytes, value) {
                    return Some((cell, value));
                }
            }
        } else if record.has_lists {
            return cells.next();
        } else {
            for (cell, value) in cells {
                let place = fields[cell.field].clone();
                if !reader.read_usual_text(cell, kind(cell), place, bytes, value) {
                    return Some((cell, value));
                }
            }
        }
        None
    }

    #[inline(never)]
    fn single(&self, cell: &Cell, record: &mut RawRecord) -> Result<Value, String> {
        match self.value(cell, one_item(cell, record)?, record)? {
            Value::Missing if matches!(cell.kind, CellType::Path) => Err(bad_cell(
                cell,
                record,
                "is a missing value, but a row needs its image",
            )),
            value => Ok(value),
        }
    }

    fn value(&self, cell: &Cell, datum: Datum, record: &mut RawRecord) -> Result<Value, String> {
        let mut value = Value::Missing;
        match self
            .reader
            .read_usual(cell, &cell.kind, &datum, &record.bytes, &mut value)
        {
            true => Ok(value),
            false => self
                .reader
                .value(cell, datum, &mut record.bytes, &mut record.notes),
        }
    }

    fn split(
        &self,
        cell: &Cell,
        separator: Option<u8>,
        record: &RawRecord,
        ranges: &mut Vec<Range<usize>>,
        items: &mut Vec<Datum>,
    ) -> Result<(), String> {
        items.clear();
        match record.datum(cell.field) {
            Datum::Null => {}
            Datum::List(list) => items.extend(&record.items[list.range()]),
            Datum::Text(text) | Datum::Bytes(text)
                if cell.missing.has_text(&record.bytes[text.range()]) => {}
            Datum::Text(text) => {
                split_list(&record.bytes, text.range(), separator, ranges)
                    .map_err(|problem| bad_cell(cell, record, problem))?;
                items.extend(ranges.drain(..).map(|item| Datum::Text(item.into())));
            }
            // Some writers do not mark their text as such.
            Datum::Bytes(bytes) if separator.is_some() => {
                split_list(&record.bytes, bytes.range(), separator, ranges)
                    .map_err(|problem| bad_cell(cell, record, problem))?;
                items.extend(ranges.drain(..).map(|item| Datum::Bytes(item.into())));
            }
            one if one.number(&record.bytes).is_some_and(f64::is_nan) => {}
            one => items.push(one),
        }
        Ok(())
    }

    fn fixed(
        &self,
        column: &FeatureColumn,
        length: usize,
        record: &mut RawRecord,
        row: &mut ParsedRow,
    ) -> Result<(), String> {
        let (cell, [items, _]) = (&column.cell, &mut row.pieces);
        self.split(cell, column.separator, record, &mut row.ranges, items)?;
        if matches!(items[..], [] | [Datum::Null]) {
            items.resize(length, Datum::Null);
        }
        if items.len() != length {
            let problem = format!(
                "has {} item(s), but the feature's shape holds {length}",
                items.len()
            );
            return Err(bad_cell(cell, record, &problem));
        }
        for item in &*items {
            let value = row.values.push_mut(Value::Missing);
            if !self
                .reader
                .read_usual(cell, &cell.kind, item, &record.bytes, value)
            {
                *value = self.value(cell, *item, record)?;
            }
        }
        Ok(())
    }

    fn list(
        &self,
        column: &FeatureColumn,
        record: &mut RawRecord,
        row: &mut ParsedRow,
    ) -> Result<(), String> {
        let (weights, [items, numbers]) = (column.weights.as_deref(), &mut row.pieces);
        self.split(
            &column.cell,
            column.separator,
            record,
            &mut row.ranges,
            items,
        )?;
        if let Some(cell) = weights {
            self.split(cell, column.separator, record, &mut row.ranges, numbers)?;
            // A lone missing item leaves the same text as no item.
            if numbers.len().max(1) != items.len().max(1) {
                let problem = format!(
                    "has {} weight(s) for the {} item(s) of {}",
                    numbers.len(),
                    items.len(),
                    column.cell.column
                );
                return Err(bad_cell(cell, record, &problem));
            }
        }
        let (first, first_weight) = (row.items.len() as u32, row.item_weights.len() as u32);
        for (index, item) in items.drain(..).enumerate() {
            match self.value(&column.cell, item, record)? {
                Value::Missing => continue,
                value => row.items.push(value),
            }
            if let Some(cell) = weights {
                let number = numbers.get(index).copied().unwrap_or(Datum::Null);
                match self.value(cell, number, record)? {
                    Value::Number(weight) => row.item_weights.push(weight as f32),
                    _ => return Err(bad_cell(cell, record, "lacks the weight of an item")),
                }
            }
        }
        row.values.push(Value::List {
            items: first..row.items.len() as u32,
            first_weight,
        });
        Ok(())
    }

    fn words(
        &self,
        cell: &Cell,
        record: &mut RawRecord,
        row: &mut ParsedRow,
    ) -> Result<(), String> {
        let (value, first) = (self.single(cell, record)?, row.items.len() as u32);
        let text = String::from_utf8_lossy(value.text(&record.bytes).unwrap_or_default());
        row.items.extend(text_ids(&text).into_iter().map(Value::Id));
        row.values.push(Value::List {
            items: first..row.items.len() as u32,
            first_weight: 0,
        });
        Ok(())
    }

    fn weight(&self, cell: &Cell, record: &mut RawRecord) -> Result<f32, String> {
        let problem = "is not a weight; use a number, 0 or more";
        match self.value(cell, one_item(cell, record)?, record) {
            Ok(Value::Number(weight)) if weight >= 0.0 => Ok(weight as f32),
            _ => Err(bad_cell(cell, record, problem)),
        }
    }

    fn group(&self, cell: &Cell, record: &mut RawRecord) -> Result<Value, String> {
        if self.as_text {
            let text = record.text(cell.field);
            return Ok(Value::Bytes(append(&mut record.bytes, text).range()));
        }
        self.value(cell, one_item(cell, record)?, record)
    }

    fn label(&self, cell: &Cell, suffix: &str, record: &mut RawRecord) -> Result<Value, String> {
        let mut datum = self
            .reader
            .as_read(one_item(cell, record)?, &mut record.bytes);
        if let Datum::Text(text) | Datum::Bytes(text) | Datum::Digits(text) = &mut datum
            && record.bytes[text.range()].ends_with(suffix.as_bytes())
        {
            *text = Span(text.0, text.1 - suffix.len());
        }
        match self.value(cell, datum, record)? {
            Value::Missing => {
                let problem = "is a missing value, but a row needs its label";
                Err(bad_cell(cell, record, problem))
            }
            value => Ok(value),
        }
    }
}

/// The cell, unless it is a list of several items.
#[inline(always)]
fn one_item(cell: &Cell, record: &RawRecord) -> Result<Datum, String> {
    let problem = r#"is a list; only a feature with "list": true, or a numeric one with a shape, reads those"#;
    match record.datum(cell.field) {
        Datum::List(items) => match record.items[items.range()] {
            [] => Ok(Datum::Null),
            [one] => Ok(one),
            _ => Err(bad_cell(cell, record, problem)),
        },
        _ if record.has_lists && record.field(cell.field).contains(&ITEM_MARK) => {
            Err(bad_cell(cell, record, problem))
        }
        one => Ok(one),
    }
}

#[cold]
fn bad_cell(cell: &Cell, record: &RawRecord, problem: &str) -> String {
    cell.error(&record.text(cell.field), problem)
}
