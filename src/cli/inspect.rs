//! `gradwell inspect`: what a checkpoint holds.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::ser::{Error, SerializeSeq};
use serde::{Serialize, Serializer};

use super::trained::{self, to_stdout, write_json};
use crate::checkpoint::{ModelDir, Reader};
use crate::job::suggest;
use crate::model::{Table, Variable};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that the job was trained in
    #[arg(long, value_name = "DIR")]
    pub model_dir: PathBuf,
    /// Print this tensor's values
    #[arg(long, value_name = "NAME")]
    pub tensor: Option<String>,
}

#[derive(Serialize)]
struct Overview<'a> {
    checkpoint: String,
    global_step: u64,
    weights_sha256: String,
    tensors: Vec<Heading<'a>>,
}

#[derive(Serialize)]
struct Heading<'a> {
    name: &'a str,
    kind: &'static str,
    shape: Vec<usize>,
}

#[derive(Serialize)]
struct Tensor<'a, T> {
    #[serde(flatten)]
    heading: Heading<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ids: Option<Column<'a>>,
    values: T,
}

/// A table's ids or its rows, read while they are printed.
#[derive(Clone, Copy)]
struct Column<'a> {
    reader: &'a Reader,
    table: usize,
    is_ids: bool,
}

impl Serialize for Column<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut list, mut rows) = (
            serializer.serialize_seq(None)?,
            self.reader.rows(self.table),
        );
        while let Some(id) = rows.advance().map_err(S::Error::custom)? {
            if self.is_ids {
                list.serialize_element(&id)?;
            } else {
                let floats = rows.weights().as_chunks().0.iter();
                list.serialize_element(&Vec::from_iter(
                    floats.map(|&bytes| f32::from_le_bytes(bytes)),
                ))?;
            }
        }
        list.end()
    }
}

impl<'a> Heading<'a> {
    fn dense(variable: &'a Variable) -> Self {
        Self {
            name: &variable.name,
            kind: "dense",
            shape: variable.shape.clone(),
        }
    }

    fn table(table: &'a Table, rows: u64) -> Self {
        Self {
            name: &table.name,
            kind: "table",
            shape: vec![rows as usize, table.dim],
        }
    }
}

pub fn run(args: Args) -> Result<()> {
    to_stdout(|out| write(&args, out))
}

pub(super) fn write(args: &Args, out: &mut dyn Write) -> Result<()> {
    let dir = trained::model_dir(&args.model_dir);
    if let Some(name) = &args.tensor {
        return write_tensor(&dir.open_model(Reader::open)?.2, name, out);
    }
    let (_, manifest, (weights_sha256, rows)) = dir.open_model(ModelDir::digest)?;
    let variables = manifest.layout.variables.iter().map(Heading::dense);
    let tables = manifest.layout.tables.iter().zip(rows);
    let overview = Overview {
        checkpoint: manifest.name.to_string(),
        global_step: manifest.ledger.count(),
        weights_sha256,
        tensors: variables
            .chain(tables.map(|(table, rows)| Heading::table(table, rows)))
            .collect(),
    };
    Ok(write_json(out, &overview)?)
}

fn write_tensor(reader: &Reader, name: &str, out: &mut dyn Write) -> Result<()> {
    let layout = reader.layout();
    if let Some(variable) = layout
        .variables
        .iter()
        .find(|variable| variable.name == name)
    {
        let tensor = Tensor {
            heading: Heading::dense(variable),
            ids: None,
            values: &reader.dense()[variable.range()],
        };
        return Ok(write_json(out, &tensor)?);
    }
    let Some(number) = layout.tables.iter().position(|table| table.name == name) else {
        let names: Vec<_> = layout.names().map(str::to_owned).collect();
        bail!(
            "--tensor is {name:?}, which the model does not have; {}",
            suggest(name, &names)
        );
    };
    let column = |is_ids| Column {
        reader,
        table: number,
        is_ids,
    };
    let tensor = Tensor {
        heading: Heading::table(&layout.tables[number], reader.count(number)),
        ids: Some(column(true)),
        values: column(false),
    };
    Ok(write_json(out, &tensor)?)
}
