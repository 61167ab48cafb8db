//! Bodies as other languages write them, under a filter and `order_by`.

use std::sync::Arc;

use forebay_core::event::{Event, NewEvent};
use forebay_core::feed::Lane;
use forebay_core::filter::Filter;
use forebay_core::json::{Document, RecentBodies, Value};
use forebay_core::order::OrderBy;
use forebay_core::time::Timestamp;
use serde_json::json;

use crate::assert_mentions;

fn event(body: impl AsRef<[u8]>) -> Event {
    NewEvent::new(body.as_ref().to_vec()).stored("1".into(), 0, Timestamp::MIN)
}

fn judge(source: &str, body: impl AsRef<[u8]>) -> Result<bool, String> {
    Filter::compile(source).unwrap().accepts("t", &event(body))
}

fn lane(body: impl AsRef<[u8]>) -> Lane {
    "data.id".parse::<OrderBy>().unwrap().lane(&event(body))
}

fn nested(depth: usize) -> String {
    "[{\"a\":".repeat(depth) + "1" + &"}]".repeat(depth)
}

#[test]
fn a_part_that_is_not_read_changes_neither_the_verdict_nor_the_lane() {
    let (digits, deep) = ("9".repeat(5000), nested(50_000));
    let odd = ["1e999", "-1E+999", "1e-999", &digits, r#""\udc00""#, r#""\ud83d!""#, r#"{"\ud800": 1}"#, &deep];
    let odd = odd.into_iter().chain(["NaN", "[Infinity, -Infinity]", r#"{"a": 1, "a": 2}"#]);
    let mut bodies: Vec<Vec<u8>> =
        odd.map(|odd| format!(r#"{{"x": {odd}, "id": "A", "z": [{odd}]}}"#).into()).collect();
    let plain = r#"{"x": 1, "id": "A", "z": [1]}"#;
    let marked = format!("\u{feff}{plain}\r\n");
    bodies.push(marked.encode_utf16().flat_map(u16::to_le_bytes).collect());
    bodies.push(marked.encode_utf16().flat_map(u16::to_be_bytes).collect());
    bodies.push(marked.into());
    bodies.push(br#"{"id": "B", "\udc00": 0, "x": 1, "\u0069d": "A", "z": [1]}"#.into());
    bodies.push(b"{\"x\": \"caf\xe9\", \"id\": \"A\", \"z\": [1]}".into());
    let source = "data.id == 'A' && has(data.x) && 'x' in data && size(data.z) == 1 && data.z != null && data != {} \
                  && data.exists(name, name == 'id') && size(data.z.filter(item, true) + data.z) == 2";
    for body in bodies {
        let shown = String::from_utf8_lossy(&body[..body.len().min(60)]);
        assert_eq!(judge(source, &body), Ok(true), "{shown}");
        assert_eq!(lane(&body), lane(plain), "{shown}");
    }
}

#[test]
fn a_part_that_is_read_has_the_value_that_its_writer_meant() {
    for (source, body) in [
        ("data[0] > 1e308 && data[1] < -1e308 && data[2] == 0", "[1e999, -1e999, 1e-999]"),
        ("data[0] > 1e308 && data[1] < 0 && data[2] != 0", "[Infinity, -Infinity, NaN]"),
        ("data > 1e29 && data < 1.3e29", "123456789012345678901234567890"),
        (r"data == ['a\ufffdb', '\ufffd\ufffd😀']", r#"["a\ud83db", "\udc00\ud83d\ud83d\ude00"]"#),
        ("data == {'a': 2, 'b': 3} && size(data) == 2", r#"{"a": 1, "b": 3, "a": 2}"#),
    ] {
        assert_eq!(judge(source, body), Ok(true), "{source}");
    }
}

#[test]
fn a_part_that_cannot_be_judged_is_an_error_that_says_why() {
    assert_mentions(&judge("data.n > 1", r#"{"n": NaN}"#).unwrap_err(), &["NaN"]);
    assert_mentions(&judge("data == data", nested(50_000)).unwrap_err(), &["128 levels"]);
    assert_mentions(&judge("data.n > 1", "{\n\"é\": 1,}").unwrap_err(), &["not JSON", "line 2 column 8"]);
}

#[test]
fn the_bodys_lists_and_maps_behave_as_the_filters_own() {
    let body = r#"{"a": [1, [2.0], {"k": "v"}], "b": [1.0, [2], {"k": "v"}], "m": {"x": 1, "y": null}, "i": 1}"#;
    for source in [
        "data.a == data.b && data.a == [1, [2], {'k': 'v'}] && [1, [2], {'k': 'v'}] == data.a && [data.a] == [data.b]",
        "data.a != [1, [2], {'k': 'w'}] && data.a != [1] && data.m != {'x': 1, 'z': null} && data.m != data.a",
        "[2] in data.a && data.a[1] in [[2]] && 1 in data.a && !(3 in data.a) && data.i in data.b && !(1 in data.m)",
        "data.a[1] + [3] == [2, 3] && [3] + data.a[1] == [3, 2] && data.a[data.i][0u] == 2 && data.a[0.0] == 1",
        "type(data.m) == map && data.m.size() == 2 && data.m.all(name, name in data.m) && data['m']['y'] == null",
    ] {
        assert_eq!(judge(source, body), Ok(true), "{source}");
    }
    for source in ["data.a[3] == 1", "data.a[-1] == 1", "data.a[0.5] == 1", "data.a.k == 1", "data.m[1] == 1", "data.m"]
    {
        assert!(judge(source, body).is_err(), "{source}");
    }
}

#[test]
fn a_lane_is_the_hash_of_a_strings_content_or_another_values_text() {
    for (written, hashed) in [
        (r#""caf\u00e9\n""#, "café\n"),
        (r#""""#, ""),
        ("7", "7"),
        ("-0", "-0"),
        ("1.50e+1", "1.50e+1"),
        ("true", "true"),
        ("[ 1, \"\\n\" ]", "[ 1, \"\\n\" ]"),
        (r#"{"b": 1,  "a": {}}"#, r#"{"b": 1,  "a": {}}"#),
    ] {
        let stored = Lane(xxhash_rust::xxh3::xxh3_64(hashed.as_bytes()).cast_signed() | 1);
        assert_eq!(lane(format!(r#" {{"id": {written} }} "#)), stored, "{written}");
    }
}

fn owned(value: Value) -> serde_json::Value {
    match value {
        Value::Null => json!(null),
        Value::Bool(flag) => json!(flag),
        Value::Number(number) => serde_json::from_str(number.0).unwrap(),
        Value::String(text) => json!(text),
        Value::Array(array) => array.items().map(owned).collect(),
        Value::Object(object) => object.members().map(|(name, _)| (name, owned(object.get(name).unwrap()))).collect(),
    }
}

#[test]
fn standard_json_and_its_damaged_copies_read_as_serde_json_reads_them() {
    let sample = r#"{"a": [1, -2.5e3, 0, true, false, null, {}, []], "bb": {"a": "x\n\u00e9\\\/\"", "b": ""},
        "a longer name, past sixteen bytes": "é, and more than sixteen bytes\t", "b": 1, "ab": 2}"#;
    let (mut random, alphabet) = (fastrand::Rng::with_seed(7), br#"{}[]",:\ 01.-+abtu"#);
    for _ in 0..10_000 {
        let mut body = sample.as_bytes().to_vec();
        for _ in 0..random.usize(..3) {
            let at = random.usize(..body.len());
            body.splice(at..at + random.usize(..2), random.choice(alphabet).copied().filter(|_| random.bool()));
        }
        let Ok(text) = str::from_utf8(&body) else { continue };
        let (ours, theirs) = (Document::parse(&body), serde_json::from_str::<serde_json::Value>(text));
        if !theirs.as_ref().is_err_and(|error| error.to_string().contains("out of range")) {
            assert_eq!(ours.ok().map(|document| owned(document.root())), theirs.ok(), "{text}");
        }
    }
}

#[test]
fn a_body_is_parsed_once_for_all_who_ask_until_newer_ones_need_its_memory() {
    let (recent, body) = (RecentBodies::default(), |n: usize| format!("[{n}, \"{}\"]", "x".repeat(1 << 20)));
    let first = Arc::downgrade(&recent.parse(body(0).as_bytes()));
    assert!(Arc::ptr_eq(&recent.parse(body(0).as_bytes()), &first.upgrade().unwrap()));
    (1..25).for_each(|n| assert!(recent.parse(body(n).as_bytes()).is_ok()));
    assert!(first.upgrade().is_none());
}
