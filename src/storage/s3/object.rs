//! One version of an object, read in ranges through the cache.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::bucket::Bucket;
use super::cache::Cache;
use crate::storage::paths;

/// Readers open a file for each task, and need not ask the server each time.
const METADATA_TTL: Duration = Duration::from_secs(10);
const MAX_CACHED: usize = 10_000;
const MAX_REQUEST_BYTES: u64 = 32 << 20;

pub struct Object {
    bucket: Arc<Bucket>,
    key: String,
    url: String,
    etag: Option<String>,
    opened: Instant,
    pub size: u64,
}

impl Object {
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        static RECENT: Mutex<BTreeMap<String, Arc<Object>>> = Mutex::new(BTreeMap::new());
        let url = path.to_string_lossy().into_owned();
        if let Some(object) = RECENT
            .lock()
            .get(&url)
            .filter(|object| object.opened.elapsed() < METADATA_TTL)
        {
            return Ok(object.clone());
        }
        let (bucket, key) = paths::split(path);
        let bucket = Bucket::named(&bucket)?;
        let found = bucket.head(&key)?;
        let object = Arc::new(Self {
            bucket,
            key,
            url: url.clone(),
            etag: found.e_tag,
            opened: Instant::now(),
            size: found.size,
        });
        let mut recent = RECENT.lock();
        if recent.len() >= MAX_CACHED {
            recent.clear();
        }
        recent.insert(url, object.clone());
        Ok(object)
    }

    pub fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let starts = range.clone().step_by(MAX_REQUEST_BYTES as usize);
        let mut pieces =
            starts.map(|start| self.piece(start..range.end.min(start + MAX_REQUEST_BYTES)));
        let first = pieces.next().unwrap_or(Ok(Bytes::new()))?;
        pieces.try_fold(first, |whole, piece| {
            let mut whole = Vec::from(whole);
            whole.extend_from_slice(&piece?);
            Ok(whole.into())
        })
    }

    fn piece(&self, range: Range<u64>) -> io::Result<Bytes> {
        let fetch = || {
            self.bucket
                .get(&self.key, Some(range.clone()), self.etag.as_deref())
        };
        match (Cache::shared(), &self.etag) {
            (Some(cache), Some(etag)) => cache.get(
                &format!("{}\n{etag}\n{range:?}", self.url),
                range.end - range.start,
                fetch,
            ),
            _ => fetch(),
        }
    }
}
