//! Events as AMQP messages, with no envelope around the body.

mod headers;
mod incoming;
mod outgoing;
mod stamps;

pub use self::headers::PERSISTENT;
pub use self::incoming::{Arrival, Incoming, fingerprint, read_letter};
pub use self::outgoing::{Outgoing, admit, copy};
pub use self::stamps::stamp;

#[cfg(test)]
mod tests {
    use forebay_core::event::NewEvent;
    use forebay_core::feed::DeadLetter;
    use lapin::BasicProperties;
    use lapin::message::Delivery;
    use lapin::types::{AMQPValue, FieldTable};

    use super::headers::DELIVERY_COUNT;
    use super::*;
    use crate::clock;

    pub fn delivery(properties: BasicProperties, body: &[u8]) -> Delivery {
        Delivery { properties, ..Delivery::mock(1, "".into(), "queue".into(), false, body.to_vec()) }
    }

    #[test]
    fn attributes_that_are_properties_travel_as_properties_and_come_back() {
        let event = NewEvent::new("x")
            .with_attribute("correlation_id", "c")
            .with_attribute("message_id", "m")
            .with_attribute("delivery_mode", "1")
            .with_attribute("app_id", "too long for a property ".repeat(20));
        let event = admit(event).unwrap();
        let Outgoing { properties, body, .. } = Outgoing::event(&event, true);
        assert_eq!((properties.correlation_id(), properties.message_id()), (&Some("c".into()), &Some("m".into())));
        assert_eq!((properties.delivery_mode(), properties.app_id()), (&Some(1), &None));
        assert_eq!(Incoming::new(delivery(properties, &body)).event, event);
    }

    #[test]
    fn a_foreign_message_keeps_its_id_through_redeliveries_and_as_a_dead_letter() {
        let counted = |count| {
            let mut headers = FieldTable::default();
            headers.insert(DELIVERY_COUNT.into(), AMQPValue::LongLongInt(count));
            headers.insert("Tenant".into(), AMQPValue::LongInt(7));
            BasicProperties::default().with_headers(headers).with_message_id("not an id\n".into())
        };
        let event = Incoming::new(delivery(counted(0), b"a")).event;
        assert_eq!(event.attributes["tenant"], "7");
        assert_eq!(event.id, Incoming::new(delivery(counted(3), b"a")).event.id);
        assert_ne!(event.id, Incoming::new(delivery(counted(0), b"b")).event.id);

        let letter = DeadLetter::from_text(event.into(), 2, "500".into(), clock::now());
        assert_eq!(read_letter(delivery(Outgoing::letter(&letter).properties, b"a")).1, letter);
    }

    #[test]
    fn messages_keep_their_order_when_the_clock_is_set_back() {
        let (first, mut second) = (admit(NewEvent::new("")).unwrap(), admit(NewEvent::new("")).unwrap());
        second.published_at = first.published_at - std::time::Duration::from_secs(600);
        let stamp = |event| Incoming::new(delivery(Outgoing::event(event, true).properties, b"")).arrival.stamp;
        assert!(stamp(&first) < stamp(&second));
    }
}
