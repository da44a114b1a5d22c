//! `oxccl trace`, on traces as the first release wrote them: with no names and no global ranks.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

const HEADER: &str = r#"[{"ph":"M","name":"oxccl_trace","pid":0,"tid":0,"args":{"version":1}},"#;

struct Row {
    communicator: u32,
    rank: u32,
}

impl Row {
    fn event(&self, phase: &str, name: &str, time: u64, args: Value) -> String {
        let (pid, tid) = (self.communicator, 2 * self.rank + u32::from(phase == "X"));
        let mut event =
            json!({"ts": time, "ph": phase, "name": name, "pid": pid, "tid": tid, "args": args});
        if phase == "X" {
            event["dur"] = 1000.into();
        }
        format!("{event},\n")
    }

    fn labels(&self, ranks: u32, process: u32) -> String {
        let group = format!("communicator {:016x} of {ranks} ranks", self.communicator);
        let row = format!("rank {}, process {process} on a\u{1b}b", self.rank);
        self.event("M", "process_name", 0, json!({"name": group}))
            + &self.event("M", "thread_name", 0, json!({"name": row}))
    }

    fn call(&self, name: &str, args: Value, [start, end]: [u64; 2]) -> String {
        self.event("B", name, start, args) + &self.event("E", name, end, json!({}))
    }
}

fn run(files: &[&[u8]], options: &[&str]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    command.current_dir(&folder).arg("trace").args(options);
    for (index, contents) in files.iter().enumerate() {
        fs::write(folder.path().join(index.to_string()), contents).unwrap();
        command.arg(index.to_string());
    }
    let output = command.output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    if output.status.success() { Ok(out) } else { Err(error) }
}

fn summary(files: &[&str]) -> Value {
    let files: Vec<_> = files.iter().map(|file| file.as_bytes()).collect();
    serde_json::from_str(&run(&files, &["--json"]).unwrap()).unwrap()
}

/// Gives a field of each row, multiplied and rounded.
fn column(rows: &Value, field: &str, factor: f64) -> Vec<u64> {
    let each = rows.as_array().unwrap().iter();
    each.map(|row| (row[field].as_f64().unwrap() * factor).round() as u64).collect()
}

/// Rank 2 sends 900 us late to rank 1, which then comes last to an all-reduce.
fn job() -> [String; 3] {
    [(0, 0), (1, 1000), (2, 950)].map(|(rank, arrival)| {
        let (world, pair) =
            (Row { communicator: 9, rank }, Row { communicator: 1, rank: 2 - rank });
        let transfer = match rank {
            0 => String::new(),
            1 => pair.labels(2, 11) + &pair.call("recv", json!({"bytes": 8, "peer": 0}), [0, 910]),
            _ => {
                pair.labels(2, 12) + &pair.call("send", json!({"bytes": 8, "peer": 1}), [900, 905])
            }
        };
        let call = world.call("allreduce", json!({"call": 1, "bytes": 900_000}), [arrival, 1100]);
        format!("{HEADER}\n{}{transfer}{call}", world.labels(3, 10 + rank))
    })
}

#[test]
fn times_and_bandwidths_add_up_and_a_delay_counts_for_the_rank_that_caused_it() {
    let [a, b, c] = job();
    let all = summary(&[&a, &b, &c]);
    assert_eq!(
        (&all["version"], &all["communicators"][1]["global_ranks"]),
        (&json!(1), &json!([2, 1]))
    );
    assert_eq!(column(&all["calls"], "calls", 1.0), [1, 1, 1]);
    assert_eq!(column(&all["calls"], "seconds", 1e6), [450, 910, 5]);
    assert_eq!(column(&all["calls"], "algorithm_bytes_per_second", 1e-6)[0], 2000);
    assert_eq!(column(&all["calls"], "bus_bytes_per_second", 1e-6)[0], 2667);
    assert_eq!(column(&all["ranks"], "waiting_seconds", 1e6), [1000, 900, 50]);
    assert_eq!(column(&all["ranks"], "others_waited_seconds", 1e6), [0, 150, 1800]);

    let joined = [&*a, &b, &c].concat();
    let closed = format!("\u{feff}{}]", joined.trim_end_matches([',', '\n']).replace('\n', "\r\n"));
    assert_eq!([summary(&[&joined]), summary(&[&closed])], [all.clone(), all]);
    let text = run(&[joined.as_bytes()], &[]).unwrap();
    let row = text.lines().last().unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(row, r"2 a\u{1b}b 12 2 155.0 us 50.0 us 1.8 ms");
}

#[test]
fn a_process_has_one_row_although_an_earlier_communicator_numbered_it_differently() {
    let [a, b, c] = job();
    let [new_b, new_c] = [(&b, 1), (&c, 0)].map(|(file, rank)| {
        let fields = json!({"ranks": 2, "global_rank": rank});
        file.clone() + &Row { communicator: 1, rank }.event("M", "oxccl_rank", 0, fields)
    });
    assert_eq!(summary(&[&a, &new_b, &new_c])["ranks"], summary(&[&a, &b, &c])["ranks"]);
}

#[test]
fn a_late_rank_is_found_although_its_clock_is_ahead() {
    let [a, b, c] = job();
    let ahead = b.replace(r#""ts":1000"#, r#""ts":3000"#).replace(r#""ts":1100"#, r#""ts":3100"#);
    let all = summary(&[&a, &ahead, &c]);
    assert_eq!(column(&all["ranks"], "waiting_seconds", 1e6), [1100, 900, 150]);
    assert_eq!(column(&json!([all]), "clock_skew_seconds", 1e6), [1900]);
}

#[test]
fn a_killed_jobs_trace_shows_who_had_not_come() {
    let [a, b, c] = job();
    let cut = &a[..a.len() - 20];
    let before_the_call = &b[..b.rfind(r#"{"args":{"bytes":900000"#).unwrap()];
    let padded = format!("{c}\0\0\0");
    let all = summary(&[cut, before_the_call, &padded]);
    let unfinished = json!([{
        "communicator": "0000000000000009", "collective": "allreduce", "call": 1, "error": null,
        "global_ranks": [0], "absent_global_ranks": [1],
    }]);
    assert_eq!((&all["unfinished"], &all["cut_files"]), (&unfinished, &json!(["0"])));
    assert_eq!(run(&[HEADER.as_bytes()], &[]).unwrap(), "No call has finished.\n");
}

#[test]
fn a_gpus_calls_take_their_times_from_the_gpu() {
    let row = Row { communicator: 1, rank: 0 };
    let label = json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": 1, "args": {"name": "rank 0, GPU 0"}});
    let args = |call| json!({"call": call, "bytes": 8});
    let calls = [1, 2, 3].map(|call| row.call("reduce", args(call), [call, call])).concat();
    let on_gpu = row.event("X", "reduce", 5, args(2));
    let all = summary(&[&format!("{HEADER}\n{}{label},{calls}{on_gpu}", row.labels(1, 10))]);
    assert_eq!(
        (column(&all["calls"], "seconds", 1e6), &all["untimed_calls"]),
        (vec![1000], &json!(2))
    );
}

#[test]
fn bad_input_gets_an_error_that_names_the_file_and_the_cause() {
    let [a, ..] = job();
    let without = |line| {
        Vec::from_iter(a.lines().enumerate().filter(|it| it.0 != line).map(|it| it.1)).join("\n")
    };
    let cases = [
        (String::new(), "it is empty"),
        ("rank,time\n".into(), "it is not a trace that OXCCL_TRACE wrote"),
        (without(0), "it is not a trace that OXCCL_TRACE wrote"),
        (a.replace(r#""version":1"#, r#""version":2"#), "its version is 2"),
        (a.replace("900000", "-1"), "line 4: the event is damaged: invalid value"),
        (without(2), "line 3: no earlier line names the row 0"),
        (without(3), "line 4: the event \"allreduce\" of rank 0 is out of order"),
        (a.repeat(2), "line 8: rank 0 of communicator 0000000000000009 is also in 0"),
    ];
    for (contents, words) in cases {
        let error = run(&[contents.as_bytes()], &[]).unwrap_err();
        assert!(error.starts_with(&format!("oxccl: cannot read 0: {words}")), "{error}");
    }
}
