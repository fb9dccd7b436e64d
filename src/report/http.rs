//! The read-only HTTP server of the page and `/metrics`, on a thread of its own.
//!
//! Every path may start with `/TOKEN`, and must unless the user chose the address.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http::header::{
    ACCESS_CONTROL_ALLOW_ORIGIN, ALLOW, CACHE_CONTROL, CONTENT_TYPE, HOST, REFERRER_POLICY,
    X_CONTENT_TYPE_OPTIONS,
};
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::live::LiveState;
use super::token::PageKey;
use super::{page, prometheus};

/// Further callers wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// A connection carries one request, and is cut after this long.
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);
/// The pause after running out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Token {
    text: String,
    is_required: bool,
    key: PageKey,
}

impl Token {
    /// What a path must start with.
    fn prefix(&self) -> String {
        match self.is_required {
            true => format!("/{}", self.text),
            false => String::new(),
        }
    }

    /// The rest of a path, if it may be served.
    fn admit<'a>(&self, path: &'a str) -> Option<&'a str> {
        let parts = path
            .get(1..)
            .and_then(|path| path.split_at_checked(self.text.len()));
        let shown = parts.filter(|(start, _)| start.as_bytes().ct_eq(self.text.as_bytes()).into());
        (shown.map(|(_, rest)| rest)).or((!self.is_required).then_some(path))
    }
}

/// Serves until the process exits. Returns its address, and what a path must start with.
pub fn serve(
    address: &str,
    key: PageKey,
    needs_token: bool,
    live: Arc<LiveState>,
) -> Result<(SocketAddr, String)> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let bound = listener.local_addr()?;
    let token = Token {
        text: key.token(bound.port()),
        is_required: needs_token,
        key,
    };
    let prefix = token.prefix();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener)?
    };
    let serving = move || runtime.block_on(accept(listener, token, live, bound.ip().is_loopback()));
    let thread = std::thread::Builder::new().name("monitor-http".into());
    thread.spawn(serving).context("cannot start a thread")?;
    Ok((bound, prefix))
}

async fn accept(listener: TcpListener, token: Token, live: Arc<LiveState>, is_private: bool) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (token, live) = (token.clone(), live.clone());
        let service = service_fn(move |request: Request<_>| {
            let (token, live) = (token.clone(), live.clone());
            async move {
                if token.admit(request.uri().path()) == Some("/next.json") {
                    live.next_refresh().await;
                }
                Ok::<_, Infallible>(answer(&request, &token, &live, is_private))
            }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { drop((timeout(CONNECTION_LIMIT, connection).await, permit)) });
    }
}

fn answer<B>(
    request: &Request<B>,
    token: &Token,
    live: &LiveState,
    is_private: bool,
) -> Response<String> {
    if is_private && is_rebound(request) {
        return reject(
            StatusCode::FORBIDDEN,
            "call this server localhost, or by its IP address",
        );
    }
    let Some(path) = token.admit(request.uri().path()) else {
        return reject(
            StatusCode::FORBIDDEN,
            "this needs a token: open the whole address that the process's log prints",
        );
    };
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut response = reject(StatusCode::METHOD_NOT_ALLOWED, "this server is read-only");
        response
            .headers_mut()
            .insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return response;
    }
    match (path, live.status()) {
        ("/", _) => response("text/html; charset=utf-8", page::live()),
        ("/metrics", Some(status)) => {
            let text = prometheus::render(&status, &live.history.lock());
            response(prometheus::CONTENT_TYPE, text)
        }
        ("/page.json" | "/next.json", Some(status)) => {
            response("application/json", page::data(&status, live, &token.key))
        }
        // The page of another process reads this, so it holds nothing but where the pages are.
        ("/leader.json", Some(status)) => {
            let mut response = response(
                "application/json",
                page::directions(&status, live, &token.key),
            );
            let anyone = HeaderValue::from_static("*");
            (response.headers_mut()).insert(ACCESS_CONTROL_ALLOW_ORIGIN, anyone);
            response
        }
        // Without the slash, the page's relative addresses would lose the token.
        ("", _) => reject(StatusCode::NOT_FOUND, "add a / to this address"),
        ("/metrics" | "/page.json" | "/next.json" | "/leader.json", None) => {
            reject(StatusCode::SERVICE_UNAVAILABLE, "starting")
        }
        _ => reject(StatusCode::NOT_FOUND, "try / or /metrics"),
    }
}

/// A web site could point its own name at loopback, and call a server there through a browser.
pub fn is_rebound<B>(request: &Request<B>) -> bool {
    !request.headers().get(HOST).is_none_or(is_local_name)
}

fn is_local_name(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
    })
}

pub fn response<B>(kind: &'static str, body: B) -> Response<B> {
    let mut response = Response::new(body);
    let headers = [
        (CONTENT_TYPE, kind),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}

fn reject(status: StatusCode, reason: &str) -> Response<String> {
    let mut response = response("text/plain; charset=utf-8", format!("{reason}\n"));
    *response.status_mut() = status;
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(is_required: bool) -> Token {
        let (text, key) = ("5f0c".into(), PageKey(String::new()));
        Token {
            text,
            is_required,
            key,
        }
    }

    #[test]
    fn the_token_is_needed_unless_the_user_chose_the_address() {
        for (path, by_default, at_chosen_address) in [
            ("/5f0c/", 200, 200),
            ("/5f0c/metrics", 503, 503),
            ("/", 403, 200),
            ("/metrics", 403, 503),
            ("/page.json", 403, 503),
            ("/next.json", 403, 503),
            ("/leader.json", 403, 503),
            ("/5f0d/", 403, 404),
            ("/5f0", 403, 404),
            ("/5f0c", 404, 404),
            ("*", 403, 404),
        ] {
            let request = Request::builder().uri(path).body(()).unwrap();
            for (is_required, expected) in [(true, by_default), (false, at_chosen_address)] {
                let answer = answer(&request, &token(is_required), &LiveState::default(), true);
                assert_eq!(answer.status(), expected, "{path}");
            }
        }
    }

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
            let status =
                answer(&request, &token(false), &LiveState::default(), is_private).status();
            assert_eq!(status, expected, "{method} {host}{path}");
        }
    }
}
