//! Generates docs/reference/cli.md from the commands' help, and fails when the page is stale.

use std::path::Path;

use clap::{Arg, Args, Command, CommandFactory};

use super::Cli;
use super::connection::ConnectionArgs;

const INTRODUCTION: &str = include_str!("reference_introduction.md");

fn reference_page() -> String {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let mut connection = ConnectionArgs::augment_args(Command::new("connection"));
    connection.build();
    let mut page = format!("{INTRODUCTION}{}", arguments(connection.get_arguments()));
    page += "\n## Commands\n\n| Command | Does |\n| --- | --- |\n";
    let commands = leaves(&root);
    for command in &commands {
        let (name, about) = (command.get_bin_name().unwrap(), command.get_about().unwrap().to_string());
        page += &format!("| [`{name}`](#{}) | {} |\n", name.replace(' ', "-"), cell(&about));
    }
    for command in commands {
        let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
        let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
        page += &format!("\n### {}\n\n{}.\n\n", command.get_bin_name().unwrap(), about.trim_end_matches('.'));
        page += &format!("```text\n{usage}\n```\n");
        let own = arguments(command.get_arguments().filter(|arg| !connection.get_arguments().any(|one| one == *arg)));
        if !own.is_empty() {
            page += &format!("\n{own}");
        }
    }
    page
}

fn leaves(command: &Command) -> Vec<&Command> {
    let children: Vec<_> = command.get_subcommands().filter(|child| !child.is_hide_set()).flat_map(leaves).collect();
    if children.is_empty() { vec![command] } else { children }
}

fn arguments<'a>(arguments: impl Iterator<Item = &'a Arg>) -> String {
    let rows: String = arguments.filter(|arg| !arg.is_hide_set() && arg.get_id() != "help").map(row).collect();
    if rows.is_empty() { rows } else { format!("| Argument | Default | Meaning |\n| --- | --- | --- |\n{rows}") }
}

fn row(arg: &Arg) -> String {
    let short = arg.get_short().map(|short| format!("`-{short}`, ")).unwrap_or_default();
    let defaults = arg.get_env().into_iter().chain(arg.get_default_values().iter().map(AsRef::as_ref));
    let defaults: Vec<_> = defaults.map(|default| format!("`{}`", default.display())).collect();
    let takes_values = arg.get_action().takes_values();
    let default = if takes_values { defaults.join(", else ") } else { String::new() };
    let help = arg.get_long_help().or(arg.get_help()).unwrap_or_else(|| panic!("{arg} has no help"));
    let mut help = format!("{}.", cell(&help.to_string()).trim_end_matches('.'));
    let choices: Vec<_> = arg.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())).collect();
    if takes_values && !choices.is_empty() {
        help += &format!(" One of {}.", choices.join(", "));
    }
    format!("| {short}`{arg}` | {default} | {help} |\n")
}

fn cell(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|")
}

#[test]
fn the_reference_page_matches_the_help() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference/cli.md");
    let page = reference_page();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(&path).unwrap() == page, "{} is stale: rerun with UPDATE_DOCS=1", path.display());
}
