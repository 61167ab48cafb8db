//! The parts of a finding that come from events. Only those who may read the events are shown them.
//!
//! A rule marks such a part with [`private`], and gives what to say in its place. The marks are control characters,
//! which [`quoted`] escapes, so no event can forge one.

use super::words::quoted;
use crate::cause::Cause;

const START: char = '\u{1}';
const OTHERWISE: char = '\u{2}';
const END: char = '\u{3}';
const WITHHELD: &str = "(withheld)";

fn private(text: &str, otherwise: &str) -> String {
    format!("{START}{}{OTHERWISE}{otherwise}{END}", quoted(text))
}

/// A key, or another value from an event.
pub(super) fn event_value(value: &str) -> String {
    private(value, WITHHELD)
}

/// Words that name what is in events. The caller has escaped what it quotes, and put that in quotes or backticks.
pub(super) fn event_words(words: &str, otherwise: &str) -> String {
    format!("{START}{words}{OTHERWISE}{otherwise}{END}")
}

/// A failure's whole text, and the same without the consumer's words.
pub(super) fn failure(text: &str, without_answer: &str) -> String {
    private(text, &quoted(without_answer))
}

/// A failure of which only the whole text was kept, with its cause and status.
pub(super) fn stored_failure(text: &str, cause: Option<Cause>, status: Option<u16>) -> String {
    let otherwise = match (cause, status) {
        (_, Some(status)) => format!("HTTP {status}"),
        (Some(cause), None) => format!("the cause {cause}"),
        (None, None) => "an error".into(),
    };
    private(text, &otherwise)
}

/// The sentences in full, and without their private parts if that differs.
pub(super) fn separate(sentences: [String; 3]) -> ([String; 3], Option<Box<[String; 3]>>) {
    if !sentences.iter().any(|sentence| sentence.contains(START)) {
        return (sentences, None);
    }
    let without = |opening, closing| sentences.each_ref().map(|sentence| leave_out(sentence, opening, closing));
    let (full, redacted) = (without(OTHERWISE, END), without(START, OTHERWISE));
    let redacted = (redacted != full).then(|| Box::new(redacted));
    (full, redacted)
}

fn leave_out(sentence: &str, opening: char, closing: char) -> String {
    let mut is_kept = true;
    let keeps = |letter: &char| {
        is_kept = (is_kept || *letter == closing) && *letter != opening;
        is_kept && ![START, OTHERWISE, END].contains(letter)
    };
    sentence.chars().filter(keeps).collect()
}

/// For a sentence that was stored without marks: all that it quotes may be from an event.
pub(super) fn without_quotes(sentence: &str, quotes: &[char]) -> String {
    match (sentence.find(quotes), sentence.rfind(quotes)) {
        (Some(first), Some(last)) => format!("{}{WITHHELD}{}", &sentence[..first], &sentence[last + 1..]),
        _ => sentence.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_cannot_end_its_own_mark() {
        let why = format!("Key {} fails with {}.", event_value("a\u{2}b\u{3}c"), failure("HTTP 500: c", "HTTP 500"));
        let ([_, full, _], redacted) = separate([String::new(), why, String::new()]);
        assert_eq!(full, r#"Key "a\u{2}b\u{3}c" fails with "HTTP 500: c"."#);
        assert_eq!(redacted.unwrap()[1], r#"Key (withheld) fails with "HTTP 500"."#);
    }
}
