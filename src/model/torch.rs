//! A model's variables as PyTorch names and arranges them.

use ndarray::{ArrayViewD, IxDyn};

use super::graph::{Graph, Linear, Op};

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
    /// One for each variable of the layout.
    pub fn torch_tensors(&self) -> Vec<TorchTensor> {
        let plain = |variable: &super::Variable| TorchTensor {
            name: variable.name.clone(),
            shape: variable.shape.clone(),
            axes: (0..variable.shape.len()).collect(),
        };
        let mut tensors: Vec<_> = self.layout.variables.iter().map(plain).collect();
        for node in &self.nodes {
            let parts: Vec<_> = match node.op {
                Op::Linear {
                    kernel, bias, kind, ..
                } => {
                    // The outputs and the inputs move from the end to the front.
                    let TorchTensor { shape, axes, .. } = &mut tensors[kernel];
                    axes.rotate_right(if kind == Linear::Dense { 0 } else { 2 });
                    axes.swap(0, 1);
                    *shape = axes.iter().map(|&at| shape[at]).collect();
                    [kernel]
                        .into_iter()
                        .chain(bias)
                        .zip([KERNEL, BIAS])
                        .collect()
                }
                Op::BatchNorm { variables, .. } => {
                    variables.into_iter().zip(OF_BATCH_NORM).collect()
                }
                _ => continue,
            };
            for (variable, [_, part]) in parts {
                tensors[variable].name = format!("{}.{part}", node.name);
            }
        }
        tensors
    }
}
