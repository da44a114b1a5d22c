//! `oxccl check`, on networks whose faults and speeds are known.

use std::process::Command;

use oxccl_ffi_tests::namespaces::{Networks, traffic_of};
use oxccl_ffi_tests::*;
use oxccl_plan::topology::FabricFile;

use super::across;
use super::namespaces::configure;
use crate::startup::set;

/// Runs the command as torchrun would, and gives its exit code and its output.
pub fn run_as_rank(mut command: Command, worker: &Worker) -> (i32, String) {
    command.env("OXCCL_SECRET", "of the test");
    command.envs([("MASTER_ADDR", "10.0.0.1"), ("MASTER_PORT", "29500")]);
    command.envs([
        ("NCCL_COMM_ID", "10.0.0.1:29600"),
        ("LOCAL_RANK", "0"),
        ("LOCAL_WORLD_SIZE", "1"),
    ]);
    command.env("RANK", worker.index.to_string()).env("WORLD_SIZE", worker.ranks.to_string());
    let ended = command.output().unwrap();
    let output = String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap();
    println!("{output}");
    (ended.status.code().unwrap(), output)
}

/// Runs a shell script, with `oxccl` for `$0`, that finds nothing in `/sys/class/net` but what it puts there.
fn with_own_sysfs(script: &str) -> Command {
    let mut command = Command::new("unshare");
    let script = format!("mount -t tmpfs ports /sys/class/net; {script}");
    command.args(["--mount", "sh", "-ec", &script]).arg(built("oxccl"));
    command
}

/// Gives the exit code, the output and the file that was written. The ports state these Mbit/s.
fn check(worker: &Worker, file: &str, speeds: &str) -> (i32, String, FabricFile) {
    let mut command = with_own_sysfs(
        r#"n=0
        for speed in $2; do mkdir /sys/class/net/cable$n; echo $speed >/sys/class/net/cable$n/speed; n=$((n + 1)); done
        exec "$0" check -o "$1""#,
    );
    command.args([file, speeds]);
    let (code, output) = run_as_rank(command, worker);
    (code, output, FabricFile::read(&std::fs::read(file).unwrap()).unwrap())
}

/// Each port of each host, as its network and its Mbit/s.
fn ports(file: &FabricFile) -> Vec<Vec<(u32, u32)>> {
    let hosts = file.hosts.iter().map(|host| host.ports.iter());
    hosts.map(|ports| ports.map(|port| (port.network, port.megabits)).collect()).collect()
}

/// The shaper sets these rates, and the test allows for a processor that cannot keep up with it.
#[test]
fn what_it_measures_steers_the_library_off_a_slow_network() {
    let networks = Networks::new(2, 5).and(&[0, 1], 120).shaped();
    across(&[1, 1]).on_networks(&networks).launch(|worker| {
        let (code, output, file) = check(worker, "shared.json", "1000 100");
        assert_eq!(code, 1);
        let words =
            ["slow: host1 cable0 -> host0 cable0", "far below the stated 1000\n", "0 broken"];
        assert!(worker.index > 0 || words.iter().all(|words| output.contains(words)));
        for host in ports(&file) {
            assert!(matches!(host[..], [(0, 1..=7), (1, 60..=135)]), "{host:?}");
        }
        set("OXCCL_FABRIC", "shared.json");
        let rank = Rank::join(worker);
        let case = Case { count: 1 << 18, ..Case::new(Collective::AllReduce) };
        let traffic = traffic_of(worker, || case.run(&rank));
        assert!(traffic[&0].sent < 50_000 && traffic[&1].sent > 1 << 20, "{traffic:?}");
        rank.destroy();
    });
}

/// Hosts 0 and 2 cannot reach each other on network 1, and network 2 drops everything.
#[test]
fn it_names_broken_links_and_the_library_avoids_them() {
    let networks = Networks::new(3, 100).and(&[0, 1, 2], 100).and(&[0, 1], 100).shaped();
    let outcome = across(&[1, 1, 1]).on_networks(&networks).launch(|worker| {
        match worker.index {
            0 | 1 => configure("link set cable2 arp off"),
            _ => configure("route add unreachable 10.1.0.1"),
        }
        worker.barrier();
        let own = format!("fabric{}.json", worker.index);
        let (code, output, file) = check(worker, &own, "");
        assert_eq!(code, 1);
        let broken =
            output.lines().filter_map(|line| line.strip_prefix("broken: ")?.split_once(':'));
        let expected = [
            "host0 cable1 -> host2 cable1",
            "host0 cable2 -> host1 cable2",
            "host1 cable2 -> host0 cable2",
            "host2 cable1 -> host0 cable1",
        ];
        assert!(worker.index > 0 || broken.map(|it| it.0).eq(expected));
        assert_eq!(ports(&file)[0][2].1, 0);
        assert_eq!(file.links.iter().filter(|link| link.megabits == 0).count(), 2);

        set("OXCCL_FABRIC", &own);
        let rank = Rank::join(worker);
        super::random_work(&rank, 10, 300_000);
        rank.destroy();
    });
    assert!(outcome.is_none_or(|it| it.output.contains("it lacks cable2 or has it as broken")));
}

#[test]
fn sound_links_pass_with_several_ranks_on_a_host() {
    let networks = Networks::new(2, 100).and(&[0, 1], 100).shaped();
    across(&[2, 1]).on_networks(&networks).launch(|worker| {
        let (code, output, _) = check(worker, "fabric.json", "40 40");
        assert!(code == 0 && (worker.index > 0 || output.contains("Checked 4 links: 0 broken")));
    });
}

#[test]
fn on_one_host_it_has_nothing_to_time() {
    across(&[2]).in_namespaces().launch(|worker| {
        let (code, output, file) = check(worker, "fabric.json", "");
        assert!(code == 0 && (worker.index > 0 || output.contains("no network link")));
        assert_eq!(
            Vec::from_iter(file.hosts.iter().map(|it| (&*it.name, it.ranks))),
            [("host0", 2)]
        );
    });
}

/// Each of the others would pass for ten times as fast as the first, and so take all its traffic.
#[test]
fn a_tunnel_a_radio_and_a_port_of_unknown_speed_are_not_used_unless_named() {
    let networks = (0..3).fold(Networks::new(2, 400), |all, _| all.and(&[0, 1], 400));
    across(&[1, 1]).on_networks(&networks).launch(|worker| {
        let mut command = with_own_sysfs(
            r#"cd /sys/class/net; mkdir -p cable0 cable1 cable2/wireless cable3
            echo 1000 >cable0/speed; echo 10000 >cable1/speed; echo 10000 >cable2/speed
            echo 65534 >cable1/type; echo -1 >cable3/speed
            exec "$0" bench allreduce -b 1K -e 1K"#,
        );
        command.env("NCCL_SOCKET_IFNAME", "^lo").env("NCCL_DEBUG", "INFO");
        let (code, output) = run_as_rank(command, worker);
        assert!(code == 0 && output.contains("through Socket (cable0)"), "{output}");
    });
}
