//! `gradwell serve`: a model's predictions over HTTP.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;

use super::flags::{MAX_THREADS, PythonFlags};
use crate::cluster;
use crate::distributed::rpc::{Https, Secret};
use crate::job;
use crate::serve::{self, Access, Limits, Options, Source};

pub const EXAMPLES: &str = r#"Examples:
  gradwell serve --model_dir run --http localhost:8501
  curl localhost:8501/v1/models/model:predict -H @header -d '{"instances": [{"age": 39, "sex": "Male"}]}'

The file header holds one line, "Authorization: Bearer TOKEN". The token is the server's
GRADWELL_TOKEN, or without one, that in its log."#;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that the job is, was or will be trained in
    #[arg(long, value_name = "DIR")]
    model_dir: PathBuf,
    /// Where to listen. Beyond loopback it needs a secret and a certificate, or --insecure
    #[arg(long, value_name = "HOST:PORT", default_value = "localhost:8501")]
    http: String,
    /// The NAME in /v1/models/NAME:predict
    #[arg(long, alias = "name", value_name = "NAME", default_value = "model")]
    model_name: String,
    /// Requests that are computed at once [default: the cores, or the CPU limit]
    #[arg(long, value_name = "N", value_parser = from_one_to(MAX_THREADS))]
    threads: Option<usize>,
    /// Connections at once, each with one request at a time
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = from_one_to(100_000))]
    max_connections: usize,
    /// The largest body of a request, in MiB
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = from_one_to(512))]
    max_request_mb: usize,
    #[command(flatten)]
    security: SecurityFlags,
    #[command(flatten)]
    python: PythonFlags,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Security flags")]
struct SecurityFlags {
    /// A file holding the token that callers show, in place of GRADWELL_TOKEN [default: your own, for loopback only]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Listen beyond loopback in the clear, and unless a token is given, let anyone in
    #[arg(long)]
    insecure: bool,
    /// Speak HTTPS, with this certificate chain in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Refuse callers that show no certificate from --tls_ca
    #[arg(long, requires = "tls_ca")]
    tls_mutual: bool,
    /// The authorities that --tls_mutual trusts, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
    /// Only so that a job's TLS flags can be given as they are; a server calls nobody
    #[arg(long, hide = true)]
    tls_name: Option<String>,
}

fn from_one_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

impl SecurityFlags {
    fn access(&self) -> Result<Access> {
        let callers = self.tls_ca.as_deref().filter(|_| self.tls_mutual);
        let files = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        let https = files.map(|(cert, key)| Https::load(cert, key, callers));
        let secret = match Secret::given(self.token_file.as_deref())? {
            None if !self.insecure => Some(Secret::load(None)?),
            given => given,
        };
        Ok(Access::new(secret, https.transpose()?, self.insecure))
    }
}

pub fn run(args: Args) -> Result<()> {
    let name = args.model_name;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    ensure!(
        name.chars().all(is_plain) && !name.trim_matches('.').is_empty(),
        "--model_name {name:?} cannot be part of a URL; use letters, digits, -, _ and ."
    );
    // The job may come much later, and with it the first use of this file.
    if let Some(config) = &args.python.config {
        job::load(config, &[])?;
    }
    serve::run(Options {
        source: Source {
            model_dir: args.model_dir,
            config: args.python.config,
            interpreter: args.python.python,
        },
        address: args.http,
        name,
        access: args.security.access()?,
        limits: Limits {
            threads: args.threads.unwrap_or_else(cluster::cores),
            connections: args.max_connections,
            request_bytes: args.max_request_mb << 20,
        },
    })
}
