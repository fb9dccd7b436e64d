//! Warm start: an earlier model or a file of weights becomes a job's checkpoint of step 0.
//!
//! From then on the job is like any other, and no longer needs its source.

mod channels;
mod earlier;
mod hub;
mod pretrained;
mod writer;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use tracing::info;

use crate::checkpoint::{Manifest, ModelDir, Name, Record};
use crate::data::{Schema, Survey};
use crate::job::{Job, WarmStartSpec};
use crate::model::{Graph, Head, Layout, Model, Op};
use crate::optim::Rule;
use earlier::Earlier;
use pretrained::Pretrained;
use writer::Writer;

const MAX_NAMES_LISTED: usize = 8;

pub struct Source {
    /// The key and its value, for messages.
    place: String,
    kind: Kind,
}

enum Kind {
    Earlier(Box<Earlier>),
    Pretrained(Box<Pretrained>),
}

/// What a source has for one variable or table.
enum Offer {
    Fits,
    Missing,
    /// How it differs.
    Differs(String),
    /// It gives another number of outputs, or other classes.
    OtherOutputs(String),
}

/// A job with its model.
struct Design {
    job: Job,
    survey: Survey,
    schema: Schema,
    graph: Graph,
}

impl Design {
    fn new(job: &Job, survey: &Survey) -> Result<Self> {
        let schema = survey.schema(job)?;
        Ok(Self {
            graph: Model::build(job, &schema)?.graph().clone(),
            job: job.clone(),
            survey: survey.clone(),
            schema,
        })
    }

    fn vocabulary(&self, feature: &str) -> &[String] {
        self.survey.vocabulary(&self.job, feature)
    }

    /// The head whose outputs this variable or table gives.
    fn head_of(&self, name: &str) -> Option<&Head> {
        self.graph
            .heads
            .iter()
            .find(|head| self.gives(head.node, name))
    }

    fn gives(&self, node: usize, name: &str) -> bool {
        let (node, layout) = (&self.graph.nodes[node], &self.graph.layout);
        let is_named = |variable: usize| layout.variables[variable].name == name;
        match node.op {
            Op::Linear { kernel, bias, .. } => is_named(kernel) || bias.is_some_and(is_named),
            Op::Variable { variable } => is_named(variable),
            Op::Embedding { table, .. } => layout.tables[table].name == name,
            Op::Add(_) | Op::Activation(_) | Op::Reshape | Op::Pool { .. } => {
                node.inputs.iter().any(|&input| self.gives(input, name))
            }
            _ => false,
        }
    }
}

/// What a job takes from its source.
pub struct Choice {
    design: Design,
    taken: BTreeSet<String>,
    /// Lines for the user.
    pub notes: Vec<String>,
}

impl Source {
    /// Reads all of the source once, after any download, so that damage shows now.
    pub fn open(spec: &WarmStartSpec) -> Result<Self> {
        let (place, kind) = match (&spec.from, &spec.pretrained) {
            (Some(from), _) => (
                format!("warm_start.from {from}"),
                Earlier::open(from).map(|found| Kind::Earlier(found.into())),
            ),
            (_, Some(name)) => (
                format!("warm_start.pretrained {name}"),
                Pretrained::open(name).map(|found| Kind::Pretrained(found.into())),
            ),
            _ => bail!("warm_start names no source"),
        };
        Ok(Self {
            kind: kind.context(place.clone())?,
            place,
        })
    }

    /// Gives a new job and its survey what they inherit, and finds every mistake. No I/O.
    pub fn prepare(&self, job: &mut Job, survey: &mut Survey) -> Result<Choice> {
        let mut prepare = || {
            if let Kind::Earlier(earlier) = &self.kind {
                earlier.bequeath(job, survey)?;
            }
            let choice = self.choose(Design::new(job, survey)?)?;
            if let Some(spec) = &mut job.warm_start {
                spec.adam_steps = match &self.kind {
                    Kind::Earlier(earlier) if spec.optimizer_state => earlier.adam_steps(&choice),
                    _ => BTreeMap::new(),
                };
            }
            anyhow::Ok(choice)
        };
        prepare().context(self.place.clone())
    }

    /// The choice for a job that was prepared before, perhaps from a source that has changed since.
    pub fn confirm(&self, job: &Job, survey: &Survey) -> Result<Choice> {
        let mut again = (job.clone(), survey.clone());
        let choice = self.prepare(&mut again.0, &mut again.1)?;
        ensure!(
            (&again.0, &again.1) == (job, survey),
            "{} is not the model that this job first started from, and the job has no checkpoint of its own; choose another --model_dir",
            self.place
        );
        Ok(choice)
    }

    fn choose(&self, design: Design) -> Result<Choice> {
        let spec = design
            .job
            .warm_start
            .as_ref()
            .context("the job has no warm_start section")?;
        let names = Vec::from_iter(design.graph.layout.names());
        if let Some(patterns) = &spec.variables {
            patterns.check_each_matches("warm_start.variables", &names)?;
        }
        spec.exclude
            .check_each_matches("warm_start.exclude", &names)?;
        let (mut taken, mut fresh) = (BTreeSet::new(), BTreeMap::<String, Vec<&str>>::new());
        let frozen =
            |name: &&str| rule_of(&design.graph.layout, name).is_some_and(|rule| rule.is_frozen());
        for &name in &names {
            let is_head = design.head_of(name).is_some();
            let (offer, may_be_new) = match &self.kind {
                Kind::Earlier(earlier) => (earlier.offer(&design, name), spec.variables.is_none()),
                Kind::Pretrained(file) => (file.offer(&design, name), is_head),
            };
            let reason = match offer {
                _ if !spec.takes(name) => "not chosen".into(),
                Offer::Fits => {
                    taken.insert(name.to_owned());
                    continue;
                }
                Offer::Missing if may_be_new => "not in the source".into(),
                Offer::OtherOutputs(how) if is_head => how,
                Offer::Missing => bail!(
                    "it has nothing for {name}; check that it is this model, or put that name in warm_start.exclude"
                ),
                Offer::Differs(how) | Offer::OtherOutputs(how) => bail!(
                    "{name} does not fit: {how}; undo that change, or put that name in warm_start.exclude"
                ),
            };
            fresh.entry(reason).or_default().push(name);
        }
        ensure!(
            !taken.is_empty(),
            "nothing in it fits this model; check the source, warm_start.variables and warm_start.exclude"
        );
        let mut notes = vec![format!(
            "{}: taking {} of {} variables and tables",
            self.place,
            taken.len(),
            names.len()
        )];
        notes.extend(
            fresh
                .iter()
                .map(|(reason, names)| format!("starting fresh ({reason}): {}", list(names))),
        );
        let stuck = Vec::from_iter(fresh.into_values().flatten().filter(frozen));
        if !stuck.is_empty() {
            notes.push(format!(
                "frozen at their first values, so never trained: {}",
                list(&stuck)
            ));
        }
        notes.extend(match &self.kind {
            Kind::Earlier(earlier) => earlier.cautions(&design, &taken),
            Kind::Pretrained(_) => pretrained::cautions(&design),
        });
        Ok(Choice {
            design,
            taken,
            notes,
        })
    }

    /// Writes and commits the checkpoint, holding no more of a table than one part.
    pub fn write(&self, record: &Record, model_dir: &ModelDir, name: Name) -> Result<Manifest> {
        let choice = self.confirm(&record.job, &record.survey)?;
        choice.notes.iter().for_each(|note| info!("{note}"));

        let mut writer = Writer::new(model_dir, &choice.design.graph.layout, name);
        match &self.kind {
            Kind::Earlier(earlier) => earlier.write(&choice, &mut writer),
            Kind::Pretrained(file) => file.write(&choice, &mut writer),
        }
        .context(self.place.clone())?;
        writer.commit()
    }
}

fn rule_of<'a>(layout: &'a Layout, name: &str) -> Option<&'a Rule> {
    let variables = layout
        .variables
        .iter()
        .map(|variable| (&variable.name, &variable.rule));
    let mut all = variables.chain(layout.tables.iter().map(|table| (&table.name, &table.rule)));
    all.find_map(|(found, rule)| (found == name).then_some(rule))
}

fn variable_named(layout: &Layout, name: &str) -> Option<usize> {
    layout
        .variables
        .iter()
        .position(|variable| variable.name == name)
}

fn table_named(layout: &Layout, name: &str) -> Option<usize> {
    layout.tables.iter().position(|table| table.name == name)
}

fn list(names: &[&str]) -> String {
    let shown = names[..names.len().min(MAX_NAMES_LISTED)].join(", ");
    match names.len().saturating_sub(MAX_NAMES_LISTED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
