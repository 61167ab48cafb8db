//! The `Content-Encoding` of a compressed event, from the attribute that holds AMQP's property of that name.

use forebay_core::event::Event;
use http::header::CONTENT_ENCODING;
use http::{HeaderMap, HeaderValue};

/// Many AMQP clients put a character set in the property, for which HTTP servers refuse a request. So only these count.
const COMPRESSIONS: [&str; 12] =
    ["br", "bzip2", "compress", "deflate", "gzip", "lz4", "snappy", "x-compress", "x-gzip", "xz", "zlib", "zstd"];

/// A subscription's own header of that name stays.
pub(super) fn describe(event: &Event, headers: &mut HeaderMap) {
    let Some(text) = event.attributes.get("content_encoding") else { return };
    let known = |part: &str| COMPRESSIONS.into_iter().find(|name| name.eq_ignore_ascii_case(part.trim()));
    let compressions: Vec<&str> = text.split([',', ':']).filter_map(known).collect();
    if let Some(value) = HeaderValue::try_from(compressions.join(", ")).ok().filter(|value| !value.is_empty()) {
        headers.entry(CONTENT_ENCODING).or_insert(value);
    }
}
