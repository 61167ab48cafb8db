//! How a route describes itself, and the OpenAPI document made of those descriptions.

use std::collections::{BTreeMap, BTreeSet};

use forebay_core::names::NAME_LENGTH_MAX;
use serde_json::{Value, json};
use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::{RefOr, Schema};
use utoipa::{IntoParams, ToSchema};

use super::problem::{Document, PROBLEM_JSON};
use super::route::Takes;
use super::{Access, Route};

/// Every status that a problem document can have.
pub(super) const REFUSALS: [(u16, &str); 15] = [
    (400, "A malformed body, header, query string or name."),
    (401, "The server has tokens, and the request has none of them. Or a webhook's signature is wrong."),
    (403, "The token does not reach this, or the request comes from another site's page or a foreign host name."),
    (404, "No such route, topic, subscription, source or event."),
    (405, "The route does not take this method."),
    (408, "The body came too slowly."),
    (
        409,
        "The call does not suit the present state: a pull on a push subscription, or a change to what the file declares.",
    ),
    (410, "The subscription has expired, and needs a resume."),
    (413, "Past a limit on size or count."),
    (415, "The body has a `Content-Encoding`."),
    (422, "Wrong settings, an event that fails its topic's schema, or something that the topic cannot do."),
    (
        429,
        "A subscription's full backlog blocked the publish for all of `publish_timeout`, or large requests have filled their part of `max_memory`. Nothing was stored. See `Retry-After`.",
    ),
    (500, "The store failed. A write may or may not have happened."),
    (
        503,
        "A broker or the subscription's owner did not answer, or the server is stopping or overloaded. A write may or may not have happened.",
    ),
    (507, "The disk or the broker is full. Nothing was stored."),
];

#[derive(Default)]
pub(super) struct Description {
    /// Its `operationId`; empty for a route that is no part of the API.
    id: &'static str,
    summary: &'static str,
    text: &'static str,
    parameters: Vec<Value>,
    request: Option<Value>,
    answers: BTreeMap<String, Value>,
    refusals: BTreeSet<u16>,
    schemas: Vec<(String, RefOr<Schema>)>,
}

impl Description {
    fn json_content<T: ToSchema>(&mut self) -> Value {
        self.schemas.push((T::name().into(), T::schema()));
        T::schemas(&mut self.schemas);
        json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{}", T::name())}}})
    }
}

impl Route {
    pub fn about(mut self, id: &'static str, summary: &'static str, text: &'static str) -> Self {
        self.description = Description { id, summary, text, ..self.description };
        self
    }

    /// Reads a JSON body of this shape for the handler.
    pub fn takes<T: ToSchema>(mut self) -> Self {
        let required = json!(T::schema()).get("required").is_some();
        self.description.request = Some(json!({"required": required, "content": self.description.json_content::<T>()}));
        self.takes_json()
    }

    pub(super) fn takes_batch<T: ToSchema>(self) -> Self {
        let mut route = self.takes::<T>();
        route.takes = Takes::Batch;
        route
    }

    pub(super) fn takes_event(mut self) -> Self {
        let content = json!({
            "application/json": {"schema": {}},
            "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
        });
        self.description.request =
            Some(json!({"description": "The event: any bytes, of any type.", "content": content}));
        self.takes = Takes::Event;
        self
    }

    pub(super) fn takes_webhook(self) -> Self {
        let mut route = self.takes_event();
        route.takes = Takes::Webhook;
        route
    }

    pub(super) fn takes_file<T: ToSchema>(self) -> Self {
        let mut route = self.takes::<T>();
        route.takes = Takes::File;
        route
    }

    pub fn query<T: IntoParams>(mut self) -> Self {
        let parameters = T::into_params(|| Some(ParameterIn::Query));
        self.description.parameters.extend(parameters.iter().map(|parameter| json!(parameter)));
        self.refuses(&[400])
    }

    pub fn header(mut self, name: &str, text: &str) -> Self {
        let parameter = json!({"name": name, "in": "header", "description": text, "schema": {"type": "string"}});
        self.description.parameters.push(parameter);
        self
    }

    pub fn gives<T: ToSchema>(mut self, status: u16, text: &str) -> Self {
        let content = self.description.json_content::<T>();
        self.description.answers.insert(status.to_string(), json!({"description": text, "content": content}));
        self
    }

    /// An answer without a schema; with no media type, it has no body.
    pub fn gives_other(mut self, status: u16, text: &str, media_type: Option<&str>) -> Self {
        let answer = match media_type {
            Some(media_type) => json!({"description": text, "content": {media_type: {}}}),
            None => json!({"description": text}),
        };
        self.description.answers.insert(status.to_string(), answer);
        self
    }

    /// Statuses beyond those that follow from its path, body and access rule.
    pub fn refuses(mut self, statuses: &[u16]) -> Self {
        self.description.refusals.extend(statuses);
        self
    }

    pub(super) fn is_described(&self) -> bool {
        !self.description.id.is_empty()
    }

    fn refusals(&self) -> BTreeSet<u16> {
        let groups: [(bool, &[u16]); 4] = [
            (true, &[403]),
            (self.access != Access::Public, &[401]),
            (self.path.contains('{'), &[400, 404, 500, 503]),
            (self.takes != Takes::Nothing, &[400, 408, 413, 503]),
        ];
        let implied = groups.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, statuses)| statuses);
        implied.chain(&self.description.refusals).copied().collect()
    }

    fn path_parameters(&self) -> impl Iterator<Item = Value> {
        self.path.split('/').filter_map(|step| step.strip_prefix('{')?.strip_suffix('}')).map(|name| {
            let schema = match name {
                "id" => json!({"type": "string", "minLength": 1}),
                _ => json!({"type": "string", "pattern": format!("^[A-Za-z0-9._:-]{{1,{NAME_LENGTH_MAX}}}$")}),
            };
            json!({"name": name, "in": "path", "required": true, "schema": schema})
        })
    }

    fn operation(&self) -> Value {
        let description = &self.description;
        let refusal = |status: u16| (status.to_string(), json!({"$ref": format!("#/components/responses/{status}")}));
        let responses: BTreeMap<_, _> =
            self.refusals().into_iter().map(refusal).chain(description.answers.clone()).collect();
        let mut operation = json!({
            "operationId": description.id,
            "summary": description.summary,
            "description": description.text,
            "x-access": self.access.scopes(),
            "parameters": self.path_parameters().chain(description.parameters.clone()).collect::<Vec<_>>(),
            "responses": responses,
        });
        if let Some(request) = &description.request {
            operation["requestBody"] = request.clone();
        }
        if self.access == Access::Public {
            operation["security"] = json!([]);
        }
        operation
    }
}

pub(super) fn document(routes: &[Route]) -> Value {
    let mut paths = json!({});
    let mut schemas = BTreeMap::from([(Document::name().into_owned(), <Document as utoipa::PartialSchema>::schema())]);
    for route in routes.iter().filter(|route| route.is_described()) {
        paths[route.path][route.method.as_str().to_lowercase()] = route.operation();
        schemas.extend(route.description.schemas.iter().cloned());
    }
    let problem = json!({PROBLEM_JSON: {"schema": {"$ref": "#/components/schemas/Problem"}}});
    let responses =
        REFUSALS.map(|(status, text)| (status.to_string(), json!({"description": text, "content": problem})));
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Forebay",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Durable event delivery by HTTP push or pull.",
        },
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": BTreeMap::from(responses),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "Needed once the server has any token."}},
        },
    })
}
