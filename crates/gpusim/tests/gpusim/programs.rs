use crate::setup::{case, finish};

/// Runs a case, which must exit with `status`, and print each of `messages` or else nothing.
fn expect(program: &'static str, name: &str, options: &str, status: i32, messages: &[&str]) {
    let Some(mut command) = case(program, name, options) else { return };
    let (_, printed) = finish(&mut command, status);
    assert_eq!(printed.is_empty(), messages.is_empty(), "{printed}");
    for message in messages {
        assert!(printed.contains(message), "`{message}` is not in:\n{printed}");
    }
}

/// A test for each case of a program: its name, any other options than two GPUs, and any messages.
macro_rules! cases {
    ($program:ident { $($name:ident $(($options:literal))? $(: $($message:literal),+)?;)* }) => {
        mod $program {$(
            #[test]
            fn $name() {
                let options = [$($options,)? "--gpus 2"][0];
                super::expect(stringify!($program), stringify!($name), options, 0, &[$($($message),+)?]);
            }
        )*}
    };
}

cases!(api {
    stream_order;
    events_join_devices;
    host_functions_run_in_stream_order: "a host function must not call CUDA";
    copies_and_fills;
    large_allocations_are_sparse;
    pointer_attributes;
    freed_addresses_come_back_with_new_memory("--reuse-addresses");
    calls_are_found_by_name_and_version;
    a_probe_for_an_unknown_call_finds_nothing;
    nvml_has_its_first_calls_and_the_links_fields;
    a_registered_kernel_is_described_and_is_launched_in_clusters: "whole number of clusters";
    an_allocation_tells_its_properties;
    cumem_host_memory_is_refused_only_when_it_is_created: "a location other than a device";
    context_stack: "cuMemAlloc_v2: the context was destroyed";
});

cases!(streams {
    pooled_memory_is_freed_in_stream_order: "were freed";
    peer_access_and_ipc_do_not_reach_a_pool: "an IPC handle needs", "another GPU's pool";
    a_stream_waits_until_a_word_meets_its_condition;
    a_captured_batch_of_memory_operations_runs_in_order;
    a_batch_of_copies: "cannot use the legacy stream";
});

cases!(linked {
    units_share_visible_names_and_keep_their_own;
    an_undefined_variable_is_refused: "no unit defines `absent`";
});

cases!(concurrency {
    ring_of_gpus("--gpus 8");
    counts_are_exact("--gpus 3");
    processes_over_ipc;
    processes_over_registered_memory("--gpus 2 --links none");
    processes_over_virtual_memory;
    lines_are_indivisible;
    a_rare_abort_check_is_reached;
    lanes_of_one_warp_share_a_lock;
    blocks_wait_for_room("--sms 2");
    streams_share_hardware_queues("--queues 2");
    loading_and_freeing_wait_for_kernels;
    a_dependent_launch_starts_at_the_trigger_and_waits_for_the_end;
    stalls("--stall-report 0"): "no progress", "count_in", "warp 0: lanes 0xffffffff poll 0x";
});

cases!(graphs {
    replay_uses_the_captured_arguments;
    forks_run_side_by_side_and_join;
    launches_of_one_graph_take_turns;
    external_events_order_graphs_and_streams: "only valid on a capturing stream";
    added_event_nodes_need_no_join_and_act_only_in_replays;
    an_added_edge_holds_back_an_added_node_and_what_follows_it: "already has the edge";
    capture_info;
    user_objects_outlive_their_launches: "does not hold that many references";
    modes_decide_who_may_allocate: "cuMemAlloc_v2: this thread's capture mode does not permit";
    calls_that_invalidate: "cannot be made on a capturing stream", "legacy stream was used", "outside the capture";
    beginning_and_ending_wrongly: "not joined back", "another stream began", "another thread began", "merge two";
    replay_after_free: "cuGraphLaunch: 4 bytes at", "an event that the graph uses was destroyed";
});

cases!(multicast {
    the_switch_reduces_and_broadcasts("--gpus 3 --multicast");
    processes_share_an_object("--gpus 2 --multicast --weak-memory");
    sums_need_a_release_and_an_acquire("--gpus 2 --multicast --weak-memory");
    links_carry_what_a_switch_would("--gpus 3 --multicast");
    groups_run_out("--gpus 2 --multicast --multicast-groups 1"): "granularity", "team is full", "has bound";
    an_unbound_member_faults("--gpus 2 --multicast"): "GPU 1 has no memory bound";
    support_is_off_by_default: "needs --multicast";
});

cases!(ordering {
    message_passing_needs_both_fences_in_scope("--gpus 2 --weak-memory");
    release_and_acquire_are_cumulative("--gpus 2 --weak-memory");
    only_fences_forbid_store_buffering("--gpus 2 --weak-memory");
    one_location_stays_coherent("--gpus 2 --weak-memory");
    nvlink_keeps_lines_whole_and_host_memory_does_not("--gpus 2 --weak-memory");
    pcie_tears_lines("--gpus 2 --weak-memory --links pcie");
    a_plain_poll_never_ends("--weak-memory"): "polls with a plain load";
    lanes_only_meet_where_they_synchronise("--seed 1");
    memory_is_freed_under_held_stores("--gpus 2 --weak-memory");
});

#[test]
fn correct_programs_pass_with_weak_memory() {
    for name in [
        "ring_of_gpus",
        "processes_over_ipc",
        "lines_are_indivisible",
        "a_rare_abort_check_is_reached",
        "lanes_of_one_warp_share_a_lock",
    ] {
        expect("concurrency", name, "--gpus 8 --weak-memory", 0, &[]);
    }
    for name in ["integers", "control_flow_and_large_arguments", "state_spaces"] {
        expect("language", name, "--weak-memory", 0, &[]);
    }
}

#[test]
fn a_seed_decides_the_order_of_warps() {
    let order = |options| Some(finish(&mut case("ordering", "print_order", options)?, 0).0);
    let Some(first) = order("--seed 1") else { return };
    assert_eq!(order("--seed 1").unwrap(), first);
    assert_ne!(order("--seed 2").unwrap(), first);
    assert_ne!(order("").unwrap(), first);
}

cases!(mistakes {
    misaligned_vector_store: "GPU 0: kernel _Z10put_vectorPc, PTX line ", "thread [0, 0, 0]: 16-byte store at 0x", "misaligned";
    one_past_the_end: "thread [100, 0, 0]", "out of bounds, 0 bytes after the 400 bytes";
    one_before_the_start: "out of bounds, 4 bytes before the 400 bytes";
    use_after_free: "not the start of a live device allocation", "were freed";
    pageable_memory: "neither device memory nor pinned host memory";
    missing_peer_access: "on GPU 1, and peer access is not enabled";
    peer_atomic_over_pcie("--gpus 2 --links pcie"): "no atomic operations";
    stores_over_a_lossy_link("--gpus 2 --links lossy");
    missing_set_access: "cuMemSetAccess has not given this GPU access";
    ipc_after_the_owner_frees: "cannot open its own IPC handle", "has freed it";
    copy_out_of_bounds: "cudaMemcpy: 17 bytes at", "a device pointer was given as a host pointer";
    failed_assertion: "an assertion failed";
    bad_launches: "launch bound", "out of range", "more shared memory";
    wrong_context: "no current context", "the function belongs to another context", "the stream belongs to another context";
    unknown_opcode: "kernel k, PTX line 5", "`wgmma.fence.sync.aligned`: unknown opcode";
    call_after_fork: "before this process was forked";
    call_during_exit;
    oversized_arguments: "the arguments are too large";
    a_fill_is_not_done_when_the_call_returns;
    an_old_driver("--driver-version 12.2"): "PTX 8.3 is too new for the driver of CUDA 12.2";
    machine_code_of_a_later_major_version("--driver-version 12.9 --compute-capability 8.0"): "too new";
    no_code_for_the_device("--compute-capability 7.5"): "only has PTX for [80]";
});

#[test]
fn the_host_cannot_read_a_device_pointer() {
    expect("mistakes", "host_reads_a_device_pointer", "", 128 + libc::SIGSEGV, &[]);
}

#[test]
fn an_unknown_call_ends_the_program() {
    expect("mistakes", "unknown_call", "", 127, &["undefined symbol: cudaMallocManaged"]);
}

#[test]
fn compiled_code_agrees_with_the_host_on_each_architecture() {
    for capability in ["7.5", "9.0", "12.0"] {
        for name in ["integers", "floats", "control_flow_and_large_arguments", "state_spaces"] {
            expect("language", name, &format!("--compute-capability {capability}"), 0, &[]);
        }
    }
}

#[test]
fn options_and_visible_devices_shape_the_machine() {
    let check = |options: &str, visible: Option<&str>, expected: &str| {
        let Some(mut command) = case("api", "describe", options) else { return };
        assert_eq!(
            finish(command.envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list))), 0).0,
            expected
        );
    };
    let [first, second, third] =
        ["0000:1A:00.0 GPU-00677075", "0000:1C:00.0 GPU-01677075", "0000:1E:00.0 GPU-02677075"];
    let pair =
        |kind: &str, a: &str, b: &str, links: &str| format!("{kind} {a}\n{kind} {b}\n{links}\n");
    check("--gpus 2", None, &pair("gpusim 9.0 132", first, second, "access 1 atomics 1 nvlink 1"));
    let options = "--gpus 4 --links pcie --name Pretend --compute-capability 8.6 --sms 10";
    check(
        options,
        Some("2,0,9,1"),
        &pair("Pretend 8.6 10", third, first, "access 1 atomics 0 nvlink 0"),
    );
    check(
        "--gpus 3 --links none",
        Some("GPU-01,2"),
        &pair("gpusim 9.0 132", second, third, "access 0 atomics 0 nvlink 0"),
    );
    check("--gpus 2", Some(""), "");
    check("--gpus 0", None, "");
}
