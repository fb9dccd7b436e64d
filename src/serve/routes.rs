//! From a request to its answer, in the form of TensorFlow Serving's REST API.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use bytes::Bytes;
use http::header::{ALLOW, CONNECTION, CONTENT_ENCODING, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::timeout;
use tracing::{debug, warn};

use super::Server;
use super::connections::{Connection, Phase};
use super::limits::{ANSWER_LIMIT, BODY_LIMIT};
use super::model::ServedModel;
use super::refusal::Refusal;
use crate::report::{is_rebound, prometheus, response};

const JSON: &str = "application/json";
const HEALTH: &str = "/health";

type Answer = Response<Full<Bytes>>;

/// Bytes that count against the server's memory until they are dropped.
struct Held(Vec<u8>, OwnedSemaphorePermit);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub async fn respond(
    mut request: Request<Incoming>,
    is_encrypted: bool,
    connection: &Connection,
    server: &Arc<Server>,
) -> Answer {
    let (outcome, is_admitted) = match admit(&request, is_encrypted, server) {
        Err(refusal) => (Err(refusal), false),
        Ok(()) if request.uri().path() == HEALTH => (health(&request, server), false),
        Ok(()) => {
            connection.enter(Phase::Busy);
            (route(&mut request, server).await, true)
        }
    };
    let is_refused = !is_admitted || (outcome.is_err() && !request.body().is_end_stream());
    connection.enter(if is_refused {
        Phase::Refused
    } else {
        Phase::Idle
    });
    let mut answer = outcome.unwrap_or_else(|refusal| refuse(&refusal, request.uri().path()));
    if is_refused || server.connections.are_crowded() {
        (answer.headers_mut()).insert(CONNECTION, HeaderValue::from_static("close"));
    }
    server.metrics.count_answer(answer.status());
    answer
}

fn admit(request: &Request<Incoming>, is_encrypted: bool, server: &Server) -> Result<(), Refusal> {
    let (status, message) = if server.is_on_loopback && !is_encrypted && is_rebound(request) {
        (
            StatusCode::FORBIDDEN,
            "call this server localhost, or by its IP address",
        )
    } else if request.uri().path() == HEALTH {
        return Ok(());
    } else if server.access.https.is_some() && !is_encrypted {
        (StatusCode::FORBIDDEN, "this server takes only HTTPS")
    } else if !server.access.admits(request.headers()) {
        (
            StatusCode::UNAUTHORIZED,
            "wrong or missing token; send the header Authorization: Bearer TOKEN, with the server's GRADWELL_TOKEN or else the token in its log",
        )
    } else {
        return Ok(());
    };
    // A caller that keeps trying must not fill the log.
    static HAS_REFUSED: AtomicBool = AtomicBool::new(false);
    if !HAS_REFUSED.swap(true, Relaxed) {
        warn!("refused a caller: {message}");
    }
    Err(Refusal::new(status, message))
}

/// Anyone may ask, so it does not say why.
fn health(request: &Request<Incoming>, server: &Server) -> Result<Answer, Refusal> {
    only(Method::GET, request)?;
    match server.model.read().is_ok() {
        true => Ok(json_answer(&json!({"status": "serving"}))),
        false => Err(Refusal::unavailable("there is no model yet")),
    }
}

async fn route(request: &mut Request<Incoming>, server: &Arc<Server>) -> Result<Answer, Refusal> {
    let (path, name) = (request.uri().path(), &server.name);
    if path == "/metrics" {
        only(Method::GET, request)?;
        let text = server.metrics.render(server);
        return Ok(response(prometheus::CONTENT_TYPE, text.into()));
    }
    let Some((version, predicts)) = model_route(path, name) else {
        let message = format!(
            "there is no such model or route; try POST /v1/models/{name}:predict, or GET /v1/models/{name}, {HEALTH} or /metrics"
        );
        return Err(Refusal::new(StatusCode::NOT_FOUND, message));
    };
    if predicts {
        only(Method::POST, request)?;
        return predict(request, version, server).await;
    }
    only(Method::GET, request)?;
    let model = server.model(version)?;
    let status = json!({
        "version": model.step.to_string(),
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    });
    let answer = json_answer(&json!({"model_version_status": [status]}));
    Ok(naming(&model, answer))
}

/// Reads `/v1/models/NAME[/versions/STEP][:predict]`.
fn model_route(path: &str, name: &str) -> Option<(Option<u64>, bool)> {
    let rest = path.strip_prefix("/v1/models/")?.strip_prefix(name)?;
    let version = rest.strip_suffix(":predict");
    let step = match version.unwrap_or(rest) {
        "" => None,
        version => Some(version.strip_prefix("/versions/")?.parse().ok()?),
    };
    Some((step, version.is_some()))
}

fn only(method: Method, request: &Request<Incoming>) -> Result<(), Refusal> {
    if request.method() == method || (request.method() == Method::HEAD && method == Method::GET) {
        return Ok(());
    }
    let message = format!("this route takes only {method}");
    Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, message))
}

async fn predict(
    request: &mut Request<Incoming>,
    version: Option<u64>,
    server: &Arc<Server>,
) -> Result<Answer, Refusal> {
    let late = |status, what, limit: std::time::Duration| {
        let message = format!(
            "{what} within {} s; try again, or with fewer instances",
            limit.as_secs()
        );
        Refusal::new(status, message)
    };
    let body = timeout(BODY_LIMIT, read_body(request, server)).await;
    let body = body.map_err(|_| {
        late(
            StatusCode::REQUEST_TIMEOUT,
            "the body did not arrive",
            BODY_LIMIT,
        )
    })??;
    let start = Instant::now();
    let turn = (server.queue.clone().try_acquire_owned()).map_err(|_| overloaded())?;
    let ((caller, answer), shared) = (oneshot::channel(), server.clone());
    tokio::task::spawn_blocking(move || {
        let outcome = (!caller.is_closed()).then(|| compute(&shared, &body.0, version));
        drop((turn, body));
        outcome.map(|outcome| caller.send(outcome).ok());
    });
    let answer = timeout(ANSWER_LIMIT, answer)
        .await
        .ok()
        .and_then(Result::ok);
    server.metrics.count_time(start.elapsed());
    answer.ok_or_else(|| {
        late(
            StatusCode::GATEWAY_TIMEOUT,
            "the model did not answer",
            ANSWER_LIMIT,
        )
    })?
}

/// One model answers for all of the instances.
fn compute(server: &Server, body: &[u8], version: Option<u64>) -> Result<Answer, Refusal> {
    let model = server.model(version)?;
    let (json, instances) = model.answer(body, server.limits.answer_bytes())?;
    let room = server.reserve(json.len())?;
    server.metrics.count_instances(instances);
    let body = Bytes::from_owner(Held(json, room));
    Ok(naming(&model, response(JSON, body.into())))
}

/// Only what has arrived counts against the memory, so a slow caller cannot hoard it.
async fn read_body(request: &mut Request<Incoming>, server: &Server) -> Result<Held, Refusal> {
    let encoding = request.headers().get(CONTENT_ENCODING);
    if encoding.is_some_and(|it| it != "identity") {
        let message = "send the body without a Content-Encoding";
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    let (body, most) = (request.body_mut(), server.limits.request_bytes);
    let mut held = Held(Vec::new(), server.reserve(0)?);
    while body.size_hint().lower().saturating_add(held.0.len() as u64) <= most as u64 {
        let Some(frame) = body.frame().await else {
            return Ok(held);
        };
        let frame = frame.map_err(|_| Refusal::bad_request("the body is cut short"))?;
        let bytes = frame.into_data().unwrap_or_default();
        held.1.merge(server.reserve(bytes.len())?);
        held.0.extend_from_slice(&bytes);
    }
    Err(Refusal::too_large(format!(
        "the body is larger than {} MiB; send fewer instances, or raise --max_request_mb",
        most >> 20
    )))
}

impl Server {
    fn model(&self, version: Option<u64>) -> Result<Arc<ServedModel>, Refusal> {
        let model = self.model.read().clone();
        let model =
            model.map_err(|why| Refusal::unavailable(format!("there is no model yet: {why}")))?;
        match version {
            Some(step) if step != model.step => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                format!(
                    "step {} is served, and not {step}; leave out /versions",
                    model.step
                ),
            )),
            _ => Ok(model),
        }
    }

    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        (self.memory.clone().try_acquire_many_owned(bytes as u32)).map_err(|_| overloaded())
    }
}

fn overloaded() -> Refusal {
    Refusal::unavailable("the server holds as many requests as it may; try again")
}

fn json_answer(value: &Value) -> Answer {
    response(JSON, format!("{value}\n").into())
}

fn naming(model: &ServedModel, mut answer: Answer) -> Answer {
    answer.headers_mut().extend(model.headers.clone());
    answer
}

fn refuse(Refusal { status, message }: &Refusal, path: &str) -> Answer {
    match *status {
        StatusCode::INTERNAL_SERVER_ERROR | StatusCode::GATEWAY_TIMEOUT => {
            warn!("a request failed: {message}")
        }
        _ => debug!("answered {status}: {message}"),
    }
    let mut answer = json_answer(&json!({"error": message}));
    *answer.status_mut() = *status;
    let (name, value) = match *status {
        StatusCode::UNAUTHORIZED => (WWW_AUTHENTICATE, "Bearer"),
        StatusCode::METHOD_NOT_ALLOWED if path.ends_with(":predict") => (ALLOW, "POST"),
        StatusCode::METHOD_NOT_ALLOWED => (ALLOW, "GET, HEAD"),
        StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
        _ => return answer,
    };
    (answer.headers_mut()).insert(name, HeaderValue::from_static(value));
    answer
}
