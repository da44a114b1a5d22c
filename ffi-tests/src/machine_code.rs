//! The machine code in the built library, as NVIDIA's disassembler shows it.

use std::collections::HashMap;
use std::process::Command;

use crate::{built, skip, tool};

#[derive(Clone, Debug)]
pub struct Instruction {
    /// The predicate that it runs under, such as `!P0`.
    pub guard: Option<String>,
    /// The name with its modifiers, such as `LDG.E.128.STRONG.SYS`.
    pub opcode: String,
    pub operands: Vec<String>,
    /// The indices of the instructions that it may branch to or call.
    pub targets: Vec<usize>,
    /// The scoreboard that counts it until its result has come.
    pub scoreboard: Option<u32>,
    /// A bit for each scoreboard that must be clear before it issues.
    pub awaited: u32,
}

impl Instruction {
    /// Whether the opcode has the name and all the modifiers of `pattern`, such as `LDG.128`.
    pub fn is(&self, pattern: &str) -> bool {
        let (mut wanted, mut parts) = (pattern.split('.'), self.opcode.split('.'));
        wanted.next() == parts.next() && wanted.all(|it| parts.clone().any(|part| part == it))
    }

    fn ends_a_basic_block(&self) -> bool {
        ["BRA", "BRX", "BRXU", "CALL", "RET", "EXIT"].iter().any(|name| self.is(name))
    }
}

/// The instructions of `kernel` and then of the functions that it calls. If the disassembler is
/// missing, or the build lacks the architecture, this test is skipped.
pub fn disassemble(kernel: &str, architecture: u32) -> Option<Vec<Instruction>> {
    let nvdisasm = tool("OXCCL_TEST_NVDISASM")?;
    let library = std::fs::read(built("liboxccl.so")).unwrap();
    let Some(cubin) = cubin(&library, architecture) else {
        skip(&format!("this build has no machine code for sm_{architecture}"));
        return None;
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, cubin).unwrap();
    let output = Command::new(nvdisasm).args(["-c", "-hex", "-ndf"]).arg(file.path()).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let listing = String::from_utf8(output.stdout).unwrap();
    let (_, from_start) = listing.split_once(&format!("\n.text.{kernel}:")).expect("a kernel");
    Some(parse(from_start.split("\n.text.").next().unwrap()))
}

/// Walks the entries of the library's fatbin. Each is a header and a payload.
fn cubin(library: &[u8], architecture: u32) -> Option<&[u8]> {
    const MAGIC_AND_VERSION: [u8; 8] = [0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0];
    let word = |at: usize| u32::from_le_bytes(library[at..at + 4].try_into().unwrap());
    let start = library.windows(8).position(|bytes| bytes == MAGIC_AND_VERSION)?;
    let (mut entry, end) = (start + 16, start + 16 + word(start + 8) as usize);
    while entry < end {
        let payload = entry + word(entry + 4) as usize;
        let next = payload + word(entry + 8) as usize;
        if word(entry + 28) == architecture && library[payload..].starts_with(b"\x7fELF") {
            return Some(&library[payload..next]);
        }
        entry = next;
    }
    None
}

fn parse(listing: &str) -> Vec<Instruction> {
    let (mut labels, mut found) = (HashMap::new(), Vec::new());
    let mut lines = listing.lines().map(str::trim);
    while let Some(line) = lines.next() {
        if let Some(label) = line.strip_suffix(':') {
            labels.insert(label, found.len());
        } else if let Some((_, text)) = line.strip_prefix("/*").and_then(|it| it.split_once("*/")) {
            // The next line has the upper half of the encoding, which tells the scheduler what to do.
            let upper = lines.next().unwrap().trim_matches(['/', '*', ' ']);
            let upper = u64::from_str_radix(&upper[2..], 16).unwrap();
            found.push((text.split(';').next().unwrap().trim(), upper));
        }
    }
    let instruction = |(text, upper): (&str, u64)| {
        let (guard, text) = match text.strip_prefix('@').and_then(|it| it.split_once(' ')) {
            Some((guard, rest)) => (Some(guard.to_owned()), rest),
            None => (None, text),
        };
        let (opcode, rest) = text.split_once(' ').unwrap_or((text, ""));
        let words = rest.split([' ', ',', '(', ')', '"']);
        Instruction {
            guard,
            opcode: opcode.to_owned(),
            operands: rest.split_terminator(", ").map(|it| it.trim().to_owned()).collect(),
            targets: words.filter_map(|word| labels.get(word).copied()).collect(),
            scoreboard: Some((upper >> 46 & 7) as u32).filter(|&number| number != 7),
            awaited: (upper >> 52 & 0x3f) as u32,
        }
    };
    found.into_iter().map(instruction).collect()
}

/// Cuts `code` after every branch and before every branch's target.
pub fn basic_blocks(code: &[Instruction]) -> Vec<&[Instruction]> {
    let branches = code.iter().enumerate().filter(|(_, it)| it.ends_a_basic_block());
    let cuts = branches.flat_map(|(at, it)| it.targets.iter().copied().chain([at + 1]));
    let mut cuts: Vec<_> = cuts.chain([0, code.len()]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2).map(|pair| &code[pair[0]..pair[1]]).collect()
}

/// The most 16-byte loads from global memory that `path` issues with no wait for any of them between.
pub fn loads_in_flight(path: &[Instruction]) -> usize {
    let (mut pending, mut most) = ([0; 6], 0);
    for instruction in path {
        for (scoreboard, loads) in pending.iter_mut().enumerate() {
            let name = format!("SB{scoreboard}");
            if instruction.awaited >> scoreboard & 1 == 1 || instruction.operands.contains(&name) {
                *loads = 0;
            }
        }
        if let Some(scoreboard) = instruction.scoreboard
            && (instruction.is("LDG.128") || instruction.is("LD.128"))
        {
            pending[scoreboard as usize] += 1;
        }
        most = most.max(pending.iter().sum());
    }
    most
}
