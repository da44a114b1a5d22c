//! Reads the events of a trace one at a time, since a long job's file may not fit in memory.

use std::io::{self, BufRead, Read};

use serde::Deserialize;

const VERSION: u64 = 1;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Deserialize)]
pub struct Event {
    #[serde(rename = "ph")]
    pub phase: char,
    pub name: String,
    pub pid: u64,
    pub tid: u64,
    /// Both are in microseconds.
    pub ts: Option<f64>,
    pub dur: Option<f64>,
    #[serde(default)]
    pub args: Arguments,
}

#[derive(Default, Deserialize)]
pub struct Arguments {
    version: Option<u64>,
    pub name: Option<String>,
    pub ranks: Option<u32>,
    pub global_rank: Option<u32>,
    pub call: Option<u64>,
    pub bytes: Option<u64>,
    pub peer: Option<u32>,
    pub error: Option<String>,
    #[serde(default)]
    pub captured: bool,
}

/// Counts the lines that have been read.
struct Lines<R> {
    input: R,
    line: usize,
}

impl<R: BufRead> Read for Lines<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(bytes)?;
        self.line += bytes[..count].iter().filter(|&&byte| byte == b'\n').count();
        Ok(count)
    }
}

impl<R: BufRead> Lines<R> {
    /// Moves to the next event, and says whether there is one. The array may be open, closed or one of
    /// several, and a host that crashed may have left zeros.
    fn skip_separators(&mut self) -> io::Result<bool> {
        let is_separator = |byte: &u8| {
            byte.is_ascii_whitespace() || b"[],\0".contains(byte) || BYTE_ORDER_MARK.contains(byte)
        };
        loop {
            let bytes = self.input.fill_buf()?;
            let (count, all) =
                (bytes.iter().take_while(|it| is_separator(it)).count(), bytes.len());
            self.line += bytes[..count].iter().filter(|&&byte| byte == b'\n').count();
            self.input.consume(count);
            if count < all || all == 0 {
                return Ok(all > 0);
            }
        }
    }
}

/// Gives each event to `take`, and says whether the file ends within one.
pub fn read(
    mut input: impl BufRead,
    mut take: impl FnMut(Event) -> Result<(), String>,
) -> Result<bool, String> {
    const FOREIGN: &str = "it is not a trace that OXCCL_TRACE wrote, which begins with an event \
                           named oxccl_trace";

    match input.fill_buf().map_err(|cause| cause.to_string())? {
        [] => return Err("it is empty".into()),
        [0x1f, 0x8b, ..] => return Err("it is compressed with gzip; unpack it first".into()),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => return Err("it is UTF-16; save it as UTF-8".into()),
        _ => {}
    }
    let (mut input, mut has_header) = (Lines { input, line: 1 }, false);
    while input.skip_separators().map_err(|cause| cause.to_string())? {
        let line = input.line;
        let event = match Event::deserialize(&mut serde_json::Deserializer::from_reader(&mut input))
        {
            Ok(event) => event,
            Err(cause) if cause.is_io() => return Err(cause.to_string()),
            Err(_) if !has_header => return Err(FOREIGN.into()),
            // What is left of a line that was cut short may be followed by a line end or by zeros.
            Err(cause) if cause.is_eof() => return Ok(true),
            Err(cause) if cause.is_syntax() && matches!(input.skip_separators(), Ok(false)) => {
                return Ok(true);
            }
            Err(cause) => {
                let cause = cause.to_string();
                let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
                return Err(format!("line {line}: the event is damaged: {cause}"));
            }
        };
        match (event.name == "oxccl_trace", event.args.version) {
            (true, Some(VERSION)) => has_header = true,
            (true, Some(version)) => {
                return Err(format!("its version is {version}, and this oxccl reads {VERSION}"));
            }
            _ if !has_header => return Err(FOREIGN.into()),
            _ => take(event).map_err(|cause| format!("line {line}: {cause}"))?,
        }
    }
    if has_header { Ok(false) } else { Err(FOREIGN.into()) }
}
