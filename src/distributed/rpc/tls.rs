//! TLS: the flags for certificates, and the handshake on either side.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{
    AlertDescription, CertificateError, CipherSuite, ClientConfig, ConfigBuilder, Error,
    RootCertStore, ServerConfig, WantsVerifier, version,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::{Secret, shared_key};
use crate::cluster::split_address;

/// rustls alone would make a system call for each record of 16 KB.
const BUFFER_BYTES: usize = 256 << 10;
/// The first byte of every TLS connection, and of no plain HTTP/2 one.
const HANDSHAKE_RECORD: u8 = 22;

pub(super) type Encrypted = TlsStream<BufReader<TcpStream>>;

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "TLS flags (the same for every process)")]
pub struct TlsArgs {
    /// Use certificates in place of the key that the secret gives, and trust the authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// This process's certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["tls_ca", "tls_key"])]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// The name that peers' certificates must bear [default: the host of each peer's address]
    #[arg(long, value_name = "NAME", requires = "tls_ca")]
    pub tls_name: Option<String>,
    /// Refuse callers that show no certificate from --tls_ca
    #[arg(long, requires = "tls_cert")]
    pub tls_mutual: bool,
}

#[derive(Clone)]
pub struct Tls {
    connector: TlsConnector,
    /// `None` without a certificate, which is enough for a process that only calls.
    acceptor: Option<TlsAcceptor>,
    name: Option<ServerName<'static>>,
    has_authority: bool,
}

impl Tls {
    pub(super) fn from_secret(secret: &Secret) -> Self {
        let (caller, listener) = shared_key::configs(secret);
        // A raw key bears no name, but rustls asks for one.
        let name = Some(server_name("gradwell").expect("it is a valid name"));
        Self::new(caller, Some(listener), name, false)
    }

    pub fn load(args: &TlsArgs) -> Result<Option<Self>> {
        let Some(ca) = &args.tls_ca else {
            return Ok(None);
        };
        let roots = authorities(ca)?;
        let caller = builders().0.with_root_certificates(roots.clone());

        let (caller, listener) = match args.tls_cert.as_ref().zip(args.tls_key.as_ref()) {
            None => (caller.with_no_client_auth(), None),
            Some((cert_file, key_file)) => {
                let own = own_certificate(cert_file, key_file)?;
                let listener = listener(own.clone(), args.tls_mutual.then_some(roots))?;
                (caller.with_client_cert_resolver(own), Some(listener))
            }
        };
        let name = args.tls_name.as_deref().map(server_name).transpose()?;
        Ok(Some(Self::new(caller, listener, name, true)))
    }

    fn new(
        mut caller: ClientConfig,
        listener: Option<ServerConfig>,
        name: Option<ServerName<'static>>,
        has_authority: bool,
    ) -> Self {
        caller.alpn_protocols = vec![b"h2".to_vec()];
        let acceptor = listener.map(|mut listener| {
            listener.alpn_protocols = caller.alpn_protocols.clone();
            Arc::new(listener).into()
        });
        Self {
            connector: Arc::new(caller).into(),
            acceptor,
            name,
            has_authority,
        }
    }

    /// Whether it rests on `--tls_ca`, and not on the secret.
    pub(super) fn has_authority(&self) -> bool {
        self.has_authority
    }

    pub fn can_listen(&self) -> Result<()> {
        ensure!(
            self.acceptor.is_some(),
            "this process listens, so with --tls_ca it also needs --tls_cert and --tls_key"
        );
        Ok(())
    }

    pub(super) async fn connect(&self, stream: TcpStream, address: &str) -> Result<Encrypted> {
        let name = match &self.name {
            Some(name) => name.clone(),
            None => server_name(split_address(address)?.0)?,
        };
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        let mut stream = self.connector.connect(name, stream).await?;
        stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES));
        Ok(stream.into())
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> Result<Encrypted> {
        let acceptor = self.acceptor.as_ref().context("no certificate")?;
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        match acceptor.accept(stream).into_fallible().await {
            Ok(mut stream) => {
                stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES));
                Ok(stream.into())
            }
            Err((error, mut stream)) => {
                // Closing with bytes unread would reset the connection, and lose our alert.
                let _ = tokio::io::copy_buf(&mut stream, &mut tokio::io::sink()).await;
                Err(error.into())
            }
        }
    }
}

/// The listening side of HTTP/1.1 over TLS.
pub struct Https(TlsAcceptor);

impl Https {
    /// With an authority for `callers`, each must show a certificate from it.
    pub fn load(cert_file: &Path, key_file: &Path, callers: Option<&Path>) -> Result<Self> {
        let callers = callers.map(authorities).transpose()?;
        let mut config = listener(own_certificate(cert_file, key_file)?, callers)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn is_wanted_on(&self, stream: &TcpStream) -> bool {
        is_wanted_by_caller(stream).await
    }

    pub async fn accept(&self, stream: TcpStream) -> std::io::Result<TlsStream<TcpStream>> {
        Ok(self.0.accept(stream).await?.into())
    }
}

fn authorities(ca: &Path) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for authority in certificates("--tls_ca", ca)? {
        (roots.add(authority)).with_context(|| format!("--tls_ca {}", ca.display()))?;
    }
    Ok(roots.into())
}

fn own_certificate(cert_file: &Path, key_file: &Path) -> Result<Arc<SingleCertAndKey>> {
    let (chain, key) = (
        certificates("--tls_cert", cert_file)?,
        private_key(key_file)?,
    );
    let (cert_file, key_file) = (cert_file.display(), key_file.display());
    let pair = CertifiedKey::from_der(chain, key, builders().1.crypto_provider())
        .with_context(|| format!("--tls_key {key_file} does not fit --tls_cert {cert_file}"))?;
    Ok(Arc::new(pair.into()))
}

fn listener(
    own: Arc<SingleCertAndKey>,
    callers: Option<Arc<RootCertStore>>,
) -> Result<ServerConfig> {
    let builder = builders().1;
    let provider = builder.crypto_provider().clone();
    let callers = match callers {
        Some(roots) => WebPkiClientVerifier::builder_with_provider(roots, provider).build()?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    Ok(builder
        .with_client_cert_verifier(callers)
        .with_cert_resolver(own))
}

pub(super) fn builders() -> (
    ConfigBuilder<ClientConfig, WantsVerifier>,
    ConfigBuilder<ServerConfig, WantsVerifier>,
) {
    // For its lack of post-quantum key exchange, which docs/security.md states.
    #[allow(deprecated)]
    let mut provider = ring::default_provider();
    // The fastest suite first.
    (provider.cipher_suites).sort_by_key(|s| s.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    let (provider, versions) = (Arc::new(provider), [&version::TLS13]);
    let caller = ClientConfig::builder_with_provider(provider.clone());
    let listener = ServerConfig::builder_with_provider(provider);
    (
        (caller.with_protocol_versions(&versions)).expect("ring has TLS 1.3"),
        (listener.with_protocol_versions(&versions)).expect("ring has TLS 1.3"),
    )
}

/// Waits for the caller's first byte, and leaves it unread.
pub(super) async fn is_wanted_by_caller(stream: &TcpStream) -> bool {
    let mut first = [0];
    stream.peek(&mut first).await.is_ok() && first == [HANDSHAKE_RECORD]
}

/// The TLS error under a failed read or handshake.
pub(super) fn cause(error: &std::io::Error) -> Option<Error> {
    error.get_ref()?.downcast_ref().cloned()
}

/// Whether the peer's key comes from another secret than ours.
pub(super) fn is_another_key(error: &Error) -> bool {
    // The second is how a caller says the first.
    matches!(
        error,
        Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure)
            | Error::AlertReceived(AlertDescription::AccessDenied)
    )
}

/// What to change, if this error shows that calling again cannot help.
pub(super) fn mismatch(error: &Error, has_authority: bool) -> Option<String> {
    use AlertDescription::{CertificateRequired, HandshakeFailure};
    Some(match error {
        Error::AlertReceived(HandshakeFailure) => {
            let has = if has_authority { "has no" } else { "uses" };
            format!("it {has} TLS certificates; give every process the same TLS flags")
        }
        // Another program may hold the address for a while, as after a pod has moved.
        _ if !has_authority => return None,
        Error::InvalidCertificate(why) => format!(
            "its TLS certificate is not accepted here ({why}); check --tls_ca and --tls_name"
        ),
        Error::AlertReceived(CertificateRequired) => {
            "it wants a TLS certificate; add --tls_cert and --tls_key".to_owned()
        }
        Error::AlertReceived(alert) => format!(
            "it does not accept our TLS certificate or settings ({alert:?}); use a certificate \
             for servers and clients from the authority in its --tls_ca"
        ),
        Error::InvalidMessage(_) => {
            "it does not speak TLS; give every process the same TLS flags".to_owned()
        }
        _ => return None,
    })
}

fn certificates(flag: &str, file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let shown = file.display();
    let found: Vec<_> = CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .map_err(|error| anyhow!("{flag} {shown}: {error}"))?;
    ensure!(
        !found.is_empty(),
        "{flag} {shown} holds no PEM certificate; scripts/make-certs makes one"
    );
    Ok(found)
}

fn private_key(file: &Path) -> Result<PrivateKeyDer<'static>> {
    let shown = file.display();
    let text = std::fs::read(file).with_context(|| format!("--tls_key {shown}"))?;
    // The parser's own message may quote the file.
    PrivateKeyDer::from_pem_slice(&text)
        .map_err(|_| anyhow!("--tls_key {shown} holds no PEM private key without a passphrase"))
}

fn server_name(name: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(name.to_owned())
        .map_err(|_| anyhow!("no certificate can bear the name {name:?}; set --tls_name"))
}
