//! TLS without certificates. Every holder of the secret derives the same Ed25519 key, shows it as a
//! raw public key (RFC 7250), and accepts no other from its peer.

use std::sync::Arc;

use tokio_rustls::rustls::client::AlwaysResolvesClientRawPublicKeys;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::ring::sign::any_eddsa_type;
use tokio_rustls::rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::AlwaysResolvesServerRawPublicKeys;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme,
};

use super::{Secret, tls};

/// What stands before the 32 bytes of an Ed25519 private key in PKCS #8 (RFC 8410, section 10.3).
const PKCS8_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

pub(super) fn configs(secret: &Secret) -> (ClientConfig, ServerConfig) {
    let key = key(secret);
    configs_showing(key.clone(), key.cert[0].clone())
}

fn key(secret: &Secret) -> Arc<CertifiedKey> {
    let pkcs8 = [&PKCS8_PREFIX[..], &secret.tls_seed()].concat();
    let private = any_eddsa_type(&pkcs8.into()).expect("any 32 bytes are a key");
    let public = private.public_key().expect("it has one").to_vec();
    Arc::new(CertifiedKey::new(vec![public.into()], private))
}

fn configs_showing(
    own: Arc<CertifiedKey>,
    expected: CertificateDer<'static>,
) -> (ClientConfig, ServerConfig) {
    let (caller, listener) = tls::builders();
    let algorithms = caller.crypto_provider().signature_verification_algorithms;
    let verifier = Arc::new(OnlyKey {
        expected,
        algorithms,
    });
    let mut caller = (caller.dangerous())
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
            own.clone(),
        )));
    caller.enable_sni = false;
    let mut listener = listener
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
    // Every connection proves the key anew.
    listener.send_tls13_tickets = 0;
    (caller, listener)
}

#[derive(Debug)]
struct OnlyKey {
    expected: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl OnlyKey {
    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        match *shown == self.expected {
            true => Ok(()),
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }
}

/// The methods that the two sides' verifiers have in common.
macro_rules! signatures_by_raw_key {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = key.as_ref().into();
            verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for OnlyKey {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }

    signatures_by_raw_key!();
}

impl ClientCertVerifier for OnlyKey {
    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    signatures_by_raw_key!();
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    /// Whether the listener, which finishes last, has a session.
    async fn meet(caller: ClientConfig, listener: ServerConfig) -> bool {
        let (near, far) = tokio::io::duplex(1 << 16);
        let name = "gradwell".try_into().unwrap();
        let calling = TlsConnector::from(Arc::new(caller)).connect(name, near);
        let answering = TlsAcceptor::from(Arc::new(listener)).accept(far);
        tokio::join!(calling, answering).1.is_ok()
    }

    #[tokio::test]
    async fn each_side_must_prove_the_private_key() {
        let secret = Secret::random().unwrap();
        let (ours, other) = (key(&secret), key(&Secret::random().unwrap()));
        // The public key is no secret: a listener shows it to every caller.
        let public_only = Arc::new(CertifiedKey::new(ours.cert.clone(), other.key.clone()));
        for (shown, is_accepted) in [(ours.clone(), true), (other, false), (public_only, false)] {
            let (caller, listener) = configs(&secret);
            let (their_caller, their_listener) = configs_showing(shown, ours.cert[0].clone());
            assert_eq!(meet(their_caller, listener).await, is_accepted);
            assert_eq!(meet(caller, their_listener).await, is_accepted);
        }
    }
}
