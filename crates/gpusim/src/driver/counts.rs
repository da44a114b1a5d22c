//! Counting what a process asks of the driver, and what its kernels do.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use gpusim_ptx::{Counts, Home, Switched, Tally, Traffic};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

const FORMAT_VERSION: u32 = 1;

/// Relaxed: it only spares the locks, which order the counts.
static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static CALLS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());
static TALLY: Mutex<Option<Tally>> = Mutex::new(None);

/// Starts from zero.
pub fn start() {
    CALLS.lock().clear();
    *TALLY.lock() = Some(Tally::default());
    IS_COUNTING.store(true, Ordering::Relaxed);
}

/// Runs a call's body. The calls that it makes in turn are not counted.
pub fn call<T>(name: &'static str, body: impl FnOnce() -> T) -> T {
    thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });
    if !IS_COUNTING.load(Ordering::Relaxed) || IS_INSIDE.replace(true) {
        return body();
    }
    *CALLS.lock().entry(name).or_default() += 1;
    let outcome = body();
    IS_INSIDE.set(false);
    outcome
}

pub(super) fn tally() -> Option<MappedMutexGuard<'static, Tally>> {
    let guard = IS_COUNTING.load(Ordering::Relaxed).then(|| TALLY.lock())?;
    MutexGuard::try_map(guard, Option::as_mut).ok()
}

/// Gives the report that `docs/internals/gpusim.md` describes, unless counting was not started.
pub fn stop() -> Option<String> {
    IS_COUNTING.store(false, Ordering::Relaxed);
    let tally = TALLY.lock().take()?;
    let mut report = String::new();
    write_report(&mut report, &tally).expect("a string takes any text");
    Some(report)
}

fn write_report(report: &mut String, tally: &Tally) -> std::fmt::Result {
    writeln!(report, "counts version={FORMAT_VERSION}")?;
    for (name, times) in CALLS.lock().iter() {
        writeln!(report, "call name={name} times={times}")?;
    }
    for (gpu, Counts { instructions, system_fences, crossings, traffic }) in &tally.gpus {
        writeln!(
            report,
            "kernels gpu={gpu} instructions={instructions} system_fences={system_fences} crossings={crossings}"
        )?;
        for (start, Traffic { len, home, loaded, stored }) in traffic {
            let home = match home {
                Home::Device { gpu, .. } => gpu.to_string(),
                Home::Host | Home::Block => "host".into(),
            };
            writeln!(
                report,
                "memory gpu={gpu} home={home} start={start} len={len} loaded={} loaded_wide={} stored={} stored_wide={}",
                loaded.bytes, loaded.wide_bytes, stored.bytes, stored.wide_bytes
            )?;
        }
    }
    for (gpu, Switched { sent, received }) in &tally.switched {
        writeln!(
            report,
            "switch gpu={gpu} sent={} sent_wide={} received={} received_wide={}",
            sent.bytes, sent.wide_bytes, received.bytes, received.wide_bytes
        )?;
    }
    Ok(())
}
