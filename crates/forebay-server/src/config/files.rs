//! Files that settings name.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use forebay::Table;
use serde_json::Value;

const FILE_BYTES_MAX: u64 = 16 * 1024 * 1024;

/// A UTF-8 file without its byte-order mark.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    if File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_string(&mut text)? as u64 > FILE_BYTES_MAX {
        return Err(io::Error::other("it is larger than 16MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(super) fn read_schema(path: &Path, written: &str) -> Result<Value, String> {
    let text = read_text(path).map_err(|error| format!("{written:?} cannot be read: {error}"))?;
    serde_json::from_str(&text).map_err(|error| format!("{written:?} is not JSON: {error}"))
}

/// For a topic's table that came in a request: replaces a `schema` that is a path with the document there.
/// The file must be in `base_dir` or below it.
pub fn inline_schema(topic: &mut Table, base_dir: &Path) -> Result<(), String> {
    if let Some(Value::String(written)) = topic.get("schema") {
        let document = confined(written, base_dir).and_then(|path| read_schema(&path, written));
        topic.insert("schema".into(), document.map_err(|message| format!("schema: {message}"))?);
    }
    Ok(())
}

/// For a subscription's table that came in a request: makes `target_ca` absolute. The file must be in `base_dir`
/// or below it.
pub fn confine_target_ca(subscription: &mut Table, base_dir: &Path) -> Result<(), String> {
    if let Some(Value::String(written)) = subscription.get_mut("target_ca") {
        *written =
            confined(written, base_dir).map_err(|message| format!("target_ca: {message}"))?.display().to_string();
    }
    Ok(())
}

/// One answer for every failure, so that a request cannot learn which files exist elsewhere.
fn confined(written: &str, base_dir: &Path) -> Result<PathBuf, String> {
    let inside = |path: &PathBuf| base_dir.canonicalize().is_ok_and(|base| path.starts_with(base)) && path.is_file();
    let path = base_dir.join(written).canonicalize().ok().filter(inside);
    path.ok_or_else(|| format!("{written:?} is not a file in the folder of the server's configuration, or below it"))
}
