//! Divergence, calls, barriers and warp-wide operations.

use crate::machine::check_block;

#[test]
fn lanes_meet_again_after_a_cold_block_at_the_end() {
    let body = "and.b32 x, t, 1; setp.eq.u32 p, x, 1; @p bra cold;
        join: activemask.b32 d32; bra done;
        cold: add.u32 x, x, 1; setp.lt.u32 q, x, t; @q bra cold; bra join;
        done:";
    check_block("", body, 40, |t| if t < 32 { 0xffff_ffff } else { 0xff });
}

#[test]
fn a_value_survives_a_loop_that_uses_many_temporaries() {
    let body = "{ .reg .b32 r<6>; mul.lo.u32 r0, t, 1000; mov.u32 r1, 0;
        again: add.u32 d32, d32, r0; add.u32 r2, r1, 5; xor.b32 r3, r2, 9; setp.eq.u32 q, r1, 0; @q mov.u32 r4, r3;
        add.u32 r5, r4, 0; add.u32 d32, d32, r5; add.u32 r1, r1, 1; setp.le.u32 p, r1, t; @p bra again; }";
    check_block("", body, 64, |t| (t + 1) * (1000 * t + 12));
}

#[test]
fn jump_tables() {
    let body = "rem.u32 x, t, 3; table: .branchtargets zero, one, two; brx.idx x, table;
        two: add.u32 d32, d32, 100; one: add.u32 d32, d32, 10; zero: add.u32 d32, d32, 1";
    check_block("", body, 32, |t| [1, 11, 111][t as usize % 3]);
}

#[test]
fn direct_and_indirect_calls_with_local_memory() {
    let functions = "
        .func (.param .b32 r) twice(.param .b32 n) { .reg .b32 v; ld.param.b32 v, [n]; add.u32 v, v, v; st.param.b32 [r], v; ret; }
        .func (.param .b32 r) square(.param .b32 n) { .reg .b32 v; ld.param.b32 v, [n]; mul.lo.u32 v, v, v; st.param.b32 [r], v; }
        .func bump(.param .b64 at) { .reg .b64 w; .reg .b32 v; ld.param.b64 w, [at]; ld.u32 v, [w+4]; add.u32 v, v, 1; st.u32 [w+4], v; }";
    let body = "{ .local .align 4 .b8 cell[8]; .reg .b64 f, g; .param .b32 in; .param .b32 out; .param .b64 at;
        st.local.u32 [cell+4], t; cvta.local.u64 wide, cell; st.param.b64 [at], wide; call.uni bump, (at);
        ld.local.u32 x, [cell+4]; st.param.b32 [in], x;
        setp.lt.u32 p, t, 9; mov.u64 f, twice; mov.u64 g, square; selp.b64 f, f, g, p;
        shape: .callprototype (.param .b32 _) _ (.param .b32 _);
        call (out), f, (in), shape; ld.param.b32 d32, [out]; }";
    check_block(functions, body, 48, |t| if t < 9 { 2 * (t + 1) } else { (t + 1) * (t + 1) });
}

#[test]
fn shuffles() {
    let shuffle = |form: &str, source: fn(u64) -> Option<u64>| {
        let body = format!("shfl.sync.{form}, -1; @p add.u32 d32, d32, 1000");
        check_block("", &body, 64, |t| source(t % 32).map_or(t, |lane| 1000 + t / 32 * 32 + lane));
    };
    shuffle("up.b32 d32|p, t, 3, 0", |lane| lane.checked_sub(3));
    shuffle("up.b32 d32|p, t, 3, 0x1800", |lane| (lane % 8 >= 3).then(|| lane - 3));
    shuffle("down.b32 d32|p, t, 5, 0x101f", |lane| (lane % 16 < 11).then_some(lane + 5));
    shuffle("bfly.b32 d32|p, t, 9, 31", |lane| Some(lane ^ 9));
    shuffle("idx.b32 d32|p, t, 10, 0x181f", |lane| Some(lane / 8 * 8 + 2));
}

#[test]
fn lanes_shuffle_with_each_other_from_different_instructions() {
    let body = "setp.lt.u32 p, t, 16; @p bra lower;
        add.u32 x, t, 100; shfl.sync.bfly.b32 d32, x, 16, 31, -1; bra done;
        lower: shfl.sync.bfly.b32 d32, t, 16, 31, -1; done:";
    check_block("", body, 32, |t| if t < 16 { t + 116 } else { t - 16 });
}

#[test]
fn votes_within_member_masks() {
    let halves = "setp.lt.u32 q, t, 16; selp.b32 y, 0xffff, 0xffff0000, q; setp.lt.u32 p, t, 20;";
    check_block("", &format!("{halves} vote.sync.all.pred dp, p, y"), 32, |t| (t < 16).into());
    check_block("", &format!("{halves} vote.sync.any.pred dp, !p, y"), 32, |t| (t >= 16).into());
    check_block("", &format!("{halves} vote.sync.ballot.b32 d32, p, y"), 32, |t| {
        if t < 16 { 0xffff } else { 0xf_0000 }
    });
    check_block("", &format!("{halves} redux.sync.add.u32 d32, t, y"), 32, |t| {
        if t < 16 { 120 } else { 376 }
    });
    check_block("", "shr.u32 x, t, 2; match.any.sync.b32 d32, x, -1", 32, |t| 0xf << (t / 4 * 4));
    check_block("", "setp.ge.u32 p, t, 8; @p exit; vote.sync.ballot.b32 d32, !p, -1", 32, |t| {
        if t < 8 { 0xff } else { 0 }
    });
}

#[test]
fn barriers_order_shared_memory() {
    let slots = ".shared .align 4 .b8 slots[512];";
    let put = "mov.u32 y, slots; mad.lo.u32 x, t, 4, y; st.shared.u32 [x], t;";
    let get =
        |mask: u32| format!("xor.b32 x, t, {mask}; mad.lo.u32 x, x, 4, y; ld.shared.u32 d32, [x]");
    check_block(slots, &format!("{put} bar.sync 0; {}", get(127)), 128, |t| t ^ 127);
    check_block(
        slots,
        &format!("{put} shr.u32 x, t, 6; add.u32 x, x, 14; barrier.sync x, 64; {}", get(63)),
        128,
        |t| t ^ 63,
    );
    let hand_over = format!(
        "{put} setp.ge.u32 p, t, 32; @p bar.arrive 3, 64; @p exit; bar.sync 3, 64; {}",
        get(32)
    );
    check_block(slots, &hand_over, 64, |t| if t < 32 { t + 32 } else { 0 });
}

#[test]
fn barriers_reduce_over_the_threads_that_are_left() {
    let prelude = "setp.ge.u32 q, t, 70; @q exit; setp.lt.u32 p, t, 45;";
    let expect = |value: u64| move |t| if t < 70 { value } else { 0 };
    check_block("", &format!("{prelude} bar.red.popc.u32 d32, 0, p"), 128, expect(45));
    check_block("", &format!("{prelude} bar.red.and.pred dp, 0, p"), 128, expect(0));
    check_block("", &format!("{prelude} bar.red.and.pred dp, 0, !q"), 128, expect(1));
    check_block("", &format!("{prelude} barrier.red.or.pred dp, 1, !p"), 128, expect(1));
}

#[test]
fn a_spinning_lane_lets_the_others_run() {
    // Thread t waits for thread t + 1, so the lanes must finish in the opposite of their natural order.
    let body =
        "sub.u32 y, 63, t; spin: ld.volatile.u32 x, [scratch]; setp.ne.u32 p, x, y; @p bra spin;
        add.u32 d32, x, 1; st.volatile.u32 [scratch], d32";
    check_block("", body, 64, |t| 64 - t);
}

#[test]
fn fresh_registers_and_shared_memory_hold_garbage() {
    check_block(".shared .u32 cell;", "ld.shared.u32 d32, [cell]", 1, |_| 0x7b7b_7b7b);
    check_block("", "{ .reg .b32 unset; mov.b32 d32, unset; }", 1, |_| 0x7b7b_7b7b);
}
