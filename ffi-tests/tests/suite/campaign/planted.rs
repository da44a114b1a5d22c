//! The campaign must fail on each kind of fault that it claims to look for.

use std::ptr::null_mut;
use std::time::Duration;
use std::{env, fs, thread};

use oxccl_ffi_tests::*;

use super::blame::Failure;
use super::trial::{Fault, Phase, Transport, Trial};
use super::{attempt, in_parallel, take_part};

const SOWN: &str = "OXCCL_TEST_PLANT";

/// What the survivors of a trial do in the library's stead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plant {
    Hang,
    Crash,
    WrongResult,
    WrongRank,
    FalseDeath,
    Descriptor,
    Thread,
    Mapping,
    File,
    Process,
    Heap,
    GpuMemory,
}

use Plant::*;

/// With what the trial must say.
const PLANTS: [(Plant, &str); 12] = [
    (Hang, "did not end within"),
    (Crash, "SIGUSR1"),
    (WrongResult, "elements are wrong"),
    (WrongRank, "it does not name the victim"),
    (FalseDeath, "a living rank is declared dead"),
    (Descriptor, "descriptor /dev/zero"),
    (Thread, "thread planted"),
    (Mapping, "mapping /dev/zero"),
    (File, "the files [\"planted\"]"),
    (Process, "child process"),
    (Heap, "bytes of the heap"),
    (GpuMemory, "bytes of GPU memory"),
];

impl Plant {
    pub fn sow(self, job: Job) -> Job {
        let job = job.env(SOWN, format!("{self:?}"));
        if self == Hang { job.deadline(Duration::from_secs(1)) } else { job }
    }

    pub fn sown() -> Option<Self> {
        let name = env::var(SOWN).ok()?;
        PLANTS.into_iter().map(|(plant, _)| plant).find(|plant| format!("{plant:?}") == name)
    }

    /// After a call that has succeeded.
    pub fn spoil(self, call: &Call) {
        if self == WrongResult {
            let output = call.buffers().last().unwrap();
            let mut contents = output.read();
            contents[output.bytes() / 2] ^= 1;
            output.write(&contents);
        }
    }

    pub fn garble(self, failure: &mut Failure, trial: &Trial) {
        match self {
            WrongRank => failure.sentence = format!("rank {} exited", trial.victim + 1),
            FalseDeath => failure.sentence = format!("rank {} has died", trial.victim),
            _ => {}
        }
    }

    /// Once the rank has closed everything.
    pub fn sprout(self, device: &Device) {
        let wait_for_ever = || loop {
            thread::park();
        };
        match self {
            Hang => wait_for_ever(),
            // SAFETY: a signal to this process, which leaves no core file.
            Crash => _ = unsafe { libc::raise(libc::SIGUSR1) },
            Descriptor => std::mem::forget(fs::File::open("/dev/zero").unwrap()),
            Thread => {
                let (started, has_started) = std::sync::mpsc::channel();
                let body = move || started.send(()).map(|()| wait_for_ever());
                thread::Builder::new().name("planted".into()).spawn(body).unwrap();
                has_started.recv().unwrap();
            }
            Mapping => {
                let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
                // SAFETY: a new mapping.
                unsafe { libc::mmap(null_mut(), 1, libc::PROT_READ, flags, -1, 0) };
            }
            File => fs::write(env::temp_dir().join("planted"), "").unwrap(),
            Process => drop(std::process::Command::new("true").spawn()),
            Heap => std::mem::forget(std::hint::black_box(vec![1u8; 1 << 20])),
            GpuMemory => std::mem::forget(Buffer::new(device, &[0])),
            WrongResult | WrongRank | FalseDeath => {}
        }
    }
}

#[test]
fn each_planted_fault_fails_its_trial() {
    take_part();
    in_parallel(PLANTS.into_iter(), |(plant, words)| {
        let transport =
            if plant == GpuMemory { Transport::Gpusim } else { Transport::SharedMemory };
        let suits = |trial: &Trial| {
            (trial.fault, trial.phase, trial.transport, trial.ranks())
                == (Fault::Mismatch, Phase::Teardown, transport, 2)
        };
        match attempt(&(0..).map(Trial::new).find(suits).unwrap(), Some(plant)) {
            Ok(board) => assert!(board.is_none(), "{plant:?} went unnoticed"),
            Err(output) => assert!(output.contains(words), "{plant:?} gave {output}"),
        }
    });
}
