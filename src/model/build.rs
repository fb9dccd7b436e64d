//! From a job's layers and a schema to a graph: names, shapes, variables and their rules.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::graph::{Graph, Node, Op};
use super::head::{self, Head};
use super::layout::{Init, Table, Variable};
use super::preset;
use crate::data::{InputKind, Schema};
use crate::job::{
    Activation, Combiner, HeadSpec, InitSpec, LayerKind, LayerSpec, MAX_LAYER_WIDTH, ModelSpec,
    OptimizerSpec, suggest,
};
use crate::kernels::mix_name;
use crate::optim::Rule;

/// Every worker holds all dense weights and their gradient: 8 GiB of each at this limit.
const MAX_DENSE_WEIGHTS: usize = 1 << 31;
const DEFAULT_EMBEDDING_INIT: InitSpec = InitSpec::Uniform(0.05);
const MAX_NAMES_LISTED: usize = 12;

pub fn graph(
    seed: u64,
    spec: &ModelSpec,
    optimizer: &OptimizerSpec,
    schema: &Schema,
) -> Result<Graph> {
    let inferred = [HeadSpec::default()];
    let heads = if spec.heads.is_empty() {
        &inferred[..]
    } else {
        &spec.heads
    };
    let layers = match spec.chosen_preset() {
        Some(preset) => preset::expand(preset, spec, schema, head::outputs_for(&heads[0], schema))?,
        None => spec.layers.clone(),
    };
    let mut builder = Builder {
        seed,
        optimizer,
        schema,
        graph: Graph::default(),
    };
    for layer in &layers {
        builder
            .layer(layer)
            .with_context(|| format!("model layer {:?}", layer.name))?;
    }
    let last = builder.graph.nodes.len() - 1;
    for (index, head) in heads.iter().enumerate() {
        builder
            .head(head, last)
            .with_context(|| match spec.heads.is_empty() {
                true => "the model's head".to_string(),
                false => format!("model.heads[{index}]"),
            })?;
    }
    for name in &spec.watch {
        let node = builder.values(name).context("model.watch")?;
        builder.graph.watch.push(node);
    }
    builder.graph.class_weights = head::class_weights(&spec.class_weights, &builder.graph.heads)?;
    check_all_used(&builder.graph)?;
    check_groups(&builder.graph, optimizer)?;
    Ok(builder.graph)
}

/// Says that `name` is not `role`, and what is.
pub fn unknown_name<'a>(name: &str, role: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.collect();
    format!("{name:?}, which is not {role}; {}", suggest(name, &known))
}

fn list(names: &[&str]) -> String {
    let shown = names[..names.len().min(MAX_NAMES_LISTED)].join(", ");
    match names.len().saturating_sub(MAX_NAMES_LISTED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

fn check_all_used(graph: &Graph) -> Result<()> {
    let mut used = vec![false; graph.nodes.len()];
    let inputs = graph.nodes.iter().flat_map(|node| &node.inputs);
    for &index in inputs
        .chain(graph.heads.iter().map(|head| &head.node))
        .chain(&graph.watch)
    {
        used[index] = true;
    }
    if let Some(index) = used.iter().position(|used| !used) {
        let name = &graph.nodes[index].name;
        bail!("model layer {name:?} feeds no layer and no head; use it as an input, or remove it");
    }
    Ok(())
}

fn check_groups(graph: &Graph, optimizer: &OptimizerSpec) -> Result<()> {
    let names: Vec<_> = graph.layout.names().collect();
    let mut left = names.clone();
    for (index, group) in optimizer.groups.iter().enumerate() {
        let pattern = group.variables.as_deref().unwrap_or_default();
        let key = format!("optimizer.groups[{index}].variables is {pattern:?}");
        ensure!(
            names.iter().any(|name| group.matches(name)),
            "{key}, which matches no variable; the model has {}",
            list(&names)
        );
        ensure!(
            left.iter().any(|name| group.matches(name)),
            "{key}, but earlier groups take every variable that it matches; move it before them"
        );
        left.retain(|name| !group.matches(name));
    }
    Ok(())
}

struct Builder<'a> {
    seed: u64,
    optimizer: &'a OptimizerSpec,
    schema: &'a Schema,
    graph: Graph,
}

impl Builder<'_> {
    fn layer(&mut self, layer: &LayerSpec) -> Result<()> {
        let (op, inputs, shape) = match layer.kind {
            LayerKind::Variable => {
                let shape = layer.shape.clone().context("it needs a shape")?;
                let init = layer.init.unwrap_or(InitSpec::Zeros);
                let variable = self.variable(layer.name.clone(), shape.clone(), init)?;
                (Op::Variable { variable }, vec![], shape)
            }
            LayerKind::Dense => self.dense(layer)?,
            LayerKind::Embedding => self.embedding(layer)?,
            LayerKind::OneHot => match self.categorical(layer)? {
                (feature, Some(size)) => (Op::OneHot { feature }, vec![], vec![size as usize]),
                (_, None) => bail!("its feature has no bound on its ids; use an embedding"),
            },
            LayerKind::Relu => self.elementwise(layer, Op::Activation(Activation::Relu))?,
            LayerKind::Sigmoid => self.elementwise(layer, Op::Activation(Activation::Sigmoid))?,
            LayerKind::Tanh => self.elementwise(layer, Op::Activation(Activation::Tanh))?,
            LayerKind::Dropout => {
                let rate = layer.rate.context("it needs a rate")? as f32;
                let seed = mix_name(self.seed, &layer.name);
                self.elementwise(layer, Op::Dropout { rate, seed })?
            }
            LayerKind::Concat => self.join(layer, Op::Concat)?,
            LayerKind::Add => self.join(layer, Op::Add)?,
            LayerKind::Flatten => {
                let input = self.only_input(layer)?;
                (
                    Op::Flatten,
                    vec![input],
                    vec![self.graph.nodes[input].width()],
                )
            }
        };
        self.push(&layer.name, op, inputs, shape).map(drop)
    }

    fn head(&mut self, spec: &HeadSpec, last: usize) -> Result<()> {
        let index = spec
            .input
            .as_ref()
            .map_or(Ok(last), |name| self.values(name))?;
        let node = &self.graph.nodes[index];
        ensure!(
            node.learns,
            "no weights lead to {:?}, so there is nothing to train; add a dense layer",
            node.name
        );
        self.graph
            .heads
            .push(Head::new(spec, index, node, self.schema)?);
        Ok(())
    }

    fn dense(&mut self, layer: &LayerSpec) -> Result<(Op, Vec<usize>, Vec<usize>)> {
        let input = self.only_input(layer)?;
        let units = layer.units.context("it needs units")?;
        let mut shape = self.graph.nodes[input].shape.clone();
        let fan_in = std::mem::replace(shape.last_mut().expect("shapes are not empty"), units);
        let by_fan_in = InitSpec::Uniform((fan_in as f32).sqrt().recip());
        let name = |part| format!("{}/{part}", layer.name);
        let kernel = self.variable(
            name("kernel"),
            vec![fan_in, units],
            layer.init.unwrap_or(by_fan_in),
        )?;
        let bias_init = if layer.init.is_some() {
            InitSpec::Zeros
        } else {
            by_fan_in
        };
        let bias = match layer.bias.unwrap_or(true) {
            true => Some(self.variable(name("bias"), vec![units], bias_init)?),
            false => None,
        };
        let activation = layer.activation.unwrap_or(Activation::Linear);
        Ok((
            Op::Dense {
                kernel,
                bias,
                activation,
            },
            vec![input],
            shape,
        ))
    }

    fn embedding(&mut self, layer: &LayerSpec) -> Result<(Op, Vec<usize>, Vec<usize>)> {
        let (feature, _) = self.categorical(layer)?;
        let dim = layer.dim.context("it needs a dim")?;
        let (init, rule) =
            self.weights(&layer.name, layer.init.unwrap_or(DEFAULT_EMBEDDING_INIT))?;
        let table = self.graph.layout.tables.len();
        self.graph.layout.tables.push(Table {
            name: layer.name.clone(),
            dim,
            init,
            rule,
        });
        let combiner = layer.combiner.unwrap_or(Combiner::Sum);
        Ok((
            Op::Embedding {
                feature,
                table,
                combiner,
            },
            vec![],
            vec![dim],
        ))
    }

    fn elementwise(&mut self, layer: &LayerSpec, op: Op) -> Result<(Op, Vec<usize>, Vec<usize>)> {
        let input = self.only_input(layer)?;
        Ok((op, vec![input], self.graph.nodes[input].shape.clone()))
    }

    fn join(&mut self, layer: &LayerSpec, op: Op) -> Result<(Op, Vec<usize>, Vec<usize>)> {
        let names = layer.inputs.iter().flatten();
        let inputs = names
            .map(|name| self.values(name))
            .collect::<Result<Vec<_>>>()?;
        let mut nodes = inputs.iter().map(|&input| &self.graph.nodes[input]);
        let first = nodes
            .next()
            .context("its inputs are empty; name at least one")?;
        let mut shape = first.shape.clone();
        let last = shape.len() - 1;
        for node in nodes {
            let (fits, advice) = match op {
                Op::Add => (node.shape == first.shape, "an add needs equal shapes"),
                _ => (
                    node.shape[..node.shape.len() - 1] == shape[..last],
                    "a concat needs them equal but for the last axis, so flatten them first",
                ),
            };
            ensure!(
                fits,
                "{:?} has the shape {:?} and {:?} has {:?}; {advice}",
                first.name,
                first.shape,
                node.name,
                node.shape
            );
            if op == Op::Concat {
                shape[last] += node.channels();
            }
        }
        Ok((op, inputs, shape))
    }

    fn only_input(&mut self, layer: &LayerSpec) -> Result<usize> {
        match (layer.inputs.as_deref(), &self.schema.inputs[..]) {
            (Some([name]), _) => self.values(name),
            (Some(names), _) => bail!(
                "it has {} inputs but takes one; join several with a concat layer first",
                names.len()
            ),
            (None, _) if !self.graph.nodes.is_empty() => Ok(self.graph.nodes.len() - 1),
            (None, [feature]) => self.values(&feature.name),
            (None, _) => bail!("no layer comes before it; name a feature in its inputs"),
        }
    }

    /// The node of an earlier layer or else of a numeric feature, which gets one at its first use.
    fn values(&mut self, name: &str) -> Result<usize> {
        if let Some(index) = self.graph.nodes.iter().rposition(|node| node.name == name) {
            return Ok(index);
        }
        let features = &self.schema.inputs;
        let Some(feature) = features.iter().position(|feature| feature.name == name) else {
            let layers = self
                .graph
                .nodes
                .iter()
                .filter(|node| !matches!(node.op, Op::Input { .. }));
            let known = layers
                .map(|node| &node.name)
                .chain(features.iter().map(|feature| &feature.name));
            let role = "a feature or an earlier layer";
            bail!(
                "it reads {}",
                unknown_name(name, role, known.map(String::as_str))
            );
        };
        match &features[feature].kind {
            InputKind::Dense { shape } => {
                self.push(name, Op::Input { feature }, vec![], shape.clone())
            }
            InputKind::Categorical { .. } => {
                bail!(
                    "the feature {name:?} is categorical; pass it through an embedding or one_hot layer first"
                )
            }
        }
    }

    /// The place and size of the one categorical feature that `layer` reads.
    fn categorical(&self, layer: &LayerSpec) -> Result<(usize, Option<u64>)> {
        let Some([name]) = layer.inputs.as_deref() else {
            bail!("its inputs must name exactly one categorical feature");
        };
        let features = self.schema.inputs.iter().enumerate();
        let known = features.filter_map(|(index, feature)| match feature.kind {
            InputKind::Categorical { size } => Some((feature.name.as_str(), (index, size))),
            InputKind::Dense { .. } => None,
        });
        let found = known.clone().find(|(known, _)| known == name);
        found.map(|(_, feature)| feature).ok_or_else(|| {
            let names = known.map(|(name, _)| name);
            anyhow!(
                "it reads {}",
                unknown_name(name, "a categorical feature", names)
            )
        })
    }

    fn push(&mut self, name: &str, op: Op, inputs: Vec<usize>, shape: Vec<usize>) -> Result<usize> {
        let width = shape
            .iter()
            .fold(1usize, |width, &side| width.saturating_mul(side));
        ensure!(
            (1..=MAX_LAYER_WIDTH).contains(&width),
            "{name:?} has the shape {shape:?}, but a row may hold 1 to {MAX_LAYER_WIDTH} values; change its size"
        );
        let has_weights = matches!(
            op,
            Op::Variable { .. } | Op::Dense { .. } | Op::Embedding { .. }
        );
        let learns = has_weights || inputs.iter().any(|&input| self.graph.nodes[input].learns);
        self.graph.nodes.push(Node {
            name: name.to_string(),
            op,
            inputs,
            shape,
            learns,
        });
        Ok(self.graph.nodes.len() - 1)
    }

    fn variable(&mut self, name: String, shape: Vec<usize>, init: InitSpec) -> Result<usize> {
        let (init, rule) = self.weights(&name, init)?;
        let layout = &mut self.graph.layout;
        let offset = layout.dense_len();
        layout.variables.push(Variable {
            name,
            shape,
            offset,
            init,
            rule,
        });
        ensure!(
            layout.dense_len() <= MAX_DENSE_WEIGHTS,
            "it brings the model to {} dense weights, and the limit is {MAX_DENSE_WEIGHTS}; use \
             fewer units, or an embedding in place of a wide one_hot",
            layout.dense_len()
        );
        Ok(layout.variables.len() - 1)
    }

    /// How a new variable or table starts and is updated.
    fn weights(&self, name: &str, distribution: InitSpec) -> Result<(Init, Rule)> {
        ensure!(
            self.graph.layout.names().all(|taken| taken != name),
            "another layer already has a variable called {name:?}; rename one of them"
        );
        let init = Init {
            distribution,
            seed: mix_name(self.seed, name),
        };
        Ok((init, Rule::for_variable(self.optimizer, name)))
    }
}
