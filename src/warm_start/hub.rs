//! Downloads a model's weights from the Hugging Face Hub, into the cache that its own clients use.
//!
//! Not `hf-hub`, which brings aws-lc or a second reqwest beside our rustls with ring.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::blocking::{Client, Response};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use sha2::{Digest, Sha256};
use tracing::{info, warn};

const FILE: &str = "model.safetensors";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_REDIRECTS: usize = 5;

pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    is_offline: bool,
    /// For each wait, not for the whole download.
    timeout: Duration,
}

/// The Hub's own "no", which asking again would not change.
#[derive(Debug)]
struct ClientError(StatusCode);

impl std::fmt::Display for ClientError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "the Hub answers {}; check the name and that the model has a {FILE}, and set HF_TOKEN if it is private or gated",
            self.0
        )
    }
}

impl std::error::Error for ClientError {}

impl Hub {
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| {
            variable(name)
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        };
        let user = text("HOME").map_or_else(std::env::temp_dir, PathBuf::from);
        let path = |name| {
            text(name).map(|path| {
                path.strip_prefix("~/")
                    .map_or_else(|| PathBuf::from(&path), |rest| user.join(rest))
            })
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let stored_token =
            || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let timeout = text("HF_HUB_DOWNLOAD_TIMEOUT").map(|seconds| {
            let parsed = seconds.parse::<u32>().ok().filter(|&seconds| seconds > 0);
            parsed.with_context(|| {
                format!("HF_HUB_DOWNLOAD_TIMEOUT is {seconds:?}; use a whole number of seconds")
            })
        });
        Ok(Self {
            endpoint: text("HF_ENDPOINT")
                .unwrap_or_else(|| "https://huggingface.co".into())
                .trim_end_matches('/')
                .into(),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: text("HF_TOKEN")
                .or_else(stored_token)
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty()),
            is_offline: text("HF_HUB_OFFLINE").is_some_and(|value| {
                ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str())
            }),
            timeout: timeout.transpose()?.map_or(DEFAULT_TIMEOUT, |seconds| {
                Duration::from_secs(seconds.into())
            }),
        })
    }

    /// The local file of `OWNER/MODEL` or `OWNER/MODEL@REVISION`, a name that the job has checked.
    pub fn weights(&self, name: &str) -> Result<PathBuf> {
        let (model, revision) = name.split_once('@').unwrap_or((name, "main"));
        let folder = self
            .cache
            .join(format!("models--{}", model.replace('/', "--")));
        let commit = fs::read_to_string(folder.join("refs").join(revision))
            .unwrap_or_else(|_| revision.into());
        let cached = Some(folder.join("snapshots").join(commit.trim()).join(FILE))
            .filter(|file| file.is_file());
        if self.is_offline || (cached.is_some() && commit == revision) {
            return cached.with_context(|| {
                format!(
                    "it is not in {}, and HF_HUB_OFFLINE forbids a download; unset that once",
                    self.cache.display()
                )
            });
        }
        let url = format!("{}/{model}/resolve/{revision}/{FILE}", self.endpoint);
        let url = Url::parse(&url)
            .with_context(|| format!("HF_ENDPOINT is {:?}; use a URL", self.endpoint))?;
        let mut attempt = 1;
        loop {
            match (self.fetch(&url, &folder, revision), &cached) {
                (Ok(file), _) => return Ok(file),
                (Err(error), Some(file)) => {
                    warn!("using the cached copy of {name}: {error:#}");
                    return Ok(file.clone());
                }
                (Err(error), _) if error.is::<ClientError>() => return Err(error),
                (Err(error), _) if attempt == ATTEMPTS => bail!(
                    "cannot download it from {} ({error:#}); check the network and HF_ENDPOINT, or name a .safetensors file",
                    self.endpoint
                ),
                _ => std::thread::sleep(RETRY_PAUSE * attempt),
            }
            attempt += 1;
        }
    }

    /// The library drops the token when a redirect leads to another host.
    fn send(&self, method: Method, url: &Url, redirects: Policy) -> Result<Response> {
        crate::storage::prepare_https();
        let mut client = Client::builder()
            .user_agent(concat!("gradwell/", env!("CARGO_PKG_VERSION")))
            .timeout(self.timeout)
            .redirect(redirects);
        // The library wants certificate authorities even for `http://`, and there may be none.
        if url.scheme() == "http" && Client::builder().build().is_err() {
            client = client.tls_certs_only([]);
        }
        let mut request = client.build()?.request(method, url.clone());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.send()?;
        let status = response.status();
        if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS {
            return Err(ClientError(status).into());
        }
        Ok(response.error_for_status()?)
    }

    fn fetch(&self, url: &Url, folder: &Path, revision: &str) -> Result<PathBuf> {
        // A renamed model redirects within the Hub. The redirect to the file's host is the answer.
        let origin = url.origin();
        let within_hub = Policy::custom(move |next| {
            let is_within = next.url().origin() == origin
                && next.url().path().ends_with(FILE)
                && next.previous().len() <= MAX_REDIRECTS;
            if is_within {
                next.follow()
            } else {
                next.stop()
            }
        });
        let head = self.send(Method::HEAD, url, within_hub)?;
        // These become file names.
        let hash = |name| {
            let value = head.headers().get(name)?.to_str().ok()?;
            let value = value.trim_start_matches("W/").trim_matches('"');
            let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
            (!value.is_empty() && value.bytes().all(is_safe)).then_some(value)
        };
        let etag = hash("x-linked-etag").or(hash("etag"));
        let (Some(commit), Some(etag)) = (hash("x-repo-commit"), etag) else {
            bail!("the answer names no commit or no checksum, so it is not the Hub's");
        };
        let blob = folder.join("blobs").join(etag);
        let snapshot = folder.join("snapshots").join(commit);
        let unwritable = || format!("cannot write to {}; set HF_HOME", self.cache.display());
        if !snapshot.join(FILE).is_file() {
            for part in [&folder.join("blobs"), &folder.join("refs"), &snapshot] {
                fs::create_dir_all(part).with_context(unwritable)?;
            }
            if !blob.is_file() {
                self.download(url, &blob, etag)?;
            }
            match symlink(Path::new("../../blobs").join(etag), snapshot.join(FILE)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                linked => linked
                    .or_else(|_| fs::rename(&blob, snapshot.join(FILE)))
                    .with_context(unwritable)?,
            }
        }
        let reference = folder.join("refs").join(revision);
        if revision != commit && fs::read_to_string(&reference).ok().as_deref() != Some(commit) {
            fs::write(reference, commit).with_context(unwritable)?;
        }
        Ok(snapshot.join(FILE))
    }

    fn download(&self, url: &Url, blob: &Path, etag: &str) -> Result<()> {
        let mut response = self.send(Method::GET, url, Policy::limited(MAX_REDIRECTS))?;
        let size = response
            .content_length()
            .map(|size| format!(" ({} MB)", size / 1_000_000));
        info!(
            "downloading {}{}",
            url.path().trim_start_matches('/'),
            size.unwrap_or_default()
        );
        let mut file = tempfile::Builder::new()
            .suffix(".incomplete")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(blob.with_file_name(""))?;
        let (mut digest, mut piece) = (Sha256::new(), vec![0; 1 << 16]);
        while let count @ 1.. = response.read(&mut piece)? {
            digest.update(&piece[..count]);
            file.write_all(&piece[..count])?;
        }
        // A large file's tag is its SHA-256.
        let digest = hex::encode(digest.finalize());
        ensure!(
            etag.len() != digest.len() || etag == digest,
            "the download does not match its checksum"
        );
        file.as_file().sync_all()?;
        file.persist(blob)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;
    use std::sync::mpsc;

    use super::*;

    /// Serves on loopback, and reports each request's head in lower case.
    fn mock(
        answer: impl Fn(&str) -> (String, &'static str) + Send + 'static,
    ) -> (String, mpsc::Receiver<String>) {
        let (listener, (seen, requests)) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty());
                let request = Vec::from_iter(lines).join("\n").to_lowercase();
                let (head, body) = answer(&request);
                drop(seen.send(request));
                drop(write!(
                    stream,
                    "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                    body.len()
                ));
            }
        });
        (url, requests)
    }

    #[test]
    fn a_model_is_downloaded_once_checked_and_found_offline() {
        let digest = hex::encode(Sha256::digest("weights"));
        let (files, downloads) = mock(|request| {
            (
                "200 OK".into(),
                if request.contains("/good") {
                    "weights"
                } else {
                    "damaged"
                },
            )
        });
        let found = format!(
            "302 Found\r\nx-repo-commit: c0ffee\r\nx-linked-etag: \"{digest}\"\r\nlocation: {files}"
        );
        let (endpoint, requests) = mock(move |request| match request.split('/').nth(2) {
            Some("old") => (
                format!("307 Moved\r\nlocation: /a/good/resolve/main/{FILE}"),
                "",
            ),
            Some(name @ ("good" | "bad")) => (format!("{found}/{name}"), ""),
            _ => ("401 Unauthorized".into(), ""),
        });
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "hf_x\n").unwrap();
        let get = |name, offline: &str| {
            let variable = |name: &str| match name {
                "HF_ENDPOINT" => Some(endpoint.clone()),
                "HF_HOME" => Some(home.path().display().to_string()),
                "HF_HUB_OFFLINE" => Some(offline.into()),
                _ => None,
            };
            Hub::new(variable)
                .unwrap()
                .weights(name)
                .map_err(|error| format!("{error:#}"))
        };
        assert!(get("a/old", "1").unwrap_err().contains("HF_HUB_OFFLINE"));
        let file = get("a/old", "0").unwrap();
        let folder = home.path().join("hub/models--a--old");
        assert_eq!(file, folder.join("snapshots/c0ffee").join(FILE));
        assert_eq!(
            fs::read_to_string(folder.join("blobs").join(&digest)).unwrap(),
            "weights"
        );
        assert_eq!(get("a/old", "").unwrap(), file);
        let downloads = Vec::from_iter(downloads.try_iter());
        assert!(downloads.len() == 1 && !downloads[0].contains("hf_x"));
        assert_eq!(
            requests
                .try_iter()
                .filter(|request| request.contains("authorization: bearer hf_x"))
                .count(),
            6
        );
        assert_eq!(
            [
                get("a/old", "true").unwrap(),
                get("a/old@c0ffee", "").unwrap()
            ],
            [&*file; 2]
        );
        assert_eq!(requests.try_iter().count(), 0);
        assert!(get("a/private", "").unwrap_err().contains("HF_TOKEN"));
        assert!(get("a/bad", "").unwrap_err().contains("checksum"));
    }
}
