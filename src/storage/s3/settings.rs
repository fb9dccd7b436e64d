//! From the environment to a client. No metadata service is asked unless the user wants it.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::{ClientConfigKey, StaticCredentialProvider};
use reqwest::Url;

use super::errors::to_io_error;

const INSTANCE_CREDENTIALS: &str = "GRADWELL_S3_INSTANCE_CREDENTIALS";
/// The most that any request gets, which lets a 64 MB part travel at half a megabyte a second.
const REQUEST_LIMIT: &str = "130s";
const DEFAULT_RETRY_SECS: u64 = 120;

fn invalid_input(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

pub fn whole_number(variable: &str, default: u64) -> io::Result<u64> {
    match std::env::var(variable) {
        Ok(text) if !text.trim().is_empty() => (text.trim().parse::<u32>().map(u64::from))
            .map_err(|_| invalid_input(format!("{variable} is {text:?}; use a whole number"))),
        _ => Ok(default),
    }
}

/// How long a server may stay away.
pub fn retry_limit() -> io::Result<Duration> {
    whole_number("GRADWELL_S3_RETRY_SECS", DEFAULT_RETRY_SECS).map(Duration::from_secs)
}

fn is_on(value: &str) -> bool {
    ["1", "true", "on", "yes", "y"].contains(&value.to_ascii_lowercase().as_str())
}

pub fn builder(
    bucket: &str,
    variables: impl Iterator<Item = (String, String)>,
) -> io::Result<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_config(Key::Client(ClientConfigKey::Timeout), REQUEST_LIMIT)
        .with_config(Key::DisableBulkDelete, "true");
    let mut may_ask_instance = false;
    for (name, value) in variables {
        let value = value.trim();
        may_ask_instance |= name == INSTANCE_CREDENTIALS && is_on(value);
        if name.starts_with("AWS_")
            && !value.is_empty()
            && let Ok(key) = name.to_ascii_lowercase().parse()
        {
            builder = builder.with_config(key, value);
        }
    }
    let get = |key| builder.get_config_value(&key);
    let endpoint = get(Key::S3Endpoint).or(get(Key::Endpoint));
    let is_url =
        |text: &str| Url::parse(text).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
    if let Some(endpoint) = [endpoint.clone(), get(Key::StsEndpoint)]
        .iter()
        .flatten()
        .find(|text| !is_url(text))
    {
        return Err(invalid_input(format!(
            "the endpoint {endpoint:?} is not a URL; write AWS_ENDPOINT_URL as https://HOST:PORT"
        )));
    }
    let has_keys = match (get(Key::AccessKeyId), get(Key::SecretAccessKey)) {
        (Some(_), Some(_)) => true,
        (None, None) => false,
        _ => {
            return Err(invalid_input(
                "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set; set both".into(),
            ));
        }
    };
    let has_identity = get(Key::WebIdentityTokenFile).is_some() && get(Key::RoleArn).is_some();
    let is_virtual_hosted = get(Key::VirtualHostedStyleRequest).is_some_and(|value| is_on(&value));
    if get(Key::SkipSignature).is_some_and(|value| is_on(&value)) {
        // With no provider of ours, the library would set up that of the metadata service.
        let anonymous = AwsCredential {
            key_id: String::new(),
            secret_key: String::new(),
            token: None,
        };
        builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(anonymous)));
    } else if !(has_keys || has_identity || may_ask_instance) {
        return Err(invalid_input(format!(
            "there are no credentials for S3; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
             AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN, or AWS_SKIP_SIGNATURE=true for a public \
             bucket, or {INSTANCE_CREDENTIALS}=1 to ask this machine's or container's metadata service"
        )));
    }
    if let Some(endpoint) = endpoint.as_ref().filter(|_| is_virtual_hosted) {
        builder = match bucket_host(endpoint, bucket) {
            Some(url) => builder.with_config(Key::S3Endpoint, url),
            None => builder.with_virtual_hosted_style_request(false),
        };
    }
    Ok(builder.with_allow_http(endpoint.is_some_and(|url| url.starts_with("http://"))))
}

/// The endpoint with the bucket at the start of its host name, where the library expects it. None
/// for an IP address, for which AWS's own clients put the bucket in the path as well.
fn bucket_host(endpoint: &str, bucket: &str) -> Option<String> {
    let mut url = Url::parse(endpoint).ok()?;
    let (host, start) = (url.domain()?.to_owned(), format!("{bucket}."));
    if !host.starts_with(&start) {
        url.set_host(Some(&(start + &host))).ok()?;
    }
    Some(url.as_str().trim_end_matches('/').into())
}

/// The library wants certificate authorities even for `http://`, and a machine may have none.
pub fn client(builder: &AmazonS3Builder) -> io::Result<AmazonS3> {
    builder.clone().build().or_else(|error| {
        let distrust = Key::Client(ClientConfigKey::NoSystemCertificates);
        let without = builder.clone().with_config(distrust, "true").build();
        let without = without.map_err(|error| to_io_error(&error))?;
        let allows_http = builder.get_config_value(&Key::Client(ClientConfigKey::AllowHttp));
        if allows_http.is_some_and(|value| is_on(&value)) {
            return Ok(without);
        }
        Err(invalid_input(format!(
            "https cannot be used ({}); install ca-certificates, or set SSL_CERT_FILE",
            to_io_error(&error)
        )))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only settings are made here, never a client.
    fn problem(variables: &[(&str, &str)]) -> Option<String> {
        let owned = variables
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        builder("b", owned).err().map(|error| error.to_string())
    }

    #[test]
    fn a_virtual_host_names_the_bucket_once() {
        for (endpoint, expected) in [
            ("https://s3.example/", Some("https://b.s3.example")),
            ("http://b.store:9000", Some("http://b.store:9000")),
            ("https://bb.example", Some("https://b.bb.example")),
            ("http://127.0.0.1:9000", None),
            ("http://[::1]:9000", None),
        ] {
            assert_eq!(bucket_host(endpoint, "b").as_deref(), expected);
        }
    }

    #[test]
    fn whatever_would_lead_to_a_metadata_service_is_refused() {
        let (id, secret) = (("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b"));
        let (token, role) = (("AWS_WEB_IDENTITY_TOKEN_FILE", "t"), ("AWS_ROLE_ARN", "r"));
        for lacking in [
            &[][..],
            &[token],
            &[role],
            &[(id.0, ""), (secret.0, " ")],
            &[("AWS_SKIP_SIGNATURE", "false")],
            &[("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/x")],
            &[(INSTANCE_CREDENTIALS, "0")],
        ] {
            assert!(problem(lacking).unwrap().contains(INSTANCE_CREDENTIALS));
        }
        for enough in [
            &[id, secret][..],
            &[token, role],
            &[("AWS_SKIP_SIGNATURE", "True")],
            &[(INSTANCE_CREDENTIALS, "1")],
        ] {
            assert_eq!(problem(enough), None);
        }
        assert!(problem(&[id]).unwrap().contains("set both"));
        assert!(
            problem(&[id, secret, ("AWS_ENDPOINT_URL", "minio:9000")])
                .unwrap()
                .contains("not a URL")
        );
    }
}
