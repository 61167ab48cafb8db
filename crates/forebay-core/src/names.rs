//! The names of topics and subscriptions, and guesses at what a misspelt one meant.

pub const NAME_LENGTH_MAX: usize = 200;

/// The topic on which each finding's raise and clear is published.
pub const FINDINGS_TOPIC: &str = "forebay.findings";
/// The topic of events from `forebay.publish` that their own topic would not take.
pub const REFUSED_TOPIC: &str = "forebay.refused";

/// Whether Forebay itself publishes there. Such a topic is on the store, and needs no declaration.
pub fn is_own_topic(name: &str) -> bool {
    name == FINDINGS_TOPIC || name == REFUSED_TOPIC
}

/// A name outside the allowed length or alphabet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a valid name: use 1 to {NAME_LENGTH_MAX} of A-Z a-z 0-9 . _ : -")]
pub struct BadName(String);

pub fn check_name(name: &str) -> Result<(), BadName> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._:-".contains(&byte);
    if (1..=NAME_LENGTH_MAX).contains(&name.len()) && name.bytes().all(allowed) {
        Ok(())
    } else {
        Err(BadName(name.chars().take(NAME_LENGTH_MAX + 1).collect()))
    }
}

/// The candidate that `wrong` is most likely a slip for, ignoring letter case; none if all are far from it.
pub fn nearest<'a>(wrong: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Edit distance is quadratic, and nothing this long is near a valid name.
    if wrong.len() > NAME_LENGTH_MAX {
        return None;
    }
    let lowered = wrong.to_lowercase();
    let tolerance = (wrong.len() / 3).clamp(1, 4);
    candidates
        .into_iter()
        .filter(|candidate| *candidate != wrong && candidate.len().abs_diff(wrong.len()) <= tolerance)
        .map(|candidate| (strsim::osa_distance(&lowered, &candidate.to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= tolerance)
        .min()
        .map(|(_, candidate)| candidate)
}

/// Whether two names are so alike that one is probably the other mistyped: they differ in letter case, in separators,
/// or by one slip. Names that differ in a digit, such as versions and shards, are meant to.
pub fn is_slip(one: &str, other: &str) -> bool {
    const LENGTH_MIN: usize = 4;
    if one == other || one.len().max(other.len()) > NAME_LENGTH_MAX || one.len().min(other.len()) < LENGTH_MIN {
        return false;
    }
    let keep = |name: &str, wanted: fn(&char) -> bool| name.to_lowercase().chars().filter(wanted).collect::<String>();
    let letters = |name| keep(name, |letter| letter.is_alphanumeric());
    // A last part of one letter, as in `shard-a`, is a label too.
    let label =
        |name: &str| name.rsplit(['-', '_', '.', ':']).next().filter(|part| part.len() == 1).map(str::to_lowercase);
    keep(one, char::is_ascii_digit) == keep(other, char::is_ascii_digit)
        && label(one) == label(other)
        && strsim::osa_distance(&letters(one), &letters(other)) <= 1
}

/// Says that there is no such topic or subscription, with a guess at which was meant.
pub fn not_found<'a>(noun: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    // Anyone can ask for a wrong name, and each guess takes about a microsecond.
    const GUESSES_MAX: usize = 2000;
    let hint = nearest(name, known.into_iter().take(GUESSES_MAX))
        .map(|twin| format!("; did you mean {twin}?"))
        .unwrap_or_default();
    format!("there is no {noun} named {name}{hint}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_to_their_alphabet_and_length() {
        assert!(check_name("shop::order-v1.a_b").is_ok());
        assert!(check_name(&"a".repeat(200)).is_ok());
        for bad in ["", "a b", "a/b", "é", &"a".repeat(201)] {
            assert!(check_name(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_slip_is_told_from_a_sibling() {
        for (one, other) in [("ordres", "orders"), ("order", "orders"), ("OrderPlaced", "order-placed")] {
            assert!(is_slip(one, other), "{one}");
        }
        for (one, other) in [("orders-v1", "orders-v2"), ("orders-eu", "orders-us"), ("shard-a", "shard-b"), ("t", "u")]
        {
            assert!(!is_slip(one, other), "{one}");
        }
    }

    #[test]
    fn a_slip_finds_its_twin_and_a_stranger_finds_none() {
        let topics = ["orders", "refunds"];
        assert_eq!(nearest("ordres", topics), Some("orders"));
        assert_eq!(nearest("REFUNDS", topics), Some("refunds"));
        assert_eq!(nearest("payroll", topics), None);
    }
}
