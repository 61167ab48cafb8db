//! Issuing expiring tokens.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forebay::compute::{self, Subject};
use forebay::{Action, Error, SettingError, Table, Timestamp};
use forebay_core::matching::Match;
use forebay_core::names::check_name;
use forebay_core::settings::kinds::{Kind, Span};
use http::{Method, StatusCode};
use serde::Serialize;
use serde_json::json;
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::shapes::{any_value, keys_schema, secret_answer};
use crate::config::{SCOPE_KEYS, Scopes, covers};
use crate::http::caller::Grant;
use crate::http::expiring::{Claims, SECRET_BYTES_MAX};
use crate::http::{Access, Answer, Call, Problem, Route};

const EXPIRES_IN: &str = "expires_in";
const LIFE: Span = Span(Duration::from_millis(1)..=Duration::from_secs(366 * 86_400));

pub fn routes() -> [Route; 1] {
    [Route::new(Method::POST, "/v1/tokens", Access::AnyToken, issue)
        .about(
            "issueToken",
            "Issue an expiring token",
            "It has no more than the caller's rights. It is good on every server that has the caller's token, until it \
             expires or that token is withdrawn. An expiring token cannot issue another.",
        )
        .takes::<TokenRequest>()
        .gives::<IssuedToken>(200, "The token. Its secret is not kept, and cannot be asked for again.")
        .refuses(&[409, 422, 500, 507])]
}

struct TokenRequest;

impl ToSchema for TokenRequest {}

impl PartialSchema for TokenRequest {
    fn schema() -> RefOr<Schema> {
        let life = any_value(format!("How long it lasts. Takes {}.", LIFE.takes()));
        let scopes = keys_schema("The scopes of a `[tokens.NAME]` table, and a lifetime.".into(), SCOPE_KEYS);
        scopes.property(EXPIRES_IN, life).required(EXPIRES_IN).into()
    }
}

#[derive(Serialize, ToSchema)]
struct IssuedToken {
    secret: String,
    /// The audit's `actor` for what is done with it: its maker's name, a slash and an id.
    name: String,
    expires_at: Timestamp,
    /// With the `match` that it is pinned to.
    #[schema(value_type = Object)]
    scopes: Table,
    /// After the server's URL, a link that opens the console with this token.
    console_path: String,
    /// What the scopes allow that was probably not meant.
    warnings: Vec<String>,
}

async fn issue(call: Arc<Call>) -> Answer {
    let Some(maker) = call.caller.grant() else {
        let why = "this server has no tokens, so anyone may do everything; add a [tokens.NAME] table to its file";
        return Err(Problem::new(StatusCode::CONFLICT, why));
    };
    if maker.expiry.is_some() {
        return Err(Problem::forbidden("an expiring token cannot issue another"));
    }
    let (life, mut scopes) = read(&call)?;
    if !scopes.manage.is_empty() && !scopes.admin {
        scopes.pin = pin(&call, maker, &scopes).await?;
    }
    let (name, held, asked) = (maker.name.clone(), maker.scopes.clone(), scopes.clone());
    compute::run_long(Subject::new("token", &maker.name), move || check_within(&name, &held, &asked)).await?;

    let expires_at = Timestamp::from(SystemTime::now()) + life;
    let id = format!("{:012x}", fastrand::u64(..1 << 48));
    let claims = Claims { maker: maker.name.clone(), id, expires_at, scopes: scopes.written() };
    let secret = call.app.policy().sign(&claims, &call.head.headers)?;
    if secret.len() > SECRET_BYTES_MAX {
        return Err(too_long());
    }
    let name = claims.name();
    let detail = json!({"token": name, "expires_at": expires_at, "scopes": claims.scopes});
    call.engine().record_action(Action::Token, Some(only_subscription(&scopes).unwrap_or(&name)), detail).await?;

    let (console_path, warnings) = (format!("/#/?token={secret}"), warnings(&scopes));
    let token = IssuedToken { secret, name, expires_at, scopes: claims.scopes, console_path, warnings };
    secret_answer(&token)
}

fn too_long() -> Problem {
    Problem::unprocessable(format!("the scopes do not fit a secret of {SECRET_BYTES_MAX} bytes; use fewer globs"))
}

fn read(call: &Call) -> Result<(Duration, Scopes), Problem> {
    let (table, mut errors) = (call.json::<Table>()?, Vec::new());
    // Before the globs are compiled.
    if json!(table).to_string().len() > SECRET_BYTES_MAX {
        return Err(too_long());
    }
    let scopes = Scopes::read(&table, &[EXPIRES_IN], &[], &mut errors);
    let life = table.get(EXPIRES_IN).map_or(Err("required, such as \"1h\"".into()), |life| LIFE.read(life));
    match life.map_err(|why| errors.push(SettingError::new(&[EXPIRES_IN], why))) {
        Ok(_) if errors.is_empty() && scopes.allows_nothing() => Err(Problem::unprocessable(
            "the token would allow nothing; give publish, consume, manage, monitor or admin",
        )),
        Ok(life) if errors.is_empty() => Ok((life, scopes)),
        _ => Err(Error::Settings(errors).into()),
    }
}

/// The `match` that was asked for, with what it leaves out of the maker's. If none was, a token for subscriptions that
/// exist is pinned to theirs: to hand a customer their own endpoint must not hand them the whole topic.
async fn pin(call: &Call, maker: &Grant, asked: &Scopes) -> Result<Option<Match>, Problem> {
    let mut pin = asked.pin.clone();
    if pin.is_none() {
        call.catch_up_with_shared_store().await?;
        let named = asked.manage.iter().filter(|name| call.may(Access::Manage, name));
        let definitions = named.filter_map(|name| call.app.engine.subscription_definition(name));
        let definitions = Vec::from_iter(definitions.filter(|definition| definition.settings().matching.is_some()));
        if definitions.iter().any(|definition| definition.settings().filter.is_some()) {
            let why = "a subscription of manage has a filter, which the holder could remove; \
                       state the match that the token is pinned to";
            return Err(Problem::unprocessable(why).within("match"));
        }
        let mut matches = definitions.iter().filter_map(|definition| definition.settings().matching.clone());
        pin = matches.next();
        if matches.any(|other| Some(&other) != pin.as_ref()) {
            let why = "the subscriptions of manage differ in theirs, so state the one that the token is pinned to";
            return Err(Problem::unprocessable(why).within("match"));
        }
    }
    let Some(makers) = &maker.scopes.pin else { return Ok(pin) };
    Match::filled(pin.as_ref(), makers).map(Some).map_err(|why| Problem::unprocessable(why).within("match"))
}

fn check_within(maker: &str, held: &Scopes, asked: &Scopes) -> Result<(), Problem> {
    let beyond = |key| Err(Problem::forbidden(format!("{key}: this is more than the token {maker} has")));
    if held.admin {
        return Ok(());
    }
    for ((key, held), (_, asked)) in held.globs().into_iter().zip(asked.globs()) {
        if !covers(held, asked).map_err(|why| Problem::unprocessable(why).within(key))? {
            return beyond(key);
        }
    }
    match (&held.pin, &asked.pin) {
        _ if asked.admin => beyond("admin"),
        _ if asked.monitor && !held.monitor => beyond("monitor"),
        (Some(held), Some(asked)) if !asked.is_within(held) => beyond("match"),
        _ => Ok(()),
    }
}

/// The one that it is for, whose audit and timeline then show it.
fn only_subscription(scopes: &Scopes) -> Option<&str> {
    let mut globs = scopes.consume.iter().chain(&scopes.manage);
    let first = globs.next().filter(|glob| check_name(glob).is_ok())?;
    globs.all(|glob| glob == first).then_some(first.as_str())
}

fn warnings(scopes: &Scopes) -> Vec<String> {
    let mut warnings: Vec<_> = scopes.idle_keys().into_iter().map(|(key, why)| format!("{key}: {why}")).collect();
    if warnings.is_empty() && !scopes.manage.is_empty() && scopes.pin.is_none() {
        warnings.push("subscribe: without a match, the holder can have every event of these topics".into());
    }
    warnings
}
