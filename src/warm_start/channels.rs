//! Which of the source's ids and channels each of the new model's stands for.

use std::ops::Range;

use super::JobModel;
use crate::data::InputKind;
use crate::engine::native::{LinearKind, Node, Op};
use crate::job::{FeatureSpec, FeatureType};

/// The id of every value that a vocabulary lacks.
pub const UNKNOWN_ID: u64 = 0;

/// For each of the new channels, the source's. `None`: its input is new.
pub type ChannelMap = Vec<Option<usize>>;

fn feature<'a>(model: &'a JobModel, name: &str) -> Option<(&'a FeatureSpec, u64)> {
    let spec = model.feature(name)?;
    let input = model.schema.inputs.iter().find(|of| of.name == name)?;
    match input.kind {
        InputKind::Categorical { size } => Some((spec, size.unwrap_or(u64::MAX))),
        InputKind::Dense { .. } => None,
    }
}

/// The names of the features that read a table.
fn readers(model: &JobModel, table: usize) -> impl Iterator<Item = &str> {
    let features = model.graph.description.tables[table].features.iter();
    features.map(|&at| model.schema.inputs[at].name.as_str())
}

/// The ids that vocabularies have gained in one of the new tables.
pub fn new_ids(old: &JobModel, new: &JobModel, table: usize) -> Range<u64> {
    let size = |model| {
        let features = readers(new, table).filter_map(|name| feature(model, name));
        features
            .filter(|(spec, _)| spec.kind == FeatureType::Vocabulary)
            .map(|(_, size)| size)
            .max()
    };
    size(old)
        .zip(size(new))
        .map_or(0..0, |(start, end)| start..end)
}

/// The input of the dense layer that has this kernel.
pub fn dense_kernel_input<'a>(model: &'a JobModel, name: &str) -> Option<&'a Node> {
    let kernel = model.layout.variable_named(name)?;
    model.graph.nodes.iter().find_map(|node| match node.op {
        Op::Linear(linear) if (linear.kind, linear.kernel) == (LinearKind::Dense, kernel) => {
            Some(model.graph.first_input(node))
        }
        _ => None,
    })
}

/// The layers whose channels lie side by side in this one's.
pub fn sources<'a>(model: &'a JobModel, node: &'a Node) -> Vec<&'a Node> {
    let inputs = node.inputs.iter().map(|&input| &model.graph.nodes[input]);
    match node.op {
        Op::Concat | Op::Activation(_) | Op::Dropout { .. } => {
            inputs.flat_map(|input| sources(model, input)).collect()
        }
        _ => vec![node],
    }
}

/// The map for the rows of a dense layer's kernel. `None` for any other variable, and where no
/// input has kept its name.
pub fn kernel_rows(
    old: &JobModel,
    new: &JobModel,
    name: &str,
) -> Result<Option<ChannelMap>, String> {
    let Some((was, is)) = dense_kernel_input(old, name).zip(dense_kernel_input(new, name)) else {
        return Ok(None);
    };
    let (mut unclaimed, mut start) = (Vec::new(), 0);
    for node in sources(old, was) {
        unclaimed.push((node, start));
        start += node.channels();
    }
    let mut map = ChannelMap::new();
    for node in sources(new, is) {
        let found = unclaimed.iter().position(|(old, _)| old.name == node.name);
        let Some((before, start)) = found.map(|at| unclaimed.remove(at)) else {
            map.extend(vec![None; node.channels()]);
            continue;
        };
        let mut gained = None;
        if let Op::OneHot(number) = node.op {
            let name = &new.schema.inputs[number].name;
            let is_vocabulary =
                feature(new, name).is_some_and(|(spec, _)| spec.kind == FeatureType::Vocabulary);
            gained = is_vocabulary.then_some(start + UNKNOWN_ID as usize);
        } else if node.channels() != before.channels() {
            return Err(format!(
                "its input {:?} had {} channels and has {}",
                node.name,
                before.channels(),
                node.channels()
            ));
        }
        map.extend((0..node.channels()).map(|channel| {
            (channel < before.channels())
                .then_some(start + channel)
                .or(gained)
        }));
    }
    Ok(map.iter().any(Option::is_some).then_some(map))
}
