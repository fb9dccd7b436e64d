//! A job with its model: the source's, or the one that starts from it.

use anyhow::Result;

use crate::data::{Schema, Survey};
use crate::distributed::variables::Layout;
use crate::engine::native::{Graph, Op};
use crate::job::{FeatureSpec, Job};
use crate::model::{Head, ModelDescription, TorchVariable};

pub struct JobModel {
    pub job: Job,
    pub survey: Survey,
    pub schema: Schema,
    pub layout: Layout,
    pub graph: Graph,
}

impl JobModel {
    /// A Python model is known only as it was `described`.
    pub fn new(job: &Job, survey: &Survey, described: Option<&ModelDescription>) -> Result<Self> {
        let schema = survey.schema(job)?;
        let graph = Graph::of_any_model(job, &schema, described)?;
        Ok(Self {
            job: job.clone(),
            survey: survey.clone(),
            schema,
            layout: graph
                .description
                .layout(job, survey.plan(job).schedule_steps())?,
            graph,
        })
    }

    pub fn torch(&self, name: &str) -> Option<&TorchVariable> {
        self.graph.description.variable(name)?.torch.as_ref()
    }

    pub fn feature(&self, name: &str) -> Option<&FeatureSpec> {
        self.job.features.iter().find(|spec| spec.name == name)
    }

    pub fn vocabulary(&self, feature: &str) -> &[String] {
        self.survey.vocabulary(&self.job, feature)
    }

    pub fn heads(&self) -> &[Head] {
        &self.graph.description.heads
    }

    /// The head whose outputs this variable or table gives.
    pub fn head_of(&self, name: &str) -> Option<&Head> {
        self.head_number_of(name).map(|at| &self.heads()[at])
    }

    pub fn head_number_of(&self, name: &str) -> Option<usize> {
        let mut outputs = self.graph.outputs.iter();
        outputs.position(|&node| self.is_output_of(node, name))
    }

    fn is_output_of(&self, node: usize, name: &str) -> bool {
        let node = &self.graph.nodes[node];
        let is_named = |&variable: &usize| self.layout.variables[variable].name == name;
        match node.op {
            Op::Linear(_) | Op::Variable(_) => node.op.variables().iter().any(is_named),
            Op::Embedding(layer) => self.layout.tables[layer.table].name == name,
            Op::Add(_)
            | Op::Ensemble
            | Op::Activation(_)
            | Op::Reshape
            | Op::MaxPool(_)
            | Op::AveragePool(_) => node.inputs.iter().any(|&at| self.is_output_of(at, name)),
            _ => false,
        }
    }
}
