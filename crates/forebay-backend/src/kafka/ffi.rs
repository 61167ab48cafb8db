//! The calls of librdkafka that the `rdkafka` crate does not wrap, or wraps with a panic or without the
//! broker's reason. All but one block.

#![allow(unsafe_code, reason = "these calls have no safe wrapper")]

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings::*;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientContext, TopicPartitionList};

/// A librdkafka object with its destructor.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the pointer came from the constructor that goes with this destructor, and is not used again.
            unsafe { (self.1)(self.0) }
        }
    }
}

fn check(code: rd_kafka_resp_err_t) -> KafkaResult<()> {
    match code.into() {
        RDKafkaErrorCode::NoError => Ok(()),
        code => Err(KafkaError::AdminOp(code)),
    }
}

/// # Safety
/// `start` is null or points to `length` items that outlive `'a`.
unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

/// # Safety
/// `start` is null or ends in a zero.
unsafe fn text(start: *const c_char) -> Option<String> {
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned())
}

fn topic_resource(topic: &str) -> KafkaResult<Owned<rd_kafka_ConfigResource_t>> {
    let topic = CString::new(topic)?;
    // SAFETY: the name is copied.
    let resource =
        unsafe { rd_kafka_ConfigResource_new(rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, topic.as_ptr()) };
    if resource.is_null() {
        return Err(KafkaError::AdminOp(RDKafkaErrorCode::InvalidTopic));
    }
    Ok(Owned(resource, rd_kafka_ConfigResource_destroy))
}

/// Has `send` make one admin request, and waits for its successful result.
fn request<C: ClientContext>(
    client: &Client<C>,
    timeout: Duration,
    send: impl FnOnce(*mut rd_kafka_t, *const rd_kafka_AdminOptions_t, *mut rd_kafka_queue_t),
) -> KafkaResult<Owned<rd_kafka_event_t>> {
    let (handle, millis) = (client.native_ptr(), i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX));
    let mut unused = [0; 128];
    // SAFETY: the client is borrowed throughout, and a request copies its options and holds its queue by count.
    unsafe {
        let queue = Owned(rd_kafka_queue_new(handle), rd_kafka_queue_destroy);
        let options = rd_kafka_AdminOptions_new(handle, rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
        let options = Owned(options, rd_kafka_AdminOptions_destroy);
        check(rd_kafka_AdminOptions_set_request_timeout(options.0, millis, unused.as_mut_ptr(), unused.len()))?;
        send(handle, options.0, queue.0);
        let event = Owned(rd_kafka_queue_poll(queue.0, millis.saturating_add(500)), rd_kafka_event_destroy);
        if event.0.is_null() {
            return Err(KafkaError::AdminOp(RDKafkaErrorCode::OperationTimedOut));
        }
        check(rd_kafka_event_error(event.0)).map(|()| event)
    }
}

/// What the cluster says of a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TopicMetadata {
    /// A part of the topic's id, so it differs after the topic is deleted and made again. 0 before Kafka 2.8.
    pub incarnation: u32,
    pub partitions: i32,
    pub replicas: usize,
}

/// `None` if there is no such topic.
pub(super) fn describe<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    timeout: Duration,
) -> KafkaResult<Option<TopicMetadata>> {
    let name = CString::new(topic)?;
    // SAFETY: names are copied, and everything read belongs to `event`, which lives to the end of the block.
    unsafe {
        let names = rd_kafka_TopicCollection_of_topic_names([name.as_ptr()].as_mut_ptr(), 1);
        let names = Owned(names, rd_kafka_TopicCollection_destroy);
        let event = request(client, timeout, |handle, options, queue| {
            rd_kafka_DescribeTopics(handle, names.0, options, queue);
        })?;
        let mut count = 0;
        let topics = rd_kafka_DescribeTopics_result_topics(rd_kafka_event_DescribeTopics_result(event.0), &mut count);
        let &topic = slice(topics, count).first().ok_or(KafkaError::AdminOp(RDKafkaErrorCode::BadMessage))?;
        match check(rd_kafka_error_code(rd_kafka_TopicDescription_error(topic))) {
            Err(KafkaError::AdminOp(RDKafkaErrorCode::UnknownTopicOrPartition)) => return Ok(None),
            other => other?,
        }
        let partitions = rd_kafka_TopicDescription_partitions(topic, &mut count);
        let partitions = slice(partitions, count);
        let &first = partitions.first().ok_or(KafkaError::AdminOp(RDKafkaErrorCode::LeaderNotAvailable))?;
        let mut replicas = 0;
        rd_kafka_TopicPartitionInfo_replicas(first, &mut replicas);
        let incarnation = rd_kafka_Uuid_least_significant_bits(rd_kafka_TopicDescription_topic_id(topic)) as u32;
        Ok(Some(TopicMetadata { incarnation, partitions: partitions.len() as i32, replicas }))
    }
}

/// Creates a topic, or gives the code and the words of the broker's refusal.
pub(super) fn create<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    (partitions, replicas): (i32, i32),
    config: &[(&str, String)],
    timeout: Duration,
) -> KafkaResult<Option<(RDKafkaErrorCode, String)>> {
    let (name, mut why) = (CString::new(topic)?, [0; 256]);
    // SAFETY: texts and the new topic are copied, `why` is given with its length, and what is read belongs to `event`.
    unsafe {
        let new = rd_kafka_NewTopic_new(name.as_ptr(), partitions, replicas, why.as_mut_ptr(), why.len());
        if new.is_null() {
            return Ok(Some((RDKafkaErrorCode::InvalidPartitions, text(why.as_ptr()).unwrap_or_default())));
        }
        let new = Owned(new, rd_kafka_NewTopic_destroy);
        for (key, value) in config {
            let (key, value) = (CString::new(*key)?, CString::new(value.as_str())?);
            check(rd_kafka_NewTopic_set_config(new.0, key.as_ptr(), value.as_ptr()))?;
        }
        let event = request(client, timeout + Duration::from_secs(1), |handle, options, queue| {
            let millis = i32::try_from(timeout.as_millis()).unwrap_or(i32::MAX);
            rd_kafka_AdminOptions_set_operation_timeout(options.cast_mut(), millis, why.as_mut_ptr(), why.len());
            rd_kafka_CreateTopics(handle, [new.0].as_mut_ptr(), 1, options, queue);
        })?;
        let mut count = 0;
        let results = rd_kafka_CreateTopics_result_topics(rd_kafka_event_CreateTopics_result(event.0), &mut count);
        let &result = slice(results, count).first().ok_or(KafkaError::AdminOp(RDKafkaErrorCode::BadMessage))?;
        Ok(match rd_kafka_topic_result_error(result).into() {
            RDKafkaErrorCode::NoError => None,
            code => Some((code, text(rd_kafka_topic_result_error_string(result)).unwrap_or_default())),
        })
    }
}

/// A topic's settings.
pub(super) type Config = HashMap<String, String>;

/// Each topic's name and settings. `AdminClient::describe_configs` would give none in place of a refusal.
pub(super) fn configs<C: ClientContext>(
    client: &Client<C>,
    topics: &[String],
    timeout: Duration,
) -> KafkaResult<Vec<(String, KafkaResult<Config>)>> {
    let resources = topics.iter().map(|topic| topic_resource(topic)).collect::<KafkaResult<Vec<_>>>()?;
    let mut pointers: Vec<_> = resources.iter().map(|resource| resource.0).collect();
    // SAFETY: the resources are copied, and everything read belongs to `event`.
    unsafe {
        let event = request(client, timeout, |handle, options, queue| {
            rd_kafka_DescribeConfigs(handle, pointers.as_mut_ptr(), pointers.len(), options, queue);
        })?;
        let mut count = 0;
        let answers =
            rd_kafka_DescribeConfigs_result_resources(rd_kafka_event_DescribeConfigs_result(event.0), &mut count);
        let answer = |&resource: &*const rd_kafka_ConfigResource_t| {
            let mut count = 0;
            let entries = rd_kafka_ConfigResource_configs(resource, &mut count);
            let entries = slice(entries, count).iter().filter_map(|&entry| {
                text(rd_kafka_ConfigEntry_name(entry)).zip(text(rd_kafka_ConfigEntry_value(entry)))
            });
            let config = check(rd_kafka_ConfigResource_error(resource)).map(|()| entries.collect());
            (text(rd_kafka_ConfigResource_name(resource)).unwrap_or_default(), config)
        };
        Ok(slice(answers, count).iter().map(answer).collect())
    }
}

/// Sets one of a topic's settings. `AdminClient::alter_configs` would reset all the others.
pub(super) fn set_config<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    (key, value): (&str, &str),
    timeout: Duration,
) -> KafkaResult<()> {
    let (resource, key, value) = (topic_resource(topic)?, CString::new(key)?, CString::new(value)?);
    // SAFETY: texts and the resource are copied, and everything read belongs to `event`.
    unsafe {
        let set = rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET;
        let refusal = rd_kafka_ConfigResource_add_incremental_config(resource.0, key.as_ptr(), set, value.as_ptr());
        let refusal = Owned(refusal, rd_kafka_error_destroy);
        check(rd_kafka_error_code(refusal.0))?;
        let event = request(client, timeout, |handle, options, queue| {
            rd_kafka_IncrementalAlterConfigs(handle, [resource.0].as_mut_ptr(), 1, options, queue);
        })?;
        let (result, mut count) = (rd_kafka_event_IncrementalAlterConfigs_result(event.0), 0);
        let resources = rd_kafka_IncrementalAlterConfigs_result_resources(result, &mut count);
        slice(resources, count).iter().try_for_each(|&resource| check(rd_kafka_ConfigResource_error(resource)))
    }
}

/// Deletes a group's offsets for these partitions, and leaves its others.
pub(super) fn delete_offsets<C: ClientContext>(
    client: &Client<C>,
    group: &str,
    partitions: &TopicPartitionList,
    timeout: Duration,
) -> KafkaResult<()> {
    let group = CString::new(group)?;
    // SAFETY: the name, the list and the request are each copied by the call that is given them.
    let outcome = unsafe {
        let deletion = rd_kafka_DeleteConsumerGroupOffsets_new(group.as_ptr(), partitions.ptr());
        let deletion = Owned(deletion, rd_kafka_DeleteConsumerGroupOffsets_destroy);
        request(client, timeout, |handle, options, queue| {
            rd_kafka_DeleteConsumerGroupOffsets(handle, [deletion.0].as_mut_ptr(), 1, options, queue);
        })
    };
    match outcome {
        Err(KafkaError::AdminOp(RDKafkaErrorCode::GroupIdNotFound)) => Ok(()),
        other => other.map(drop),
    }
}

/// A record's headers; a null value is empty. `Headers::try_get` panics on a name that is not UTF-8.
pub(super) fn headers<'a>(message: &'a BorrowedMessage<'_>) -> impl Iterator<Item = (Cow<'a, str>, &'a [u8])> {
    let mut list = ptr::null_mut();
    // SAFETY: the list belongs to the message, which is borrowed for as long as the iterator and its items.
    let present = check(unsafe { rd_kafka_message_headers(message.ptr(), &mut list) }).is_ok();
    (0..).map_while(move |index| {
        let (mut name, mut value, mut length) = (ptr::null(), ptr::null(), 0);
        // SAFETY: as above; after a success, `name` ends in a zero and `value` is null or `length` bytes long.
        unsafe {
            (present && check(rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut length)).is_ok())
                .then(|| (CStr::from_ptr(name).to_string_lossy(), slice(value.cast(), length)))
        }
    })
}
