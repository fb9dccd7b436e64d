//! A layer's variables and tables: their names, first values and order, and which are frozen.

use anyhow::{Context, Result, ensure};

use super::Builder;
use crate::engine::native::torch::{BIAS, KERNEL};
use crate::engine::native::{Linear, LinearKind, Op};
use crate::job::{Activation, FreezeSpec, InitSpec, LayerSpec};
use crate::model::{
    DEFAULT_TABLE_INIT, TableDescription, VariableDescription, WeightKind, unknown_name,
};

/// Every worker holds all dense weights and their gradient: 8 GiB of each at this limit.
const MAX_DENSE_WEIGHTS: usize = 1 << 31;

/// The place of `freeze.before`. `layer4` also names the block that starts with `layer4.0.conv1`.
pub fn first_trained(freeze: &FreezeSpec, layers: &[LayerSpec]) -> Result<usize> {
    let Some(name) = &freeze.before else {
        return Ok(0);
    };
    let is_inside = |layer: &LayerSpec| {
        let rest = layer.name.strip_prefix(name);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']))
    };
    layers.iter().position(is_inside).with_context(|| {
        let names = layers.iter().map(|layer| layer.name.as_str());
        format!("freeze.before is {}", unknown_name(name, "a layer", names))
    })
}

impl Builder<'_> {
    pub(super) fn part_name(&self, layer: &LayerSpec, [own, torch]: [&str; 2]) -> String {
        match self.graph.has_torch_names {
            true => format!("{}.{torch}", layer.name),
            false => format!("{}/{own}", layer.name),
        }
    }

    /// `shape` is the kernel's, and its last axis counts the outputs.
    pub(super) fn linear(
        &mut self,
        layer: &LayerSpec,
        kind: LinearKind,
        shape: &[usize],
    ) -> Result<Op> {
        let (&outputs, inputs) = shape.split_last().expect("a kernel has axes");
        let by_fan_in = InitSpec::Uniform((inputs.iter().product::<usize>() as f32).sqrt().recip());
        let (init, bias_init) = match layer.init {
            Some(init) => (init, InitSpec::Zeros),
            None => (by_fan_in, by_fan_in),
        };
        let kernel = self.variable(self.part_name(layer, KERNEL), shape, init)?;
        let bias = || self.variable(self.part_name(layer, BIAS), &[outputs], bias_init);
        Ok(Op::Linear(Linear {
            kind,
            kernel,
            bias: layer.bias.unwrap_or(true).then(bias).transpose()?,
            activation: layer.activation.unwrap_or(Activation::Linear),
        }))
    }

    pub(super) fn variable(
        &mut self,
        name: String,
        shape: &[usize],
        init: InitSpec,
    ) -> Result<usize> {
        let kind = self.kind_of_new(&name)?;
        self.dense_len = self
            .dense_len
            .saturating_add(crate::job::saturating_len(shape));
        ensure!(
            self.dense_len <= MAX_DENSE_WEIGHTS,
            "it brings the model to {} dense weights, and the limit is {MAX_DENSE_WEIGHTS}; use \
             fewer units, or an embedding in place of a wide one_hot",
            self.dense_len
        );
        let variables = &mut self.graph.description.variables;
        variables.push(VariableDescription {
            name,
            shape: shape.into(),
            init,
            kind,
            torch: None,
        });
        Ok(variables.len() - 1)
    }

    /// The layer's own table, or the earlier one of the same name.
    pub(super) fn table(&mut self, layer: &LayerSpec, feature: usize, dim: usize) -> Result<usize> {
        let name = layer.table.as_ref().unwrap_or(&layer.name);
        let tables = &mut self.graph.description.tables;
        if let Some(number) = tables.iter().position(|table| table.name == *name) {
            let shared = &mut tables[number];
            ensure!(
                shared.dim == dim,
                "its dim is {dim}, but the table {name:?} has rows of {}; give its features one width",
                shared.dim
            );
            ensure!(
                layer.init.is_none_or(|init| init == shared.init),
                "the table {name:?} already has another init; give it once"
            );
            shared.features.push(feature);
            return Ok(number);
        }
        let table = TableDescription {
            name: name.clone(),
            dim,
            init: layer.init.unwrap_or(DEFAULT_TABLE_INIT),
            kind: self.kind_of_new(name)?,
            features: vec![feature],
        };
        self.graph.description.tables.push(table);
        Ok(self.graph.description.tables.len() - 1)
    }

    fn kind_of_new(&self, name: &str) -> Result<WeightKind> {
        ensure!(
            self.graph.description.names().all(|taken| taken != name),
            "another layer already has a variable called {name:?}; rename one of them"
        );
        Ok(
            match self.is_freezing || self.freeze.variables.matches(name) {
                true => WeightKind::Frozen,
                false => WeightKind::Trainable,
            },
        )
    }

    pub(super) fn has_trained_weights(&self, op: Op) -> bool {
        let model = &self.graph.description;
        let is_trained = |&at: &usize| model.variables[at].kind != WeightKind::Frozen;
        match op {
            Op::Embedding(layer) => model.tables[layer.table].kind != WeightKind::Frozen,
            _ => op.variables().iter().any(is_trained),
        }
    }

    /// Brings the variables into the order of the flat vector.
    pub(super) fn sort_variables(&mut self) {
        let variables = &mut self.graph.description.variables;
        let mut numbered: Vec<_> = variables.drain(..).enumerate().collect();
        numbered.sort_by_key(|(_, variable)| variable.kind.rank());
        let mut places = vec![0; numbered.len()];
        for (number, variable) in numbered {
            places[number] = variables.len();
            variables.push(variable);
        }
        let nodes = self.graph.nodes.iter_mut();
        for variable in nodes.flat_map(|node| node.op.variables_mut()) {
            *variable = places[*variable];
        }
    }
}
