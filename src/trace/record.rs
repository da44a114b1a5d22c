//! One event in Chrome's JSON trace format, as one line of a fixed length.

use std::fmt::{Display, Write};

/// It divides a page. A write that a kill or a full disk cuts short ends at a page's boundary, and
/// so never leaves half an event in the way of those that other processes append.
pub const RECORD_BYTES: usize = 256;
const ENDING: &str = "}},";
const ELLIPSIS: char = '…';

/// A row of the timeline. Perfetto takes them for a process and a thread.
#[derive(Clone, Copy)]
pub struct Track {
    pub group: u32,
    pub row: u32,
}

/// An event whose `args` are still open.
pub struct Record(String);

impl Record {
    /// `name` is the library's own, and needs no escaping.
    pub fn new(phase: char, name: &str, Track { group, row }: Track) -> Self {
        Self(format!(r#"{{"ph":"{phase}","name":"{name}","pid":{group},"tid":{row},"args":{{"#))
    }

    /// Adds a time to the event itself. Chrome's unit is the microsecond.
    pub fn time(mut self, key: &str, nanoseconds: u64) -> Self {
        let field = match (nanoseconds / 1000, nanoseconds % 1000) {
            (whole, 0) => format!(r#""{key}":{whole},"#),
            (whole, fraction) => format!(r#""{key}":{whole}.{fraction:03},"#),
        };
        self.0.insert_str(1, &field);
        self
    }

    /// Adds an argument that is JSON as it is shown.
    pub fn number(mut self, key: &str, value: impl Display) -> Self {
        let comma = if self.0.ends_with('{') { "" } else { "," };
        write!(self.0, r#"{comma}"{key}":{value}"#).expect("a string takes any text");
        self
    }

    /// Adds an argument, cut short if the record has no room for it. So any long one comes last.
    pub fn text(self, key: &str, value: &str) -> Self {
        let Self(mut line) = self.number(key, '"');
        let limit = RECORD_BYTES - "\"".len() - ENDING.len() - "\n".len() - ELLIPSIS.len_utf8();
        for character in value.chars() {
            let before = line.len();
            match character {
                '"' | '\\' => line.extend(['\\', character]),
                ..' ' => line += &format!("\\u{:04x}", u32::from(character)),
                _ => line.push(character),
            }
            if line.len() > limit {
                line.truncate(before);
                line.push(ELLIPSIS);
                break;
            }
        }
        Self(line + "\"")
    }

    /// If `lines` ends within a line, the event shares that one.
    pub fn append_to(self, lines: &mut String) {
        lines.extend([&self.0, ENDING]);
        let padding = (lines.len() + 1).next_multiple_of(RECORD_BYTES) - 1 - lines.len();
        lines.extend(std::iter::repeat_n(' ', padding).chain(['\n']));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_stays_within_its_string_and_its_record() {
        for length in 0..300 {
            let (mut lines, value) = (String::new(), "é\"\\\n".chars().cycle().take(length));
            let record = Record::new('E', "a", Track { group: 1, row: 2 }).time("ts", 1005);
            record.text("error", &value.collect::<String>()).append_to(&mut lines);
            assert_eq!(lines.len(), RECORD_BYTES);
            let start = r#"{"ts":1.005,"ph":"E","name":"a","pid":1,"tid":2,"args":{"error":""#;
            let inside =
                lines.trim_end().strip_prefix(start).unwrap().strip_suffix("\"}},").unwrap();
            let rest = ["\\\\", "\\\"", "\\u000a", "é"]
                .iter()
                .fold(inside.into(), |rest: String, known| rest.replace(known, ""));
            // Four characters take 12 bytes, and 183 are free.
            assert_eq!(rest, if length > 61 { "…" } else { "" }, "{length}");
        }
    }
}
