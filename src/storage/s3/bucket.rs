//! Blocking calls to a bucket, from any thread, repeated while the server is away.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::AmazonS3;
use object_store::client::HttpError;
use object_store::path::Path as Key;
use object_store::{
    BackoffConfig, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tracing::warn;

use super::settings;

/// The library repeats what may pass for this long. Then we say whom we wait for, and go on.
const ROUND: Duration = Duration::from_secs(2);
const MAX_PAUSE: Duration = Duration::from_millis(500);
const WARNING_PAUSE: Duration = Duration::from_secs(15);

pub struct Bucket {
    name: String,
    store: Arc<AmazonS3>,
    patience: Duration,
    warned: Mutex<Option<Instant>>,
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
        if name.is_empty()
            || !name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        {
            let message = format!("{name:?} is not the name of a bucket; write s3://BUCKET/FOLDER");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        crate::storage::prepare_https();
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let retry = RetryConfig {
            backoff: BackoffConfig {
                max_backoff: MAX_PAUSE,
                ..BackoffConfig::default()
            },
            max_retries: usize::MAX,
            retry_timeout: ROUND,
        };
        let store = settings::builder(variables)?
            .with_bucket_name(name)
            .with_retry(retry)
            .build();
        let bucket = Arc::new(Self {
            name: name.into(),
            store: Arc::new(store.map_err(|error| explain(&error))?),
            patience: settings::patience()?,
            warned: Mutex::default(),
        });
        buckets.insert(name.into(), bucket.clone());
        Ok(bucket)
    }

    fn call<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        key: &str,
        request: impl Fn(Arc<AmazonS3>, Key) -> F,
    ) -> io::Result<T> {
        let key =
            Key::parse(key).map_err(|error| io::Error::new(ErrorKind::InvalidInput, error))?;
        let began = Instant::now();
        loop {
            let (sent, request) = (Instant::now(), request(self.store.clone(), key.clone()));
            let (answer, answered) = mpsc::channel();
            runtime()?.spawn(async move { drop(answer.send(request.await)) });
            let error = match answered.recv() {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => error,
                Err(_) => {
                    return Err(io::Error::other(
                        "the request could not be made; check the AWS_* variables",
                    ));
                }
            };
            // Every request of ours can be repeated, also one that was cut off.
            let is_cut_off = std::iter::successors(error.source(), |&cause| cause.source())
                .any(|cause| cause.is::<HttpError>());
            if !(matches!(error, Error::Generic { .. }) && (is_cut_off || sent.elapsed() >= ROUND))
            {
                return Err(explain(&error));
            }
            let (name, seconds, cause) = (&self.name, self.patience.as_secs(), explain(&error));
            if began.elapsed() >= self.patience {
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
        self.call(folder, |store, key| store.list(Some(&key)).try_collect())
    }

    pub fn head(&self, key: &str) -> io::Result<ObjectMeta> {
        if key.is_empty() {
            return Err(ErrorKind::NotFound.into());
        }
        self.call(key, |store, key| async move { store.head(&key).await })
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
        self.call(key, |store, key| {
            let options = options.clone();
            async move { store.get_opts(&key, options).await?.bytes().await }
        })
    }

    pub fn put(&self, key: &str, bytes: &[u8], mode: PutMode) -> io::Result<()> {
        let bytes = Bytes::copy_from_slice(bytes);
        self.call(key, |store, key| {
            let (bytes, mode) = (bytes.clone(), mode.clone());
            async move {
                store
                    .put_opts(&key, bytes.into(), mode.into())
                    .await
                    .map(drop)
            }
        })
    }

    pub fn delete(&self, key: &str) -> io::Result<()> {
        self.call(key, |store, key| async move { store.delete(&key).await })
    }
}

fn explain(error: &Error) -> io::Error {
    let text = error.to_string();
    let element = |name| text.split_once(&format!("<{name}>"))?.1.split('<').next();
    let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let cause = match (element("Code"), root) {
        (Some(code), _) => format!("{code}: {}", element("Message").unwrap_or_default()),
        (None, Some(root)) => root.to_string(),
        (None, None) => text.clone(),
    };
    let (kind, message) = match error {
        _ if element("Code") == Some("NoSuchBucket") => (
            ErrorKind::InvalidInput,
            "the bucket does not exist; create it, or check its name".into(),
        ),
        Error::NotFound { .. } => (ErrorKind::NotFound, "there is no such object".into()),
        Error::AlreadyExists { .. } => (ErrorKind::AlreadyExists, cause),
        Error::Precondition { .. } => (
            ErrorKind::InvalidData,
            "the object was replaced while it was being read".into(),
        ),
        Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => (
            ErrorKind::Other,
            format!(
                "S3 refused ({cause}); check the credentials, their permissions and AWS_REGION"
            ),
        ),
        _ => (ErrorKind::Other, cause),
    };
    io::Error::new(kind, message)
}
