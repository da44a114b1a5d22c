//! Plans that the program loads itself with `mscclLoadAlgo`. They belong to the process.

use std::path::Path;

use oxccl_plan::catalog::Entry;
use oxccl_plan::verify::Remark;
use parking_lot::Mutex;

use crate::base::error::{Code, Error, Result, fail};
use crate::base::log;
use crate::plans;

/// A handle is an index. Handles are not reused, so a stale one cannot name another plan.
static LOADED: Mutex<Vec<Option<Entry>>> = Mutex::new(Vec::new());

pub fn load(path: &Path, rank: i32) -> Result<i32> {
    let entry = log::scoped(|| plans::load_file(path))
        .map_err(|rejected| Error::new(Code::InvalidUsage, rejected.to_string()))?;
    let ranks = entry.verified.plan.shape.ranks;
    if !u32::try_from(rank).is_ok_and(|rank| rank < ranks) {
        fail!(InvalidArgument, "rank {rank} is not one of the {ranks} ranks of {}", entry.name);
    }
    if entry.verified.remarks.contains(&Remark::RankDependentOrder) {
        let (path, remark) = (path.display(), Remark::RankDependentOrder);
        let warning =
            format!("{path} {remark}, so floating-point results may differ between ranks");
        log::scoped(|| log::warn_once(warning));
    }
    let mut loaded = LOADED.lock();
    // Naming a plan overrides the sizes, the machine and the hosts that it offers itself for.
    loaded.push(Some(Entry { bytes: 0..=u64::MAX, machine: None, layout: None, ..entry }));
    Ok(loaded.len() as i32 - 1)
}

pub fn get(handle: i32) -> Result<Entry> {
    with_place(handle, |place| place.clone())
}

pub fn unload(handle: i32) -> Result<()> {
    with_place(handle, Option::take).map(drop)
}

fn with_place(handle: i32, get: impl FnOnce(&mut Option<Entry>) -> Option<Entry>) -> Result<Entry> {
    let mut loaded = LOADED.lock();
    match usize::try_from(handle).ok().and_then(|handle| loaded.get_mut(handle)).and_then(get) {
        Some(entry) => Ok(entry),
        None => fail!(InvalidArgument, "{handle} is not the handle of a loaded plan"),
    }
}
