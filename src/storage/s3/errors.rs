//! What the library's errors mean: whether to try again, and what to tell the user.

use std::error::Error as _;
use std::io::{self, ErrorKind};

use object_store::Error;
use object_store::client::HttpError;

use super::element;

/// The errors below 500 that S3's documentation says to retry.
const TRANSIENT_CODES: [&str; 3] = [
    "ConditionalRequestConflict",
    "OperationAborted",
    "RequestTimeout",
];

/// Every request of ours can be repeated, also one that was cut off.
pub fn is_transient(error: &Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    // The library gives the server's status and answer only as text.
    let text = error.to_string();
    let status = (text.split_once("status code: ")).and_then(|(_, rest)| rest.get(..3));
    let status = status.and_then(|status| status.parse::<u16>().ok());
    causes.any(|cause| cause.is::<HttpError>())
        || matches!(status, Some(408 | 429 | 500 | 502..))
        || element(&text, "Code").is_some_and(|code| TRANSIENT_CODES.contains(&code))
}

pub fn to_io_error(error: &Error) -> io::Error {
    let text = error.to_string();
    let code = element(&text, "Code");
    let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let cause = match (code, root) {
        (Some(code), _) => format!("{code}: {}", element(&text, "Message").unwrap_or_default()),
        (None, Some(root)) => root.to_string(),
        (None, None) => text.clone(),
    };
    let (kind, message) = match error {
        _ if code == Some("NoSuchBucket") => (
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
