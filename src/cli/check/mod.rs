//! `gradwell check`: everything that can be verified without training.

mod model;
mod peers;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use rayon::prelude::*;

use super::stdout::print_lines;
use super::train::{self, Args};
use crate::cluster::{self, Cluster, ClusterArgs};
use crate::data::{self, FileName, LabelSchema, Lister, Schema, Split, Survey};
use crate::distributed::checkpoint::ModelDir;
use crate::distributed::follow::listed_file;
use crate::distributed::protocol::Peer;
use crate::engine::python::{PythonEngine, TRAIN};
use crate::engine::{self, Python};
use crate::job::{self, DataRoot, Job};
use crate::model::Record;
use crate::report::logging::Format;
use crate::runtime;
use crate::storage;
use crate::warm_start::Source;

pub const EXAMPLES: &str = "\
Examples:
  gradwell check --config job.json
  gradwell check --config job.json --model_dir run      also: can this folder be resumed?
  gradwell check --cluster cluster.json                 which peers answer?

Exits with 2 if it finds a problem. A peer that does not answer is none: it may start later.";

/// How many problems are printed.
const MAX_LISTED: usize = 100;

#[derive(Default)]
struct Report {
    lines: Vec<String>,
    problems: Vec<String>,
}

impl Report {
    fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome
            .map_err(|error| self.problems.push(format!("{error:#}")))
            .ok()
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut report = Report::default();
    let cluster = report.note(any_member(&args.cluster));
    if let Some(cluster) = &cluster {
        peers::check(cluster, &args.process, &mut report);
    }
    match &args.job.config {
        Some(config) => check_job(config, args, cluster.as_ref(), &mut report),
        None if cluster.is_some_and(|cluster| cluster.is_local()) => {
            report
                .problems
                .push("there is nothing to check; give --config FILE, or a cluster".into());
        }
        None => {}
    }
    // With a job and a role, these are the flags of a process that trains.
    let has_role = cluster::resolve(&args.cluster, &cluster::process_env).is_ok();
    if has_role && args.job.config.is_some() && report.problems.is_empty() {
        report.note(train::options(args, Format::Text).and_then(runtime::check));
    }
    let Report {
        mut lines,
        problems,
    } = report;
    if problems.is_empty() {
        lines.push("no problems found".into());
    }
    print_lines(lines)?;
    for problem in problems.iter().take(MAX_LISTED) {
        tracing::error!("{problem}");
    }
    match problems.len() {
        0 => Ok(()),
        count => Err(anyhow!("found {count} problem(s)")),
    }
}

/// A cluster can be checked from a machine that has no role in it.
fn any_member(args: &ClusterArgs) -> Result<Cluster> {
    let error = match cluster::resolve(args, &cluster::process_env) {
        Err(error) if args.job_name.is_none() && args.task_index.is_none() => error,
        outcome => return outcome,
    };
    let has_hosts = [&args.ps_hosts, &args.worker_hosts, &args.chief_hosts]
        .iter()
        .any(|hosts| hosts.is_some());
    if !has_hosts && args.cluster.is_none() {
        return Err(error);
    }
    let as_first = |role: &str| {
        let args = ClusterArgs {
            job_name: Some(role.into()),
            task_index: Some("0".into()),
            ..args.clone()
        };
        cluster::resolve(&args, &cluster::process_env)
    };
    as_first("worker").or_else(|error| as_first("chief").map_err(|_| error))
}

fn check_job(config: &Path, args: &Args, cluster: Option<&Cluster>, report: &mut Report) {
    let audit = job::audit(config, &args.job.sets);
    let in_file = |problem: &String| format!("{}: {problem}", config.display());
    report.problems.extend(audit.problems.iter().map(in_file));
    let Some(mut job) = audit.readable else {
        return;
    };
    let folder = args.job.model_dir.as_deref();
    let root = &args.job.root(config.parent().unwrap_or(Path::new("")));
    job.anchor(config.parent().unwrap_or(Path::new("")));
    let is_sound = audit.problems.is_empty();
    let shards = cluster.map(Cluster::shards).unwrap_or_default();
    let stored = folder.filter(|_| is_sound).map(|folder| {
        let outcome = check_resume(&mut job, root, folder, cluster, &mut report.lines);
        report.note(outcome.with_context(|| format!("model_dir {}", folder.display())))
    });
    let threads = args.process.threads.unwrap_or_else(cluster::cores);
    let Some(python) = report.note(Python::new(
        &job,
        config,
        &root.folder,
        args.job.python.as_deref(),
        threads,
    )) else {
        return;
    };
    let (mut stored_model, mut source) = (None, None);
    // The first files of such a job may have been deleted.
    let lacks_rows = job.follows() && matches!(stored, Some(Some(Some(_))));
    let survey = match stored {
        Some(Some(Some(record))) => {
            stored_model = record.model;
            Some(record.survey)
        }
        // The user's code runs only as training would run it.
        _ if job.is_python() && !audit.has_sound_model => return,
        Some(None) => survey(&job, root, &python, report),
        _ if is_sound => {
            source = (job.warm_start.as_ref()).and_then(|spec| report.note(Source::open(spec)));
            survey_new_job(&mut job, &mut source, root, &python, report)
        }
        _ => survey(&job, root, &python, report),
    };
    let Some((schema, survey)) =
        survey.and_then(|survey| Some((report.note(survey.schema(&job))?, survey)))
    else {
        return;
    };
    if job.has_data() || job.has_dataset() {
        let [train, eval] = [Split::Train, Split::Eval].map(|split| survey.rows(split));
        let label = match &schema.label {
            None => String::new(),
            Some(LabelSchema::Number) => "; the label is a number".into(),
            Some(LabelSchema::Classes(classes)) => {
                format!("; the label is one of {} classes", classes.len())
            }
        };
        report.lines.push(format!(
            "data: {train} rows to train on, {eval} to evaluate, {} bad{label}",
            survey.bad_rows()
        ));
    }
    if !audit.has_sound_model {
        return;
    }
    let Some(engine) = report.note(engine::build(&job, &survey, None, &python)) else {
        return;
    };
    let described = engine.description();
    if let Some(stored) = &stored_model {
        report.note(described.check_resume(stored, &job));
    }
    let plan =
        source.and_then(|source| report.note(source.prepare(&mut job, &survey, Some(described))));
    report
        .lines
        .extend(plan.into_iter().flat_map(|plan| plan.notes));
    let are_shards_here =
        (shards.iter()).all(|(who, at)| Peer::new(*who, at.to_owned()).is_on_loopback());
    let shards = shards.len().max(1);
    let lines = report.note(model::describe(
        &job,
        &schema,
        described,
        survey.rows(Split::Train),
        shards,
    ));
    report.lines.extend(lines.into_iter().flatten());
    // It would stop at a problem that is already listed.
    if report.problems.is_empty() {
        let context = runtime::rehearse(&job, &survey, engine, root, shards, are_shards_here);
        let context = report.note(context).filter(|_| !lacks_rows);
        let lines = context.and_then(|context| report.note(model::run_one_batch(&context)));
        report.lines.extend(lines.into_iter().flatten());
    }
}

/// Reads every file to its end, whatever is wrong with the others or with its own rows.
fn survey(job: &Job, root: &DataRoot, python: &Python, report: &mut Report) -> Option<Survey> {
    if job.has_dataset() {
        let engine = PythonEngine::start(job, Schema::default(), python);
        return report.note(engine.and_then(|engine| engine.survey(TRAIN)));
    }
    let mut lenient = job.clone();
    if let Some(data) = lenient.data.as_mut().filter(|data| !data.follow) {
        data.max_bad_rows = u64::MAX;
    }
    let files = match job.follows() {
        true => followed_files(job, root, report)?,
        false => report.note(data::list_files(job, root.clone()))?,
    };
    let parts: Vec<_> = files
        .par_iter()
        .map(|file| data::survey_file(&lenient, root.clone(), file))
        .collect();
    let parts: Vec<_> = parts.into_iter().map(|part| report.note(part)).collect();
    let parts: Vec<_> = parts.into_iter().collect::<Option<_>>()?;
    let strict = Survey::merge(job, parts.clone());
    report
        .note(strict)
        .or_else(|| Survey::merge(&lenient, parts).ok())
}

/// Those that the job would begin with now, and the evaluation's. `None` if it would wait.
fn followed_files(job: &Job, root: &DataRoot, report: &mut Report) -> Option<Vec<FileName>> {
    let others = report.note(data::list_files(&job.with_fixed_files(), root.clone()))?;
    let listing = report.note(Lister::default().list(job, root, 0))?;
    let notes = listing
        .problems
        .iter()
        .map(|it| format!("data.train: {it}"));
    match listing.has_failed {
        true => report.problems.extend(notes),
        false => report.lines.extend(notes),
    }
    let whole = (listing.changed.iter()).filter(|(_, stamp)| stamp.size > 0 && !stamp.is_open);
    let first = whole.map(|(file, stamp)| FileName::from(&listed_file(file, *stamp)));
    let first = Vec::from_iter(first);
    if first.is_empty() {
        let note =
            "data: no file yet, so the job would wait; its features and model are not checked";
        report.lines.push(note.into());
        return None;
    }
    Some([first, others].concat())
}

/// With what it would inherit from a warm start. A source that it cannot inherit from is dropped.
fn survey_new_job(
    job: &mut Job,
    source: &mut Option<Source>,
    root: &DataRoot,
    python: &Python,
    report: &mut Report,
) -> Option<Survey> {
    let replayed = report.note(runtime::replayed(job, |path| ModelDir::at(Path::new(path))));
    if let Some(record) = replayed.flatten() {
        return Some(record.survey);
    }
    job.fix_threads_with_lanes();
    if let Some(source) = source {
        report.note(source.hand_on(job));
    }
    let mut survey = survey(job, root, python, report)?;
    source.take_if(|source| report.note(source.inherit(job, &mut survey)).is_none());
    Some(survey)
}

/// Checks what a new start would. Gives the record, if the folder holds a job.
fn check_resume(
    job: &mut Job,
    root: &DataRoot,
    folder: &Path,
    cluster: Option<&Cluster>,
    lines: &mut Vec<String>,
) -> Result<Option<Record>> {
    let model_dir = &ModelDir::at(folder);
    // A cluster goes by the address of its first shard.
    let shards = cluster.map(Cluster::shards).unwrap_or_default();
    let name = shards.first().map(|(_, address)| address.to_string());
    let record = runtime::open_record(model_dir, &name.unwrap_or_default())?;
    let may_write = || match cluster.is_some_and(Cluster::is_chief) {
        true => check_writable(folder),
        false => Ok(()),
    };
    let record = match record {
        Some(stored) if !runtime::begins_anew(model_dir, &stored, job)? => Some(stored),
        _ => None,
    };
    let Some(stored) = record else {
        may_write()?;
        lines.push("model_dir: holds no job yet, so training starts anew".into());
        return Ok(None);
    };
    let reopened = runtime::reopen(model_dir, &stored, job, root)?;
    model_dir.history(&stored, &reopened.job)?;
    *job = reopened.job;
    if !reopened.finished {
        may_write()?;
    }
    data::check_files(job, &stored.survey, root).context("its job was trained on other data")?;
    lines.push(match reopened.finished {
        true => "model_dir: holds this job, which has finished".into(),
        false => "model_dir: holds this job, which will resume".into(),
    });
    Ok(Some(stored))
}

/// Makes a nameless file in the folder, or in the nearest one above it that exists.
fn check_writable(folder: &Path) -> Result<()> {
    if storage::is_remote(folder) {
        return Ok(());
    }
    let full = std::path::absolute(folder)?;
    let nearest = full.ancestors().find(|path| path.exists()).unwrap_or(&full);
    tempfile::tempfile_in(nearest).map(drop).map_err(|error| {
        let place = nearest.display();
        anyhow!("cannot write in {place} ({error}); choose another --model_dir")
    })
}
