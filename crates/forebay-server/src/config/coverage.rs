//! Whether one list of globs allows every name that another does.
//!
//! Both lists are run side by side as automata, over every name at once, in search of one that only the second allows.

use std::collections::{BTreeSet, HashSet};

use forebay_core::names::check_name;

use super::patterns::{NamePatterns, alternatives};

/// Moves of one position over one letter. Globs that people write take a few thousand.
const MOVES_MAX: usize = 5_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// One letter of this set, which has a bit for each ASCII character.
    One(u128),
    Star,
    End {
        is_asked: bool,
        excludes: bool,
    },
}

pub fn covers(held: &[String], asked: &[String]) -> Result<bool, String> {
    let is_name = |glob: &String| check_name(glob).is_ok();
    if asked.iter().all(is_name) {
        let held = NamePatterns::new(held)?;
        return Ok(asked.iter().all(|name| held.allows(name)));
    }
    let (mut steps, mut starts) = (Vec::new(), Vec::new());
    for (is_asked, pattern) in held.iter().map(|glob| (false, glob)).chain(asked.iter().map(|glob| (true, glob))) {
        for glob in alternatives(pattern.strip_prefix('!').unwrap_or(pattern))? {
            starts.push(steps.len());
            steps.extend(steps_of(&glob));
            steps.push(Step::End { is_asked, excludes: pattern.starts_with('!') });
        }
        if steps.len() > MOVES_MAX {
            break;
        }
    }
    let letters: Vec<u8> = (0..128).filter(|letter| check_name(&char::from(*letter).to_string()).is_ok()).collect();
    let (mut open, mut seen, mut moves) = (vec![past_stars(&steps, starts)], HashSet::new(), 0);
    while let Some(positions) = open.pop() {
        moves += positions.len() * letters.len();
        if moves.max(steps.len()) > MOVES_MAX {
            return Err("these globs are too intricate to compare with the maker's; write simpler ones".into());
        }
        for letter in &letters {
            let moved = positions.iter().filter_map(|&at| match steps[at] {
                Step::Star => Some(at),
                Step::One(set) if set >> letter & 1 == 1 => Some(at + 1),
                _ => None,
            });
            let next = past_stars(&steps, moved);
            let ends = |is_asked, excludes| next.iter().any(|&at| steps[at] == Step::End { is_asked, excludes });
            let allows = |is_asked| ends(is_asked, false) && !ends(is_asked, true);
            if allows(true) && !allows(false) {
                return Ok(false);
            }
            if seen.insert(next.clone()) {
                open.push(next);
            }
        }
    }
    Ok(true)
}

/// These positions, and those after a star that matches nothing.
fn past_stars(steps: &[Step], positions: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
    let reach = |at: usize| at..=at + steps[at..].iter().take_while(|step| **step == Step::Star).count();
    positions.into_iter().flat_map(reach).collect()
}

/// Of a valid glob without braces.
fn steps_of(glob: &str) -> Vec<Step> {
    let bit = |letter: u8| 1u128.checked_shl(letter.into()).unwrap_or(0);
    let (mut steps, mut rest) = (Vec::new(), glob.as_bytes());
    loop {
        let step;
        (step, rest) = match rest {
            [] => return steps,
            [b'*', rest @ ..] => (Step::Star, rest),
            [b'?', rest @ ..] => (Step::One(u128::MAX), rest),
            [b'[', class @ ..] => {
                let is_negated = matches!(class.first(), Some(b'!' | b'^'));
                let (mut set, mut class) = (0, &class[usize::from(is_negated)..]);
                // A `]` that comes first is a member.
                while let [first, after @ ..] = class
                    && (*first != b']' || set == 0)
                {
                    let last;
                    (last, class) = match after {
                        [b'-', last, after @ ..] if *last != b']' => (last, after),
                        _ => (first, after),
                    };
                    set = (*first..=*last).fold(set | 1, |set, letter| set | bit(letter));
                }
                (Step::One(if is_negated { !set } else { set }), class.get(1..).unwrap_or_default())
            }
            [b'\\', letter, rest @ ..] | [letter, rest @ ..] => (Step::One(bit(*letter)), rest),
        };
        steps.push(step);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(globs: &str) -> Vec<String> {
        globs.split_whitespace().map(String::from).collect()
    }

    #[test]
    fn a_list_covers_just_those_that_allow_no_more() {
        for (held, asked, expected) in [
            ("ep-*", "ep-1 ep-2*", true),
            ("ep-*", "ep*", false),
            ("ep-?", "ep-*", false),
            ("ep-?*", "ep-*", false),
            ("?*", "*", true),
            ("a-* b-*", "{a,b}-[0-9]", true),
            ("ep-[0-4] ep-[5-9]", "ep-[0-9]", true),
            ("ep-[!7]", "ep-?", false),
            ("ep-* !ep-7", "ep-*", false),
            ("ep-* !ep-7", "ep-7", false),
            ("ep-* !ep-7", "ep-* !ep-7*", true),
            ("", "*", false),
            ("", "", true),
        ] {
            assert_eq!(covers(&list(held), &list(asked)), Ok(expected), "{asked} within {held}");
        }
    }

    #[test]
    fn it_agrees_with_trying_every_short_name() {
        let mut random = fastrand::Rng::with_seed(19);
        let mut globs = || -> Vec<String> {
            let pieces = ["a", "b", "*", "?", "[ab]", "[!a]"];
            let mut glob =
                |mark: &str| (0..random.usize(1..=3)).fold(mark.to_owned(), |glob, _| glob + pieces[random.usize(..6)]);
            vec![glob(""), glob(""), glob("!")]
        };
        let mut names = vec![String::new()];
        for index in 0..364 {
            let longer = ["a", "b", "c"].map(|letter| format!("{}{letter}", names[index]));
            names.extend(longer);
        }
        for _ in 0..60 {
            let (held, asked) = (globs(), globs());
            let [holds, asks] = [&held, &asked].map(|globs| NamePatterns::new(globs).unwrap());
            let expected = names[1..].iter().all(|name| holds.allows(name) || !asks.allows(name));
            assert_eq!(covers(&held, &asked), Ok(expected), "{asked:?} within {held:?}");
        }
    }

    #[test]
    fn globs_that_would_take_too_long_are_refused() {
        let intricate = list(&format!("*a{}", "?".repeat(40)));
        assert!(covers(&list("*"), &intricate).unwrap_err().contains("intricate"));
    }
}
