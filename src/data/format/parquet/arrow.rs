//! What only the Arrow schema in a footer says: that whole numbers are durations, and the zone in
//! which instants were shown. pandas, Polars and pyarrow all store one.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use parquet::file::metadata::FileMetaData;
use polars_arrow_format::ipc::planus::ReadAsRoot;
use polars_arrow_format::ipc::{FieldRef, MessageHeaderRef, MessageRef, TimeUnit, TypeRef};

use crate::job::Zone;

/// Structs within structs are followed this far.
const MAX_DEPTH: usize = 8;

/// By a column's name.
#[derive(Default)]
pub struct Annotations {
    /// The units in a second.
    pub durations: BTreeMap<String, f64>,
    pub zones: BTreeMap<String, Zone>,
}

impl Annotations {
    pub fn of(file: &FileMetaData) -> Result<Self> {
        let (mut found, mut pairs) = (
            Self::default(),
            file.key_value_metadata().into_iter().flatten(),
        );
        let Some(text) = pairs
            .find(|pair| pair.key == "ARROW:schema")
            .and_then(|pair| pair.value.as_ref())
        else {
            return Ok(found);
        };
        let bytes = BASE64_STANDARD.decode(text)?;
        // A message follows its length, and since Arrow 0.15 a marker before that.
        let message = bytes.strip_prefix(&[0xff; 4]).unwrap_or(&bytes).get(4..);
        let message = MessageRef::read_as_root(message.context("it is cut short")?)?;
        if let Some(MessageHeaderRef::Schema(schema)) = message.header()? {
            for field in schema.fields()?.into_iter().flatten() {
                found.add("", field?, 0)?;
            }
        }
        Ok(found)
    }

    fn add(&mut self, prefix: &str, field: FieldRef, depth: usize) -> Result<()> {
        let name = format!("{prefix}{}", field.name()?.unwrap_or_default());
        // A type that is newer than the library is none of these.
        match field.type_().ok().flatten() {
            Some(TypeRef::Duration(duration)) => {
                let per_second = match duration.unit()? {
                    TimeUnit::Second => 1.0,
                    TimeUnit::Millisecond => 1e3,
                    TimeUnit::Microsecond => 1e6,
                    TimeUnit::Nanosecond => 1e9,
                };
                self.durations.insert(name, per_second);
            }
            Some(TypeRef::Timestamp(time)) => {
                let zone = time.timezone()?.and_then(|zone| zone.parse().ok());
                self.zones.extend(zone.map(|zone| (name, zone)));
            }
            Some(TypeRef::Struct(_)) if depth < MAX_DEPTH => {
                for child in field.children()?.into_iter().flatten() {
                    self.add(&format!("{name}."), child?, depth + 1)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
