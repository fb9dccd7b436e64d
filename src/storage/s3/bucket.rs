//! Blocking calls to a bucket, from any thread, repeated while the server is away.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path as Key;
use object_store::{
    BackoffConfig, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tracing::warn;

use super::errors::{is_transient, to_io_error};
use super::listing::FilteringConnector;
use super::settings;

/// The library repeats what may pass for this long. Then we say whom we wait for, and go on.
const ROUND: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_millis(500);
const WARNING_PAUSE: Duration = Duration::from_secs(15);
/// A request has stalled once it takes this long, and a second more for each MB. Each stall
/// doubles the next attempt's time, in case the network is just slow.
const STALL_LIMIT: Duration = Duration::from_secs(5);
const MAX_DOUBLINGS: u32 = 5;

static OUTAGES: AtomicU64 = AtomicU64::new(0);

/// How many of this process's calls have failed because a server stayed away. Decoders and parsers
/// wrap such an error in their own, so the error alone does not tell.
pub fn outages() -> u64 {
    OUTAGES.load(Ordering::Relaxed)
}

pub struct Bucket {
    name: String,
    builder: AmazonS3Builder,
    store: Mutex<AmazonS3>,
    retry_limit: Duration,
    warned: Mutex<Option<Instant>>,
}

struct Attempt {
    store: AmazonS3,
    key: Key,
    stalls: u32,
}

enum Failure {
    Stalled(Duration),
    Error(Error),
}

impl Attempt {
    /// Waits for a request that moves this many bytes.
    async fn within_limit<T>(
        &self,
        bytes: u64,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Failure> {
        let first = STALL_LIMIT + Duration::from_secs(bytes / 1_000_000);
        let limit = first * (1 << self.stalls.min(MAX_DOUBLINGS));
        let answer = tokio::time::timeout(limit, request).await;
        (answer.map_err(|_| Failure::Stalled(limit))?).map_err(Failure::Error)
    }
}

fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
    let start = || {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("s3")
            .enable_all()
            .build()
    };
    let runtime = RUNTIME.get_or_init(start).as_ref();
    runtime.map_err(|error| io::Error::other(format!("cannot start a thread: {error}")))
}

impl Bucket {
    /// One for each name, so that connections and credentials are kept.
    pub fn named(name: &str) -> io::Result<Arc<Self>> {
        static BUCKETS: Mutex<BTreeMap<String, Arc<Bucket>>> = Mutex::new(BTreeMap::new());
        let mut buckets = BUCKETS.lock();
        if let Some(bucket) = buckets.get(name) {
            return Ok(bucket.clone());
        }
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_allowed) {
            let message = format!("{name:?} is not the name of a bucket; write s3://BUCKET/FOLDER");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        crate::storage::prepare_https();
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let retry_limit = settings::retry_limit()?;
        let retry = RetryConfig {
            backoff: BackoffConfig {
                max_backoff: MAX_PAUSE,
                ..BackoffConfig::default()
            },
            max_retries: usize::MAX,
            retry_timeout: ROUND.min(retry_limit),
        };
        let builder = settings::builder(name, variables)?
            .with_http_connector(FilteringConnector)
            .with_retry(retry);
        let bucket = Arc::new(Self {
            name: name.into(),
            store: Mutex::new(settings::client(&builder)?),
            builder,
            retry_limit,
            warned: Mutex::default(),
        });
        buckets.insert(name.into(), bucket.clone());
        Ok(bucket)
    }

    fn call<T: Send + 'static, F: Future<Output = Result<T, Failure>> + Send + 'static>(
        &self,
        key: &str,
        request: impl Fn(Attempt) -> F,
    ) -> io::Result<T> {
        let key =
            Key::parse(key).map_err(|error| io::Error::new(ErrorKind::InvalidInput, error))?;
        let (mut first_failure, mut stalls) = (None, 0);
        loop {
            let (store, key) = (self.store.lock().clone(), key.clone());
            let request = request(Attempt { store, key, stalls });
            let (answer, answered) = mpsc::channel();
            runtime()?.spawn(async move { drop(answer.send(request.await)) });
            let cause = match answered.recv() {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(Failure::Stalled(limit))) => {
                    // A new client, since the old one's idle connections may be dead too.
                    let store = settings::client(&self.builder)?;
                    *self.store.lock() = store;
                    stalls += 1;
                    format!("a request took over {} s", limit.as_secs())
                }
                Ok(Err(Failure::Error(error))) if is_transient(&error) => {
                    to_io_error(&error).to_string()
                }
                Ok(Err(Failure::Error(error))) => return Err(to_io_error(&error)),
                Err(_) => {
                    return Err(io::Error::other(
                        "the request could not be made; check the AWS_* variables",
                    ));
                }
            };
            let (name, seconds) = (&self.name, self.retry_limit.as_secs());
            // Counted from the first failure, so that no single request uses it up.
            if first_failure.get_or_insert_with(Instant::now).elapsed() >= self.retry_limit {
                OUTAGES.fetch_add(1, Ordering::Relaxed);
                let message = format!(
                    "the server of s3://{name} stayed away for {seconds} s ({cause}); check AWS_ENDPOINT_URL, or raise GRADWELL_S3_RETRY_SECS"
                );
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
            let mut warned = self.warned.lock();
            if warned.is_none_or(|at| at.elapsed() >= WARNING_PAUSE) {
                *warned = Some(Instant::now());
                warn!("waiting up to {seconds} s for the server of s3://{name}: {cause}");
            }
            drop(warned);
            std::thread::sleep(MAX_PAUSE);
        }
    }

    /// Every object in this folder, at any depth.
    pub fn list(&self, folder: &str) -> io::Result<Vec<ObjectMeta>> {
        self.call(folder, |attempt| async move {
            let (mut objects, mut found) = (attempt.store.list(Some(&attempt.key)), Vec::new());
            while let Some(object) = attempt.within_limit(0, objects.try_next()).await? {
                found.push(object);
            }
            Ok(found)
        })
    }

    pub fn head(&self, key: &str) -> io::Result<ObjectMeta> {
        if key.is_empty() {
            return Err(ErrorKind::NotFound.into());
        }
        self.call(key, |attempt| async move {
            let request = attempt.store.head(&attempt.key);
            attempt.within_limit(0, request).await
        })
    }

    /// Fails if `etag` is given and the object has another.
    pub fn get(
        &self,
        key: &str,
        range: Option<Range<u64>>,
        etag: Option<&str>,
    ) -> io::Result<Bytes> {
        let options = GetOptions {
            range: range.map(Into::into),
            if_match: etag.map(Into::into),
            ..GetOptions::default()
        };
        self.call(key, |attempt| {
            let options = options.clone();
            async move {
                let request = attempt.store.get_opts(&attempt.key, options);
                let answer = attempt.within_limit(0, request).await?;
                let length = answer.range.end - answer.range.start;
                attempt.within_limit(length, answer.bytes()).await
            }
        })
    }

    pub fn put(&self, key: &str, bytes: &[u8], mode: PutMode) -> io::Result<()> {
        let (length, bytes) = (bytes.len() as u64, Bytes::copy_from_slice(bytes));
        self.call(key, |attempt| {
            let (payload, options) = (bytes.clone().into(), mode.clone().into());
            async move {
                let request = attempt.store.put_opts(&attempt.key, payload, options);
                attempt.within_limit(length, request).await.map(drop)
            }
        })
    }

    pub fn delete(&self, key: &str) -> io::Result<()> {
        self.call(key, |attempt| async move {
            let request = attempt.store.delete(&attempt.key);
            attempt.within_limit(0, request).await
        })
    }
}
