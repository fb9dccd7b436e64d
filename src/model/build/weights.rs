//! A layer's variables and tables: their names, first values, rules and order.

use anyhow::{Context, Result, ensure};

use super::{Builder, unknown_name};
use crate::job::{FreezeSpec, InitSpec, LayerSpec};
use crate::kernels::mix_name;
use crate::model::torch::{BIAS, KERNEL};
use crate::model::{Init, Op, Table, Variable};
use crate::optim::{Method, Rule};

/// Every worker holds all dense weights and their gradient: 8 GiB of each at this limit.
const MAX_DENSE_WEIGHTS: usize = 1 << 31;
const DEFAULT_EMBEDDING_INIT: InitSpec = InitSpec::Uniform(0.05);

/// The place of `freeze.before`. `layer4` also names the block that starts with `layer4.0.conv1`.
pub fn first_trained(freeze: &FreezeSpec, layers: &[LayerSpec]) -> Result<usize> {
    let Some(name) = &freeze.before else {
        return Ok(0);
    };
    let is_inside = |layer: &LayerSpec| {
        layer
            .name
            .strip_prefix(name)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '/']))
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

    /// The last axis of `shape` counts the outputs.
    pub(super) fn kernel_and_bias(
        &mut self,
        layer: &LayerSpec,
        shape: Vec<usize>,
    ) -> Result<(usize, Option<usize>)> {
        let (&outputs, inputs) = shape.split_last().expect("a kernel has axes");
        let by_fan_in = InitSpec::Uniform((inputs.iter().product::<usize>() as f32).sqrt().recip());
        let kernel = self.variable(
            self.part_name(layer, KERNEL),
            shape,
            layer.init.unwrap_or(by_fan_in),
        )?;
        let init = layer.init.map_or(by_fan_in, |_| InitSpec::Zeros);
        let bias = layer
            .bias
            .unwrap_or(true)
            .then(|| self.variable(self.part_name(layer, BIAS), vec![outputs], init));
        Ok((kernel, bias.transpose()?))
    }

    pub(super) fn variable(
        &mut self,
        name: String,
        shape: Vec<usize>,
        init: InitSpec,
    ) -> Result<usize> {
        let (init, rule) = self.weights(&name, init)?;
        let layout = &mut self.graph.layout;
        let offset = layout.dense_len();
        let total = shape
            .iter()
            .fold(1_usize, |len, &side| len.saturating_mul(side))
            .saturating_add(offset);
        ensure!(
            total <= MAX_DENSE_WEIGHTS,
            "it brings the model to {total} dense weights, and the limit is {MAX_DENSE_WEIGHTS}; use \
             fewer units, or an embedding in place of a wide one_hot"
        );
        layout.variables.push(Variable {
            name,
            shape,
            offset,
            init,
            rule,
        });
        Ok(layout.variables.len() - 1)
    }

    /// The layer's own table, or the earlier one of the same name.
    pub(super) fn table(&mut self, layer: &LayerSpec, dim: usize) -> Result<usize> {
        let name = layer.table.as_ref().unwrap_or(&layer.name);
        let tables = &self.graph.layout.tables;
        if let Some(number) = tables.iter().position(|table| table.name == *name) {
            let shared = &tables[number];
            ensure!(
                shared.dim == dim,
                "its dim is {dim}, but the table {name:?} has rows of {}; give its features one width",
                shared.dim
            );
            ensure!(
                layer
                    .init
                    .is_none_or(|init| init == shared.init.distribution),
                "the table {name:?} already has another init; give it once"
            );
            return Ok(number);
        }
        let (init, rule) = self.weights(name, layer.init.unwrap_or(DEFAULT_EMBEDDING_INIT))?;
        self.graph.layout.tables.push(Table {
            name: name.clone(),
            dim,
            init,
            rule,
            retention: None,
        });
        Ok(self.graph.layout.tables.len() - 1)
    }

    /// How a new variable or table starts and is updated.
    fn weights(&self, name: &str, distribution: InitSpec) -> Result<(Init, Rule)> {
        ensure!(
            self.graph.layout.names().all(|taken| taken != name),
            "another layer already has a variable called {name:?}; rename one of them"
        );
        let rule = match self.is_freezing || self.freeze.variables.matches(name) {
            true => Rule::fixed(Method::Frozen),
            false => Rule {
                steps_before: self
                    .warm_start
                    .and_then(|spec| spec.adam_steps.get(name).copied())
                    .unwrap_or(0),
                ..Rule::for_variable(self.optimizer, name)
            },
        };
        Ok((
            Init {
                distribution,
                seed: mix_name(self.seed, name),
            },
            rule,
        ))
    }

    pub(super) fn has_trained_weights(&self, mut op: Op) -> bool {
        let layout = &self.graph.layout;
        match op {
            Op::Embedding { table, .. } => !layout.tables[table].rule.is_frozen(),
            _ => op
                .variables_mut()
                .into_iter()
                .any(|variable| !layout.variables[*variable].rule.is_frozen()),
        }
    }

    /// Brings the variables into the order of the flat vector.
    pub(super) fn arrange_variables(&mut self) -> Result<()> {
        let layout = &mut self.graph.layout;
        self.freeze
            .variables
            .check_each_matches("freeze.variables", &Vec::from_iter(layout.names()))?;
        let mut numbered: Vec<_> = layout.variables.drain(..).enumerate().collect();
        numbered.sort_by_key(|(_, variable)| {
            (variable.rule.is_frozen(), !variable.rule.is_optimizer())
        });
        let mut places = vec![0; numbered.len()];
        for (number, variable) in numbered {
            places[number] = layout.variables.len();
            layout.variables.push(Variable {
                offset: layout.dense_len(),
                ..variable
            });
        }
        for variable in self
            .graph
            .nodes
            .iter_mut()
            .flat_map(|node| node.op.variables_mut())
        {
            *variable = places[*variable];
        }
        Ok(())
    }
}
