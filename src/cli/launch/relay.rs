//! Copies a child's log to ours, saying whose each line is.

use serde_json::{Map, Value};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use crate::cluster::Identity;
use crate::report::logging::Format;

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;

pub(super) async fn relay(
    who: Identity,
    format: Format,
    from: impl AsyncRead + Unpin,
    mut to: impl FnMut(&str),
) {
    let mut from = BufReader::new(from).take(MAX_LINE_BYTES);
    let mut line = Vec::new();
    while let Ok(1..) = from.read_until(b'\n', &mut line).await {
        to(&label(
            who,
            format,
            String::from_utf8_lossy(&line).trim_end(),
        ));
        line.clear();
        from.set_limit(MAX_LINE_BYTES);
    }
}

fn label(who: Identity, format: Format, line: &str) -> String {
    match format {
        Format::Text => format!("[{who}] {line}"),
        Format::Json => {
            // What a crash prints is not JSON.
            let mut object: Map<String, Value> = serde_json::from_str(line)
                .unwrap_or_else(|_| Map::from_iter([("message".to_owned(), line.into())]));
            object.insert("process".to_owned(), who.to_string().into());
            Value::Object(object).to_string()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Cluster;

    async fn relayed(format: Format, log: &[u8]) -> String {
        let mut out = String::new();
        let collect = |line: &str| out.extend([line, "\n"]);
        relay(Cluster::local().me, format, log, collect).await;
        out
    }

    #[tokio::test]
    async fn every_line_is_prefixed_even_a_broken_last_one() {
        let out = relayed(Format::Text, b"one\n  two\xff").await;
        assert_eq!(out, "[worker 0] one\n[worker 0]   two\u{fffd}\n");
    }

    #[tokio::test]
    async fn json_lines_get_a_field_and_other_lines_become_json() {
        let out = relayed(Format::Json, b"{\"step\":3}\npanicked\n").await;
        let expected = [
            r#"{"step":3,"process":"worker 0"}"#,
            r#"{"message":"panicked","process":"worker 0"}"#,
        ];
        assert!(out.lines().eq(expected), "{out}");
    }
}
