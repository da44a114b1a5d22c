//! The plugin through its table, as NCCL would drive it. A wrong pointer fails the test's job.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_ulong};
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

use oxccl_ffi_tests::{Executor, Job, api, built};
use oxccl_net_abi::*;

use crate::machine::eventually;

pub const FILE: &str = "liboxccl_net_ib.so";
const GUARD: u8 = 0xa5;

pub static TABLE: LazyLock<NetV8> = LazyLock::new(|| {
    // SAFETY: the symbol is such a table, and the library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(built(FILE)).unwrap()));
        **library.get::<*const NetV8>("ncclNetPlugin_v8").unwrap()
    }
});

static LOG: Mutex<Vec<(c_int, String)>> = Mutex::new(Vec::new());

/// Calls a function of the table, and gives a [`Refusal`] if it fails.
macro_rules! net {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: see the top of the file.
        $crate::client::outcome(unsafe { $crate::client::TABLE.$function.unwrap()($($argument),*) })
    };
}
pub(crate) use net;

/// A status, and the warning that came with it.
#[derive(Debug)]
pub struct Refusal {
    pub status: Status,
    pub sentence: String,
}

impl Refusal {
    #[track_caller]
    pub fn assert(&self, status: Status, words: &[&str]) {
        let has_words = words.iter().all(|word| self.sentence.contains(word));
        assert!(self.status == status && has_words, "expected {status} with {words:?}: {self:?}");
    }
}

pub fn outcome(status: Status) -> Result<(), Refusal> {
    if status == SUCCESS {
        return Ok(());
    }
    let (level, sentence) = LOG.lock().unwrap().pop().expect("a failure is logged");
    assert_eq!(level, LOG_WARN, "{sentence}");
    Err(Refusal { status, sentence })
}

pub fn log() -> String {
    LOG.lock().unwrap().iter().map(|(_, line)| format!("{line}\n")).collect()
}

pub fn init() -> Result<(), Refusal> {
    type OneString =
        unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, *const c_char);
    unsafe extern "C" fn record(
        level: c_int,
        _: c_ulong,
        _: *const c_char,
        _: c_int,
        format: *const c_char,
        line: *const c_char,
    ) {
        // SAFETY: both are C strings, if the first asks for the second.
        let line = unsafe { (api::text(format) == "%s").then(|| api::text(line)) };
        LOG.lock().unwrap().push((level, line.unwrap()));
    }
    // SAFETY: Linux passes a variadic pointer as it does a named one, on x86-64 and on Arm.
    let logger = unsafe { std::mem::transmute::<OneString, Logger>(record) };
    net!(init(Some(logger)))
}

/// Runs `body` in a new process that has started the plugin with these settings.
#[track_caller]
pub fn with_plugin(settings: &[(&str, &str)], body: impl Fn() + Sync) {
    let job = Job::new(Executor::Host, 1).threads(true);
    settings.iter().fold(job, |job, (name, value)| job.env(name, value)).launch(|_| {
        init().unwrap();
        body();
    });
}

fn object(
    call: impl FnOnce(*mut Opaque) -> Result<(), Refusal>,
) -> Result<Option<Opaque>, Refusal> {
    let mut made = null_mut();
    call(&raw mut made).map(|()| (!made.is_null()).then_some(made))
}

pub type Handle = [u8; HANDLE_SIZE];

pub struct Listener(Opaque);

impl Listener {
    pub fn new(device: c_int) -> Result<(Self, Handle), Refusal> {
        let mut handle = [0; _];
        let listener = object(|made| net!(listen(device, handle.as_mut_ptr().cast(), made)))?;
        Ok((Self(listener.unwrap()), handle))
    }

    pub fn accept(&self) -> Result<Option<End>, Refusal> {
        let comm = object(|made| net!(accept(self.0, made, null_mut())))?;
        Ok(comm.map(|comm| End { comm, sends: false }))
    }

    /// Drives both ends in turn, which only works if neither blocks.
    pub fn meet(&self, device: c_int, handle: &mut Handle) -> (End, End) {
        let (mut sender, mut receiver) = (None, None);
        eventually(|| {
            sender = sender.take().or_else(|| connect(device, handle).unwrap());
            receiver = receiver.take().or_else(|| self.accept().unwrap());
            (sender.is_some() && receiver.is_some()).then_some(())
        });
        (sender.unwrap(), receiver.unwrap())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        net!(close_listen(self.0)).unwrap();
    }
}

pub fn connect(device: c_int, handle: &mut Handle) -> Result<Option<End>, Refusal> {
    let comm = object(|made| net!(connect(device, handle.as_mut_ptr().cast(), made, null_mut())))?;
    Ok(comm.map(|comm| End { comm, sends: true }))
}

/// The sender and the receiver.
pub fn link(from: c_int, to: c_int) -> (End, End) {
    let (listener, mut handle) = Listener::new(to).unwrap();
    listener.meet(from, &mut handle)
}

pub struct End {
    pub comm: Opaque,
    sends: bool,
}

/// Registered memory, which is never freed.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: *mut u8,
    pub bytes: usize,
    pub memory: Opaque,
}

impl Span {
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        Self { start: self.start.wrapping_add(offset), bytes, ..self }
    }

    pub fn read(self) -> Vec<u8> {
        // SAFETY: the span is within its allocation.
        unsafe { std::slice::from_raw_parts(self.start, self.bytes) }.to_vec()
    }
}

#[derive(Clone, Copy)]
pub struct Request(Opaque);

impl Request {
    pub fn test(self) -> Result<Option<usize>, Refusal> {
        let (mut done, mut size) = (-1, -1);
        net!(test(self.0, &mut done, &mut size))?;
        Ok((done == 1).then_some(size as usize))
    }

    #[track_caller]
    pub fn wait(self) -> Result<usize, Refusal> {
        eventually(|| self.test().transpose())
    }
}

impl End {
    pub fn register(&self, start: *mut u8, bytes: usize, kind: c_int) -> Result<Span, Refusal> {
        let memory = object(|made| net!(reg_mr(self.comm, start.cast(), bytes, kind, made)))?;
        Ok(Span { start, bytes, memory: memory.unwrap() })
    }

    pub fn buffer(&self, contents: Vec<u8>) -> Span {
        let contents = contents.leak();
        self.register(contents.as_mut_ptr(), contents.len(), PTR_HOST).unwrap()
    }

    pub fn try_post(&self, mut span: Span) -> Result<Option<Request>, Refusal> {
        let (mut data, mut size) = (span.start.cast(), span.bytes as c_int);
        let request = object(|made| match self.sends {
            true => net!(isend(self.comm, data, size, 0, span.memory, made)),
            false => {
                net!(irecv(self.comm, 1, &mut data, &mut size, &mut 0, &mut span.memory, made))
            }
        });
        Ok(request?.map(Request))
    }

    #[track_caller]
    pub fn post(&self, span: Span) -> Result<Request, Refusal> {
        eventually(|| self.try_post(span).transpose())
    }

    pub fn flush(&self, mut span: Span) -> Option<Request> {
        let (mut data, mut size) = (span.start.cast(), span.bytes as c_int);
        let flush = |made| net!(iflush(self.comm, 1, &mut data, &mut size, &mut span.memory, made));
        object(flush).unwrap().map(Request)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        if self.sends { net!(close_send(self.comm)) } else { net!(close_recv(self.comm)) }.unwrap();
    }
}

/// Moves messages of these sizes into larger rooms, as many at a time as the plugin takes, and
/// checks every byte of the rooms. Gives the most receives that were posted at once.
pub fn transfer((sender, receiver): &(End, End), sizes: &[usize]) -> usize {
    const SLACK: usize = 9;
    let starts: Vec<_> = sizes
        .iter()
        .scan(0, |next, size| Some(std::mem::replace(next, *next + size + SLACK)))
        .collect();
    let mut expected = vec![GUARD; sizes.iter().map(|size| size + SLACK).sum()];
    let to = receiver.buffer(expected.clone());
    for (&start, &size) in starts.iter().zip(sizes) {
        fastrand::fill(&mut expected[start..][..size]);
    }
    // Untouched when it is registered, as a fresh link buffer is.
    let from = sender.buffer(vec![0; expected.len()]);
    for (&start, &size) in starts.iter().zip(sizes) {
        // SAFETY: both have this range.
        unsafe { from.start.add(start).copy_from(expected[start..].as_ptr(), size) };
    }

    let mut sides =
        [(receiver, to, SLACK), (sender, from, 0)].map(|side| (side, 0, VecDeque::new()));
    let mut deepest = 0;
    eventually(|| {
        for ((end, buffer, slack), posted, pending) in &mut sides {
            while let Some(&size) = sizes.get(*posted)
                && let Some(request) =
                    end.try_post(buffer.part(starts[*posted], size + *slack)).unwrap()
            {
                pending.push_back((request, size));
                *posted += 1;
            }
            deepest = deepest.max(pending.len());
            while let Some(&(request, size)) = pending.front()
                && let Some(moved) = request.test().unwrap()
            {
                assert_eq!(moved, size);
                pending.pop_front();
            }
        }
        sides
            .iter()
            .all(|(_, posted, pending)| *posted == sizes.len() && pending.is_empty())
            .then_some(())
    });
    assert!(to.read() == expected, "the rooms hold other bytes than were sent");
    net!(dereg_mr(sender.comm, from.memory)).and(net!(dereg_mr(receiver.comm, to.memory))).unwrap();
    deepest
}
