//! `cuLaunchKernelEx`, and its attributes.

use super::module::{Arguments, launch};
use super::{Array, unsupported};
use crate::driver::module::Shape;
use crate::driver::{Handle, driver};
use crate::error::{Result, require};

const IGNORE: u32 = 0;
const CLUSTER_DIMENSION: u32 = 4;
const CLUSTER_SCHEDULING_POLICY: u32 = 5;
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

/// A cluster's blocks are not started together, and a kernel that names its cluster is refused.
fn check_cluster(cluster: [u32; 3], grid: [u32; 3]) -> Result<()> {
    const MAX_BLOCKS: u32 = 8;
    require(driver()?.machine().compute_capability >= 90, "the device has no clusters")?;
    let blocks = cluster.into_iter().fold(1, u32::saturating_mul);
    require((1..=MAX_BLOCKS).contains(&blocks), "a cluster has from 1 to 8 blocks")?;
    let divides = (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
    require(divides, "the grid is not a whole number of clusters")
}

exports! {
    fn cuLaunchKernelEx(config: Array<Config>, function: Handle, arguments: Arguments, extra: Array<usize>) {
        let config = &config.get(1)?[0];
        let mut shape = Shape::new(config.grid, config.block, config.shared_bytes as usize);
        for Attribute { id, value: [value, second, third, ..], .. } in config.attributes.get(config.attribute_count as usize)? {
            match *id {
                IGNORE => {}
                CLUSTER_DIMENSION => check_cluster([*value, *second, *third], config.grid)?,
                CLUSTER_SCHEDULING_POLICY => require(*value <= 2, "there is no such scheduling policy")?,
                PROGRAMMATIC_STREAM_SERIALIZATION => shape.may_start_early = *value != 0,
                MEM_SYNC_DOMAIN => require(*value <= 1, "there is no such memory synchronisation domain")?,
                _ => return unsupported(&format!("launch attribute {id}")),
            }
        }
        launch(function, shape, config.stream, arguments, extra)
    }
}
