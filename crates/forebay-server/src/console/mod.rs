//! The console: static files, built into the binary. It reads and acts through the HTTP API like any other client.

mod token;

use std::sync::Arc;

use axum::response::IntoResponse;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS, X_FRAME_OPTIONS,
};
use http::{Method, StatusCode};

use crate::http::{Access, Answer, Call, Problem, Route};

/// With Trusted Types required and no policy allowed, the browser refuses to parse any string as markup or script.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

/// Each file's name, media type and content.
macro_rules! embed {
    ($($media_type:literal: [$($name:literal),+ $(,)?]),+ $(,)?) => {
        &[$($(($name, $media_type, include_str!(concat!("assets/", $name)))),+),+]
    };
}

const FILES: &[(&str, &str, &str)] = embed! {
    "image/svg+xml": ["icon.svg"],
    "text/css; charset=utf-8": [
        "base.css", "charts.css", "controls.css", "events.css", "history.css", "parts.css", "tables.css",
    ],
    "text/javascript; charset=utf-8": [
        "access.js", "address.js", "api.js", "attempts.js", "audit.js", "body.js", "chart.js", "cleared.js",
        "clipboard.js", "dead-letters.js", "dialogs.js", "discards.js", "dom.js", "endpoint.js", "events.js",
        "filters.js", "findings.js", "first-delivery.js", "format.js", "health.js", "lab-result.js", "lab.js",
        "ledger.js", "letter.js", "listing.js", "live.js", "main.js", "mend.js", "overview.js", "pager.js", "panel.js",
        "parts.js", "publish.js", "repairs.js", "replay.js", "search.js", "selection.js", "sources.js", "spells.js",
        "status.js", "steering.js", "subscription-search.js", "subscription-table.js", "subscription.js", "tail.js",
        "text.js", "time.js", "timeline-charts.js", "timeline.js", "topic.js", "trace.js", "unmonitored.js",
        "verdict.js",
    ],
};

pub fn routes() -> [Route; 3] {
    [
        Route::new(Method::GET, "/", Access::Public, page),
        Route::new(Method::GET, "/console/token", Access::AnyToken, token::scopes),
        Route::new(Method::GET, "/console/{file}", Access::Public, file),
    ]
}

async fn page(_call: Arc<Call>) -> Answer {
    served("text/html; charset=utf-8", include_str!("assets/index.html"))
}

async fn file(call: Arc<Call>) -> Answer {
    match FILES.iter().find(|(name, ..)| *name == call.id) {
        Some((_, media_type, content)) => served(media_type, content),
        None => Err(Problem::new(StatusCode::NOT_FOUND, format!("the console has no file {}; it is at /", call.id))),
    }
}

fn served(media_type: &'static str, content: &'static str) -> Answer {
    let headers = [
        (CONTENT_TYPE, media_type),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (X_FRAME_OPTIONS, "DENY"),
        (REFERRER_POLICY, "same-origin"),
        // After an upgrade, a browser must not mix old modules with new ones.
        (CACHE_CONTROL, "no-cache"),
    ];
    Ok((headers, content).into_response())
}
