//! `forward_attributes`: which of an event's attributes a push carries.

use serde_json::Value;

use super::kinds::{Kind, texts};
use super::units::quote;

const GLOBS_MAX: usize = 64;
const GLOB_BYTES_MAX: usize = 128;

/// Globs of attributes' names. They are matched as they stand, so a subscription's list costs only its text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttributeGlobs(Box<[String]>);

impl AttributeGlobs {
    /// A list that only excludes allows the rest, and an empty one nothing.
    pub fn allows(&self, name: &str) -> bool {
        let mut included = self.0.iter().filter(|glob| !glob.starts_with('!')).peekable();
        let is_included = match included.peek() {
            Some(_) => included.any(|glob| matches(glob, name)),
            None => !self.0.is_empty(),
        };
        is_included && !self.0.iter().filter_map(|glob| glob.strip_prefix('!')).any(|glob| matches(glob, name))
    }
}

/// Letter case does not count, as in the headers that attributes become.
fn matches(glob: &str, name: &str) -> bool {
    let (mut glob, mut name) = (glob.chars(), name.chars());
    // What follows the last `*`, and the part of the name that the `*` has not taken.
    let mut star = None;
    loop {
        match glob.next() {
            Some('*') => star = Some((glob.clone(), name.clone())),
            wanted => match (wanted, name.next()) {
                (None, None) => return true,
                (Some(wanted), Some(letter)) if wanted == '?' || wanted.eq_ignore_ascii_case(&letter) => {}
                _ => {
                    let Some((after_star, rest)) = &mut star else { return false };
                    if rest.next().is_none() {
                        return false;
                    }
                    (glob, name) = (after_star.clone(), rest.clone());
                }
            },
        }
    }
}

pub(super) struct Globs;

impl Kind for Globs {
    type Read = AttributeGlobs;

    fn read(&self, value: &Value) -> Result<AttributeGlobs, String> {
        let globs = texts(self, value, GLOBS_MAX)?;
        for glob in &globs {
            if !(1..=GLOB_BYTES_MAX).contains(&glob.strip_prefix('!').unwrap_or(glob).len()) {
                return Err(format!("{} is not a glob of 1 to {GLOB_BYTES_MAX} bytes", quote(glob)));
            }
            if let Some(mark) = glob.chars().find(|letter| "[]{}\\".contains(*letter) || letter.is_control()) {
                return Err(format!("{} holds {mark:?}; the wildcards are * and ?", quote(glob)));
            }
        }
        Ok(AttributeGlobs(globs.into()))
    }

    fn show(&self, globs: &AttributeGlobs, _: Option<&str>) -> Value {
        globs.0.to_vec().into()
    }

    fn takes(&self) -> String {
        format!("a list of up to {GLOBS_MAX} globs")
    }
}
