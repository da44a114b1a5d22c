//! `oxccl topo`.

use std::fs;
use std::path::Path;
use std::process::Command;

/// The exit code, the output and the errors.
fn topo(folder: &Path, args: &[&str], variables: &[(&str, &str)]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    command.arg("topo").args(args).current_dir(folder).env_clear().envs(variables.iter().copied());
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn a_saved_machine_shows_its_links_nics_and_rings() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("saved.xml"), topo(folder.path(), &["NDv2", "--xml"], &[]).1)
        .unwrap();
    let (code, text, _) = topo(folder.path(), &["saved.xml"], &[]);
    assert_eq!(code, 0);
    for line in [
        "ndv2 machine: 8 GPUs, 1 NIC",
        "2    0000:31:00.0  0     mlx5_0 (PHB)  V100",
        "mlx5_0  0000:12:00.0  0     100 Gbit/s",
        "0    -    NV2  NV1  NV1  NV2  SYS  SYS  SYS",
        "Ring 0: 0 1 3 2 6 7 5 4",
    ] {
        assert!(text.lines().any(|found| found == line), "no {line:?} in {text}");
    }
}

#[test]
fn a_dump_of_several_trays_shows_each_and_is_synthesised_whole() {
    let folder = tempfile::tempdir().unwrap();
    let gpu = r#"<gpu sm="100"><nvlink target="x" count="18" tclass="0x068000"/></gpu>"#;
    let tray = |host, extra| {
        format!(r#"<cpu host_hash="{host}"><pci busid="1:1:0.0">{gpu}</pci>{extra}</cpu>"#)
    };
    let trays = tray("0x1", "") + &tray("0x2", r#"<nic><net name="eth7"/></nic>"#);
    fs::write(folder.path().join("rack.xml"), format!("<system>{trays}</system>")).unwrap();
    let (_, text, _) = topo(folder.path(), &["rack.xml"], &[]);
    let headings: Vec<_> = text.lines().filter(|line| line.starts_with("Tray")).collect();
    assert!(headings[0].ends_with("1 GPU, 0 NICs") && headings[1].ends_with("1 NIC"), "{text}");
    assert!(topo(folder.path(), &["rack.xml", "--xml", "--tray", "1"], &[]).1.contains("eth7"));
    assert!(topo(folder.path(), &["rack.xml", "--xml"], &[]).2.contains("tray 0 of 2"));
    assert!(topo(folder.path(), &["rack.xml", "--tray", "2"], &[]).2.contains("the last is 1"));

    let mut synth = Command::new(env!("CARGO_BIN_EXE_oxccl"));
    synth.args(["synth", "rack.xml", "allgather", "-o", "plan.xml"]).current_dir(folder.path());
    assert!(synth.output().unwrap().status.success());
    assert!(fs::read_to_string(folder.path().join("plan.xml")).unwrap().contains(r#"ngpus="2""#));
}

#[test]
fn the_order_undoes_a_shuffle_and_says_when_it_is_a_guess() {
    let folder = tempfile::tempdir().unwrap();
    let (_, reference, _) = topo(folder.path(), &["ndv2", "--xml"], &[]);
    // GPUs 0 and 1 come last.
    let shuffled = reference.replace(":11:", ":e1:").replace(":21:", ":f1:");
    fs::write(folder.path().join("vm.xml"), &shuffled).unwrap();
    let expected = "CUDA_VISIBLE_DEVICES=6,7,0,1,2,3,4,5\n";
    assert_eq!(topo(folder.path(), &["vm.xml", "--order"], &[]), (0, expected.into(), "".into()));

    let blind = shuffled.replace("0x020700", "0x010802").replace("nic>", "disk>");
    fs::write(folder.path().join("vm.xml"), blind).unwrap();
    let (code, _, notes) = topo(folder.path(), &["vm.xml", "--order"], &[]);
    assert!(code == 0 && notes.contains("the links also fit"), "{notes}");
}

#[test]
fn names_stay_text_in_the_picture() {
    let folder = tempfile::tempdir().unwrap();
    let (_, reference, _) = topo(folder.path(), &["ndv4", "--xml"], &[]);
    fs::write(folder.path().join("a.xml"), reference.replace("mlx5_3", "&lt;script>&#27;"))
        .unwrap();
    let (code, text, _) = topo(folder.path(), &["a.xml", "-o", "a.svg"], &[]);
    let picture = fs::read_to_string(folder.path().join("a.svg")).unwrap();
    assert!(code == 0 && !text.contains('\x1b') && !picture.contains('\x1b'));
    assert!(picture.contains("&lt;script&gt;") && !picture.contains("<script"), "{picture}");
    assert_eq!(picture.matches("class=\"gpu\"").count(), 8);
    assert_eq!(picture.matches("×12").count(), 8);
}

#[test]
fn bad_input_is_named() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("bad.xml"), "<system>\n<cpu><pci/></cpu></system>").unwrap();
    let cause = "topology file bad.xml: invalid at line 2: <pci> lacks busid";
    for (args, variables, expected) in [
        (&["bad.xml"][..], &[][..], cause),
        (&[], &[("NCCL_TOPO_FILE", "bad.xml")], cause),
        (&["ndv3"], &[], "topology file ndv3: No such file"),
        (&["ndv2", "-o", "bad.xml"], &[], "bad.xml does not end in .svg"),
    ] {
        let (code, _, errors) = topo(folder.path(), args, variables);
        assert!(code == 1 && errors.contains(expected), "{errors}");
    }
}

/// Docker makes a folder of a mounted file that the host lacks.
#[test]
fn a_file_that_is_missing_unreadable_or_blank_counts_as_none() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("blank.xml"), "\u{feff}\r\n").unwrap();
    for (file, warns) in
        [("none.xml", true), (".", true), ("/dev/null", false), ("blank.xml", false)]
    {
        let (code, _, errors) = topo(folder.path(), &[], &[("NCCL_TOPO_FILE", file)]);
        assert_eq!((code, errors.contains("ignoring NCCL_TOPO_FILE")), (0, warns), "{errors}");
    }
}

#[test]
fn a_fabric_file_shows_its_ports_and_faults() {
    let folder = tempfile::tempdir().unwrap();
    let host = |name| {
        format!(
            r#"{{"name": "{name}", "ports": [{{"name": "eth1", "network": 3, "megabits": 940}}]}}"#
        )
    };
    let link = r#"{"from": ["a", "eth1"], "to": ["b", "eth1"], "megabits": 90}"#;
    let file = format!(
        r#"{{"version": 1, "net": "Socket", "hosts": [{}, {}], "links": [{link}]}}"#,
        host("a"),
        host("b")
    );
    fs::write(folder.path().join("fabric.json"), &file).unwrap();
    let (code, text, _) = topo(folder.path(), &["fabric.json"], &[]);
    for line in [
        "2 hosts over Socket",
        "a     eth1  940     3        b",
        "slow: a eth1 -> b eth1: 90 Mbit/s",
    ] {
        assert!(code == 0 && text.lines().any(|found| found == line), "no {line:?} in {text}");
    }
    fs::write(folder.path().join("fabric.json"), file.replace(": 1,", ": 9,")).unwrap();
    assert!(topo(folder.path(), &["fabric.json"], &[]).2.contains("it has version 9"));
}
