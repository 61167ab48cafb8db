//! Standing in for Bunny REST Proxy. The cases on RabbitMQ need `scripts/with-brokers`.

mod file;
mod pushes;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
mod routes;

use crate::harness::{Reply, Request, Server, Value, json, until, until_some};

const BINARY: &str = "application/octet-stream";

#[derive(Clone, Copy, PartialEq)]
enum Store {
    Embedded,
    RabbitMq,
}

macro_rules! on_each_store {
    ($($module:ident::$case:ident),* $(,)?) => {
        mod embedded {$(
            #[test]
            fn $case() {
                super::$module::$case(super::Store::Embedded);
            }
        )*}

        #[cfg(feature = "rabbitmq")]
        mod on_rabbitmq {$(
            #[test]
            fn $case() {
                super::$module::$case(super::Store::RabbitMq);
            }
        )*}
    };
}

on_each_store!(
    routes::a_published_message_is_consumed_once_with_its_headers,
    routes::requests_are_checked_in_bunnys_order_and_refused_in_its_words,
    routes::a_confirmed_message_outlives_a_crash,
    routes::a_message_whose_response_was_not_written_is_offered_again,
    routes::queue_names_are_matched_literally,
    routes::a_property_that_no_header_can_hold_is_encoded,
    pushes::a_push_has_bunnys_headers_and_leaves_out_absent_ones,
    pushes::a_redirect_fails_and_the_last_failure_moves_the_message_to_a_new_queue,
    pushes::attempts_outlive_a_restart,
    pushes::requeue_pauses_between_cycles,
    pushes::a_stop_waits_for_a_retry_in_flight_and_refuses_new_requests,
    pushes::messages_that_wait_long_for_a_retry_hold_no_slot,
    pushes::a_prefetch_of_one_keeps_order_through_retries,
    pushes::subscribers_and_consumers_of_one_queue_compete,
    pushes::every_attempt_is_measured_and_no_password_is_shown,
);

fn amqp_url() -> String {
    std::env::var("AMQP_URL").expect("AMQP_URL is not set: run the tests under scripts/with-brokers")
}

/// A name that no other test uses.
fn queue() -> String {
    format!("q{:012x}", fastrand::u64(..1 << 48))
}

struct Bunny {
    server: Server,
    url: String,
    metrics_url: String,
}

impl Bunny {
    /// JSON is YAML.
    fn prepare(url: Option<String>, file: &Value) -> Self {
        let mut server = Server::prepare("");
        server.write("config.yml", file.to_string());
        let args = ["--bunny", "config.yml", "--bunny-listen", "127.0.0.1:0", "--bunny-metrics-listen", "127.0.0.1:0"];
        server.args = args.map(String::from).into();
        server.env.extend(url.map(|url| ("BRP_CONN_STR".into(), url)));
        Self { server, url: String::new(), metrics_url: String::new() }
    }

    fn start(store: Store, file: Value) -> Self {
        let mut bunny = Self::prepare((store == Store::RabbitMq).then(amqp_url), &file);
        bunny.launch();
        bunny
    }

    /// A publisher and a consumer of one queue.
    fn with_routes(store: Store, queue: &str) -> Self {
        Self::start(store, json!({"publishers": [{"queueName": queue}], "consumers": [{"queueName": queue}]}))
    }

    fn launch(&mut self) {
        self.server.launch();
        self.server.logs("/metrics");
        let log = self.server.log();
        let after = |text, end| log.split_once(text).unwrap().1.split_once(end).unwrap().0.to_owned();
        (self.url, self.metrics_url) = (after("routes are at ", " "), after("metrics at ", "/metrics"));
    }

    fn request(&self, method: &str, path: &str) -> Request {
        Request::new(method, &self.url, path)
    }

    fn publishing(&self, queue: &str, body: impl AsRef<[u8]>) -> Request {
        self.request("POST", &format!("/publish/{queue}")).header("content-type", BINARY).body(body)
    }

    /// Gives the message's id.
    #[track_caller]
    fn publish(&self, queue: &str, body: impl AsRef<[u8]>) -> String {
        self.publishing(queue, body).ok()["messageId"].as_str().unwrap().into()
    }

    fn consume(&self, queue: &str) -> Reply {
        self.request("GET", &format!("/consume/{queue}")).send()
    }

    #[track_caller]
    fn next(&self, queue: &str) -> Reply {
        until_some("a message", || Some(self.consume(queue)).filter(|reply| reply.status == 205))
    }

    fn metrics(&self) -> String {
        Request::new("GET", &self.metrics_url, "/metrics").send().text()
    }

    #[track_caller]
    fn measures(&self, line: &str) {
        until(line, || self.metrics().lines().any(|written| written == line));
    }
}
