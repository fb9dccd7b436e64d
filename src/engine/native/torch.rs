//! A model's variables as PyTorch names and arranges them.

use ndarray::{ArrayViewD, IxDyn};

use super::{Graph, LinearKind, Op};
use crate::model::VariableDescription;

/// What a layer's variables are called after its name and a slash, and in PyTorch after a dot.
pub(super) const KERNEL: [&str; 2] = ["kernel", "weight"];
pub(super) const BIAS: [&str; 2] = ["bias", "bias"];
pub(super) const OF_BATCH_NORM: [[&str; 2]; 4] = [
    ["scale", "weight"],
    BIAS,
    ["mean", "running_mean"],
    ["variance", "running_var"],
];

pub struct TorchTensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// For each of its axes, which of the variable's that is.
    axes: Vec<usize>,
}

fn permuted(values: &[f32], shape: &[usize], axes: &[usize]) -> Vec<f32> {
    let view = ArrayViewD::from_shape(IxDyn(shape), values).expect("the values have this shape");
    view.permuted_axes(axes).iter().copied().collect()
}

impl TorchTensor {
    fn own_axes(&self) -> Vec<usize> {
        let mut places: Vec<_> = (0..self.axes.len()).collect();
        places.sort_by_key(|&at| self.axes[at]);
        places
    }

    /// `values` must have [`Self::shape`].
    pub fn import(&self, values: &[f32]) -> Vec<f32> {
        permuted(values, &self.shape, &self.own_axes())
    }

    pub fn export(&self, variable: &[f32]) -> Vec<f32> {
        let shape: Vec<_> = self.own_axes().iter().map(|&at| self.shape[at]).collect();
        permuted(variable, &shape, &self.axes)
    }
}

impl Graph {
    /// One for each variable.
    pub fn torch_tensors(&self) -> Vec<TorchTensor> {
        let plain = |variable: &VariableDescription| TorchTensor {
            name: variable.name.clone(),
            shape: variable.shape.clone(),
            axes: (0..variable.shape.len()).collect(),
        };
        let mut tensors: Vec<_> = self.description.variables.iter().map(plain).collect();
        for node in &self.nodes {
            let parts: &[_] = match node.op {
                Op::Linear(linear) => {
                    // The outputs and the inputs move from the end to the front.
                    let TorchTensor { shape, axes, .. } = &mut tensors[linear.kernel];
                    if linear.kind != LinearKind::Dense {
                        axes.rotate_right(2);
                    }
                    axes.swap(0, 1);
                    *shape = axes.iter().map(|&at| shape[at]).collect();
                    &[KERNEL, BIAS]
                }
                Op::BatchNorm(_) => &OF_BATCH_NORM,
                _ => continue,
            };
            for (variable, [_, part]) in node.op.variables().into_iter().zip(parts) {
                tensors[variable].name = format!("{}.{part}", node.name);
            }
        }
        tensors
    }
}
