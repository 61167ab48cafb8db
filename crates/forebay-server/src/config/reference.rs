//! Prints the reference pages from the tables that the code runs on, and fails when the committed ones differ.

use std::collections::BTreeSet;
use std::path::Path;

use forebay_core::capability::{BackendKind, TABLE};
use forebay_core::filter::{NESTING_MAX, SOURCE_BYTES_MAX};
use forebay_core::settings::key::Key;
use forebay_core::settings::{SOURCE_KEYS, keys, profiles};

use super::{Document, Draft, SCOPE_KEYS, SERVER_KEYS, TOKEN_KEYS};

const CAPABILITIES: &str = "# What each back end supports

<!-- Generated from crates/forebay-core/src/capability.rs.
     To rewrite it: UPDATE_DOCS=1 cargo test -p forebay-server --lib reference -->

A setting or a request that a back end cannot honour is refused by name. The one exception is a profile's `history`:
a back end that cannot trim keeps more.

{capabilities}
## Options

These go in `[backends.NAME]`, beside `url`. Kafka also takes any other property of librdkafka.

{options}";

fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let head = [header.iter().map(|title| title.to_string()).collect(), vec!["---".into(); header.len()]];
    head.into_iter().chain(rows).map(|cells| line(&cells)).collect()
}

fn code(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{}`", text.trim_matches('"')) }
}

fn key_rows<S>(keys: &[Key<S>]) -> Vec<Vec<String>> {
    keys.iter().map(|key| vec![code(key.name), code(key.default), (key.takes)(), key.meaning.into()]).collect()
}

fn key_table(rows: Vec<Vec<String>>) -> String {
    table(&["Key", "Default", "Takes", "Meaning"], rows)
}

fn profile_table() -> String {
    let names: BTreeSet<&String> = profiles::BUILT_IN.iter().flat_map(|(_, keys)| keys.keys()).collect();
    let row = |key: &String| {
        let values = profiles::BUILT_IN.iter().map(|(_, keys)| keys.get(key).map(|value| code(&value.to_string())));
        [code(key)].into_iter().chain(values.map(Option::unwrap_or_default)).collect()
    };
    table(&["Key"].into_iter().chain(profiles::built_in_names()).collect::<Vec<_>>(), names.into_iter().map(row))
}

fn configuration_page() -> String {
    include_str!("reference_configuration.md")
        .replace("{server}", &key_table([key_rows(SERVER_KEYS), key_rows(keys::ENGINE)].concat()))
        .replace("{tokens}", &key_table([key_rows(TOKEN_KEYS), key_rows(SCOPE_KEYS)].concat()))
        .replace("{sources}", &key_table(key_rows(SOURCE_KEYS)))
        .replace("{topics}", &key_table(key_rows(keys::TOPIC)))
        .replace("{subscriptions}", &key_table(key_rows(keys::SUBSCRIPTION)))
        .replace("{profiles}", &profile_table())
        .replace("{filter_bytes}", &SOURCE_BYTES_MAX.to_string())
        .replace("{filter_nesting}", &NESTING_MAX.to_string())
}

fn capabilities_page() -> String {
    let support = TABLE.iter().map(|row| {
        let marks = BackendKind::ALL.map(|kind| if kind.supports(row.capability) { "yes" } else { "no" });
        [row.what].into_iter().chain(marks).map(String::from).collect()
    });
    let options = BackendKind::ALL.into_iter().flat_map(|kind| {
        kind.options().iter().map(move |option| vec![kind.to_string(), code(option.name), option.meaning.into()])
    });
    CAPABILITIES
        .replace("{capabilities}", &table(&["", "Embedded", "PostgreSQL", "Redis", "RabbitMQ", "Kafka"], support))
        .replace("{options}", &table(&["Back end", "Option", "Meaning"], options))
}

#[test]
fn the_reference_pages_match_the_code() {
    for (name, page) in [("configuration.md", configuration_page()), ("capabilities.md", capabilities_page())] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference").join(name);
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&path, &page).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap() == page, "{name} is stale: rerun with UPDATE_DOCS=1");
    }
}

#[test]
fn the_examples_on_the_reference_page_load_without_a_warning() {
    let page = configuration_page();
    let examples: String = page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    let draft = Draft::from(Document::parse_toml(Path::new("forebay.toml"), &examples).unwrap());
    let loaded = draft.load(&|_| None).unwrap();
    assert!(loaded.engine.subscriptions["billing"].contains_key("filter"));
    assert_eq!(loaded.warnings, [""; 0]);
}
