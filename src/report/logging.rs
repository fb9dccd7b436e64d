//! Logs on stderr: short plain lines, or one JSON object a line.

use std::fmt;
use std::io::{self, Write};

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use super::output;

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

pub fn init(format: Format, level: Level) {
    output::start();
    tracing::subscriber::set_global_default(subscriber(format, level, || Stderr))
        .expect("logging is set up once");
}

fn subscriber<W>(format: Format, level: Level, writer: W) -> impl Subscriber
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let lines = tracing_subscriber::fmt::layer().with_writer(writer);
    let detailed = level >= Level::Debug;
    let lines = match format {
        Format::Text => lines.event_format(TextFormat { detailed }).boxed(),
        Format::Json => lines.json().flatten_event(true).with_target(false).boxed(),
    };
    let most = match level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
        Level::Trace => LevelFilter::TRACE,
    };
    // The libraries' own logs would bury ours, and could show request headers.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), most);
    Registry::default().with(lines).with(ours)
}

/// A message says everything a person needs; an event's other fields are for JSON readers.
/// `detailed` adds them, and the time, for following a job across processes.
struct TextFormat {
    detailed: bool,
}

impl<S, N> FormatEvent<S, N> for TextFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if self.detailed {
            SystemTime.format_time(&mut line)?;
            line.write_char(' ')?;
        }
        line.write_str(match *event.metadata().level() {
            tracing::Level::ERROR => "error: ",
            tracing::Level::WARN => "warning: ",
            _ => "",
        })?;
        if self.detailed {
            context.format_fields(line.by_ref(), event)?;
        } else {
            let mut message = Message::default();
            event.record(&mut message);
            line.write_str(&message.0)?;
        }
        line.write_char('\n')
    }
}

#[derive(Default)]
struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if field.name() == "message" {
            self.0 = format!("{value:?}");
        }
    }
}

/// Each write is one event.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = line.strip_suffix(b"\n").unwrap_or(line);
        output::log(&String::from_utf8_lossy(text));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(format: Format, level: Level) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        tracing::subscriber::with_default(
            subscriber(format, level, file.reopen().unwrap()),
            || {
                tracing::info!(step = 7, "at step 7");
                tracing::warn!("slow \"disk\"");
                tracing::debug!(task = 3, "leased");
                tracing::error!(target: "h2", "a library's noise");
            },
        );
        std::fs::read_to_string(file).unwrap()
    }

    #[test]
    fn text_is_our_messages_alone() {
        let expected = "at step 7\nwarning: slow \"disk\"\n";
        assert_eq!(logged(Format::Text, Level::Info), expected);
        assert!(logged(Format::Text, Level::Debug).ends_with("Z leased task=3\n"));
    }

    #[test]
    fn json_is_one_flat_object_a_line() {
        let text = logged(Format::Json, Level::Info);
        let parse = |line| serde_json::from_str(line).unwrap();
        let lines: Vec<serde_json::Value> = text.lines().map(parse).collect();
        assert_eq!(lines.len(), 2);
        assert_eq!(lines[0]["step"], 7);
        assert_eq!(lines[1]["message"], "slow \"disk\"");
        assert_eq!(lines[1]["level"], "WARN");
    }
}
