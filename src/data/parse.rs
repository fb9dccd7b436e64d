//! Checks a record's cells. This alone decides which rows are bad, for the survey and for training.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;

use super::cell::{Cell, CellReader, Kind, Value};
use super::data_of;
use super::finder::ColumnFinder;
use super::hashing::text_key;
use super::list::{ITEM_MARK, split_list};
use super::record::Record;
use super::spelling::Names;
use crate::job::{DataSpec, DecimalMark, FeatureSpec, Job, LabelType};

/// What a reader does with the labels, the row's weight and its group.
#[derive(Clone, Copy)]
pub(super) enum Labels<'a> {
    /// They may be absent.
    Ignored,
    /// Each label must be among its classes here, unless there are none yet.
    Read(&'a [Vec<String>]),
}

/// One row, understood.
#[derive(Default)]
pub(super) struct Parsed {
    /// [`FeatureSpec::width`] of them for each feature, in the job's order.
    pub values: Vec<Value>,
    /// What each [`Value::List`] points at. None is missing.
    pub items: Vec<Value>,
    pub item_weights: Vec<f32>,
    /// Empty if they are ignored.
    pub labels: Vec<Value>,
    pub weight: f32,
    pub group: u64,
    /// Where this machine has the row's picture file, and its hash. The reader fills it in.
    pub picture: (PathBuf, u32),
    /// Room to cut a list and its weights in.
    pieces: [Vec<Range<usize>>; 2],
}

impl Parsed {
    /// The items of a list, or else the value itself.
    pub fn each<'a>(&'a self, value: &'a Value) -> &'a [Value] {
        match value {
            Value::List { items, .. } => &self.items[items.start as usize..items.end as usize],
            one => std::slice::from_ref(one),
        }
    }
}

enum Form {
    One,
    /// Always this many items, each a value of its own.
    Fixed(usize),
    List {
        weights: Option<Box<Cell>>,
    },
}

struct Source {
    cell: Cell,
    form: Form,
    separator: Option<u8>,
}

pub(super) struct Parser {
    sources: Vec<Source>,
    /// Each with the suffix to drop from it.
    labels: Vec<(Cell, String)>,
    weight: Option<Cell>,
    group: Option<Cell>,
    reader: CellReader,
    width: usize,
}

impl Parser {
    /// `columns` are the names of one file's fields.
    pub fn new(
        job: &Job,
        columns: &[String],
        labels: Labels,
        decimal: DecimalMark,
    ) -> Result<Self> {
        let data = data_of(job)?;
        let mut finder = ColumnFinder::new(columns);
        let mut parser = Self {
            sources: job
                .features
                .iter()
                .flat_map(|feature| sources(feature, &mut finder))
                .collect(),
            labels: Vec::new(),
            weight: None,
            group: None,
            reader: CellReader::new(data, decimal),
            width: columns.len(),
        };
        if let Labels::Read(classes) = labels {
            for (index, label) in data.labels().enumerate() {
                let kind = match (
                    label.kind,
                    classes.get(index).filter(|names| !names.is_empty()),
                ) {
                    (LabelType::Number, _) => Kind::Number,
                    (LabelType::Class, None) => Kind::Text,
                    (LabelType::Class, Some(names)) => {
                        Kind::Class(Box::new((Names::new(names), names.clone())))
                    }
                };
                let cell = Cell::find(
                    &mut finder,
                    &label.column,
                    kind,
                    &DataSpec::label_key(index),
                );
                parser
                    .labels
                    .push((cell, label.strip_suffix.clone().unwrap_or_default()));
            }
            let mut find = |column: &Option<String>, kind, user| {
                Some(Cell::find(&mut finder, column.as_ref()?, kind, user))
            };
            parser.weight = find(&data.weight, Kind::Number, "data.weight");
            parser.group = find(&data.group, Kind::Text, "data.group");
        }
        finder.finish()?;
        Ok(parser)
    }

    /// The field that holds the path of a picture file.
    pub fn picture_field(&self) -> Option<usize> {
        let mut cells = self.sources.iter().map(|source| &source.cell);
        cells
            .find(|cell| matches!(cell.kind, Kind::Path))
            .map(|cell| cell.field)
    }

    /// The fields that it looks at.
    pub fn fields(&self) -> impl Iterator<Item = usize> {
        let weights = self.sources.iter().filter_map(|source| match &source.form {
            Form::List { weights } => weights.as_deref(),
            _ => None,
        });
        let cells = self
            .sources
            .iter()
            .map(|source| &source.cell)
            .chain(weights)
            .chain(self.labels.iter().map(|(cell, _)| cell));
        cells
            .chain(&self.weight)
            .chain(&self.group)
            .map(|cell| cell.field)
    }

    /// Fills `row`, or says what is wrong with the record.
    pub fn parse(&self, record: &Record, row: &mut Parsed) -> Result<(), String> {
        if let Some(fault) = &record.fault {
            return Err(fault.clone());
        }
        if record.fields.len() != self.width {
            return Err(record.wrong_width(self.width));
        }
        let features = self.sources.iter().map(|source| &source.cell);
        let mut named = features.chain(self.labels.iter().map(|(cell, _)| cell));
        // One column alone may hold its own name by chance.
        if self.sources.len() + self.labels.len() > 1
            && named.all(|cell| record.field(cell.field) == cell.column.as_bytes())
        {
            return Err("the header line appears again".into());
        }
        row.values.clear();
        row.items.clear();
        row.item_weights.clear();
        row.labels.clear();
        for source in &self.sources {
            match &source.form {
                Form::One => {
                    let (cell, value) = (&source.cell, row.values.push_mut(Value::Missing));
                    self.reader
                        .read(cell, &record.bytes, one_item(cell, record)?, value)?;
                }
                Form::Fixed(length) => self.fixed(source, *length, record, row)?,
                Form::List { weights } => self.list(source, weights.as_deref(), record, row)?,
            }
        }
        row.weight = self
            .weight
            .as_ref()
            .map_or(Ok(1.0), |cell| self.weight(cell, record))?;
        row.group = self
            .group
            .as_ref()
            .map_or(0, |cell| text_key(record.field(cell.field)));
        for (cell, suffix) in &self.labels {
            row.labels.push(self.label(cell, suffix, record)?);
        }
        Ok(())
    }

    /// The cell's one value, less its last `dropped` bytes.
    fn single(&self, cell: &Cell, record: &Record, dropped: usize) -> Result<Value, String> {
        let Range { start, end } = one_item(cell, record)?;
        self.reader.value(cell, &record.bytes, start..end - dropped)
    }

    fn cut(
        &self,
        cell: &Cell,
        separator: Option<u8>,
        record: &Record,
        items: &mut Vec<Range<usize>>,
    ) -> Result<(), String> {
        let text = record.field(cell.field);
        if self.reader.is_missing(text) {
            items.clear();
            return Ok(());
        }
        split_list(
            &record.bytes,
            record.fields[cell.field].clone(),
            separator,
            items,
        )
        .map_err(|problem| cell.fault(text, problem))
    }

    fn fixed(
        &self,
        source: &Source,
        length: usize,
        record: &Record,
        row: &mut Parsed,
    ) -> Result<(), String> {
        let (cell, [items, _]) = (&source.cell, &mut row.pieces);
        self.cut(cell, source.separator, record, items)?;
        if items.is_empty() {
            items.resize(length, 0..0);
        }
        if items.len() != length {
            let problem = format!(
                "has {} item(s), but the feature's shape holds {length}",
                items.len()
            );
            return Err(cell.fault(record.field(cell.field), &problem));
        }
        for item in items.drain(..) {
            row.values
                .push(self.reader.value(cell, &record.bytes, item)?);
        }
        Ok(())
    }

    fn list(
        &self,
        source: &Source,
        weights: Option<&Cell>,
        record: &Record,
        row: &mut Parsed,
    ) -> Result<(), String> {
        let [items, numbers] = &mut row.pieces;
        self.cut(&source.cell, source.separator, record, items)?;
        if let Some(cell) = weights {
            self.cut(cell, source.separator, record, numbers)?;
            // A lone missing item leaves the same text as no item.
            if numbers.len().max(1) != items.len().max(1) {
                let problem = format!(
                    "has {} weight(s) for the {} item(s) of {}",
                    numbers.len(),
                    items.len(),
                    source.cell.column
                );
                return Err(cell.fault(record.field(cell.field), &problem));
            }
        }
        let (first, first_weight) = (row.items.len() as u32, row.item_weights.len() as u32);
        for (index, item) in items.drain(..).enumerate() {
            match self.reader.value(&source.cell, &record.bytes, item)? {
                Value::Missing => continue,
                value => row.items.push(value),
            }
            if let Some(cell) = weights {
                match self.reader.value(
                    cell,
                    &record.bytes,
                    numbers.get(index).cloned().unwrap_or(0..0),
                )? {
                    Value::Number(weight) => row.item_weights.push(weight as f32),
                    _ => {
                        return Err(
                            cell.fault(record.field(cell.field), "lacks the weight of an item")
                        );
                    }
                }
            }
        }
        row.values.push(Value::List {
            items: first..row.items.len() as u32,
            first_weight,
        });
        Ok(())
    }

    fn weight(&self, cell: &Cell, record: &Record) -> Result<f32, String> {
        match self.single(cell, record, 0) {
            Ok(Value::Number(weight)) if weight >= 0.0 => Ok(weight as f32),
            _ => Err(cell.fault(
                record.field(cell.field),
                "is not a weight; use a number, 0 or more",
            )),
        }
    }

    fn label(&self, cell: &Cell, suffix: &str, record: &Record) -> Result<Value, String> {
        let text = record.field(cell.field);
        let has_suffix = !suffix.is_empty() && text.ends_with(suffix.as_bytes());
        match self.single(cell, record, if has_suffix { suffix.len() } else { 0 })? {
            Value::Missing => {
                Err(cell.fault(text, "is a missing value, but a row needs its label"))
            }
            value => Ok(value),
        }
    }
}

/// Where the cell lies, unless it is a list.
#[inline(always)]
fn one_item(cell: &Cell, record: &Record) -> Result<Range<usize>, String> {
    if record.has_lists && record.field(cell.field).contains(&ITEM_MARK) {
        let problem = r#"is a list; only a feature with "list": true, or a numeric one with a shape, reads those"#;
        return Err(cell.fault(record.field(cell.field), problem));
    }
    Ok(record.fields[cell.field].clone())
}

fn sources(feature: &FeatureSpec, finder: &mut ColumnFinder) -> Vec<Source> {
    let user = format!("the feature {:?}", feature.name);
    let source = |column: &String| Source {
        cell: Cell::find(finder, column, Kind::of(feature), &user),
        form: match feature.list_length() {
            Some(length) => Form::Fixed(length),
            None if feature.is_list() => Form::List {
                weights: feature
                    .weights
                    .as_ref()
                    .map(|column| Box::new(Cell::find(finder, column, Kind::Number, &user))),
            },
            None => Form::One,
        },
        separator: feature.separator.map(|mark| mark as u8),
    };
    feature.sources().iter().map(source).collect()
}
