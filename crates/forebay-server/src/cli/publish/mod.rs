//! `forebay publish`.

mod endings;
mod entry;
mod lines;
mod shape;
mod stream;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use forebay_core::event::BATCH_BYTES_MAX;
use forebay_core::settings::parse_duration;
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use self::entry::{EventArgs, is_json};
use self::shape::NonJson;
use super::connection::{ConnectionArgs, name};
use super::output::{print, remark};
use super::{CommandError, CommandResult};
use crate::client::{Client, ClientError, topic_path};

const STANDARD_INPUT: &str = "-";

#[derive(Debug, clap::Args)]
#[command(override_usage = "forebay publish [OPTIONS] <TOPIC> <BODY|--file <FILE>|--lines <FILE>>")]
pub struct PublishArgs {
    /// The topic
    #[arg(value_parser = name)]
    topic: String,
    #[command(flatten)]
    content: Content,
    #[command(flatten)]
    event: EventArgs,
    /// With --lines, what to do with a line that is not JSON. By default plain text passes, such lines among JSON get a
    /// warning, and a JSON document that spans lines is refused
    #[arg(long, value_name = "ACTION", conflicts_with_all = ["body", "file"])]
    non_json: Option<NonJson>,
    /// How long to keep trying while a full backlog blocks the topic
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10s")]
    retry_for: Duration,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
struct Content {
    /// The event; `-` is standard input
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    /// Publish this file as one event; `-` is standard input
    #[arg(long)]
    file: Option<PathBuf>,
    /// Publish each line of this file as an event, skipping blank ones; `-` is standard input
    #[arg(long, value_name = "FILE")]
    lines: Option<PathBuf>,
}

pub async fn cmd_publish(args: PublishArgs) -> CommandResult {
    let publisher = Publisher { client: args.connection.client()?, topic: args.topic, retry_for: args.retry_for };
    let body = match args.content {
        Content { lines: Some(file), .. } => {
            return stream::publish(&publisher, Input::open(&file)?, args.event, args.non_json).await;
        }
        Content { body: Some(body), .. } if body != STANDARD_INPUT => body.into_vec(),
        Content { file, .. } => Input::open(file.as_deref().unwrap_or(STANDARD_INPUT.as_ref()))?.read_whole()?,
    };
    // An editor's byte-order mark would keep JSON from being JSON. Any other body is left as it is.
    let body = Some(without_byte_order_mark(&body)).filter(|rest| is_json(rest)).unwrap_or(&body);
    let entry = args.event.entry(body, None);
    if entry.lacks_key {
        remark(&format!("warning: the event has no {}, and so no key", args.event.key_field()));
    }
    print(&publisher.store(&[&entry.json]).await?.concat())
}

fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// A file, or standard input.
struct Input {
    reader: Box<dyn Read + Send>,
    name: String,
    /// Unknown for a pipe.
    bytes: Option<u64>,
}

impl Input {
    fn open(path: &Path) -> CommandResult<Self> {
        if path.as_os_str() == STANDARD_INPUT {
            return Ok(Self { reader: Box::new(io::stdin()), name: "standard input".into(), bytes: None });
        }
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| CommandError::failed(format!("cannot read {name}: {error}")))?;
        let bytes = file.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len());
        Ok(Self { reader: Box::new(file), name, bytes })
    }

    fn read_whole(self) -> CommandResult<Vec<u8>> {
        let (mut body, name) = (Vec::new(), self.name);
        match self.reader.take(BATCH_BYTES_MAX as u64 + 1).read_to_end(&mut body) {
            Ok(..=BATCH_BYTES_MAX) => Ok(body),
            Ok(_) => Err(CommandError::failed(format!("{name} is longer than {} MiB", BATCH_BYTES_MAX >> 20))
                .hint("to publish an event for each line, use --lines")),
            Err(error) => Err(CommandError::failed(format!("cannot read {name}: {error}"))),
        }
    }
}

struct Publisher {
    client: Client,
    topic: String,
    retry_for: Duration,
}

impl Publisher {
    /// Sends one batch, and returns its ids.
    async fn store(&self, events: &[&RawValue]) -> Result<Vec<String>, ClientError> {
        #[derive(Serialize)]
        struct Batch<'a> {
            events: &'a [&'a RawValue],
        }
        #[derive(Deserialize)]
        struct Stored {
            ids: Vec<String>,
        }
        let (path, began) = (format!("{}/batch", topic_path(&self.topic)), Instant::now());
        loop {
            match self.client.call(Method::POST, &path, &Batch { events }).await {
                Err(ClientError::Refused {
                    status: StatusCode::TOO_MANY_REQUESTS, retry_after: Some(wait), ..
                }) if began.elapsed().saturating_add(wait) < self.retry_for => tokio::time::sleep(wait).await,
                answer => return Ok(answer?.json::<Stored>()?.ids),
            }
        }
    }
}
