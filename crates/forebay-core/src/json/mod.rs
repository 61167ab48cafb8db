//! Event bodies as JSON, the way other languages write it.
//!
//! A body is whatever its producer's library wrote: numbers of any size, half a surrogate pair, any depth of nesting,
//! a byte-order mark, a name given twice, Python's `NaN` and `Infinity`. `serde_json` refuses a whole body for most of
//! these. Here none is an error, and a number stays text until someone reads it.

mod parser;
mod recent;

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

pub use recent::{ParsedBody, RecentBodies};

pub const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A parsed body. It is flat, so that no depth of nesting takes stack to build or to drop.
pub struct Document {
    /// The body, followed by the content of its strings that have escapes.
    text: String,
    body_len: usize,
    /// For each array or object: a [`Kind::Source`], then its items, or its names and values in the order of
    /// [`by_name`].
    nodes: Vec<Node>,
    root: Node,
    depth: usize,
    longest_name: usize,
    has_nan: bool,
}

#[derive(Clone, Copy)]
struct Node {
    kind: Kind,
    /// In `nodes` for an array or object, and else in `text`.
    start: u32,
    len: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Null,
    False,
    True,
    Number,
    String,
    Array,
    Object,
    /// Where an array or object is in the body.
    Source,
}

impl Node {
    fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

/// Any total order would do, and most names differ in length.
fn by_name(name: &[u8]) -> (usize, &[u8]) {
    (name.len(), name)
}

impl Document {
    /// The error gives the cause and its position, and quotes nothing.
    pub fn parse(body: &[u8]) -> Result<Self, String> {
        parser::parse(&decode(body))
    }

    pub fn root(&self) -> Value<'_> {
        self.value(self.root)
    }

    /// Whether this is what parsing `body` gives.
    pub fn is_of(&self, body: &[u8]) -> bool {
        let text = &self.text[..self.body_len];
        text.as_bytes() == body || text == decode(body)
    }

    /// The bytes of memory that it holds.
    pub fn size(&self) -> usize {
        self.text.capacity() + self.nodes.capacity() * size_of::<Node>()
    }

    /// At least the length of the longest path to a value, written with a separator between its steps.
    pub fn path_bytes_max(&self) -> usize {
        const INDEX_BYTES_MAX: usize = 10;
        self.depth.saturating_mul(self.longest_name.max(INDEX_BYTES_MAX) + 1).min(2 * self.body_len)
    }

    pub fn has_nan(&self) -> bool {
        self.has_nan
    }

    fn value(&self, node: Node) -> Value<'_> {
        match node.kind {
            Kind::Null | Kind::Source => Value::Null,
            Kind::False => Value::Bool(false),
            Kind::True => Value::Bool(true),
            Kind::Number => Value::Number(Number(&self.text[node.range()])),
            Kind::String => Value::String(&self.text[node.range()]),
            Kind::Array => Value::Array(Array { document: self, nodes: &self.nodes[node.range()] }),
            Kind::Object => Value::Object(Object { document: self, nodes: &self.nodes[node.range()] }),
        }
    }
}

/// Bytes that are no character become U+FFFD. UTF-16 is known by its byte-order mark, as PowerShell writes it.
fn decode(body: &[u8]) -> Cow<'_, str> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().map(|pair| unit(*pair));
        char::decode_utf16(units).map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    };
    match body {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => {
            let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
            // The strict check is several times faster.
            str::from_utf8(body).map_or_else(|_| String::from_utf8_lossy(body), Cow::Borrowed)
        }
    }
}

impl fmt::Debug for Document {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Document({} bytes)", self.body_len)
    }
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Number(Number<'a>),
    /// Half a surrogate pair is U+FFFD.
    String(&'a str),
    Array(Array<'a>),
    Object(Object<'a>),
}

/// A number as it was written, which may be `NaN`, `Infinity` or `-Infinity`.
#[derive(Clone, Copy)]
pub struct Number<'a>(pub &'a str);

impl Number<'_> {
    pub fn as_i64(self) -> Option<i64> {
        self.0.parse().ok()
    }

    pub fn as_u64(self) -> Option<u64> {
        self.0.parse().ok()
    }

    /// The nearest, which for `1e999` is infinity.
    pub fn as_f64(self) -> f64 {
        self.0.parse().unwrap_or(f64::NAN)
    }

    /// Whether JSON itself has this number.
    pub fn is_standard(self) -> bool {
        self.0.ends_with(|last: char| last.is_ascii_digit())
    }
}

#[derive(Clone, Copy)]
pub struct Array<'a> {
    document: &'a Document,
    nodes: &'a [Node],
}

impl<'a> Array<'a> {
    pub fn len(self) -> usize {
        self.nodes.len() - 1
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn get(self, index: usize) -> Option<Value<'a>> {
        self.nodes[1..].get(index).map(|node| self.document.value(*node))
    }

    pub fn items(self) -> Items<'a> {
        Items { document: self.document, nodes: self.nodes[1..].iter() }
    }

    /// As it was written.
    pub fn source(self) -> &'a str {
        &self.document.text[self.nodes[0].range()]
    }
}

pub struct Items<'a> {
    document: &'a Document,
    nodes: std::slice::Iter<'a, Node>,
}

impl<'a> Iterator for Items<'a> {
    type Item = Value<'a>;

    fn next(&mut self) -> Option<Value<'a>> {
        self.nodes.next().map(|node| self.document.value(*node))
    }
}

/// Of a name that is given twice, the last value counts.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    document: &'a Document,
    nodes: &'a [Node],
}

impl<'a> Object<'a> {
    pub fn len(self) -> usize {
        self.pairs().len()
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    pub fn get(self, name: &str) -> Option<Value<'a>> {
        let (text, pairs) = (self.document.text.as_bytes(), self.pairs());
        let index = pairs.binary_search_by_key(&by_name(name.as_bytes()), |[name, _]| by_name(&text[name.range()]));
        Some(self.document.value(pairs[index.ok()?][1]))
    }

    /// In no particular order.
    pub fn members(self) -> Members<'a> {
        Members { document: self.document, pairs: self.pairs().iter() }
    }

    /// As it was written.
    pub fn source(self) -> &'a str {
        &self.document.text[self.nodes[0].range()]
    }

    fn pairs(self) -> &'a [[Node; 2]] {
        self.nodes[1..].as_chunks().0
    }
}

pub struct Members<'a> {
    document: &'a Document,
    pairs: std::slice::Iter<'a, [Node; 2]>,
}

impl<'a> Iterator for Members<'a> {
    type Item = (&'a str, Value<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        self.pairs.next().map(|[name, value]| (&self.document.text[name.range()], self.document.value(*value)))
    }
}
