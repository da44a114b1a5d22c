//! `OXCCL_TRACE`: a rank's calls as a timeline that Perfetto opens.
//! `docs/reference/formats.md` describes it.
//!
//! Nothing is buffered. A call is in the file before it can hang, and stays there after a kill.

mod file;
mod record;

use std::fs::File;
use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use crate::base::error::Error;
use crate::base::event::Event;
use crate::base::log;
use crate::base::process::signals::write_without_signals;
use crate::base::process::system;
use crate::control::Identity;
use crate::cuda::{Device, Lap, Stopwatch};
use record::{Record, Track};

/// What is submitted at once: a call, with its number if it is a collective, or a group.
enum Subject {
    Call(Event, Option<u64>),
    Group { calls: usize, bytes: usize },
}

/// One rank's part of a trace.
pub struct Trace {
    path: String,
    /// It is dropped once a write has failed.
    file: Option<File>,
    /// The row of the calling thread. The next row is the GPU's.
    track: Track,
    stopwatch: Option<Stopwatch<Subject>>,
    /// How many collectives the program has made. A captured one counts once.
    calls: u64,
    /// What has begun and not yet ended, and how many collectives that is.
    open: Option<(Subject, Lap, u64)>,
}

impl Trace {
    /// A failure is only a warning: the job can run without a trace.
    pub fn open(
        pattern: &str,
        communicator: u64,
        rank: u32,
        device: Option<Device>,
    ) -> Option<Self> {
        let path = log::expand(pattern, &system::host_name(), std::process::id());
        let warn = |cause: &_| {
            log::warn_once(format!(
                "cannot open OXCCL_TRACE {path:?}, so there is no trace: {cause}"
            ))
        };
        let file = Some(file::open(&path).inspect_err(warn).ok()?);
        let stopwatch = device.and_then(|device| {
            let warn = |error: &_| {
                log::warn_once(format!("OXCCL_TRACE gets no times from the GPU: {error}"))
            };
            Stopwatch::new(device).inspect_err(warn).ok()
        });
        // Viewers want ids that are positive, fit 31 bits and differ between all rows.
        let group = (communicator >> 34) as u32 + 1;
        let track = Track { group, row: group + 1 + 2 * rank };
        Some(Self { path, file, track, stopwatch, calls: 0, open: None })
    }

    /// Names the rank's rows for viewers, and says the same in fields for `oxccl trace`.
    pub fn introduce(
        &mut self,
        identity: &Identity,
        rank: u32,
        ranks: u32,
        device: Option<Device>,
    ) {
        let (host, process) = (system::host_name(), std::process::id());
        let (id, global_rank) = (format!("{:016x}", identity.id), identity.global_rank(rank));
        let named = identity.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let global = identity.global_ranks().map(|_| format!(" (global rank {global_rank})"));
        let global = global.unwrap_or_default();
        let label = |key, track, name: String| Record::new('M', key, track).text("name", &name);
        let fields = Record::new('M', "oxccl_rank", self.track).text("communicator", &id);
        let fields = fields.number("ranks", ranks).number("global_rank", global_rank);
        let mut labels = vec![
            label("process_name", self.track, format!("communicator {id}{named} of {ranks} ranks")),
            label(
                "thread_name",
                self.track,
                format!("rank {rank}, process {process} on {host}{global}"),
            ),
            identity.name.iter().fold(fields, |fields, name| fields.text("name", name)),
        ];
        let on_gpu = |device: Device| format!("rank {rank}, GPU {}{global}", device.ordinal());
        labels.extend(device.map(|device| label("thread_name", self.gpu_track(), on_gpu(device))));
        self.write(labels);
    }

    #[cold]
    pub fn begin(&mut self, events: &[Event], stream: usize) {
        let (mut records, mut numbers) = (self.finished_on_gpu(), self.calls + 1..);
        let mut call =
            |event: &Event| Subject::Call(*event, event.collective.and_then(|_| numbers.next()));
        let (subject, members) = match events {
            [event] => (call(event), &[][..]),
            _ => {
                let bytes = events.iter().map(|event| event.bytes).sum();
                (Subject::Group { calls: events.len(), bytes }, events)
            }
        };
        // Marks at one time would be drawn inside each other.
        let now = || since_epoch(Instant::now());
        records.push(subject.record('B', self.track, now()));
        records.extend(members.iter().map(|event| call(event).record('i', self.track, now())));
        self.write(records);
        let lap = self.stopwatch.as_mut().map_or(Lap::Untimed, |it| it.start(stream));
        let calls = events.iter().filter(|event| event.collective.is_some()).count();
        self.open = Some((subject, lap, calls as u64));
    }

    #[cold]
    pub fn end(&mut self, failure: Option<&Error>) {
        let Some((subject, lap, calls)) = self.open.take() else { return };
        self.calls += if failure.is_none() { calls } else { 0 };
        let mut record =
            Record::new('E', subject.name(), self.track).time("ts", since_epoch(Instant::now()));
        match (failure, lap, &mut self.stopwatch) {
            (Some(error), ..) => record = record.text("error", &error.to_string()),
            (_, Lap::Captured, _) => record = record.number("captured", true),
            (_, Lap::Running(start), Some(stopwatch)) => stopwatch.stop(start, subject),
            _ => {}
        }
        self.write(vec![record]);
    }

    /// Writes the GPU's times for all calls, which have run.
    pub fn catch_up(&mut self) {
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.wait_briefly();
            let records = self.finished_on_gpu();
            self.write(records);
        }
    }

    fn gpu_track(&self) -> Track {
        Track { row: self.track.row + 1, ..self.track }
    }

    fn finished_on_gpu(&mut self) -> Vec<Record> {
        let track = self.gpu_track();
        let laps = self.stopwatch.iter_mut().flat_map(Stopwatch::take_finished);
        let record = |(subject, times): (Subject, std::ops::Range<Instant>)| {
            // Perfetto rounds a fraction of a microsecond, and drops slices that then overlap.
            let [start, end] = [times.start, times.end].map(|at| since_epoch(at) / 1000 * 1000);
            subject.describe(
                Record::new('X', subject.name(), track).time("dur", end - start).time("ts", start),
            )
        };
        laps.map(record).collect()
    }

    /// Writes them in one piece, so that nothing comes between them.
    fn write(&mut self, records: Vec<Record>) {
        let mut lines = String::new();
        records.into_iter().for_each(|record| record.append_to(&mut lines));
        if let Some(Err(cause)) =
            self.file.as_mut().map(|file| write_without_signals(file, lines.as_bytes()))
        {
            self.file = None;
            let message = format!(
                "cannot write OXCCL_TRACE {:?}, so the trace ends here: {cause}",
                self.path
            );
            log::scoped(|| log::warn_once(message));
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.catch_up();
    }
}

impl Subject {
    fn name(&self) -> &str {
        match self {
            Self::Call(event, _) => event.name,
            Self::Group { .. } => "group",
        }
    }

    fn record(&self, phase: char, track: Track, time: u64) -> Record {
        self.describe(Record::new(phase, self.name(), track).time("ts", time))
    }

    fn describe(&self, mut record: Record) -> Record {
        let (event, number) = match *self {
            Self::Call(ref event, number) => (event, number),
            Self::Group { calls, bytes } => {
                return record.number("calls", calls).number("bytes", bytes);
            }
        };
        let counts = [number.map(|number| ("call", number)), Some(("bytes", event.bytes as u64))];
        let other_rank = event.other_rank.map(|(role, rank)| (role, rank.into()));
        for (key, value) in counts.into_iter().chain([other_rank]).flatten() {
            record = record.number(key, value);
        }
        if let Some((call, protocol)) = event.collective {
            record = record.text("type", &call.data_type.to_string());
            if call.collective.reduces() {
                record = record.text("op", call.op.name());
            }
            record = record.text("proto", &protocol.to_string());
        }
        record.text("algorithm", &event.algorithm.to_string_lossy())
    }
}

/// Gives nanoseconds. The wall clock lines hosts up, but is read only once, since it may jump.
fn since_epoch(instant: Instant) -> u64 {
    static ORIGIN: LazyLock<(SystemTime, Instant)> =
        LazyLock::new(|| (SystemTime::now(), Instant::now()));
    let (wall, origin) = *ORIGIN;
    // One of the two differences saturates at zero.
    let time = wall + (instant - origin) - (origin - instant);
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
