//! `forebay migrate`.

use std::path::PathBuf;

use forebay::{Error, Forebay, Options};
use indicatif::ProgressBar;

use super::interrupt::interrupted;
use super::output::{print, remark};
use super::progress::style;
use super::text::counted;
use super::{CommandError, CommandResult};
use crate::config::{ConfigFiles, StoreArg};

const AGAIN: &str = "run the same command again, and it goes on where it was";

#[derive(Debug, clap::Args)]
pub struct MigrateArgs {
    /// The database: a PostgreSQL URL, or the name of a back end in the file
    #[arg(long, env = "FOREBAY_STORE", hide_env_values = true, value_name = "URL")]
    #[arg(required = std::env::var_os("FOREBAY_STORE_FILE").is_none())]
    to: Option<StoreArg>,
    /// The embedded store's folder [default: the file's data_dir, or forebay-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    files: ConfigFiles,
}

pub async fn cmd_migrate(args: MigrateArgs) -> CommandResult {
    let loaded = args.files.load(&args.to.unwrap_or_default())?;
    let mut options = Options::new(args.data_dir.unwrap_or(loaded.server.data_dir));
    options.config = loaded.engine;
    let stays = |name: &&String| {
        options.config.resolve_declared_topic(name).is_ok_and(|topic| topic.settings.backend == "embedded")
    };
    let staying: Vec<String> = options.config.topics.keys().filter(stays).cloned().collect();

    let bar = ProgressBar::no_length().with_style(style("{bar:40} {human_pos}/{human_len} rows, {eta} left"));
    let report = |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    };
    let interrupted = interrupted()?;
    let migrated = tokio::select! {
        migrated = Forebay::migrate(options, report) => migrated.map_err(|error| match error {
            Error::Unavailable(why) => CommandError::failed(why).hint(AGAIN),
            other => other.into(),
        }),
        () = interrupted => Err(CommandError::failed("interrupted").hint(AGAIN)),
    };
    bar.finish_and_clear();
    let migrated = migrated?;
    for name in staying {
        remark(&format!(
            "The file keeps the topic {name} on the embedded store; remove that backend key to use its copy."
        ));
    }
    let (topics, events) = (counted(migrated.topics, "topic"), counted(migrated.events, "event"));
    let verb = if migrated.was_done { "Had already copied" } else { "Copied" };
    print(&format!("{verb} {topics} with {events}. Start the server with this database as its store."))
}
