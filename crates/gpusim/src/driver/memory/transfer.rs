//! Copies and fills. Their ranges are checked, and kept alive, from the time they are submitted.

use gpusim_ptx::GARBAGE;

use super::{AddressSpace, Backing, Protection};
use crate::error::{Code, Result, require};

/// Contiguous bytes, each stored XORed with `scramble`.
struct Piece {
    bytes: *mut u8,
    len: usize,
    scramble: u8,
    _owner: Option<Backing>,
}

enum Source {
    Pieces(Vec<Piece>),
    Bytes(Vec<u8>),
    Pattern([u8; 4]),
}

pub struct Transfer {
    target: Vec<Piece>,
    source: Source,
}

// SAFETY: a piece is memory that any thread may access.
unsafe impl Send for Piece {}

impl AddressSpace {
    /// Whether an address is one that CUDA knows nothing about.
    pub fn is_pageable(&self, address: u64) -> bool {
        self.find(address).is_none() && self.diagnose(address).is_none()
    }

    pub fn is_on_device(&self, address: u64) -> bool {
        self.find(address)
            .map_or(!self.is_pageable(address), |mapping| mapping.device_memory().is_some())
    }

    /// Gives a function that reads an aligned word of up to 8 bytes, and keeps it alive.
    pub fn word_reader(&self, address: u64, len: usize) -> Result<impl Fn() -> u64 + Send + use<>> {
        let source = self.pieces(address, len)?;
        Ok(move || {
            let mut word = [0; 8];
            copy(&[Piece { bytes: word.as_mut_ptr(), len, scramble: 0, _owner: None }], &source);
            u64::from_le_bytes(word)
        })
    }

    /// Only virtual memory can be contiguous across mappings.
    fn pieces(&self, start: u64, len: usize) -> Result<Vec<Piece>> {
        let (mut pieces, mut address, end) = (Vec::new(), start, start.saturating_add(len as u64));
        while address < end {
            let invalid = |cause: &str| {
                Code::InvalidValue.because(format!("{len} bytes at {start:#x}: {cause}"))
            };
            let unknown = || {
                invalid(
                    self.diagnose(address)
                        .as_deref()
                        .unwrap_or("not all in one device or pinned allocation"),
                )
            };
            let mapping = self.find(address).ok_or_else(unknown)?;
            match &mapping.backing {
                Backing::Virtual(_, rights)
                    if rights.iter().all(|&right| right == Protection::None) =>
                {
                    return Err(invalid("cuMemSetAccess has given no GPU access"));
                }
                Backing::Multicast(..) => {
                    return Err(invalid(
                        "copies and fills of multicast addresses are not simulated",
                    ));
                }
                Backing::Imported(memory, _) if !memory.is_alive() => {
                    return Err(invalid("the process that owns this memory has freed it"));
                }
                _ => {}
            }
            pieces.push(Piece {
                bytes: mapping.bytes().wrapping_add((address - mapping.start) as usize),
                len: (end.min(mapping.end()) - address) as usize,
                scramble: if mapping.device_memory().is_some() { GARBAGE } else { 0 },
                _owner: Some(mapping.backing.clone()),
            });
            address = mapping.end();
        }
        Ok(pieces)
    }
}

impl Transfer {
    /// # Safety
    /// A pageable range must be valid until the transfer has run.
    pub unsafe fn copy(space: &AddressSpace, target: u64, source: u64, len: usize) -> Result<Self> {
        require(target != 0 && source != 0, "a pointer is null")?;
        let pieces = |start: u64| match space.is_pageable(start) {
            true => Ok(vec![Piece { bytes: start as *mut u8, len, scramble: 0, _owner: None }]),
            false => space.pieces(start, len),
        };
        Ok(Self { target: pieces(target)?, source: Source::Pieces(pieces(source)?) })
    }

    pub fn from_bytes(space: &AddressSpace, target: u64, bytes: Vec<u8>) -> Result<Self> {
        Ok(Self { target: space.pieces(target, bytes.len())?, source: Source::Bytes(bytes) })
    }

    pub fn fill(space: &AddressSpace, target: u64, len: usize, pattern: [u8; 4]) -> Result<Self> {
        Ok(Self { target: space.pieces(target, len)?, source: Source::Pattern(pattern) })
    }

    pub fn run(&mut self) {
        match &mut self.source {
            Source::Pieces(source) => copy(&self.target, source),
            Source::Bytes(bytes) => copy(
                &self.target,
                &[Piece { bytes: bytes.as_mut_ptr(), len: bytes.len(), scramble: 0, _owner: None }],
            ),
            Source::Pattern(pattern) => {
                for piece in &self.target {
                    let pattern = pattern.map(|byte| byte ^ piece.scramble);
                    // SAFETY: a piece is valid memory.
                    let (words, rest) =
                        unsafe { std::slice::from_raw_parts_mut(piece.bytes, piece.len) }
                            .as_chunks_mut();
                    words.fill(pattern);
                    rest.copy_from_slice(&pattern[..rest.len()]);
                }
            }
        }
    }
}

fn copy(target: &[Piece], source: &[Piece]) {
    // A buffer in between ensures that a kernel or host thread never sees half-unscrambled bytes.
    let mut buffer = [0_u8; 4096];
    let (mut targets, mut sources) = (target.iter().peekable(), source.iter().peekable());
    let (mut written, mut read) = (0, 0);
    while let (Some(to), Some(from)) = (targets.peek(), sources.peek()) {
        let chunk = &mut buffer[..(to.len - written).min(from.len - read).min(4096)];
        let scramble = to.scramble ^ from.scramble;
        // SAFETY: a piece is valid memory, and the chunk fits in what is left of both.
        unsafe {
            from.bytes.add(read).copy_to_nonoverlapping(chunk.as_mut_ptr(), chunk.len());
            chunk.iter_mut().for_each(|byte| *byte ^= scramble);
            to.bytes.add(written).copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
        }
        (written, read) = (written + chunk.len(), read + chunk.len());
        if targets.next_if(|to| to.len == written).is_some() {
            written = 0;
        }
        if sources.next_if(|from| from.len == read).is_some() {
            read = 0;
        }
    }
}
