//! `gradwell check`: everything that can be verified without training.

mod model;
mod peers;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use rayon::prelude::*;

use super::train::Args;
use super::trained::{model_dir, to_stdout};
use crate::checkpoint::ModelDir;
use crate::cluster::{self, Cluster, ClusterArgs};
use crate::data::{self, LabelSchema, Split, Survey};
use crate::job::{self, Job};
use crate::model::Model;
use crate::warm::Source;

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
    let Report {
        mut lines,
        problems,
    } = report;
    if problems.is_empty() {
        lines.push("no problems found".into());
    }
    to_stdout(|out| Ok(lines.iter().try_for_each(|line| writeln!(out, "{line}"))?))?;
    let listed = problems
        .iter()
        .take(MAX_LISTED)
        .map(|problem| format!("\n- {problem}"));
    match problems.len() {
        0 => Ok(()),
        count => Err(anyhow!("{count} problem(s):{}", String::from_iter(listed))),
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
    let root = args
        .job
        .data_root
        .as_deref()
        .or(config.parent())
        .unwrap_or(Path::new(""));
    let mut survey = survey(&job, root, report);
    if let Some(survey) = survey.as_mut().filter(|_| audit.problems.is_empty()) {
        let notes = report.note(check_warm_start(
            &mut job,
            survey,
            config,
            args.job.model_dir.as_deref(),
        ));
        report.lines.extend(notes.into_iter().flatten());
    }
    if let Some(folder) = args
        .job
        .model_dir
        .as_deref()
        .filter(|_| audit.problems.is_empty())
    {
        let outcome = check_resume(&job, survey.as_ref(), folder);
        let line = report.note(outcome.with_context(|| format!("model_dir {}", folder.display())));
        report.lines.extend(line);
    }
    let Some((schema, survey)) =
        survey.and_then(|survey| Some((report.note(survey.schema(&job))?, survey)))
    else {
        return;
    };
    if let Some(label) = &schema.label {
        let [train, eval] = [Split::Train, Split::Eval].map(|split| survey.rows(split));
        let label = match label {
            LabelSchema::Number => "a number".into(),
            LabelSchema::Classes(classes) => format!("one of {} classes", classes.len()),
        };
        report.lines.push(format!(
            "data: {train} rows to train on, {eval} to evaluate, {} bad; the label is {label}",
            survey.bad_rows()
        ));
    }
    if audit.has_sound_model
        && let Some(model) = report.note(Model::build(&job, &schema))
    {
        let shards = cluster.map_or(1, |cluster| cluster.shards().len().max(1));
        report.lines.extend(model::describe(
            &model,
            &schema,
            survey.rows(Split::Train),
            shards,
        ));
    }
}

/// Reads every file to its end, whatever is wrong with the others or with its own rows.
fn survey(job: &Job, root: &Path, report: &mut Report) -> Option<Survey> {
    let mut lenient = job.clone();
    if let Some(data) = &mut lenient.data {
        data.max_bad_rows = u64::MAX;
    }
    let files = report.note(data::list_files(job, root))?;
    let parts: Vec<_> = files
        .par_iter()
        .map(|file| data::survey_file(&lenient, root, file))
        .collect();
    let parts: Vec<_> = parts.into_iter().map(|part| report.note(part)).collect();
    let parts: Vec<_> = parts.into_iter().collect::<Option<_>>()?;
    let strict = Survey::merge(job, parts.clone());
    report
        .note(strict)
        .or_else(|| Survey::merge(&lenient, parts).ok())
}

/// Leaves in the survey what it would inherit.
fn check_warm_start(
    job: &mut Job,
    survey: &mut Survey,
    config: &Path,
    folder: Option<&Path>,
) -> Result<Vec<String>> {
    let has_checkpoint = |dir: &ModelDir| dir.latest(&[]).is_ok_and(|latest| latest.is_some());
    let stored = folder
        .map(model_dir)
        .filter(has_checkpoint)
        .and_then(|dir| dir.record().ok()?);
    match (stored, &mut job.warm_start) {
        (Some(stored), _) if stored.job.warm_start.is_some() => survey
            .inherit(job, &stored.job, &stored.survey)
            .map(|()| Vec::new()),
        (None, Some(spec)) => {
            spec.anchor(config.parent().unwrap_or(Path::new("")));
            Ok(Source::open(spec)?.prepare(job, survey)?.notes)
        }
        _ => Ok(Vec::new()),
    }
}

fn check_resume(job: &Job, survey: Option<&Survey>, folder: &Path) -> Result<String> {
    let Some(stored) = model_dir(folder).record()? else {
        return Ok("model_dir: holds no job yet, so training starts anew".into());
    };
    if let Some(difference) = job.resume_conflict(&stored.job) {
        return Err(anyhow!(
            "it holds another job: {difference}; use another folder"
        ));
    }
    if survey.is_some_and(|survey| *survey != stored.survey) {
        return Err(anyhow!(
            "its job was trained on other data; use another folder"
        ));
    }
    Ok("model_dir: holds this job, which will resume".into())
}
