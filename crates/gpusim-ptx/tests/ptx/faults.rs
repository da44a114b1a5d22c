//! Planted mistakes, which must stop the kernel with a message that locates them.

use gpusim_ptx::FaultKind::{self, *};
use gpusim_ptx::Module;

use crate::machine::{program, run};

const DECLARATIONS: &str = ".shared .align 16 .b8 cells[64]; .shared .align 16 .b8 neighbour[64];
    .func forever() { call forever; } .extern .func elsewhere();";

/// The fragment is on one line, which the message must name.
fn expect(body: &str, kind: FaultKind, words: &str) {
    let text = program(DECLARATIONS, body);
    let line = 1 + text.lines().position(|line| line.contains(body)).unwrap();
    let fault = run(text, 64, &[[0; 3]; 64]).expect_err(body);
    assert_eq!(fault.kind, kind, "{}", fault.message);
    assert!(fault.message.contains(words), "{}", fault.message);
    assert!(
        fault.message.starts_with(&format!("kernel test, PTX line {line},")),
        "{}",
        fault.message
    );
}

#[test]
fn bad_addresses() {
    expect("st.v2.u64 [scratch+8], {a64, b64}", MisalignedAddress, "16-byte store at 0x100008");
    expect(
        "setp.eq.u32 p, t, 37; selp.b64 wide, 2, 0, p; add.u64 wide, wide, scratch; ld.u32 x, [wide]",
        MisalignedAddress,
        "thread [37, 0, 0]",
    );
    expect("ld.u64 d64, [ours+280]", IllegalAddress, "thread [63, 0, 0]: 8-byte load at 0x100700");
    expect(
        "ld.shared.u32 d32, [neighbour]; st.shared.u32 [cells+64], t",
        IllegalAddress,
        "out of bounds of the 64 bytes of Shared",
    );
    expect(
        "cvta.shared.u64 wide, cells; ld.global.u32 x, [wide]",
        IllegalAddress,
        "not an address in the Global state space",
    );
    expect("ld.shared.u32 x, [scratch]", IllegalAddress, "out of bounds");
    expect(
        "{ .local .align 4 .b8 few[16]; st.local.u32 [few+16], t; }",
        IllegalAddress,
        "of Local memory",
    );
    expect("ld.param.u64 d64, [memory+8]", IllegalAddress, "of Param memory");
    expect("cvta.param.u64 wide, memory; st.u32 [wide], t", IllegalAddress, "read-only");
}

#[test]
fn bad_barriers() {
    expect("bar.sync 16", IllegalInstruction, "no barrier 16");
    expect("bar.sync 1, 48", IllegalInstruction, "multiple of 32");
    expect("bar.sync 1, 96", IllegalInstruction, "deadlock");
    expect("shr.u32 x, t, 5; bar.sync x", IllegalInstruction, "deadlock");
    expect(
        "setp.lt.u32 p, t, 32; selp.b32 x, 64, 96, p; bar.sync 1, x",
        IllegalInstruction,
        "expects 96 threads here but 64",
    );
    expect(
        "setp.lt.u32 p, t, 5; @p bar.sync 0; @!p bar.sync 0",
        IllegalInstruction,
        "aligned barrier in divergent code",
    );
    expect("and.b32 x, t, 1; barrier.sync x", IllegalInstruction, "different barriers");
}

#[test]
fn bad_member_masks() {
    expect(
        "shfl.sync.idx.b32 d32, t, 0, 31, 0xffff",
        IllegalInstruction,
        "lane 16 is not in its own member mask",
    );
    expect(
        "setp.lt.u32 p, t, 5; @p vote.sync.any.pred dp, p, -1; barrier.sync 0",
        IllegalInstruction,
        "never all arrive",
    );
    expect(
        "setp.lt.u32 p, t, 16; selp.b32 x, -1, 0xffff0000, p; bar.warp.sync x; barrier.sync 0",
        IllegalInstruction,
        "never all arrive",
    );
}

#[test]
fn bad_control_flow() {
    expect("setp.eq.u32 p, t, 3; @p trap", Trap, "thread [3, 0, 0]");
    expect(
        "table: .branchtargets only; brx.idx t, table; only:",
        IllegalInstruction,
        "entry 1 of a table of 1",
    );
    expect("shape: .callprototype _ (); call scratch, shape", IllegalInstruction, "not a function");
    expect("call elsewhere", Unsupported, "does not define `elsewhere`");
    assert!(
        run(program(DECLARATIONS, "call forever"), 1, &[[0; 3]])
            .unwrap_err()
            .message
            .contains("`forever` is recursive")
    );
}

#[test]
fn what_is_not_implemented_is_refused() {
    expect("frobnicate.u32 d32, a32", Unsupported, "`frobnicate.u32`: unknown opcode");
    expect("add.weird.u32 d32, a32, b32", Unsupported, "unknown modifier `.weird`");
    expect("prmt.b32.f4e d32, a32, b32, c32", Unsupported, "unknown modifier `.f4e`");
    expect("ld.shared::cluster.u32 d32, [a32]", Unsupported, "unknown modifier");
    expect("mov.u32 d32, %envreg3", Unsupported, "unknown name `%envreg3`");
    expect("add.u64 d64, a32, b64", Unsupported, "wrong size");
    expect("bra nowhere", Unsupported, "unknown label");
}

#[test]
fn damaged_text_gives_errors_and_no_panic() {
    let text = program(
        DECLARATIONS,
        "ld.v2.u32 {x, y}, [ours+-8]; shfl.sync.up.b32 x|p, y, 1, 0, -1; top: @!p bra top",
    );
    let is_refused =
        |text: String| Module::parse(text).map_or(true, |module| !module.check().is_empty());
    assert!(!is_refused(text.clone()));
    let without_a_byte = (0..text.len()).map(|at| format!("{}{}", &text[..at], &text[at + 1..]));
    assert!(without_a_byte.map(is_refused).filter(|&refused| refused).count() > text.len() / 2);
    let body = text.find("{\n").unwrap();
    assert!((body..text.len()).all(|len| is_refused(text[..len].into())));
}
