//! The steps from each version of the schema to the next. docs/backends/postgres.md describes the tables.

struct Step {
    name: &'static str,
    sql: &'static str,
    /// The lowest [`VERSION`] of a server that can still work once the step is taken.
    oldest_server: usize,
}

/// Step `n` leads to version `n + 1`. A released step never changes.
#[rustfmt::skip]
const STEPS: &[Step] = &[
    Step { name: "tables", sql: include_str!("sql/tables.sql"), oldest_server: 1 },
    Step { name: "store", sql: include_str!("sql/store.sql"), oldest_server: 1 },
    Step { name: "outbox", sql: include_str!("sql/outbox.sql"), oldest_server: 1 },
];

pub const VERSION: usize = STEPS.len();

const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";

/// `CREATE ... IF NOT EXISTS` would ask for the privilege even where there is nothing to do. The lock makes servers
/// that start together take turns.
const BEGINNING: &str = "
DO $step$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended('forebay schema {schema}', 0));
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = btrim('{schema}', '\"')) THEN
        CREATE SCHEMA {schema};
    END IF;
    IF to_regclass('{schema}.migrations') IS NULL THEN
        CREATE TABLE {schema}.migrations (
            version integer PRIMARY KEY,
            name text NOT NULL,
            oldest_server integer NOT NULL,
            applied_at timestamptz NOT NULL DEFAULT now()
        );
    END IF;
END $step$;
";

/// Fills in `{schema}`, `{now}` and `{run}`. The schema's name has been checked, so quotes are all that it needs.
pub(super) fn expand(sql: &str, schema: &str) -> String {
    let sql = sql.replace("{run}", &format!("(SELECT {{schema}}.current_run({VERSION}))"));
    sql.replace("{now}", NOW).replace("{schema}", &format!("\"{schema}\""))
}

/// Takes each step that is still missing. It must run in one transaction.
fn steps() -> String {
    let step = |(Step { name, sql, oldest_server }, version): (&Step, usize)| {
        format!(
            "\nDO $step$ BEGIN\nIF EXISTS (SELECT FROM {{schema}}.migrations WHERE version = {version}) THEN RETURN; END IF;\n\
             EXECUTE $sql$\n{sql}$sql$;\n\
             INSERT INTO {{schema}}.migrations VALUES ({version}, '{name}', {oldest_server});\nEND $step$;\n"
        )
    };
    BEGINNING.to_owned() + &STEPS.iter().zip(1..).map(step).collect::<String>()
}

/// All the SQL that makes or migrates the schema of this name. It can be run again.
pub fn script(schema: &str) -> String {
    expand(&format!("BEGIN ISOLATION LEVEL READ COMMITTED;\n{}\nCOMMIT;\n", steps()), schema)
}
