//! A finding's advice, worded as a command or as a line of the file.

use serde_json::Value;

use super::advice::{Advice, Fault};

/// A topic or a subscription, and whether the file declares it.
#[derive(Clone, Copy)]
pub(super) struct Definition<'a> {
    pub name: &'a str,
    pub declared: bool,
}

/// What a finding's advice applies to.
#[derive(Clone, Copy, Default)]
pub(super) struct Definitions<'a> {
    pub subscription: Option<Definition<'a>>,
    /// `None` for a subscription with several.
    pub topic: Option<Definition<'a>>,
}

impl Definitions<'_> {
    /// Only if the main step is one that a command can take, or a redrive is all that is left after it.
    pub fn command(self, advice: &[Advice]) -> Option<String> {
        let on_subscription =
            |action: &str| Some(format!("forebay {action} {}", name_argument(self.subscription?.name)));
        match advice.first()? {
            Advice::Resume => on_subscription("subscriptions resume"),
            Advice::Redrive => on_subscription("dlq redrive"),
            // Run too early, it only makes the same dead letters again.
            Advice::Mend(_) if advice.contains(&Advice::Redrive) => on_subscription("dlq redrive"),
            Advice::Park(id) => Some(format!("{} {}", on_subscription("subscriptions park")?, shell_word(id))),
            // Whether order matters is for the reader to decide.
            Advice::Subscription { key: "order_by", value } if value == "none" => None,
            Advice::Subscription { .. } | Advice::Topic { .. } => {
                let set = |(table, definition, settings): (&str, Option<Definition>, Vec<(&str, &Value)>)| {
                    let name = name_argument(definition.filter(|definition| !definition.declared)?.name);
                    let pairs: Vec<_> = settings.into_iter().map(|(key, value)| setting_argument(key, value)).collect();
                    Some(format!("forebay {table} set {name} {}", pairs.join(" ")))
                };
                self.settings(advice).map(set).collect::<Option<Vec<_>>>().map(|commands| commands.join(" && "))
            }
            _ => None,
        }
    }

    /// The sentence that says where in the file the advice is followed, if that is where.
    pub fn lines_in_file(self, fix: &str, advice: &[Advice]) -> Option<String> {
        let line = |(key, value): (&str, &Value)| match value {
            Value::Null => format!("remove {key}"),
            value => format!("set `{key} = {value}`"),
        };
        let lines = |(table, definition, settings): (&str, Option<Definition>, Vec<(&str, &Value)>)| {
            let heading = heading(table, definition.filter(|definition| definition.declared)?.name);
            Some(format!("{} under {heading}", settings.into_iter().map(line).collect::<Vec<_>>().join(" and ")))
        };
        let lines: Vec<String> = self.settings(advice).filter_map(lines).collect();
        if !lines.is_empty() {
            return Some(format!("In the file, {}; SIGHUP reloads it.", lines.join(", and ")));
        }
        let key = match advice.first()? {
            Advice::Undo(key) => key,
            Advice::Mend(Fault::Credentials) => "headers",
            Advice::Mend(Fault::Url | Fault::Dns) => "target",
            Advice::Mend(Fault::Certificate) => "target_ca",
            Advice::Mend(Fault::Filter) => "filter",
            Advice::Mend(Fault::OrderPath) => "order_by",
            _ => return None,
        };
        let heading = heading("subscriptions", self.subscription.filter(|definition| definition.declared)?.name);
        fix.contains(key).then(|| format!("In the file, {key} goes under {heading}; SIGHUP reloads it."))
    }

    /// The settings that the advice sets, for the topic and for the subscription.
    fn settings<'a>(
        self,
        advice: &'a [Advice],
    ) -> impl Iterator<Item = (&'static str, Option<Definition<'a>>, Vec<(&'a str, &'a Value)>)>
    where
        Self: 'a,
    {
        let (mut of_topic, mut of_subscription) = (Vec::new(), Vec::new());
        for step in advice {
            match step {
                Advice::Topic { key, value } => of_topic.push((*key, value)),
                Advice::Subscription { key, value } => of_subscription.push((*key, value)),
                _ => {}
            }
        }
        let tables = [("topics", self.topic, of_topic), ("subscriptions", self.subscription, of_subscription)];
        tables.into_iter().filter(|(.., settings)| !settings.is_empty())
    }
}

fn heading(table: &str, name: &str) -> String {
    if name.contains(['.', ':']) { format!("[{table}.\"{name}\"]") } else { format!("[{table}.{name}]") }
}

/// Names need no quotes, but one may look like an option.
fn name_argument(name: &str) -> String {
    if name.starts_with('-') { format!("-- {name}") } else { name.into() }
}

fn setting_argument(key: &str, value: &Value) -> String {
    let reads_as_text = |text: &str| {
        text.chars().all(|letter| letter.is_ascii_alphanumeric()) && serde_json::from_str::<Value>(text).is_err()
    };
    shell_word(&match value {
        Value::Null => format!("{key}="),
        Value::String(text) if !text.is_empty() && reads_as_text(text) => format!("{key}={text}"),
        value => format!("{key}={value}"),
    })
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._:-=/@".contains(letter));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn definitions(name: &str, declared: bool) -> Definitions<'_> {
        let definition = Some(Definition { name, declared });
        Definitions { subscription: definition, topic: definition }
    }

    #[test]
    fn a_setting_is_a_command_unless_the_file_declares_it() {
        let advice = [Advice::topic("partitions", 12), Advice::subscription("timeout", "2m")];
        let command = "forebay topics set a.b partitions=12 && forebay subscriptions set a.b timeout=2m";
        assert_eq!(definitions("a.b", false).command(&advice).as_deref(), Some(command));
        assert_eq!(definitions("a.b", false).lines_in_file("", &advice), None);
        assert_eq!(definitions("a.b", true).command(&advice), None);
        let lines = definitions("a.b", true).lines_in_file("", &advice).unwrap();
        assert!(lines.contains(r#"`timeout = "2m"` under [subscriptions."a.b"]"#), "{lines}");
    }

    #[test]
    fn a_value_stays_one_word_of_the_command() {
        let command = definitions("-s", false).command(&[Advice::subscription("filter", "key == '$(x)'")]).unwrap();
        assert_eq!(command, r#"forebay subscriptions set -- -s 'filter="key == '\''$(x)'\''"'"#);
    }
}
