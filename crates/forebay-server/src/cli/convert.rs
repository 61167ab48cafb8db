//! `forebay convert`.

use std::io::{self, Write};

use forebay::Table;
use forebay_core::settings::MASK;
use serde_json::Value;

use super::{CommandError, CommandResult};
use crate::config::{ConfigFiles, SECTIONS, process_environment, replace_references};

#[derive(Debug, clap::Args)]
pub struct ConvertArgs {
    #[command(flatten)]
    files: ConfigFiles,
}

pub async fn cmd_convert(args: ConvertArgs) -> CommandResult {
    let mut draft = args.files.draft()?;
    if draft.files.is_empty() {
        return Err(CommandError::usage("there is nothing to convert").hint("name a file, as in --protean domain.toml"));
    }
    if let Some(file) = draft.bunny.clone() {
        file.stand_alone(&mut draft);
    }
    let loaded = draft.clone().load(&process_environment)?;
    let mut root = draft.root;
    let mut notes = loaded.notes.clone();
    root.iter_mut().for_each(|(section, tables)| withhold_secrets(tables, &[section], &mut notes));

    let mut blocks = vec![notes.iter().flat_map(|note| note.lines()).map(|line| format!("# {line}\n")).collect()];
    for section in SECTIONS.into_iter().filter_map(|name| root.remove_entry(name)) {
        blocks.push(toml::to_string(&Table::from_iter([section])).map_err(CommandError::failed)?);
    }
    blocks.retain(|block: &String| !block.is_empty());
    write!(io::stdout(), "{}", blocks.join("\n"))?;

    let remarks = loaded.warnings.iter().map(|text| ("warning", text)).chain(notes.iter().map(|text| ("note", text)));
    remarks.into_iter().try_for_each(|(label, text)| writeln!(io::stderr(), "{label}: {text}"))?;
    Ok(())
}

/// Puts a variable in the place of each secret that is written out, and says so in `notes`.
fn withhold_secrets(value: &mut Value, path: &[&str], notes: &mut Vec<String>) {
    match value {
        Value::Object(table) => {
            table.iter_mut().for_each(|(key, inner)| withhold_secrets(inner, &[path, &[key]].concat(), notes));
        }
        Value::Array(items) if items.len() == 1 => withhold_secrets(&mut items[0], path, notes),
        // A variable cannot hold a list.
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                withhold_secrets(item, &[path, &[(index + 1).to_string().as_str()]].concat(), notes);
            }
        }
        _ if reveals_secret(path, value) => {
            let name = format!("FOREBAY_{}", path.join("_").to_ascii_uppercase());
            let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
            notes.push(format!("{} holds a secret, which is not printed: set {name} to its value", path.join(".")));
            *value = format!("${{{name}}}").into();
        }
        _ => {}
    }
}

fn reveals_secret(path: &[&str], value: &Value) -> bool {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    // A variable or a file reveals nothing, but its default does.
    let visible =
        replace_references(&text, |_, default| Ok(default.unwrap_or(MASK).into())).unwrap_or_else(|_| text.clone());
    let is_written_out = |part: &str| !part.is_empty() && !part.contains(MASK);
    match path {
        ["backends", _, "url"] | ["server", "store" | "proxy"] | [_, _, "target"] => {
            secret_parts(&visible).any(is_written_out)
        }
        [_, _, "signing_secret", _, "until"] => false,
        ["tokens", _, "secret"]
        | ["sources", _, "secrets", ..]
        | [_, _, "signing_secret", ..]
        | [_, _, "headers", _] => is_written_out(&visible),
        ["backends", _, option @ ..] => {
            let option = option.join(".");
            ["password", "secret", "key.pem", "config"].iter().any(|word| option.contains(word))
                && is_written_out(&visible)
        }
        _ => false,
    }
}

/// A URL's password, or its lone user name, and each part of its query. Variables keep it from being parsed as a URL.
fn secret_parts(url: &str) -> impl Iterator<Item = &str> {
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let after_scheme = address.split_once("://").map_or(address, |(_, rest)| rest);
    let login = after_scheme.rsplit_once('@').map_or("", |(login, _)| login);
    query.split('&').chain([login.split_once(':').map_or(login, |(_, password)| password)])
}
