//! Reads JSON bodies and query strings, and says exactly what is wrong with one.

use std::error::Error;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use axum::extract::Query;
use forebay_core::names::nearest;
use forebay_core::settings::parse_duration;
use http::Uri;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::error::Category;
use utoipa::ToSchema;

use super::Problem;

/// Reads a JSON object. An empty body is `{}`.
pub fn json<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Problem> {
    let text = str::from_utf8(body).map_err(|error| Problem::malformed(format!("the body is not UTF-8: {error}")))?;
    let text = text.trim_start_matches('\u{feff}');
    let text = if text.trim_ascii().is_empty() { "{}" } else { text };
    match serde_json::from_str(text) {
        Ok(Object(value)) => Ok(value),
        Err(error) if error.classify() == Category::Data => Err(locate::<T>(text, &error)),
        Err(error) => Err(Problem::malformed(format!("the body is not valid JSON: {error}"))),
    }
}

/// Reads the text again, since keeping track of the path is too slow to do for every good request.
fn locate<'a, T: Deserialize<'a>>(text: &'a str, error: &serde_json::Error) -> Problem {
    let problem = Problem::malformed(with_nearest_field(error.to_string()));
    match serde_path_to_error::deserialize::<_, Object<T>>(&mut serde_json::Deserializer::from_str(text)) {
        Err(located) if located.path().iter().len() > 0 => problem.within(located.path()),
        _ => problem,
    }
}

pub fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, Problem> {
    Query::try_from_uri(uri).map(|Query(value)| value).map_err(|rejection| {
        let cause = rejection.source().map_or_else(|| rejection.to_string(), ToString::to_string);
        Problem::malformed(format!("in the query string, {}", with_nearest_field(cause)))
    })
}

/// Serde's message quotes the unknown name first, then the known ones.
fn with_nearest_field(message: String) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let is_unknown = message.contains("unknown field") || message.contains("unknown variant");
    match quoted.next().filter(|_| is_unknown).and_then(|wrong| nearest(wrong, quoted)) {
        Some(right) => format!("{message}; did you mean `{right}`?"),
        None => message,
    }
}

/// Insists on a JSON object, where serde would also fill a struct from an array.
pub struct Object<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a JSON object")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_map(Fields(PhantomData)).map(Self)
    }
}

/// A duration such as `250ms`, `30s` or `7d`.
#[derive(Clone, Copy, Debug, ToSchema)]
#[schema(as = Duration, value_type = String, example = "2s")]
pub struct DurationText(pub Duration);

impl<'de> Deserialize<'de> for DurationText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parsed_text(deserializer, "a duration with its unit, such as \"30s\"", parse_duration).map(Self)
    }
}

/// Reads a string through `parse`, without allocating.
pub fn parsed_text<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &'static str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    struct Text<T>(&'static str, fn(&str) -> Result<T, String>);

    impl<T> Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str(self.0)
        }

        fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
            self.1(text).map_err(E::custom)
        }
    }

    deserializer.deserialize_str(Text(expected, parse))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Sample {
        receipts: Vec<String>,
        max: u32,
    }

    fn refusal(body: &[u8]) -> String {
        json::<Sample>(body).unwrap_err().detail
    }

    #[test]
    fn a_body_as_an_editor_saves_it_reads_like_a_clean_one() {
        assert_eq!(json::<Sample>(b"\xef\xbb\xbf{\r\n\"max\": 3\r\n}\r\n").unwrap().max, 3);
        assert_eq!(json::<Sample>(b" \r\n").unwrap(), Sample::default());
    }

    #[test]
    fn a_refusal_names_the_field_and_the_nearest_right_one() {
        assert!(refusal(br#"{"reciepts": []}"#).ends_with("did you mean `receipts`?"));
        assert!(refusal(br#"{"receipts": ["a", 1]}"#).starts_with("receipts[1]: invalid type"));
        assert!(refusal(b"[[], 1]").contains("expected a JSON object"));
        assert!(refusal(b"{} {}").contains("not valid JSON"));
        assert!(refusal(b"\xff\xfe{\0}\0").contains("not UTF-8"));
        let detail = query::<Sample>(&Uri::from_static("/?maz=1")).unwrap_err().detail;
        assert!(detail.ends_with("did you mean `max`?"), "{detail}");
    }

    #[test]
    fn a_refusal_stays_short_however_long_the_request() {
        assert!(refusal(format!("{{\"{}\": 1}}", "é".repeat(100_000)).as_bytes()).len() < 2100);
    }
}
