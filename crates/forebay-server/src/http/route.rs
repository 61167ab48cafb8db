//! An entry of the route table, and the one path that every request takes to its handler.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use forebay_core::event::BATCH_BYTES_MAX;
use futures_util::future::BoxFuture;
use http::{Method, StatusCode};

use super::access::admit_webhook;
use super::body::{Purpose, SizeLimit};
use super::openapi::Description;
use super::{Access, Answer, App, Call, Problem};

const JSON_BYTES_MAX: usize = 2 * 1024 * 1024;
const FILE_BYTES_MAX: usize = 16 * 1024 * 1024;

/// What a route's request body is, which sets its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Takes {
    Nothing,
    Json,
    Event,
    Batch,
    Webhook,
    /// A whole configuration.
    File,
}

/// They become [`Call::name`] and [`Call::id`].
#[derive(Default)]
pub(super) struct PathParameters {
    pub name: String,
    pub id: String,
}

type Handler = Box<dyn Fn(Arc<Call>) -> BoxFuture<'static, Answer> + Send + Sync>;

pub struct Route {
    pub method: Method,
    /// `{topic}` and `{subscription}` become [`Call::name`]; any other parameter becomes [`Call::id`].
    pub path: &'static str,
    pub access: Access,
    pub(super) takes: Takes,
    pub(super) description: Description,
    is_page: bool,
    handler: Handler,
}

impl Route {
    /// The methods in `openapi.rs` describe it. Without [`Self::about`] it stays out of `/openapi.json`.
    pub fn new<Work>(method: Method, path: &'static str, access: Access, handler: fn(Arc<Call>) -> Work) -> Self
    where
        Work: Future<Output = Answer> + Send + 'static,
    {
        let handler: Handler = Box::new(move |call| Box::pin(handler(call)));
        Self {
            method,
            path,
            access,
            takes: Takes::Nothing,
            description: Description::default(),
            is_page: false,
            handler,
        }
    }

    /// Reads a JSON body for the handler, without describing it.
    pub fn takes_json(self) -> Self {
        Self { takes: Takes::Json, ..self }
    }

    /// Its answer is a page of events, which takes megabytes to make.
    pub(super) fn gives_page(self) -> Self {
        Self { is_page: true, ..self }
    }

    fn purpose(&self) -> Purpose {
        match self.takes {
            Takes::Event | Takes::Batch => Purpose::Publish,
            Takes::Webhook => Purpose::Webhook,
            _ if self.path.ends_with("/pull") => Purpose::Pull,
            _ => Purpose::Other,
        }
    }

    fn size_limit(&self, app: &App) -> Option<SizeLimit> {
        match self.takes {
            Takes::Nothing => None,
            Takes::Json => Some(SizeLimit { bytes: JSON_BYTES_MAX, name: "the limit for this route" }),
            Takes::Batch => Some(SizeLimit { bytes: BATCH_BYTES_MAX, name: "the limit for a batch" }),
            Takes::File => Some(SizeLimit { bytes: FILE_BYTES_MAX, name: "the limit for a configuration" }),
            Takes::Event | Takes::Webhook => {
                let bytes = usize::try_from(app.engine.config().engine.max_event_size).unwrap_or(usize::MAX);
                Some(SizeLimit { bytes, name: "max_event_size" })
            }
        }
    }

    /// A caller who is not let in is told that, and not what is wrong with the `parameters`.
    pub(super) async fn answer(
        &self,
        app: &Arc<App>,
        request: Request,
        parameters: Result<PathParameters, Problem>,
        peer: IpAddr,
    ) -> Answer {
        let (head, body) = request.into_parts();
        let policy = app.policy();
        // A signature lets a webhook in, under whatever name a tunnel or a proxy gives the server.
        let caller =
            if self.takes == Takes::Webhook { admit_webhook(&head) } else { policy.admit(&head, self.access) }?;
        let PathParameters { name, id } = parameters?;
        caller.check(self.access, &name, None)?;
        // Ignoring `?id=7` would purge every dead letter for someone who meant one, and `?key=A` would lose an order.
        if self.method != Method::GET
            && self.path.starts_with("/v1/")
            && head.uri.query().is_some_and(|it| !it.is_empty())
        {
            return Err(Problem::malformed(
                "this route takes no query string; its options go in the body or in headers",
            ));
        }
        let body = match self.size_limit(app) {
            Some(limit) => app.budget.read_body(body, limit, self.purpose()).await?,
            None => Bytes::new(),
        };
        let call = Arc::new(Call { app: app.clone(), caller, peer, name, id, head, body });
        // Probes and metrics never wait for memory. Their answers count as their connections'.
        let answer = if self.method == Method::GET && self.path.starts_with("/v1/") {
            let make = || async {
                if self.is_page { app.budget.in_turn(self.handle(&call)).await } else { self.handle(&call).await }
            };
            Box::pin(app.budget.read_only(self.path, make)).await
        } else {
            self.handle(&call).await
        };
        if let Ok(response) = &answer {
            tracing::trace!(method = %self.method, path = call.head.uri.path(), status = %response.status(), "answered");
        }
        answer
    }

    async fn handle(&self, call: &Arc<Call>) -> Answer {
        call.check_managed(self.access)?;
        let mut answer = (self.handler)(call.clone()).await;
        // What is not known here may have just been made through another server.
        if answer.as_ref().is_err_and(|problem| problem.status == StatusCode::NOT_FOUND)
            && self.takes != Takes::Webhook
            && call.app.engine.config().has_shared_store()
            && Box::pin(call.app.engine.catch_up()).await.is_ok()
        {
            call.check_managed(self.access)?;
            answer = (self.handler)(call.clone()).await;
        }
        match answer {
            // Boxed, so that the usual request does not carry a client's state.
            Err(Problem { owner: Some(url), .. }) => Box::pin(call.app.peers.forward(call, &url)).await,
            answer => answer.map_err(|problem| call.without_others(problem)),
        }
    }

    pub(super) fn refusal(&self, problem: Problem) -> Response {
        let (method, route, status, detail) = (&self.method, self.path, problem.status.as_u16(), &problem.detail);
        if problem.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!(%method, route, status, detail, "a request failed");
        } else {
            tracing::debug!(%method, route, status, detail, "a request was refused");
        }
        problem.into_response()
    }
}
