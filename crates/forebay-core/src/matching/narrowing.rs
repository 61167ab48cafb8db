//! Holding one `match` within another, as a token's `match` holds its subscriptions'.

use serde_json::Value;

use super::{Condition, Match};

impl Match {
    /// Whether `wider` accepts every event that this does.
    pub fn is_within(&self, wider: &Self) -> bool {
        wider.conditions().all(|wide| self.conditions().any(|own| own.name == wide.name && is_within(own, wide)))
    }

    /// `stated`, with the conditions of `pin` on the attributes that it leaves out. The error says why that is too large.
    pub fn filled(stated: Option<&Self>, pin: &Self) -> Result<Self, String> {
        let tables = [pin].into_iter().chain(stated).map(Self::to_value);
        let conditions = tables.filter_map(|table| table.as_object().cloned()).flatten();
        Self::from_value(&Value::Object(conditions.collect()))
    }
}

fn is_within(own: Condition<'_>, wide: Condition<'_>) -> bool {
    own.values().all(|value| match value.strip_suffix('*') {
        Some(start) => wide.values().filter_map(|wide| wide.strip_suffix('*')).any(|wide| start.starts_with(wide)),
        None => wide.accepts(value),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_match_is_within_another_only_if_it_accepts_no_more() {
        let pin = Match::from_value(&json!({"customer": "42", "type": ["order.*", "a**"]})).unwrap();
        for (stated, expected) in [
            (json!({"region": "eu"}), true),
            (json!({"Customer": 42, "type": ["order.paid", "order.re*", "a*b"]}), true),
            (json!({"customer": "42*"}), false),
            (json!({"customer": ["42", "43"]}), false),
            (json!({"CUSTOMER": "43"}), false),
            (json!({"type": "order*"}), false),
            (json!({"type": "a*"}), false),
        ] {
            let rule = Match::from_value(&stated).unwrap();
            assert!(!rule.is_within(&pin) || stated.as_object().unwrap().len() == 2, "{stated}");
            assert_eq!(Match::filled(Some(&rule), &pin).unwrap().is_within(&pin), expected, "{stated}");
        }
        assert_eq!(Match::filled(None, &pin), Ok(pin));
    }
}
