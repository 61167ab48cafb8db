//! Numbers, times and users' text, written for a person at a terminal.

use std::fmt::Write;

use forebay::Timestamp;
pub use forebay_core::diagnosis::words::{count, counted};

/// In a table.
pub const KEY_CHARACTERS_MAX: usize = 24;

/// One line, with whatever could move the cursor or reorder the line written as an escape.
pub fn harmless(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            let _ = write!(shown, "{}", character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// As [`harmless`], but line ends stay.
pub fn harmless_lines(text: &str) -> String {
    text.lines().map(harmless).collect::<Vec<_>>().join("\n")
}

/// At most `characters` of `text`, with a mark where it was cut.
pub fn shortened(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

pub fn rate(per_second: f64) -> String {
    if per_second > 0.0 && per_second < 10.0 { format!("{per_second:.1}") } else { count(per_second.round() as u64) }
}

/// A length of time in its two largest units.
pub fn span(seconds: f64) -> String {
    let whole = seconds as u64;
    match whole {
        _ if seconds < 0.0005 => "0s".into(),
        0 => format!("{:.0}ms", seconds * 1000.0),
        1..10 => format!("{seconds:.1}s"),
        10..60 => format!("{whole}s"),
        60..3600 => format!("{}m {}s", whole / 60, whole % 60),
        3600..86_400 => format!("{}h {}m", whole / 3600, whole % 3600 / 60),
        _ => format!("{}d {}h", whole / 86_400, whole % 86_400 / 3600),
    }
}

/// `now` is the server's, so that a wrong clock here does no harm.
pub fn ago(time: Option<Timestamp>, now: Timestamp) -> String {
    time.map_or_else(|| "never".into(), |time| format!("{} ago", span(now.since(time).as_secs_f64())))
}

/// To the second.
pub fn time(time: Timestamp) -> String {
    humantime::format_rfc3339_seconds(time.into()).to_string()
}

pub fn or_dash(text: Option<String>) -> String {
    text.filter(|text| !text.is_empty()).unwrap_or_else(|| "-".into())
}

/// A variant's name as the API writes it.
pub fn word(variant: impl serde::Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_direction_marks_are_shown_and_other_text_is_kept() {
        assert_eq!(harmless("a\x1b[2J\r\n\u{9b}\u{202e}é\"\\"), "a\\u{1b}[2J\\r\\n\\u{9b}\\u{202e}é\"\\");
    }

    #[test]
    fn text_is_cut_between_characters() {
        assert_eq!((shortened("ééé", 2), shortened("ééé", 3)), ("éé…".into(), "ééé".into()));
    }

    #[test]
    fn a_span_has_its_two_largest_units() {
        let spans = [0.0, 0.25, 4.21, 41.9, 75.0, 7260.0, 604_799.0].map(span);
        assert_eq!(spans, ["0s", "250ms", "4.2s", "41s", "1m 15s", "2h 1m", "6d 23h"]);
    }
}
