//! Finds a request's route. axum's router would do, but its layers take a tenth of the time of a single publish.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use forebay_core::names::{check_name, nearest};
use http::header::ALLOW;
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;

use super::listener::Responder;
use super::route::PathParameters;
use super::{App, Problem, Route, refusals};

/// Serves some routes, and a problem document for anything else.
pub struct Router {
    app: Arc<App>,
    by_path: matchit::Router<Vec<Route>>,
    paths: Vec<&'static str>,
}

impl Router {
    pub fn new(app: &Arc<App>, routes: Vec<Route>) -> Self {
        let paths = routes.iter().map(|route| route.path).collect();
        let (mut grouped, mut by_path) = (BTreeMap::<_, Vec<_>>::new(), matchit::Router::new());
        routes.into_iter().for_each(|route| grouped.entry(route.path).or_default().push(route));
        for (path, routes) in grouped {
            by_path.insert(path, routes).expect("no two paths of the table conflict");
        }
        Self { app: app.clone(), by_path, paths }
    }
}

impl Responder for Router {
    async fn respond(&self, request: Request<Incoming>, peer: IpAddr) -> Response {
        let uri = request.uri().clone();
        let Ok(found) = self.by_path.at(uri.path()) else {
            return no_such_route(uri.path(), &self.paths).into_response();
        };
        // hyper leaves out the body of an answer to HEAD.
        let method = if request.method() == Method::HEAD { Method::GET } else { request.method().clone() };
        let Some(route) = found.value.iter().find(|route| route.method == method) else {
            return no_such_method(uri.path(), request.method(), found.value);
        };
        let parameters = path_parameters(&found.params);
        route.answer(&self.app, request.map(Body::new), parameters, peer).await.unwrap_or_else(|problem| {
            refusals::note(&self.app.engine, route, uri.path(), &problem);
            route.refusal(problem)
        })
    }
}

fn path_parameters(found: &matchit::Params<'_, '_>) -> Result<PathParameters, Problem> {
    let mut parameters = PathParameters::default();
    for (parameter, value) in found.iter() {
        let value = percent_decode_str(value).decode_utf8().map_err(|_| Problem::malformed("the path is not UTF-8"))?;
        if matches!(parameter, "topic" | "subscription") {
            check_name(&value).map_err(Problem::malformed)?;
            parameters.name = value.into();
        } else {
            parameters.id = value.into();
        }
    }
    Ok(parameters)
}

fn no_such_method(path: &str, method: &Method, routes: &[Route]) -> Response {
    let allowed = routes.iter().map(|it| if it.method == Method::GET { "GET,HEAD" } else { it.method.as_str() });
    let detail = format!("{path} does not take {method}; the Allow header lists what it takes");
    ([(ALLOW, allowed.collect::<Vec<_>>().join(","))], Problem::new(StatusCode::METHOD_NOT_ALLOWED, detail))
        .into_response()
}

fn no_such_route(path: &str, patterns: &[&str]) -> Problem {
    let steps: Vec<&str> = path.split('/').take(8).collect();
    let fill = |pattern: &&str| {
        let filled = pattern.split('/').enumerate().map(|(index, step)| match steps.get(index) {
            Some(given) if step.starts_with('{') && !given.is_empty() => *given,
            _ => step,
        });
        filled.collect::<Vec<_>>().join("/")
    };
    let candidates: Vec<String> = patterns.iter().map(fill).collect();
    let advice = match nearest(path, candidates.iter().map(String::as_str)) {
        Some(right) => format!("did you mean {right}?"),
        None => "/openapi.json lists the routes".into(),
    };
    Problem::new(StatusCode::NOT_FOUND, format!("there is no route {path}; {advice}"))
}
