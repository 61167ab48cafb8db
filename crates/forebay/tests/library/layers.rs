//! The library's modules depend one way; docs/architecture.md gives each layer's job.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// From the top. A module may use only those in later rows.
const LAYERS: &[&[&str]] = &[
    &["api"],
    &["reconcile"],
    &["ownership", "monitor", "repair", "sequencer"],
    &["announce", "saved_findings"],
    &["subscription"],
    &["publish"],
    &["topic"],
    &["push", "history", "audit"],
    &["backends", "catch_up", "cloudevents", "config", "records", "handler", "outbox", "schema", "transport", "wire"],
    &["signatures", "spans"],
    &["compute", "error", "memory", "server_id", "types"],
];

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&module))
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// The modules that a file names from the crate's root, `depth` levels above it. Of what the root exports, only
/// `Forebay` comes from a layer above the lowest ones.
fn imports(source: &str, depth: usize) -> BTreeSet<&str> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let mut found = BTreeSet::new();
    for root in ["crate::".to_owned(), "super::".repeat(depth)] {
        for path in code.split(&root).skip(1) {
            let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
            let named = if path.starts_with('{') { path.split(';').next() } else { path.split(|l| !is_word(l)).next() };
            found.extend(named.unwrap().split(|letter| !is_word(letter)));
        }
    }
    found
        .into_iter()
        .map(|name| if name == "Forebay" { "api" } else { name })
        .filter(|name| layer_of(name).is_some())
        .collect()
}

fn violations<'a>(module: &str, source: &'a str, depth: usize) -> Vec<&'a str> {
    let layer = layer_of(module).unwrap_or_else(|| panic!("give the module {module} a place in LAYERS"));
    imports(source, depth).into_iter().filter(|used| *used != module && layer_of(used) <= Some(layer)).collect()
}

#[test]
fn no_module_uses_one_above_or_beside_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files: Vec<_> = sources(&root).into_iter().filter(|file| !file.ends_with("lib.rs")).collect();
    assert!(files.len() > 20);
    for file in files {
        let path = file.strip_prefix(&root).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap();
        let depth = path.iter().filter(|part| *part != "mod").count();
        let source = std::fs::read_to_string(&file).unwrap();
        let source = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
        assert_eq!(violations(module, &source, depth), [""; 0], "{} goes against the layers", file.display());
    }
}

#[test]
fn each_way_of_writing_such_an_import_is_seen() {
    for line in [
        "use crate::subscription::Subscription;",
        "use crate::{Error, subscription::Message};",
        "let x = crate::subscription::start();",
        "use super::super::subscription;",
    ] {
        assert_eq!(violations("topic", line, 2), ["subscription"], "{line}");
    }
    assert_eq!(violations("topic", "use crate::{Error, Forebay};", 1), ["api"]);
    assert_eq!(violations("monitor", "use crate::ownership::Claimant; use crate::topic::Topic;", 1), ["ownership"]);
}
