//! The presets that multiply features with each other.

use anyhow::{Result, ensure};

use super::{DEFAULT_EMBEDDING_DIM, DEFAULT_HIDDEN, PresetBuilder, is_categorical};
use crate::data::{InputKind, InputSchema};
use crate::job::{Activation, InitSpec, LayerKind};

const DEFAULT_CROSS_LAYERS: usize = 3;
const DEFAULT_BOTTOM: [usize; 1] = [64];
/// Like an embedding's, so that the products start small.
const NUMBER_FACTOR_INIT: InitSpec = InitSpec::Uniform(0.05);

impl PresetBuilder<'_> {
    fn dim(&self) -> usize {
        self.spec.embedding_dim.unwrap_or(DEFAULT_EMBEDDING_DIM)
    }

    /// The fields side by side, and as [fields, dim].
    fn fields(&mut self, fields: Vec<String>) -> Result<(String, String)> {
        let shape = vec![fields.len(), self.dim()];
        ensure!(
            fields.len() >= 2,
            "this preset multiplies pairs of features, but there is no pair; add features, or use the preset \"mlp\""
        );
        let flat = self.concat("vectors", fields);
        let stacked = self.layer("fields", LayerKind::Reshape, [flat.clone()]);
        stacked.shape = Some(shape);
        Ok((flat, stacked.name.clone()))
    }

    /// A factorisation machine (Rendle 2010). DeepFM (Guo et al. 2017) adds a network on its vectors.
    pub(super) fn fm(&mut self, features: &[&InputSchema], is_deep: bool) -> Result<String> {
        self.prefix = "linear/".into();
        let mut terms = vec![self.linear(features)];
        self.prefix = "".into();
        let dim = self.dim();
        let field = |feature: &&InputSchema| {
            if is_categorical(feature) {
                return self.embedding(feature, dim, None);
            }
            let (name, numbers) = (format!("factors/{}", feature.name), self.flat(feature));
            self.projection(&name, numbers, dim, NUMBER_FACTOR_INIT)
        };
        let fields = features.iter().map(field).collect();
        let (flat, stacked) = self.fields(fields)?;
        let pairs = self.plain("pairs", LayerKind::Fm, [stacked]);
        // One sum could not tell several outputs apart.
        terms.push(match self.outputs {
            1 => self.plain("pairs_sum", LayerKind::Sum, [pairs]),
            outputs => self.dense("pairs_sum", pairs, outputs, None),
        });
        if is_deep {
            self.prefix = "deep/".into();
            let last = self.hidden(flat, &DEFAULT_HIDDEN);
            terms.push(self.output(last));
            self.prefix = "".into();
        }
        Ok(self.plain("output", LayerKind::Add, terms))
    }

    /// The stacked, full-rank DCN-v2 (Wang et al. 2021): x ← x₀ ⊙ (Wx + b) + x, and then a network.
    pub(super) fn dcn(&mut self, features: &[&InputSchema]) -> Result<String> {
        let first = self.vectors(features, false)?;
        let widths = &self.spec.embeddings;
        let width_of = |feature: &&InputSchema| match &feature.kind {
            InputKind::Dense { shape } => shape.iter().product(),
            _ => widths.get(&feature.name).copied().unwrap_or(self.dim()),
        };
        let (width, mut last) = (features.iter().map(width_of).sum(), first.clone());
        for number in 1..=self.spec.cross_layers.unwrap_or(DEFAULT_CROSS_LAYERS) {
            let name = format!("cross_{number}");
            let factors = [first.clone(), self.dense(&name, last.clone(), width, None)];
            let product = self.plain(&format!("{name}/product"), LayerKind::Multiply, factors);
            last = self.plain(&format!("{name}/sum"), LayerKind::Add, [product, last]);
        }
        let last = self.hidden(last, &DEFAULT_HIDDEN);
        Ok(self.output(last))
    }

    /// DLRM (Naumov et al. 2019): the numbers become one more vector, and a network reads that and
    /// the dot products of all the vectors.
    pub(super) fn dlrm(&mut self, features: &[&InputSchema]) -> Result<String> {
        let (spec, dim) = (self.spec, self.dim());
        let (ids, numbers): (Vec<&InputSchema>, Vec<_>) =
            features.iter().partition(|feature| is_categorical(feature));
        let mut bottom = Vec::new();
        if !numbers.is_empty() {
            let parts = numbers.iter().map(|feature| self.flat(feature)).collect();
            let mut last = self.concat("numbers", parts);
            let widths = spec.bottom.as_deref().unwrap_or(&DEFAULT_BOTTOM);
            let activation = spec.activation.or(Some(Activation::Relu));
            for (number, &units) in (1..).zip(widths.iter().chain([&dim])) {
                last = self.dense(&format!("bottom_{number}"), last, units, activation);
            }
            bottom.push(last);
        }
        let mut fields = bottom.clone();
        fields.extend(ids.iter().map(|feature| self.embedding(feature, dim, None)));
        let (_, stacked) = self.fields(fields)?;
        bottom.push(self.plain("pairs", LayerKind::Dot, [stacked]));
        let inputs = self.concat("inputs", bottom);
        let last = self.hidden(inputs, &DEFAULT_HIDDEN);
        Ok(self.output(last))
    }
}
