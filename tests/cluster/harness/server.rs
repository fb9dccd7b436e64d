//! A running `gradwell serve`, and a caller that controls every byte of its HTTP.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Folder, Process, Start, number_after};

pub const PREDICT: &str = "POST /v1/models/model:predict";
pub const TOKEN: &str = "the token of a server that runs in a test";

pub struct Server {
    pub process: Process,
    pub address: String,
}

/// On a free port, with [`TOKEN`].
pub fn serve(folder: &Folder, words: &str) -> Command {
    let mut command = folder.gradwell(&format!("serve --http 127.0.0.1:0 {words}"));
    command.env("GRADWELL_TOKEN", TOKEN);
    command
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.start();
        let line = process.wait_for("listening at ");
        let port = line.split('/').nth(2).unwrap().rsplit(':').next().unwrap();
        let address = format!("127.0.0.1:{port}");
        Self { process, address }
    }

    /// Waits until it has a model.
    pub fn ready(folder: &Folder, words: &str) -> Self {
        let mut server = Self::start(&mut serve(folder, words));
        server.next_step();
        server
    }

    #[track_caller]
    pub fn next_step(&mut self) -> u64 {
        let find =
            |line: &str| number_after(line, "serving step ").filter(|_| line.contains(", from"));
        self.process.wait_until("a new step", find)
    }

    #[track_caller]
    pub fn wait_for_step(&mut self, step: u64) {
        while self.next_step() != step {}
    }

    pub fn connect(&self) -> Client {
        let stream = TcpStream::connect(&self.address).unwrap();
        let patience = Duration::from_secs(120);
        stream.set_read_timeout(Some(patience)).unwrap();
        Client {
            stream: BufReader::new(stream),
            headers: format!("host: localhost\r\nauthorization: Bearer {TOKEN}\r\n"),
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Answer {
        self.connect().call(&format!("GET {path}"), "")
    }

    #[track_caller]
    pub fn predict(&self, instances: Value) -> Answer {
        self.connect().predict(instances)
    }

    /// `name` has no prefix, and any labels.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let (text, name) = (self.get("/metrics").body, format!("gradwell_serve_{name} "));
        let value = text.lines().find_map(|line| line.strip_prefix(&name));
        value.expect(&text).parse().unwrap()
    }
}

pub struct Client {
    pub stream: BufReader<TcpStream>,
    /// Of every request, each with its line break.
    pub headers: String,
}

impl Client {
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// `route` is a method and a path.
    pub fn head(&self, route: &str, length: usize) -> String {
        let headers = &self.headers;
        format!("{route} HTTP/1.1\r\n{headers}content-length: {length}\r\n\r\n")
    }

    #[track_caller]
    pub fn call(&mut self, route: &str, body: impl AsRef<[u8]>) -> Answer {
        let body = body.as_ref();
        self.send([self.head(route, body.len()).as_bytes(), body].concat());
        self.answer()
    }

    #[track_caller]
    pub fn predict(&mut self, instances: Value) -> Answer {
        self.call(PREDICT, json!({"instances": instances}).to_string())
    }

    /// Returns once the server has taken up a request and waits for its body.
    pub fn begin(&mut self, length: usize) {
        let head = self.head(PREDICT, length);
        self.send(head.replace("\r\n\r\n", "\r\nexpect: 100-continue\r\n\r\n"));
        assert_eq!(self.answer().status, 100);
    }

    #[track_caller]
    pub fn answer(&mut self) -> Answer {
        let lines = (&mut self.stream).lines().map(Result::unwrap);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let status = number_after(head.first().expect("an answer"), " ").unwrap();
        let pairs = head.iter().filter_map(|line| line.split_once(": "));
        let headers =
            BTreeMap::from_iter(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let length = headers
            .get("content-length")
            .map_or(0, |it| it.parse().unwrap());
        let body = std::io::read_to_string((&mut self.stream).take(length)).unwrap();
        Answer {
            status,
            headers,
            body,
        }
    }

    /// Waits until the server closes the connection, without another byte.
    #[track_caller]
    pub fn is_closed(&mut self) {
        match self.stream.read(&mut [0]) {
            Ok(count) => assert_eq!(count, 0),
            Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
        }
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u64,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.headers["content-type"], "application/json");
        self.body.parse().unwrap()
    }

    #[track_caller]
    pub fn predictions(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.body);
        self.json()["predictions"].as_array().unwrap().clone()
    }

    pub fn step(&self) -> u64 {
        self.headers["gradwell-step"].parse().unwrap()
    }

    #[track_caller]
    pub fn is_error(&self, status: u64, text: &str) {
        let json = self.json();
        let has_text = json["error"].as_str().is_some_and(|it| it.contains(text));
        assert!(self.status == status && has_text, "{text:?} in {self:?}");
    }
}

/// What `predict` prints for these words.
#[track_caller]
pub fn predicted(folder: &Folder, words: &str) -> Vec<Value> {
    let mut predict = folder.gradwell(&format!("predict --format jsonl {words}"));
    let lines = predict.exits(0).stdout();
    lines.lines().map(|line| line.parse().unwrap()).collect()
}
