//! `forebay backup`.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use http::Method;
use indicatif::HumanBytes;
use tempfile::NamedTempFile;

use super::connection::ConnectionArgs;
use super::interrupt::interrupted;
use super::output::print;
use super::{CommandError, CommandResult};
use crate::client::{Client, ClientError};

const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

#[derive(Debug, clap::Args)]
pub struct BackupArgs {
    /// Where to write the copy. To restore it, put it in an empty data directory as forebay.db
    file: PathBuf,
    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn cmd_backup(args: BackupArgs) -> CommandResult {
    let (client, file) = (args.connection.client()?, &args.file);
    if file.is_dir() {
        return Err(CommandError::usage(format!("{} is a directory; name a file in it", file.display())));
    }
    if !args.force && file.exists() {
        return Err(CommandError::failed(format!("{} already exists", file.display())).hint("--force replaces it"));
    }
    let interrupted = interrupted()?;
    // The copy gets its name only when it is whole; until then, any way out removes it.
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut partial = NamedTempFile::with_prefix_in(".forebay-backup-", folder).map_err(unwritable(file))?;
    let bytes = tokio::select! {
        bytes = download(&client, partial.as_file_mut(), file) => bytes?,
        () = interrupted => return Err(CommandError::failed("interrupted; nothing was written")),
    };
    let named = if args.force { partial.persist(file) } else { partial.persist_noclobber(file) };
    named.map_err(io::Error::from).and_then(|_| File::open(folder)?.sync_all()).map_err(unwritable(file))?;
    print(&format!("Wrote {} to {}.", HumanBytes(bytes), file.display()))
}

async fn download(client: &Client, partial: &mut File, file: &Path) -> CommandResult<u64> {
    let mut answer = client.open(Method::GET, "/v1/backup", Bytes::new()).await?;
    let (mut head, mut bytes) = (Vec::<u8>::new(), 0);
    while let Some(chunk) = answer.chunk().await.map_err(|error| client.failure(error))? {
        head.extend(chunk.iter().take(SQLITE_MAGIC.len() - head.len()));
        partial.write_all(&chunk).map_err(unwritable(file))?;
        bytes += chunk.len() as u64;
    }
    if head != SQLITE_MAGIC {
        return Err(ClientError::Foreign { url: client.url().into(), cause: "it sent no database".into() }.into());
    }
    partial.sync_all().map_err(unwritable(file))?;
    Ok(bytes)
}

fn unwritable(file: &Path) -> impl Fn(io::Error) -> CommandError {
    move |error| CommandError::failed(format!("cannot write {}: {error}", file.display()))
}
