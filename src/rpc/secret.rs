//! The secret that a job's processes share.

use std::path::Path;
use std::{env, fmt, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};

const HEADER: &str = "authorization";

#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    pub const VARIABLE: &str = "GRADWELL_TOKEN";

    /// From the file if one is named, else from the environment. Blanks around it do not count.
    pub fn load(token_file: Option<&Path>) -> Result<Option<Self>> {
        let Some(path) = token_file else {
            return match env::var(Self::VARIABLE) {
                Ok(text) => Ok(Self::new(&text)),
                Err(env::VarError::NotPresent) => Ok(None),
                Err(_) => bail!("{} is not UTF-8 text", Self::VARIABLE),
            };
        };
        let shown = path.display();
        let text = fs::read_to_string(path).with_context(|| format!("--token_file {shown}"))?;
        let secret = Self::new(&text);
        ensure!(
            secret.is_some(),
            "--token_file {shown} is empty; fill it with: openssl rand -hex 32"
        );
        Ok(secret)
    }

    pub fn random() -> Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| anyhow!("cannot make a secret: {error}"))?;
        Ok(Self(hex::encode(bytes)))
    }

    /// Only for handing to a child process.
    pub fn reveal(&self) -> &str {
        &self.0
    }

    pub(super) fn new(text: &str) -> Option<Self> {
        let text = text.trim();
        (!text.is_empty()).then(|| Self(text.to_owned()))
    }

    pub(super) fn sign(&self, metadata: &mut MetadataMap) {
        let mut value: AsciiMetadataValue = self.proof().parse().expect("hex fits in a header");
        value.set_sensitive(true);
        metadata.insert(HEADER, value);
    }

    pub(super) fn accepts(&self, metadata: &MetadataMap) -> bool {
        let offered = metadata.get(HEADER);
        offered.is_some_and(|value| value.as_bytes().ct_eq(self.proof().as_bytes()).into())
    }

    /// A digest fits in a header whatever the secret's characters, and has one length.
    fn proof(&self) -> String {
        format!("Bearer {}", hex::encode(Sha256::digest(&self.0)))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(hidden)")
    }
}
