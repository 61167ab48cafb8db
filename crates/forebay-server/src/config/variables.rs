//! `${VAR}`, `${file:PATH}`, and either with `|default`.

use std::io::ErrorKind;
use std::path::Path;

use super::files::read_text;

const FILE: &str = "file:";
const MALFORMED: &str =
    "a \"${\" starts no ${NAME}, ${NAME|default} or ${file:PATH}; write \"$${\" to mean those characters";

/// Looks up a variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Replaces each reference with what `resolve` makes of its name and its default. That is never scanned again, and
/// `$${` stands for `${`. An error quotes nothing but a name, since the text around it may be a secret.
pub fn replace_references(
    text: &str,
    resolve: impl Fn(&str, Option<&str>) -> Result<String, String>,
) -> Result<String, String> {
    let mut result = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            result.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (inside, after) = after.split_once('}').ok_or(MALFORMED)?;
        let (name, default) = inside.split_once('|').map_or((inside, None), |(name, default)| (name, Some(default)));
        result.extend([before, &resolve(name, default)?]);
        rest = after;
    }
    Ok(result + rest)
}

/// Replaces variables alone, as other products' files have them.
pub fn substitute(text: &str, environment: Environment) -> Result<String, String> {
    replace_references(text, |name, default| {
        environment(check_variable(name)?).or(default.map(String::from)).ok_or_else(|| unset(name))
    })
}

/// Replaces variables and files, as `forebay.toml` has them. A relative path starts at `base_dir`.
pub(super) fn substitute_with_files(text: &str, environment: Environment, base_dir: &Path) -> Result<String, String> {
    replace_references(text, |name, default| match (name.strip_prefix(FILE), default) {
        (Some(path), _) if path.is_empty() || path.contains("${") => Err(MALFORMED.into()),
        (Some(path), _) => read_secret(&base_dir.join(path), default),
        // A `LOG_FILE` that is meant for something else must not beat the default of `${LOG|info}`.
        (None, Some(default)) => Ok(environment(check_variable(name)?).unwrap_or(default.into())),
        (None, None) => variable_or_file(check_variable(name)?, environment)?.ok_or_else(|| unset(name)),
    })
}

/// The variable; if it is unset or empty, what is in the file that `NAME_FILE` names.
pub fn variable_or_file(name: &str, environment: Environment) -> Result<Option<String>, String> {
    let value = environment(name);
    match environment(&format!("{name}_FILE")).filter(|path| !path.is_empty()) {
        Some(path) if value.as_deref().is_none_or(str::is_empty) => {
            read_secret(Path::new(&path), None).map(Some).map_err(|why| format!("{name}_FILE: {why}"))
        }
        _ => Ok(value),
    }
}

/// The file without its final line breaks, or `default` if there is no such file.
fn read_secret(path: &Path, default: Option<&str>) -> Result<String, String> {
    match (read_text(path), default) {
        (Ok(text), _) => match text.trim_end_matches(['\r', '\n']) {
            // It may be in the middle of being rewritten.
            "" => Err(format!("the file {} is empty", path.display())),
            secret => Ok(secret.into()),
        },
        (Err(error), Some(default)) if error.kind() == ErrorKind::NotFound => Ok(default.into()),
        (Err(error), _) => Err(format!("the file {} cannot be read: {error}", path.display())),
    }
}

fn check_variable(name: &str) -> Result<&str, &'static str> {
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_name { Ok(name) } else { Err(MALFORMED) }
}

fn unset(name: &str) -> String {
    format!("the environment variable {name} is not set")
}

/// Text that [`substitute`] turns back into `text`.
pub fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(text: &str) -> Result<String, String> {
        let known = [("HOST", "db"), ("EMPTY", ""), ("ODD", "${HOST}")];
        substitute(text, &|name| known.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).into()))
    }

    #[test]
    fn a_variable_beats_its_default_even_when_empty() {
        assert_eq!(expand("${HOST|x}:${PORT|1|2}/${EMPTY|y}${NONE|}").unwrap(), "db:1|2/");
    }

    #[test]
    fn a_value_is_not_scanned_again() {
        assert_eq!(expand("${ODD}").unwrap(), "${HOST}");
    }

    #[test]
    fn escaped_text_comes_back_as_it_was() {
        for text in ["${HOST}", "$${HOST}", "a$b${", "$$${}"] {
            assert_eq!(expand(&escape(text)).unwrap(), text);
        }
    }

    #[test]
    fn an_error_names_the_variable_and_quotes_nothing_else() {
        assert_eq!(expand("hunter2${NONE}").unwrap_err(), "the environment variable NONE is not set");
        for malformed in ["${hunter2", "${}", "${HOST:-hunter2}"] {
            assert!(!expand(malformed).unwrap_err().contains("hunter2"));
        }
    }
}
