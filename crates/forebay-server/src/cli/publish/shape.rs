//! Notices input that is probably not what its sender took it for: broken JSON lines, or one JSON document.

use crate::cli::text::counted;

pub const DOCUMENT_HINT: &str = "`jq -c '.[]'` makes a line of each element of an array; --file publishes the whole as one event, and \
     --non-json allow each line as it is";

/// What to do with a line that is not JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum NonJson {
    Warn,
    Allow,
    Refuse,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub is_json: bool,
    /// It opens an object or an array. A bare number or `true` is as likely to be plain text.
    suggests_json: bool,
    is_array: bool,
    holds_cr: bool,
}

impl Shape {
    pub fn of(line: &[u8], is_json: bool) -> Self {
        let marks = first_marks(line);
        let suggests_json = match marks {
            [Some(b'{' | b'['), ..] if is_json => true,
            [Some(b'{'), Some(b'"'), _] | [Some(b'['), Some(b'{' | b'"'), _] => true,
            _ => false,
        };
        let is_array = is_json && marks[0] == Some(b'[');
        Self { is_json, suggests_json, is_array, holds_cr: !is_json && line.contains(&b'\r') }
    }
}

/// Whether a first line that is not JSON opens JSON that goes on over further lines.
pub fn opens_document(line: &[u8]) -> bool {
    matches!(first_marks(line), [Some(b'[' | b'{'), None, _] | [Some(b'['), Some(b'{'), None | Some(b'"')])
}

fn first_marks(line: &[u8]) -> [Option<u8>; 3] {
    let mut marks = line.iter().copied().filter(|byte| !byte.is_ascii_whitespace());
    [marks.next(), marks.next(), marks.next()]
}

#[derive(Default)]
struct OddLines {
    count: u64,
    first: u64,
}

impl OddLines {
    fn add_if(&mut self, holds: bool, number: u64) {
        if holds && self.count == 0 {
            self.first = number;
        }
        self.count += u64::from(holds);
    }

    fn describe(&self, what: &str) -> Option<String> {
        (self.count > 0).then(|| format!("{} {what}; the first is line {}", counted(self.count, "line"), self.first))
    }
}

/// What is odd about the lines that were stored.
pub struct Oddities {
    expects_json: bool,
    lines: u64,
    arrays: u64,
    not_json: OddLines,
    with_cr: OddLines,
}

impl Oddities {
    pub fn new(expects_json: bool) -> Self {
        Self { expects_json, lines: 0, arrays: 0, not_json: OddLines::default(), with_cr: OddLines::default() }
    }

    pub fn add(&mut self, number: u64, shape: Shape) {
        self.expects_json |= shape.suggests_json;
        self.lines += 1;
        self.arrays += u64::from(shape.is_array);
        self.not_json.add_if(!shape.is_json, number);
        self.with_cr.add_if(shape.holds_cr, number);
    }

    /// `is_whole` says that the input has ended.
    pub fn warnings(&self, is_whole: bool) -> impl Iterator<Item = String> {
        let not_json = self.not_json.describe("went out as text, not being JSON").filter(|_| self.expects_json);
        let not_json = not_json.map(|text| format!("{text}\nhint: --non-json refuse stops there; allow says nothing"));
        let with_cr = self.with_cr.describe("held a CR, which ends no line here since others end in LF");
        let one_array = (is_whole && (self.lines, self.arrays) == (1, 1))
            .then(|| format!("the only line is a JSON array, and went out as one event\nhint: {DOCUMENT_HINT}"));
        [not_json, with_cr, one_array].into_iter().flatten()
    }
}
