//! Finding the PTX in a module image. The fatbin format is undocumented; tests check it against nvcc.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::sync::Arc;

use gpusim_ptx::Module;
use parking_lot::Mutex;

use crate::Machine;
use crate::error::{Code, Result};

const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();
/// A wrapper of this version also points to a list of the fatbins that were linked, ended by null.
const LINKED_WRAPPER: u32 = 2;
const HEADER_BYTES: usize = 16;
const KIND_PTX: usize = 1;
const KIND_CUBIN: usize = 2;
const FLAG_LZ4: usize = 0x2000;
const FLAG_ZSTD: usize = 0x8000;

/// A fatbin, a cubin or PTX text. Relocatable code has a fatbin for each unit.
pub struct Image<'a>(pub Vec<&'a [u8]>);

#[derive(Default)]
struct Entry<'a> {
    is_ptx: bool,
    arch: u32,
    flags: usize,
    /// The payload's length without its padding, and once it is unpacked. Both are for LZ4.
    sizes: (usize, usize),
    payload: &'a [u8],
}

/// The little-endian number at `at`.
fn field(bytes: &[u8], at: usize, len: usize) -> Option<usize> {
    Some(
        bytes
            .get(at..at + len)?
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | usize::from(byte)),
    )
}

fn entries(fatbin: &[u8]) -> Option<Vec<Entry<'_>>> {
    let mut rest = fatbin.get(field(fatbin, 6, 2)?..)?.get(..field(fatbin, 8, 8)?)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let (header, body) = rest.split_at_checked(field(rest, 4, 4)?)?;
        let (payload, next) = body.split_at_checked(field(header, 8, 8)?)?;
        if let kind @ (KIND_PTX | KIND_CUBIN) = field(header, 0, 2)? {
            entries.push(Entry {
                is_ptx: kind == KIND_PTX,
                sizes: (field(header, 16, 4)?, field(header, 56, 8)?),
                arch: field(header, 28, 4)? as u32,
                flags: field(header, 40, 8)?,
                payload,
            });
        }
        rest = next;
    }
    Some(entries)
}

impl Image<'_> {
    /// # Safety
    /// `start` must point to a whole image, or to the wrapper that nvcc puts around a fatbin, and that
    /// must outlive the result. Text must end in a NUL.
    pub unsafe fn at(start: *const u8) -> Self {
        // SAFETY: the caller's promise. No magic number contains a NUL, so none is read past the end of text.
        unsafe {
            let has_magic = |magic: [u8; 4]| (0..4).all(|at| *start.add(at) == magic[at]);
            if has_magic(FATBIN_MAGIC) {
                let len = HEADER_BYTES + start.add(8).cast::<usize>().read_unaligned();
                Self(vec![std::slice::from_raw_parts(start, len)])
            } else if !has_magic(WRAPPER_MAGIC) {
                Self(vec![CStr::from_ptr(start.cast()).to_bytes()])
            } else if start.add(4).cast::<u32>().read_unaligned() == LINKED_WRAPPER {
                let list = start.add(16).cast::<*const *const u8>().read_unaligned();
                let units = (0..).map(|at| *list.add(at)).take_while(|unit| !unit.is_null());
                Self(units.flat_map(|unit| Self::at(unit).0).collect())
            } else {
                Self::at(start.add(8).cast::<*const u8>().read_unaligned())
            }
        }
    }

    /// The newest PTX that a device of this compute capability can run. Equal images share one module,
    /// so that each kernel is decoded once per process.
    pub fn module(self, machine: &Machine) -> Result<Arc<Module>> {
        static MODULES: Mutex<BTreeMap<u64, Arc<Module>>> = Mutex::new(BTreeMap::new());
        let capability = machine.compute_capability;
        let units = self.0.iter().map(|unit| Entry::best(unit, capability));
        let (entries, compiled): (Vec<_>, Vec<_>) = units.collect::<Result<_>>()?;
        let has_machine_code = !compiled.contains(&false);
        let mut hasher = DefaultHasher::new();
        entries.iter().for_each(|entry| (entry.payload, has_machine_code).hash(&mut hasher));
        let mut modules = MODULES.lock();
        if let Some(module) = modules.get(&hasher.finish()) {
            return Ok(module.clone());
        }
        let rewrite = |text: String, (old, new): &(String, String)| text.replace(old, new);
        let text = entries.iter().map(Entry::text).collect::<Result<Vec<_>>>()?.join("\n");
        let module = Module::parse(machine.rewrite_ptx.iter().fold(text, rewrite))
            .map_err(|error| Code::InvalidPtx.because(error.to_string()))?;
        if module.target() > capability {
            return Err(Code::InvalidPtx.because(format!(
                "the PTX is for sm_{}, which is newer than the device",
                module.target()
            )));
        }
        // A driver would load the machine code, which it takes from any toolkit of its own major
        // version or an earlier one. The PTX beside it tells which toolkit that was.
        let (major, minor) = module.version();
        let needed = (major, if has_machine_code { 0 } else { minor });
        if let Some(release) = machine.driver_version
            && needed > release.ptx_version()
        {
            let cause = format!("PTX {major}.{minor} is too new for the driver of CUDA {release}");
            return Err(Code::UnsupportedPtxVersion.because(cause));
        }
        Ok(modules.entry(hasher.finish()).or_insert(Arc::new(module)).clone())
    }
}

impl<'a> Entry<'a> {
    /// The PTX to run, and whether the unit also has machine code for the device.
    fn best(unit: &'a [u8], capability: u32) -> Result<(Self, bool)> {
        if unit.starts_with(b"\x7fELF") {
            return Err(Code::NoBinaryForGpu
                .because("a cubin holds machine code, and gpusim only runs PTX"));
        }
        if !unit.starts_with(&FATBIN_MAGIC) {
            return Ok((Entry { is_ptx: true, payload: unit, ..Entry::default() }, false));
        }
        let all =
            entries(unit).ok_or_else(|| Code::InvalidImage.because("the fatbin is damaged"))?;
        let (entries, cubins): (Vec<_>, Vec<_>) = all.into_iter().partition(|entry| entry.is_ptx);
        let has_machine_code =
            cubins.iter().any(|cubin| (capability / 10 * 10..=capability).contains(&cubin.arch));
        let archs: Vec<_> = entries.iter().map(|entry| entry.arch).collect();
        let usable = entries
            .into_iter()
            .filter(|entry| entry.arch <= capability)
            .max_by_key(|entry| entry.arch);
        usable.map(|entry| (entry, has_machine_code)).ok_or_else(|| {
            Code::NoBinaryForGpu.because(format!(
                "the device is sm_{capability}, and the fatbin only has PTX for {archs:?}"
            ))
        })
    }

    fn text(&self) -> Result<String> {
        let damaged = |error: &dyn std::error::Error| Code::InvalidImage.because(error.to_string());
        let mut bytes = Vec::new();
        if self.flags & FLAG_ZSTD != 0 {
            let mut decoder = ruzstd::decoding::StreamingDecoder::new(self.payload)
                .map_err(|error| damaged(&error))?;
            decoder.read_to_end(&mut bytes).map_err(|error| damaged(&error))?;
        } else if self.flags & FLAG_LZ4 != 0 {
            let packed = self.payload.get(..self.sizes.0).unwrap_or(self.payload);
            bytes = lz4_flex::decompress(packed, self.sizes.1).map_err(|error| damaged(&error))?;
        } else {
            bytes.extend_from_slice(self.payload);
        }
        while bytes.pop_if(|byte| *byte == 0).is_some() {}
        String::from_utf8(bytes).map_err(|error| damaged(&error))
    }
}
