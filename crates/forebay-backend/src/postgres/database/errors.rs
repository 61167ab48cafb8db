//! The driver's errors, as sentences for users. [`Error::Invalid`] here is a fault that only an operator can fix.

use std::error::Error as _;

use tokio_postgres::error::SqlState;

use super::quoted;
use crate::Error;

/// What `current_run` raises for a server that is too old.
pub const NEWER_SCHEMA: &str = "FB001";

/// Who connects, and to what.
pub struct Names {
    pub user: String,
    pub database: String,
    pub schema: String,
}

/// The innermost cause, which is the one that says something.
fn cause(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().into(),
        (None, Some(source)) => source.to_string(),
        (None, None) => error.to_string(),
    }
}

pub fn is_of_tls(error: &tokio_postgres::Error) -> bool {
    error.to_string().contains("TLS")
}

impl Names {
    pub fn connecting(&self, address: &str, error: &tokio_postgres::Error) -> Error {
        let (why, user, database) = (cause(error), quoted(&self.user), quoted(&self.database));
        let is_unencrypted = why.contains("does not support TLS");
        let advice = match error.code() {
            Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) => {
                "check the URL's user and sslmode, and the server's pg_hba.conf".into()
            }
            Some(&SqlState::INVALID_CATALOG_NAME) => format!("check the URL, or run: CREATE DATABASE {database}"),
            Some(&SqlState::INSUFFICIENT_PRIVILEGE) => format!("run: GRANT CONNECT ON DATABASE {database} TO {user}"),
            // A pooler has no code of its own for a wrong password.
            code if code == Some(&SqlState::INVALID_PASSWORD)
                || why.contains("password")
                || why.contains("authentication") =>
            {
                format!("check the password of {user}")
            }
            None if is_of_tls(error) && (is_unencrypted || why.contains("certificate")) => {
                "check sslmode and sslrootcert".into()
            }
            _ => return Error::Unavailable(format!("cannot reach PostgreSQL at {address}: {why}")),
        };
        Error::Invalid(format!("cannot log in to PostgreSQL at {address}: {why}; {advice}"))
    }

    pub fn migrating(&self, error: &tokio_postgres::Error) -> Error {
        if error.code() != Some(&SqlState::INSUFFICIENT_PRIVILEGE) {
            return self.querying(error);
        }
        let [user, database, schema] = [&self.user, &self.database, &self.schema].map(|name| quoted(name));
        Error::Invalid(format!(
            "the role {user} cannot make or migrate the schema {schema}: {}. If the schema is missing, run: GRANT CREATE \
             ON DATABASE {database} TO {user}. If it is empty, run: GRANT USAGE, CREATE ON SCHEMA {schema} TO {user}. \
             Or have its owner apply what `forebay schema` prints",
            cause(error)
        ))
    }

    pub fn querying(&self, error: &tokio_postgres::Error) -> Error {
        let why = cause(error);
        match error.code() {
            Some(&SqlState::INSUFFICIENT_PRIVILEGE) => self.lacks_privilege(&why),
            Some(&SqlState::DISK_FULL) => Error::Full(format!("PostgreSQL's disk is full: {why}")),
            Some(&SqlState::READ_ONLY_SQL_TRANSACTION) => {
                Error::Unavailable("PostgreSQL is read-only; Forebay is looking for the primary".into())
            }
            Some(code) if code.code() == NEWER_SCHEMA => self.newer_schema(),
            Some(_) => Error::Unavailable(format!("PostgreSQL answered: {why}")),
            None => Error::Unavailable(format!("the connection to PostgreSQL failed: {why}")),
        }
    }

    pub fn lacks_privilege(&self, why: &str) -> Error {
        let (user, schema) = (quoted(&self.user), quoted(&self.schema));
        let grants = ["USAGE ON", "ALL ON ALL TABLES IN", "ALL ON ALL SEQUENCES IN", "EXECUTE ON ALL FUNCTIONS IN"];
        let grants = grants.map(|what| format!("GRANT {what} SCHEMA {schema} TO {user}")).join("; ");
        Error::Invalid(format!("the role {user} lacks a privilege in PostgreSQL: {why}. Run: {grants}"))
    }

    pub fn newer_schema(&self) -> Error {
        Error::Store(format!(
            "a newer version of Forebay has migrated the schema {} in PostgreSQL, and this version cannot use it any \
             more; upgrade this server",
            quoted(&self.schema)
        ))
    }
}

/// To a caller the back end is down, whoever has to fix it.
pub fn as_outage(error: Error) -> Error {
    if let Error::Invalid(why) = error { Error::Unavailable(why) } else { error }
}

pub fn timed_out() -> Error {
    Error::Unavailable("PostgreSQL did not answer in time".into())
}
