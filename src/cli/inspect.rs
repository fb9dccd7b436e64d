//! `gradwell inspect`: what a checkpoint holds.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::ser::{Error, SerializeSeq};
use serde::{Serialize, Serializer};

use super::stdout::{to_stdout, write_json};
use crate::distributed::checkpoint::{ModelDir, Reader};
use crate::distributed::variables::{Table, Variable};
use crate::job::suggest;
use crate::model::{Record, TorchType};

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
struct CheckpointInfo<'a> {
    checkpoint: String,
    global_step: u64,
    weights_sha256: String,
    tensors: Vec<TensorInfo<'a>>,
}

#[derive(Serialize)]
struct TensorInfo<'a> {
    name: &'a str,
    kind: &'static str,
    shape: Vec<usize>,
}

#[derive(Serialize)]
struct Tensor<'a, T> {
    #[serde(flatten)]
    info: TensorInfo<'a>,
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
        let mut list = serializer.serialize_seq(None)?;
        let mut rows = self.reader.rows(self.table);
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

impl<'a> TensorInfo<'a> {
    fn dense(variable: &'a Variable, record: &Record) -> Self {
        let is_wide = integer_type(record, &variable.name).is_some_and(|it| it.floats() > 1);
        Self {
            name: &variable.name,
            kind: "dense",
            shape: variable.shape[..variable.shape.len() - usize::from(is_wide)].into(),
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

/// Such a variable is stored byte by byte.
fn integer_type(record: &Record, name: &str) -> Option<TorchType> {
    let torch = record.model.as_ref()?.variable(name)?.torch.as_ref()?;
    Some(torch.dtype).filter(|dtype| dtype.is_integer())
}

pub fn run(args: Args) -> Result<()> {
    to_stdout(|out| write(&args, out))
}

pub(super) fn write(args: &Args, out: &mut dyn Write) -> Result<()> {
    let dir = ModelDir::at(&args.model_dir);
    if let Some(name) = &args.tensor {
        let (record, _, reader) = dir.open_model(Reader::open)?;
        return write_tensor(&record, &reader, name, out);
    }
    let (record, manifest, (weights_sha256, rows)) = dir.open_model(ModelDir::digest)?;
    let variables = manifest
        .layout
        .variables
        .iter()
        .map(|it| TensorInfo::dense(it, &record));
    let tables = manifest.layout.tables.iter().zip(rows);
    let info = CheckpointInfo {
        checkpoint: manifest.name.to_string(),
        global_step: manifest.ledger.count(),
        weights_sha256,
        tensors: variables
            .chain(tables.map(|(table, rows)| TensorInfo::table(table, rows)))
            .collect(),
    };
    Ok(write_json(out, &info)?)
}

fn write_tensor(record: &Record, reader: &Reader, name: &str, out: &mut dyn Write) -> Result<()> {
    let layout = reader.layout();
    if let Some(variable) = layout.variable_named(name).map(|at| &layout.variables[at]) {
        let (info, ids) = (TensorInfo::dense(variable, record), None);
        let values = &reader.dense()[variable.range()];
        return Ok(
            match integer_type(record, name).map(|it| it.to_integers(values)) {
                Some(values) => write_json(out, &Tensor { info, ids, values }),
                None => write_json(out, &Tensor { info, ids, values }),
            }?,
        );
    }
    let Some(number) = layout.table_named(name) else {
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
        info: TensorInfo::table(&layout.tables[number], reader.count(number)?),
        ids: Some(column(true)),
        values: column(false),
    };
    Ok(write_json(out, &tensor)?)
}
