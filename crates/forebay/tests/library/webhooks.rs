//! tests/python/test_sources.py has the providers' own signatures, over HTTP.

use std::time::Duration;

use forebay::{Error, Forebay, Options, SourceSettings, Timestamp, verify_webhook};
use http::HeaderMap;
use serde_json::{Value, json};

const BODY: &str = r#"{"id": "evt_1", "type": "invoice.paid"}"#;
const SIGNED_AT: u32 = 1_700_000_000;
/// Made by Stripe's Python library, with the secret `whsec_test`.
const STRIPE: &str = "t=1700000000,v1=0a2231dbc5a027b35d170a01678fc191697f8a2b15fb51c8b288e017f84c976d";
/// Made by `@octokit/webhooks-methods`, with the same.
const GITHUB: &str = "sha256=72b83f24f3c8672b1df762491bf6d5c6bf6dec1c4cecbbbf179e9033ccaddbda";

fn source(verify: &str) -> SourceSettings {
    let keys: Value = json!({"topic": "t", "verify": verify, "secrets": ["whsec_other", "whsec_test"]});
    SourceSettings::from_table("in", keys.as_object().unwrap()).unwrap()
}

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

#[test]
fn a_signature_holds_for_exactly_the_tolerance() {
    let (source, headers) = (source("stripe"), headers(&[("stripe-signature", STRIPE)]));
    let holds = |now| verify_webhook(&source, Timestamp::from_seconds(now), &headers, BODY.as_bytes()).is_ok();
    assert_eq!(
        [SIGNED_AT - 301, SIGNED_AT - 300, SIGNED_AT + 300, SIGNED_AT + 301].map(holds),
        [false, true, true, false]
    );
}

#[test]
fn no_cut_changed_or_repeated_header_passes() {
    let now = Timestamp::from_seconds(SIGNED_AT);
    for (verify, name, good) in [("stripe", "stripe-signature", STRIPE), ("github", "x-hub-signature-256", GITHUB)] {
        let source = source(verify);
        let passes =
            |pairs: &[(&'static str, &str)]| verify_webhook(&source, now, &headers(pairs), BODY.as_bytes()).is_ok();
        assert!(passes(&[(name, good)]) && !passes(&[(name, good), (name, good)]));
        for at in 0..good.len() {
            let changed =
                format!("{}{}{}", &good[..at], if &good[at..=at] == "0" { "1" } else { "0" }, &good[at + 1..]);
            assert!(!passes(&[(name, &good[..at])]) && !passes(&[(name, &changed)]), "{changed}");
        }
        for time in [i128::from(i64::MIN), -1, i64::MAX.into(), i128::MAX] {
            assert!(!passes(&[(name, &format!("t={time},v1=00"))]));
        }
    }
}

#[tokio::test]
async fn a_program_with_its_own_http_server_receives_webhooks() {
    let folder = tempfile::tempdir().unwrap();
    let mut options = Options::new(folder.path());
    options.config.sources.insert("in".into(), source("github"));
    let forebay = Forebay::start(options).await.unwrap();
    forebay.set_subscription("s", json!({"topics": ["t"]})).await.unwrap();
    let headers = headers(&[("x-hub-signature-256", GITHUB), ("x-github-event", "push"), ("x-github-delivery", "1")]);
    assert!(matches!(forebay.receive("in", &headers, "{}".into()).await, Err(Error::Unverified(_))));
    for is_repeat in [false, true] {
        assert_eq!(forebay.receive("in", &headers, BODY.into()).await.unwrap().duplicate, is_repeat);
    }
    let deliveries = forebay.pull("s", crate::pull(9, Duration::from_secs(60))).await.unwrap();
    let seen = Vec::from_iter(deliveries.iter().map(|it| (&it.event.body[..], it.event.attributes["type"].as_str())));
    assert_eq!(seen, [(BODY.as_bytes(), "push")]);
}
