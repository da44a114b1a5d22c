//! `cuLaunchKernelEx`, and its attributes.

use super::module::{Arguments, launch};
use super::{Array, unsupported};
use crate::driver::Handle;
use crate::driver::module::Shape;
use crate::error::require;

const IGNORE: u32 = 0;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
const MEM_SYNC_DOMAIN: u32 = 10;

/// A `CUlaunchAttribute`, whose value is a union.
#[repr(C, align(8))]
pub(crate) struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Handle,
    attributes: Array<Attribute>,
    attribute_count: u32,
}

exports! {
    fn cuLaunchKernelEx(config: Array<Config>, function: Handle, arguments: Arguments, extra: Array<usize>) {
        let config = &config.get(1)?[0];
        let mut shape = Shape::new(config.grid, config.block, config.shared_bytes as usize);
        for Attribute { id, value: [value, ..], .. } in config.attributes.get(config.attribute_count as usize)? {
            match *id {
                IGNORE => {}
                PROGRAMMATIC_STREAM_SERIALIZATION => shape.may_start_early = *value != 0,
                MEM_SYNC_DOMAIN => require(*value <= 1, "there is no such memory synchronisation domain")?,
                _ => return unsupported(&format!("launch attribute {id}")),
            }
        }
        launch(function, shape, config.stream, arguments, extra)
    }
}
