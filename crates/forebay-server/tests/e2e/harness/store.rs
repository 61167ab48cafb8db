//! A shared store that is one test's own.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use super::{Server, broker_url, fresh_name, until};

pub struct Store {
    pub url: String,
    redis: Option<Child>,
}

impl Store {
    /// A server of its own, since a Redis store has no name to tell it from another. Forebay has the least rights there.
    pub fn redis() -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &address.port().to_string()]);
        command.args(["--user", "least", "on", ">p", "~*"]).args(broker_url("REDIS_LEAST_COMMANDS").split(' '));
        let redis = command.stdout(Stdio::null()).spawn().expect("redis-server must be on PATH");
        let store = Self { url: format!("redis://least:p@{address}"), redis: Some(redis) };
        until("Redis to listen", || TcpStream::connect(address).is_ok());
        store
    }

    pub fn postgres() -> Self {
        let url = broker_url("POSTGRES_URL");
        let joint = if url.contains('?') { '&' } else { '?' };
        Self { url: format!("{url}{joint}schema={}", fresh_name()), redis: None }
    }

    /// A running server on this store, with a data directory of its own.
    pub fn server(&self, config: &str) -> Server {
        let mut server = Server::prepare(config);
        server.env.push(("FOREBAY_STORE".into(), self.url.clone()));
        server.launch();
        server
    }

    /// Runs SQL on a PostgreSQL store, with its schema as the search path, and gives the output.
    pub fn sql(&self, sql: &str) -> String {
        let (url, schema) = self.url.rsplit_once("schema=").unwrap();
        let mut psql = Command::new(format!("{}/psql", broker_url("POSTGRES_BIN")));
        psql.args([&url[..url.len() - 1], "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", sql]);
        super::run(psql.env("PGOPTIONS", format!("-c search_path={schema}")), b"").ok().trim().into()
    }

    /// Loses all that it has, as a Redis without persistence does when it restarts.
    pub fn flush_redis(&self) {
        assert_eq!(self.tell_redis("FLUSHALL"), "OK");
    }

    /// Runs a command whose words are separated by spaces, with every right.
    pub fn tell_redis(&self, line: &str) -> String {
        let mut command = Command::new("redis-cli");
        command.args(["-u", &self.url.replace("least:p@", "")]).args(line.split(' '));
        super::run(&mut command, b"").ok().trim().into()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(redis) = &mut self.redis {
            let _ = redis.kill().and_then(|()| redis.wait());
        }
    }
}
