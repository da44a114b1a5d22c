//! A campaign of trials. Each is a job of real processes, one of which suffers a fault that the
//! trial's seed decides. `docs/internals/testing.md` says how to run it.
//!
//! Every survivor must get an error that names the victim, and declares no living rank dead. But all
//! must succeed after a stop or a refused call that is repeated, and may succeed after a cut or in
//! teardown. After half of the fatal faults of the run, the survivors shrink and go on.
//!
//! A rank overwrites or frees its buffers as soon as a call has failed, and later checks that nobody
//! has written to them. Only a kill in init sets `OXCCL_TIMEOUT`, since nothing else ends the wait for
//! a rank that never came.

mod blame;
mod board;
pub mod leaks;
mod life;
mod planted;
mod saboteur;
mod tally;
mod trial;
mod work;

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;
use std::{env, fs, thread};

use board::Board;
use planted::Plant;
use tally::Tally;
use trial::{CELLS, Trial};

/// Set by the user: `FIRST..END`, or one seed.
const TRIALS: &str = "OXCCL_TEST_TRIALS";
/// Tells a job's processes their trial.
const SEED: &str = "OXCCL_TEST_TRIAL_SEED";
/// Trials mostly wait.
const AT_ONCE: usize = 12;
/// Far beyond any of the library's bounds, so that a loaded machine is no hang.
const DEADLINE: Duration = Duration::from_secs(60);

/// Gives no board if the trial is skipped.
fn launch(trial: &Trial, plant: Option<Plant>) -> Option<Board> {
    let job = trial.job().env(SEED, trial.seed.to_string()).env("TMPDIR", ".");
    // What glibc's caches hold for each thread, up to 240 KB, would count as heap in use.
    let job = job.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    let job = job.file(board::FILE, "\0".repeat(size_of::<Board>())).deadline(DEADLINE);
    let job = plant.into_iter().fold(job, |job, plant| plant.sow(job));
    let outcome = job.launch(|worker| life::live(trial, worker, plant))?;
    leaks::assert_no_files(outcome.folder.path());
    Some(Board::read(&fs::read(outcome.folder.path().join(board::FILE)).unwrap()))
}

/// In the processes of a trial, this does not return.
fn take_part() {
    if let Ok(seed) = env::var(SEED) {
        launch(&Trial::new(seed.parse().unwrap()), Plant::sown());
    }
}

/// A thread with this test's name. To the harness, its first job is the test's first.
fn namesake() -> thread::Builder {
    thread::Builder::new().name(thread::current().name().unwrap().into())
}

/// The error is all that the trial's processes printed.
fn attempt(trial: &Trial, plant: Option<Plant>) -> Result<Option<Board>, String> {
    let run = || launch(trial, plant);
    let outcome = thread::scope(|scope| namesake().spawn_scoped(scope, run).unwrap().join());
    outcome.map_err(|panic| panic.downcast::<String>().map_or(String::new(), |text| *text))
}

fn in_parallel<T>(items: impl Iterator<Item = T> + Send, serve: impl Fn(T) + Sync) {
    let items = Mutex::new(items);
    let serve_all = || std::iter::from_fn(|| items.lock().unwrap().next()).for_each(&serve);
    thread::scope(|scope| {
        (0..AT_ONCE).for_each(|_| drop(namesake().spawn_scoped(scope, serve_all).unwrap()));
    });
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var(TRIALS) else { return 0..CELLS };
    let number = |part: &str| {
        part.parse().unwrap_or_else(|_| panic!("{TRIALS} is {text:?}, not SEED or FIRST..END"))
    };
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn faults_at_random_moments() {
    take_part();
    assert!(!seeds().is_empty(), "{TRIALS} names no trial");
    let (tally, failed) = (Mutex::new(Tally::new()), Mutex::new(Vec::new()));
    in_parallel(seeds().map(Trial::new), |trial| match attempt(&trial, None) {
        Ok(board) => tally.lock().unwrap().add(&trial, board),
        Err(_) => {
            println!("FAILED: {trial}\nrepeat it with `make campaign TRIALS={}`\n", trial.seed);
            failed.lock().unwrap().push(trial.seed);
        }
    });
    let (tally, failed) = (tally.into_inner().unwrap(), failed.into_inner().unwrap());
    println!("{tally}");
    assert!(failed.is_empty(), "the trials with the seeds {failed:?} failed");
    tally.assert_faults_landed();
}
