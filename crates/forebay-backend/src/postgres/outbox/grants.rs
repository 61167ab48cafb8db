//! What a role needs in order to publish, and no more.

use crate::postgres::database::quoted;

const BODY_TYPES: [&str; 4] = ["text", "json", "jsonb", "bytea"];

fn grants(schema: &str, role: &str) -> String {
    let (schema, role) = (quoted(schema), quoted(role));
    let functions =
        BODY_TYPES.map(|body| format!("    {schema}.publish(text, {body}, text, jsonb, text, interval, text)"));
    format!(
        "GRANT USAGE ON SCHEMA {schema} TO {role};\nGRANT EXECUTE ON FUNCTION\n{}\nTO {role};\n",
        functions.join(",\n")
    )
}

/// SQL that lets `roles` publish. With none, it makes the role `SCHEMA_publisher`, to be granted to others.
/// The schema's name has been checked.
pub fn publisher_grants(schema: &str, roles: &[String]) -> String {
    if !roles.is_empty() {
        return roles.iter().map(|role| grants(schema, role)).collect();
    }
    // PostgreSQL cuts a name at 63 bytes.
    let role = format!("{schema:.53}_publisher");
    format!(
        "-- A role that may only publish. Give it to the application's own: GRANT \"{role}\" TO app;
DO $grants$ BEGIN
IF to_regrole('\"{role}\"') IS NULL THEN
    CREATE ROLE \"{role}\" NOLOGIN;
END IF;
{}EXCEPTION WHEN insufficient_privilege THEN
    RAISE WARNING 'the role {role} was not set up: %', SQLERRM
        USING HINT = 'forebay schema --publisher ROLE grants to a role that exists.';
END $grants$;
",
        grants(schema, &role)
    )
}
