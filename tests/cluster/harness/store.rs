//! A small S3 server on loopback, whose faults the test chooses request by request.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use reqwest::Url;
use xxhash_rust::xxh3::xxh3_64;

/// Used as a proxy, the server also answers for the buckets that are hosts in this domain.
pub const DOMAIN: &str = "store.test";

#[derive(Clone)]
pub struct Request {
    /// Connections are numbered as they are opened.
    pub connection: usize,
    pub method: String,
    /// `BUCKET/KEY`.
    pub path: String,
    prefix: Option<String>,
    headers: BTreeMap<String, String>,
    body: Vec<u8>,
}

pub enum Fault {
    /// With this status and S3's code for it.
    Refuse(u16, &'static str),
    /// No answer, on a connection that stays open.
    Stall,
    /// The same, one byte before the answer's end.
    StallInBody,
}

type Objects = Mutex<BTreeMap<String, Vec<u8>>>;
type Faults = dyn FnMut(&Request) -> Option<Fault> + Send;

#[derive(Clone)]
pub struct Store {
    pub url: String,
    pub objects: Arc<Objects>,
    faults: Arc<Mutex<Box<Faults>>>,
}

impl Store {
    pub fn start() -> Self {
        Self::holding(Arc::default())
    }

    /// Another server, with faults of its own.
    pub fn with_same_objects(&self) -> Self {
        Self::holding(self.objects.clone())
    }

    fn holding(objects: Arc<Objects>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let store = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            objects,
            faults: Arc::new(Mutex::new(Box::new(|_| None))),
        };
        let server = store.clone();
        thread::spawn(move || {
            for (connection, stream) in listener.incoming().flatten().enumerate() {
                let server = server.clone();
                thread::spawn(move || server.serve(connection, &stream));
            }
        });
        store
    }

    pub fn inject(&self, faults: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        *self.faults.lock() = Box::new(faults);
    }

    pub fn put(&self, path: &str, content: impl Into<Vec<u8>>) {
        self.objects.lock().insert(path.into(), content.into());
    }

    /// Points a command at this server, with made-up keys and no cache.
    pub fn client(&self, mut command: Command) -> Command {
        command.envs([
            ("AWS_ENDPOINT_URL", self.url.as_str()),
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
            ("GRADWELL_S3_CACHE_MB", "0"),
        ]);
        command
    }

    fn serve(&self, connection: usize, mut stream: &TcpStream) -> Option<()> {
        let mut reader = BufReader::new(stream);
        loop {
            let request = read_request(connection, &mut reader)?;
            let fault = self.faults.lock()(&request);
            let answer = match fault {
                None => self.answer(&request),
                Some(Fault::Refuse(status, code)) => refusal(&request, status, code),
                Some(Fault::Stall) => Vec::new(),
                Some(Fault::StallInBody) => self.answer(&request).split_last()?.1.to_vec(),
            };
            stream.write_all(&answer).ok()?;
        }
    }

    fn answer(&self, request: &Request) -> Vec<u8> {
        let (mut objects, path) = (self.objects.lock(), &request.path);
        if let Some(prefix) = &request.prefix {
            let bucket = format!("{}/", path.trim_end_matches('/'));
            let listed = objects.iter().filter_map(|(path, content)| {
                let (key, size) = (path.strip_prefix(&bucket)?, content.len());
                let time = "<LastModified>2020-01-01T00:00:00Z</LastModified>";
                let object =
                    format!("<Contents><Key>{key}</Key><Size>{size}</Size>{time}</Contents>");
                key.starts_with(prefix).then_some(object)
            });
            let page = format!(
                "<ListBucketResult>{}</ListBucketResult>",
                String::from_iter(listed)
            );
            return response(request, 200, "", page.as_bytes());
        }
        let etag = |content: &[u8]| format!("etag: \"{}\"\r\n", xxh3_64(content));
        match (request.method.as_str(), objects.get(path)) {
            ("PUT", Some(_)) if request.headers.contains_key("if-none-match") => {
                refusal(request, 412, "PreconditionFailed")
            }
            ("PUT", _) => {
                objects.insert(path.clone(), request.body.clone());
                response(request, 200, &etag(&request.body), b"")
            }
            ("DELETE", _) => {
                objects.remove(path);
                response(request, 204, "", b"")
            }
            (_, None) => refusal(request, 404, "NoSuchKey"),
            (_, Some(content)) => {
                let headers = etag(content) + "last-modified: Wed, 01 Jan 2020 00:00:00 GMT\r\n";
                let Some(range) = request.headers.get("range") else {
                    return response(request, 200, &headers, content);
                };
                let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
                let size = content.len();
                let headers = format!("{headers}content-range: bytes {first}-{last}/{size}\r\n");
                let piece = &content[first.parse().unwrap()..=last.parse().unwrap()];
                response(request, 206, &headers, piece)
            }
        }
    }
}

fn read_request(connection: usize, reader: &mut impl BufRead) -> Option<Request> {
    let lines = reader.lines().map_while(io::Result::ok);
    let mut lines = lines.take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let header = |line: String| line.split_once(": ").map(|(k, v)| (k.into(), v.into()));
    let headers: BTreeMap<String, String> = lines.filter_map(header).collect();
    let length = headers.get("content-length").map(|n| n.parse().unwrap());
    let mut body = vec![0; length.unwrap_or(0)];
    Read::read_exact(reader, &mut body).ok()?;

    let mut words = first.split(' ');
    let method = words.next()?.into();
    let url = Url::parse("http://host").ok()?.join(words.next()?).ok()?;
    let path = match url.host_str()?.strip_suffix(&format!(".{DOMAIN}")) {
        Some(bucket) => format!("{bucket}{}", url.path()),
        None => url.path()[1..].into(),
    };
    let query: BTreeMap<_, _> = url.query_pairs().into_owned().collect();
    let prefix = query.get("prefix").cloned().unwrap_or_default();
    Some(Request {
        connection,
        method,
        path,
        prefix: query.contains_key("list-type").then_some(prefix),
        headers,
        body,
    })
}

fn response(request: &Request, status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!("HTTP/1.1 {status} -\r\n{headers}content-length: {length}\r\n\r\n");
    let body = if request.method == "HEAD" { b"" } else { body };
    [head.as_bytes(), body].concat()
}

fn refusal(request: &Request, status: u16, code: &str) -> Vec<u8> {
    let body = format!("<Error><Code>{code}</Code><Message>refused</Message></Error>");
    response(request, status, "", body.as_bytes())
}
