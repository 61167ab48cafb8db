//! Tables for people, and the server's own JSON for programs. Every cell is made harmless here.

use std::io::{self, Write};

use comfy_table::{CellAlignment, presets};
use serde::de::DeserializeOwned;

use super::CommandResult;
use super::text::harmless;
use crate::client::Reply;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Format {
    /// Print the server's answer as JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// The answer as it came, or as `render` words it.
    pub fn text<T: DeserializeOwned>(self, reply: &Reply, render: impl FnOnce(T) -> String) -> CommandResult<String> {
        let answer = reply.json()?;
        Ok(if self.json { String::from_utf8_lossy(&reply.body).into_owned() } else { render(answer) })
    }

    pub fn print<T: DeserializeOwned>(self, reply: &Reply, render: impl FnOnce(T) -> String) -> CommandResult {
        print(&self.text(reply, render)?)
    }
}

pub fn print(text: &str) -> CommandResult {
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}

/// A remark beside the output, which a program reading the output does not see.
pub fn remark(text: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(text));
}

/// Columns that never wrap, so that an id can be copied whole. A heading that begins with `>` is aligned right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = grid(rows);
    table.set_header(headings.map(|heading| heading.trim_start_matches('>')));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// A label and a value on each line.
pub fn fields<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    grid(pairs.into_iter().map(|(label, value)| [label.to_owned(), value])).trim_fmt()
}

fn grid<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING).add_rows(rows.into_iter().map(|row| row.map(|cell| harmless(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table
}

/// The parts that have text, with a blank line between them.
pub fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}
