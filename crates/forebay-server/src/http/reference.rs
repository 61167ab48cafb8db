//! Keeps docs/reference/http.md the same as the OpenAPI document.

use std::fmt::Write;
use std::path::Path;

use serde_json::Value;

use super::openapi::{REFUSALS, document};
use super::routes;

const INTRODUCTION: &str = include_str!("reference_introduction.md");

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn cell(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace('\n', " ").replace('|', "\\|")
}

fn type_of(schema: &Value) -> String {
    if let Some((_, name)) = schema["$ref"].as_str().and_then(|reference| reference.rsplit_once('/')) {
        return format!("[{name}](#{})", name.to_lowercase());
    }
    let join = |kinds: Vec<String>| kinds.join(" or ");
    let kind = |kind: &Value| match kind.as_str() {
        Some("array") => format!("array of {}", type_of(&schema["items"])),
        kind => kind.unwrap_or("any").to_owned(),
    };
    match (&schema["oneOf"], &schema["enum"], &schema["type"]) {
        (Value::Array(choices), ..) => join(choices.iter().map(type_of).collect()),
        (_, Value::Array(words), _) => join(words.iter().map(|word| format!("`{word}`")).collect()),
        (.., Value::Array(kinds)) => join(kinds.iter().map(kind).collect()),
        (.., single) => kind(single),
    }
}

fn meaning(schema: &Value) -> String {
    std::iter::once(schema).chain(items(&schema["oneOf"])).map(|part| cell(&part["description"])).collect()
}

fn body_of(part: &Value) -> String {
    let content = entries(&part["content"]).next();
    content.map_or("none".into(), |(media_type, content)| match content["schema"].get("$ref") {
        Some(_) => type_of(&content["schema"]),
        None => format!("`{media_type}`"),
    })
}

fn write_operation(page: &mut String, route: &str, operation: &Value) -> std::fmt::Result {
    writeln!(page, "\n### {}\n\n`{route}`\n\n{}", cell(&operation["summary"]), cell(&operation["description"]))?;
    match operation.get("requestBody") {
        Some(body) if body.get("description").is_some() => writeln!(page, "\nBody: {}", cell(&body["description"]))?,
        Some(body) => writeln!(page, "\nBody: {}.", body_of(body))?,
        None => {}
    }
    let parameters: Vec<_> = items(&operation["parameters"]).filter(|parameter| parameter["in"] != "path").collect();
    if !parameters.is_empty() {
        writeln!(page, "\n| Parameter | In | Meaning |\n| --- | --- | --- |")?;
    }
    for parameter in parameters {
        let [name, place, text] = ["name", "in", "description"].map(|field| cell(&parameter[field]));
        writeln!(page, "| `{name}` | {place} | {text} |")?;
    }
    writeln!(page, "\n| Status | Body | Meaning |\n| --- | --- | --- |")?;
    let (refusals, answers): (Vec<_>, Vec<_>) =
        entries(&operation["responses"]).partition(|(_, answer)| answer.get("$ref").is_some());
    for (status, answer) in answers {
        writeln!(page, "| {status} | {} | {} |", body_of(answer), cell(&answer["description"]))?;
    }
    let refusals: Vec<_> = refusals.into_iter().map(|(status, _)| status.as_str()).collect();
    writeln!(page, "| {} | [Problem](#problem) | See [Errors](#errors). |", refusals.join(", "))
}

fn write_schema(page: &mut String, name: &str, schema: &Value) -> std::fmt::Result {
    writeln!(page, "\n### {name}")?;
    if schema.get("description").is_some() {
        writeln!(page, "\n{}", cell(&schema["description"]))?;
    }
    let parts: Vec<_> = std::iter::once(schema).chain(items(&schema["allOf"])).collect();
    if parts.iter().all(|part| part.get("properties").is_none()) {
        return writeln!(page, "\nType: {}.", type_of(schema));
    }
    for part in parts.iter().filter(|part| part.get("$ref").is_some()) {
        writeln!(page, "\nThe fields of {}, and:", type_of(part))?;
    }
    writeln!(page, "\n| Field | Type | Meaning |\n| --- | --- | --- |")?;
    for part in parts {
        for (field, property) in entries(&part["properties"]) {
            let optional = if items(&part["required"]).any(|required| required == field) { "" } else { "?" };
            writeln!(page, "| `{field}`{optional} | {} | {} |", type_of(property), meaning(property))?;
        }
    }
    Ok(())
}

fn reference_page() -> Result<String, std::fmt::Error> {
    let routes = routes();
    let document = document(&routes);
    let operations: Vec<_> = (routes.iter().filter(|route| route.is_described()))
        .map(|route| {
            let operation = &document["paths"][route.path][route.method.as_str().to_lowercase()];
            (format!("{} {}", route.method, route.path), operation)
        })
        .collect();
    let mut page = String::from(INTRODUCTION);
    writeln!(page, "\n## Routes\n\n| Route | Does | Token needs |\n| --- | --- | --- |")?;
    for (route, operation) in &operations {
        let summary = cell(&operation["summary"]);
        let anchor = summary.to_lowercase().replace(' ', "-").replace('\'', "");
        writeln!(page, "| `{route}` | [{summary}](#{anchor}) | {} |", cell(&operation["x-access"]))?;
    }
    operations.iter().try_for_each(|(route, operation)| write_operation(&mut page, route, operation))?;
    writeln!(page, "\n## Errors\n\n| Status | Meaning |\n| --- | --- |")?;
    REFUSALS.iter().try_for_each(|(status, text)| writeln!(page, "| {status} | {text} |"))?;
    writeln!(page, "\n## Shapes\n\nA field marked ? may be left out.")?;
    entries(&document["components"]["schemas"]).try_for_each(|(name, schema)| write_schema(&mut page, name, schema))?;
    Ok(page)
}

#[test]
fn the_reference_page_matches_the_routes() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference/http.md");
    let page = reference_page().unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(&path).unwrap() == page, "{} is stale: rerun with UPDATE_DOCS=1", path.display());
}

#[test]
fn every_reference_in_the_document_leads_somewhere() {
    let document = document(&routes());
    let text = document.to_string();
    let references: Vec<_> = text.split("\"$ref\":\"#").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert!(references.len() > 100);
    for reference in references {
        assert!(document.pointer(reference).is_some(), "{reference}");
    }
}
