//! Bunny's log: its two variables, and the fields of its JSON lines.

use std::fmt;
use std::time::SystemTime;

use forebay::{Table, Timestamp};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::config::Environment;

pub struct Log {
    pub level: String,
    pub pretty: bool,
}

impl Log {
    pub fn read(environment: Environment) -> Result<Self, String> {
        let written = environment("BRP_LOG_LEVEL").unwrap_or_default();
        let level = match written.trim().to_ascii_lowercase().as_str() {
            "" => "info".into(),
            "fatal" => "error".into(),
            level @ ("error" | "warn" | "info" | "debug" | "trace") => level.into(),
            _ => {
                return Err(format!("BRP_LOG_LEVEL: {written:?} is not one of fatal, error, warn, info, debug, trace"));
            }
        };
        Ok(Self { level, pretty: environment("BRP_LOG_PRETTY").is_some_and(|pretty| pretty == "true") })
    }
}

/// A line as the pino library writes it.
pub struct PinoFormat;

struct Fields(Table);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(if field.name() == "message" { "msg" } else { field.name() }.into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for PinoFormat {
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut fields = Fields(Table::new());
        event.record(&mut fields);
        let level = match *event.metadata().level() {
            Level::TRACE => 10,
            Level::DEBUG => 20,
            Level::INFO => 30,
            Level::WARN => 40,
            Level::ERROR => 50,
        };
        let mut line = serde_json::Value::Object(fields.0);
        line["level"] = level.into();
        line["time"] = Timestamp::from(SystemTime::now()).as_millis().into();
        line["pid"] = std::process::id().into();
        line["hostname"] = std::env::var("HOSTNAME").unwrap_or_default().into();
        writeln!(writer, "{line}")
    }
}
