//! `gradwell predict`: a trained model's answer for each row.

mod parquet;
mod text;

use std::io::{IsTerminal, Write};
use std::iter;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::flags::PythonFlags;
use super::stdout::to_stdout;
use super::trained;
use crate::data::{Batch, Input, InputRow, PATH_COLUMN, Purpose};
use crate::engine::TrainedModel;
use crate::job::{TextEncoding, first_repeat};
use crate::model::{Cell, Column, Record};
use crate::report::EscapeLines;

pub const EXAMPLES: &str = "\
Examples:
  gradwell predict --model_dir run new.csv > predictions.csv
  gradwell predict --model_dir run --keep order_id --format parquet 'orders/*.csv.gz' > out.parquet
  gradwell predict --model_dir run photos/";

/// What is read while the chunk before is scored: a batch for each thread, and at least this many rows.
const CHUNK_ROWS: usize = 4096;
/// Fewer rows do if they hold this many numbers, as images may.
const CHUNK_VALUES: usize = 4 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that the job was trained in
    #[arg(long, value_name = "DIR")]
    pub model_dir: PathBuf,
    /// A file, folder or glob with the columns of the job's features, or a split of a Python dataset [default there: eval]
    #[arg(required_unless_present = "config")]
    pub data: Option<PathBuf>,
    /// The encoding of DATA's text, such as windows-1251 [default: by its content]
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<TextEncoding>,
    /// Copy these columns, such as ids, to the start of each row
    #[arg(
        long,
        visible_alias = "id",
        value_name = "COLUMN,...",
        value_delimiter = ','
    )]
    pub keep: Vec<String>,
    /// How to write the predictions
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
    /// Give up to this many bad rows an empty prediction, and go on
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub max_bad_rows: u64,
    #[command(flatten)]
    pub python: PythonFlags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Csv,
    Jsonl,
    Parquet,
}

/// One cell for each column. `None` is an empty one.
type Row<'a> = Vec<Option<Cell<'a>>>;

/// Each batch, with the rows of the input behind it.
type Batches<'a> = Box<dyn Iterator<Item = Result<(Batch, Vec<InputRow>)>> + Send + 'a>;

/// Writes one format. It gives bytes, since a library's errors would hide a closed pipe.
trait Writer: Sync {
    /// A batch's rows, made ready on any thread.
    type Piece: Send;

    fn prepare(&self, rows: &[Row]) -> Result<Self::Piece>;
    fn append(&mut self, piece: Self::Piece) -> Result<Vec<u8>>;
    fn finish(self) -> Result<Vec<u8>>;
}

pub fn run(args: Args) -> Result<()> {
    if !std::io::stdout().is_terminal() {
        return to_stdout(|out| write(&args, out));
    }
    ensure!(
        args.format != Format::Parquet,
        "Parquet is not text; send it to a file, with > predictions.parquet"
    );
    let csv = text::Csv { escapes: true };
    to_stdout(|out| write_with(csv, &args, &mut EscapeLines(out)))
}

pub(super) fn write(args: &Args, out: &mut dyn Write) -> Result<()> {
    write_with(text::Csv { escapes: false }, args, out)
}

/// With the names of the columns that are kept.
fn open_input<'a>(
    args: &'a Args,
    record: &Record,
    model: &'a TrainedModel,
) -> Result<(Vec<String>, Batches<'a>)> {
    if let Some(batches) = trained::dataset_batches(&record.job, model, args.data.as_deref()) {
        ensure!(
            args.keep.is_empty(),
            "a Python dataset has no columns to --keep; the rows come in the order of its indices"
        );
        let with_rows = |batch: Batch| {
            let rows = (0..batch.rows).map(|_| InputRow {
                kept: Vec::new(),
                is_good: true,
            });
            (batch, rows.collect())
        };
        return Ok((
            Vec::new(),
            Box::new(batches.map(move |batch| batch.map(with_rows))),
        ));
    }
    let purpose = Purpose::Predict {
        max_bad_rows: args.max_bad_rows,
    };
    let path = args
        .data
        .as_ref()
        .context("name the rows to predict: gradwell predict --model_dir DIR DATA")?;
    let mut stream = trained::batches(record, path, args.encoding, purpose)?;
    let mut keep = args.keep.clone();
    if stream.is_of_images {
        keep.retain(|name| name != PATH_COLUMN);
        keep.insert(0, PATH_COLUMN.into());
    }
    if let Some(name) = first_repeat(&keep).filter(|_| args.format != Format::Csv) {
        bail!("--keep names {name} twice; remove one");
    }
    stream.keep(&keep)?;
    let batches =
        iter::from_fn(move || Some(stream.next()?.map(|batch| (batch, stream.take_rows()))));
    Ok((keep, Box::new(batches)))
}

/// Without heads, only a prediction shows how wide it is.
fn predicted_columns<'a>(
    model: &TrainedModel,
    mut stream: Batches<'a>,
) -> Result<(Vec<Column>, Batches<'a>)> {
    let (mut columns, mut seen) = (model.description().prediction_columns(), Vec::new());
    while columns.is_empty() {
        let Some((batch, inputs)) = stream.next().transpose()? else {
            columns = Column::of_values(1);
            break;
        };
        if batch.rows > 0 {
            columns = Column::of_values(model.predict(&batch)?[0].len());
        }
        seen.push(Ok((batch, inputs)));
    }
    Ok((columns, Box::new(seen.into_iter().chain(stream))))
}

fn write_with(csv: text::Csv, args: &Args, out: &mut dyn Write) -> Result<()> {
    let (record, _, model) =
        trained::open(&args.model_dir, &args.python, args.data.as_deref(), None)?;
    let refuse_repeats =
        |predicted: &[Column]| match predicted.iter().find(|it| args.keep.contains(&it.name)) {
            Some(Column { name, .. }) => {
                bail!("--keep {name} would give two columns of that name; rename it in the data")
            }
            None => Ok(()),
        };
    refuse_repeats(&model.description().prediction_columns())?;
    let (keep, stream) = open_input(args, &record, &model)?;
    let (predicted, stream) = predicted_columns(&model, stream)?;
    refuse_repeats(&predicted)?;
    let columns = Vec::from_iter(keep.into_iter().map(Column::text).chain(predicted));
    let width = columns.len();
    match args.format {
        Format::Csv => {
            out.write_all(&csv.header(&columns)?)?;
            write_rows(csv, width, &model, stream, out)
        }
        Format::Jsonl => write_rows(text::JsonLines(columns), width, &model, stream, out),
        Format::Parquet => write_rows(parquet::Parquet::new(columns)?, width, &model, stream, out),
    }
}

fn write_rows(
    mut writer: impl Writer,
    width: usize,
    model: &TrainedModel,
    mut stream: Batches,
    out: &mut dyn Write,
) -> Result<()> {
    let mut chunk = Chunk::read(&mut stream);
    loop {
        let score = |(batch, inputs): &(Batch, Vec<_>)| {
            writer.prepare(&answer(model, batch, inputs, width)?)
        };
        let (pieces, next): (Result<Vec<_>>, _) = rayon::join(
            || chunk.batches.par_iter().map(score).collect(),
            || Chunk::read(&mut stream),
        );
        for piece in pieces? {
            out.write_all(&writer.append(piece)?)?;
        }
        if let Some(ending) = chunk.ending {
            ending?;
            return Ok(out.write_all(&writer.finish()?)?);
        }
        chunk = next;
    }
}

/// A row for each of `inputs`, of which `batch` holds the good ones.
fn answer<'a>(
    model: &'a TrainedModel,
    batch: &Batch,
    inputs: &'a [InputRow],
    width: usize,
) -> Result<Vec<Row<'a>>> {
    let mut predictions = match batch.rows {
        0 => Vec::new(),
        _ => model.predict(batch)?,
    }
    .into_iter();
    let row = |input: &'a InputRow| {
        let kept = input.kept.iter();
        let mut row = Row::with_capacity(width);
        row.extend(kept.map(|text| (!text.is_empty()).then_some(Cell::Text(text))));
        if input.is_good {
            row.extend(predictions.next().into_iter().flatten().map(Some));
        }
        ensure!(
            row.len() == width || !input.is_good,
            "predict() gave another number of values for each row than in the first batch; pad them to one length"
        );
        row.resize(width, None);
        Ok(row)
    };
    inputs.iter().map(row).collect()
}

#[derive(Default)]
struct Chunk {
    batches: Vec<(Batch, Vec<InputRow>)>,
    /// How the stream ended after them, if it did.
    ending: Option<Result<()>>,
}

impl Chunk {
    fn read(stream: &mut Batches) -> Self {
        let (mut chunk, mut rows, mut values) = (Self::default(), 0, 0);
        while chunk.ending.is_none()
            && ((rows < CHUNK_ROWS && values < CHUNK_VALUES)
                || chunk.batches.len() < rayon::current_num_threads())
        {
            match stream.next() {
                Some(Ok((batch, inputs))) => {
                    rows += inputs.len();
                    values += batch
                        .items
                        .as_ref()
                        .map_or(0, |items| items.pickled.len() / size_of::<f32>());
                    for input in &batch.inputs {
                        if let Input::Dense(numbers) = input {
                            values += numbers.len();
                        }
                    }
                    chunk.batches.push((batch, inputs));
                }
                Some(Err(error)) => chunk.ending = Some(Err(error)),
                None => chunk.ending = Some(Ok(())),
            }
        }
        chunk
    }
}
