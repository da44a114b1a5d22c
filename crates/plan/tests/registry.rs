//! The built-in registry, and tables of rules.

use oxccl_plan::builtin::{Algorithm, Builtin};
use oxccl_plan::cost::{Fabric, Medium};
use oxccl_plan::registry::{self, Rule, read_table, write_table};
use oxccl_plan::select::{Origin, Part, Restrictions, Selector, Target};
use oxccl_plan::topology::{Cluster, Machine};
use oxccl_plan::verify::verify;
use oxccl_plan::{Capacity, Collective, Placement, Plan};
use oxccl_plan::{DataType, Signature};

/// Hosts of that type, with as many channels as any entry asks for.
fn selector(machine: &str, hosts: u32, mut rules: Vec<Rule>) -> Selector {
    let capacity = Capacity { message_bytes: 32 << 10, scratch_bytes: 8 << 20, blocks: 100 };
    let paths = Machine::reference(machine).unwrap().paths();
    registry::rank(&mut rules);
    Selector {
        cluster: Cluster::regular(hosts, 8).wired(|_| paths.clone()),
        fabric: Fabric::new(Medium::NvLink),
        target: Target::Cuda {
            capacities: [capacity; 3],
            channels: 32,
            simple_channels: 32,
            ring_message_bytes: [capacity.message_bytes; 3],
            code_words: 1 << 18,
            fast_kernels: false,
            multicast: false,
        },
        machine: machine.into(),
        entries: Vec::new(),
        rules,
        planned: Vec::new(),
        algorithm: None,
        restrictions: Restrictions::default(),
        strict: false,
    }
}

/// For a call of at least `bytes`.
fn chosen(selector: &Selector, collective: Collective, bytes: u64) -> Part {
    let one = Signature::new(collective, 1, DataType::U8);
    let count = bytes.div_ceil(one.bytes(selector.ranks())) as usize;
    selector.choose(&Signature { count, ..one }).unwrap().remove(0)
}

fn builtin(part: Part) -> Builtin {
    let Origin::Builtin(builtin) = part.origin else { panic!("a file was chosen") };
    builtin
}

#[test]
fn every_entry_verifies_at_its_real_sizes_up_to_512_ranks() {
    let mut proved = Vec::new();
    for rule in registry::entries() {
        let machine = rule.scope.machine.as_ref().unwrap();
        for hosts in
            [1, 2, 3, 4, 8, 16, 32, 64].into_iter().filter(|&h| rule.scope.hosts.contains(h))
        {
            let selector = selector(machine, hosts, vec![rule.clone()]);
            let part = chosen(&selector, rule.offer.collective(), *rule.scope.bytes.start());
            assert_eq!(
                (part.name(), part.protocol),
                (format!("builtin:{rule}"), rule.offer.protocol())
            );
            let builtin = builtin(part);
            if !proved.contains(&builtin) {
                let programs = (0..8 * hosts).map(|rank| builtin.program(rank)).collect();
                let plan = Plan { shape: builtin.shape(), programs };
                let report = verify(&plan, Placement::OutOfPlace);
                let report = report.unwrap_or_else(|fault| panic!("{rule} on {hosts}: {fault}"));
                assert!(report.checked && report.remarks.is_empty(), "{rule} on {hosts}");
                proved.push(builtin);
            }
        }
    }
    let largest = proved.iter().filter(|builtin| builtin.cluster.ranks() == 512);
    let largest: Vec<_> = largest.map(|builtin| builtin.algorithm).collect();
    assert_eq!(largest, [Algorithm::Relay, Algorithm::TwoStep, Algorithm::ThreeStep]);
}

#[test]
fn entries_follow_machine_hosts_and_size() {
    use Collective::{AllReduce, AllToAll};
    for (machine, hosts, collective, bytes, expected) in [
        ("ndv4", 1, AllReduce, 511, "oneshot"),
        ("ndv4", 1, AllReduce, 82_943, "ndv4-allreduce-allpairs-2"),
        ("ndv4", 1, AllReduce, 82_944, "ndv4-allreduce-allpairs-4"),
        ("ndv4", 1, AllReduce, 1_000_000, "ndv4-allreduce-ring-ll"),
        ("ndv4", 1, AllReduce, 22_806_527, "ndv4-allreduce-ring"),
        ("ndv4", 1, AllReduce, 22_806_528, "ring"),
        ("ndv5", 1, AllReduce, 1_000_000, "twoshot"),
        ("ndv4", 4, AllToAll, 1000, "ndv4-alltoall-twostep-few"),
        ("ndv4", 64, AllToAll, 31_000_000, "ndv4-alltoall-twostep-ll128"),
        ("ndv4", 32, AllToAll, 32_000_000, "ndv4-alltoall-twostep"),
        ("ndv4", 64, AllToAll, 32_000_000, "ndv4-alltoall-threestep"),
        ("ndv2", 5, AllToAll, 1_000_000, "ndv2-alltoall-relay"),
        ("ndv2", 1, AllToAll, 1_000_000, "pairwise"),
    ] {
        let name = chosen(&selector(machine, hosts, registry::entries()), collective, bytes).name();
        assert_eq!(name, format!("builtin:{expected}"), "{hosts} {machine}, {bytes} bytes");
    }
    let halves = Cluster::regular(2, 4);
    let halves = Selector { cluster: halves, ..selector("ndv4", 2, registry::entries()) };
    assert!(!chosen(&halves, AllToAll, 1 << 20).name().contains("ndv4"));
}

#[test]
fn the_relay_uses_one_connection_between_two_hosts_and_only_real_links_within_them() {
    let selector = selector("ndv2", 3, registry::entries());
    let relay = builtin(chosen(&selector, Collective::AllToAll, 1 << 20));
    let links = Machine::reference("ndv2").unwrap().nvlinks();
    for from in 0..24 {
        let program = relay.program(from as u32);
        for link in program.steps().flat_map(|(_, step)| step.outgoing()) {
            let to = link.peer as usize;
            let allowed = match from / 8 == to / 8 {
                true => links[from % 8][to % 8] > 0,
                false => (from % 8, to % 8) == (0, 1),
            };
            assert!(allowed, "{from} to {to}");
        }
    }
}

fn table(rows: &str) -> String {
    format!("<oxccl_plans version='1'>\n{rows}</oxccl_plans>")
}

#[test]
fn the_highest_priority_wins_and_then_the_last_registered() {
    let picked = |rows: &str| {
        let rows = read_table(table(rows).as_bytes()).unwrap().into_iter();
        let rules = rows.filter_map(|row| row.unwrap().rule(|_| None));
        let selector = selector("ndv4", 1, registry::entries().into_iter().chain(rules).collect());
        let part = chosen(&selector, Collective::AllReduce, 1 << 20);
        format!("{} {} x{}", part.name(), part.protocol, builtin(part.clone()).instances)
    };
    let usual = "builtin:ndv4-allreduce-ring-ll LL x32";
    assert_eq!(picked(""), usual);
    let wide = "<plan registry='ndv4-allreduce-ring-wide'/>";
    assert_eq!(picked(wide), "builtin:ndv4-allreduce-ring-wide LL128 x32");
    let tree = |more| format!("<plan builtin='tree:3' coll='allreduce' instances='2' {more}/>");
    assert_eq!(picked(&(tree("priority='1' proto='LL'") + wide)), "builtin:tree LL x2");
    for misfit in [
        "priority='-1'",
        "maxBytes='1048576'",
        "minBytes='1048577'",
        "hosts='2-'",
        "ranks='4'",
        "device='host'",
        "machine='ndv5'",
    ] {
        assert_eq!(picked(&tree(misfit)), usual, "{misfit}");
    }
}

#[test]
fn a_written_table_reads_back_the_same() {
    let text = table(
        "<plan path='a &amp; \"b\".xml' minBytes='8' hosts='1, 4-8,16-' priority='-3'/>
         <plan builtin='tree:4' coll='reduce' maxBytes='64' proto='ll' device='cuda' ranks='8'/>
         <plan registry='ndv2-alltoall-relay' machine='NDv5'/>",
    );
    let read = |text: &str| -> Vec<_> {
        read_table(text.as_bytes()).unwrap().into_iter().map(Result::unwrap).collect()
    };
    assert_eq!(read(&text).len(), 3);
    assert_eq!(read(&write_table(&read(&text))), read(&text));
}

#[test]
fn bad_tables_and_rows_are_refused_with_their_lines() {
    for (text, expected) in [
        ("<oxccl_plans/>".into(), "line 1: <oxccl_plans> lacks version"),
        (table("").replace('1', "2"), "version=\"2\" is not 1"),
        (table("<rule/>"), "line 2: <rule> is not a <plan>"),
        (table("<plan/>"), "line 2: a <plan> needs one of"),
        (table("<plan registry='ring'/>"), "is not in `oxccl plans list`"),
        (table("<plan builtin='ring' coll='alltoall'/>"), "builtin=\"ring\" has no alltoall"),
        (table("<plan builtin='ring' coll='reduce' instances='0'/>"), "is not from 1 to 256"),
        (table("<plan path='a' hosts='4-2'/>"), "\"4-2\" is not host counts"),
        (table("<plan path='a' priority='high'/>"), "is not a whole number"),
        (table("<plan path='a' minBytes='8' maxBytes='8'/>"), "is not above minBytes"),
        (table("<plan path='a' maxSize='8'/>"), "minBytes, maxBytes, but not maxSize"),
        (table("<plan path='a' instances='4'/>"), "line 2: this <plan> takes path, priority"),
        (table("<plan registry='ndv4-allreduce-ring' coll='reduce'/>"), "but not coll"),
    ] {
        let fault = read_table(text.as_bytes()).and_then(|mut rows| rows.remove(0)).unwrap_err();
        assert!(fault.to_string().contains(expected), "{fault}");
    }
}
