//! Tells the engine of the producers and consumers that are turned away, for its findings.

use forebay::Forebay;
use forebay_core::diagnosis::{Party, RefusalReason};
use http::StatusCode;
use percent_encoding::percent_decode_str;

use super::route::Takes;
use super::{Access, Problem, Route};

/// The routes by which a consumer takes and settles events. An operator's calls are answered to a person.
const CONSUMING: [&str; 5] = ["/pull", "/ack", "/nack", "/extend", "/release"];

pub(super) fn note(engine: &Forebay, route: &Route, path: &str, problem: &Problem) {
    let party = match (route.takes, route.access) {
        // The engine counts the publishes that reach it.
        (Takes::Event | Takes::Batch | Takes::Webhook, _) if !problem.is_from_engine => Party::Producer,
        (_, Access::Consume) if CONSUMING.iter().any(|action| route.path.ends_with(action)) => Party::Consumer,
        _ => return,
    };
    let reason = match problem.status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => RefusalReason::Token,
        StatusCode::NOT_FOUND => RefusalReason::Unknown,
        StatusCode::CONFLICT => RefusalReason::Conflict,
        StatusCode::GONE => RefusalReason::Expired,
        StatusCode::PAYLOAD_TOO_LARGE => RefusalReason::TooLarge,
        // What keeps a consumer waiting, such as a drain or a broker that is down, has a finding of its own.
        status if status.is_server_error() && party == Party::Consumer => return,
        status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => RefusalReason::Unavailable,
        _ => RefusalReason::Malformed,
    };
    let step = |index| percent_decode_str(path.split('/').nth(index).unwrap_or_default()).decode_utf8_lossy();
    // Each of these paths is /v1/KIND/NAME/ACTION, or /in/SOURCE.
    if route.takes != Takes::Webhook {
        engine.note_refusal(party, &step(3), reason, &problem.detail);
    } else {
        let reason = if reason == RefusalReason::Token { RefusalReason::Signature } else { reason };
        engine.note_refused_webhook(&step(2), reason, &problem.detail);
    }
}
