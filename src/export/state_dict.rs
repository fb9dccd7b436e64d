//! A Python model's `state_dict` as safetensors. It needs no Python.

use std::io::Write;

use anyhow::Result;

use super::Export;
use super::weights::write_header;

impl Export<'_> {
    /// Each tied tensor is there under all its names, so that `load_state_dict` misses none.
    pub fn write_state_dict(&self, out: &mut dyn Write) -> Result<()> {
        let mut entries = Vec::new();
        for (number, variable) in self.graph.description.variables.iter().enumerate() {
            if let Some(torch) = &variable.torch {
                entries.extend(
                    torch
                        .keys
                        .iter()
                        .map(|key| (key, torch.dtype, &variable.shape, number)),
                );
            }
        }
        // The widest numbers come first, so that every tensor is aligned.
        entries.sort_by_key(|(_, dtype, ..)| std::cmp::Reverse(dtype.in_safetensors().bitsize()));
        let tensors = entries
            .iter()
            .map(|&(key, dtype, shape, _)| (key.clone(), dtype.in_safetensors(), shape.clone()));
        let mut metadata = serde_json::json!({"format": "pt"});
        if self.job.has_data() {
            metadata["gradwell"] = self.description().to_string().into();
        }
        write_header(tensors.collect(), metadata, out)?;
        for (_, dtype, _, number) in entries {
            out.write_all(&dtype.to_bytes(self.variable(number).1))?;
        }
        Ok(())
    }
}
