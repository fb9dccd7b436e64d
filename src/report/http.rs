//! The read-only HTTP server of the page and `/metrics`, on a thread of its own.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HOST, X_CONTENT_TYPE_OPTIONS};
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::board::Board;
use super::{page, prometheus};

/// Further callers wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// A connection carries one request, and is cut after this long.
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);
/// The pause after running out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

/// Serves until the process exits.
pub fn serve(address: &str, board: Arc<Board>) -> Result<SocketAddr> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let bound = listener.local_addr()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener)?
    };
    let serving = move || runtime.block_on(accept(listener, board, bound.ip().is_loopback()));
    let thread = std::thread::Builder::new().name("monitor-http".into());
    thread.spawn(serving).context("cannot start a thread")?;
    Ok(bound)
}

async fn accept(listener: TcpListener, board: Arc<Board>, is_private: bool) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let board = board.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(&request, &board, is_private)))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { drop((timeout(CONNECTION_LIMIT, connection).await, place)) });
    }
}

fn answer<B>(request: &Request<B>, board: &Board, is_private: bool) -> Response<String> {
    if is_private && !request.headers().get(HOST).is_none_or(is_local_name) {
        return refusal(
            StatusCode::FORBIDDEN,
            "call this server localhost, or by its IP address",
        );
    }
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut response = refusal(StatusCode::METHOD_NOT_ALLOWED, "this server is read-only");
        response
            .headers_mut()
            .insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    match (request.uri().path(), board.overview()) {
        ("/", _) => response("text/html; charset=utf-8", page::live()),
        ("/metrics", Some(overview)) => {
            let text = prometheus::render(&overview, &board.history.lock());
            response(prometheus::CONTENT_TYPE, text)
        }
        ("/page.json", Some(overview)) => response(
            "application/json",
            page::data(&overview, &board.history.lock()),
        ),
        ("/metrics" | "/page.json", None) => refusal(StatusCode::SERVICE_UNAVAILABLE, "starting"),
        _ => refusal(StatusCode::NOT_FOUND, "try / or /metrics"),
    }
}

/// Otherwise a web site could point its own name at loopback, and read the page through a browser.
fn is_local_name(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}

fn response(kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    let headers = [
        (CONTENT_TYPE, kind),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}

fn refusal(status: StatusCode, reason: &str) -> Response<String> {
    let mut response = response("text/plain; charset=utf-8", format!("{reason}\n"));
    *response.status_mut() = status;
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reading_is_served_and_on_loopback_only_to_local_names() {
        for (method, host, path, is_private, expected) in [
            ("GET", "127.0.0.1:80", "/", true, 200),
            ("GET", "[::1]:80", "/", true, 200),
            ("HEAD", "localhost", "/", true, 200),
            ("GET", "node7:80", "/", false, 200),
            ("GET", "localhost.example:80", "/", true, 403),
            ("POST", "localhost", "/", true, 405),
            ("GET", "localhost", "/../job.json", true, 404),
            ("GET", "localhost", "/metrics", true, 503),
        ] {
            let request = Request::builder().method(method).uri(path);
            let request = request.header(HOST, host).body(()).unwrap();
            let status = answer(&request, &Board::default(), is_private).status();
            assert_eq!(status, expected, "{method} {host}{path}");
        }
    }
}
