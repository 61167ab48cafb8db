//! The real brokers that `scripts/with-brokers` starts.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

pub fn broker_url(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set: run the tests under scripts/with-brokers"))
}

/// For a topic or a subscription, since all tests share the brokers.
pub fn fresh_name() -> String {
    format!("t{:012x}", fastrand::u64(..1 << 48))
}

/// Tables that put every topic on the back end `b`.
pub fn on_broker(url: &str) -> String {
    format!("[backends.b]\nurl = {url:?}\n[defaults.topic]\nbackend = \"b\"\n")
}

/// A way to the broker that can be cut.
pub struct Cable {
    pub url: String,
    /// `None` while it is cut.
    sockets: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Cable {
    /// It starts out cut.
    pub fn lay(broker: &str) -> Self {
        let (listener, mut url) = (TcpListener::bind("127.0.0.1:0").unwrap(), url::Url::parse(broker).unwrap());
        let (port, sockets) = (url.port().unwrap(), Arc::new(Mutex::new(None::<Vec<_>>)));
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let open = sockets.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(open) = &mut *open.lock() else { continue };
                let broker = TcpStream::connect(("127.0.0.1", port)).unwrap();
                for (from, to) in [(&client, &broker), (&broker, &client)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || std::io::copy(&mut from, &mut to));
                }
                open.extend([client, broker]);
            }
        });
        Self { url: url.into(), sockets }
    }

    pub fn set_whole(&self, whole: bool) {
        let open = std::mem::replace(&mut *self.sockets.lock(), whole.then(Vec::new));
        open.into_iter().flatten().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

/// Makes a test of each function for each broker. It is given the variable that holds the broker's URL.
macro_rules! on_each_broker {
    ($($case:ident),*) => {
        on_each_broker!(redis "redis" "REDIS_URL": $($case),*);
        on_each_broker!(rabbitmq "rabbitmq" "AMQP_URL": $($case),*);
        on_each_broker!(kafka "kafka" "KAFKA_URL": $($case),*);
    };
    ($broker:ident $feature:literal $variable:literal: $($case:ident),*) => {
        #[cfg(feature = $feature)]
        mod $broker {$(
            #[test]
            fn $case() {
                super::$case($variable);
            }
        )*}
    };
}
pub(crate) use on_each_broker;
