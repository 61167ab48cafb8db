//! Rotating a subscription's signing secret.

use std::sync::Arc;

use forebay::Timestamp;
use forebay_core::settings::parse_duration;
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::shapes::secret_answer;
use crate::http::{Access, Answer, Call, Problem, Route};

const OVERLAP_DEFAULT: &str = "24h";

pub fn routes() -> [Route; 1] {
    [Route::new(Method::POST, "/v1/subscriptions/{subscription}/rotate-secret", Access::Manage, rotate)
        .about(
            "rotateSecret",
            "Rotate a signing secret",
            "Makes a new `signing_secret`. Until the overlap ends, pushes are also signed with the former ones.",
        )
        .takes::<RotateRequest>()
        .gives::<RotatedSecret>(200, "The new secret, which is never served again.")
        .refuses(&[409, 422, 507])]
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct RotateRequest {
    /// How long the former secrets go on signing: from `0s` to `365d`, and by default `24h`.
    #[schema(value_type = Option<String>)]
    overlap: Option<Value>,
}

#[derive(Serialize, ToSchema)]
struct RotatedSecret {
    signing_secret: String,
    overlap_ends_at: Timestamp,
}

async fn rotate(call: Arc<Call>) -> Answer {
    let overlap = match call.json::<RotateRequest>()?.overlap {
        None => parse_duration(OVERLAP_DEFAULT),
        Some(Value::String(text)) => parse_duration(&text),
        Some(_) => Err(format!("expected a duration in quotes, such as {OVERLAP_DEFAULT:?}")),
    };
    let overlap = overlap.map_err(|why| Problem::unprocessable(why).within("overlap"))?;
    let rotated = call.engine().rotate_secret(&call.name, overlap).await?;
    let (signing_secret, overlap_ends_at) = (rotated.signing_secret.expose().into(), rotated.overlap_ends_at);
    secret_answer(&RotatedSecret { signing_secret, overlap_ends_at })
}
