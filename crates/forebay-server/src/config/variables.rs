//! `${VAR}` and `${VAR|default}`.

/// Looks up a variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Replaces each variable once: what a variable holds is never scanned again. `$${` stands for `${`.
/// An error quotes nothing but a variable's name, since the text around it may be a secret.
pub fn substitute(text: &str, environment: Environment) -> Result<String, String> {
    const MALFORMED: &str = "a \"${\" starts no ${NAME} or ${NAME|default}; write \"$${\" to mean those characters";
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
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return Err(MALFORMED.into());
        }
        let value = environment(name).or(default.map(String::from));
        result.extend([before, &value.ok_or_else(|| format!("the environment variable {name} is not set"))?]);
        rest = after;
    }
    Ok(result + rest)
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
