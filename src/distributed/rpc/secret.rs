//! The secret that a job's processes share, and what is derived from it.
//!
//! Each use has a value of its own, so that showing one gives away no other.

use std::num::NonZeroU32;
use std::path::Path;
use std::{env, fmt, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ring::{hkdf, pbkdf2};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};

use super::access::Purpose;
use super::user_secret;

const HEADER: &str = "authorization";
const SALT: &[u8] = b"gradwell";
/// A shorter secret may be a password, and any caller can test guesses against our public key.
const MIN_UNSTRETCHED_BYTES: usize = 32;
const STRETCH_ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

#[derive(Clone)]
pub struct Secret {
    text: String,
    key: hkdf::Prk,
    is_given: bool,
}

impl Secret {
    pub const VARIABLE: &str = "GRADWELL_TOKEN";

    /// From the file if one is named, else from the environment. Blanks around it do not count.
    pub fn given(token_file: Option<&Path>) -> Result<Option<Self>> {
        let Some(path) = token_file else {
            return match env::var(Self::VARIABLE) {
                Ok(text) => Ok(Self::new(&text, true)),
                Err(env::VarError::NotPresent) => Ok(None),
                Err(_) => bail!("{} is not UTF-8 text", Self::VARIABLE),
            };
        };
        let shown = path.display();
        let text = fs::read_to_string(path).with_context(|| format!("--token_file {shown}"))?;
        let secret = Self::new(&text, true);
        ensure!(
            secret.is_some(),
            "--token_file {shown} is empty; fill it with: openssl rand -hex 32"
        );
        Ok(secret)
    }

    /// The given one, else the user's own.
    pub fn load(token_file: Option<&Path>) -> Result<Self> {
        Self::given(token_file)?.map_or_else(user_secret::load, Ok)
    }

    pub fn random() -> Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| anyhow!("cannot make a secret: {error}"))?;
        Ok(Self::new(&hex::encode(bytes), false).expect("it is not blank"))
    }

    /// Only a secret that the user gave can be the same on other machines.
    pub fn is_given(&self) -> bool {
        self.is_given
    }

    /// Only for handing to a child process, or to compare with what a caller of `serve` shows.
    pub fn reveal(&self) -> &str {
        &self.text
    }

    /// Gives the tokens of the job's pages, and nothing else.
    pub fn page_key(&self) -> String {
        hex::encode(&self.derive("page")[..16])
    }

    /// Admits callers of `serve`, and opens nothing else.
    pub fn serving_token(&self) -> String {
        hex::encode(&self.derive("serve")[..16])
    }

    pub(super) fn new(text: &str, is_given: bool) -> Option<Self> {
        let text = Some(text.trim()).filter(|text| !text.is_empty())?;
        let salt = hkdf::Salt::new(hkdf::HKDF_SHA256, SALT);
        // A long one must not go through PBKDF2, whose key would be its SHA-256: the public digest.
        let key = if text.len() < MIN_UNSTRETCHED_BYTES {
            let (mut stretched, algorithm) = ([0; 32], pbkdf2::PBKDF2_HMAC_SHA256);
            pbkdf2::derive(
                algorithm,
                STRETCH_ROUNDS,
                SALT,
                text.as_bytes(),
                &mut stretched,
            );
            salt.extract(&stretched)
        } else {
            salt.extract(text.as_bytes())
        };
        Some(Self {
            text: text.to_owned(),
            key,
            is_given,
        })
    }

    pub(super) fn tls_seed(&self) -> [u8; 32] {
        self.derive("tls")
    }

    pub(super) fn sign(&self, purpose: Purpose, metadata: &mut MetadataMap) {
        let proof = self.proof(purpose);
        let mut value: AsciiMetadataValue = proof.parse().expect("hex fits in a header");
        value.set_sensitive(true);
        metadata.insert(HEADER, value);
    }

    pub(super) fn accepts(&self, purpose: Purpose, metadata: &MetadataMap) -> bool {
        let (offered, proof) = (metadata.get(HEADER), self.proof(purpose));
        offered.is_some_and(|value| value.as_bytes().ct_eq(proof.as_bytes()).into())
    }

    /// Outside programs may send the digest in the clear, so it opens no link.
    fn proof(&self, purpose: Purpose) -> String {
        let proof = match purpose {
            Purpose::Status | Purpose::Pull => Sha256::digest(&self.text).into(),
            Purpose::Link => self.derive("link"),
        };
        format!("Bearer {}", hex::encode(proof))
    }

    fn derive(&self, label: &str) -> [u8; 32] {
        let (mut derived, info) = ([0; 32], [label.as_bytes()]);
        (self.key.expand(&info, hkdf::HKDF_SHA256))
            .and_then(|output| output.fill(&mut derived))
            .expect("SHA-256 gives 32 bytes");
        derived
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(hidden)")
    }
}
